"""Reads a cell that holds an image: as a path, as bytes, or as base64."""

import base64
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

from regraft.core.errors import DataError, summarize
from regraft.data.cells import BadRow, is_blank

MAX_PIXELS, MAX_BYTES = 64_000_000, 64 << 20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Some of Pillow's other formats start programs.
EXTENSION = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?)\s*\Z", re.IGNORECASE)
BASE64 = re.compile(r"(?:data:[\w/+.-]*;base64,)?([A-Za-z0-9+/=\r\n]{40,})")


@dataclass(frozen=True)
class ImageRef:
    """An image that is decoded on demand. Two are equal if their bytes are."""

    digest: str
    source: Path | bytes = field(compare=False, repr=False)
    is_deep: bool = field(default=False, compare=False, repr=False)  # Over 8 bits for each pixel.

    @property
    def cache_key(self) -> bytes:
        """The vector cache's key. Images over 8 bits get another, since older caches may hold wrong vectors."""
        return xxhash.xxh3_128_digest(self.digest.encode()) if self.is_deep else bytes.fromhex(self.digest)

    def __str__(self) -> str:
        return f"<a picture of {len(self.source):,} bytes>" if isinstance(self.source, bytes) else str(self.source)

    def open(self) -> Image.Image:
        """Decode the image: upright, in RGB, and on white where it is transparent."""
        try:
            content = self.source if isinstance(self.source, bytes) else self.source.read_bytes()
        except OSError as error:
            raise DataError(f"Cannot read {self} again: {error.strerror}.") from None
        if xxhash.xxh3_128_hexdigest(content) != self.digest:
            raise DataError(f"{self} has changed since the table was read. Run the command again.")
        image = _to_8_bits(_decode(content))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def read_image(cell: Any, column: str, folder: Path | None) -> ImageRef | None:
    if (source := _source(cell, column, folder)) is None:
        return None
    title = f"{column}, {source}," if isinstance(source, Path) else column
    try:
        if isinstance(source, Path) and not source.is_file():
            raise BadRow(f"{column} names {source}, and there is no such file")
        if (len(source) if isinstance(source, bytes) else source.stat().st_size) > MAX_BYTES:
            raise BadRow(f"{title} is over the limit of {MAX_BYTES >> 20} MB")
        content = source if isinstance(source, bytes) else source.read_bytes()
        is_deep = _is_deep(_decode(content, thumbnail=True))
    except Image.DecompressionBombError:
        raise BadRow(f"{title} is over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadRow(f"{title} is not a picture in one of the formats {', '.join(FORMATS)}") from None
    except BadRow:
        raise
    except Exception as error:  # Pillow's decoders each raise different errors.
        raise BadRow(f"{title} cannot be read as a picture: {summarize(error)}") from None
    return ImageRef(xxhash.xxh3_128_hexdigest(content), source, is_deep)


def are_image_paths(sample: Sequence[Any]) -> bool:
    return fmean(isinstance(cell, str) and bool(EXTENSION.search(cell)) for cell in sample) >= 0.8


def are_images(sample: Sequence[Any], folder: Path | None) -> bool:
    """Whether the sampled cells are images. Paths count only if some of the files exist."""
    if are_image_paths(sample):
        with suppress(OSError, ValueError, BadRow):
            return any(isinstance(source := _source(cell, "", folder), Path) and source.is_file() for cell in sample)
        return False
    return fmean(map(_holds_image, sample)) >= 0.5


def _holds_image(cell: Any) -> bool:
    if isinstance(cell, dict):
        return cell.keys() == {"bytes", "path"}
    with suppress(Exception):
        content = _source(cell, "", None)
        return isinstance(content, bytes) and bool(Image.open(io.BytesIO(content), formats=FORMATS))
    return False


def _source(cell: Any, column: str, folder: Path | None) -> Path | bytes | None:
    if isinstance(cell, dict) and cell.keys() <= {"bytes", "path"}:  # As `datasets` stores one.
        cell = cell.get("bytes") or cell.get("path")
    if is_blank(cell):
        return None
    if isinstance(cell, Image.Image):
        image = _to_8_bits(ImageOps.exif_transpose(cell))
        image.convert("RGBA").save(buffer := io.BytesIO(), "PNG", compress_level=1)
        return buffer.getvalue()
    if isinstance(cell, bytes | bytearray):
        return bytes(cell)
    if isinstance(cell, str) and (encoded := BASE64.fullmatch(cell.strip())):
        with suppress(ValueError):
            return base64.b64decode(encoded[1])
    if folder is None:
        raise BadRow(f"{column} must be a picture's bytes in base64. A path or a URL is not taken here")
    if not isinstance(cell, str | Path) or "://" in str(cell):
        raise BadRow(f"{column} must be a picture's path or its bytes, not {cell!r:.60}. A URL is not fetched")
    return folder / str(cell).strip().replace("\\", "/")


def _decode(content: bytes, thumbnail: bool = False) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if thumbnail:  # Enough to find damage, and far quicker for a JPEG.
        image.draft(None, (1, 1))
    return ImageOps.exif_transpose(image)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale to 8 bits, where Pillow would clip. Files seldom give their range, so white is the next power of 4."""
    if not _is_deep(image):
        return image
    pixels = np.nan_to_num(np.asarray(image, float), nan=0, posinf=0, neginf=0)
    pixels = pixels - min(pixels.min(), 0)
    is_float, brightest = image.mode == "F", pixels.max()
    if is_float and (brightest == 0 or 1 / 16 < brightest <= 1):
        white = 1.0
    else:
        white = 4.0 ** np.ceil(np.log2(brightest if is_float else max(brightest + 1, 256)) / 2)
    return Image.fromarray((pixels * (256 / white)).clip(0, 255).astype(np.uint8))
