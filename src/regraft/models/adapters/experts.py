"""LoRA and quantization for a mixture's experts, which transformers holds as one 3-D weight for each projection."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from regraft.engine.patching import replace_layer, with_mixin

# The names that checkpoints have for the projections, which are fused in memory.
FUSED = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "w1": "gate_up_proj", "w3": "gate_up_proj"}
FUSED |= {"w2": "down_proj"}


def expert_weights(network: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """For each 3-D weight of experts: its module's path, the module, and the weight's name in it."""
    for path, module in list(network.named_modules()):
        if "expert" in (path + type(module).__name__).lower() and not isinstance(module, nn.Conv1d):
            weights = dict(module.named_parameters(recurse=False))
            yield from ((path, module, name) for name, weight in weights.items() if weight.ndim == 3)


class _Assembled(nn.Module):
    """Experts that build their weights in each call, from the quantized weights and LoRA's factors.

    The backward pass builds them again, since keeping them would take a second copy of nearly the whole model.
    """

    def forward(self, *inputs: Any, adapters: Sequence[Any] = (), **options: Any) -> Any:
        def run(*inputs: Any) -> Any:
            weights: dict[str, Tensor] = {name: packed() for name, packed in getattr(self, "quantized", {}).items()}
            for adapter in adapters:
                left, right, scale = adapter.get_delta_factors("default")
                base = weights.get(adapter.parameter_name, adapter.get_param())
                with torch.autocast(base.device.type, enabled=False):
                    weights[adapter.parameter_name] = torch.baddbmm(base, left, right, alpha=scale)
            assembled: Any = copy.copy(self)
            assembled._parameters = self._parameters | weights
            return super(_Assembled, assembled).forward(*inputs, **options)

        return checkpoint(run, *inputs, use_reentrant=False) if torch.is_grad_enabled() else run(*inputs)


class _AdaptedExperts(ParamWrapper):  # type: ignore[misc]
    def forward(self, *inputs: Any, adapters: Sequence[Any] = (), **options: Any) -> Any:
        return self.base_layer(*inputs, adapters=adapters if self.disable_adapters else [*adapters, self], **options)


def assemble_on_use(module: Any) -> None:
    if not isinstance(module, _Assembled):
        replace_layer(module, with_mixin(_Assembled, module.__class__))


def patch_expert_adapters(network: Any) -> None:
    """Replace PEFT's layer for experts, which would keep their merged weights for the backward pass."""
    for layer in network.modules():
        if type(layer) is ParamWrapper and layer.get_param().ndim == 3:
            replace_layer(layer, _AdaptedExperts)
            assemble_on_use(layer.get_base_layer())
