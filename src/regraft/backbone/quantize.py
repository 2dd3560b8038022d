"""A frozen base in four or eight bits, through bitsandbytes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from regraft.errors import require_extra


def linear_layers(trunk: nn.Module) -> Iterator[tuple[str, Any]]:
    """The layers that adapters and quantization apply to. A pooler belongs to the head."""
    # These are read as weights by their parent and never called, so a replacement would be passed by.
    uncalled = ("out_proj", "dt_proj") if "mamba" in type(trunk).__name__.lower() else ()
    for name, module in list(trunk.named_modules()):
        if isinstance(module, nn.Linear | Conv1D) and "pooler" not in name and not name.endswith(uncalled):
            yield name, module


def quantize(network: Any, trunk: nn.Module, kind: str, device: torch.device) -> None:
    """Replace the linear layers of `trunk`, one at a time, so that the device never holds them whole."""
    for name, layer in linear_layers(trunk):
        trunk.set_submodule(name, _quantized(layer, kind, device))
    setattr(network, "is_loaded_in_4bit" if kind == "nf4" else "is_loaded_in_8bit", True)  # PEFT looks for this.


@torch.no_grad()
def round_weights(trunk: nn.Module, kind: str) -> None:
    """Give plain layers the values that quantized ones have. An adapter trained on those merges into these."""
    functional = require_extra("bitsandbytes", "quantize").functional
    for _, layer in linear_layers(trunk):
        stored = _quantized(layer, kind, layer.weight.device).weight
        if kind == "nf4":
            weight = functional.dequantize_4bit(stored.data, stored.quant_state)
        else:
            weight = functional.int8_vectorwise_dequant(stored.data, stored.SCB)
        layer.weight.copy_(weight.T if isinstance(layer, Conv1D) else weight)


def _quantized(layer: Any, kind: str, device: torch.device) -> Any:
    layers = require_extra("bitsandbytes", "quantize").nn
    weight = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach().contiguous()
    shape = weight.shape[1], weight.shape[0], False
    if kind == "nf4":
        # Without compressed statistics, which would come out differently on each kind of device.
        made = layers.Linear4bit(*shape, weight.dtype, compress_statistics=False, quant_type="nf4", device="meta")
        made.weight = layers.Params4bit(weight, False, compress_statistics=False, quant_type="nf4", module=made)
        made.support_avx512bf16_for_cpu = False  # It would repack the weights for a kernel that has no backward.
    else:
        # With a threshold, one token's outliers would change how its whole batch is computed.
        made = layers.Linear8bitLt(*shape, has_fp16_weights=False, threshold=0.0, device="meta")
        made.weight = layers.Int8Params(weight, requires_grad=False, has_fp16_weights=False)
    made.bias = layer.bias
    return made.to(device).train(layer.training)
