"""The ways to compare vectors, as sentence-transformers names them. Higher is always nearer.

For MaxSim a text is [tokens, width], filled up with rows of zeros. Otherwise it is [width].
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

DISTANCES = {"euclidean": 2.0, "manhattan": 1.0}
MAXSIMS = ("maxsim", "meanmaxsim")
PRODUCTS_AT_ONCE, QUERIES_AT_ONCE = 1 << 22, 32


def all_pairs(first: Tensor, second: Tensor, name: str) -> Tensor:
    """[first, second], from two of [texts, ...]."""
    if name in MAXSIMS:
        first = _trimmed(first)
        size = PRODUCTS_AT_ONCE // (first[:QUERIES_AT_ONCE, :, 0].numel() * second.shape[1]) + 1
        blocks = [_trimmed(own) for own in second.split(size)]
        rows = [
            [_unkept(_maxsim, own[:, None], block[None]) for block in blocks] for own in first.split(QUERIES_AT_ONCE)
        ]
        return torch.cat([torch.cat(row, 1) for row in rows]) / _divisors(first, name)[:, None]
    if name in DISTANCES:
        return -torch.cdist(first, second, DISTANCES[name])
    return normalize(first, dim=-1) @ normalize(second, dim=-1).T if name == "cosine" else first @ second.T


def paired(first: Tensor, second: Tensor, name: str = "cosine") -> Tensor:
    """[pairs], from two of [pairs, ...]."""
    if name in MAXSIMS:
        first = _trimmed(first)
        size = PRODUCTS_AT_ONCE // (first.shape[1] * second.shape[1]) + 1
        blocks = zip(first[:, None].split(size), second[:, None].split(size), strict=True)
        return torch.cat([_unkept(_maxsim, *own) for own in blocks])[:, 0] / _divisors(first, name)
    if name in DISTANCES:
        return -torch.as_tensor(torch.linalg.vector_norm(first - second, DISTANCES[name], dim=-1))
    return (normalize(first, dim=-1) * normalize(second, dim=-1) if name == "cosine" else first * second).sum(-1)


def _maxsim(queries: Tensor, documents: Tensor) -> Tensor:
    """Each query's token takes its best match. Both are [a, b, tokens, width], where a or b may be 1 in either."""
    products = torch.einsum("abqw,abdw->abqd", queries, documents)
    return products.masked_fill_(~documents.any(-1)[:, :, None], -torch.inf).max(-1).values.sum(-1)


def _unkept(compute: Callable[[Tensor, Tensor], Tensor], *tensors: Tensor) -> Tensor:
    """The backward pass makes the block again, so that those of a large batch are never there together."""
    learns = torch.is_grad_enabled() and any(own.requires_grad for own in tensors)
    return checkpoint(compute, *tensors, use_reentrant=False, preserve_rng_state=False) if learns else compute(*tensors)


def _trimmed(texts: Tensor) -> Tensor:
    return texts[:, : int(texts.any(-1).sum(1).max())]


def _divisors(queries: Tensor, name: str) -> Tensor:
    counts = queries.any(-1).sum(1)
    return counts if name == "meanmaxsim" else torch.ones_like(counts)
