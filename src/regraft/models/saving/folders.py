"""Writes and replaces a saved model's folder. Only the files that its manifest lists are ever replaced."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from regraft.core.errors import ModelError
from regraft.core.files import draft_path, file_hash, files_in, fsync_files, read_json, read_versioned, write_json
from regraft.core.progress import log
from regraft.core.run_files import PROGRESS, enclosing_run
from regraft.models.saving.copies import EARLIER, home_of, is_copy, make_copy
from regraft.models.saving.digests import cached_file_hash, json_digest

MANIFEST = "regraft.json"
FORMAT = 3
COPIED_FROM = "copied_from.json"  # In the copy of another library's model object: the name that it was loaded by.
SECONDS_TO_COPY = 60  # Copying a folder can leave its files this much newer than its manifest.


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    files = [name for name in files_in(folder) if name != MANIFEST]
    manifest = {"format": FORMAT, **manifest, "files": files}
    digests = {name: file_hash(folder / name) for name in files} | {MANIFEST: _manifest_digest(manifest)}
    write_json(folder / MANIFEST, manifest | {"digests": digests})


def added_and_changed_files(folder: Path) -> tuple[list[str], list[str]]:
    """The files that the manifest does not list, and the listed ones that have changed since they were saved."""
    manifest, files = _manifest(folder), files_in(folder)
    listed = {MANIFEST, *manifest["files"]} if manifest else set()
    changed = [name for name in files if name in listed and _is_changed(folder, name, manifest)]
    return [name for name in files if name not in listed], changed


def damaged_weights(folder: Path) -> list[str]:
    """The weight files that have changed since they were saved. Other files may be edited on purpose."""
    digests = _manifest(folder).get("digests", {})
    if not digests and (folder / PROGRESS).is_file():  # Format 1 has digests only for checkpoints.
        digests = {name: digest for name, digest in read_json(folder / PROGRESS)["digests"].items() if "/" not in name}
    weights = (name for name in digests if name.endswith(".safetensors") and (folder / name).is_file())
    return [name for name in weights if cached_file_hash(folder / name) != digests[name]]


def check_replaceable(folder: Path, by_its_run: bool = False) -> None:
    """Raise if saving here could lose data. Outside a run, visible files of the user's suggest the wrong folder."""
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
    """Yield a path to save a model at. Its files then replace those of the model in `folder`."""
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
    """Copy a model of format 1 or 2 before it is replaced or removed: adapters on it have no copy of their own."""
    manifest = _manifest(folder)
    if manifest and manifest["format"] < 3 and not (manifest.get("incomplete") or manifest.get("onnx")):
        copy = home_of(folder) / f"{EARLIER}{file_hash(folder / MANIFEST)}"
        if not copy.exists():
            make_copy(folder, copy)
            log.info("An earlier release saved %s. It is kept as %s, for any adapter that stands on it.", folder, copy)


def _move_in(draft: Path, folder: Path) -> None:
    old, new = _manifest(folder).get("files", []), files_in(draft)
    replaceable = {MANIFEST, *old} if old else set()
    if clash := [name for name in new if os.path.lexists(folder / name) and name not in replaceable]:
        raise ModelError(f"{folder / clash[0]} is not ours, and would be lost. Move it away first.")
    # If the process is killed from here on, the model does not load, and the next save may replace all these files.
    write_json(folder / MANIFEST, {"format": FORMAT, "files": sorted({*old, *new}), "incomplete": True})
    for name in set(files_in(folder)).intersection(old).difference(new):
        (folder / name).unlink()
        with suppress(OSError):
            os.removedirs((folder / name).parent)
    for name in sorted(new, key=lambda name: name == MANIFEST):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)


def _manifest(folder: Path) -> dict[str, Any]:
    manifest = read_versioned(folder / MANIFEST, FORMAT) if (folder / MANIFEST).is_file() else {}
    return manifest if isinstance(manifest.get("files"), list) else {}


def _is_changed(folder: Path, name: str, manifest: dict[str, Any]) -> bool:
    if manifest.get("incomplete"):
        return False
    if "digests" not in manifest:  # Format 1 has none, so only the modification time can tell.
        return (folder / name).lstat().st_mtime > (folder / MANIFEST).stat().st_mtime + SECONDS_TO_COPY
    if name == MANIFEST:
        return bool(_manifest_digest(manifest) != manifest["digests"][name])
    return not ((folder / name).is_file() and file_hash(folder / name) == manifest["digests"].get(name))


def _manifest_digest(manifest: dict[str, Any]) -> str:
    as_read_back = json.loads(json.dumps({key: value for key, value in manifest.items() if key != "digests"}))
    return json_digest(as_read_back, sort_keys=False)
