"""Eager attention, for what SDPA lacks: a softcap, sinks, and dropout that is quick on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.engine.cpu.dropout import dropout as drop

LONG_SPAN = 512
CPU_SCORES, ACCELERATOR_SCORES = 1 << 21, 1 << 26  # At once: what fits a CPU's cache, and what keeps a GPU busy.


class AttentionOptions(NamedTuple):
    scale: float
    dropout: float
    softcap: float | None
    windowed: bool
    sinks: Tensor | None = None  # [heads, 1, 1]: a logit that takes part in each softmax, and has no value.

    @property
    def needs_eager(self) -> bool:
        return bool(self.softcap) or self.sinks is not None


def eager_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Attend without SDPA, causally if there is no bias. query, key, value: [spans, heads, tokens, size]."""
    is_decoding = query.shape[2] == 1 or (bias is not None and bias.ndim > 0 and bias.shape[2] == 1)
    if is_decoding or key.shape[2] <= LONG_SPAN:
        return _attend_rows(query, key, value, bias, slice(0, None), options)
    return torch.as_tensor(_ChunkedAttention.apply(query, key, value, options.sinks, bias, options))  # type: ignore[no-untyped-call]


class _ChunkedAttention(torch.autograd.Function):
    """Attention for a few queries at a time. Its weights take quadratic memory, so backward recomputes them.

    A checkpoint for each chunk would do the same, but what each leaves behind stops the heap from shrinking.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Any, bias: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks, bias)
        ctx.options, ctx.seed = options, int(torch.randint(1 << 62, ())) if options.dropout else 0
        ctx.autocast = torch.get_autocast_dtype(query.device.type), torch.is_autocast_enabled(query.device.type)
        result = value.new_empty(*query.shape[:3], value.shape[3])
        with _seeded(ctx.seed, query.device):
            for rows in _query_chunks(query, key):
                result[:, :, rows] = _attend_rows(query[:, :, rows], key, value, bias, rows, options)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, bias = ctx.saved_tensors
        query, key, value, sinks = (None if tensor is None else tensor.detach().requires_grad_() for tensor in saved)
        assert query is not None and key is not None and value is not None
        options = ctx.options._replace(sinks=sinks)
        with _seeded(ctx.seed, query.device), torch.enable_grad(), torch.autocast(query.device.type, *ctx.autocast):
            for rows in _query_chunks(query, key):
                _attend_rows(query[:, :, rows], key, value, bias, rows, options).backward(gradient[:, :, rows])
        return query.grad, key.grad, value.grad, None if sinks is None else sinks.grad, None, None


def _query_chunks(query: Tensor, key: Tensor) -> list[slice]:
    scores_per_query = len(query) * query.shape[1] * key.shape[2]
    size = max(1, (CPU_SCORES if query.is_cpu else ACCELERATOR_SCORES) // scores_per_query)
    return [slice(start, start + size) for start in range(0, query.shape[2], size)]


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        yield


def _attend_rows(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, rows: slice, options: AttentionOptions
) -> Tensor:
    """Attend for these `rows` of the span's queries, which are all that `query` holds."""
    if bias is None:  # The keys after these queries are not seen.
        key, value = key[:, :, : rows.stop], value[:, :, : rows.stop]
    # The heads that share a KV head are treated as its queries, so keys and values need not be repeated for them.
    by_kv_head, by_head = (*key.shape[:2], -1), (*query.shape[:3], -1)
    scores = ((query * options.scale).reshape(*by_kv_head, query.shape[3]) @ key.mT).view(by_head).float()
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if bias is None:
        scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(rows.start + 1)
    elif bias.ndim:
        scores = scores + bias[:, :, rows]
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.float().expand(*query.shape[:3], 1)], -1)
    weights = _DroppedSoftmax.apply(scores, options.dropout) if options.dropout else scores.softmax(-1)  # type: ignore[no-untyped-call]
    if options.sinks is not None:
        weights = weights[..., :-1]
    return (torch.as_tensor(weights).to(value.dtype).view(*by_kv_head, key.shape[2]) @ value).view(by_head)


class _DroppedSoftmax(torch.autograd.Function):
    """Softmax with dropout. The weights before and after dropout give the gradient, so the mask is not kept."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, rate: float) -> Tensor:
        weights = scores.softmax(-1)
        ctx.save_for_backward(weights, dropped := drop(weights, rate))
        return dropped

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        weights, dropped = ctx.saved_tensors
        gradient = gradient * dropped
        return gradient.addcmul_(weights, gradient.sum(-1, keepdim=True), value=-1), None
