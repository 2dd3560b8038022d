"""The mathematics of embedders' and rerankers' losses. A `scale` of 20 is a temperature of 0.05."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from regraft.models.embedders.similarity import all_pairs, paired

Loss = Callable[[Tensor], Tensor]  # Of a batch's vectors, [texts, width].


def infonce(
    queries: Tensor,
    candidates: Tensor,
    excluded: Tensor,
    scale: float,
    symmetric: bool = False,
    similarity: str = "cosine",
) -> Tensor:
    """InfoNCE, or multiple negatives ranking: each query must pick its positive, candidate i, among all.

    queries: [queries, width]; candidates: [candidates, width], positives first;
    excluded: [queries, candidates], true for those that are not to count as negatives.
    """
    if similarity == "cosine":  # Scaled first, which spares a matrix of the batch's size squared.
        logits = (scale * normalize(queries, dim=-1)) @ normalize(candidates, dim=-1).T
    else:
        logits = scale * all_pairs(queries, candidates, similarity)
    logits = logits.masked_fill_(excluded, -torch.inf)
    targets = torch.arange(len(queries), device=logits.device)
    loss = cross_entropy(logits, targets)
    return (loss + cross_entropy(logits[:, : len(queries)].T, targets)) / 2 if symmetric else loss


def gist(queries: Tensor, candidates: Tensor, excluded: Tensor, scale: float, similarity: str) -> Tensor:
    """GISTEmbed (Solatorio, 2024): InfoNCE in which the other queries and positives are negatives too.

    excluded: [queries, candidates + queries + queries], in the order of the three products here.
    """
    positives = candidates[: len(queries)]
    pairs = (queries, candidates), (queries, queries), (positives, positives)
    logits = scale * torch.cat([all_pairs(*own, similarity) for own in pairs], 1)
    return cross_entropy(logits.masked_fill_(excluded, -torch.inf), torch.arange(len(queries), device=logits.device))


def false_negatives(guided: Tensor, excluded: Tensor, margin: float) -> Tensor:
    """For `gist`: what is `excluded` already, each text against itself, and what the guide likes above the positive."""
    itself = torch.eye(len(guided), dtype=torch.bool, device=guided.device)
    found = torch.cat([excluded, itself, itself], 1) | (guided > guided.diagonal()[:, None] - margin)
    return found.fill_diagonal_(False)


def flops(vectors: Tensor) -> Tensor:
    """Paria et al., 2020: about the cost of searching with these sparse vectors, [texts, vocabulary]."""
    return vectors.mean(0).square().sum()


def rank(similarities: Tensor, labels: Tensor, scale: float) -> Tensor:
    """CoSENT: log(1 + sum of exp(scale (s_i - s_j)) over pairs with y_i < y_j). Both are [pairs]."""
    differences = scale * (similarities[:, None] - similarities[None, :])
    differences = differences.masked_fill(labels[:, None] >= labels[None, :], -torch.inf)
    return torch.cat([differences.new_zeros(1), differences.flatten()]).logsumexp(0)


def cosine(first: Tensor, second: Tensor) -> Tensor:
    """[pairs], from two of [pairs, width]."""
    return paired(first, second)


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


def nested(loss: Loss, vectors: Tensor, widths: Sequence[int] | None, layers: Sequence[int]) -> Tensor:
    """Matryoshka over `widths`, and Espresso over the earlier `layers`, which are counted from 1.

    vectors: [texts, layers + 1, width], the last layer's last. `loss` takes [texts, width].
    """

    def over_widths(layer: Tensor) -> Tensor:
        return torch.stack([loss(layer[:, :width]) for width in widths or [layer.shape[1]]]).mean()

    *earlier, total = map(over_widths, vectors.unbind(1))
    for number, value in zip(layers, earlier, strict=True):
        total = total + value / (1 + math.log(number)) / len(layers)
    return total
