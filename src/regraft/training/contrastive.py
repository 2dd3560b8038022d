"""Supervised contrastive training on labelled rows, for embedders and classifiers."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from regraft.data.label_set import LabelSet
from regraft.data.shapes.reader import Examples


def supervised_contrastive(vectors: Tensor, membership: Tensor, scale: float) -> Tensor:
    """Khosla et al., 2020: among the batch, each vector must pick those that share its classes.

    vectors: [inputs, width]; membership: [inputs, classes], boolean. A positive counts once for each shared class.
    """
    vectors, is_self = normalize(vectors, dim=-1), torch.eye(len(vectors), dtype=torch.bool, device=vectors.device)
    logprobs = (scale * vectors @ vectors.T).masked_fill(is_self, torch.finfo(vectors.dtype).min).log_softmax(1)
    shared = (membership.float() @ membership.float().T).masked_fill(is_self, 0)
    totals = shared.sum(1)
    return -((logprobs * shared).sum(1) / totals.clamp(min=1)).sum() / (totals > 0).sum().clamp(min=1)


class ClassBatches:
    """Completes a batch of rows so that each has a positive: its class's name, or else another row of its class."""

    def __init__(self, data: Examples, label_set: LabelSet, use_names: bool) -> None:
        self._data, self._label_set = data, label_set
        self.names = label_set.descriptions() if use_names else None
        self._rows_of: dict[int, list[int]] = defaultdict(list)
        for index, row in enumerate(data):
            for label in label_set.indices(row):
                self._rows_of[label].append(index)

    def complete(self, batch: list[int], step: int) -> tuple[list[Any], NDArray[np.bool_]]:
        """The inputs for the rows of these indices, and their membership, [inputs, the batch's classes]."""
        rows = [self._data[index] for index in batch]
        labels = list(map(self._label_set.indices, rows))
        classes, counts = np.unique([label for found in labels for label in found], return_counts=True)
        inputs = [row.input for row in rows]
        if self.names:
            inputs += [self.names[label] for label in classes]
            labels += [[label] for label in classes]
        else:
            random, taken = np.random.default_rng([step, *batch]), set(batch)
            for label in classes[counts == 1]:
                if others := [index for index in self._rows_of[label] if index not in taken]:
                    taken.add(partner := others[random.integers(len(others))])
                    inputs.append(self._data[partner].input)
                    labels.append(self._label_set.indices(self._data[partner]))
        return inputs, np.array([np.isin(classes, found) for found in labels])
