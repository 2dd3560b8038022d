"""Attention written out, for what SDPA lacks: a softcap, and dropout that is quick on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.engine.cpu.dropout import dropout as drop

LONG_SPAN, SCORES_AT_ONCE = 512, 1 << 21


class AttentionOptions(NamedTuple):
    scale: float
    dropout: float
    softcap: float | None
    windowed: bool


def eager_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    """query, key, value: [spans, heads, tokens, size]. Without a bias, attention is causal."""
    if query.shape[2] == 1 or key.shape[2] <= LONG_SPAN:
        return _by_hand(query, key, value, bias, slice(0, None), options)
    return torch.as_tensor(_InPieces.apply(query, key, value, bias, options))  # type: ignore[no-untyped-call]


class _InPieces(torch.autograd.Function):
    """The weights of a few queries at a time, made again for the backward pass, since they grow with the square.

    A checkpoint for each piece would do the same, but what each leaves behind pins the heap.
    """

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        context.save_for_backward(query, key, value, bias)
        context.options, context.seed = options, int(torch.randint(1 << 62, ())) if options.dropout else 0
        context.autocast = torch.get_autocast_dtype(kind := query.device.type), torch.is_autocast_enabled(kind)
        result = value.new_empty(*query.shape[:3], value.shape[3])
        with _seeded(context.seed, query.device):
            for rows in _pieces(query, key):
                result[:, :, rows] = _by_hand(query[:, :, rows], key, value, bias, rows, options)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, bias = context.saved_tensors
        query, key, value = (own.detach().requires_grad_() for own in saved)
        with (
            _seeded(context.seed, query.device),
            torch.enable_grad(),
            torch.autocast(query.device.type, *context.autocast),
        ):
            for rows in _pieces(query, key):
                _by_hand(query[:, :, rows], key, value, bias, rows, context.options).backward(gradient[:, :, rows])
        return query.grad, key.grad, value.grad, None, None


def _pieces(query: Tensor, key: Tensor) -> list[slice]:
    size = max(1, SCORES_AT_ONCE // key[..., 0].numel())
    return [slice(start, start + size) for start in range(0, query.shape[2], size)]


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    others = [device] * (device.type != "cpu")
    with torch.random.fork_rng(others, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for own in others:
            torch.get_device_module(own).manual_seed(seed)
        yield


def _by_hand(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, rows: slice, options: AttentionOptions
) -> Tensor:
    """`query` is these `rows` of all the queries."""
    scores = ((query * options.scale) @ key.mT).float()
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if bias is None:
        scores += scores.new_full(scores.shape[-2:], -torch.inf).triu(rows.start + 1)
    elif bias.ndim:
        scores += bias[:, :, rows]
    weights = _DroppedSoftmax.apply(scores, options.dropout) if options.dropout else scores.softmax(-1)  # type: ignore[no-untyped-call]
    return torch.as_tensor(weights).to(value.dtype) @ value


class _DroppedSoftmax(torch.autograd.Function):
    """The weights before and after dropout give the gradient, so the mask is not kept."""

    @staticmethod
    def forward(context: Any, scores: Tensor, rate: float) -> Tensor:
        weights = scores.softmax(-1)
        context.save_for_backward(weights, dropped := drop(weights, rate))
        return dropped

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        weights, dropped = context.saved_tensors
        gradient = gradient * dropped
        return gradient.addcmul_(weights, gradient.sum(-1, keepdim=True), value=-1), None
