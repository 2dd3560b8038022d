"""The names in a run's folder, for the code that writes it and the code that reads it."""

import json
import re
from contextlib import suppress
from pathlib import Path

FORMAT = 2
RECORD, LOCK, DETAILS, REPORT = "run.json", ".lock", "portrait.json", "report.html"
RECIPE, LOGS = "recipe.yaml", ("metrics.jsonl", "samples.jsonl")
RESAMPLED = "resampled.safetensors"  # The bootstrap of the evaluation at step 0.
SPLITS = "splits.safetensors"  # Which rows are held out.
STATE = "training"  # In a checkpoint, what resuming needs besides the model.
PROGRESS, TENSORS = f"{STATE}/progress.json", f"{STATE}/state.safetensors"
SHARDS = f"{STATE}/shards"  # A sharded run has this folder in place of that file.
BASE = re.compile("base-([0-9a-f]{32})")  # The folder of a model that was given as a Python object.


def is_run(folder: Path) -> bool:
    """Whether the folder is a regraft run. Other programs write a run.json too."""
    with suppress(OSError, ValueError, AttributeError):
        return bool(json.loads((folder / RECORD).read_bytes()).keys() >= {"format", "recipe", "fingerprints", "steps"})
    return False


def enclosing_run(path: Path) -> Path | None:
    """The run whose `model` or `checkpoints` folder is or contains `path`."""
    candidates = (folder.parent for folder in (path, *path.parents) if folder.name in ("model", "checkpoints"))
    return next(filter(is_run, candidates), None)


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}"


def checkpoint_steps(folder: Path) -> list[int]:
    """The steps that have a checkpoint, newest first. A checkpoint gets its name only once it is complete."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)
