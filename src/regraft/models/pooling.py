"""One vector from the states of a sequence's tokens."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from regraft.core.errors import SettingsError
from regraft.engine.devices import to_device
from regraft.engine.engine import Engine, Hidden
from regraft.engine.layout import Indices


def _tokens(hidden: Hidden) -> tuple[Tensor, Tensor, list[Indices]]:
    """The states of every pooled token, the sequence that each belongs to, and each sequence's positions."""
    positions = [np.arange(sequence.start, len(sequence)) for sequence in hidden.sequences]
    rows = np.concatenate([path[places] for path, places in zip(hidden.paths, positions, strict=True)])
    owners = np.repeat(np.arange(len(positions)), [len(places) for places in positions])
    return hidden.take(rows), to_device(owners, hidden.states.device), positions


def _weighted(weigh: Callable[[Indices], np.ndarray]) -> Callable[[Hidden], Tensor]:
    def pool(hidden: Hidden) -> Tensor:
        states, owners, positions = _tokens(hidden)
        weights = torch.from_numpy(np.concatenate([weigh(places) for places in positions]).astype(np.float32))
        weighted = states.flatten(1) * to_device(weights, states.device)[:, None]
        sums = weighted.new_zeros(len(positions), weighted.shape[1]).index_add(0, owners, weighted)
        return sums.view(-1, *states.shape[1:])

    return pool


def _max(hidden: Hidden) -> Tensor:
    states, owners, positions = _tokens(hidden)
    lowest = states.new_full((len(positions), *states.shape[1:]), -torch.inf)
    return lowest.scatter_reduce(0, owners[:, None, None].expand_as(states), states, "amax")


def _first(hidden: Hidden) -> Tensor:
    return hidden.take(np.array([path[s.start] for path, s in zip(hidden.paths, hidden.sequences, strict=True)]))


def _last(hidden: Hidden) -> Tensor:
    return hidden.take(np.array([path[-1] for path in hidden.paths]))


_mean = _weighted(lambda places: np.full(len(places), 1 / len(places)))

POOLINGS: dict[str, Callable[[Hidden], Tensor]] = {
    "mean": _mean,
    "cls": _first,
    "last": _last,
    "max": _max,
    "weighted_mean": _weighted(lambda places: (places + 1) / (places + 1).sum()),
    "cls_mean": lambda hidden: (_first(hidden) + _mean(hidden)) / 2,
    "cls_max": lambda hidden: (_first(hidden) + _max(hidden)) / 2,
    "mean_sqrt_length": _weighted(lambda places: np.full(len(places), len(places) ** -0.5)),
}


def check_pooling(name: str) -> str:
    """The proper spelling of a pooling, or of several joined by `+`, whose vectors are laid end to end."""
    parts = ["mean" if part == "avg" else part for part in name.split("+")]
    if not POOLINGS.keys() >= set(parts):
        raise ValueError(f"{name!r} is not one of {', '.join(POOLINGS)}.")
    return "+".join(parts)


def choose_pooling(name: str | None, engine: Engine) -> str:
    if engine.causal and "cls" in (name or "").split("+"):
        raise SettingsError(
            "With model.pooling=cls a decoder would see only the first token of each text. "
            "Use `last`, or set model.bidirectional=true."
        )
    return name or ("last" if engine.decoder else "mean")


def pool(hidden: Hidden, name: str) -> Tensor:
    """[sequences, layers, width]"""
    return torch.cat([POOLINGS[part](hidden) for part in name.split("+")], -1)


def pool_padded(states: Tensor, mask: Tensor, name: str) -> Tensor:
    """`pool` for an exported graph. states: [batch, length, width]; mask: [batch, length], 1 where pooled."""
    places = torch.arange(1, states.shape[1] + 1)[None] * mask

    def weighted(weights: Tensor) -> Tensor:
        return (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)

    first, mean = weighted(mask * (mask.cumsum(1) == 1)), weighted(mask)
    highest = states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    parts = {
        "mean": mean,
        "cls": first,
        "last": weighted(mask * (places == places.amax(1, keepdim=True))),
        "max": highest,
        "weighted_mean": weighted(places),
        "cls_mean": (first + mean) / 2,
        "cls_max": (first + highest) / 2,
        "mean_sqrt_length": mean * mask.sum(1, keepdim=True).float().sqrt(),
    }
    return torch.cat([parts[part] for part in name.split("+")], -1)
