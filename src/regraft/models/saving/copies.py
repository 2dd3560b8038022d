"""Keeps copies of the saved models that other models need as their base, and finds them again.

A model whose base regraft could replace gets a `kept-*` copy of it. Models of formats 1 and 2 got none, so a model of
those formats is itself copied to `earlier-*` before it is replaced or pruned.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from regraft.core.files import draft_path, files_in, fsync_files
from regraft.core.run_files import STATE, enclosing_run

KEPT, EARLIER = "kept-", "earlier-"
SUBMODEL = re.compile(r"(encoder|vision)-\d+")  # The folder of one of a table model's backbones.


def home_of(model: Path) -> Path:
    """The folder for a model's copies: its run's, or else its parent."""
    if SUBMODEL.fullmatch(model.name):
        model = model.parent
    return enclosing_run(model) or model.parent


def copies_in(home: Path) -> list[Path]:
    return sorted(path for prefix in (EARLIER, KEPT) for path in home.glob(f"{prefix}*") if is_copy(path))


def is_copy(folder: Path) -> bool:
    return bool(re.fullmatch(f"({KEPT}|{EARLIER}|base-)[0-9a-f]{{32}}", folder.name))


def make_copy(model: Path, copy: Path) -> None:
    """Copy all but hidden files and optimizer state. Only weights are hard-linked: editors change files in place."""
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
        fsync_files(draft)
        try:
            draft.rename(copy)
        except OSError:
            if not copy.exists():  # Otherwise another process has just made it.
                raise


def base_locations(dependent: str, reference: dict[str, Any]) -> Iterator[str]:
    """Where to look for the base that a model recorded: its copy, its old path, its relative path, any other copy."""
    if reference["revision"] or not Path(reference["name"]).is_absolute():
        yield reference["name"]
        return
    folders = [Path(reference["name"])]
    if "copy" in reference:
        folders = [home_of(Path(dependent)) / Path(reference["copy"]).name, Path(reference["copy"]), *folders]
    if "relative" in reference:  # In a checkpoint, it is relative to the run's `model` folder.
        final = re.sub(r"checkpoints[/\\]step-\d+(?=([/\\]encoder-\d+)?$)", "model", dependent)
        folders.append(Path(os.path.normpath(Path(final, reference["relative"]))))
    yield from [str(folder) for folder in dict.fromkeys(folders) if folder.exists()] or [reference["name"]]
    if "fingerprint" in reference:
        for home in dict.fromkeys(map(home_of, (*folders, Path(dependent)))):
            for copy in copies_in(home):
                yield from map(str, (copy, *copy.glob("encoder-*")))
