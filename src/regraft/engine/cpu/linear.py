"""Faster ways to apply linear layers on the CPU when no gradient is wanted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.core.errors import SettingsError
from regraft.engine.cpu.matmul import QuickConv1D, QuickLinear, onednn_linear, with_few_plans
from regraft.engine.fast_paths import works
from regraft.engine.passes import Trunk

# Products of seven bits by eight cannot overflow the 16-bit sums of processors without VNNI.
WEIGHT_LEVELS, INPUT_LEVELS = 63, 127

ROWS_TO_STREAM = range(4, 49)

Int8Product = Callable[[Tensor], Tensor]  # From [rows, inputs] in bytes, where 128 is zero, to [rows, outputs] in fp32.


def can_prepack(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and works(_try_prepacking)


def _try_prepacking() -> bool:
    inputs, weight = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3)
    return torch.equal(onednn_linear(inputs, _prepack(weight, 2), weight.sum(1)), (inputs + 1) @ weight.T)


def _prepack(weight: Tensor, rows: int) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return packed


def plain_weight(layer: Any, in_any_type: bool = False) -> Tensor | None:
    """[outputs, inputs], if this is an ordinary layer in fp32 that nothing else has taken over."""
    if type(layer) not in (nn.Linear, Conv1D, QuickLinear, QuickConv1D) or "forward" in vars(layer):
        return None
    if type(layer.weight) is not nn.Parameter or not (in_any_type or layer.weight.dtype == torch.float32):
        return None
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def prepacked_linear(rows: int, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = _prepack(weight, rows)
    return lambda inputs: onednn_linear(inputs, packed, bias)


@contextmanager
def streaming_weights(layers: Sequence[Any]) -> Iterator[None]:
    """For few rows and no copy. A product lays out its right side, so the weight goes on the left and is only read."""
    layers = [layer for layer in layers if isinstance(layer, nn.Linear)]  # GPT-2's lie the other way already.
    try:
        for layer in layers:
            layer.forward = partial(_apply_streamed, layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _apply_streamed(layer: Any, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) not in ROWS_TO_STREAM:
        return torch.as_tensor(type(layer).forward(layer, inputs))
    columns = onednn_linear(layer.weight, rows, None)  # MKL takes twice as long for 15 rows as for 16.
    product: Tensor = columns.T.unflatten(0, inputs.shape[:-1]).contiguous()
    return product if layer.bias is None else product.add_(layer.bias)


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
