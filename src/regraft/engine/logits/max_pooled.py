"""Each sequence's highest logit for every vocabulary token (SPLADE's pooling), from chunks of logits that are not kept.

Each maximum comes from one position, and only those above zero matter. So the backward pass is sparse.
"""

from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from regraft.engine.fast_paths import is_plain
from regraft.engine.logits.logprobs import LanguageHead
from regraft.engine.patching import capture_input


class MaxPooledLogits:
    def __init__(self, head: LanguageHead) -> None:
        self.head, trunk = head, head.engine.trunk
        states = torch.linspace(-2, 2, 3 * head.engine.width, device=trunk.device).view(3, -1)
        self._ends_in_matmul = False  # Some heads cap or scale their logits, or never call their output layer.
        with torch.no_grad(), trunk.autocasting():
            if self._layer is not None and (features := self._features(states)) is not None:
                actual, expected = self._layer(features).float(), head.logits(states)
                epsilon = torch.finfo(trunk.autocast or torch.float32).eps
                self._ends_in_matmul = bool((actual - expected).abs().max() <= 2 * epsilon * expected.abs().max())

    def __call__(self, states: Tensor, lengths: list[int]) -> Tensor:
        """The maxima, [sequences, vocabulary], of concatenated states. The gradient is right where they exceed 0."""
        sequences = states.split(lengths)
        if not torch.is_grad_enabled():
            return torch.stack([self._max(sequence)[0] for sequence in sequences])
        if is_plain() or not (self._ends_in_matmul and isinstance(self._layer, nn.Linear)):
            return torch.stack([self._checkpointed_max(sequence) for sequence in sequences])
        with torch.no_grad():
            maxima, token_ids, positions = zip(*(self._max(s, with_argmax=True) for s in sequences), strict=True)
        rows = tuple(offsets + start for offsets, start in zip(positions, accumulate([0, *lengths]), strict=False))
        inputs = self._features(states), self._layer.weight, self._layer.bias
        return torch.as_tensor(_SparseMax.apply(torch.stack(maxima), *inputs, token_ids, rows))  # type: ignore[no-untyped-call]

    @property
    def _layer(self) -> Any:
        return self.head.network.get_output_embeddings()

    def _chunks(self, states: Tensor) -> tuple[Tensor, ...]:
        return torch.split(states, self.head.chunk_size + 1)

    def _max(self, states: Tensor, with_argmax: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """One sequence's maxima. If `with_argmax`, also the token ids above zero, and the position of each."""
        maxima = states.new_full([self.head.engine.trunk.vocab_size], -torch.inf)
        positions, start = torch.zeros_like(maxima, dtype=torch.long), 0
        for chunk in self._chunks(states):
            logits = self.head.logits(chunk)
            chunk_maxima = logits.amax(0)
            if with_argmax:
                better = (chunk_maxima > maxima.clamp(min=0)).nonzero()[:, 0]
                positions[better] = logits.T[better].argmax(1) + start
            maxima, start = torch.maximum(maxima, chunk_maxima), start + len(chunk)
        token_ids = (maxima > 0).nonzero()[:, 0] if with_argmax else positions[:0]
        return maxima, token_ids, positions[token_ids]

    def _checkpointed_max(self, states: Tensor) -> Tensor:
        def chunk_max(chunk: Tensor) -> Tensor:
            return self.head.logits(chunk).amax(0)

        maxima: list[Tensor] = [checkpoint(chunk_max, chunk, use_reentrant=False) for chunk in self._chunks(states)]
        return reduce(torch.maximum, maxima)

    def _features(self, states: Tensor) -> Tensor | None:
        """The input of the head's output layer, or None if the head does not call that layer."""
        features, captured = capture_input(self._layer, lambda: self.head.logits(states))
        return features.flatten(0, -2) if captured else None


class _SparseMax(torch.autograd.Function):
    """Returns `maxima`, with the gradient of `features[row] @ weight[token_id] + bias[token_id]` at each argmax."""

    @staticmethod
    def forward(ctx: Any, maxima: Tensor, features: Tensor, weight: Tensor, bias: Any, *argmax: Any) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.argmax = argmax
        return maxima

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        grad_features, grad_bias = torch.zeros_like(features, dtype=torch.float32), gradient.new_zeros(len(weight))
        grad_weight = weight.new_zeros(weight.shape) if needs_grad[2] else None
        for grad_sequence, token_ids, rows in zip(gradient, *ctx.argmax, strict=True):
            grad_logits = grad_sequence.index_select(0, token_ids)
            grad_features.index_add_(0, rows, weight.index_select(0, token_ids).float().mul_(grad_logits[:, None]))
            grad_bias.index_add_(0, token_ids, grad_logits)
            if grad_weight is not None:
                grad_weight.index_add_(0, token_ids, features.index_select(0, rows).float().mul_(grad_logits[:, None]))
        return None, grad_features.to(features.dtype), grad_weight, grad_bias if needs_grad[3] else None, None, None
