"""Trained rows of an embedding table or an output layer, applied to the frozen layer's output.

PEFT copies the whole matrix in every pass, so for each sampled token, and computes a gradient for all of it.
"""

from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from regraft.engine.fast_paths import is_plain
from regraft.engine.patching import replace_layer


class QuickTokenRows(TrainableTokensLayer):  # type: ignore[misc]
    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_active = self.active_adapters == ["default"] and not (self.disable_adapters or self.merged)
        if not is_active or args or kwargs or not inputs.is_cpu or torch.is_autocast_enabled("cpu"):
            return super().forward(inputs, *args, **kwargs)
        base, token_ids = self.base_layer, torch.tensor(self.token_indices["default"])
        rows = self.trainable_tokens_delta["default"].to(base.weight.dtype)  # These replace the base's rows.
        if isinstance(base, nn.Linear):
            logits = nn.functional.linear(inputs, rows, None if base.bias is None else base.bias[token_ids])
            return base(inputs).index_copy(-1, token_ids, logits)
        if base.padding_idx in self.token_indices["default"]:  # A lookup gives that row no gradient.
            return super().forward(inputs)
        is_trained, slots = (inputs[..., None] == token_ids).max(-1)
        vectors = nn.functional.embedding(slots, rows)
        if (scale := self._get_embed_scale()) is not None:
            vectors = vectors * scale.to(vectors.dtype)
        return torch.where(is_trained[..., None], vectors, base(inputs))


def use_quick_token_rows(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is TrainableTokensLayer and not is_plain():
            replace_layer(layer, QuickTokenRows)
