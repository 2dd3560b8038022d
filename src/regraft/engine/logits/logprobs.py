"""Log-probabilities, from logits that are made only where they are read, in chunks that are not kept."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from regraft.core.errors import ModelError
from regraft.core.tokens import Tokens
from regraft.engine.devices import to_device
from regraft.engine.engine import Engine, Hidden
from regraft.engine.logits.fp32_output import Fp32Logits
from regraft.engine.logits.head_only import head_logits
from regraft.engine.probe import trial_sequences

LOGITS_AT_ONCE = 1 << 24
FEW_CHUNKS = 1.5  # Logits of up to this many chunks are kept for the backward pass: recomputing them costs more.


def map_reads(
    engine: Engine,
    sequences: Sequence[Tokens],
    compute: Callable[[Tensor, Tensor], Tensor],
    targets: Mapping[Tokens, Tensor] | None = None,
) -> Tensor:
    """[sequences, most reads, ...], with zeros past each sequence's own reads.

    `compute` is given the states that are read, [reads, width], and their `targets`, [reads, ...]. By default those
    are the tokens that follow them.
    """

    def read(hidden: Hidden) -> Sequence[Tensor]:
        rows = np.concatenate([path[list(s.reads)] for path, s in zip(hidden.paths, hidden.sequences, strict=True)])
        if targets is None:
            own = to_device([label for s in hidden.sequences for label in s.labels], hidden.states.device)
        else:
            own = torch.cat([targets[sequence] for sequence in hidden.sequences])
        values = compute(hidden.take(rows)[:, 0], own)
        return torch.split(values, [len(sequence.reads) for sequence in hidden.sequences])

    return engine.map(sequences, read, longest=max(len(sequence.reads) for sequence in sequences))


def reads_by_example(values: Tensor, examples: Sequence[Sequence[Tokens]]) -> Tensor:
    """What `map_reads` gave for all their sequences, with each example's reads in one row."""
    if len(values) == len(examples):
        return values
    rows = iter(values)
    return pad_sequence([torch.cat([next(rows)[: len(s.reads)] for s in own]) for own in examples], batch_first=True)


class LanguageHead:
    """A language model's step from states to logits, with whatever capping or scaling it adds."""

    def __init__(self, network: Any, engine: Engine) -> None:
        self.network, self.engine = network, engine
        sequence = trial_sequences(engine.trunk)[0]
        with torch.no_grad():
            with self._widened():
                own = engine.run_with_head(network, sequence).logits[0].float().log_softmax(-1)
            states = engine.map([sequence], lambda hidden: hidden.take(hidden.paths[0])[None, :, 0])[0]
            # OPT reaches past its trunk's forward, so there only the output layer itself can be used.
            for self._by_forward in (True, False):
                with suppress(AttributeError, IndexError, TypeError):
                    if (self.logits(states).log_softmax(-1) - own).abs().max() <= (0.5 if engine.trunk.int8 else 1e-3):
                        return
        raise ModelError(f"The logits of a {network.config.model_type} model cannot be computed apart from its trunk.")

    def logits(self, states: Tensor) -> Tensor:
        """[tokens, vocabulary] in fp32, from states: [tokens, width]."""
        with self.engine.trunk.autocasting(), self._widened():
            if self._by_forward:
                # Unlike indexing, squeeze has a gradient that copies nothing.
                return head_logits(self.network, states[None]).squeeze(0).float()
            return torch.as_tensor(self.network.get_output_embeddings()(states)).float()

    def logprobs(self, sequences: Sequence[Tokens], temperature: float = 1.0, entropy: bool = False) -> Tensor:
        """[sequences, most reads, 1]: of each label. With `entropy`, that of each distribution is a second number."""

        def picked(logits: Tensor, labels: Tensor) -> Tensor:
            distribution = vocab_logprobs(logits, temperature)
            own = distribution.gather(1, labels[:, None])
            return torch.cat([own, token_entropy(distribution, distribution.exp())[:, None]], 1) if entropy else own

        return self._in_chunks(sequences, picked, None if entropy else partial(self._with_gradient, temperature))

    def map_logits(
        self, sequences: Sequence[Tokens], compute: Callable[[Tensor, Tensor], Tensor], targets: Mapping[Tokens, Tensor]
    ) -> Tensor:
        """As `map_reads`, but `compute` is given a chunk's logits. Under a gradient it must give [reads, 1]."""

        def with_gradient(states: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
            values = compute(self.logits(states.requires_grad_()), own)
            return values.detach(), torch.autograd.grad(values.sum(), states)[0]

        return self._in_chunks(sequences, compute, with_gradient, targets)

    def _in_chunks(
        self,
        sequences: Sequence[Tokens],
        compute: Callable[[Tensor, Tensor], Tensor],
        with_gradient: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None,
        targets: Mapping[Tokens, Tensor] | None = None,
    ) -> Tensor:
        """With a frozen head, a value's gradient with respect to its state is all that backward needs.

        So where `with_gradient` gives both, the logits are neither kept nor recomputed.
        """
        frozen = not any(weight.requires_grad for weight in self._weights())

        def of_chunk(states: Tensor, own: Tensor) -> Tensor:
            return compute(self.logits(states), own)

        def differentiably(states: Tensor, own: Tensor) -> Tensor:
            if not torch.is_grad_enabled():
                return of_chunk(states, own)
            if with_gradient is None or not frozen:
                return torch.as_tensor(checkpoint(of_chunk, states, own, use_reentrant=False))
            values, gradient = with_gradient(states.detach(), own)
            return values + ((states - states.detach()) * gradient).sum(1, keepdim=True)

        def of_all(states: Tensor, own: Tensor) -> Tensor:
            size = max(
                1,
                (self.engine.budgets.logits if self.engine.budgets else LOGITS_AT_ONCE) // self.engine.trunk.vocab_size,
            )
            if len(states) <= FEW_CHUNKS * size and not frozen:
                return of_chunk(states, own)
            return torch.cat(list(map(differentiably, states.split(size), own.split(size))))

        return map_reads(self.engine, sequences, of_all, targets)

    def _with_gradient(self, temperature: float, states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each label's log-probability, and its gradient with respect to its state."""
        logits, labels = self.logits(states.requires_grad_()), labels[:, None]
        with torch.no_grad():
            distribution = vocab_logprobs(logits, temperature)
            picked = distribution.gather(1, labels)
            # In place, where autograd would make two more tensors of this size.
            softmax_less_label = distribution.exp_().scatter_(1, labels, picked.expm1())
        [gradient] = torch.autograd.grad(logits, states, softmax_less_label)
        return picked, gradient / -temperature

    def _widened(self) -> AbstractContextManager[Any]:
        trunk = self.engine.trunk
        return Fp32Logits(trunk.vocab_size, trunk.autocast) if trunk.autocast else nullcontext()

    def _weights(self) -> list[Tensor]:
        heads = [part for part in self.network.children() if part is not self.network.base_model]
        return [weight for part in heads for weight in part.parameters()]


def vocab_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """Log-probabilities, the same for sampling and for training. Both are [tokens, vocabulary]."""
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def token_entropy(distribution: Tensor, probabilities: Tensor) -> Tensor:
    """[tokens], from log-probabilities and their exponentials: [tokens, vocabulary]."""
    return -(probabilities * distribution.clamp(min=-1e4)).sum(-1)
