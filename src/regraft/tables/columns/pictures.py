"""A cell that holds a picture: as a path, as bytes, or as base64."""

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

from regraft.errors import DataError, summarize
from regraft.io.cells import BadRow, is_blank

MOST_PIXELS, MOST_BYTES = 64_000_000, 64 << 20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Of Pillow's others, some start programs.
ENDING = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?)\s*\Z", re.IGNORECASE)
BASE64 = re.compile(r"(?:data:[\w/+.-]*;base64,)?([A-Za-z0-9+/=\r\n]{40,})")


@dataclass(frozen=True)
class Picture:
    """Two are equal if their bytes are. A file's are read again when they are needed."""

    digest: str
    source: Path | bytes = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"<a picture of {len(self.source):,} bytes>" if isinstance(self.source, bytes) else str(self.source)

    def open(self) -> Image.Image:
        """Upright and in RGB, on white where it is transparent."""
        try:
            content = self.source if isinstance(self.source, bytes) else self.source.read_bytes()
        except OSError as error:
            raise DataError(f"Cannot read {self} again: {error.strerror}.") from None
        if xxhash.xxh3_128_hexdigest(content) != self.digest:
            raise DataError(f"{self} has changed since the table was read. Run the command again.")
        image = _decoded(content)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
            image = Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def read_picture(cell: Any, role: str, folder: Path | None) -> Picture | None:
    if (source := _source(cell, role, folder)) is None:
        return None
    title = f"{role}, {source}," if isinstance(source, Path) else role
    try:
        if isinstance(source, Path) and not source.is_file():
            raise BadRow(f"{role} names {source}, and there is no such file")
        if (len(source) if isinstance(source, bytes) else source.stat().st_size) > MOST_BYTES:
            raise BadRow(f"{title} is over the limit of {MOST_BYTES >> 20} MB")
        content = source if isinstance(source, bytes) else source.read_bytes()
        _decoded(content, small=True)
    except Image.DecompressionBombError:
        raise BadRow(f"{title} is over the limit of {MOST_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadRow(f"{title} is not a picture in one of the formats {', '.join(FORMATS)}") from None
    except BadRow:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise BadRow(f"{title} cannot be read as a picture: {summarize(error)}") from None
    return Picture(xxhash.xxh3_128_hexdigest(content), source)


def are_names(sample: Sequence[Any]) -> bool:
    return fmean(isinstance(cell, str) and bool(ENDING.search(cell)) for cell in sample) >= 0.8


def are_pictures(sample: Sequence[Any], folder: Path | None) -> bool:
    """Names of files are, only if some of the files are there."""
    if are_names(sample):
        with suppress(OSError, ValueError, BadRow):
            return any(isinstance(own := _source(cell, "", folder), Path) and own.is_file() for cell in sample)
        return False
    return fmean(map(_holds_picture, sample)) >= 0.5


def _holds_picture(cell: Any) -> bool:
    if isinstance(cell, dict):
        return cell.keys() == {"bytes", "path"}
    with suppress(Exception):
        return isinstance(own := _source(cell, "", None), bytes) and bool(Image.open(io.BytesIO(own), formats=FORMATS))
    return False


def _source(cell: Any, role: str, folder: Path | None) -> Path | bytes | None:
    if isinstance(cell, dict) and cell.keys() <= {"bytes", "path"}:  # As `datasets` stores one.
        cell = cell.get("bytes") or cell.get("path")
    if is_blank(cell):
        return None
    if isinstance(cell, Image.Image):
        ImageOps.exif_transpose(cell).convert("RGBA").save(written := io.BytesIO(), "PNG", compress_level=1)
        return written.getvalue()
    if isinstance(cell, bytes | bytearray):
        return bytes(cell)
    if isinstance(cell, str) and (encoded := BASE64.fullmatch(cell.strip())):
        with suppress(ValueError):
            return base64.b64decode(encoded[1])
    if folder is None:
        raise BadRow(f"{role} must be a picture's bytes in base64. A path or a URL is not taken here")
    if not isinstance(cell, str | Path) or "://" in str(cell):
        raise BadRow(f"{role} must be a picture's path or its bytes, not {cell!r:.60}. A URL is not fetched")
    return folder / str(cell).strip().replace("\\", "/")


def _decoded(content: bytes, small: bool = False) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    if small:  # Enough to find damage, and far quicker for a JPEG.
        image.draft(None, (1, 1))
    return ImageOps.exif_transpose(image)
