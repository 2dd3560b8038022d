"""The `drift` metric: how far the policy has moved since its first samples. Unlike the KL, it needs no reference."""

import math
from typing import Any

import torch

from regraft.core.tokens import Tokens, as_record, from_record
from regraft.engine.logits.logprobs import reads_by_example
from regraft.generation.policy import Policy

BASELINE_SAMPLES = 4


def drift_baseline(policy: Policy, temperature: float, sequences: list[Tokens]) -> list[Any]:
    """A few of the sequences and their logprobs, as JSON values."""
    sequences = sequences[:: math.ceil(len(sequences) / BASELINE_SAMPLES)]
    return [list(map(as_record, sequences)), _logprobs(policy, temperature, sequences).tolist()]


def measure_drift(policy: Policy, temperature: float, baseline: list[Any]) -> float:
    """The mean absolute change of a token's logprob."""
    records, first_logprobs = baseline
    logprobs = _logprobs(policy, temperature, [from_record(*record) for record in records])
    return float((logprobs - torch.tensor(first_logprobs)).abs().mean())


def _logprobs(policy: Policy, temperature: float, sequences: list[Tokens]) -> torch.Tensor:
    with policy.inference():
        return reads_by_example(policy(sequences, temperature), [sequences])[0].cpu()
