"""Pools the hidden states of a sequence's tokens into one vector."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from regraft.core.errors import SettingsError
from regraft.core.tokens import Tokens
from regraft.engine.devices import to_device
from regraft.engine.engine import Engine, Hidden
from regraft.engine.layout import Indices


def _pooled_tokens(hidden: Hidden) -> tuple[Tensor, Tensor, list[Indices]]:
    """The states of every pooled token, the sequence that each belongs to, and each sequence's positions."""
    positions = [np.arange(sequence.start, len(sequence)) for sequence in hidden.sequences]
    rows = np.concatenate([path[indices] for path, indices in zip(hidden.paths, positions, strict=True)])
    sequence_ids = np.repeat(np.arange(len(positions)), [len(indices) for indices in positions])
    return hidden.take(rows), to_device(sequence_ids, hidden.states.device), positions


def _weighted_sum(weigh: Callable[[Indices], np.ndarray], hidden: Hidden) -> Tensor:
    """Sum each sequence's pooled states, with the weights that `weigh` gives for their positions."""
    states, sequence_ids, positions = _pooled_tokens(hidden)
    weights = torch.from_numpy(np.concatenate([weigh(indices) for indices in positions]).astype(np.float32))
    weighted = states.flatten(1) * to_device(weights, states.device)[:, None]
    sums = weighted.new_zeros(len(positions), weighted.shape[1]).index_add(0, sequence_ids, weighted)
    return sums.view(-1, *states.shape[1:])


def _max(hidden: Hidden) -> Tensor:
    states, sequence_ids, positions = _pooled_tokens(hidden)
    lowest = states.new_full((len(positions), *states.shape[1:]), -torch.inf)
    return lowest.scatter_reduce(0, sequence_ids[:, None, None].expand_as(states), states, "amax")


def _first(hidden: Hidden) -> Tensor:
    return hidden.take(np.array([path[s.start] for path, s in zip(hidden.paths, hidden.sequences, strict=True)]))


def _last(hidden: Hidden) -> Tensor:
    return hidden.take(np.array([path[-1] for path in hidden.paths]))


_mean = partial(_weighted_sum, lambda indices: np.full(len(indices), 1 / len(indices)))

POOLINGS: dict[str, Callable[[Hidden], Tensor]] = {
    "mean": _mean,
    "cls": _first,
    "last": _last,
    "max": _max,
    "weighted_mean": partial(_weighted_sum, lambda indices: (indices + 1) / (indices + 1).sum()),
    "cls_mean": lambda hidden: (_first(hidden) + _mean(hidden)) / 2,
    "cls_max": lambda hidden: (_first(hidden) + _max(hidden)) / 2,
    "mean_sqrt_length": partial(_weighted_sum, lambda indices: np.full(len(indices), len(indices) ** -0.5)),
}


def check_pooling(name: str) -> str:
    """The canonical name of a pooling, or of several joined by `+`, whose vectors are concatenated."""
    names = ["mean" if single == "avg" else single for single in name.split("+")]
    if not POOLINGS.keys() >= set(names):
        raise ValueError(f"{name!r} is not one of {', '.join(POOLINGS)}.")
    return "+".join(names)


def choose_pooling(name: str | None, engine: Engine) -> str:
    if engine.causal and "cls" in (name or "").split("+"):
        raise SettingsError(
            "With model.pooling=cls a decoder would see only the first token of each text. "
            "Use `last`, or set model.bidirectional=true."
        )
    return name or ("last" if engine.decoder else "mean")


def pool(hidden: Hidden, name: str) -> Tensor:
    """The pooled states [sequences, layers, width]."""
    return torch.cat([POOLINGS[single](hidden) for single in name.split("+")], -1)


def pooled_states(
    engine: Engine, sequences: Sequence[Tokens], name: str, layers: Sequence[int] | None = None
) -> Tensor:
    """[sequences, layers, width]. Where one token is pooled, the last layer computes no other."""
    positions = {"cls": lambda sequence: [sequence.start], "last": lambda sequence: [-1]}.get(name)
    return engine.map(sequences, partial(pool, name=name), layers, positions=positions)


def pool_padded(states: Tensor, mask: Tensor, name: str) -> Tensor:
    """`pool` for an exported graph. states: [batch, length, width]; mask: [batch, length], 1 where pooled."""
    positions = torch.arange(1, states.shape[1] + 1)[None] * mask

    def weighted(weights: Tensor) -> Tensor:
        return (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)

    first, mean = weighted(mask * (mask.cumsum(1) == 1)), weighted(mask)
    highest = states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    poolings = {
        "mean": mean,
        "cls": first,
        "last": weighted(mask * (positions == positions.amax(1, keepdim=True))),
        "max": highest,
        "weighted_mean": weighted(positions),
        "cls_mean": (first + mean) / 2,
        "cls_max": (first + highest) / 2,
        "mean_sqrt_length": mean * mask.sum(1, keepdim=True).float().sqrt(),
    }
    return torch.cat([poolings[single] for single in name.split("+")], -1)
