"""Embedders' losses: first the formulas, then the functions that combine them as `loss.*` says for one batch."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid, normalize

from regraft.models.embedders.similarity import all_pairs, paired
from regraft.retrieval.candidate_losses import DISTILLATION_LOSSES, pad_by_query
from regraft.tasks.embed.settings import EmbedLoss

Loss = Callable[[Tensor], Tensor]  # From a batch's vectors, [texts, width], to a scalar.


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
    if similarity == "cosine":  # Scaling before the matmul saves one [queries, candidates] matrix.
        logits = (scale * normalize(queries, dim=-1)) @ normalize(candidates, dim=-1).T
    else:
        logits = scale * all_pairs(queries, candidates, similarity)
    logits = logits.masked_fill_(excluded, -torch.inf)
    targets = torch.arange(len(queries), device=logits.device)
    loss = cross_entropy(logits, targets)
    return (loss + cross_entropy(logits[:, : len(queries)].T, targets)) / 2 if symmetric else loss


def sigmoid(queries: Tensor, candidates: Tensor, excluded: Tensor, scale: float, bias: float) -> Tensor:
    """SigLIP's loss (Zhai et al., 2023): each query and candidate are a pair or not. Shapes are as in `infonce`."""
    logits = scale * all_pairs(queries, candidates, "cosine") + bias
    signs = 2 * torch.eye(*logits.shape, device=logits.device) - 1
    return -logsigmoid(signs * logits).masked_fill(excluded, 0).sum() / len(queries)


def gist(queries: Tensor, candidates: Tensor, excluded: Tensor, scale: float, similarity: str) -> Tensor:
    """GISTEmbed (Solatorio, 2024): InfoNCE in which the other queries and positives are negatives too.

    excluded: [queries, candidates + queries + queries], in the order of the three similarity matrices here.
    """
    positives = candidates[: len(queries)]
    pairs = (queries, candidates), (queries, queries), (positives, positives)
    logits = scale * torch.cat([all_pairs(*pair, similarity) for pair in pairs], 1)
    return cross_entropy(logits.masked_fill_(excluded, -torch.inf), torch.arange(len(queries), device=logits.device))


def false_negatives(guide_scores: Tensor, excluded: Tensor, margin: float) -> Tensor:
    """The mask for `gist`: `excluded`, each text against itself, and what the guide scores above the positive."""
    itself = torch.eye(len(guide_scores), dtype=torch.bool, device=guide_scores.device)
    mask = torch.cat([excluded, itself, itself], 1) | (guide_scores > guide_scores.diagonal()[:, None] - margin)
    return mask.fill_diagonal_(False)


def flops(vectors: Tensor) -> Tensor:
    """Paria et al., 2020: a proxy for the cost of searching with these sparse vectors, [texts, vocabulary]."""
    return vectors.mean(0).square().sum()


def cosent(similarities: Tensor, labels: Tensor, scale: float) -> Tensor:
    """log(1 + sum of exp(scale (s_i - s_j)) over pairs with y_i < y_j). Both tensors are [pairs]."""
    differences = scale * (similarities[:, None] - similarities[None, :])
    differences = differences.masked_fill(labels[:, None] >= labels[None, :], -torch.inf)
    return torch.cat([differences.new_zeros(1), differences.flatten()]).logsumexp(0)


def angle_similarity(first: Tensor, second: Tensor) -> Tensor:
    """[pairs], from two of [pairs, width]. AnglE reads a vector's halves as real and imaginary parts."""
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


def matryoshka(loss: Loss, vectors: Tensor, widths: Sequence[int] | None, layers: Sequence[int]) -> Tensor:
    """The mean of `loss` over the prefix `widths`, plus Espresso's terms for earlier `layers`, counted from 1.

    vectors: [texts, layers + 1, width], with the model's last layer at the end.
    """

    def over_widths(layer: Tensor) -> Tensor:
        return torch.stack([loss(layer[:, :width]) for width in widths or [layer.shape[1]]]).mean()

    *earlier, total = map(over_widths, vectors.unbind(1))
    for number, value in zip(layers, earlier, strict=True):
        total = total + value / (1 + math.log(number)) / len(layers)
    return total


