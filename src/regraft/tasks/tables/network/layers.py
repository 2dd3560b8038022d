"""The network's layers: one that maps each column to a vector, and the combiners that join those vectors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from regraft.engine.devices import to_device
from regraft.tasks.tables.columns.types import Features
from regraft.tasks.tables.settings import CombinerSettings

Vectors = dict[str, Tensor]  # By column: [rows, that column's width].
MLP_SCALE = 0.1  # The MLP has far more weights than the skip connection, and would overfit before that has learned.
DAMPING = 0.3  # On few rows, a frozen backbone's many features would overfit before the other columns are learned.


class ColumnLayer(nn.Module):
    """The column's numbers, beside the weighted sum of its labels' or n-grams' embeddings."""

    def __init__(self, sample: Features, width: int, dropout: float, damped: bool) -> None:
        super().__init__()
        vocabulary, self.dropout, self.damped = sample.counts.shape[1], dropout, damped
        self.width = sample.dense.shape[1] + (width if vocabulary else 0)
        # Initialised small, so that a rare value adds almost nothing.
        self.table = nn.Parameter(0.01 * torch.randn(vocabulary, width)) if vocabulary else None

    def forward(self, features: Features, device: torch.device) -> Tensor:
        dense, counts = to_device(features.dense, device), features.counts
        if self.damped:
            dense, counts = DAMPING * nn.functional.dropout(dense, self.dropout, self.training), DAMPING * counts
        if self.table is None:
            return dense
        indices, offsets = (to_device(array.astype(np.int64), device) for array in (counts.indices, counts.indptr))
        weights = nn.functional.dropout(to_device(counts.data, device), self.dropout, self.training)
        summed = nn.functional.embedding_bag(indices, self.table, offsets[:-1], mode="sum", per_sample_weights=weights)
        return torch.cat([dense, summed], 1)


def _mlp(inputs: int, settings: CombinerSettings, min_layers: int = 0) -> nn.Sequential:
    widths = [inputs] + [settings.width] * max(settings.layers or 0, min_layers)
    blocks = ([nn.Linear(size, settings.width), nn.GELU(), nn.Dropout(settings.dropout or 0)] for size in widths[:-1])
    return nn.Sequential(*(layer for block in blocks for layer in block))


class Concat(nn.Module):
    """An MLP, concatenated with its own input, so that the decoder can learn a linear relation directly."""

    def __init__(self, widths: dict[str, int], settings: CombinerSettings) -> None:
        super().__init__()
        self.layers = _mlp(sum(widths.values()), settings)
        self.width = sum(widths.values()) + (settings.width if settings.layers else 0)

    def forward(self, vectors: Vectors) -> Tensor:
        inputs = torch.cat(list(vectors.values()), 1)
        return torch.cat([inputs, MLP_SCALE * self.layers(inputs)], 1) if len(self.layers) else inputs


class Transformer(nn.Module):
    """One token for each column. Each column has its own projection, whose bias tells the columns apart."""

    def __init__(self, widths: dict[str, int], settings: CombinerSettings) -> None:
        super().__init__()
        self.width = width = settings.width
        self.tokens = nn.ModuleList(nn.Linear(size, width) for size in widths.values())
        shape = width, settings.heads or 4, 2 * width, settings.dropout or 0
        blocks = (
            nn.TransformerEncoderLayer(*shape, batch_first=True, norm_first=True) for _ in range(settings.layers or 0)
        )
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, vectors: Vectors) -> Tensor:
        tokens = [project(vector) for project, vector in zip(self.tokens, vectors.values(), strict=True)]
        return torch.as_tensor(self.blocks(torch.stack(tokens, 1))).mean(1)


class Comparator(nn.Module):
    """A vector for each of two groups of columns; then their dot product, product and absolute difference."""

    def __init__(self, widths: dict[str, int], settings: CombinerSettings) -> None:
        super().__init__()
        self.groups = settings.groups or []
        self.towers = nn.ModuleList(_mlp(sum(widths[name] for name in group), settings, 1) for group in self.groups)
        self.width = 1 + 2 * settings.width

    def forward(self, vectors: Vectors) -> Tensor:
        pairs = zip(self.towers, self.groups, strict=True)
        left, right = (tower(torch.cat([vectors[name] for name in group], 1)) for tower, group in pairs)
        return torch.cat([(left * right).sum(1, keepdim=True), left * right, (left - right).abs()], 1)


COMBINERS: dict[str, Any] = {"concat": Concat, "transformer": Transformer, "comparator": Comparator}
