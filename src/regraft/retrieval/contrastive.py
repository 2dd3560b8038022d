"""Losses over the vectors of a whole step. `scale` multiplies a similarity: 20 is a temperature of 0.05."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize


def infonce(queries: Tensor, candidates: Tensor, excluded: Tensor, scale: float, symmetric: bool = False) -> Tensor:
    """Cross-entropy of each query against the candidates, of which candidate i is query i's positive.

    queries: [queries, width]; candidates: [candidates, width], positives first;
    excluded: [queries, candidates], true for those that are not to count as negatives.
    """
    logits = (scale * normalize(queries, dim=-1)) @ normalize(candidates, dim=-1).T
    logits = logits.masked_fill_(excluded, -torch.inf)
    targets = torch.arange(len(queries), device=logits.device)
    loss = cross_entropy(logits, targets)
    return (loss + cross_entropy(logits[:, : len(queries)].T, targets)) / 2 if symmetric else loss


def rank(similarities: Tensor, labels: Tensor, scale: float) -> Tensor:
    """CoSENT: log(1 + sum of exp(scale (s_i - s_j)) over pairs with y_i < y_j). Both are [pairs]."""
    differences = scale * (similarities[:, None] - similarities[None, :])
    differences = differences.masked_fill(labels[:, None] >= labels[None, :], -torch.inf)
    return torch.cat([differences.new_zeros(1), differences.flatten()]).logsumexp(0)


def cosine(first: Tensor, second: Tensor) -> Tensor:
    """[pairs], from two of [pairs, width]."""
    return (normalize(first, dim=-1) * normalize(second, dim=-1)).sum(-1)


def angle_similarity(first: Tensor, second: Tensor) -> Tensor:
    """AnglE's similarity, which reads a vector's halves as real and imaginary parts. [pairs], as `cosine`."""
    (a, b), (c, d) = normalize(first, dim=-1).chunk(2, -1), normalize(second, dim=-1).chunk(2, -1)
    return (a * c + b * d + b * c - a * d).sum(-1).abs()


def paired_contrast(first: Tensor, second: Tensor, similar: Tensor, scale: float) -> Tensor:
    """AnglE's in-batch term on scored pairs: each text of a `similar` pair must pick its partner among all.

    first, second: [pairs, width]; similar: [pairs], boolean.
    """
    vectors = normalize(torch.cat([first, second]), dim=-1)
    logits = (scale * vectors @ vectors.T).fill_diagonal_(-torch.inf)
    partners = torch.arange(len(vectors), device=logits.device).roll(len(first))
    return (cross_entropy(logits, partners, reduction="none") * similar.repeat(2)).mean()
