"""What a token costs in memory, by a model's config, and how many of them the free memory has room for."""

from typing import Any, NamedTuple

FEWEST_TOKENS, MOST_TOKENS, MOST_LOGITS = 256, 1 << 16, 1 << 28
LOGIT_BYTES = 16  # A chunk is held about four times over, in fp32.


class TokenCosts(NamedTuple):
    """In bytes."""

    training: int  # What the backward pass needs kept, over all layers.
    inference: int  # The most that is alive at once without a gradient, which is within one layer.
    kv_cache: int  # Its keys and values, over all layers.


class Budgets(NamedTuple):
    """In tokens, but for the logits."""

    training: int
    inference: int
    kv_cache: int
    logits: int


def token_costs(config: Any, is_half: bool, recompute: bool = False, lean: bool = False) -> TokenCosts:
    """`lean` is for where the CPU's own gates and norms are used."""

    def first(*names: str, default: int) -> int:
        return next((own for name in names if isinstance(own := getattr(config, name, None), int) and own), default)

    width, depth = first("hidden_size", default=1024), first("num_hidden_layers", default=1)
    heads = first("num_attention_heads", default=1)
    size = first("head_dim", default=width // heads)
    queries, keys = heads * size, first("num_key_value_heads", default=heads) * size
    inner = first("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "hidden_dim", default=4 * width)
    inner *= first("num_experts_per_tok", default=1)
    is_gated = hasattr(config, "rms_norm_eps")  # The two came into use together.
    number = 2 if is_half else 4
    # Two norms keep their input in fp32, and RMSNorm its unscaled result too. Then come the products' inputs.
    layer = 4 * width * (4 if is_gated else 2)
    layer += number * (2 * width + 3 * queries + 2 * keys + inner * (4 if is_gated else 2))
    if lean and is_gated and getattr(config, "hidden_act", None) == "silu" and not (is_half or recompute):
        layer -= 4 * (2 * inner + 2 * width)
    return TokenCosts(depth * 4 * width + layer if recompute else depth * layer, layer, depth * 2 * keys * number)


def budgets_within(free: int, costs: TokenCosts) -> Budgets:
    """Powers of two where they decide the rounding, so that a resumed run is likely to get the same."""

    def fitting(share: float, each: int, most: int) -> int:
        return min(1 << max(int(free * share / each), FEWEST_TOKENS).bit_length() - 1, most)

    return Budgets(
        fitting(0.6, costs.training, MOST_TOKENS),
        fitting(0.25, costs.inference, MOST_TOKENS),
        max(int(free * 0.3 / costs.kv_cache), FEWEST_TOKENS),
        max(fitting(0.1, LOGIT_BYTES, MOST_LOGITS), 1 << 22),
    )
