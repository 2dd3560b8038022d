"""A scored trajectory, as the per-token tensors that PPO's and GRPO's losses take."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from regraft.core.tokens import Tokens
from regraft.engine.logits.logprobs import reads_by_example
from regraft.generation.policy import Policy
from regraft.rollouts.trajectories import Trajectory

TokenModel = Callable[[list[Tokens]], Tensor]  # Gives [sequences, most trained tokens, ...].


class Rollout:
    """A scored trajectory. Its tensors are [sampled tokens], on the CPU, without what tools and users said."""

    advantages: Tensor
    old_values: Tensor
    returns: Tensor

    def __init__(self, trajectory: Trajectory, index: int = 0, reward: float = 0.0, is_masked: bool = False) -> None:
        self.sequences = trajectory.sequences
        self.index = index  # Its index among the step's samples, where a prompt's samples are adjacent.
        self.reward = reward  # This includes any length penalties.
        self.is_masked = is_masked  # It counts towards its group's mean, and is not trained on.
        self.old_logprobs = torch.tensor(trajectory.sampled("full_logprobs"))  # Over the whole vocabulary.
        self.sampler_logprobs = torch.tensor(trajectory.sampled("logprobs"))  # After top_p, top_k and min_p.
        self.ref_logprobs = torch.tensor(trajectory.sampled("ref_logprobs"))  # Empty unless the sampler computed them.

    def __len__(self) -> int:
        return len(self.old_logprobs)


def forward_rollouts(model: TokenModel, rollouts: Sequence[Rollout]) -> Tensor:
    """The model's output at each sampled token: [rollouts, most sampled tokens, ...], padded with zeros."""
    sequences = [sequence for rollout in rollouts for sequence in rollout.sequences]
    return reads_by_example(model(sequences), [rollout.sequences for rollout in rollouts])


@torch.no_grad()
def with_outputs(model: TokenModel, rollouts: Sequence[Rollout]) -> Iterable[tuple[Rollout, Tensor]]:
    """Each rollout with the model's output at its sampled tokens, without gradients or padding."""
    outputs = forward_rollouts(model, rollouts).cpu() if rollouts else ()
    return [(rollout, row[: len(rollout)]) for rollout, row in zip(rollouts, outputs, strict=True)]


def recompute_old_logprobs(policy: Policy, temperature: float, rollouts: Sequence[Rollout]) -> None:
    """Replace what the sampler reported with the trainer's forward pass."""
    with policy.inference():
        for rollout, logprobs in with_outputs(partial(policy, temperature=temperature), rollouts):
            rollout.old_logprobs = logprobs


def compute_ref_logprobs(reference: Policy, temperature: float, rollouts: Sequence[Rollout]) -> list[float]:
    """Set each rollout's `ref_logprobs`, and return its KL: the k1 estimate, summed over its tokens."""
    unscored = [rollout for rollout in rollouts if not len(rollout.ref_logprobs)]
    for rollout, logprobs in with_outputs(partial(reference, temperature=temperature), unscored):
        rollout.ref_logprobs = logprobs
    return [float((rollout.old_logprobs - rollout.ref_logprobs).sum()) for rollout in rollouts]
