"""The output layer under autocast: a product of half-precision numbers whose sums stay in fp32.

Logits may be in the hundreds, where bf16's steps are larger than the differences that decide a token.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regraft.engine.fast_paths import works


class Fp32Logits(TorchFunctionMode):
    """Takes over any linear layer with a row for each token, under whatever adapter and in whichever model's code."""

    def __init__(self, vocabulary: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.vocabulary, self.dtype = vocabulary, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.linear or kwargs or len(args[1]) != self.vocabulary:
            return func(*args, **kwargs or {})
        states, weight, bias = args[0], args[1], args[2] if args[2:] else None
        with torch.autocast(states.device.type, enabled=False):
            logits = _Product.apply(states.flatten(0, -2).to(self.dtype), weight.to(self.dtype))  # type: ignore[no-untyped-call]
            return (logits if bias is None else logits + bias).unflatten(0, states.shape[:-1])


class _Product(torch.autograd.Function):
    """states: [tokens, width]; weight: [vocabulary, width]. The backward pass is autocast's usual one."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(states, weight)
        if states.is_cuda and works(_try_wide_product, states.device, states.dtype):
            return torch.mm(states, weight.T, out_dtype=torch.float32)
        return states.float() @ weight.float().T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (states, weight), wanted = context.saved_tensors, context.needs_input_grad
        gradient = gradient.to(weight.dtype)
        return gradient @ weight if wanted[0] else None, gradient.T @ states if wanted[1] else None


def _try_wide_product(device: torch.device, dtype: torch.dtype) -> bool:
    """4,097 is a number of neither half-precision type."""
    left, right = torch.ones(8, 8, device=device, dtype=dtype), torch.zeros(8, 8, device=device, dtype=dtype)
    right[0], right[1] = 4096, 1
    return bool((torch.mm(left, right, out_dtype=torch.float32) == 4097).all())
