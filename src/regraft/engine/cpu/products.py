"""Products with weights in fp32, through oneDNN on the processors where torch's own choice is half as fast."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_FEATURES = torch.cpu.get_capabilities()
# torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors, the only ones with SSE4a.
# This is not settled by timing the two, because a resumed run must round as the first did.
PREFER_ONEDNN = bool(_FEATURES.get("avx512_f") and _FEATURES.get("sse4a") and torch.backends.mkldnn.is_available())
LEAST_WORK = 1 << 21  # Multiplications. With fewer, the dearer call outweighs the quicker product.


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without a gradient."""
    if _suits_onednn(inputs, weight):
        return torch.as_tensor(torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], ""))
    return nn.functional.linear(inputs, weight, bias)


def weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """[outputs, inputs], from [tokens, outputs] and [tokens, inputs]."""
    (tokens, outputs), width = gradient.shape, inputs.shape[1]
    # oneDNN copies its first operand if that is transposed, and autograd copies a transposed result.
    if tokens * outputs <= (tokens + 4 * outputs) * width:
        return product(gradient.T, inputs.T)
    return product(inputs.T, gradient.T).T


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return (
        PREFER_ONEDNN
        and not torch.compiler.is_compiling()
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and inputs.numel() * len(weight) >= LEAST_WORK
        and (weight.is_contiguous() or weight.T.is_contiguous())  # With other strides it is very slow.
    )


class _Linear(torch.autograd.Function):
    """inputs: [tokens, inputs]; weight: [outputs, inputs], or the reverse if `flipped`."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool) -> Tensor:
        context.flipped = flipped
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return product(inputs, weight.T if flipped else weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wanted, gradient = context.saved_tensors, context.needs_input_grad, gradient.contiguous()
        return (
            product(gradient, weight if context.flipped else weight.T) if wanted[0] else None,
            weight_gradient(*((inputs, gradient) if context.flipped else (gradient, inputs))) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
            None,
        )


def _apply(inputs: Tensor, layer: Any, flipped: bool) -> Tensor:
    output = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), layer.weight, layer.bias, flipped)  # type: ignore[no-untyped-call]
    return torch.as_tensor(output.view(*inputs.shape[:-1], -1))


class QuickLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _apply(input, self, False) if _suits_onednn(input, self.weight) else super().forward(input)


class QuickConv1D(Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return _apply(x, self, True) if _suits_onednn(x, self.weight.T) else super().forward(x)


def use_quick_products(network: nn.Module) -> None:
    quicker: dict[type, type] = {nn.Linear: QuickLinear, Conv1D: QuickConv1D}
    for layer in network.modules() if PREFER_ONEDNN else ():
        layer.__class__ = quicker.get(type(layer), type(layer))
