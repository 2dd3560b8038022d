"""Estimates a token's memory from a model's config, and the token budgets that fit in the free memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from regraft.engine.eager_attention import LONG_SPAN

MIN_TOKENS, MAX_TOKENS, MAX_LOGITS = 256, 1 << 16, 1 << 28
LOGIT_BYTES = 16  # A chunk is held about four times over, in fp32.


class TokenCosts(NamedTuple):
    """The bytes that one token takes."""

    training: int  # Activations saved for the backward pass, over all layers.
    inference: int  # The peak without a gradient, which is one layer's activations.
    kv_cache: int  # Its keys and values, over all layers.
    # As shares of one layer's activations:
    copied_kv: float  # The copy of a shared token's keys and values that each further branch attends to.
    attention_weights: float  # What eager attention keeps for each key of a token.


@dataclass(frozen=True)
class SequenceCost:
    """What a sequence takes of a token budget, from its length and how much of that it shares with another."""

    repeated: float  # For each shared token.
    pair: float  # For each query and key.
    is_packed: bool

    def __call__(self, length: int, shared: int) -> float:
        queries = length
        if self.is_packed:  # There a shared token is no query, and a long sequence's weights are recomputed.
            queries = length - shared if length <= LONG_SPAN else 0
        return length - shared + self.repeated * shared + self.pair * queries * length


class Budgets(NamedTuple):
    """Counts of tokens, except for `logits`, which counts logits."""

    training: int
    inference: int
    kv_cache: int
    logits: int


def token_costs(config: Any, is_half: bool, recompute: bool = False, lean: bool = False) -> TokenCosts:
    """Estimate a token's bytes. `recompute` is gradient checkpointing; `lean` is `engine.cpu`'s MLPs and norms."""

    # Where sizes vary by layer, a config gives them only for each layer.
    last_layer = config.per_layer_config[config.num_hidden_layers - 1] if config.is_heterogeneous else config

    def size_in_config(*names: str, default: int) -> int:
        values = (getattr(last_layer, name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value), default)

    width, depth = size_in_config("hidden_size", default=1024), size_in_config("num_hidden_layers", default=1)
    heads = size_in_config("num_attention_heads", default=1)
    head_dim = size_in_config("head_dim", default=width // heads)
    queries, keys = heads * head_dim, size_in_config("num_key_value_heads", default=heads) * head_dim
    mlp_width = size_in_config(
        "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "hidden_dim", default=4 * width
    )
    mlp_width = size_in_config("d_ff", "encoder_ffn_dim", default=mlp_width)
    mlp_width *= size_in_config("num_experts_per_tok", default=1)
    # Most models with RMSNorm have gated MLPs.
    is_gated = getattr(config, "is_gated_act", hasattr(config, "rms_norm_eps"))
    item_size = 2 if is_half else 4
    # Two norms keep their input in fp32, and RMSNorm its unscaled result too. Then come the matmuls' inputs.
    layer_bytes = 4 * width * (4 if is_gated else 2)
    layer_bytes += item_size * (2 * width + 3 * queries + 2 * keys + mlp_width * (4 if is_gated else 2))
    if lean and is_gated and getattr(config, "hidden_act", None) == "silu" and not (is_half or recompute):
        layer_bytes -= 4 * (2 * mlp_width + 2 * width)
    training = depth * 4 * width + layer_bytes if recompute else depth * layer_bytes
    kv_bytes, weight_bytes = 2 * keys * item_size, heads * (4 + item_size)
    return TokenCosts(training, layer_bytes, depth * kv_bytes, kv_bytes / layer_bytes, weight_bytes / layer_bytes)


def budgets_within(free: int, costs: TokenCosts) -> Budgets:
    """The budgets that fit in `free` bytes. Those that affect rounding are powers of two, to be stable on resume."""

    def power_of_two(share: float, cost: int, limit: int) -> int:
        return min(1 << max(int(free * share / cost), MIN_TOKENS).bit_length() - 1, limit)

    return Budgets(
        power_of_two(0.6, costs.training, MAX_TOKENS),
        power_of_two(0.25, costs.inference, MAX_TOKENS),
        max(int(free * 0.3 / costs.kv_cache), MIN_TOKENS),
        max(power_of_two(0.1, LOGIT_BYTES, MAX_LOGITS), 1 << 22),
    )
