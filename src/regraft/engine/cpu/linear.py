"""Faster ways to apply linear layers on the CPU when no gradient is wanted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.core.errors import SettingsError
from regraft.engine.cpu.matmul import QuickConv1D, QuickLinear, onednn_linear, with_bucketed_rows
from regraft.engine.fast_paths import works
from regraft.engine.passes import Trunk, text_part
from regraft.engine.patching import replace_layer

# 7-bit weights times 8-bit inputs cannot overflow the 16-bit accumulators of processors without VNNI.
WEIGHT_LEVELS, INPUT_LEVELS = 63, 127

Int8Matmul = Callable[[Tensor], Tensor]  # From [rows, inputs] in bytes, where 128 is zero, to [rows, outputs] in fp32.


def can_prepack(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and works(_try_prepacking)


def _try_prepacking() -> bool:
    inputs, weight = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3)
    return torch.equal(prepacked_linear(2, weight, weight.sum(1))(inputs), (inputs + 1) @ weight.T)


def plain_weight(layer: Any, in_any_type: bool = False) -> Tensor | None:
    """The weight as [outputs, inputs], if this is an ordinary linear layer in fp32 whose forward is not replaced."""
    if type(layer) not in (nn.Linear, Conv1D, QuickLinear, QuickConv1D) or "forward" in vars(layer):
        return None
    if type(layer.weight) is not nn.Parameter or not (in_any_type or layer.weight.dtype == torch.float32):
        return None
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def prepacked_linear(rows: int, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`F.linear` with a copy of the weight in oneDNN's layout for this number of rows."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return lambda inputs: onednn_linear(inputs, packed, bias)


@torch.no_grad()
def use_int8(trunk: Trunk) -> None:
    """Quantize the linear layers. Each token has its own scale, so a result does not depend on its batch."""
    if trunk.device.type != "cpu":
        raise SettingsError("model.precision=int8 runs on the CPU. On a GPU, use bf16 or model.quantize.")
    trunk.int8 = True
    make_matmul = _onednn_int8 if torch.backends.mkldnn.is_available() and works(_try_int8) else _plain_int8
    for name, layer in text_part(trunk.network).named_modules():
        weight = plain_weight(layer)
        if weight is not None and "lora_" not in name and "pooler" not in name:
            replace_layer(layer, Int8Linear(make_matmul(*quantize_rows(weight, WEIGHT_LEVELS)), layer.bias))


def quantize_rows(weight: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """The weight as integers from `-levels` to `levels`, and each row's scale."""
    scales = weight.abs().amax(1).clamp(min=1e-12) / levels
    return (weight / scales[:, None]).round_().to(torch.int8).contiguous(), scales


@dataclass(frozen=True, eq=False)
class Int8Linear:
    """A linear layer's forward, with its inputs rounded to 8 bits too."""

    multiply: Int8Matmul
    bias: Tensor | None

    def __call__(self, inputs: Tensor) -> Tensor:
        absmax = torch.maximum(inputs.amax(-1, keepdim=True), -inputs.amin(-1, keepdim=True))
        scales = absmax.clamp(min=1e-12) / INPUT_LEVELS
        quantized = (inputs / scales).add_(128.5).to(torch.uint8)
        output = self.multiply(quantized.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], -1)
        return output.mul_(scales) if self.bias is None else torch.addcmul(self.bias, output, scales, out=output)


def _onednn_int8(weight: Tensor, scales: Tensor) -> Int8Matmul:
    packed, zeros = torch.ops.onednn.qlinear_prepack(weight, None), torch.zeros_like(scales, dtype=torch.long)
    arguments = 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", (), ""
    return partial(with_bucketed_rows, lambda inputs: torch.ops.onednn.qlinear_pointwise(inputs, *arguments))


def _plain_int8(weight: Tensor, scales: Tensor) -> Int8Matmul:
    """The fallback: the same integers, multiplied in fp32."""
    return lambda inputs: nn.functional.linear(inputs.float() - 128, weight.float()).mul_(scales)


def _try_int8() -> bool:
    inputs = torch.arange(0, 256, 51, dtype=torch.uint8).view(2, 3)
    weight, scales = torch.arange(-6, 6, dtype=torch.int8).view(4, 3), torch.arange(1.0, 5.0)
    return torch.equal(_onednn_int8(weight, scales)(inputs), _plain_int8(weight, scales)(inputs))
