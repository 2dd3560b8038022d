"""Decides how a checkpoint is loaded, before any weight is read: which adapters merge, what is frozen or quantized."""

from dataclasses import dataclass
from typing import Any

import torch

from regraft.core.errors import SettingsError
from regraft.engine.parallel import sharding
from regraft.engine.parallel.world import World
from regraft.models.adapters import lora
from regraft.models.adapters.quantize import published_quantization
from regraft.models.embedders.sentence_format import angle_config
from regraft.models.loading.published import DEQUANTIZED_METHODS, quantization_config
from regraft.models.loading.source import Source
from regraft.models.settings import AdapterSettings, ModelSettings

# The kinds of model that another library's adapter is for, by its `task_type`. Any other is an embedder's.
ADAPTER_KINDS = {"SEQ_CLS": ("rerank", "reward", "classify"), "CAUSAL_LM": ("policy",), "SEQ_2_SEQ_LM": ("policy",)}
ADAPTER_KINDS["TOKEN_CLS"] = ("tag",)


@dataclass(frozen=True)
class Placement:
    """Where a model runs and what it is opened for."""

    world: World
    force_padded: bool = False
    max_tokens: int | None = None
    precision: str | None = None  # Training's precision, which overrides `model.precision`.
    training: bool = False  # A head or a token may be new only in training.
    new_adapter: bool = False  # Training will attach one, so the weights stay frozen.
    chats: bool = False  # The training data is chats, whose template ends each input.
    merged: bool = False  # Merge any adapter into the weights.
    inspecting: bool = False  # For `doctor`: what the load report would refuse is only listed.
    trust_remote_code: bool = False  # Inherited from the model that uses this one.
    adapter: AdapterSettings | None = None  # What training requests. A saved adapter that differs is merged.
    fixed_tokens: bool = False  # A saved adapter gains no template's tokens, and trains no further embedding rows.

    @property
    def device(self) -> torch.device:
        return self.world.device


class LoadPlan:
    def __init__(self, source: Source, settings: ModelSettings, placement: Placement, kind: str, config: Any) -> None:
        is_adapter = _is_adapter_for(source, kind)
        requested = placement.adapter if placement.training else None
        self.replaces_adapter = is_adapter and requested is not None and lora.differs(requested, source)
        # The saved adapter that stays one. Any other, and those under it, become part of the base.
        self.adapter = source if is_adapter and not self.replaces_adapter else None
        self.fixed_tokens = placement.fixed_tokens and self.adapter is not None
        self.adapters_to_merge = source.lineage[1:-1] if self.adapter else source.lineage[:-1]
        self.has_adapter = is_adapter or placement.new_adapter
        self.frozen = self.has_adapter or not placement.training

        published = published_quantization(config)
        self.quantize: str = settings.quantize or default_quantization(source, config, kind)
        if self.quantize != "none" and not self.frozen:
            fix = ", or model.quantize=none to train a copy in full precision" if self.quantize == published else ""
            raise SettingsError(f"A model.quantize={self.quantize} base is frozen. To train it, set adapter.rank{fix}.")
        self.experts = (not self.adapter or adapts_experts(source)) if settings.experts is None else settings.experts
        if kind == "policy" and config.is_encoder_decoder and placement.world.sharded:
            raise SettingsError("An encoder-decoder runs only with parallel.strategy=ddp and parallel.tensor=1.")
        check_sharding(placement.world, config, self.quantize, bool(self.adapter and source.adapter.get("use_dora")))

        self.merges = placement.merged or bool(self.adapters_to_merge)
        quantization, on_gpu = quantization_config(config), placement.device.type == "cuda"
        # If it is published quantized.
        self.stays_quantized = self.frozen and not self.merges and self.quantize == (published or "none")
        # The hub's kernels for these formats are for inference, and take no adapter.
        has_kernels = (
            settings.hub_kernels and on_gpu and self.stays_quantized and not (placement.training or is_adapter)
        )
        self.dequantizes = quantization.get("quant_method") in DEQUANTIZED_METHODS and not has_kernels
        self.loads_quantized = bool(quantization) and not self.dequantizes
        # In the dtype that they are stored in, weights stay mapped from their files until each layer is sharded.
        is_changed = self.adapters_to_merge or quantization or self.quantize != "none"
        self.stays_memory_mapped = placement.world.sharded and not is_changed


def check_sharding(world: World, config: Any, quantize: str, dora: bool) -> None:
    if not world.sharded:
        return
    if dora:
        raise SettingsError(
            "DoRA takes the norm of whole weights, so this runs only with parallel.strategy=ddp and parallel.tensor=1."
        )
    if quantize != "none" and (quantize != "nf4" or world.tensor_parallel or published_quantization(config)):
        raise SettingsError(
            "Quantized weights can be split only by FSDP, in nf4, and from a base that is published unquantized."
        )
    if world.tensor_parallel:
        sharding.check_tp_plan(config, world.tp_size)


def default_quantization(source: Source, config: Any, kind: str | None = None) -> str:
    """As its adapter was trained, or as it is published. `kind` is by default the one that it was saved as."""
    if source.manifest and _is_adapter_for(source, kind or source.manifest["kind"]):
        return quantization_of(source)
    return published_quantization(config) or "none"


def quantization_of(adapter: Source) -> str:
    """How the adapter's base was quantized during training."""
    return str(adapter.manifest.get("settings", {}).get("quantize") or "none")


def adapts_experts(adapter: Source) -> bool:
    """Whether the adapter covers the experts. One of format 1 has no such key, and did not."""
    return bool(adapter.manifest.get("experts", not adapter.manifest))


def _is_adapter_for(source: Source, kind: str) -> bool:
    if not source.adapter:
        return False
    if source.manifest:
        return bool(source.manifest["kind"] == kind)
    task = None if angle_config(source) else source.adapter.get("task_type")
    return kind in ADAPTER_KINDS.get(str(task), ("embed",))
