"""Turns a table's features into the matrices that the ensemble's members read. No target is used here."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from regraft.tasks.tables.columns.ramps import ramp_edges, ramps
from regraft.tasks.tables.columns.types import BACKBONE_TYPES, Column, Features
from regraft.tasks.tables.text_encoders import FROZEN_NORM

Tensors = dict[str, Tensor]
ROWS_PER_RAMP, MIN_RAMPS, MAX_RAMPS, MAX_TOTAL_RAMPS = 150, 4, 32, 512
NUM_FREQUENT, NUM_COMPONENTS = 48, 16  # For each column.
RAMPED_TYPES = ("number", "date")


class MemberInputs(NamedTuple):
    """The matrices that members read. Each field is [rows, its width]."""

    numbers: Tensor  # These include binary columns, calendar features and missing-value flags.
    ramps: Tensor  # The piecewise-linear encoding of each number.
    vectors: Tensor  # Backbones' embeddings and wide vector columns, each with a norm of about 1.
    components: Tensor  # The first principal components of `vectors`.
    counts: sparse.csr_array  # One-hot labels and TF-IDF n-grams.
    frequent: Tensor  # Presence of the most frequent terms in `counts`; a cell's number of terms, and their mean idf.
    stacked: Tensor  # The linear member's out-of-fold outputs. Empty except for the stacked trees.

    def take(self, rows: Any) -> "MemberInputs":
        return MemberInputs(*(matrix[rows] for matrix in self))


def member_inputs(columns: Sequence[Column], features: Mapping[str, Features], statistics: Tensors) -> MemberInputs:
    """Build the members' inputs. A column missing from `statistics` is fitted on these rows and added there."""
    num_rows = len(features[columns[0].name].dense)
    blocks: dict[str, list[Tensor]] = {name: [torch.empty(num_rows, 0)] for name in MemberInputs._fields}
    num_ramped = max(1, sum(column.type in RAMPED_TYPES for column in columns))
    num_ramps = min(MAX_RAMPS, MAX_TOTAL_RAMPS // num_ramped, max(MIN_RAMPS, num_rows // ROWS_PER_RAMP))
    for index, column in enumerate(columns):
        dense, counts = torch.from_numpy(features[column.name].dense), features[column.name].counts
        vector = dense[:, :0]
        if column.type in BACKBONE_TYPES:
            dense, vector = dense[:, :1], dense[:, 1:] / FROZEN_NORM
        elif column.type == "vector" and dense.shape[1] > 2 * NUM_COMPONENTS:
            dense, vector = dense[:, -1:], dense[:, :-1] / (dense.shape[1] - 1) ** 0.5
        if f"{index}/range" not in statistics:
            fitted = _column_statistics(dense, vector, counts, num_ramps if column.type in RAMPED_TYPES else 0)
            statistics |= {f"{index}/{key}": tensor.contiguous() for key, tensor in fitted.items()}
        low, high = statistics[f"{index}/range"]
        edges, axes, frequencies = (statistics[f"{index}/{key}"] for key in ("edges", "axes", "usual"))
        span = high - low  # How far a member may extrapolate beyond the training rows.
        blocks["numbers"].append(dense.clamp(low - span, high + span))
        if len(edges) > 2:
            blocks["ramps"].append(torch.from_numpy(ramps(dense[:, :1].numpy(), edges.numpy())))
        blocks["vectors"].append(vector)
        blocks["components"].append(vector @ axes)
        if counts.shape[1]:
            present = counts.sign()
            num_present = present.sum(1)
            mean_idf = (present @ -np.log(frequencies.numpy())) / num_present.clip(1)
            frequent = present[:, frequencies.argsort(descending=True, stable=True)[:NUM_FREQUENT].numpy()].toarray()
            summary = np.column_stack([frequent, np.log1p(num_present) / 2, mean_idf / 4])
            blocks["frequent"].append(torch.from_numpy(summary).float())
    matrices: dict[str, Any] = {name: torch.cat(tensors, 1) for name, tensors in blocks.items()}
    matrices["counts"] = sparse.hstack([features[column.name].counts for column in columns], "csr")
    return MemberInputs(**matrices)


def _column_statistics(dense: Tensor, vector: Tensor, counts: sparse.csr_array, num_ramps: int) -> Tensors:
    centred = vector - vector.mean(0)
    return {
        "range": torch.stack([dense.amin(0), dense.amax(0)]),
        "edges": torch.from_numpy(ramp_edges(dense[:, :1].numpy(), num_ramps)),
        "axes": torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -NUM_COMPONENTS:],
        "usual": torch.from_numpy((counts.sign().sum(0) + 1) / (len(dense) + 1)).float(),  # Document frequencies.
    }
