"""RMSNorm in half the memory passes. torch has no fused one on the CPU, so this uses LayerNorm's backward kernel."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from regraft.engine.fast_paths import works
from regraft.engine.patching import replace_layer, with_mixin


def _inverse_rms(states: Tensor, epsilon: float) -> Tensor:
    l2_norms: Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return l2_norms.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scales = _inverse_rms(states, epsilon)
        ctx.save_for_backward(states, weight, scales)
        return torch.mul(states, scales).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight, scales), gradient = ctx.saved_tensors, gradient.contiguous()
        needs_grad = [True, ctx.needs_input_grad[1], False]
        grad_states, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, states, weight.shape, torch.zeros_like(scales), scales, weight, None, needs_grad
        )
        # LayerNorm's kernel subtracts the gradient of the mean. RMSNorm has no mean, so add that back.
        return grad_states.add_((gradient @ weight[:, None]).mul_(scales).div_(len(weight))), grad_weight, None


def _rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not torch.is_grad_enabled():  # The same operations, so that a policy and its reference round alike.
        return torch.mul(states, _inverse_rms(states, epsilon)).mul_(weight)
    return torch.as_tensor(_RMSNorm.apply(states, weight, epsilon))  # type: ignore[no-untyped-call]


def _self_test() -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        states, weight = torch.arange(6.0).view(2, 3).requires_grad_(), torch.arange(1.0, 4.0)
        outputs = _rms_norm(states, weight, 0.5), torch.rms_norm(states, [3], weight, 0.5)
        actual, expected = (torch.autograd.grad(output.sum(), states)[0] for output in outputs)
    return torch.allclose(actual, expected, atol=1e-5)


def norm_epsilon(norm: Any) -> float:
    return float(getattr(norm, "variance_epsilon", None) or norm.eps)


class QuickNorm(nn.Module):
    is_zero_centered: bool  # Whether it adds one to its weight, as Gemma's does.

    def forward(self: Any, states: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_fp32_cpu = states.is_cpu and states.dtype == self.weight.dtype == torch.float32
        if is_fp32_cpu and not (args or kwargs or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")):
            return _rms_norm(states, self.weight + 1 if self.is_zero_centered else self.weight, norm_epsilon(self))
        return super().forward(states, *args, **kwargs)


@torch.no_grad()
def use_quick_norms(network: nn.Module) -> None:
    """Replace each RMSNorm that gives the standard formula's result on a test input."""
    norms: list[Any] = [layer for layer in network.modules() if type(layer).__name__.endswith("RMSNorm")]
    for norm in norms:
        with suppress(AttributeError, RuntimeError, TypeError):  # It has no weight, or takes other arguments.
            if not isinstance(norm, QuickNorm) and norm.weight.is_cpu and len([*norm.parameters()]) == 1:
                states = torch.linspace(-0.01, 0.03, len(norm.weight))[None, None]  # Small, so that epsilon matters.
                for offset in (0, 1):
                    expected = _rms_norm(states, norm.weight + offset, norm_epsilon(norm))
                    if torch.allclose(norm(states), expected) and works(_self_test):
                        replace_layer(norm, with_mixin(QuickNorm, norm.__class__))
                        norm.is_zero_centered = bool(offset)
