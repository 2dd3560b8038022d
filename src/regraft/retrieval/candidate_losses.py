"""The losses over each query's candidates, which embedders and rerankers share."""

import torch
from torch import Tensor


def listwise(logits: Tensor) -> Tensor:
    """Summed cross-entropy of each query's first candidate. logits: [queries, candidates], -inf where there is none."""
    return -logits.log_softmax(1)[:, 0].sum()


def divergence(logits: Tensor, teacher: Tensor) -> Tensor:
    """KL from the teacher's softmax over each query's candidates to ours. Both are shaped as in `listwise`."""
    ours, theirs = logits.log_softmax(1), teacher.log_softmax(1)
    return (theirs.exp() * torch.where(teacher.isfinite(), theirs - ours, 0)).sum()


def margin_errors(logits: Tensor, teacher: Tensor) -> Tensor:
    """Margin MSE (Hofstätter et al., 2020): the first candidate's lead over each other, against the teacher's.

    Both are shaped as in `listwise`. Gives the sum over queries of their mean squared errors.
    """
    is_there = teacher[:, 1:].isfinite()
    errors = torch.where(is_there, (logits[:, :1] - logits[:, 1:]) - (teacher[:, :1] - teacher[:, 1:]), 0)
    return (errors.square().sum(1) / is_there.sum(1).clamp(min=1)).sum()


def taught(name: str | None, logits: Tensor, teacher: Tensor, sizes: list[int]) -> Tensor:
    """Either of the two, summed over queries, from the candidates' logits one query after another."""
    return (margin_errors if name == "margin_mse" else divergence)(by_query(logits, sizes), by_query(teacher, sizes))


def by_query(scores: Tensor, sizes: list[int]) -> Tensor:
    """[queries, candidates], from the candidates' scores one query after another."""
    return torch.nn.utils.rnn.pad_sequence(list(scores.split(sizes)), batch_first=True, padding_value=-torch.inf)
