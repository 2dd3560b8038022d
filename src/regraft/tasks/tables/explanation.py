"""Each input column's contribution to a prediction: its Shapley value, sampled over fixed orders of the columns.

A path starts at a made-up background row, and takes the explained row's cells one column at a time. A column's
contribution is the mean change at its step, so the contributions add up to the prediction less the background's mean.
Each order is also walked backwards, which is exact for interactions of two columns. Every cell is encoded once.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft.evaluation.plots import Plot, contributions_plot
from regraft.tasks.tables.columns.schema import Schema
from regraft.tasks.tables.columns.types import BACKGROUND_ROWS

# From indices, [mixtures, columns], to each target's outputs. An index is that of the row whose cell is taken, and the
# background's rows come first.
Mixer = Callable[[NDArray[np.int64]], Sequence[Any]]
MIXTURES_PER_BATCH = 4096


def explain(schema: Schema, mix: Mixer, outputs: Sequence[Any]) -> dict[str, list[Any]]:
    """`<target>_base` and `<target>_contributions`, for the rows that have these `outputs`."""
    names = [column.name for column in schema.inputs]
    columns: dict[str, list[Any]] = {name: [] for name in explanation_columns(schema)}
    steps, starts = _paths(len(names))
    backgrounds = [output[:] for output in mix(np.tile(np.arange(BACKGROUND_ROWS)[:, None], len(names)))]
    for row, mixed in enumerate(_mixed_outputs(mix, steps, starts, len(outputs[0]))):
        for target, output, background, between in zip(schema.targets, outputs, backgrounds, mixed, strict=True):
            end = output[row : row + 1]
            first, middle, last = (target.explained(part, end) for part in (background[starts], between, end))
            middle = middle.reshape(len(starts), len(names) - 1, last.shape[1])
            path = np.concatenate([first[:, None], middle, np.tile(last, (len(starts), 1, 1))], 1)
            changes = np.take_along_axis(np.diff(path, axis=1), steps[:, :, None], 1)
            base, contributions = first.mean(0), changes.mean(0)
            if target.column.type not in ("set", "vector"):
                base, contributions = base[0], contributions[:, 0]
            columns[f"{target.name}_base"].append(base.tolist())
            columns[f"{target.name}_contributions"].append(dict(zip(names, contributions.tolist(), strict=True)))
    return columns


def explanation_columns(schema: Schema) -> list[str]:
    return [f"{target.name}_{suffix}" for target in schema.targets for suffix in ("base", "contributions")]


def explanation_plots(schema: Schema, columns: dict[str, list[Any]]) -> list[Plot]:
    """A plot for each target, of the `columns` that `explain` gave."""
    plots = []
    for target in schema.targets:
        rows = columns[f"{target.name}_contributions"]
        values = {column.name: np.hstack([row[column.name] for row in rows]).tolist() for column in schema.inputs}
        unit = "prediction" if target.column.type in ("number", "vector") else "log-odds"
        plots.append(contributions_plot(f"What moves {target.name}", f"contribution to the {unit}", values))
    return plots


def _paths(num_columns: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The step at which each path takes each column, [paths, columns]; and each path's background row."""
    steps = np.random.RandomState(0).rand(BACKGROUND_ROWS, num_columns).argsort(1)  # This generator never changes.
    return np.vstack([steps, num_columns - 1 - steps]), np.tile(np.arange(BACKGROUND_ROWS), 2)


def _mixed_outputs(mix: Mixer, steps: NDArray[Any], starts: NDArray[Any], num_rows: int) -> Iterator[list[Tensor]]:
    """For each row and target, the outputs between the ends of all paths: [paths * (columns - 1), width]."""
    num_columns = steps.shape[1]
    is_taken = steps[:, None, :] < np.arange(1, num_columns)[:, None]
    # With few columns, the paths meet. Each distinct mixture is computed once.
    sources = np.where(is_taken, -1, starts[:, None, None]).reshape(-1, num_columns)
    distinct, inverse = np.unique(sources, axis=0, return_inverse=True)
    size, order = len(distinct), torch.from_numpy(inverse.ravel())
    rows_per_batch = MIXTURES_PER_BATCH // (size + 1) + 1
    for start in range(0, num_rows, rows_per_batch):
        rows = BACKGROUND_ROWS + np.arange(start, min(start + rows_per_batch, num_rows))
        outputs = mix(np.where(distinct < 0, rows[:, None, None], distinct).reshape(-1, num_columns))
        for index in range(len(rows)):
            yield [output[index * size : (index + 1) * size][order] for output in outputs]
