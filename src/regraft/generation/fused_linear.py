"""Copies of the linear layers for decoding: LoRA folded in, layers with one input joined, in the form that is quickest.

With so few rows, laying a weight out or casting it costs more than the product. The copies last for one call of the
sampler, so none can be stale.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regraft.engine.cpu.linear import plain_weight
from regraft.engine.patching import replace_layer

Form = Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]]  # From a weight and a bias, to their product.


def foldable(module: nn.Module) -> list[Any]:
    """Ordinary layers under plain LoRA, or alone in fp32. What is inside any other adapter is left to it."""
    if _base(module) is not module:
        is_plain = getattr(module, "is_vanilla", False) and plain_weight(_base(module), in_any_type=True) is not None
        return [module] * is_plain
    if plain_weight(module) is not None:
        return [module]
    return list(dict.fromkeys(layer for child in module.children() for layer in foldable(child)))


def size_of(layers: Sequence[Any]) -> int:
    return sum(_base(layer).weight.numel() for layer in layers)


def in_half_precision(dtype: torch.dtype, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    return lambda inputs: nn.functional.linear(inputs, weight, bias)


@contextmanager
def prepacked(layers: list[Any], form: Form, trial: Callable[[], Any]) -> Iterator[None]:
    """`trial` runs the network once, to show which layers take the same input."""
    with ExitStack() as undo:
        for group in _by_input(layers, trial):
            product = _Product(group, form)
            for place, layer in enumerate(group):
                undo.enter_context(replace_layer(layer, partial(product.part, place)))
        yield


class _Product:
    """Layers that take the same input, as those of query, key and value do, in one call."""

    def __init__(self, layers: list[Any], form: Form) -> None:
        weights, biases = list(map(_whole_weight, layers)), [_base(layer).bias for layer in layers]
        self._sizes = [len(weight) for weight in weights]
        joined = torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()
        self._multiply = form(joined, None if biases[0] is None else torch.cat(biases))
        self._inputs: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def part(self, place: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or place not in self._unread:
            parts = [part.contiguous() for part in self._multiply(inputs).split_with_sizes(self._sizes, -1)]
            self._inputs, self._unread = inputs, dict(enumerate(parts))
        return self._unread.pop(place)


def _by_input(layers: list[Any], trial: Callable[[], Any]) -> list[list[Any]]:
    given: dict[nn.Module, Tensor] = {}  # Held, so that no two can have one id.
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda own, inputs: given.update({own: inputs[0]})))
        trial()
    groups: dict[tuple[int, bool], list[Any]] = defaultdict(list)
    for layer in layers:
        groups[id(given.get(layer, layer)), _base(layer).bias is None].append(layer)
    return list(groups.values())


def _base(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _whole_weight(layer: Any) -> Tensor:
    weight = torch.as_tensor(plain_weight(_base(layer), in_any_type=True))
    return weight if _base(layer) is layer else torch.as_tensor(layer.merged_weight(weight.float()))
