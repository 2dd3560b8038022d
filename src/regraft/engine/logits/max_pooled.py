"""Each sequence's highest logit for every word, from logits that are made in chunks and are not kept.

Only one token has that logit, and only those above zero are wanted. So the backward pass touches few of the products.
"""

from contextlib import suppress
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from regraft.engine.fast_paths import is_plain
from regraft.engine.logits.logprobs import LOGITS_AT_ONCE, LanguageHead


class _Reached(Exception):
    """Carries the output layer's input out of the head."""


class MaxPooledLogits:
    def __init__(self, head: LanguageHead) -> None:
        self.head = head
        states = torch.linspace(-2, 2, 3 * head.engine.width, device=head.engine.trunk.device).view(3, -1)
        self._ends_in_product = False  # Some heads cap or scale their logits, or multiply by themselves.
        with torch.no_grad(), suppress(LookupError), head.engine.trunk.autocasting():
            own, whole = self._layer(self._features(states)).float(), head.logits(states)
            step = torch.finfo(head.engine.trunk.autocast or torch.float32).eps
            self._ends_in_product = bool((own - whole).abs().max() <= 2 * step * whole.abs().max())

    def __call__(self, states: Tensor, sizes: list[int]) -> Tensor:
        """[sequences, vocabulary], from their states one after another. Its gradient holds where it is above zero."""
        if not torch.is_grad_enabled():
            return torch.stack([self._highest(own)[0] for own in states.split(sizes)])
        if is_plain() or not (self._ends_in_product and isinstance(self._layer, nn.Linear)):
            return torch.stack([self._recomputed(own) for own in states.split(sizes)])
        with torch.no_grad():
            highest, words, tokens = zip(*(self._highest(own, True) for own in states.split(sizes)), strict=True)
        tokens = tuple(own + start for own, start in zip(tokens, accumulate([0, *sizes]), strict=False))
        weights = self._features(states), self._layer.weight, self._layer.bias
        return torch.as_tensor(_Picked.apply(torch.stack(highest), *weights, words, tokens))  # type: ignore[no-untyped-call]

    @property
    def _layer(self) -> Any:
        return self.head.network.get_output_embeddings()

    def _chunks(self, states: Tensor) -> tuple[Tensor, ...]:
        engine = self.head.engine
        most = engine.budgets.logits if engine.budgets else LOGITS_AT_ONCE
        return torch.split(states, most // engine.trunk.vocab_size + 1)

    def _highest(self, states: Tensor, traced: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Of one sequence. If `traced`, with the words that are above zero and the token that gave each."""
        highest = states.new_full([self.head.engine.trunk.vocab_size], -torch.inf)
        tokens, start = torch.zeros_like(highest, dtype=torch.long), 0
        for chunk in self._chunks(states):
            own = (logits := self.head.logits(chunk)).amax(0)
            if traced:
                better = (own > highest.clamp(min=0)).nonzero()[:, 0]
                tokens[better] = logits.T[better].argmax(1) + start
            highest, start = torch.maximum(highest, own), start + len(chunk)
        words = (highest > 0).nonzero()[:, 0] if traced else tokens[:0]
        return highest, words, tokens[words]

    def _recomputed(self, states: Tensor) -> Tensor:
        def highest(chunk: Tensor) -> Tensor:
            return self.head.logits(chunk).amax(0)

        each: list[Tensor] = [checkpoint(highest, own, use_reentrant=False) for own in self._chunks(states)]
        return reduce(torch.maximum, each)

    def _features(self, states: Tensor) -> Tensor:
        """What the head gives its output layer."""

        def stop(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            raise _Reached(inputs[0])

        if self._layer is not None:
            with self._layer.register_forward_pre_hook(stop):
                try:
                    self.head.logits(states)
                except _Reached as reached:
                    return torch.as_tensor(reached.args[0]).flatten(0, -2)
        raise LookupError


class _Picked(torch.autograd.Function):
    """`highest`, as features[token] . weight[word] + bias[word] for each sequence's `words` and `tokens`."""

    @staticmethod
    def forward(context: Any, highest: Tensor, features: Tensor, weight: Tensor, bias: Any, *picks: Any) -> Tensor:
        context.save_for_backward(features, weight)
        context.picks = picks
        return highest

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), wanted = context.saved_tensors, context.needs_input_grad
        of_features, of_bias = torch.zeros_like(features, dtype=torch.float32), gradient.new_zeros(len(weight))
        of_weight = weight.new_zeros(weight.shape) if wanted[2] else None
        for row, words, tokens in zip(gradient, *context.picks, strict=True):
            own = row.index_select(0, words)
            of_features.index_add_(0, tokens, weight.index_select(0, words).float().mul_(own[:, None]))
            of_bias.index_add_(0, words, own)
            if of_weight is not None:
                of_weight.index_add_(0, words, features.index_select(0, tokens).float().mul_(own[:, None]))
        return None, of_features.to(features.dtype), of_weight, of_bias if wanted[3] else None, None, None
