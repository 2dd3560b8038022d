"""The mathematics of PPO and GRPO. Tensors are [sequences, tokens] unless said, with zeros past each end."""

from collections.abc import Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor


def importance_ratio(log_ratio: Tensor, mask: Tensor, level: str) -> Tensor:
    """pi / pi_old of each token. At the `sequence` level it is GSPO's: their geometric mean, for every token."""
    if level == "sequence":  # Each token keeps its own gradient (GSPO-token), so that advantages may differ by token.
        mean = log_ratio.sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        log_ratio = mean.detach() + log_ratio - log_ratio.detach()
    return log_ratio.exp()


def importance_weights(log_ratio: Tensor, level: str, cap: float, masks: bool) -> Tensor:
    """From log pi - log sampler of each token. For a `sequence`, the product of its tokens' ratios: [sequences, 1]."""
    ratio = (log_ratio.sum(1, keepdim=True) if level == "sequence" else log_ratio).exp()
    return ratio.where(ratio <= cap, 0 if masks else cap)


def overlong_penalty(length: int, most: int, buffer: int | None) -> float:
    return max(length - most + buffer, 0) / buffer if buffer else 0.0


def kl_estimate(difference: Tensor, estimator: str) -> Tensor:
    """From log pi - log pi_ref of each sampled token."""
    if estimator == "k3":
        return torch.expm1(-difference) + difference
    return difference**2 / 2 if estimator == "k2" else difference


def adapt_kl(coefficient: float, kl: float, target: float, sequences: int, horizon: int) -> float:
    return coefficient * (1 + min(max(kl / target - 1, -0.2), 0.2) * min(sequences / horizon, 1))


def generalized_advantages(rewards: Tensor, values: Tensor, gamma: float, lambda_: float) -> Tensor:
    """GAE. Since both are zero past a sequence's end, so is the value that follows its last token."""
    deltas = rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
    advantages = deltas.clone()
    for position in reversed(range(deltas.shape[1] - 1)):
        advantages[:, position] += gamma * lambda_ * advantages[:, position + 1]
    return advantages


def clipped_policy_loss(
    ratio: Tensor, advantages: Tensor, low: float, high: float, dual: float | None
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether clipping changed it."""
    free = -advantages * ratio
    loss = torch.maximum(free, -advantages * ratio.clamp(1 - low, 1 + high))
    if dual is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual), loss)
    return loss, loss != free


def clipped_value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    return torch.maximum((values - returns) ** 2, (values.clamp(old - clip, old + clip) - returns) ** 2) / 2


def group_advantages(scores: Sequence[float], estimator: str) -> list[float]:
    """For the scored samples of one prompt. A lone one has nothing to be better than."""
    if len(scores) < 2 or min(scores) == max(scores):
        return [0.0] * len(scores)
    divisor = {"normalized": stdev(scores) + 1e-4, "rloo": (len(scores) - 1) / len(scores)}.get(estimator, 1.0)
    return [(score - fmean(scores)) / divisor for score in scores]


def mean_and_deviation(values: Sequence[Tensor]) -> tuple[float, float]:
    """Of all their numbers together. The deviation is over n - 1."""
    flat = torch.cat([torch.empty(0), *values]).double()
    return float(flat.mean()) if len(flat) else 0.0, float(flat.std()) if len(flat) > 1 else 0.0
