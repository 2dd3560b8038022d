"""Atomic writes, temporary and locked folders, and versioned JSON files."""

import glob
import json
import math
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import file_digest
from pathlib import Path
from typing import Any, TypeVar, cast

import filelock
import xxhash

from regraft.core.errors import ModelError, RunError, os_error_message, summarize

T = TypeVar("T")
SCRATCH = re.compile(r"\..*\.regraft-[0-9a-f]{12}")


@contextmanager
def draft_path(target: Path, inside: bool = False) -> Iterator[Path]:
    """Yield a locked temporary path beside `target`, or `inside` it. Whatever is left there is removed on exit."""
    folder, prefix = target if inside else target.parent, f".{target.name[:40]}.regraft-"
    scratch = folder / f"{prefix}{uuid.uuid4().hex[:12]}"
    try:
        remove_dead_drafts(folder, prefix)
        scratch.mkdir(parents=True)
        with filelock.FileLock(scratch / "lock"):
            yield scratch / "draft"
    except Exception as error:
        if (reason := os_error_message(error)) is None:
            raise
        raise RunError(f"Cannot write {target}: {reason}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remove_dead_drafts(folder: Path, prefix: str = ".") -> None:
    """Remove the drafts that killed processes left behind, which are those that nothing has locked."""
    for scratch in list(folder.glob(f"{glob.escape(prefix)}*")):
        if SCRATCH.fullmatch(scratch.name) and (scratch / "draft").exists():
            with suppress(OSError), filelock.FileLock(scratch / "lock", timeout=0):
                shutil.rmtree(scratch)


def fsync_files(draft: Path) -> None:
    for path in filter(Path.is_file, [draft, *draft.rglob("*")]):
        with suppress(PermissionError), path.open("r+b") as file:  # A copy of a file may be read-only.
            os.fsync(file.fileno())


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yield a path at which to create a file or a new folder. On success it is renamed to `target`."""
    with draft_path(target := target.resolve()) as draft:
        yield draft
        fsync_files(draft)
        draft.replace(target)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with draft_path(Path(tempfile.gettempdir()), inside=True) as folder:
        folder.parent.chmod(0o700)
        folder.mkdir()
        yield folder.resolve()


@contextmanager
def provisional_folder(folder: Path) -> Iterator[Path]:
    """On exit, remove `folder` and its parents if they were created meanwhile and are empty."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        yield folder
    finally:
        with suppress(OSError):
            for path in created:
                path.rmdir()


@contextmanager
def folder_lock(path: Path, activity: str) -> Iterator[None]:
    """Keep other commands out of the folder of the lock file `path`, which exists only meanwhile."""
    folder, lock = path.parent, filelock.FileLock(path)
    with provisional_folder(folder):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1)
        except filelock.Timeout:
            raise RunError(f"Another command is {activity} in {folder}. Stop it, or pick another output.") from None
        except OSError as error:
            raise RunError(f"Cannot write in {folder}: {error.strerror}.") from None
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
            lock.release()


def check_unused(folder: Path, kind: str, is_leftover: Callable[[str], Any]) -> None:
    """Refuse to begin a run or a search in a folder that holds more than drafts and its own leftovers."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise RunError(f"Cannot make a {kind} at {folder}: {existing} is not a folder that can be written.")
    if existing == folder and not all(is_leftover(p.name) or SCRATCH.fullmatch(p.name) for p in folder.iterdir()):
        raise RunError(f"{folder} holds files and is not a regraft {kind}, so it is left alone. Pick another output.")


def files_in(folder: Path) -> list[str]:
    """The sorted relative paths of all files but drafts. Symlinks are listed and not followed."""
    files = []
    for parent, folders, names in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        folders[:] = [name for name in folders if not SCRATCH.fullmatch(name)]
        files += [Path(parent, name).relative_to(folder).as_posix() for name in (*names, *links)]
    return sorted(files)


def unused_name(path: Path, label: str) -> Path:
    """A path that does not exist yet, such as `out-new.jsonl` or `out-new1.jsonl` for `out.jsonl`."""
    stem, dot, suffixes = path.name.partition(".")
    names = (path.with_name(f"{stem}-{label}{number or ''}{dot}{suffixes}") for number in range(1 << 30))
    return next(name for name in names if not os.path.lexists(name))


def cache_home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "regraft")
    return Path(os.environ.get("REGRAFT_CACHE") or default).expanduser()


def remove(path: Path) -> None:
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises where the parent cannot be read.
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_128).hexdigest()


def file_state(path: Path) -> tuple[int, ...] | None:
    """Changes whenever the file is written or replaced. None if there is no file."""
    with suppress(OSError):
        stat = path.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns
    return None


def nonfinite_to_none(value: T) -> T:
    """JSON has no NaN or infinity, so they become null, in dicts and lists too."""
    if isinstance(value, dict):
        return cast(T, {key: nonfinite_to_none(child) for key, child in value.items()})
    if isinstance(value, list):
        return cast(T, [nonfinite_to_none(child) for child in value])
    return cast(T, None if isinstance(value, float) and not math.isfinite(value) else value)


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as draft:
        draft.write_text(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n", "utf-8")


def update_json(path: Path, values: dict[str, Any]) -> None:
    """Set these keys in a JSON file, which may be new. One that has them already keeps its bytes."""
    stored = read_json(path) if path.exists() else {}
    if stored | values != stored:
        write_json(path, stored | values)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {summarize(error)}.") from None


def read_versioned(path: Path, newest_format: int) -> dict[str, Any]:
    """Read a JSON file that regraft wrote. Raises if its format is newer than this release knows."""
    values = read_json(path)
    if not isinstance(values, dict) or not isinstance(values.get("format"), int):
        raise ModelError(f"{path} has no format version, so regraft did not write it.")
    if values["format"] > newest_format:
        raise ModelError(f"{path} has format {values['format']}; this regraft reads {newest_format}. Upgrade regraft.")
    return values
