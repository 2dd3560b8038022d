"""Runs a mixture's frozen experts, with LoRA's factors applied to each expert's tokens and never merged.

It serves every model whose experts follow transformers' interface for them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from regraft.engine.cpu.linear import can_prepack
from regraft.engine.cpu.matmul import matmul, onednn_linear

ALIGNMENT = 8  # grouped_mm takes rows of a multiple of 16 bytes.
SLICE, ROWS_TO_SLICE = 32, range(2, 9)

Linear = Callable[[Tensor], Tensor]

ROWS_TO_STREAM = range(4, 49)  # For so many rows, oneDNN is quickest with the weight as its left operand.


class Projection(NamedTuple):
    """One linear layer of every expert."""

    weight: Callable[[int | slice], Tensor]  # Those experts' weights, [..., inputs, outputs]. It may dequantize them.
    bias: Tensor | None  # [experts, outputs]
    factors: tuple[Tensor, ...]  # LoRA's A times its scale, [experts, rank, inputs], and B, [experts, rank, outputs].


def projection_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def run_experts(experts: Any, projections: list[Projection], states: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
    """states: [tokens, width]; chosen, scores: [tokens, top k], each token's experts and their weights in its sum."""
    ids, order = chosen.flatten().sort(stable=True)
    tokens, weight = order // chosen.shape[1], experts.down_proj
    # The gradient of each form sums in a fixed order only on its own device.
    rows = (states.index_select(0, tokens) if states.is_cpu else states[tokens]).to(weight.dtype)
    ends = torch.searchsorted(ids, torch.arange(len(weight), device=ids.device), right=True, out_int32=True)
    with torch.autocast(states.device.type, enabled=False):
        if _has_grouped_mm(weight):
            outputs = _mlp(experts, rows, *(partial(_grouped_linear, each, ids, ends) for each in projections))
        else:  # One expert at a time, whose activations then stay in the processor's cache.
            counts = ends.diff(prepend=ends.new_zeros(1)).tolist()
            each_expert = zip(rows.split(counts), *map(_linear_by_expert, projections), strict=False)
            outputs = torch.cat([_mlp(experts, part, up, down) for part, up, down in each_expert if len(part)])
    if experts.has_post_expert_norm:
        outputs = experts._apply_post_expert_norm(outputs, ids)
    by_token: Tensor = outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)
    return (by_token * scores[..., None]).sum(1).to(states.dtype)


def _mlp(experts: Any, rows: Tensor, up: Linear, down: Linear) -> Tensor:
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    if torch.is_grad_enabled():  # A gate is quick to repeat, and would keep several tensors as large as its output.
        activate = partial(checkpoint, activate, use_reentrant=False, preserve_rng_state=False)
    return down(activate(up(rows)))


class _FrozenMatmul(torch.autograd.Function):
    """`multiply(rows, weight())`. The backward pass asks for the weight again, so a dequantized one is not kept."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Callable[[], Tensor], multiply: Callable[..., Tensor]) -> Tensor:
        ctx.weight, ctx.multiply = weight, multiply
        return multiply(rows, weight())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.multiply(gradient.contiguous(), ctx.weight().mT), None, None


def _has_grouped_mm(weight: Tensor) -> bool:
    is_aligned = not any(size % ALIGNMENT for size in weight.shape[1:])
    return weight.is_cuda and is_aligned and torch.cuda.get_device_capability(weight.device) >= (8, 0)


def _grouped_linear(projection: Projection, ids: Tensor, ends: Tensor, rows: Tensor) -> Tensor:
    multiply = partial(nn.functional.grouped_mm, offs=ends)
    outputs: Tensor = _FrozenMatmul.apply(rows, partial(projection.weight, slice(None)), multiply)  # type: ignore[no-untyped-call]
    if projection.factors:
        down, up = (nn.functional.pad(each, (0, 0, 0, -each.shape[1] % ALIGNMENT)) for each in projection.factors)
        outputs = outputs + multiply(multiply(rows, down.mT), up)
    return outputs if projection.bias is None else outputs + projection.bias[ids]


def _linear_by_expert(projection: Projection) -> Iterator[Linear]:
    # Indexing would give each expert a gradient as large as all of theirs.
    factors = [factor.unbind() for factor in projection.factors]

    def linear(expert: int, rows: Tensor) -> Tensor:
        outputs: Tensor = _FrozenMatmul.apply(rows, partial(projection.weight, expert), _matmul)  # type: ignore[no-untyped-call]
        if factors:
            down, up = (factor[expert] for factor in factors)
            outputs.addmm_(rows @ down.T, up)
        return outputs if projection.bias is None else outputs.add_(projection.bias[expert])

    return (partial(linear, expert) for expert in count())


def _matmul(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight`. For a few rows on a CPU, in a form that costs little more than reading the weight once."""
    if rows.is_cpu and rows.dtype == torch.float32:
        if weight.is_contiguous() and len(rows) in ROWS_TO_SLICE and len(weight) % SLICE == 0:
            # Whole, the weight would be repacked first. A slice is read as it lies.
            return torch.bmm(rows.unflatten(1, (-1, SLICE)).transpose(0, 1), weight.unflatten(0, (-1, SLICE))).sum(0)
        if weight.T.is_contiguous() and len(rows) in ROWS_TO_STREAM and can_prepack(rows.device):
            return onednn_linear(weight.T, rows, None).T.contiguous()
    return matmul(rows, weight.T)
