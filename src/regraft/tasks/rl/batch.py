"""Scored trajectories, as the tensors that a loss is taken on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from regraft.core.tokens import Tokens, as_record, from_record
from regraft.engine.logits.logprobs import reads_by_example
from regraft.generation.policy import Policy
from regraft.rollouts.trajectories import Trajectory

PROBES = 4


@dataclass
class Rollout:
    """Its tensors are [sampled tokens], on the CPU. What tools and users said has no place in them."""

    number: int  # Among the whole step's. A prompt's samples are neighbours.
    sequences: list[Tokens]
    score: float  # Less any penalties for its length.
    logprobs: Tensor  # The policy's when it sampled.
    sampled: Tensor  # Those of the distribution that the sampler really drew from.
    is_masked: bool = False  # It counts towards its group's mean, and is not trained on.
    reference: Tensor = field(init=False)
    advantages: Tensor = field(init=False)
    values: Tensor = field(init=False)
    returns: Tensor = field(init=False)

    @classmethod
    def of(cls, made: Trajectory, number: int = 0, score: float = 0.0, is_masked: bool = False) -> "Rollout":
        logprobs, sampled = (torch.tensor(made.sampled(name)) for name in ("full_logprobs", "logprobs"))
        return cls(number, made.sequences, score, logprobs, sampled, is_masked)

    def __len__(self) -> int:
        return len(self.logprobs)


def at_sampled(model: Callable[[list[Tokens]], Tensor], rollouts: Sequence[Rollout]) -> Tensor:
    """[rollouts, most sampled tokens, ...], with zeros past each end."""
    return reads_by_example(model([own for r in rollouts for own in r.sequences]), [r.sequences for r in rollouts])


@torch.no_grad()
def read_into(rollouts: list[Rollout], name: str, model: Callable[[list[Tokens]], Tensor]) -> None:
    for rollout, row in zip(rollouts, at_sampled(model, rollouts).cpu() if rollouts else (), strict=True):
        setattr(rollout, name, row[: len(rollout)])


def sequence_kls(reference: Policy, temperature: float, rollouts: list[Rollout]) -> list[float]:
    """Each rollout's summed k1. It is left with the reference's log-probabilities."""
    read_into(rollouts, "reference", partial(reference, temperature=temperature))
    return [float((rollout.logprobs - rollout.reference).sum()) for rollout in rollouts]


def probe_of(policy: Policy, temperature: float, rollouts: Sequence[Rollout]) -> list[Any]:
    """A few of the first samples with their log-probabilities, as JSON values. They stand in for a reference."""
    sequences = [own.sequences[0] for own in rollouts[:: -(-len(rollouts) // PROBES) or 1]]
    return [list(map(as_record, sequences)), _logprobs(policy, temperature, sequences).tolist()] if sequences else []


def drift(policy: Policy, temperature: float, probe: list[Any]) -> float:
    """How far a token's log-probability has moved, on average."""
    now = _logprobs(policy, temperature, [from_record(*record) for record in probe[0]])
    return float((now - torch.tensor(probe[1])).abs().mean())


def _logprobs(policy: Policy, temperature: float, sequences: list[Tokens]) -> Tensor:
    with policy.inference():
        return reads_by_example(policy(sequences, temperature), [sequences])[0].cpu()
