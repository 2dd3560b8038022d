"""A gated feed-forward block that keeps two of its four wide tensors for the backward pass, and remakes the others."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from regraft.engine.fast_paths import is_plain


class _Gated(torch.autograd.Function):
    """`remade` may hold the gate's activation by the time of the backward pass."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor, remade: list[Tensor]) -> Tensor:
        context.save_for_backward(gate, up)
        context.remade = remade
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = context.saved_tensors
        activation = context.remade.pop() if context.remade else nn.functional.silu(gate)
        of_gate = gradient * up
        return torch.ops.aten.silu_backward(of_gate, gate, grad_input=of_gate), activation.mul_(gradient), None


def _lean_forward(block: Any, states: Tensor) -> Tensor:
    gate, up, remade = block.gate_proj(states), block.up_proj(states), list[Tensor]()
    gated = _Gated.apply(gate, up, remade)  # type: ignore[no-untyped-call]
    address, size, gate, up = gated.data_ptr(), gated.numel(), gate.detach(), up.detach()

    def pack(kept: Tensor) -> Any:
        is_gated = kept.data_ptr() == address and kept.numel() == size and kept.is_contiguous()
        return kept.shape if is_gated else kept.detach()

    def unpack(kept: Any) -> Tensor:
        if isinstance(kept, Tensor):
            return kept
        remade[:] = [nn.functional.silu(gate)]
        return remade[0].mul(up).reshape(kept)

    with saved_tensors_hooks(pack, unpack):
        return torch.as_tensor(block.down_proj(gated))


@cache
def _leaner(plain: Any) -> type:
    def forward(block: Any, states: Tensor) -> Any:
        suits = states.is_cpu and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
        return (_lean_forward if suits and torch.is_grad_enabled() else plain.forward)(block, states)

    return type(plain.__name__, (plain,), {"forward": forward, "plain_class": plain})


def use_lean_gates(network: nn.Module, wanted: bool = True) -> None:
    """Only where the block's code is Llama's own, as many models copy it."""
    from transformers.activations import SiLUActivation
    from transformers.models.llama.modeling_llama import LlamaMLP

    def code(kind: Any) -> tuple[Any, ...]:
        own = getattr(kind.forward, "__code__", None)
        return (own.co_code, own.co_names, own.co_consts) if own else ()

    blocks: list[Any] = [] if is_plain() else list(network.modules())
    for block in blocks:
        if not wanted:
            block.__class__ = getattr(block, "plain_class", block.__class__)
        elif code(type(block)) == code(LlamaMLP) and type(block.act_fn) in (nn.SiLU, SiLUActivation):
            block.__class__ = _leaner(block.__class__)
