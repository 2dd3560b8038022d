"""How many of a model's weights are trained, adapted and quantized, and which large ones are not."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from peft.tuners.lora import LoraLayer
from torch import nn

from regraft.models.adapters.quantize import QuantizedWeight
from regraft.models.model import Model

LARGE = 0.05  # Of all weights, for those of one name in every layer.


class Weight(NamedTuple):
    name: str
    size: int
    trained: bool
    adapted: bool
    quantized: bool


def describe_parameters(model: Model) -> Iterator[str]:
    weights = list(_weights(model))
    total = sum(own.size for own in weights)
    trained, adapted, quantized = (sum(own.size for own in weights if getattr(own, key)) for key in Weight._fields[2:])

    def large(title: str, among: list[Weight]) -> str:
        sizes = Counter[str]()
        for own in among:
            sizes[own.name] += own.size
        named = [f"{name} ({size / total:.0%})" for name, size in sizes.most_common() if size >= LARGE * total]
        return f" Large, and {title}: {', '.join(named)}." * bool(named)

    line = f"Of {total:,} weights, {trained:,} are trained, {adapted:,} adapted and {quantized:,} quantized."
    line += large("neither trained nor adapted", [own for own in weights if not (own.trained or own.adapted)])
    yield line + large("not quantized", [own for own in weights if quantized and not (own.quantized or own.trained)])
    if left := [name for own in model.backbones for name in (*own.load_report.other_heads, *own.load_report.left_out)]:
        yield f"Left out of the checkpoint: {', '.join(left):.300}."


def _weights(model: nn.Module) -> Iterator[Weight]:
    layers = (own for own in model.modules() if isinstance(own, LoraLayer))
    adapted = {getattr(own.get_base_layer(), getattr(own, "parameter_name", "weight")) for own in layers}
    for path, weight in model.named_parameters():
        parent, _, name = path.rpartition(".")
        module = model.get_submodule(parent)
        if not isinstance(module, QuantizedWeight):
            packed = type(weight).__name__ in ("Params4bit", "Int8Params")
            size = getattr(module, "in_features", 0) * getattr(module, "out_features", 0) if packed else weight.numel()
            shown = re.sub(r".*\.(network|\d+)\.|\.base_layer|\.token_adapter|\.weight$", "", path)
            quantized = packed or name in getattr(module, "quantized", ())
            yield Weight(shown, size, weight.requires_grad, weight in adapted, quantized)
