"""Keeps the embedding matrices in step with the tokenizer: added tokens, resized embeddings, untrained rows."""

from typing import Any

import torch
from transformers import AddedToken

from regraft.core.errors import ModelError, SettingsError
from regraft.engine.media.encoders import head_owner
from regraft.engine.parallel.world import is_sharded
from regraft.models.loading.source import Source
from regraft.models.loading.tokenizer import has_tokenizer

LARGE_WEIGHTS = 0.5  # A standard deviation. A whole run moves a weight by a few hundredths.


def fit_embeddings(network: Any, tokenizer: Any, tokenizer_name: str, adapters: list[Source]) -> None:
    """Check that the tokenizer fits the base, and resize the embeddings to what the saved `adapters` expect."""
    table = network.get_input_embeddings().weight
    # The <mask> of BART's summarizers has no row. `TargetEncoder` refuses a text that spells such a token.
    may_lack_rows = tokenizer.added_tokens_decoder if _writes_targets(network) else ()
    if set(range(len(table), tokenizer.vocab_size)).difference(may_lack_rows):
        raise ModelError(
            f"The tokenizer of {tokenizer_name} has {len(tokenizer)} tokens and the model only "
            f"{len(table)}, so they do not belong together. Name the right one with model.tokenizer=NAME."
        )
    # An adapter that added tokens holds either the whole resized matrix, or only their rows.
    saved = (tensor for source in adapters for name, tensor in source.adapter_tensors.items() if "lora_" not in name)
    sizes = [len(tensor) for tensor in saved if tensor.shape[1:] == table.shape[1:] and len(tensor) >= len(tokenizer)]
    if sizes and max(sizes) < len(table):
        head_owner(network).resize_token_embeddings(max(sizes))
    elif sizes or any(map(_may_have_added_tokens, adapters)):
        # Never otherwise: a base's tokenizer may outnumber its embeddings, and a new row would change every softmax.
        grow_embeddings(network, [], max(sizes, default=len(tokenizer)))


def add_tokens(network: Any, tokenizer: Any, tokens: list[str], trainable: bool) -> list[int]:
    """Add the tokens that the tokenizer lacks, with their embedding rows. Returns the ids of all `tokens`."""
    if not tokens:
        return []
    old_size = len(tokenizer)
    # T5's normalizer makes a space of a line break, whose token would then match every space.
    added = [AddedToken(token, normalized=False) if token.isspace() else token for token in tokens]
    if tokenizer.add_tokens(added) and len(tokenizer) > old_size and not trainable:
        raise SettingsError("model.new_tokens can be added only when training.")
    grow_embeddings(network, list(range(old_size, len(tokenizer))), len(tokenizer))
    return sorted(set(tokenizer.convert_tokens_to_ids(tokens)))


@torch.no_grad()
def grow_embeddings(network: Any, token_ids: list[int], size: int) -> None:
    """Grow the embeddings to `size` rows. New rows, and those of `token_ids`, start at the mean of the earlier ones.

    T5's are so large that training would never move two such rows apart, so there they also get the others' spread.
    """
    old_size = len(network.get_input_embeddings().weight)
    if size > old_size:
        with torch.random.fork_rng([]):
            head_owner(network).resize_token_embeddings(size, mean_resizing=False)
    if rows := sorted({*token_ids, *range(old_size, size)}):
        for layer in embedding_layers(network).values():
            layer.weight[rows] = layer.weight[: rows[0]].mean(0)
            if _writes_targets(network) and (spread := layer.weight[: rows[0]].std(0)).mean() > LARGE_WEIGHTS:
                noise = torch.randn(len(rows), len(spread), generator=torch.Generator().manual_seed(rows[0]))
                layer.weight[rows] += noise.to(spread) * spread


@torch.no_grad()
def untrained_tokens(network: Any, token_ids: list[int], reserved_ids: list[int]) -> list[int]:
    """The tokens whose input or output embedding is near zero, or nearly equal to that of a reserved token."""
    untrained: set[int] = set()
    for layer in embedding_layers(network).values():
        table = layer.weight.full_tensor() if is_sharded(layer.weight) else layer.weight
        median_norm = table[:: len(table) // 1000 + 1].float().norm(dim=1).median()
        for token_id in token_ids:
            row = table[token_id].float()
            others = table[[other for other in reserved_ids if other != token_id and other < len(table)]].float()
            if row.norm() < 0.05 * median_norm or (torch.cosine_similarity(row, others) > 0.995).any():
                untrained.add(token_id)
    return sorted(untrained)


def embedding_layers(network: Any) -> dict[str, Any]:
    """The input embeddings and then any output layer, by their paths in the network."""
    paths = {module: name for name, module in network.named_modules()}
    layers = network.get_input_embeddings(), network.get_output_embeddings()
    return {paths[layer]: layer for layer in layers if layer is not None}


def _may_have_added_tokens(adapter: Source) -> bool:
    return bool(adapter.adapter.get("trainable_token_indices")) if adapter.manifest else has_tokenizer(adapter)


def _writes_targets(network: Any) -> bool:
    return bool(network.config.is_encoder_decoder and network.can_generate())
