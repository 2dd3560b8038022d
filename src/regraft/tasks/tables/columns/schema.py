"""All the columns of one model, and their saved form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from regraft.tasks.tables.columns.targets import TARGETS, Target, TargetFit
from regraft.tasks.tables.columns.types import Binary, Column, restore_column


@dataclass(frozen=True)
class Schema:
    inputs: list[Column]
    targets: list[Target]
    split_column: str | None = None  # The training table's split column.

    def __post_init__(self) -> None:
        for column in self.inputs:
            if isinstance(column, Binary):
                column.is_fitted_input = True

    @property
    def columns(self) -> list[Column]:
        return [*self.inputs, *(target.column for target in self.targets)]

    def as_json(self) -> dict[str, Any]:
        return {
            "inputs": [column.model_dump() for column in self.inputs],
            "targets": [{"column": t.column.model_dump(), **t.fit.model_dump()} for t in self.targets],
            "split_column": self.split_column,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Schema":
        targets = [TARGETS[t["column"]["type"]](restore_column(t["column"]), TargetFit(**t)) for t in saved["targets"]]
        return cls(list(map(restore_column, saved["inputs"])), targets, saved.get("split_column"))


def saved_columns(manifest: Mapping[str, Any]) -> dict[str, Column]:
    """The columns of a saved model, by name. Empty if it is no table model."""
    schema = manifest.get("schema", {"inputs": [], "targets": []})
    columns = [*schema["inputs"], *(target["column"] for target in schema["targets"])]
    return {column["name"]: restore_column(column) for column in columns}
