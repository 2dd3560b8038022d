"""Keeps the embedding matrices in step with the tokenizer: added tokens, resized embeddings, untrained rows."""

from typing import Any

import torch

from regraft.engine.parallel.world import is_sharded


@torch.no_grad()
def untrained_tokens(network: Any, token_ids: list[int], reserved: list[int]) -> list[int]:
    """Those whose row is about zero, or all but equal to that of a reserved token, in either embedding."""
    found: set[int] = set()
    for layer in {network.get_input_embeddings(), network.get_output_embeddings()} - {None}:
        table = layer.weight.full_tensor() if is_sharded(layer.weight) else layer.weight
        usual = table[:: len(table) // 1000 + 1].float().norm(dim=1).median()
        others = [number for number in reserved if number < len(table)]
        for number in token_ids:
            row = table[number].float()
            alike = torch.cosine_similarity(row, table[[own for own in others if own != number]].float()) > 0.995
            found |= {number} if row.norm() < 0.05 * usual or alike.any() else set()
    return sorted(found)


@torch.no_grad()
def make_rows(network: Any, token_ids: list[int], size: int) -> None:
    """Grow the embeddings to `size` rows, and start these tokens at the mean of the others, with no randomness."""
    known = network.get_input_embeddings().weight.shape[0]
    if size > known:
        with torch.random.fork_rng([]):
            network.resize_token_embeddings(size, mean_resizing=False)
    for layer in {network.get_input_embeddings(), network.get_output_embeddings()} - {None}:
        rows = sorted({*token_ids, *range(known, size)})
        if rows:
            layer.weight[rows] = layer.weight[: rows[0]].mean(0)
