"""How many of a model's weights are trained, adapted and quantized, and which large ones are not."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from peft.tuners.lora import LoraLayer
from torch import nn

from regraft.models.adapters.quantize import QuantizedWeight
from regraft.models.model import Model

LARGE = 0.05  # The share of all parameters from which a weight is named, summed over the layers.


class Weight(NamedTuple):
    name: str  # Without its layer's index.
    size: int
    trained: bool
    adapted: bool
    quantized: bool


def describe_parameters(model: Model) -> Iterator[str]:
    if not model.trains_by_gradient:
        return
    weights = list(_weights(model))
    total = sum(weight.size for weight in weights)
    trained = sum(weight.size for weight in weights if weight.trained)
    adapted = sum(weight.size for weight in weights if weight.adapted)
    quantized = sum(weight.size for weight in weights if weight.quantized)

    def name_large(title: str, subset: Iterator[Weight]) -> str:
        sizes = Counter[str]()
        for weight in subset:
            sizes[weight.name] += weight.size
        names = [f"{name} ({size / total:.0%})" for name, size in sizes.most_common() if size >= LARGE * total]
        return f" Large, and {title}: {', '.join(names)}." if names else ""

    frozen = [weight for weight in weights if not weight.trained]
    line = f"Of {total:,} weights, {trained:,} are trained, {adapted:,} adapted and {quantized:,} quantized."
    line += name_large("neither trained nor adapted", (weight for weight in frozen if not weight.adapted))
    yield line + name_large("not quantized", (weight for weight in frozen if quantized and not weight.quantized))
    reports = [backbone.load_report for backbone in model.backbones]
    if left_out := [name for report in reports for name in (*report.other_heads, *report.left_out)]:
        yield f"Left out of the checkpoint: {', '.join(left_out):.300}."


def _weights(model: nn.Module) -> Iterator[Weight]:
    layers = (module for module in model.modules() if isinstance(module, LoraLayer))
    adapted = {getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight")) for layer in layers}
    for path, weight in model.named_parameters():
        parent, _, name = path.rpartition(".")
        module = model.get_submodule(parent)
        if not isinstance(module, QuantizedWeight):  # An expert's weight is counted by its placeholder.
            packed = type(weight).__name__ in ("Params4bit", "Int8Params")
            size = getattr(module, "in_features", 0) * getattr(module, "out_features", 0) if packed else weight.numel()
            short_name = re.sub(r".*\.(network|\d+)\.|\.base_layer|\.token_adapter|\.weight$", "", path)
            quantized = packed or name in getattr(module, "quantized", ())
            yield Weight(short_name, size, weight.requires_grad, weight in adapted, quantized)
