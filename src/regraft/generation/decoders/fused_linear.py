"""Copies of the linear layers for decoding: LoRA is merged in, and layers that share an input become one matmul.

With so few rows, repacking or casting a weight costs more than the matmul, so it is done once for all steps.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regraft.engine.cpu.linear import plain_weight
from regraft.engine.cpu.token_rows import QuickTokenRows
from regraft.engine.logits.logprobs import LanguageHead
from regraft.engine.patching import replace_layer

MakeLinear = Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]]  # From a weight and a bias to a layer.


def fusable_layers(head: LanguageHead) -> list[Any]:
    return outside_towers(head, _plain_layers(head.network))


def outside_towers(head: LanguageHead, layers: Iterable[Any]) -> list[Any]:
    """Decoding changes no layer of a tower, whose cached features must not depend on it."""
    towers = head.engine.trunk.towers
    in_towers = set(towers.modules) if towers else set()
    return [layer for layer in layers if layer not in in_towers]


def _plain_layers(module: nn.Module) -> list[Any]:
    """The ordinary linear layers, under vanilla LoRA or alone in fp32. Those inside any other adapter are left out."""
    if isinstance(module, QuickTokenRows):  # It calls its base layer, and then writes over a few outputs.
        return _plain_layers(module.base_layer)
    if base_of(module) is not module:
        is_fusable = (
            getattr(module, "is_vanilla", False) and plain_weight(base_of(module), in_any_type=True) is not None
        )
        return [module] if is_fusable else []
    if plain_weight(module) is not None:
        return [module]
    return list(dict.fromkeys(layer for child in module.children() for layer in _plain_layers(child)))


def count_weights(layers: Sequence[Any]) -> int:
    return sum(base_of(layer).weight.numel() for layer in layers)


def half_precision_linear(dtype: torch.dtype, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    return partial(nn.functional.linear, weight=weight.to(dtype), bias=None if bias is None else bias.to(dtype))


@contextmanager
def fused_layers(layers: list[Any], make_linear: MakeLinear, trial_pass: Callable[[], Any]) -> Iterator[None]:
    """Fuse the layers that share an input. `trial_pass` runs the network once to find them."""
    with ExitStack() as undo:
        for group in _group_by_input(layers, trial_pass):
            fused = _FusedLinear(group, make_linear)
            for index, layer in enumerate(group):
                undo.enter_context(replace_layer(layer, partial(fused.output, index)))
        yield


class _FusedLinear:
    """One matmul for layers that take the same input, such as the query, key and value projections."""

    def __init__(self, layers: list[Any], make_linear: MakeLinear) -> None:
        weights, biases = list(map(merged_weight, layers)), [base_of(layer).bias for layer in layers]
        self._sizes = [len(weight) for weight in weights]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()
        self._linear = make_linear(weight, None if biases[0] is None else torch.cat(biases))
        self._inputs: Tensor | None = None
        self._unread_outputs: dict[int, Tensor] = {}

    def output(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._unread_outputs:
            outputs = [output.contiguous() for output in self._linear(inputs).split_with_sizes(self._sizes, -1)]
            self._inputs, self._unread_outputs = inputs, dict(enumerate(outputs))
        return self._unread_outputs.pop(index)


def _group_by_input(layers: list[Any], trial_pass: Callable[[], Any]) -> list[list[Any]]:
    inputs: dict[nn.Module, Tensor] = {}  # Keeps the tensors alive, so that no two can have the same id.
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, args: inputs.update({module: args[0]})))
        trial_pass()
    groups: dict[tuple[int, bool], list[Any]] = defaultdict(list)
    for layer in layers:
        groups[id(inputs.get(layer, layer)), base_of(layer).bias is None].append(layer)
    return list(groups.values())


def base_of(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def merged_weight(layer: Any) -> Tensor:
    weight = torch.as_tensor(plain_weight(base_of(layer), in_any_type=True))
    return weight if base_of(layer) is layer else torch.as_tensor(layer.merged_weight(weight.float()))
