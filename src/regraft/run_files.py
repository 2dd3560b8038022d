"""The names in a run's folder, for the code that writes it and the code that reads it."""

import re
from pathlib import Path

FORMAT = 1
RECORD, LOCK, DETAILS, REPORT = "run.json", ".lock", "portrait.json", "report.html"
RESAMPLED = "resampled.safetensors"  # The bootstrap of the evaluation at step 0.
BASE = re.compile("base-([0-9a-f]{32})")  # The folder of a model that was given as a Python object.


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}"


def checkpoint_steps(folder: Path) -> list[int]:
    """Newest first. A checkpoint has its name only once it is whole."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)
