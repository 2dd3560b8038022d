"""Splits a network's layers over processes: their matrices by tensor parallelism, and what is left by FSDP2.

FSDP takes the input embeddings too, unless an output layer or an adapter needs them. Heads and adapters stay whole in
every process. They are used apart from the trunk's forward, a varying number of times, which FSDP does not allow.
"""

import mmap
import os
import re
import tempfile
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from transformers.utils import output_capturing

from regraft.core.errors import SettingsError
from regraft.engine.cpu.allocator import tune_for_sharding
from regraft.engine.devices import free_memory
from regraft.engine.parallel.world import World, is_sharded, sharded_axes

SUMMED = "replicated_with_grad_allreduce"  # Whole in each process, which sees only its own heads.
STYLES = ("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input", SUMMED)
ADAPTED = re.compile("lora_|modules_to_save|trainable_tokens_delta")  # Such weights stay in fp32, as heads do.
GATHERED_SHARE = 0.3  # Of the free memory. The sampler's cache needs the rest.

Weights = dict[tuple[nn.Module, str], Tensor]


def check_tp_plan(config: Any, width: int) -> None:
    """Refuse a backbone that tensor parallelism cannot split `width` ways."""
    text = config.get_text_config()
    plan, kind = getattr(text, "base_model_tp_plan", None), text.model_type
    if not plan:
        raise SettingsError(f"A {kind} model has no plan for parallel.tensor. Use parallel.strategy=fsdp.")
    if odd := {style for name, style in plan.items() if "*" in name} - {*STYLES}:
        raise SettingsError(
            f"parallel.tensor cannot split the {min(odd)} layers of a {kind} model. Use parallel.strategy=fsdp."
        )
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if isinstance(count := getattr(text, name, None), int) and count % width:
            raise SettingsError(f"parallel.tensor={width} must divide the model's {name}, which is {count}.")


@torch.no_grad()
def shard(
    network: Any,
    trunk: Any,
    dtype: torch.dtype,
    computed: torch.dtype,
    world: World,
    heads: Container[nn.Parameter],
    is_adapted: bool,
) -> None:
    """Take a network that is still mapped from its files, and cast, place and split it one layer at a time.

    Its weights are kept in `dtype`, and multiplied in the type `computed`.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    depth = trunk.config.get_text_config().num_hidden_layers
    layers = next((m for m in trunk.modules() if isinstance(m, nn.ModuleList) and len(m) == depth), None)
    if layers is None:
        raise SettingsError(
            f"A {trunk.config.model_type} model has no list of layers to shard. Use parallel.strategy=ddp."
        )
    tune_for_sharding()
    stored = network.config.dtype
    _remake_buffers(network, stored, dtype)
    styles = _styles(trunk) if world.tensor_parallel else {}

    # Left to autocast, each layer's narrow copy would be kept for the backward pass, whole and in every process.
    narrowed = computed != dtype
    policy = MixedPrecisionPolicy(computed, dtype, cast_forward_inputs=False) if narrowed else MixedPrecisionPolicy()

    def place(module: nn.Module) -> None:
        for name, weight in module.named_parameters():
            if not is_sharded(weight):
                cast = weight.dtype == stored and not (weight in heads or ADAPTED.search(name))
                weight.data = weight.data.to(world.device, dtype if cast else None, copy=True)

    for layer in layers:
        place(layer)
        whole = {weight for name, weight in layer.named_parameters() if "lora_" in name or ".quantized." in name}
        for module in [module for module in layer.modules() if module in styles]:
            if styles[module] == SUMMED:
                whole |= _sum_gradients(module, world)
            else:
                _split_linear(getattr(module, "base_layer", module), styles[module], world)
        # Autocast leaves these in fp32, and they are small.
        whole |= {own for name, own in layer.named_parameters() if narrowed and (own.ndim < 2 or "A_log" in name)}
        if world.fsdp:
            fully_shard(
                layer, mesh=world.mesh["data"], reshard_after_forward=True, mp_policy=policy, ignored_params=whole
            )
    place(network)
    for module in network.modules():
        module._buffers.update({name: b.to(world.device, copy=True) for name, b in module.named_buffers(recurse=False)})
    network.config.dtype = dtype
    if world.fsdp and not is_adapted and can_shard_embeddings(network):
        fully_shard(network.get_input_embeddings(), mesh=world.mesh["data"], reshard_after_forward=True)
    if world.fsdp:  # The root holds nothing itself, and lets each layer fetch the next one's weights.
        managed = {weight for weight in trunk.parameters() if "data" in sharded_axes(weight)}
        fully_shard(trunk, mesh=world.mesh["data"], ignored_params=set(trunk.parameters()) - managed)
        # By default the first layer's backward pass fetches what ran before it, and a process may have had no pass.
        units: list[Any] = [own for own in (network.get_input_embeddings(), *layers) if hasattr(own, "unshard")]
        for earlier, unit in zip([units[0], *units], units, strict=False):
            unit.set_modules_to_backward_prefetch([earlier])
        # transformers finds a model's layers and routers by its class, which FSDP has just replaced.
        output_capturing._CAN_RECORD_REGISTRY[trunk] = trunk._can_record_outputs
    shard_adapters(trunk, world)


@contextmanager
def unsharded(trunk: Any, world: World) -> Iterator[bool]:
    """Within this, FSDP's layers stay whole if they fit, so that a pass needs no other process. Yields whether so."""
    layers = [own for own in trunk.modules() if hasattr(own, "unshard") and own is not trunk] if world.fsdp else []
    size = sum(w.numel() * w.element_size() for own in layers for w in own.parameters() if "data" in sharded_axes(w))
    sharers = world.size if world.device.type == "cpu" else 1
    if not (layers and all(world.all_gather(size * sharers < GATHERED_SHARE * free_memory(world.device)))):
        yield False
        return
    try:
        for layer in layers:
            layer.set_reshard_after_forward(False)
            layer.unshard()
        yield True
    finally:
        for layer in layers:
            layer.set_reshard_after_forward(True)
            layer.reshard()


