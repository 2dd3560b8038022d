"""A table model's own layers: each column to a vector, and the combiners that join them."""

import numpy as np
import torch
from torch import Tensor, nn

from regraft.engine.devices import to_device
from regraft.tasks.tables.columns.types import Features
from regraft.tasks.tables.settings import CombinerSettings

Vectors = dict[str, Tensor]  # By column: [rows, that column's width].
DEEP_SHARE = 0.1  # The dense layers have far more weights than the direct way, and would overfit before it has learned.
DAMPING = 0.3  # Or a frozen backbone's many features learn few rows by heart before other columns are heard.


class ColumnLayer(nn.Module):
    """The column's numbers, beside the weighted sum of its labels' or n-grams' embeddings."""

    def __init__(self, sample: Features, width: int, dropout: float, damped: bool) -> None:
        super().__init__()
        vocabulary, self.dropout, self.damped = sample.counts.shape[1], dropout, damped
        self.width = sample.dense.shape[1] + width * bool(vocabulary)
        # Small, so that a value which training seldom met adds next to nothing.
        self.table = nn.Parameter(0.01 * torch.randn(vocabulary, width)) if vocabulary else None

    def forward(self, features: Features, device: torch.device) -> Tensor:
        dense, counts = to_device(features.dense, device), features.counts
        if self.damped:
            dense, counts = DAMPING * nn.functional.dropout(dense, self.dropout, self.training), DAMPING * counts
        if self.table is None:
            return dense
        places, bounds = (to_device(part.astype(np.int64), device) for part in (counts.indices, counts.indptr))
        weights = nn.functional.dropout(to_device(counts.data, device), self.dropout, self.training)
        summed = nn.functional.embedding_bag(places, self.table, bounds[:-1], mode="sum", per_sample_weights=weights)
        return torch.cat([dense, summed], 1)


def _dense_layers(inputs: int, settings: CombinerSettings, least: int = 0) -> nn.Sequential:
    widths = [inputs] + [settings.width] * max(settings.layers or 0, least)
    blocks = ([nn.Linear(size, settings.width), nn.GELU(), nn.Dropout(settings.dropout or 0)] for size in widths[:-1])
    return nn.Sequential(*(layer for block in blocks for layer in block))


class Concat(nn.Module):
    """Dense layers, with their input passed on beside them, so that a linear relation needs no learning in them."""

    def __init__(self, widths: dict[str, int], settings: CombinerSettings) -> None:
        super().__init__()
        self.layers = _dense_layers(sum(widths.values()), settings)
        self.width = sum(widths.values()) + settings.width * bool(settings.layers)

    def forward(self, vectors: Vectors) -> Tensor:
        joined = torch.cat(list(vectors.values()), 1)
        return torch.cat([joined, DEEP_SHARE * self.layers(joined)], 1) if len(self.layers) else joined


class Transformer(nn.Module):
    """One token a column. Each has a projection of its own, whose bias tells the columns apart."""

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
        self.towers = nn.ModuleList(_dense_layers(sum(map(widths.__getitem__, g)), settings, 1) for g in self.groups)
        self.width = 1 + 2 * settings.width

    def forward(self, vectors: Vectors) -> Tensor:
        pairs = zip(self.towers, self.groups, strict=True)
        left, right = (tower(torch.cat([vectors[name] for name in group], 1)) for tower, group in pairs)
        return torch.cat([(left * right).sum(1, keepdim=True), left * right, (left - right).abs()], 1)


COMBINERS = {combiner.__name__.lower(): combiner for combiner in (Concat, Transformer, Comparator)}
