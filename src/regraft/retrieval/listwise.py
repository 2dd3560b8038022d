"""Losses over scores. Each is a sum over its examples, which the loop divides by the step's count."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def bradley_terry(chosen: Tensor, rejected: Tensor, margins: Tensor, center: float) -> Tensor:
    """All three are [pairs]. `center` pulls the scores of a pair towards a sum of zero."""
    return (center * (chosen + rejected) ** 2 - logsigmoid(chosen - rejected - margins)).sum()


def listwise(logits: Tensor) -> Tensor:
    """Cross-entropy of each query's first candidate. logits: [queries, candidates], -inf where there is none."""
    return -logits.log_softmax(1)[:, 0].sum()


def divergence(logits: Tensor, teacher: Tensor) -> Tensor:
    """KL from the teacher's softmax over each query's candidates to ours. Both are shaped as in `listwise`."""
    ours, theirs = logits.log_softmax(1), teacher.log_softmax(1)
    return (theirs.exp() * torch.where(teacher.isfinite(), theirs - ours, 0)).sum()


def by_query(scores: Tensor, sizes: list[int]) -> Tensor:
    """[queries, candidates], from the candidates' scores one query after another."""
    return torch.nn.utils.rnn.pad_sequence(list(scores.split(sizes)), batch_first=True, padding_value=-torch.inf)
