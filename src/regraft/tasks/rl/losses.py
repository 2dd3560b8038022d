"""The mathematics of PPO and GRPO. Tensors are [sequences, tokens] unless noted, padded with zeros."""

from collections.abc import Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor


def policy_ratio(log_ratio: Tensor, mask: Tensor, level: str) -> Tensor:
    """The ratio, from logprobs - old_logprobs. At `sequence` level (GSPO), tokens share their geometric mean."""
    if level == "sequence":  # Each token keeps its own gradient (GSPO-token), so that advantages may differ by token.
        mean = log_ratio.sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        log_ratio = mean.detach() + log_ratio - log_ratio.detach()
    return log_ratio.exp()


def importance_weights(log_ratio: Tensor, level: str, cap: float, mask_over_cap: bool) -> Tensor:
    """The weights, from old_logprobs - sampler_logprobs. At `sequence` level, their product: [sequences, 1]."""
    ratio = (log_ratio.sum(1, keepdim=True) if level == "sequence" else log_ratio).exp()
    return ratio.where(ratio <= cap, 0 if mask_over_cap else cap)


def kl_estimate(log_ratio: Tensor, estimator: str) -> Tensor:
    """Schulman's k1, k2 or k3, from logprobs - ref_logprobs."""
    if estimator == "k3":
        return torch.expm1(-log_ratio) + log_ratio
    return log_ratio**2 / 2 if estimator == "k2" else log_ratio


def adapt_kl(coefficient: float, kl: float, target: float, sequences: int, horizon: int) -> float:
    """The next KL coefficient, by the controller of Ziegler et al. (2019)."""
    return coefficient * (1 + min(max(kl / target - 1, -0.2), 0.2) * min(sequences / horizon, 1))


def generalized_advantages(rewards: Tensor, values: Tensor, gamma: float, lambda_: float) -> Tensor:
    """GAE. The value after a sequence's last token is zero, which the padding supplies."""
    deltas = rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
    advantages = deltas.clone()
    for position in reversed(range(deltas.shape[1] - 1)):
        advantages[:, position] += gamma * lambda_ * advantages[:, position + 1]
    return advantages


def clipped_policy_loss(
    ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float | None
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether clipping changed it."""
    unclipped = -advantages * ratio
    loss = torch.maximum(unclipped, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high))
    if dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss)
    return loss, loss != unclipped


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


def group_advantages(rewards: Sequence[float], estimator: str) -> list[float]:
    """The advantages of one prompt's samples. A lone sample has nothing to be compared with, and gets 0."""
    if len(rewards) < 2 or min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    divisor = {"normalized": stdev(rewards) + 1e-4, "rloo": (len(rewards) - 1) / len(rewards)}.get(estimator, 1.0)
    return [(reward - fmean(rewards)) / divisor for reward in rewards]


def mean_and_std(values: Sequence[Tensor]) -> tuple[float, float]:
    """The mean and standard deviation of all the tensors' elements, with Bessel's correction."""
    flat = torch.cat([torch.empty(0), *values]).double()
    return float(flat.mean()) if len(flat) else 0.0, float(flat.std()) if len(flat) > 1 else 0.0
