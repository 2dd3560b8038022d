"""Checkpoints: each a saved model with, in `training/`, what resuming needs. All safetensors and JSON."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from regraft.core.errors import ModelError, RunError, os_error_message, summarize
from regraft.core.files import (
    atomic_write,
    draft_path,
    file_hash,
    files_in,
    read_json,
    read_versioned,
    remove_dead_drafts,
    unused_name,
    write_json,
)
from regraft.core.progress import log
from regraft.core.run_files import PROGRESS, SHARDS, STATE, TENSORS, checkpoint_path, checkpoint_steps
from regraft.engine.parallel.world import World, local_shard
from regraft.evaluation.result import Metrics
from regraft.models.saving.folders import MANIFEST, added_and_changed_files, set_aside_if_earlier

FORMAT = 4
STATE_FILE = re.compile(rf"{PROGRESS}|{TENSORS}|{SHARDS}/shard-\d+-model-\d+-of-\d+\.safetensors")
SHARD_FILES, SMALLEST_SHARD_FILE = 32, 1 << 24  # A file is made in memory, so each process writes several.
Allocate = Callable[[str, torch.Size, torch.dtype], torch.Tensor]  # Makes an empty tensor to read the named one into.


@dataclass
class Progress:
    """Where a run stands. The order and the random state follow from `step`, so they are not here."""

    step: int = 0
    first: Metrics | None = None  # The evaluation at step 0.
    latest: Metrics | None = None
    latest_step: int = 0
    best: Metrics | None = None
    best_step: int | None = None
    selection: dict[str, Any] = field(default_factory=dict)  # Bootstrap candidates: the kept step and each resample's.
    stale_evaluations: int = 0
    failed_steps: int = 0  # The number of consecutive failed steps up to now.
    totals: dict[str, int] = field(default_factory=dict)
    log_sizes: dict[str, int] = field(default_factory=dict)  # How much of each log belongs to the steps so far.
    objectives: dict[str, Any] = field(default_factory=dict)  # Each stream's state, by its name.
    callbacks: dict[str, str] = field(default_factory=dict)  # The state of each callback that has one.
    stopped: bool = False  # Whether a callback stopped the run.
    details: dict[str, Any] = field(default_factory=dict)  # The latest evaluation's details, for the report.
    digests: dict[str, str] = field(default_factory=dict)  # The digests of the checkpoint's other files.


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._left_alone: set[int] = set()

    def path(self, step: int) -> Path:
        return checkpoint_path(self.folder, step)

    def steps(self) -> list[int]:
        return checkpoint_steps(self.folder)

    def save(
        self, progress: Progress, tensors: dict[str, torch.Tensor], write_model: Callable[[Path], None], world: World
    ) -> None:
        """Write a checkpoint. Every process must call this."""
        if not all(world.all_gather(all(local_shard(tensor).isfinite().all() for tensor in tensors.values()))):
            raise RunError(f"The weights are not finite after step {progress.step}. Lower train.learning_rate.")
        path, staging = self.path(progress.step), ExitStack()

        def begin() -> Path:
            if os.path.lexists(path):  # It could not be read, and may have been edited.
                log.warning("%s is set aside as %s.", path, path.rename(unused_name(path, "unused")).name)
            with ExitStack() as stack:
                write_model(draft := stack.enter_context(atomic_write(path)))
                (draft / STATE).mkdir()
                staging.push(stack.pop_all())
            return draft

        def end() -> None:
            with staging:
                if not world.sharded:
                    save_file(tensors, draft / TENSORS)
                state = [MANIFEST, *(f"{STATE}/{name}" for name in files_in(draft / STATE))]
                progress.digests = read_json(draft / MANIFEST)["digests"] | {
                    name: file_hash(draft / name) for name in state
                }
                self._write_progress(draft, progress)

        try:
            with staging:
                draft = world.on_main(begin)
                if world.sharded:
                    _save_shards(tensors, draft / SHARDS)
                world.on_main(end)
        except RunError as error:
            previous = next((step for step in self.steps() if step < progress.step), None)
            fallback = "starts the run again" if previous is None else f"goes on from the checkpoint of step {previous}"
            raise RunError(f"{error} Once that is fixed, the same command without --overwrite {fallback}.") from error

    def update_progress(self, progress: Progress) -> None:
        """Bring the present step's checkpoint up to date, where its weights have not changed."""
        self._write_progress(self.path(progress.step), progress)

    def verified(self, step: int) -> Progress | None:
        """The checkpoint's progress, if all its files are as they were written. Otherwise it warns."""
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
        """The progress of the newest intact checkpoint, or None if the run has no checkpoint yet."""
        steps = self.steps()
        progress = next(filter(None, map(self.verified, steps)), None)
        if steps and progress is None:
            raise RunError(f"No checkpoint in {self.folder} can be read. Start afresh with --overwrite.")
        return progress

    def tensors(self, step: int, allocate: Allocate) -> dict[str, torch.Tensor]:
        shards = self.path(step) / SHARDS
        return _load_shards(shards, allocate) if shards.is_dir() else load_file(self.path(step) / TENSORS)

    def added_and_changed_files(self, step: int) -> list[Path]:
        """The files that someone has put into a checkpoint, or changed there."""
        try:
            added, changed = added_and_changed_files(self.path(step))
        except ModelError:
            added, changed = [], [MANIFEST]
        return [self.path(step) / name for name in (*added, *changed) if not STATE_FILE.fullmatch(name)]

    def prune(self, newest: int, keep: int | None) -> None:
        """Leave `keep` checkpoints, or all, up to step `newest`, and the best step that each of them knows."""
        kept = [step for step in self.steps() if step <= newest][:keep]
        for step in list(kept):
            try:
                kept.append(self._read_progress(step).best_step or step)
            except ModelError:
                kept.remove(step)
        remove_dead_drafts(self.folder)
        for step in set(self.steps()) - {*kept, *self._left_alone}:
            foreign = [self.path(step)] if self.path(step).is_symlink() else self.added_and_changed_files(step)
            if foreign:
                log.warning("The checkpoint of step %d stays, since %s is not as we wrote it.", step, foreign[0])
                self._left_alone.add(step)
                continue
            set_aside_if_earlier(self.path(step))
            # Renamed first, so that a kill part-way leaves no half checkpoint under a good name.
            with draft_path(self.path(step)) as draft:
                self.path(step).rename(draft)

    def _read_progress(self, step: int) -> Progress:
        values = read_versioned(self.path(step) / PROGRESS, FORMAT)
        if values.pop("format") == 1:  # It had one stream.
            values |= {"objectives": {"": values.pop("task", {})}, "details": values.pop("portrait", {})}
        return Progress(**values)

    def _write_progress(self, folder: Path, progress: Progress) -> None:
        write_json(folder / PROGRESS, {"format": FORMAT, **asdict(progress)})


def _save_shards(tensors: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Each process writes its own shards, as safetensors. The default format would have a pickle."""
    from torch.distributed import checkpoint

    ends = list(accumulate(tensor.numel() * tensor.element_size() for tensor in tensors.values()))
    file_size = max(ends[-1] // SHARD_FILES, SMALLEST_SHARD_FILE)
    files = {name: 1 + end // file_size for name, end in zip(tensors, ends, strict=True)}
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    try:
        checkpoint.save(dict(tensors), storage_writer=writer)
    except checkpoint.CheckpointException as failure:
        error = next(iter(failure.failures.values()))[0]
        raise RunError(f"Cannot write {folder}: {os_error_message(error) or summarize(error)}.") from None


def _load_shards(folder: Path, allocate: Allocate) -> dict[str, torch.Tensor]:
    """Each process reads only its shards, on any layout, a single process included."""
    from torch.distributed import checkpoint

    reader = checkpoint.HuggingFaceStorageReader(str(folder))
    stored: Mapping[str, checkpoint.TensorStorageMetadata] = reader.read_metadata().state_dict_metadata  # type: ignore[assignment]
    tensors = {name: allocate(name, metadata.size, metadata.properties.dtype) for name, metadata in stored.items()}
    checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    return tensors
