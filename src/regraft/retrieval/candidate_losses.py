"""The losses over each query's candidates, which embedders and rerankers share.

Logits are [queries, candidates], padded with -inf by `pad_by_query`. Each loss is a sum over the queries.
"""

import torch
from torch import Tensor


def listwise(logits: Tensor) -> Tensor:
    """Cross-entropy, where each query's first candidate is the positive."""
    return -logits.log_softmax(1)[:, 0].sum()


def kl_divergence(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """KL(teacher || student), between their softmaxes over a query's candidates."""
    logprobs, teacher_logprobs = logits.log_softmax(1), teacher_logits.log_softmax(1)
    return (teacher_logprobs.exp() * torch.where(teacher_logits.isfinite(), teacher_logprobs - logprobs, 0)).sum()


def margin_mse(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Margin MSE (Hofstätter et al., 2020): the first candidate's margins over the others, against the teacher's."""
    mask = teacher_logits[:, 1:].isfinite()
    errors = torch.where(mask, (logits[:, :1] - logits[:, 1:]) - (teacher_logits[:, :1] - teacher_logits[:, 1:]), 0)
    return (errors.square().sum(1) / mask.sum(1).clamp(min=1)).sum()


def pad_by_query(scores: Tensor, sizes: list[int]) -> Tensor:
    """[queries, candidates], from flat scores that hold `sizes` candidates for each query in turn."""
    return torch.nn.utils.rnn.pad_sequence(list(scores.split(sizes)), batch_first=True, padding_value=-torch.inf)


DISTILLATION_LOSSES = {"distill": kl_divergence, "margin_mse": margin_mse}  # By `loss.name`.
