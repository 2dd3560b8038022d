"""LoRA and quantization for a mixture's experts, which transformers holds as one 3-D weight for each projection."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.integrations import moe

from regraft.engine.devices import free_memory
from regraft.engine.experts import Projection, projection_names, run_experts
from regraft.engine.fast_paths import is_plain
from regraft.engine.parallel.world import World
from regraft.engine.patching import replace_layer, with_mixin

# The names that checkpoints have for the projections, which are fused in memory.
FUSED = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "w1": "gate_up_proj", "w3": "gate_up_proj"}
FUSED |= {"w2": "down_proj"}
HELD_SHARE = 0.3  # The share of the free memory that assembled weights may take in a rollout.


def expert_weights(network: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """For each 3-D weight of experts: its module's path, the module, and the weight's name in it."""
    for path, module in list(network.named_modules()):
        if "expert" in (path + type(module).__name__).lower() and not isinstance(module, nn.Conv1d):
            weights = dict(module.named_parameters(recurse=False))
            yield from ((path, module, name) for name, weight in weights.items() if weight.ndim == 3)


class _Experts(nn.Module):
    """Experts whose weights may be quantized, and under LoRA. Each call is given its adapters by `_AdaptedExperts`."""

    held: dict[Hashable, Any] | None = None  # What `hold_experts` keeps from call to call.
    holds_weights = False  # Whether that may include whole weights.

    def forward(self, *inputs: Any, adapters: Sequence[Any] = (), **options: Any) -> Any:
        by_name = {adapter.parameter_name: adapter for adapter in adapters}
        changed = {*by_name, *self.quantized_weights}
        # On a GPU, transformers' own code is as quick for plain weights, and has more ways to avoid a wait.
        needs_assembling = changed and (torch.is_grad_enabled() or not self.holds_weights)
        if self.can_run_unmerged() and not options and len(inputs[0]) and (inputs[0].is_cpu or needs_assembling):
            projections = [self._projection(name, by_name.get(name)) for name in projection_names(self)]
            return run_experts(self, projections, *inputs)
        if not changed:
            return super().forward(*inputs, **options)

        def run(*inputs: Any) -> Any:
            assembled: Any = copy.copy(self)
            assembled._parameters = self._parameters | {name: self._weight(name, by_name.get(name)) for name in changed}
            return super(_Experts, assembled).forward(*inputs, **options)

        # The backward pass assembles them again, since keeping them would take a second copy of nearly the whole model.
        return checkpoint(run, *inputs, use_reentrant=False) if torch.is_grad_enabled() else run(*inputs)

    @property
    def quantized_weights(self) -> Any:
        return self._modules.get("quantized") or {}

    def follows_interface(self) -> bool:
        """Whether the model's `forward` is the one that `use_experts_implementation` gives it."""
        return getattr(super().forward, "__globals__", None) is vars(moe)

    def can_run_unmerged(self) -> bool:
        if not self.follows_interface() or is_plain() or torch.compiler.is_compiling():
            return False
        weights = [getattr(self, name) for name in projection_names(self)]
        is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        # Weights that another library has quantized are of another class, or in one byte.
        return not is_trained and all(type(weight) is nn.Parameter and weight.itemsize > 1 for weight in weights)

    def _projection(self, name: str, adapter: Any) -> Projection:
        source = getattr(self, name).__getitem__
        if name in self.quantized_weights:
            source = self._weight(name, None).__getitem__ if self.holds_weights else self.quantized_weights[name]

        def weight(index: int | slice) -> Any:
            return source(index) if self.is_transposed else source(index).mT

        def factors() -> tuple[Tensor, ...]:
            left, right, scale = adapter.get_delta_factors("default")
            down, up = (left.mT, right) if self.is_transposed else (right, left.mT)
            return down * scale, up.contiguous()

        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        return Projection(weight, bias, self._once(adapter, factors) if adapter else ())

    def _weight(self, name: str, adapter: Any) -> Any:
        """Every expert's weight, dequantized and with the adapter merged in."""

        def assemble() -> Any:
            base = self.quantized_weights[name]() if name in self.quantized_weights else getattr(self, name)
            if adapter is None:
                return base
            left, right, scale = adapter.get_delta_factors("default")
            with torch.autocast(base.device.type, enabled=False):
                return torch.baddbmm(base, left, right, alpha=scale)

        return self._once((name, adapter), assemble) if self.holds_weights else assemble()

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if self.held is None or torch.is_grad_enabled():
            return make()
        if key not in self.held:
            self.held[key] = make()
        return self.held[key]


class _AdaptedExperts(ParamWrapper):  # type: ignore[misc]
    def forward(self, *inputs: Any, adapters: Sequence[Any] = (), **options: Any) -> Any:
        return self.base_layer(*inputs, adapters=adapters if self.disable_adapters else [*adapters, self], **options)


def assemble_on_use(module: Any) -> None:
    if not isinstance(module, _Experts):
        replace_layer(module, with_mixin(_Experts, module.__class__))


def patch_experts(network: Any) -> None:
    """Replace the experts' `forward`, and PEFT's layer for them, which would merge their weights and keep those."""
    for _, module, _ in expert_weights(network):
        assemble_on_use(module)
    for layer in network.modules():
        if type(layer) is ParamWrapper and layer.get_param().ndim == 3:
            replace_layer(layer, _AdaptedExperts)
            assemble_on_use(layer.get_base_layer())


@contextmanager
def hold_experts(network: nn.Module, world: World) -> Iterator[None]:
    """While no weight changes, keep what a call makes of the experts' weights for the next, as memory allows."""
    modules = [module for module in network.modules() if isinstance(module, _Experts) and not is_plain()]
    is_cpu = world.device.type == "cpu"
    weights = {getattr(module, name) for module in modules for name in module.quantized_weights}
    for layer in network.modules():
        if isinstance(layer, _AdaptedExperts) and not (is_cpu and layer.get_base_layer().follows_interface()):
            weights.add(layer.get_param())
    size = sum(weight.numel() * weight.itemsize for weight in weights) * (world.size if is_cpu else 1)
    fits = not size or size < HELD_SHARE * free_memory(world.device)
    for module in modules:
        module.held, module.holds_weights = {}, fits
    try:
        yield
    finally:
        for module in modules:
            module.held, module.holds_weights = None, False
