"""Trains a vector's prefixes and a model's earlier layers too, so that it can be cut in width and depth."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def nested(
    loss: Callable[[Tensor], Tensor], vectors: Tensor, widths: Sequence[int] | None, layers: Sequence[int]
) -> Tensor:
    """Matryoshka over `widths`, and Espresso over the earlier `layers`, which are counted from 1.

    vectors: [texts, layers + 1, width], the last layer's last. `loss` takes [texts, width].
    """

    def over_widths(layer: Tensor) -> Tensor:
        return torch.stack([loss(layer[:, :width]) for width in widths or [layer.shape[-1]]]).mean()

    *earlier, total = map(over_widths, vectors.unbind(1))
    for number, value in zip(layers, earlier, strict=True):
        total = total + value / (1 + math.log(number)) / len(layers)
    return total
