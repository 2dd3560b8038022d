"""Writes the weights of a backbone that has no adapter."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn

from regraft.models.loading.published import dequantize_tensors
from regraft.models.loading.source import PROCESSOR_FILES, Source
from regraft.models.saving.source_files import ancestors, copy_code, copy_files, restore_config


def castable_parameters(network: Any) -> list[nn.Parameter]:
    """The floating-point parameters, except those that the architecture needs in fp32, such as a router's bias."""
    needs_fp32 = getattr(network, "_keep_in_fp32_modules_strict", None) or ()
    floats = {name: weight for name, weight in network.named_parameters() if weight.is_floating_point()}
    return [weight for name, weight in floats.items() if not any(module in name for module in needs_fp32)]


def save_full_model(network: Any, source: Source, folder: Path, dtype: torch.dtype | None) -> None:
    """Save the weights in `dtype`, with the source's config keys, processor, code and multi-token-prediction layers."""
    originals = {weight: weight.data for weight in castable_parameters(network)} if dtype else {}
    generation = getattr(network, "generation_config", None)
    mtp_tensors = {}
    if network.can_generate():
        for name, path in source.root.mtp_tensors.items():
            with safe_open(path, "pt") as file:
                mtp_tensors[name] = file.get_tensor(name)
        mtp_tensors = dequantize_tensors(mtp_tensors, source.root.json("config.json"), dtype or network.dtype)
    try:
        for weight in originals:
            weight.data = weight.data.to(dtype)
        # transformers loads settings that it then refuses to save, such as a temperature without sampling.
        network.generation_config = transformers.GenerationConfig() if generation else None
        network.save_pretrained(folder, state_dict=mtp_tensors | network.state_dict() if mtp_tensors else None)
        if generation and network.can_generate():
            generation.to_json_file(folder / "generation_config.json")
    finally:
        network.generation_config = generation
        for weight, data in originals.items():
            weight.data = data
    restore_config(folder, type(network.config), source)
    if network.config.sub_configs:
        copy_files(ancestors(source), PROCESSOR_FILES, folder)
    copy_code(source, folder)
