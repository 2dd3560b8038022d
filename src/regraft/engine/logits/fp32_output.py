"""The output layer under autocast: a half-precision matmul with an fp32 result.

Logits may be in the hundreds, where bf16's steps are larger than the differences that decide a token.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regraft.engine.fast_paths import works


class Fp32Logits(TorchFunctionMode):
    """Intercepts each `F.linear` with an output for every vocabulary token, under any adapter and in any model."""

    def __init__(self, vocab_size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.vocab_size, self.dtype = vocab_size, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.linear or kwargs or len(args[1]) != self.vocab_size:
            return func(*args, **kwargs or {})
        states, weight, bias = args[0], args[1], args[2] if args[2:] else None
        with torch.autocast(states.device.type, enabled=False):
            logits = _Fp32Matmul.apply(states.flatten(0, -2).to(self.dtype), weight.to(self.dtype))  # type: ignore[no-untyped-call]
            return (logits if bias is None else logits + bias).unflatten(0, states.shape[:-1])


class _Fp32Matmul(torch.autograd.Function):
    """A half matmul with an fp32 result. states: [tokens, width]; weight: [vocabulary, width]."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(states, weight)
        if states.is_cuda and works(_try_fp32_output, states.device, states.dtype):
            return torch.mm(states, weight.T, out_dtype=torch.float32)
        return states.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (states, weight), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.to(weight.dtype)
        return gradient @ weight if needs_grad[0] else None, gradient.T @ states if needs_grad[1] else None


def _try_fp32_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Test that the result is fp32, with 4,097, which neither half-precision type can hold."""
    left, right = torch.ones(8, 8, device=device, dtype=dtype), torch.zeros(8, 8, device=device, dtype=dtype)
    right[0], right[1] = 4096, 1
    return bool((torch.mm(left, right, out_dtype=torch.float32) == 4097).all())
