"""Runs a model's own head on states that are already computed, so that no head's code is copied."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class _TrunkOutput:
    """Acts as any output class of transformers: by index or by name, with None for what it lacks."""

    def __init__(self, states: Tensor, pooled: Tensor | None) -> None:
        self.last_hidden_state, self.pooler_output = states, pooled

    def __getitem__(self, index: int) -> Tensor | None:
        return (self.last_hidden_state, self.pooler_output)[index]

    def __getattr__(self, name: str) -> None:
        return None


def head_logits(network: Any, states: Tensor, pooled: Tensor | None = None) -> Tensor:
    """The logits for states, [batch, length, width]: `network`'s forward, on a shallow copy with a stub trunk."""
    head = copy.copy(network)
    stub = nn.Module()
    stub.forward = lambda *args, **kwargs: _TrunkOutput(states, pooled)
    vars(stub)["get_decoder"] = network.get_decoder  # T5Gemma's head reads its cap from the decoder's config.
    trunk = trunk_modules(network)
    head._modules = {name: stub if child in trunk else child for name, child in network._modules.items()}
    ones = torch.ones(states.shape[:2], dtype=torch.long, device=states.device)
    targets = {"decoder_input_ids": ones} if network.config.is_encoder_decoder else {}
    logits: Tensor = head(input_ids=ones, attention_mask=ones, **targets).logits
    return logits


def trunk_modules(network: Any) -> list[nn.Module]:
    """The modules that make the states. T5's class holds its encoder and its decoder directly."""
    if network.config.is_encoder_decoder and network.base_model is network:
        return [network.get_encoder(), network.get_decoder()]
    return [network.base_model]
