"""Log-probabilities, from logits that are made only where they are read, in chunks that are not kept."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from regraft.engine.devices import put
from regraft.engine.engine import Engine, Hidden
from regraft.engine.probe import trial_sequences
from regraft.engine.standin import head_logits
from regraft.errors import ModelError
from regraft.tokens import Tokens

LOGITS_AT_ONCE = 1 << 24
FEW_CHUNKS = 1.5  # Logits of up to this many chunks are kept for the backward pass: recomputing them costs more.


def at_reads(engine: Engine, sequences: Sequence[Tokens], compute: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """[sequences, most reads, ...], with zeros past each sequence's own reads.

    `compute` is given the states that are read, [reads, width], and the tokens that follow them, [reads].
    """

    def read(hidden: Hidden) -> Sequence[Tensor]:
        rows = np.concatenate([path[list(s.reads)] for path, s in zip(hidden.paths, hidden.sequences, strict=True)])
        labels = put([label for s in hidden.sequences for label in s.labels], hidden.states.device)
        values = compute(hidden.take(rows)[:, 0], labels)
        return torch.split(values, [len(sequence.reads) for sequence in hidden.sequences])

    return engine.map(sequences, read, longest=max(len(sequence.reads) for sequence in sequences))


class LanguageHead:
    """A language model's step from states to logits, with whatever capping or scaling it adds."""

    def __init__(self, network: Any, engine: Engine) -> None:
        self.network, self.engine = network, engine
        sequence = trial_sequences(engine.trunk)[0]
        with torch.no_grad():
            own = engine.alone(network, sequence).logits[0].float().log_softmax(-1)
            states = engine.map([sequence], lambda hidden: hidden.take(hidden.paths[0])[None, :, 0])[0]
            # OPT reaches past its trunk's forward, so there only the output layer itself can be used.
            for self._by_forward in (True, False):
                with suppress(AttributeError, IndexError, TypeError):
                    if (self.logits(states).log_softmax(-1) - own).abs().max() <= (
                        0.5 if engine.trunk.autocast or engine.trunk.int8 else 1e-3
                    ):
                        return
        raise ModelError(f"The logits of a {network.config.model_type} model cannot be computed apart from its trunk.")

    def logits(self, states: Tensor) -> Tensor:
        """[tokens, vocabulary] in fp32, from states: [tokens, width]."""
        with self.engine.trunk.autocasting():
            if self._by_forward:
                # Unlike indexing, squeeze has a gradient that copies nothing.
                return head_logits(self.network, states[None]).squeeze(0).float()
            return torch.as_tensor(self.network.get_output_embeddings()(states)).float()

    def log_probabilities(self, sequences: Sequence[Tokens], temperature: float = 1.0, entropy: bool = False) -> Tensor:
        """[sequences, most reads, 1]: of each label. With `entropy`, that of each distribution is a second number."""
        frozen = not any(weight.requires_grad for weight in self._weights())

        def of_chunk(states: Tensor, labels: Tensor) -> Tensor:
            distribution = distribution_of(self.logits(states), temperature)
            picked = distribution.gather(1, labels[:, None])
            return torch.cat([picked, entropy_of(distribution, distribution.exp())[:, None]], 1) if entropy else picked

        def differentiably(states: Tensor, labels: Tensor) -> Tensor:
            if not torch.is_grad_enabled():
                return of_chunk(states, labels)
            if entropy or not frozen:
                return torch.as_tensor(checkpoint(of_chunk, states, labels, use_reentrant=False))
            picked, gradient = self._with_gradient(states.detach(), labels[:, None], temperature)
            return picked + ((states - states.detach()) * gradient).sum(1, keepdim=True)

        def compute(states: Tensor, labels: Tensor) -> Tensor:
            size = max(1, LOGITS_AT_ONCE // self.engine.trunk.vocabulary)
            if len(states) <= FEW_CHUNKS * size and not frozen:
                return of_chunk(states, labels)
            return torch.cat(list(map(differentiably, states.split(size), labels.split(size))))

        return at_reads(self.engine, sequences, compute)

    def _with_gradient(self, states: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """Each label's log-probability, and its gradient with respect to its state.

        With a frozen head that gradient is all that backward needs, so the logits are neither kept nor recomputed.
        """
        logits = self.logits(states.requires_grad_())
        with torch.no_grad():
            distribution = distribution_of(logits, temperature)
            picked = distribution.gather(1, labels)
            # In place, where autograd would make two more tensors of this size.
            softmax_less_label = distribution.exp_().scatter_(1, labels, picked.expm1())
        [gradient] = torch.autograd.grad(logits, states, softmax_less_label)
        return picked, gradient / -temperature

    def _weights(self) -> list[Tensor]:
        heads = [part for part in self.network.children() if part is not self.network.base_model]
        return [weight for part in heads for weight in part.parameters()]


def distribution_of(logits: Tensor, temperature: float) -> Tensor:
    """Log-probabilities, the same for sampling and for training. Both are [tokens, vocabulary]."""
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def entropy_of(distribution: Tensor, probabilities: Tensor) -> Tensor:
    """[tokens], from log-probabilities and their exponentials: [tokens, vocabulary]."""
    return -(probabilities * distribution.clamp(min=-1e4)).sum(-1)
