"""fp32 matmuls through oneDNN, on the processors where torch's default is half as fast."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.engine.cpu.allocator import is_tuned
from regraft.engine.fast_paths import is_plain, works
from regraft.engine.patching import replace_layer


def _prefers_onednn() -> bool:
    """Whether oneDNN is faster: MKL leaves AVX-512 unused on AMD's processors, the only ones with SSE4a.

    The choice is not made by timing, because a resumed run must round as it did before.
    """
    with suppress(AttributeError, TypeError):
        features = torch.cpu.get_capabilities()
        return bool(features.get("avx512_f") and features.get("sse4a") and torch.backends.mkldnn.is_available())
    return False


PREFER_ONEDNN = _prefers_onednn()
MIN_MULTIPLICATIONS = 1 << 21  # With fewer, oneDNN's overhead outweighs its speed.
EXACT_ROW_COUNTS = 32
_row_counts: set[int] = set()


def matmul(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without a gradient. inputs: [rows, inputs]."""
    if _should_use_onednn(inputs, weight):
        return with_bucketed_rows(lambda rows: onednn_linear(rows, weight, bias), inputs)
    return nn.functional.linear(inputs, weight, bias)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.as_tensor(torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], ""))


def with_bucketed_rows(multiply: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """`multiply(inputs)`, with the rows padded to one of eight counts for each doubling. inputs: [rows, inputs].

    oneDNN caches a plan of about half a megabyte for each shape, and only a tuned process limits that cache.
    Padding costs a copy, so the first EXACT_ROW_COUNTS counts that occur are not padded.
    """
    rows = len(inputs)
    padding = -rows % (1 << max(rows.bit_length() - 4, 0))
    if padding and len(_row_counts) < EXACT_ROW_COUNTS:
        _row_counts.add(rows)
    if not padding or rows in _row_counts or is_tuned():
        return multiply(inputs)
    result = multiply(torch.cat([inputs, inputs.new_zeros(padding, inputs.shape[1])]))
    return result.resize_(rows, result.shape[1])  # Not a view, which autograd would not let a model change in place.


def weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """A weight's gradient, [outputs, inputs], from [tokens, outputs] and [tokens, inputs]."""
    (tokens, outputs), width = gradient.shape, inputs.shape[1]
    # oneDNN copies its first operand if that is transposed, and autograd copies a transposed result.
    if tokens * outputs <= (tokens + 4 * outputs) * width:
        return matmul(gradient.T, inputs.T)
    return matmul(inputs.T, gradient.T).T


def _should_use_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return (
        PREFER_ONEDNN
        and not torch.compiler.is_compiling()
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and inputs.numel() * len(weight) >= MIN_MULTIPLICATIONS
        and (weight.is_contiguous() or weight.T.is_contiguous())  # With other strides it is very slow.
        and works(_try_linear)
    )


def _try_linear() -> bool:
    inputs, weight = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3)
    return torch.equal(onednn_linear(inputs, weight, weight.sum(1)), (inputs + 1) @ weight.T)


class _OneDnnLinear(torch.autograd.Function):
    """A linear layer in oneDNN. inputs: [tokens, inputs]; weight: [outputs, inputs], reversed if `transposed`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        ctx.transposed = transposed
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return matmul(inputs, weight.T if transposed else weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needs_grad, gradient = ctx.saved_tensors, ctx.needs_input_grad, gradient.contiguous()
        grad_inputs = matmul(gradient, weight if ctx.transposed else weight.T) if needs_grad[0] else None
        operands = (inputs, gradient) if ctx.transposed else (gradient, inputs)
        grad_weight = weight_gradient(*operands) if needs_grad[1] else None
        return grad_inputs, grad_weight, gradient.sum(0) if needs_grad[2] else None, None


def _linear(inputs: Tensor, layer: Any, transposed: bool) -> Tensor:
    output = _OneDnnLinear.apply(inputs.reshape(-1, inputs.shape[-1]), layer.weight, layer.bias, transposed)  # type: ignore[no-untyped-call]
    return torch.as_tensor(output.view(*inputs.shape[:-1], -1))


class QuickLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self, False) if _should_use_onednn(input, self.weight) else super().forward(input)


class QuickConv1D(Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self, True) if _should_use_onednn(x, self.weight.T) else super().forward(x)


def use_onednn_matmuls(network: nn.Module) -> None:
    if PREFER_ONEDNN and not is_plain():
        for layer in network.modules():
            if type(layer) in (nn.Linear, Conv1D):
                replace_layer(layer, QuickLinear if type(layer) is nn.Linear else QuickConv1D)
