"""Reads a run's record, metrics and samples from its folder, whether or not it has finished."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from regraft.core.errors import RunError
from regraft.core.files import read_versioned
from regraft.core.redaction import hide_all, remember, with_references
from regraft.core.run_files import DETAILS, FORMAT, RECORD
from regraft.evaluation.result import metric_key

Json = dict[str, Any]
Series = list[tuple[float, float]]


class History:
    def __init__(self, name: str, record: Json, lines: list[Json], samples: list[Json], details: Json) -> None:
        """`lines` are those of metrics.jsonl, each a training step or an evaluation."""
        self.name, self.record, self.samples, self.details = name, record, samples, details
        self.recipe: Json = record["recipe"]
        self.result: Json = record["result"] or {}
        self.baselines: dict[str, Json] = details.get("rivals", {})
        self.steps = [line for line in lines if "eval" not in line]
        self.sets = list(dict.fromkeys(line.get("set", "") for line in self.steps))
        self.evaluations = [{**line["eval"], "step": line["step"]} for line in lines if line.get("eval")]
        self.before = self.evaluations[0] if self.evaluations else {}
        self.after: Json = self.result.get("after") or (self.evaluations[-1] if len(self.evaluations) > 1 else {})
        self.best_metric = str(self.recipe["train"]["best_metric"] or next(iter(self.before), ""))

    @classmethod
    def read(cls, folder: Path) -> "History":
        if not (folder / RECORD).is_file():
            raise RunError(f"{folder} is not a run's folder: it has no {RECORD}.")
        lines = _read_jsonl(folder / "metrics.jsonl")
        record = read_versioned(folder / RECORD, FORMAT)
        details = read_versioned(folder / DETAILS, FORMAT) if (folder / DETAILS).is_file() else {}
        samples = _read_jsonl(folder / "samples.jsonl")
        if record["format"] == 1:  # It stored its secrets.
            remember(record["recipe"])
            record["recipe"], samples, details = with_references(record["recipe"]), hide_all(samples), hide_all(details)
        return cls(str(folder), record, lines, samples, details)

    def interval(self, metric: str) -> list[float]:
        """The 95% interval of the metric's change over the run, or an empty list."""
        ends = [self.result.get("difference", {}).get(f"{metric}/{end}") for end in ("low", "high")]
        return [] if None in ends else ends

    def total(self, name: str) -> float:
        return sum(value for _, value in self.series(name))

    def series(self, name: str, held_out: bool = False) -> Series:
        lines = self.evaluations if held_out else self.steps
        # The sets' losses are on different scales, so each is a series of its own.
        lines = [line | {metric_key(line.get("set", ""), "loss"): line.get("loss")} for line in lines]
        return [(line["step"], line[name]) for line in lines if line.get(name) is not None]


def _read_jsonl(path: Path) -> list[Json]:
    lines = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):  # A run that is going on, or was killed, may have half a last line.
            lines.append(json.loads(line))
    return lines
