"""How many tokens a policy or a reward model reads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

LENGTH_CAP = 32_768  # The default of `model.max_length` is at most this.


class Limits(NamedTuple):
    context: int  # `model.max_length` if that is set, or else the architecture's limit.
    saved: int | None  # The `model.max_length` of training. It does not narrow the context of a later use.

    @classmethod
    def of(cls, backbone: Any, max_length: int | None, saved_settings: Mapping[str, Any]) -> "Limits":
        # For a model without positions, such as Mamba, the backbone falls back on its tokenizer's limit.
        context = backbone.max_length(max_length, backbone.engine.trunk.max_positions)
        return cls(context, max_length or (None if backbone.placement.training else saved_settings.get("max_length")))
