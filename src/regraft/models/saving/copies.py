"""Copies of saved models that other models stand on. Their weights are hard links, where the file system allows.

A model that needs a base which regraft could replace keeps a `kept-*` copy of it. Models of earlier releases kept none,
so a model that those releases saved is set aside as `earlier-*` before it is replaced or pruned.
"""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from regraft.core.files import draft_path, files_in, fsync_files
from regraft.core.run_files import STATE, enclosing_run

KEPT, EARLIER = "kept-", "earlier-"
PART = re.compile(r"(encoder|vision)-\d+")  # The folder of one of a table model's backbones.


def home_of(model: Path) -> Path:
    """Where a model's copies lie: in its run's folder, or else beside it."""
    if PART.fullmatch(model.name):
        model = model.parent
    return enclosing_run(model) or model.parent


def copies_in(home: Path, prefix: str) -> list[Path]:
    return sorted(path for path in home.glob(f"{prefix}*") if is_copy(path))


def is_copy(folder: Path) -> bool:
    return bool(re.fullmatch(f"({KEPT}|{EARLIER}|base-)[0-9a-f]{{32}}", folder.name))


def make_copy(model: Path, copy: Path) -> None:
    """Without hidden files, or a checkpoint's optimizer. Only weights are linked, as an editor writes in place."""
    if copy.exists():
        return
    with draft_path(copy) as draft:
        for name in files_in(model):
            if name.startswith((".", f"{STATE}/")) or not (model / name).is_file():
                continue
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".safetensors"):
                with suppress(OSError):
                    os.link((model / name).resolve(), draft / name)
            if not (draft / name).exists():
                shutil.copy2(model / name, draft / name)
        with suppress(PermissionError):  # The files may be read-only.
            fsync_files(draft)
        try:
            draft.rename(copy)
        except OSError:
            if not copy.exists():  # Otherwise another process has just made it.
                raise
