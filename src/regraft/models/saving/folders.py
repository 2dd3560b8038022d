"""A saved model's folder: its manifest lists what we wrote, and nothing else there is ever replaced."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import xxhash

from regraft.core.errors import ModelError
from regraft.core.files import draft_path, file_hash, files_in, fsync_files, read_json, read_versioned, write_json
from regraft.core.progress import log
from regraft.core.run_files import PROGRESS, enclosing_run
from regraft.models.saving.copies import EARLIER, home_of, is_copy, make_copy
from regraft.models.saving.digests import hash_once

MANIFEST = "regraft.json"
FORMAT = 3
COPIED_FROM = "copied_from.json"  # In the copy of another library's model object: the name that it was loaded by.
SECONDS_TO_COPY = 60


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    files = files_in(folder)
    whole = {"format": FORMAT, **manifest, "files": files}
    digests = {name: file_hash(folder / name) for name in files} | {MANIFEST: _own_digest(whole)}
    write_json(folder / MANIFEST, whole | {"digests": digests})


def added_and_changed_files(folder: Path) -> tuple[list[str], list[str]]:
    """The files that someone else added, and those of ours that were changed since."""
    manifest, files = _manifest(folder), files_in(folder)
    ours = {MANIFEST, *manifest["files"]} if manifest else set()
    changed = [name for name in files if name in ours and _is_changed(folder, name, manifest)]
    return [name for name in files if name not in ours], changed


def damaged_weights(folder: Path) -> list[str]:
    """A config may be edited on purpose. Weights that are not as they were written are of no use."""
    digests = _manifest(folder).get("digests")
    if digests is None and (folder / PROGRESS).is_file():  # The first release had them for checkpoints only.
        digests = {name: own for name, own in read_json(folder / PROGRESS)["digests"].items() if "/" not in name}
    weights = (name for name in digests or () if name.endswith(".safetensors") and (folder / name).is_file())
    return [name for name in weights if digests and hash_once(folder / name) != digests[name]]


def check_replaceable(folder: Path, by_its_run: bool = False) -> None:
    """A run's model may have users' files in it. Elsewhere, they are a sign of the wrong folder, unless hidden."""
    if folder.exists() and not folder.is_dir():
        raise ModelError(f"{folder} is a file, and a model is saved as a folder.")
    if (run := enclosing_run(folder)) and not by_its_run:
        raise ModelError(f"{folder} belongs to the run in {run}. Pick another folder.")
    if not by_its_run and is_copy(folder):
        raise ModelError(f"{folder} is a copy that other models stand on. Pick another folder.")
    added, changed = added_and_changed_files(folder)
    if others := [name for name in added if not (by_its_run or name.startswith("."))]:
        raise ModelError(
            f"{folder} holds files that are not a saved model's, such as {others[0]}. Pick another folder."
        )
    if changed:
        raise ModelError(
            f"{folder / changed[0]} was changed since it was saved, and would be lost. Move it away first."
        )


@contextmanager
def replacing(folder: Path, by_its_run: bool = False) -> Iterator[Path]:
    """Yield a path to save a model at. Its files then take the place of the earlier model's."""
    check_replaceable(folder, by_its_run)
    # A folder that exists stays where it is, since it may be a mount, or hold a repository.
    with draft_path(folder, inside=folder.is_dir()) as draft:
        yield draft
        fsync_files(draft)
        if not folder.exists():
            draft.rename(folder)
            return
        with filelock.FileLock(lock := folder / ".regraft-lock"):
            try:
                check_replaceable(folder, by_its_run)
                set_aside_if_earlier(folder)
                _move_in(draft, folder)
            finally:
                with suppress(OSError):
                    lock.unlink()


def set_aside_if_earlier(folder: Path) -> None:
    """Before a model is replaced or removed. If an earlier release saved it, others may stand on it with no copy."""
    manifest = _manifest(folder)
    if manifest and manifest["format"] < 3 and not (manifest.get("incomplete") or manifest.get("onnx")):
        copy = home_of(folder) / f"{EARLIER}{file_hash(folder / MANIFEST)}"
        if not copy.exists():
            make_copy(folder, copy)
            log.info("An earlier release saved %s. It is kept as %s, for any adapter that stands on it.", folder, copy)


def _move_in(draft: Path, folder: Path) -> None:
    old, new = _manifest(folder).get("files", []), files_in(draft)
    if clash := [name for name in new if os.path.lexists(folder / name) and name not in (MANIFEST, *old) * bool(old)]:
        raise ModelError(f"{folder / clash[0]} is not ours, and would be lost. Move it away first.")
    # If a kill comes now, loading is refused, and the next save knows all these files as its own.
    write_json(folder / MANIFEST, {"format": FORMAT, "files": sorted({*old, *new}), "incomplete": True})
    for name in set(files_in(folder)).intersection(old).difference(new):
        (folder / name).unlink()
        with suppress(OSError):
            os.removedirs((folder / name).parent)
    for name in sorted(new, key=lambda name: name == MANIFEST):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)


def _manifest(folder: Path) -> dict[str, Any]:
    found = read_versioned(folder / MANIFEST, FORMAT) if (folder / MANIFEST).is_file() else {}
    return found if isinstance(found.get("files"), list) else {}


def _is_changed(folder: Path, name: str, manifest: dict[str, Any]) -> bool:
    own, saved = (folder / name).lstat(), (folder / MANIFEST).stat().st_mtime
    if manifest.get("incomplete"):
        return False
    if "digests" not in manifest:  # The first release kept none, so there only the time can tell.
        return own.st_mtime > saved + SECONDS_TO_COPY
    if name == MANIFEST:
        return bool(_own_digest(manifest) != manifest["digests"][name])
    return not ((folder / name).is_file() and file_hash(folder / name) == manifest["digests"].get(name))


def _own_digest(manifest: dict[str, Any]) -> str:
    values = json.loads(json.dumps({key: value for key, value in manifest.items() if key != "digests"}))
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())
