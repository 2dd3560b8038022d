"""Faster ways to apply linear layers on the CPU when no gradient is wanted."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.engine.cpu.products import QuickConv1D, QuickLinear, onednn_linear, with_few_plans
from regraft.engine.passes import Trunk
from regraft.engine.tuning import works
from regraft.errors import SettingsError

# Products of seven bits by eight cannot overflow the 16-bit sums of processors without VNNI.
WEIGHT_LEVELS, INPUT_LEVELS = 63, 127

Int8Product = Callable[[Tensor], Tensor]  # From [rows, inputs] in bytes, where 128 is zero, to [rows, outputs] in fp32.


def can_prepack(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and works(_try_prepacking)


def _try_prepacking() -> bool:
    inputs, weight = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3)
    return torch.equal(onednn_linear(inputs, _prepack(weight, 2), weight.sum(1)), (inputs + 1) @ weight.T)


def _prepack(weight: Tensor, rows: int) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return packed


def plain_weight(layer: Any) -> Tensor | None:
    """[outputs, inputs], if this is an ordinary layer in fp32 that nothing else has taken over."""
    if type(layer) not in (nn.Linear, Conv1D, QuickLinear, QuickConv1D) or "forward" in vars(layer):
        return None
    if type(layer.weight) is not nn.Parameter or layer.weight.dtype != torch.float32:
        return None
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


@contextmanager
def prepacked(network: nn.Module, rows: int, trial: Callable[[], Any]) -> Iterator[None]:
    """For decoding, where laying a weight out for the product costs more than the product with so few `rows`.

    The copies last only as long as this, so none can be stale, and LoRA can be folded into them.
    `trial` runs the network once, to show which layers take the same input.
    """
    layers = _packable(network)
    try:
        for group in _by_input(layers, trial):
            product = _Product(group, rows)
            for place, layer in enumerate(group):
                layer.forward = partial(product.part, place)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


class _Product:
    """Layers that take the same input, as those of query, key and value do, in one call."""

    def __init__(self, layers: list[Any], rows: int) -> None:
        weights, biases = list(map(_whole_weight, layers)), [_base(layer).bias for layer in layers]
        self._sizes = [len(weight) for weight in weights]
        joined = torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()
        self._weight = _prepack(joined, rows)
        self._bias = None if biases[0] is None else torch.cat(biases)
        self._inputs: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def part(self, place: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or place not in self._unread:
            whole = onednn_linear(inputs, self._weight, self._bias)
            parts = [part.contiguous() for part in whole.split_with_sizes(self._sizes, -1)]
            self._inputs, self._unread = inputs, dict(enumerate(parts))
        return self._unread.pop(place)


def _packable(module: nn.Module) -> list[Any]:
    """Ordinary layers, alone or under plain LoRA. What is inside any other adapter is left to it."""
    if _base(module) is not module:
        return [module] if getattr(module, "is_plain", False) and plain_weight(_base(module)) is not None else []
    if plain_weight(module) is not None:
        return [module]
    return list(dict.fromkeys(layer for child in module.children() for layer in _packable(child)))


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
    weight = plain_weight(_base(layer))
    return torch.as_tensor(weight if _base(layer) is layer else layer.merged_weight(weight))


@torch.no_grad()
def use_int8(trunk: Trunk) -> None:
    """Each token is rounded on its own scale, so a result still does not depend on its batch."""
    if trunk.device.type != "cpu":
        raise SettingsError("model.precision=int8 runs on the CPU. On a GPU, use bf16 or model.quantize.")
    trunk.int8 = True
    make_product = _onednn_int8 if torch.backends.mkldnn.is_available() and works(_try_int8) else _plain_int8
    for name, layer in trunk.network.named_modules():
        weight = plain_weight(layer)
        if weight is not None and "lora_" not in name and "pooler" not in name:
            scales = weight.abs().amax(1).clamp(min=1e-12) / WEIGHT_LEVELS
            rounded = (weight / scales[:, None]).round().to(torch.int8).contiguous()
            layer.forward = partial(_apply_int8, make_product(rounded, scales), layer.bias)


def _apply_int8(multiply: Int8Product, bias: Any, inputs: Tensor) -> Tensor:
    own = torch.maximum(inputs.amax(-1, keepdim=True), -inputs.amin(-1, keepdim=True)).clamp(min=1e-12) / INPUT_LEVELS
    rounded = (inputs / own).add_(128.5).to(torch.uint8)
    product = multiply(rounded.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], -1)
    return product.mul_(own) if bias is None else torch.addcmul(bias, product, own, out=product)


def _onednn_int8(weight: Tensor, scales: Tensor) -> Int8Product:
    packed, zeros = torch.ops.onednn.qlinear_prepack(weight, None), torch.zeros_like(scales, dtype=torch.long)
    arguments = 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", (), ""
    return partial(with_few_plans, lambda inputs: torch.ops.onednn.qlinear_pointwise(inputs, *arguments))


def _plain_int8(weight: Tensor, scales: Tensor) -> Int8Product:
    """The same whole numbers, multiplied in fp32."""
    return lambda inputs: nn.functional.linear(inputs.float() - 128, weight.float()).mul_(scales)


def _try_int8() -> bool:
    inputs = torch.arange(0, 256, 51, dtype=torch.uint8).view(2, 3)
    weight, scales = torch.arange(-6, 6, dtype=torch.int8).view(4, 3), torch.arange(1.0, 5.0)
    return torch.equal(_onednn_int8(weight, scales)(inputs), _plain_int8(weight, scales)(inputs))
