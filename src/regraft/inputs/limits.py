"""How many tokens a policy or a reward model reads."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Limits(NamedTuple):
    context: int  # The limit that was given, or else the model's own.
    saved: int | None  # The limit that it is, or was, trained with. That does not narrow the context of a later use.

    @classmethod
    def of(cls, backbone: Any, given: int | None, recorded: Mapping[str, Any]) -> "Limits":
        """`recorded` are the settings that the model was saved with."""
        # For a model without positions, such as Mamba, the backbone falls back on its tokenizer's limit.
        context = backbone.max_length(given, backbone.engine.trunk.max_positions)
        return cls(context, given or (None if backbone.placement.training else recorded.get("max_length")))


LENGTH_CAP = 32_768  # On the default of `model.max_length`.