def scored_pair_loss(settings: EmbedLoss, labels: Tensor, top_label: float, similarity: str, vectors: Tensor) -> Tensor:
    """The loss for scored pairs. `vectors` are all the first texts, then all the second texts. labels: [pairs]."""
    first, second = vectors.chunk(2)
    total = _cosent_terms(settings, first, second, labels, similarity)
    if weight := settings.contrastive_weight:
        total = total + weight * paired_contrast(first, second, labels >= top_label, settings.scale)
    return total


def teacher_loss(settings: EmbedLoss, queries: Tensor, documents: Tensor, scores: Tensor, similarity: str) -> Loss:
    """The distillation loss. For each candidate, the arguments hold its query's index, document's index and score."""
    order, sizes = queries.argsort(stable=True), queries.bincount().tolist()
    queries, documents = queries[order], documents[order]
    teacher_logits = pad_by_query((settings.teacher_scale or 1) * scores[order], sizes)

    def loss(vectors: Tensor) -> Tensor:
        similarities = paired(vectors.index_select(0, queries), vectors.index_select(0, documents), similarity)
        logits = pad_by_query(settings.scale * similarities, sizes)
        return DISTILLATION_LOSSES[str(settings.name)](logits, teacher_logits) / len(sizes)

    return loss


def query_loss(
    settings: EmbedLoss,
    owners: Tensor,
    known: Tensor,
    similarity: str = "cosine",
    guide_scores: Tensor | None = None,
    bias: float = 0.0,
) -> Loss:
    """The loss for vectors that are the queries, then their positives, then the negatives.

    owners: [candidates], the index of each one's query; known: [queries, candidates], true for that query's positives.
    """
    count, scale, margin = len(known), settings.scale, settings.margin or 0
    same_row = owners[None] == torch.arange(count, device=owners.device)[:, None]
    excluded = (known | ~same_row if settings.in_batch is False else known).clone()
    excluded.diagonal().fill_(False)
    # A row's negative is left out of every loss if another row gives it as a positive of the same query.
    valid = (same_row & ~excluded).any(0).nonzero()[:, 0]

    def loss(vectors: Tensor) -> Tensor:
        queries, candidates = vectors[:count], vectors[count:]
        if settings.name == "infonce":
            return infonce(queries, candidates, excluded, scale, bool(settings.symmetric), similarity)
        if settings.name == "sigmoid":
            return sigmoid(queries, candidates, excluded, scale, bias)
        if guide_scores is not None:
            return gist(queries, candidates, false_negatives(guide_scores, excluded, margin), scale, similarity)
        first, second = queries.index_select(0, owners[valid]), candidates.index_select(0, valid)
        if settings.name == "triplet":
            scores = paired(first, second, similarity)  # The positives come first.
            hinges = (scores[count:] - scores.index_select(0, owners[valid[count:]]) + margin).relu()
            return hinges.sum() / max(len(hinges), 1)
        total = _cosent_terms(settings, first, second, (valid < count).float(), similarity)
        if settings.contrastive_weight:
            hard = infonce(queries, candidates, excluded, scale)
            easy = infonce(queries, candidates[:count], excluded[:, :count], scale)
            total = total + settings.contrastive_weight * (hard + easy) / 2
        return total

    return loss


def _cosent_terms(settings: EmbedLoss, first: Tensor, second: Tensor, labels: Tensor, similarity: str) -> Tensor:
    """`cosent` itself, or AnglE's weighted sum of it over the cosine and over the angle."""
    if settings.name == "cosent":
        return cosent(paired(first, second, similarity), labels, settings.scale)
    total = first.new_zeros(())
    for weight, measure in ((settings.cosine_weight, paired), (settings.angle_weight, angle_similarity)):
        if weight:
            total = total + weight * cosent(measure(first, second), labels, settings.scale)
    return total
