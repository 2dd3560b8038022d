"""Checkpoints: each a saved model with, in `training/`, what resuming needs. All safetensors and JSON."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from regraft.errors import ModelError, RunError, summarize
from regraft.evaluation.result import Metrics
from regraft.files import file_hash, read_versioned, remove, staged, write_json
from regraft.progress import log
from regraft.run_files import checkpoint_path, checkpoint_steps

FORMAT = 2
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
    objectives: dict[str, Any] = field(default_factory=dict)  # Each stream's state, by its name.
    callbacks: dict[str, str] = field(default_factory=dict)  # The state of those that have any.
    stopped: bool = False  # By a callback.
    details: dict[str, Any] = field(default_factory=dict)  # Of the latest evaluation, for the report.
    digests: dict[str, str] = field(default_factory=dict)  # Of the checkpoint's other files.


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return checkpoint_path(self.folder, step)

    def steps(self) -> list[int]:
        return checkpoint_steps(self.folder)

    def save(self, progress: Progress, tensors: dict[str, torch.Tensor], write_model: Callable[[Path], None]) -> None:
        if not all(torch.isfinite(tensor).all() for tensor in tensors.values()):
            raise RunError(f"The weights are not finite after step {progress.step}. Lower train.learning_rate.")
        try:
            with staged(self.path(progress.step)) as draft:
                write_model(draft)
                (draft / STATE).mkdir()
                save_file(tensors, draft / STATE / "state.safetensors")
                files = filter(Path.is_file, sorted(draft.rglob("*")))
                progress.digests = {path.relative_to(draft).as_posix(): file_hash(path) for path in files}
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
            for name, digest in progress.digests.items():
                if file_hash(self.path(step) / name) != digest:
                    raise ModelError(f"{name} is not as it was written.")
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

    def prune(self, newest: int, keep: int | None) -> None:
        """Leave `keep` checkpoints, or all, up to step `newest`, and the best step that each of them knows."""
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
        if values.pop("format") == 1:  # It had one stream.
            values |= {"objectives": {"": values.pop("task", {})}, "details": values.pop("portrait", {})}
        return Progress(**values)

    def _write_progress(self, folder: Path, progress: Progress) -> None:
        write_json(folder / STATE / "progress.json", {"format": FORMAT, **asdict(progress)})
