"""A table's features in the forms that the members read. None of this sees a target."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from regraft.tasks.tables.columns.ramps import ramp_edges, ramps
from regraft.tasks.tables.columns.types import Column, Features
from regraft.tasks.tables.encoders import FROZEN_LENGTH

Tensors = dict[str, Tensor]
ROWS_IN_A_PIECE, FEWEST_PIECES, MOST_PIECES, MOST_PIECES_IN_ALL = 150, 4, 32, 512
FREQUENT, COMPONENTS = 48, 16  # For each column.


class Design(NamedTuple):
    """Each part is [rows, its width]."""

    numbers: Tensor  # With the truths, the calendar, and the flags for missing.
    pieces: Tensor  # Each number again, as ramps between its quantiles.
    vectors: Tensor  # Backbones' and long ones of the user's, each about 1 long.
    components: Tensor  # Their first principal ones.
    counts: sparse.csr_array  # All labels and n-grams.
    frequent: Tensor  # The most frequent of those; how many a cell has, and how rare they are.

    def take(self, rows: Any) -> "Design":
        return Design(*(part[rows] for part in self))


def design_of(columns: Sequence[Column], features: Mapping[str, Features], fitted: Tensors) -> Design:
    """What `fitted` lacks is fitted on these rows, and is added to it."""
    size = len(features[columns[0].name].dense)
    parts: dict[str, list[Tensor]] = {name: [torch.empty(size, 0)] for name in Design._fields}
    most = min(MOST_PIECES, MOST_PIECES_IN_ALL // max(1, sum(own.type in ("number", "date") for own in columns)))
    for number, column in enumerate(columns):
        dense, counts = torch.from_numpy(features[column.name].dense), features[column.name].counts
        vector = dense[:, :0]
        if column.type in ("text", "image"):
            dense, vector = dense[:, :1], dense[:, 1:] / FROZEN_LENGTH
        elif column.type == "vector" and dense.shape[1] > 2 * COMPONENTS:
            dense, vector = dense[:, -1:], dense[:, :-1] / (dense.shape[1] - 1) ** 0.5
        if f"{number}/range" not in fitted:
            pieces = min(most, max(FEWEST_PIECES, size // ROWS_IN_A_PIECE)) * (column.type in ("number", "date"))
            fitted |= {f"{number}/{key}": own.contiguous() for key, own in _fit(dense, vector, counts, pieces).items()}
        ends, edges, axes, usual = (fitted[f"{number}/{key}"] for key in ("range", "edges", "axes", "usual"))
        reach = ends[1] - ends[0]  # A line is followed only so far beyond the training rows.
        parts["numbers"].append(dense.clamp(ends[0] - reach, ends[1] + reach))
        if len(edges) > 2:
            parts["pieces"].append(torch.from_numpy(ramps(dense[:, :1].numpy(), edges.numpy())))
        parts["vectors"].append(vector)
        parts["components"].append(vector @ axes)
        if counts.shape[1]:
            present = counts.sign()
            several = present.sum(1)
            rarity = (present @ -np.log(usual.numpy())) / several.clip(1)
            common = present[:, usual.argsort(descending=True, stable=True)[:FREQUENT].numpy()].toarray()
            summary = np.column_stack([common, np.log1p(several) / 2, rarity / 4])
            parts["frequent"].append(torch.from_numpy(summary).float())
    joined: dict[str, Any] = {name: torch.cat(own, 1) for name, own in parts.items()}
    return Design(**joined | {"counts": sparse.hstack([features[own.name].counts for own in columns], "csr")})


def _fit(dense: Tensor, vector: Tensor, counts: sparse.csr_array, pieces: int) -> Tensors:
    centred = vector - vector.mean(0)
    return {
        "range": torch.stack([dense.amin(0), dense.amax(0)]),
        "edges": torch.from_numpy(ramp_edges(dense[:, :1].numpy(), pieces)),
        "axes": torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -COMPONENTS:],
        "usual": torch.from_numpy((counts.sign().sum(0) + 1) / (len(dense) + 1)).float(),
    }
