"""Writes a network's whole weights, with any that its checkpoint has besides for servers."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn

from regraft.models.loading.source import Source


def narrowable(network: Any) -> list[nn.Parameter]:
    """All weights but those that the architecture needs in fp32, such as a router's bias."""
    kept = getattr(network, "_keep_in_fp32_modules_strict", None) or ()
    return [
        own for name, own in network.named_parameters() if own.is_floating_point() and not any(k in name for k in kept)
    ]


def save_network(network: Any, folder: Path, dtype: torch.dtype | None, base: Source) -> None:
    weights = {weight: weight.data for weight in narrowable(network)} if dtype else {}
    generation = getattr(network, "generation_config", None)
    try:
        for weight in weights:
            weight.data = weight.data.to(dtype)
        # transformers loads settings that it then refuses to save, such as a temperature without sampling.
        network.generation_config = generation and transformers.GenerationConfig()
        extra = _draft_layers(base) if network.can_generate() else {}
        network.save_pretrained(folder, state_dict=extra | network.state_dict() if extra else None)
        if generation and network.can_generate():
            generation.to_json_file(folder / "generation_config.json")
    finally:
        network.generation_config = generation
        for weight, data in weights.items():
            weight.data = data


def _draft_layers(base: Source) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, path in base.draft_tensors.items():
        with safe_open(path, "pt") as file:
            tensors[name] = file.get_tensor(name)
    return tensors