def shard_adapters(trunk: Any, world: World) -> None:
    """Of LoRA's two matrices, the one that faces its layer's split side is split in the same way."""
    for module, style in _styles(trunk).items() if world.tensor_parallel else ():
        for matrix in getattr(module, "lora_B" if style.startswith("colwise") else "lora_A", {}).values():
            if not is_sharded(matrix.weight):
                _split_linear(matrix, style, world)


def gather_full_weights(model: nn.Module, world: World, frozen_too: bool) -> Weights:
    """The trained weights that are split, whole on the first process. All processes must call this.

    They go through a temporary file, one at a time, and are mapped from there. So they never all take memory.
    """
    owned = {
        (module, name): weight
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if is_sharded(weight) and (weight.requires_grad or frozen_too)
    }
    if not owned:
        return {}
    with tempfile.TemporaryFile() as file:
        starts = []
        for weight in owned.values():
            starts.append(file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR))
            file.write(world.full_tensor(weight).contiguous().flatten().view(torch.uint8).numpy().data)
        if not world.is_main:
            return {}
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return {
        key: torch.frombuffer(mapped, dtype=weight.dtype, count=weight.numel(), offset=start).view(weight.shape)
        for (key, weight), start in zip(owned.items(), starts, strict=True)
    }


@contextmanager
def using_weights(weights: Mapping[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
    """Within this, the model holds `weights`, so that it is saved by the code that saves any other."""
    split = {(module, name): module._parameters[name] for module, name in weights}
    try:
        for (module, name), weight in weights.items():
            module._parameters[name] = nn.Parameter(weight)
        yield
    finally:
        for (module, name), own in split.items():
            module._parameters[name] = own


def can_shard_embeddings(network: Any) -> bool:
    """Whether the input embeddings are read by their own forward alone. Some models with towers read them directly."""
    table, config = network.get_input_embeddings(), network.config
    if not isinstance(table, nn.Embedding) or config.get_text_config() is not config:
        return False
    return sum(own is table.weight for _, own in network.named_parameters(remove_duplicate=False)) == 1


def _styles(trunk: Any) -> dict[Any, str]:
    plan = trunk.config.get_text_config().base_model_tp_plan
    patterns = {
        re.compile(r"(.*\.)?" + re.escape(name).replace(r"\*", r"\d+")): s for name, s in plan.items() if "*" in name
    }
    return {
        module: style for name, module in trunk.named_modules() for p, style in patterns.items() if p.fullmatch(name)
    }


def _split_linear(linear: nn.Module, style: str, world: World) -> None:
    from torch.distributed.tensor import Replicate, parallel

    made = {
        "colwise": parallel.ColwiseParallel(),
        "rowwise": parallel.RowwiseParallel(),
        "colwise_gather_output": parallel.ColwiseParallel(output_layouts=Replicate()),
        "rowwise_split_input": parallel.RowwiseParallel(input_layouts=Replicate()),
    }
    parallel.parallelize_module(linear, world.mesh["tensor"], made[style], src_data_rank=None)


def _sum_gradients(module: nn.Module, world: World) -> set[nn.Parameter]:
    def summed(gradient: Tensor) -> Tensor:
        gradient = gradient.clone()
        distributed.all_reduce(gradient, group=world.mesh.get_group("tensor"))
        return gradient

    for weight in module.parameters():
        if weight.requires_grad:
            weight.register_hook(summed)
    return set(module.parameters())


def _remake_buffers(network: Any, stored: torch.dtype, dtype: torch.dtype) -> None:
    """Constants such as Gemma's scale were rounded to the checkpoint's type. Loaded weights are left as they are."""
    for module in network.modules() if stored != dtype else ():
        if names := [
            name
            for name in module._non_persistent_buffers_set
            if getattr(module._buffers[name], "dtype", None) == stored
        ]:
            module._buffers.update({name: module._buffers[name].to(dtype) for name in names})
            network._init_weights(module)
