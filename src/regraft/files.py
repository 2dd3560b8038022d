"""Writes that either happen whole or not at all, and the versioned JSON that we store."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError

from regraft.errors import ModelError, RunError, summarize


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path to make a file or folder at. It takes the place of `target` once it is whole."""
    target = target.resolve()
    draft = target.with_name(f".{target.name}.partial")
    previous = target.with_name(f".{target.name}.previous")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove(draft)
        yield draft
        for path in [draft, *draft.rglob("*")]:
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        if draft.is_dir() and target.is_dir():  # A rename cannot replace a folder that has content.
            remove(previous)
            target.rename(previous)
        draft.replace(target)
        remove(previous)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {target}: {summarize(error)}.") from error
    finally:
        remove(draft)


def remove(path: Path) -> None:
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises where the parent cannot be read.
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_128).hexdigest()


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {summarize(error)}.") from None


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """One of our own JSON files, unless a later release wrote it."""
    values = read_json(path)
    if not isinstance(values, Mapping) or not isinstance(values.get("format"), int):
        raise ModelError(f"{path} has no format version, so regraft did not write it.")
    if values["format"] > newest:
        raise ModelError(f"{path} has format {values['format']}; this regraft reads {newest}. Upgrade regraft.")
    return dict(values)
