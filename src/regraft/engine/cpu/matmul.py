"""Products with weights in fp32, through oneDNN on the processors where torch's own choice is half as fast."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.engine.cpu.allocator import is_tuned
from regraft.engine.fast_paths import is_plain, works


def _prefers_onednn() -> bool:
    """torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors, the only ones with SSE4a.

    This is not settled by timing the two, because a resumed run must round as the first did.
    """
    with suppress(AttributeError, TypeError):
        features = torch.cpu.get_capabilities()
        return bool(features.get("avx512_f") and features.get("sse4a") and torch.backends.mkldnn.is_available())
    return False


PREFER_ONEDNN = _prefers_onednn()
LEAST_WORK = 1 << 21  # Multiplications. With fewer, the dearer call outweighs the quicker product.
EXACT_ROW_COUNTS = 32
_row_counts: set[int] = set()


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without a gradient. inputs: [rows, inputs]."""
    if _suits_onednn(inputs, weight):
        return with_few_plans(lambda rows: onednn_linear(rows, weight, bias), inputs)
    return nn.functional.linear(inputs, weight, bias)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.as_tensor(torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], ""))


def with_few_plans(multiply: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """`multiply(inputs)`, with the rows padded to one of eight counts for each doubling. inputs: [rows, inputs].

    oneDNN keeps a plan of about half a megabyte for each shape, and only a tuned process limits them.
    Padding costs a copy, so the first counts that we meet are spared it.
    """
    rows = len(inputs)
    extra = -rows % (1 << max(rows.bit_length() - 4, 0))
    if extra and len(_row_counts) < EXACT_ROW_COUNTS:
        _row_counts.add(rows)
    if not extra or rows in _row_counts or is_tuned():
        return multiply(inputs)
    result = multiply(torch.cat([inputs, inputs.new_zeros(extra, inputs.shape[1])]))
    return result.resize_(rows, result.shape[1])  # Not a view, which autograd would not let a model change in place.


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
        and works(_try_linear)
    )


def _try_linear() -> bool:
    inputs, weight = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3)
    return torch.equal(onednn_linear(inputs, weight, weight.sum(1)), (inputs + 1) @ weight.T)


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


def use_onednn_matmuls(network: nn.Module) -> None:
    quicker: dict[type, type] = {nn.Linear: QuickLinear, Conv1D: QuickConv1D}
    for layer in network.modules() if PREFER_ONEDNN and not is_plain() else ():
        layer.__class__ = quicker.get(type(layer), type(layer))
