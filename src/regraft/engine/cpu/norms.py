"""RMSNorm in half the passes over memory. torch has no fused one for the CPU, but LayerNorm's backward pass serves."""

from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from regraft.engine.fast_paths import works


def _scales(states: Tensor, epsilon: float) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return lengths.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()


class _Normalized(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scales = _scales(states, epsilon)
        context.save_for_backward(states, weight, scales)
        return torch.mul(states, scales).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight, scales), gradient = context.saved_tensors, gradient.contiguous()
        wanted = [True, context.needs_input_grad[1], False]
        of_states, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, states, weight.shape, torch.zeros_like(scales), scales, weight, None, wanted
        )
        # LayerNorm takes the mean's part out of the gradient, and this norm has none.
        return of_states.add_((gradient @ weight[:, None]).mul_(scales).div_(len(weight))), of_weight, None


def _normalized(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not torch.is_grad_enabled():  # By the same steps, so that a policy and its reference round alike.
        return torch.mul(states, _scales(states, epsilon)).mul_(weight)
    return torch.as_tensor(_Normalized.apply(states, weight, epsilon))  # type: ignore[no-untyped-call]


def _try_norm() -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        states, weight = torch.arange(6.0).view(2, 3).requires_grad_(), torch.arange(1.0, 4.0)
        results = _normalized(states, weight, 0.5), torch.rms_norm(states, [3], weight, 0.5)
        ours, plain = (torch.autograd.grad(own.sum(), states)[0] for own in results)
    return torch.allclose(ours, plain, atol=1e-5)


def _epsilon(norm: Any) -> float:
    return float(getattr(norm, "variance_epsilon", None) or norm.eps)


@cache
def _quicker(plain: Any) -> type:
    def forward(norm: Any, states: Tensor, *others: Any, **options: Any) -> Any:
        weight = norm.weight
        suits = states.is_cpu and states.dtype == weight.dtype == torch.float32
        if suits and not (others or options or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")):
            return _normalized(states, weight, _epsilon(norm))
        return plain.forward(norm, states, *others, **options)

    return type(plain.__name__, (plain,), {"forward": forward, "is_quick": True})


@torch.no_grad()
def use_quick_norms(network: nn.Module) -> None:
    """For each norm that is seen to follow the usual formula, which Gemma's, for one, does not."""
    norms: list[Any] = [own for own in network.modules() if type(own).__name__.endswith("RMSNorm")]
    for norm in norms:
        with suppress(AttributeError, RuntimeError, TypeError):  # It has no weight, or takes other arguments.
            if not hasattr(norm, "is_quick") and norm.weight.is_cpu and len([*norm.parameters()]) == 1:
                states = torch.linspace(-0.01, 0.03, len(norm.weight))[None, None]  # Small, so that epsilon tells.
                if torch.allclose(norm(states), _normalized(states, norm.weight, _epsilon(norm))) and works(_try_norm):
                    norm.__class__ = _quicker(norm.__class__)
