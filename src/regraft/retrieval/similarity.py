"""The ways to compare vectors, as sentence-transformers names them. Higher is always nearer."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

DISTANCES = {"euclidean": 2.0, "manhattan": 1.0}


def all_pairs(first: Tensor, second: Tensor, name: str) -> Tensor:
    """[first, second], from two of [texts, width]."""
    if name in DISTANCES:
        return -torch.cdist(first, second, DISTANCES[name])
    return normalize(first, dim=-1) @ normalize(second, dim=-1).T if name == "cosine" else first @ second.T


def paired(first: Tensor, second: Tensor, name: str = "cosine") -> Tensor:
    """[pairs], from two of [pairs, width]."""
    if name in DISTANCES:
        return -torch.as_tensor(torch.linalg.vector_norm(first - second, DISTANCES[name], dim=-1))
    return (normalize(first, dim=-1) * normalize(second, dim=-1) if name == "cosine" else first * second).sum(-1)
