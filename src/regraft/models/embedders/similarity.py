"""The ways to compare vectors, as sentence-transformers names them. Higher is always more similar.

For MaxSim a text is [tokens, width], padded with rows of zeros. Otherwise it is [width].
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

DISTANCES = {"euclidean": 2.0, "manhattan": 1.0}
MAXSIMS = ("maxsim", "meanmaxsim")
PRODUCTS_AT_ONCE, QUERIES_AT_ONCE = 1 << 22, 32


def all_pairs(first: Tensor, second: Tensor, name: str) -> Tensor:
    """The similarity of every text in `first` with every text in `second`: [first, second]."""
    if name in MAXSIMS:
        first = _trim_padding(first)
        size = PRODUCTS_AT_ONCE // (first[:QUERIES_AT_ONCE, :, 0].numel() * second.shape[1]) + 1
        blocks = [_trim_padding(documents) for documents in second.split(size)]
        rows = [[_maxsim(batch[:, None], block[None]) for block in blocks] for batch in first.split(QUERIES_AT_ONCE)]
        scores = torch.cat([torch.cat(row, 1) for row in rows])
        return scores / _lengths(first)[:, None] if name == "meanmaxsim" else scores
    if name in DISTANCES:
        return -torch.cdist(first, second, DISTANCES[name])
    return normalize(first, dim=-1) @ normalize(second, dim=-1).T if name == "cosine" else first @ second.T


def paired(first: Tensor, second: Tensor, name: str = "cosine") -> Tensor:
    """The similarity of each text in `first` with the same row of `second`: [pairs]."""
    if name in MAXSIMS:
        first = _trim_padding(first)
        size = PRODUCTS_AT_ONCE // (first.shape[1] * second.shape[1]) + 1
        blocks = zip(first[:, None].split(size), second[:, None].split(size), strict=True)
        scores = torch.cat([_maxsim(queries, documents) for queries, documents in blocks])[:, 0]
        return scores / _lengths(first) if name == "meanmaxsim" else scores
    if name in DISTANCES:
        return -torch.as_tensor(torch.linalg.vector_norm(first - second, DISTANCES[name], dim=-1))
    return (normalize(first, dim=-1) * normalize(second, dim=-1) if name == "cosine" else first * second).sum(-1)


def _maxsim(queries: Tensor, documents: Tensor) -> Tensor:
    """Sum each query token's best match. Both are [a, b, tokens, width], and broadcast over a and b."""

    def compute(queries: Tensor, documents: Tensor) -> Tensor:
        products = torch.einsum("abqw,abdw->abqd", queries, documents)
        return products.masked_fill_(~documents.any(-1)[:, :, None], -torch.inf).max(-1).values.sum(-1)

    if torch.is_grad_enabled() and (queries.requires_grad or documents.requires_grad):
        # Recomputed in the backward pass, so that a large batch's products are never all in memory.
        return torch.as_tensor(checkpoint(compute, queries, documents, use_reentrant=False, preserve_rng_state=False))
    return compute(queries, documents)


def _trim_padding(texts: Tensor) -> Tensor:
    return texts[:, : int(_lengths(texts).max())]


def _lengths(texts: Tensor) -> Tensor:
    return texts.any(-1).sum(1)
