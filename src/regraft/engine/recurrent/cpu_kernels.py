"""The gated delta rule (Yang et al., 2024) and Mamba-2's scan (Dao and Gu, 2024), for the CPU.

transformers' versions make several copies of the state for each decoded token, and pad a sequence to whole chunks.
Both are one recurrence: `state = decay * state + key ⊗ update`, and `output = query @ state`. In Mamba-2 the update is
the value. In the delta rule it is `beta` times what the decayed state does not yet give for the key.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

CHUNK = 64
# A decay below e to this power is taken as zero. It would lead to subnormal numbers, which slow a matmul tenfold.
MIN_LOG_DECAY = -25.0

Function = TypeVar("Function", bound=Callable[..., Any])


def in_fp32(function: Function) -> Function:
    @wraps(function)
    def without_autocast(*args: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            return function(*args)

    return cast(Function, without_autocast)


@in_fp32
def _scan(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs, shaped as `value`, and the final state, [batch, heads, key size, value size].

    query, key: [batch, length, groups, size]; value: [batch, length, heads, size]; the others: [batch, length, heads].
    """
    groups, chunks, outputs = key.shape[2], -(-key.shape[1] // CHUNK), []

    def by_chunk(tensor: Tensor) -> tuple[Tensor, ...]:
        """Each [batch, groups, heads in a group, chunk, size]."""
        return torch.chunk(tensor.float().unflatten(2, (groups, -1)).movedim(1, 3), chunks, 3)

    state = None if state is None else state.float().unflatten(1, (groups, -1))
    betas = None if beta is None else by_chunk(beta[..., None])
    for index, (q, k, update, g) in enumerate(
        zip(*map(by_chunk, (query, key, value, log_decay[..., None])), strict=True)
    ):
        g, k = g.cumsum(3), k.contiguous()
        is_later = torch.ones(g.shape[3], g.shape[3], dtype=torch.bool).triu_(1)
        log_decays = g - g.mT
        is_unseen = is_later | (log_decays < MIN_LOG_DECAY)
        decays = log_decays.masked_fill_(is_unseen, -torch.inf).exp_()
        from_start = g.masked_fill(g < MIN_LOG_DECAY, -torch.inf).exp_()
        if betas is not None:
            # Each update depends on the earlier ones of its chunk, which makes a triangular system.
            errors = update if state is None else torch.addcmul(update, k @ state, from_start, value=-1)
            system = (k @ k.mT) * decays * betas[index]
            inverse = torch.linalg.solve_triangular(system, torch.eye(g.shape[3]), upper=False, unitriangular=True)
            update = (inverse.masked_fill(is_unseen, 0) * betas[index].mT) @ errors
        q = q.contiguous()
        output = ((q @ k.mT) * decays) @ update
        outputs.append(output if state is None else torch.addcmul(output, q @ state, from_start))
        added = k.mT @ (update * decays[..., -1:, :].mT)
        state = added if state is None else torch.addcmul(added, state, from_start[..., -1:, :])
    assert state is not None
    return torch.cat([output.movedim(3, 1) for output in outputs], 1).flatten(2, 3), state.flatten(1, 2)


@in_fp32
def _step(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor) -> Tensor:
    """`_scan` for one token, with no length axis and no gradient. It updates `state` in place."""
    repeats, decay = value.shape[1] // key.shape[1], log_decay.float().exp()[..., None]
    both = torch.stack([query, key], 2).float().repeat_interleave(repeats, 1)
    (query, key), (old_output, old_value) = both.unbind(2), ((both @ state.float()) * decay[..., None]).unbind(2)
    update = value.float() if beta is None else (value - old_value) * beta[..., None]
    state.mul_(decay[..., None]).addcmul_(key[..., None], update[..., None, :])
    return torch.addcmul(old_output, (query * key).sum(-1, keepdim=True), update)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    def scaled(tensor: Tensor, scale: float) -> Tensor:
        if not use_qk_l2norm_in_kernel:
            return tensor.float() * scale
        norms = torch.linalg.vector_norm(tensor, dim=-1, keepdim=True, dtype=torch.float32)
        return tensor * (torch.rsqrt(norms.square() + 1e-6) * scale)

    query, key = scaled(query, query.shape[-1] ** -0.5), scaled(key, 1.0)
    if initial_state is not None and query.shape[1] == 1 and not torch.is_grad_enabled():
        output = _step(query[:, 0], key[:, 0], value[:, 0], g[:, 0], beta[:, 0], initial_state)
        return output[:, None].to(value.dtype), initial_state
    output, state = _scan(query, key, value, g, beta, initial_state)
    return output.to(value.dtype), state


def _time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return (nn.functional.softplus(dt) if softplus else dt).float()


def _mamba2_scan(
    inputs: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    dt, state = _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit), initial_states
    output, state = _scan(C, B, inputs * dt[..., None], dt * A, None, None if state is None else state.mT)
    return torch.addcmul(output, inputs, D[:, None]), state.mT


def _mamba2_step(
    state: Tensor,
    inputs: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    **kwargs: Any,
) -> Tensor:
    """`dt`, `A` and `D` come expanded from one value for each head."""
    dt = _time_steps(dt, dt_bias, dt_softplus)
    output = _step(C, B, inputs * dt, dt[..., 0] * A[:, 0, 0], None, state.mT)
    return torch.addcmul(output, inputs, D).to(inputs.dtype)


class _Kernel(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


# By the names of the GPU kernels, under which a layer lists the functions that may be replaced.
CPU_KERNELS = {
    "chunk_gated_delta_rule": _Kernel(_delta_rule),
    "fused_recurrent_gated_delta_rule": _Kernel(_delta_rule),
    "mamba_chunk_scan_combined": _Kernel(_mamba2_scan),
    "selective_state_update": _Kernel(_mamba2_step),
}
