"""Runs a model's own head on states that are already computed, so that no head's code is copied."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class _Output:
    """Reads as any of transformers' outputs does: by place or by name, with None for what it lacks."""

    def __init__(self, states: Tensor, summary: Tensor | None) -> None:
        self.last_hidden_state, self.pooler_output = states, summary

    def __getitem__(self, place: int) -> Tensor | None:
        return (self.last_hidden_state, self.pooler_output)[place]

    def __getattr__(self, name: str) -> None:
        return None


class _Given(nn.Module):
    def __init__(self, output: _Output) -> None:
        super().__init__()
        self.output = output

    def forward(self, *inputs: Any, **options: Any) -> _Output:
        return self.output


def head_logits(network: Any, states: Tensor, summary: Tensor | None = None) -> Tensor:
    """What `network` makes of states: [batch, length, width], by its own forward on a shallow copy with no trunk."""
    headed = copy.copy(network)
    given = _Given(_Output(states, summary))
    headed._modules = {name: given if part is network.base_model else part for name, part in network._modules.items()}
    ones = torch.ones(states.shape[:2], dtype=torch.long, device=states.device)
    logits: Tensor = headed(input_ids=ones, attention_mask=ones).logits
    return logits
