"""Checkpoints: each a saved model with, in `training/`, what resuming needs. All safetensors and JSON."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from regraft.errors import ModelError, RunError, summarize
from regraft.files import read_versioned, remove, staged, write_json
from regraft.progress import log
from regraft.training.digests import check_files, digest_files
from regraft.training.task import Metrics

FORMAT = 1
STATE = "training"


@dataclass
class Progress:
    """Where a run stands. The order and the random state follow from `step`, so they are not here."""

    step: int = 0
    first: Metrics | None = None  # The evaluation at step 0.
    latest: Metrics | None = None
    latest_step: int = 0
    best: Metrics | None = None
    best_step: int | None = None
    stale_evaluations: int = 0
    failed_steps: int = 0  # In a row, up to now.
    totals: dict[str, int] = field(default_factory=dict)
    log_sizes: dict[str, int] = field(default_factory=dict)  # How much of each log belongs to the steps so far.
    task: dict[str, Any] = field(default_factory=dict)
    portrait: dict[str, Any] = field(default_factory=dict)  # Of the latest evaluation.
    digests: dict[str, str] = field(default_factory=dict)  # Of the checkpoint's other files.


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        """Newest first. A checkpoint has its name only once it is whole."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def save(self, progress: Progress, tensors: dict[str, torch.Tensor], write_model: Callable[[Path], None]) -> None:
        if not all(torch.isfinite(tensor).all() for tensor in tensors.values()):
            raise RunError(f"The weights are not finite after step {progress.step}. Lower train.learning_rate.")
        try:
            with staged(self.path(progress.step)) as draft:
                write_model(draft)
                (draft / STATE).mkdir()
                save_file(tensors, draft / STATE / "state.safetensors")
                progress.digests = digest_files(draft)
                self._write_progress(draft, progress)
        except RunError as error:
            earlier = next((step for step in self.steps() if step < progress.step), None)
            fallback = "starts the run again" if earlier is None else f"goes on from the checkpoint of step {earlier}"
            raise RunError(f"{error} Once that is mended, the same command without --overwrite {fallback}.") from error

    def amend(self, progress: Progress) -> None:
        """Bring the present step's checkpoint up to date, where its weights have not changed."""
        self._write_progress(self.path(progress.step), progress)

    def verified(self, step: int) -> Progress | None:
        """The checkpoint's progress, if all its files are as they were written. Else a notice."""
        try:
            progress = self._read_progress(step)
            check_files(self.path(step), progress.digests)
        except (OSError, ModelError, TypeError) as error:
            log.warning("Passing over %s, which cannot be read: %s", self.path(step), summarize(error))
            return None
        return progress

    def newest_verified(self) -> Progress | None:
        """None if the run has no checkpoint yet."""
        steps = self.steps()
        progress = next(filter(None, map(self.verified, steps)), None)
        if steps and progress is None:
            raise RunError(f"No checkpoint in {self.folder} can be read. Start afresh with --overwrite.")
        return progress

    def tensors(self, step: int) -> dict[str, torch.Tensor]:
        return load_file(self.path(step) / STATE / "state.safetensors")

    def prune(self, newest: int, keep: int) -> None:
        """Leave `keep` checkpoints up to step `newest`, and the best step that each of them knows."""
        kept = [step for step in self.steps() if step <= newest][:keep]
        for step in list(kept):
            try:
                kept.append(self._read_progress(step).best_step or step)
            except ModelError:
                kept.remove(step)
        for path in list(self.folder.glob(".step-*")):
            remove(path)
        for step in set(self.steps()) - set(kept):
            # Out of sight first, so that a kill part-way leaves no half checkpoint under a good name.
            remove(self.path(step).rename(self.folder / ".step-removed"))

    def _read_progress(self, step: int) -> Progress:
        values = read_versioned(self.path(step) / STATE / "progress.json", FORMAT)
        return Progress(**{key: value for key, value in values.items() if key != "format"})

    def _write_progress(self, folder: Path, progress: Progress) -> None:
        write_json(folder / STATE / "progress.json", {"format": FORMAT, **asdict(progress)})
