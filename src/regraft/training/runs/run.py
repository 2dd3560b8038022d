"""A run's folder: whether it may be started or resumed, its log, and its final model."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file, save_file

from regraft.core.errors import ModelError, RunError
from regraft.core.files import (
    atomic_write,
    check_unused,
    folder_lock,
    nonfinite_to_none,
    read_json,
    read_versioned,
    remove,
    remove_dead_drafts,
    write_json,
)
from regraft.core.progress import log
from regraft.core.redaction import hide_all
from regraft.core.run_files import BASE, DETAILS, FORMAT, LOCK, LOGS, RECIPE, RECORD, REPORT, RESAMPLED, SPLITS, is_run
from regraft.core.settings import flatten
from regraft.data.cells import ensure_list
from regraft.evaluation.result import Metrics
from regraft.models.loading.source import Source
from regraft.models.saving.card import with_training
from regraft.models.saving.copies import copies_in
from regraft.models.saving.folders import MANIFEST, check_replaceable, replacing, write_manifest
from regraft.training.runs.checkpoints import Checkpoints
from regraft.training.runs.ownership import digest_of_copy, foreign_files, is_ours, recipe_text
from regraft.training.runs.plan import Plan
from regraft.training.trackers import TRACKER_FILES

REPLACED = ".replaced"
OUR_FILES = ("model", "checkpoints", RECIPE, *LOGS, *TRACKER_FILES, DETAILS, REPORT, RESAMPLED, SPLITS)


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.model = self.folder / "model"
        self.checkpoints = Checkpoints(self.folder / "checkpoints")

    @property
    def record(self) -> dict[str, Any]:
        """Empty if the run has not begun."""
        path = self.folder / RECORD
        record = read_versioned(path, FORMAT) if path.is_file() else {}
        if record and not is_run(self.folder):
            raise ModelError(f"{path} is another program's, so {self.folder} is not a regraft run.")
        return record

    def latest_model(self) -> Source | None:
        """The newest checkpoint whose manifest can be read, or else the final model."""
        for folder in (*map(self.checkpoints.path, self.checkpoints.steps()), self.model):
            with suppress(ModelError):
                if (source := Source(str(folder.resolve()))).manifest:
                    return source
        return None

    def load_arrays(self, name: str) -> dict[str, Any]:
        return load_file(self.folder / name) if (self.folder / name).exists() else {}

    def save_arrays(self, name: str, arrays: Mapping[str, Any]) -> None:
        if arrays:
            with atomic_write(self.folder / name) as draft:
                save_file(dict(arrays), draft)

    def locked(self) -> AbstractContextManager[None]:
        self.check_ownership()
        return folder_lock(self.folder / LOCK, "training")

    @property
    def is_in_use(self) -> bool:
        return (self.folder / LOCK).exists()

    def wait_for_lock_file(self) -> bool:
        """Whether this machine sees the lock. A network file system may take a moment to show it."""
        deadline = time.monotonic() + 60
        while not self.is_in_use and time.monotonic() < deadline:
            time.sleep(0.5)
        return self.is_in_use

    def check_ownership(self) -> None:
        try:
            if not self.record:
                check_unused(self.folder, "run", lambda name: name == LOCK or BASE.fullmatch(name))
        except ModelError as error:
            raise RunError(f"{error} Pick another output.") from None

    def check_files(self, plan: Plan, overwrite: bool) -> None:
        """Refuse, before any work, a command that would destroy a file which the run did not write."""
        if not (record := self.record):
            return
        try:
            logs = [self.folder / name for name in (*LOGS, DETAILS)]
            at_risk = [path for path in logs if os.path.lexists(path) and not is_ours(path, record)]
            if overwrite:
                at_risk += islice(foreign_files(self.folder, record), 1)
            check_replaceable(self.model, by_its_run=True)
        except ModelError as error:
            raise RunError(str(error)) from None
        links = [path for path in (self.model, self.checkpoints.folder) if path.is_symlink()]
        at_risk += [link for link in links if is_run(link.resolve().parent)]
        replaced = [(self.folder / name).resolve() for name in OUR_FILES] if overwrite else []
        for value in flatten(plan.recipe.get("data", {})).values():
            names = (name for name in ensure_list(value) if isinstance(name, str))
            at_risk += [Path(name) for name in names if Path(os.path.realpath(name)) in replaced]
        if at_risk:
            kind = "a link" if at_risk[0].is_symlink() else "an input, or is not as this run wrote it"
            raise RunError(f"{at_risk[0]} is {kind}, so it is left alone. Move it away, or pick another output.")

    def check_disk_space(self, trained_parameters: int) -> None:
        """Refuse a disk too full for a checkpoint, which takes at least two fp32 copies of each trained weight."""
        folder = next(filter(Path.exists, (self.checkpoints.folder, *self.checkpoints.folder.absolute().parents)))
        usage, needed = shutil.disk_usage(folder), 8 * trained_parameters
        if usage.total and usage.free < needed and not self.checkpoints.steps():  # Some mounts report no size.
            raise RunError(
                f"No space left in {folder} for a checkpoint, which takes over {needed / 1e6:,.1f} MB. "
                f"{usage.free / 1e6:,.1f} MB are free."
            )

    def compare(self, plan: Plan) -> dict[str, Any] | None:
        """Refuse a plan that is not this run's. Returns the run's result if it has done all that is asked."""
        record = plan.upgraded_record or self.record
        if not record:
            return None
        if differences := plan.differences(record):
            raise RunError(
                f"{self.folder} holds another run: {'; '.join(differences)}. "
                "Pick another output, or replace that run with --overwrite (overwrite=True in Python)."
            )
        if changed := plan.changed_content(record):
            log.warning("Going on after the failure, with changed code: %s.", ", ".join(changed))
        result: dict[str, Any] | None = record["result"]
        if result and not self.checkpoints.steps() and (plan.steps > record["steps"] or not self.model.exists()):
            raise RunError(f"{self.folder} has no checkpoint left to go on from. Start afresh with --overwrite.")
        if plan.steps > record["steps"]:
            log.warning("The schedule changes: it was for %d steps and is now for %d.", record["steps"], plan.steps)
            return None
        return result if self.model.exists() else None

    def begin(self, plan: Plan, log_sizes: dict[str, int], overwrite: bool, command: str | None) -> None:
        """Record the plan, and truncate the logs to the `log_sizes` of the checkpoint that the run resumes from."""
        # Checkpoints from before an upgrade may stand on a base that the plan no longer names.
        bases = [] if overwrite else self.record.get("bases", [])
        if overwrite and self.record:  # The old run is kept until the new one has made a step.
            self.remove_replaced_run()
            (self.folder / REPLACED).mkdir()
            shutil.copy(self.folder / RECORD, self.folder / REPLACED)
            for path in (*self._our_paths(OUR_FILES), *copies_in(self.folder)):
                path.rename(self.folder / REPLACED / path.name)
        remove_dead_drafts(self.folder)
        for path in self._our_paths((REPORT, DETAILS, RECIPE)):
            path.unlink()
        record = {"recipe": plan.recipe, "fingerprints": plan.fingerprints, "steps": plan.steps, "result": None}
        record |= {
            "pinned": plan.pinned,
            "rows": plan.rows,
            "ledger": plan.summary,
            "begun_by": command,
            "bases": sorted({*bases, *(Path(name).name for name in plan.bases)}),
        }
        if plan.upgraded_record:  # The record comes last, so after a kill the run is upgraded again.
            self.save_arrays(SPLITS, plan.splits)
            remove(self.folder / RESAMPLED)  # Those resamples would not pair with today's.
        write_json(self.folder / RECORD, {"format": FORMAT, **record})
        self.save_arrays(SPLITS, plan.splits)
        if not os.path.lexists(self.folder / RECIPE):
            with atomic_write(self.folder / RECIPE) as draft:
                draft.write_text(recipe_text(plan.recipe), "utf-8")
        for name in (RECIPE, REPORT):
            if os.path.lexists(self.folder / name) and not self._our_paths([name]):
                log.warning("%s is not as we wrote it, so it stays as it is.", self.folder / name)
        for name in LOGS:
            if (self.folder / name).exists():  # Steps after the checkpoint will be made again.
                os.truncate(self.folder / name, min(log_sizes.get(name, 0), (self.folder / name).stat().st_size))

    def log(self, name: str, line: dict[str, Any]) -> int:
        """Append to one of the run's logs. Returns the file's new size."""
        try:
            with (self.folder / name).open("ab") as file:
                file.write(json.dumps(hide_all(nonfinite_to_none(line))).encode() + b"\n")
                return file.tell()
        except OSError as error:
            raise RunError(f"Cannot write {self.folder / name}: {error.strerror}.") from None

    def finish(self, kept_step: int, result: dict[str, Any], details: dict[str, Any]) -> None:
        checkpoint = self.checkpoints.path(kept_step)
        with replacing(self.model.resolve(), by_its_run=True) as draft:
            for name in (*read_json(checkpoint / MANIFEST)["files"], MANIFEST):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(checkpoint / name, draft / name)
            _write_card_metrics(draft, result.get("after"))
        self.remove_replaced_run()
        write_json(self.folder / DETAILS, {"format": FORMAT, **details})
        write_json(self.folder / RECORD, {**self.record, "result": result})

    def mark_code_failed(self) -> None:
        write_json(self.folder / RECORD, {**self.record, "code_failed": True})

    def prune_bases(self) -> None:
        """Remove the copies of Python objects that no adapter needs as its base."""
        needed = self.record.get("bases", ())
        for path in list(self.folder.glob("base-*")):
            if path.name not in needed and path.name == f"base-{digest_of_copy(path)}":
                remove(path)

    def discard_if_empty(self) -> None:
        """Leave nothing behind of a run that never made a step, and put back any that it replaced."""
        record = self.record
        if record and not (self.checkpoints.steps() or self.model.exists() or any(foreign_files(self.folder, record))):
            for path in (*self._our_paths((*OUR_FILES, RECORD)), *copies_in(self.folder)):
                remove(path)
            for path in list((self.folder / REPLACED).glob("*")):
                path.rename(self.folder / path.name)
            self.remove_replaced_run()

    def remove_replaced_run(self) -> None:
        remove(self.folder / REPLACED)

    def _our_paths(self, names: Iterable[str]) -> list[Path]:
        """The files among `names` that the run wrote. `check_files` has checked the content of the folders."""
        paths, record = [self.folder / name for name in names], self.record
        return [path for path in paths if (path.is_dir() and not path.suffix) or is_ours(path, record)]

    def protect(self, inputs: Mapping[str, Source]) -> None:
        """Refuse models that this run would remove."""
        home = self.folder.resolve()
        for key, source in inputs.items():
            for path in (Path(ancestor.name) for ancestor in source.lineage if ancestor.revision is None):
                if path.is_relative_to(home) and not (path.parent == home and BASE.fullmatch(path.name)):
                    raise RunError(f"The {key} {source.name} would be lost with {self.folder}. Pick another output.")


def _write_card_metrics(model: Path, metrics: Metrics | None) -> None:
    """Put `metrics` on the card. A checkpoint's own are too optimistic if they chose that step."""
    manifest = read_json(model / MANIFEST)
    if not metrics or manifest["training"].get("metrics") == metrics:
        return
    manifest["training"]["metrics"] = metrics
    card = model / "README.md"
    card.write_text(with_training(card.read_text("utf-8"), manifest["training"]), "utf-8", "replace")
    write_manifest(model, manifest)
