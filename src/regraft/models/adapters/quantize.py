"""A frozen base in four or eight bits, through bitsandbytes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.core.errors import ModelError, require_extra
from regraft.engine.patching import replace_layer
from regraft.models.adapters.experts import assemble_on_use, expert_weights

# PEFT refuses to adapt a Mamba mixer's last layer in these, since their kernels read it and never call it.
MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def linear_layers(trunk: Any) -> Iterator[tuple[str, Any]]:
    """The layers that adapters and quantization apply to. A pooler belongs to the head."""
    for name, module in list(trunk.named_modules()):
        parent, _, own = name.rpartition(".")
        in_mixer = own in ("out_proj", "dt_proj") and hasattr(trunk.get_submodule(parent), "A_log")
        uncalled = in_mixer and (own == "dt_proj" or trunk.config.model_type in MAMBA_TYPES)
        is_linear = isinstance(module, nn.Linear | Conv1D) and _has_usual_forward(module)
        if is_linear and "pooler" not in name and not uncalled:
            yield name, module


def _has_usual_forward(layer: nn.Module) -> bool:
    """Some routers and grouped layers are linear by class alone."""
    return (
        type(layer).forward is nn.Linear.forward
        or not type(layer).__module__.startswith("transformers.models")
        or "Falcon" in type(layer).__name__
    )


def published_quantization(config: Any) -> str | None:
    """The kind of `model.quantize` that a checkpoint's weights are in already."""
    stated = getattr(config, "quantization_config", None) or {}
    return "nf4" if stated.get("load_in_4bit") else "int8" if stated.get("load_in_8bit") else None


def keep_published(network: Any, dtype: torch.dtype) -> None:
    """Its layers compute as those that we quantize do."""
    for layer in network.modules():
        if hasattr(layer, "compute_dtype"):
            layer.compute_dtype, layer.compute_type_is_set, layer.support_avx512bf16_for_cpu = dtype, True, False
        elif hasattr(getattr(layer, "state", None), "threshold"):
            layer.state.threshold = 0.0


def dequantize(network: Any, name: str, dtype: torch.dtype) -> None:
    try:
        network.dequantize(dtype=dtype)
    except NotImplementedError:
        method = network.config.quantization_config.quant_method
        raise ModelError(
            f"{name} is quantized by {method}, which cannot be undone. Use its unquantized base."
        ) from None
    network.requires_grad_(True)._weight_conversions = None  # Or saving would try to quantize again.


def quantize(network: Any, trunk: nn.Module, kind: str, device: torch.device, experts: bool, for_fsdp: bool) -> None:
    """Replace the linear layers of `trunk`, one at a time, so that the device never holds them whole."""
    for name, layer in linear_layers(trunk):
        replace_layer(trunk, _quantized(layer, kind, device, for_fsdp), name)
    for _, module, name in expert_weights(trunk) if experts else ():
        weight = getattr(module, name)
        module.quantized = nn.ModuleDict(
            {**getattr(module, "quantized", {}), name: QuantizedWeight(weight.to(device), kind)}
        )
        # PEFT reads its shape from this, which takes no memory.
        setattr(module, name, nn.Parameter(weight.new_zeros((), device=device).expand(weight.shape), False))
        assemble_on_use(module)
    # PEFT looks for this. Its layer for four bits cannot take a sharded weight, and its plain one can.
    setattr(network, "is_loaded_in_4bit" if kind == "nf4" else "is_loaded_in_8bit", not for_fsdp)


@torch.no_grad()
def round_weights(trunk: nn.Module, kind: str, experts: bool) -> None:
    """Give plain layers the values that quantized ones have. An adapter trained on those merges into these."""
    functional = require_extra("bitsandbytes", "quantize").functional
    for _, layer in linear_layers(trunk):
        stored = _quantized(layer, kind, layer.weight.device).weight
        if kind == "nf4":
            weight = functional.dequantize_4bit(stored.data, stored.quant_state)
        else:
            weight = functional.int8_vectorwise_dequant(stored.data, stored.SCB)
        layer.weight.copy_(weight.T if isinstance(layer, Conv1D) else weight)
    for _, module, name in expert_weights(trunk) if experts else ():
        getattr(module, name).copy_(QuantizedWeight(getattr(module, name), kind)())


class QuantizedWeight(nn.Module):
    """Of any shape. A call gives it back whole."""

    @torch.no_grad()
    def __init__(self, weight: Tensor, kind: str) -> None:
        super().__init__()
        self.shape, self.dtype, self.quant_state = weight.shape, weight.dtype, None
        if kind == "nf4":
            functional = require_extra("bitsandbytes", "quantize").functional
            packed, self.quant_state = functional.quantize_4bit(weight.flatten(0, -2), quant_type="nf4")
            scales = self.quant_state.absmax
        else:
            weight = weight.flatten(0, -2)
            scales = weight.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
            packed = (weight / scales).round().to(torch.int8)
        self.packed, self.scales = nn.Parameter(packed, False), nn.Parameter(scales, False)

    def forward(self) -> Tensor:
        if self.quant_state is None:
            return (self.packed * self.scales).to(self.dtype).view(self.shape)
        functional = require_extra("bitsandbytes", "quantize").functional
        return torch.reshape(functional.dequantize_4bit(self.packed.data, self.quant_state), self.shape)


def _quantized(layer: Any, kind: str, device: torch.device, for_fsdp: bool = False) -> Any:
    layers = require_extra("bitsandbytes", "quantize").nn
    weight = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach().contiguous()
    shape = weight.shape[1], weight.shape[0], False
    if kind == "nf4":
        # Without compressed statistics, which would come out differently on each kind of device.
        form = {"compress_statistics": False, "quant_type": "nf4"}
        form |= {"quant_storage": weight.dtype} if for_fsdp else {}  # It gathers a layer's weights as one type.
        made = layers.Linear4bit(*shape, weight.dtype, **form, device="meta")
        made.weight = layers.Params4bit(weight, False, **form, module=made)
        made.support_avx512bf16_for_cpu = False  # It would repack the weights for a kernel that has no backward.
    else:
        # With a threshold, one token's outliers would change how its whole batch is computed.
        made = layers.Linear8bitLt(*shape, has_fp16_weights=False, threshold=0.0, device="meta")
        made.weight = layers.Int8Params(weight, requires_grad=False, has_fp16_weights=False)
    made.bias = layer.bias
    return made.to(device).train(layer.training)
