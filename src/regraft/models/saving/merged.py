"""Writes a model's whole weights, with any adapter merged in, and leaves the model as it is."""

import copy
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

from regraft.engine.devices import DTYPES
from regraft.models.backbone import Backbone
from regraft.models.loading.network import quiet_transformers
from regraft.models.saving.weights import castable_parameters, save_full_model


def why_not_mergeable(backbone: Backbone) -> str | None:
    """Why the merged weights would not fit the base's architecture, if they would not."""
    if backbone.quantize != "none":
        return "its base is quantized"
    network = backbone.network
    layers = network.get_input_embeddings(), network.get_output_embeddings()
    is_tied = len({*layers[0].parameters()} & {*layers[1].parameters()}) > 0
    if is_tied and any(isinstance(layer, LoraLayer | ModulesToSaveWrapper) for layer in layers):
        return "it would untie the input and output embeddings"
    return None


@torch.no_grad()
@quiet_transformers()
def save_merged(backbone: Backbone, folder: Path) -> None:
    """Save in the dtype that the model computes in. The copy that this takes is on the host, not on the device."""
    dtype, has_adapter = DTYPES[backbone.precision], backbone.peft_model is not None
    cast = set() if has_adapter else set(castable_parameters(backbone.network))  # An adapter is merged unrounded.
    weights = {
        weight: nn.Parameter(weight.to("cpu", dtype if weight in cast else None, copy=has_adapter), False)
        for weight in backbone.network.parameters()
    }
    model = _with_weights(backbone.peft_model or backbone.network, weights, {})
    network = model.merge_and_unload() if has_adapter else model
    network.config = copy.deepcopy(network.config)  # Saving changes it.
    save_full_model(network, backbone.source, folder, dtype)


def _with_weights(module: Any, weights: dict[nn.Parameter, nn.Parameter], copies: dict[nn.Module, Any]) -> Any:
    """A copy of the modules that holds other weights. FSDP's modules refuse `copy.deepcopy`."""
    if module is not None and module not in copies:
        clone = copies[module] = object.__new__(type(module))
        for name, value in vars(module).items():
            vars(clone)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
        clone._parameters.update({name: weights.get(weight) for name, weight in module._parameters.items()})
        clone._modules.update({name: _with_weights(child, weights, copies) for name, child in module._modules.items()})
    return copies.get(module)
