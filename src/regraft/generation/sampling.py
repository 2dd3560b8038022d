"""What a sampler is asked and what it answers, and the seeded choice of each token that all samplers share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from regraft.core.errors import RunError
from regraft.engine.devices import to_device
from regraft.engine.logits.logprobs import token_entropy, vocab_logprobs


class SamplingParams(NamedTuple):
    temperature: float  # 0 is greedy.
    top_p: float = 1.0
    top_k: int | None = None
    alternatives: int = 0  # How many of the likeliest tokens to note at each place.
    min_p: float = 0.0


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)  # With the end token, if one came.
    logprobs: list[float] = field(default_factory=list)  # Under the distribution that was sampled from.
    full_logprobs: list[float] = field(default_factory=list)  # The same before any cut, as training computes them.
    entropies: list[float] = field(default_factory=list)
    alternatives: list[list[tuple[int, float]]] = field(default_factory=list)
    ended: bool = False

    @property
    def finish_reason(self) -> str:
        """OpenAI's words. `length` is for a sample that met its limit, or the end of the context."""
        return "stop" if self.ended else "length"


@dataclass(eq=False)
class Request:
    """One row to sample, and its sample as it grows."""

    prompt: tuple[int, ...]
    max_new_tokens: int
    seed: tuple[int, ...]  # The row's own, so that its sample does not depend on its batch.
    rules: SamplingParams
    has_ended: Callable[[Sample], bool]  # Is asked after each token.
    sample: Sample = field(default_factory=Sample)

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.seed)

    @property
    def ids(self) -> tuple[int, ...]:
        """The prompt, and what has been sampled so far."""
        return (*self.prompt, *self.sample.ids) if self.sample.ids else self.prompt

    @property
    def is_done(self) -> bool:
        return self.sample.ended or len(self.sample.ids) >= self.max_new_tokens


# Is given the samples that have just ended, by row, and whether no row is being sampled. Gives, for any rows that are
# ready, the next turn's request, or None if there is no other. Every process calls it alike, and must get the same.
NextTurns = Callable[[Mapping[int, Sample], bool], Mapping[int, Request | None]]


class Sampler(Protocol):
    """The whole of what tasks ask of generation. It is in this process, or behind HTTP."""

    def sample(self, requests: Sequence[Request], next_turns: NextTurns | None = None) -> list[Sample]: ...


def choose(requests: Sequence[Request], logits: Tensor) -> list[int]:
    """Add a token to each one's sample. logits: [requests, vocabulary]."""
    for rules in (kinds := dict.fromkeys(request.rules for request in requests)):
        rows = [row for row, request in enumerate(requests) if request.rules == rules]
        _choose_alike([requests[row] for row in rows], logits if len(kinds) == 1 else logits[rows], rules)
    return [request.sample.ids[-1] for request in requests]


def _choose_alike(requests: Sequence[Request], logits: Tensor, rules: SamplingParams) -> None:
    distribution = vocab_logprobs(logits, rules.temperature or 1)
    probabilities = distribution.exp()
    kept = torch.ones_like(logits[:, :1])
    if rules.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        weights = _nucleus(probabilities, rules.top_p, rules.top_k)
        if rules.min_p:
            weights = weights * (weights >= rules.min_p * weights.amax(-1, keepdim=True))
        bounds = weights.cumsum(-1)
        draws = to_device(np.array([[request.random.random(dtype=np.float32)] for request in requests]), logits.device)
        # In (0, total], so that a token of no weight is never the first to reach it.
        tokens = torch.searchsorted(bounds, (1 - draws) * bounds[:, -1:]).clamp(max=logits.shape[1] - 1)
        kept = bounds[:, -1:] if rules.top_p < 1 or rules.top_k or rules.min_p else kept
    picked = distribution.gather(1, tokens)
    # Read at once, since each read waits for a GPU. fp32 holds whole numbers up to 16 million.
    columns = tokens.float(), picked - kept.log(), picked, token_entropy(distribution, probabilities)[:, None]
    figures = torch.cat(columns, 1).tolist()
    if any(math.isnan(own[2]) for own in figures):
        raise RunError("The model's logits are not finite. Lower train.learning_rate, or use fp32.")
    if rules.alternatives:
        values, places = (own.tolist() for own in distribution.topk(min(rules.alternatives, logits.shape[1])))
        for request, own_places, own_values in zip(requests, places, values, strict=True):
            request.sample.alternatives.append(list(zip(own_places, own_values, strict=True)))
    for request, (token, logprob, uncut, entropy) in zip(requests, figures, strict=True):
        sample = request.sample
        sample.ids.append(int(token))
        sample.logprobs.append(logprob)
        sample.full_logprobs.append(uncut)
        sample.entropies.append(entropy)
        sample.ended = request.has_ended(sample)


def _nucleus(probabilities: Tensor, top_p: float, top_k: int | None) -> Tensor:
    """With zeros for all but the `top_k` likeliest tokens, and of those the fewest that hold `top_p` of their sum."""
    if top_p == 1 and not top_k:
        return probabilities
    if top_k and top_k < probabilities.shape[1]:
        ordered, places = probabilities.topk(top_k)
        enough: Tensor | float = top_p * ordered.sum(-1, keepdim=True)
    else:
        (ordered, places), enough = probabilities.sort(dim=-1, descending=True), top_p
    return torch.zeros_like(probabilities).scatter_(1, places, ordered * (ordered.cumsum(-1) - ordered < enough))
