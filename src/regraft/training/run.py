"""A run's folder: whether it may be started or resumed, its log, and its final model."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import yaml
from safetensors.numpy import load_file, save_file

from regraft.backbone.model import Model
from regraft.backbone.source import Source
from regraft.errors import ModelError, RunError
from regraft.evaluation.comparison import Resampled
from regraft.evaluation.result import finite
from regraft.files import read_versioned, remove, staged, write_json, write_text
from regraft.progress import log
from regraft.run_files import BASE, DETAILS, FORMAT, LOCK, RECORD, REPORT, RESAMPLED
from regraft.settings import flatten
from regraft.training.checkpoints import STATE, Checkpoints
from regraft.training.trackers import TRACKER_FILES

REPLACED = ".replaced"
LOGS = ("metrics.jsonl", "samples.jsonl")
OUR_FILES = ("model", "checkpoints", "recipe.yaml", *LOGS, *TRACKER_FILES, DETAILS, REPORT, RESAMPLED)

# These change how a run is carried out and not what it learns. Data is compared by content, not by name.
MAY_DIFFER = re.compile(
    r"output|device|engine|model\.precision|parallel\..*|data\.(train|eval)(\..*\.source)?|data\.unused|"
    r"train\.(max_tokens|recompute|save_every|eval_every|epochs|max_steps|tensorboard|trackers|keep_checkpoints)"
)
USERS_CODE = re.compile(r"callbacks|(.*\.)?function")  # It may be mended once it has failed.


@dataclass(frozen=True)
class Plan:
    """What a command asks of a run."""

    recipe: dict[str, Any]
    fingerprints: dict[str, str]  # Of what the recipe only names: its data and its starting weights.
    steps: int
    free: frozenset[str] = frozenset()  # Further keys that may differ, having been left to the device.
    rows: dict[str, int] = field(default_factory=dict)  # How many were `read` and `dropped`.
    card: dict[str, Any] = field(default_factory=dict)  # For the model's card.
    defaults: dict[str, Any] = field(default_factory=dict)  # By dotted key.
    bases: tuple[str, ...] = ()  # The names of the models that the trained one cannot do without.
    ledger: tuple[str, ...] = ()  # What was made of each set's columns.


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.model = self.folder / "model"
        self.checkpoints = Checkpoints(self.folder / "checkpoints")

    @property
    def record(self) -> dict[str, Any] | None:
        path = self.folder / RECORD
        return read_versioned(path, FORMAT) if path.is_file() else None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other commands out while this one lives. Folders made for that go again if they stay empty."""
        self.check_ownership()
        made = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
        lock = filelock.FileLock(self.folder / LOCK)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1)
        except filelock.Timeout:
            raise RunError(f"Another command is training in {self.folder}. Stop it, or pick another output.") from None
        except OSError as error:
            raise RunError(f"Cannot write in {self.folder}: {error.strerror}.") from None
        try:
            yield
        finally:
            with suppress(OSError):
                (self.folder / LOCK).unlink()
                for folder in made:
                    folder.rmdir()
            lock.release()

    @property
    def is_in_use(self) -> bool:
        return (self.folder / LOCK).exists()

    def is_claimed(self) -> bool:
        """As this machine sees it. A network file system may take a moment to show another's file."""
        deadline = time.monotonic() + 60
        while not self.is_in_use and time.monotonic() < deadline:
            time.sleep(0.5)
        return self.is_in_use

    def check_ownership(self) -> None:
        try:
            ours = self.record is not None
        except ModelError as error:
            raise RunError(f"{error} Pick another output.") from None
        if ours:
            return
        existing = next(path for path in (self.folder, *self.folder.absolute().parents) if os.path.lexists(path))
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise RunError(f"Cannot make a run at {self.folder}: {existing} is not a folder that can be written.")
        if existing == self.folder and not all(
            path.name in (LOCK, f".{RECORD}.partial") or BASE.search(path.name) for path in self.folder.iterdir()
        ):
            raise RunError(
                f"{self.folder} holds files and is not a regraft run, so it is left alone. Pick another output."
            )

    def compare(self, plan: Plan) -> dict[str, Any] | None:
        """Refuse a plan that is not this run's. Returns the run's result if it has done all that is asked."""
        record = self.record
        if record is None:
            return None
        mending = record.get("code_failed") or record.get("reward_failed")  # The second is the first release's.
        # A key that the record lacks came with a later release, and its default is what this run did.
        before, now = plan.defaults | flatten(record["recipe"]), plan.defaults | flatten(plan.recipe)
        differences = [
            f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
            for key in before | now
            if _set_values(before.get(key)) != _set_values(now.get(key))
            and not (MAY_DIFFER.fullmatch(key) or key in plan.free or (mending and USERS_CODE.fullmatch(key)))
        ]
        changed = sorted(dict(record["fingerprints"].items() ^ plan.fingerprints.items()))
        differences += [f"the content of {k} has changed" for k in changed if not (mending and USERS_CODE.fullmatch(k))]
        if plan.steps < record["steps"] and not differences:
            differences = [f"train.epochs and train.max_steps gave {record['steps']} steps and now give {plan.steps}"]
        if differences:
            raise RunError(
                f"{self.folder} holds another run: {'; '.join(differences)}. "
                "Pick another output, or replace that run with --overwrite (overwrite=True in Python)."
            )
        if changed:
            log.warning("Going on after the failure, with changed code: %s.", ", ".join(changed))
        result: dict[str, Any] | None = record["result"]
        if result and not self.checkpoints.steps() and (plan.steps > record["steps"] or not self.model.exists()):
            raise RunError(f"{self.folder} has no checkpoint left to go on from. Start afresh with --overwrite.")
        if plan.steps > record["steps"]:
            log.warning("The schedule changes: it was for %d steps and is now for %d.", record["steps"], plan.steps)
            return None
        return result if self.model.exists() else None

    def begin(self, plan: Plan, log_sizes: dict[str, int], overwrite: bool, command: str | None) -> None:
        if overwrite and self.record:  # It stays until the new run has made a step.
            self.forget_replaced()
            (self.folder / REPLACED).mkdir()
            shutil.copy(self.folder / RECORD, self.folder / REPLACED)
            for path in filter(os.path.lexists, (self.folder / name for name in OUR_FILES)):
                path.rename(self.folder / REPLACED / path.name)
        for name in (REPORT, DETAILS):
            remove(self.folder / name)
        record = {"recipe": plan.recipe, "fingerprints": plan.fingerprints, "steps": plan.steps, "result": None}
        record |= {
            "rows": plan.rows,
            "ledger": plan.ledger,
            "begun_by": command,
            "bases": [Path(name).name for name in plan.bases],
        }
        write_json(self.folder / RECORD, {"format": FORMAT, **record})
        heading = f"# regraft recipe, format {FORMAT}\n"
        write_text(
            self.folder / "recipe.yaml", heading + yaml.safe_dump(plan.recipe, sort_keys=False, allow_unicode=True)
        )
        for name in LOGS:
            if (self.folder / name).exists():  # Steps after the checkpoint will be made again.
                os.truncate(self.folder / name, min(log_sizes.get(name, 0), (self.folder / name).stat().st_size))

    def log(self, name: str, line: dict[str, Any]) -> int:
        """Append to one of the run's logs. Returns the file's new size."""
        try:
            with (self.folder / name).open("ab") as file:
                file.write(json.dumps(finite(line)).encode() + b"\n")
                return file.tell()
        except OSError as error:
            raise RunError(f"Cannot write {self.folder / name}: {error.strerror}.") from None

    def finish(self, kept_step: int, result: dict[str, Any], details: dict[str, Any]) -> None:
        with staged(self.model) as draft:
            shutil.copytree(self.checkpoints.path(kept_step), draft, ignore=shutil.ignore_patterns(STATE))
        self.forget_replaced()
        write_json(self.folder / DETAILS, {"format": FORMAT, **details})
        write_json(self.folder / RECORD, {**(self.record or {}), "result": result})

    def allow_mended_code(self) -> None:
        write_json(self.folder / RECORD, {**(self.record or {}), "code_failed": True})

    def keep_resampled(self, resampled: Resampled) -> None:
        with staged(self.folder / RESAMPLED) as draft:
            save_file(dict(resampled), draft)

    def resampled(self) -> Resampled:
        return load_file(self.folder / RESAMPLED) if (self.folder / RESAMPLED).exists() else {}

    def prune_bases(self) -> None:
        """A copy of a Python object stays only while an adapter stands on it."""
        needed = (self.record or {}).get("bases", ())
        for path in list(self.folder.glob("*base-*")):
            if BASE.search(path.name) and path.name not in needed:
                remove(path)

    def discard_if_empty(self) -> None:
        """Leave nothing behind of a run that never made a step, and put back any that it replaced."""
        if not (self.checkpoints.steps() or self.model.exists()):
            for name in (*OUR_FILES, RECORD):
                remove(self.folder / name)
            for path in list((self.folder / REPLACED).glob("*")):
                path.rename(self.folder / path.name)
            self.forget_replaced()

    def forget_replaced(self) -> None:
        remove(self.folder / REPLACED)

    def protect(self, inputs: Mapping[str, Source], model: Model) -> None:
        """Refuse models that this run would remove, and bases that another run will."""
        home = self.folder.resolve()

        def others(places: Iterable[Source]) -> list[Path]:
            paths = (Path(place.name) for place in places if place.revision is None)
            return [path for path in paths if not (path.parent == home and BASE.fullmatch(path.name))]

        for key, source in inputs.items():
            if any(path.is_relative_to(home) for path in others(source.lineage)):
                raise RunError(f"The {key} {source.name} would be lost with {self.folder}. Pick another output.")
        for folder in others(model.bases()):
            if (folder.parent.parent / RECORD).exists():
                raise RunError(f"An adapter cannot stand on {folder}, as checkpoints are pruned. Export it first.")
            if (folder.parent / RECORD).exists():
                log.warning("This adapter will need %s as it is now: do not extend or overwrite that run.", folder)


def _set_values(value: Any) -> Any:
    """Without the unset keys of the groups in a list, to which a later release may have added."""
    if isinstance(value, dict):
        return {key: _set_values(own) for key, own in value.items() if own is not None}
    return list(map(_set_values, value)) if isinstance(value, list | tuple) else value
