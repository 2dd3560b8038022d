"""Reads a cell that holds a picture or a sound: a path, bytes, base64, a feature of `datasets`, or an array."""

import base64
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image

from regraft.core.errors import summarize
from regraft.core.media import NOUNS, Media, MediaKind, digest_of
from regraft.data.cells import BadRow, Cell, is_blank, parse_collection
from regraft.data.media import audio, images

CODECS = {"image": images, "audio": audio}
BASE64 = re.compile(r"(?:data:[\w/+.;=-]*;base64,)?([A-Za-z0-9+/=\r\n]{40,})")
# The keys under which datasets, OpenAI, transformers and verl put the thing itself.
SOURCE_KEYS = ("bytes", "path", "url", "base64", "data", "image", "image_url", "audio", "audio_url", "input_audio")

MediaSource = str | bytes | Media  # A string is a path, or a URL that will be refused.
Screen = Callable[[str | bytes, MediaKind, str], None]  # It gets a source, its kind and its title, and may raise.
_screen = ContextVar[Screen | None]("_screen", default=None)


@contextmanager
def screening(screen: Screen) -> Iterator[None]:
    """In this block, `screen` sees each picture and sound before it is opened, however deep in a row it lies."""
    token = _screen.set(screen)
    try:
        yield
    finally:
        _screen.reset(token)


def read_media(cell: Any, kind: MediaKind, title: str, folder: Path | None) -> Media | None:
    """Check a picture or a sound, and return a reference to it. None for a blank cell.

    Paths are from `folder`. Without one no file is read, as a server needs. `title` names the cell in errors.
    """
    source = source_of(cell, kind, title)
    if source is None or isinstance(source, Media):
        return source
    if screen := _screen.get():
        screen(source, kind, title)
    if isinstance(source, bytes):
        _check_size(len(source), kind, title)
        return Media(kind, digest_of(source), CODECS[kind].checked_shape(source, title), source)
    path = path_of(source, kind, title, folder)
    try:
        if not path.is_file():
            raise BadRow(f"{title} names {path}, and there is no such file")
        _check_size(path.stat().st_size, kind, f"{title}, {path},")
        content = path.read_bytes()
    except (OSError, ValueError) as error:
        raise BadRow(f"{title} names {path!s:.200}, which cannot be read: {summarize(error)}") from None
    return Media(kind, digest_of(content), CODECS[kind].checked_shape(content, f"{title}, {path},"), path)


def read_media_list(cell: Any, kind: MediaKind, title: str, folder: Path | None) -> list[Media]:
    return [media for entry in media_entries(cell) if (media := read_media(entry, kind, title, folder))]


def media_entries(cell: Any) -> list[Any]:
    """The entries of a cell that holds one picture or sound, a list of them, or none. A number is a count, so none."""
    if isinstance(cell, str):
        if re.fullmatch(r"[-\d.]+|true|false", cell.lower()):
            return []
        parsed = parse_collection(Cell(cell), nested=True)
        cell = cell if isinstance(parsed, str) else parsed
    if isinstance(cell, int | float) or (isinstance(cell, Mapping) and all(value is None for value in cell.values())):
        return []
    entries = cell if isinstance(cell, list | tuple) and not _is_array(cell) else [cell]
    return [entry for entry in entries if not is_blank(entry)]


def source_of(cell: Any, kind: MediaKind, title: str) -> MediaSource | None:
    """A cell's path or bytes. What is in memory already is encoded, so that it can be hashed and stored."""
    if isinstance(cell, Mapping):
        if kind == "audio" and cell.get("array") is not None:
            if cell.get("sampling_rate") is None:
                raise BadRow(f"{title} has an array of samples without their sampling_rate")
            return audio.encode_samples(cell["array"], cell["sampling_rate"], title)
        sources = (source_of(cell.get(key), kind, title) for key in SOURCE_KEYS)
        source = next(filter(None, sources), None)
        if source is None and any(
            value is not None for key, value in cell.items() if key not in (*SOURCE_KEYS, "type")
        ):
            raise BadRow(f"{title} must be a {NOUNS[kind]}'s path or its bytes, not {cell!r:.60}")
        return source
    if is_blank(cell):
        return None
    if isinstance(cell, Media) and cell.kind == kind:
        return cell
    if isinstance(cell, bytes | bytearray):
        return bytes(cell)
    if isinstance(cell, str) and (encoded := BASE64.fullmatch(cell.strip())):
        with suppress(ValueError):
            return base64.b64decode(encoded[1])
    if isinstance(cell, str | Path):
        return str(cell).strip()
    if kind == "image" and (isinstance(cell, Image.Image) or _is_array(cell)):
        return images.as_png(cell, title)
    hint = ". Give an array as {array, sampling_rate}" if kind == "audio" and _is_array(cell) else ""
    raise BadRow(f"{title} must be a {NOUNS[kind]}'s path or its bytes, not {cell!r:.60}{hint}")


def path_of(name: str, kind: MediaKind, title: str, folder: Path | None) -> Path:
    if folder is None:
        raise BadRow(f"{title} must be a {NOUNS[kind]}'s bytes in base64. A path or a URL is not taken here")
    name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
    if "://" in name:
        raise BadRow(f"{title} must be a {NOUNS[kind]}'s path or its bytes, not {name!r:.60}. A URL is not fetched")
    return (folder / Path(name.replace("\\", "/")).expanduser()).absolute()


def _check_size(size: int, kind: MediaKind, title: str) -> None:
    if size > (limit := CODECS[kind].MAX_BYTES):
        raise BadRow(f"{title} is over the limit of {limit >> 20:,} MB")


def _is_array(cell: Any) -> bool:
    """Whether it is one array, or the nested lists of numbers that one became, rather than a list of media."""
    depth = 0
    while isinstance(cell, list | tuple) and cell:
        cell, depth = cell[0], depth + 1
    return isinstance(cell, int | float) and depth <= 3 if depth else hasattr(cell, "__array__")
