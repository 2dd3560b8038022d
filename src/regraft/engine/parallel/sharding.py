"""Shards a network's layers over ranks, with tensor parallelism and FSDP2.

FSDP shards the input embeddings too, unless an output layer or an adapter needs them. Heads and adapters are
replicated, because they run outside the trunk's forward, a varying number of times, which FSDP does not allow.
"""

import mmap
import os
import re
import tempfile
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from transformers.utils import output_capturing

from regraft.core.errors import SettingsError
from regraft.engine.cpu.allocator import tune_for_sharding
from regraft.engine.devices import free_memory
from regraft.engine.parallel.world import World, is_sharded, sharded_axes
from regraft.engine.passes import text_part, transformer_layers

REPLICATED = "replicated_with_grad_allreduce"  # Replicated, though each rank sees only its own heads.
STYLES = ("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input", REPLICATED)
ADAPTER_WEIGHT = re.compile("lora_|modules_to_save|trainable_tokens_delta")  # Such weights stay in fp32, as heads do.
UNSHARDED_SHARE = 0.3  # The share of free memory for unsharded layers. The KV cache needs the rest.

Weights = dict[tuple[nn.Module, str], Tensor]


def check_tp_plan(config: Any, width: int) -> None:
    """Refuse a backbone that tensor parallelism cannot split `width` ways."""
    text = config.get_text_config()
    plan, model_type = getattr(text, "base_model_tp_plan", None), text.model_type
    if not plan:
        raise SettingsError(f"A {model_type} model has no plan for parallel.tensor. Use parallel.strategy=fsdp.")
    if unsupported := {style for name, style in plan.items() if "*" in name} - {*STYLES}:
        layers = f"the {min(unsupported)} layers of a {model_type} model"
        raise SettingsError(f"parallel.tensor cannot split {layers}. Use parallel.strategy=fsdp.")
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if isinstance(count := getattr(text, name, None), int) and count % width:
            raise SettingsError(f"parallel.tensor={width} must divide the model's {name}, which is {count}.")


@torch.no_grad()
def shard(
    network: Any,
    trunk: Any,
    dtype: torch.dtype,
    compute_dtype: torch.dtype,
    world: World,
    heads: Container[nn.Parameter],
    is_adapted: bool,
) -> None:
    """Take a network that is still mapped from its files, and cast, place and split it one layer at a time.

    Its weights are stored in `dtype`, and multiplied in `compute_dtype`.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layers = transformer_layers(trunk, trunk.config.get_text_config().num_hidden_layers)
    if layers is None:
        raise SettingsError(
            f"A {trunk.config.model_type} model has no list of layers to shard. Use parallel.strategy=ddp."
        )
    tune_for_sharding()
    stored_dtype = network.config.dtype
    _reinit_buffers(network, stored_dtype, dtype)
    styles = _tp_styles(trunk, world)

    # With autocast alone, every rank would keep a full half-precision copy of each layer for the backward pass.
    is_mixed = compute_dtype != dtype
    policy = (
        MixedPrecisionPolicy(compute_dtype, dtype, cast_forward_inputs=False) if is_mixed else MixedPrecisionPolicy()
    )

    def place(module: nn.Module) -> None:
        for name, weight in module.named_parameters():
            if not is_sharded(weight):
                cast = weight.dtype == stored_dtype and not (weight in heads or ADAPTER_WEIGHT.search(name))
                weight.data = weight.data.to(world.device, dtype if cast else None, copy=True)

    for layer in layers:
        place(layer)
        replicated = {weight for name, weight in layer.named_parameters() if "lora_" in name or ".quantized." in name}
        for module in [module for module in layer.modules() if module in styles]:
            if styles[module] == REPLICATED:
                replicated |= _sum_gradients(module, world)
            else:
                _shard_linear(getattr(module, "base_layer", module), styles[module], world)
        # Autocast leaves these in fp32, and they are small.
        replicated |= {w for name, w in layer.named_parameters() if is_mixed and (w.ndim < 2 or "A_log" in name)}
        if world.fsdp:
            fully_shard(
                layer, mesh=world.mesh["data"], reshard_after_forward=True, mp_policy=policy, ignored_params=replicated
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
        # By default the first layer's backward pass prefetches whatever ran before it, which may differ by rank.
        units: list[Any] = [m for m in (network.get_input_embeddings(), *layers) if hasattr(m, "unshard")]
        for earlier, unit in zip([units[0], *units], units, strict=False):
            unit.set_modules_to_backward_prefetch([earlier])
        # transformers finds a model's layers and routers by its class, which FSDP has just replaced.
        output_capturing._CAN_RECORD_REGISTRY[trunk] = trunk._can_record_outputs
    shard_adapters(trunk, world)


@contextmanager
def unsharded(trunk: Any, world: World) -> Iterator[bool]:
    """Keep FSDP's layers unsharded if they fit, so that a pass needs no other rank. Yields whether they do."""
    layers = [m for m in trunk.modules() if hasattr(m, "unshard") and m is not trunk] if world.fsdp else []
    size = sum(w.numel() * w.element_size() for m in layers for w in m.parameters() if "data" in sharded_axes(w))
    ranks_per_device = world.size if world.device.type == "cpu" else 1
    if not (layers and all(world.all_gather(size * ranks_per_device < UNSHARDED_SHARE * free_memory(world.device)))):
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
    """Shard LoRA's B as a column-parallel base layer is, and its A as a row-parallel one is."""
    for module, style in _tp_styles(trunk, world).items():
        for matrix in getattr(module, "lora_B" if style.startswith("colwise") else "lora_A", {}).values():
            if not is_sharded(matrix.weight):
                _shard_linear(matrix, style, world)


def gather_full_weights(model: nn.Module, world: World, frozen_too: bool) -> Weights:
    """The full tensors of the sharded, trained weights, on rank 0. Every rank must call this.

    They are written to a temporary file one at a time and memory-mapped, so they are never all in memory.
    """
    sharded = {
        (module, name): weight
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if is_sharded(weight) and (weight.requires_grad or frozen_too)
    }
    if not sharded:
        return {}
    with tempfile.TemporaryFile() as file:
        starts = []
        for weight in sharded.values():
            starts.append(file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR))
            file.write(world.full_tensor(weight).contiguous().flatten().view(torch.uint8).numpy().data)
        if not world.is_main:
            return {}
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return {
        key: torch.frombuffer(mapped, dtype=weight.dtype, count=weight.numel(), offset=start).view(weight.shape)
        for (key, weight), start in zip(sharded.items(), starts, strict=True)
    }


@contextmanager
def using_weights(weights: Mapping[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
    """Put `weights` into the model for this block, so that the ordinary saving code can write them."""
    with ExitStack() as undo:
        for (module, name), weight in weights.items():
            undo.callback(module._parameters.update, {name: module._parameters[name]})
            module._parameters[name] = nn.Parameter(weight)
        yield


def can_shard_embeddings(network: Any) -> bool:
    """Whether the input embeddings are read by their own forward alone. Some models with towers read them directly."""
    config = network.config
    if config.get_text_config() is not config or not isinstance(table := network.get_input_embeddings(), nn.Embedding):
        return False
    return sum(weight is table.weight for _, weight in network.named_parameters(remove_duplicate=False)) == 1


def _tp_styles(trunk: Any, world: World) -> dict[Any, str]:
    """Each module's style in transformers' tensor-parallel plan. Empty without tensor parallelism."""
    plan = trunk.config.get_text_config().base_model_tp_plan if world.tensor_parallel else {}
    patterns = {r"(.*\.)?" + re.escape(key).replace(r"\*", r"\d+"): style for key, style in plan.items() if "*" in key}
    modules = text_part(trunk).named_modules()  # Towers stay whole, so that a rank can run them alone.
    return {module: style for name, module in modules for key, style in patterns.items() if re.fullmatch(key, name)}


def _shard_linear(linear: nn.Module, style: str, world: World) -> None:
    from torch.distributed.tensor import Replicate, parallel

    plans = {
        "colwise": parallel.ColwiseParallel(),
        "rowwise": parallel.RowwiseParallel(),
        "colwise_gather_output": parallel.ColwiseParallel(output_layouts=Replicate()),
        "rowwise_split_input": parallel.RowwiseParallel(input_layouts=Replicate()),
    }
    parallel.parallelize_module(linear, world.mesh["tensor"], plans[style], src_data_rank=None)


def _sum_gradients(module: nn.Module, world: World) -> set[nn.Parameter]:
    def all_reduce(gradient: Tensor) -> Tensor:
        gradient = gradient.clone()
        distributed.all_reduce(gradient, group=world.mesh.get_group("tensor"))
        return gradient

    for weight in module.parameters():
        if weight.requires_grad:
            weight.register_hook(all_reduce)
    return set(module.parameters())


def _reinit_buffers(network: Any, stored_dtype: torch.dtype, dtype: torch.dtype) -> None:
    """Recompute constants, such as Gemma's embedding scale, that were rounded to the checkpoint's dtype."""
    if stored_dtype == dtype:
        return
    for module in network.modules():
        buffers = {name: module._buffers[name] for name in module._non_persistent_buffers_set}
        if names := [name for name, buffer in buffers.items() if getattr(buffer, "dtype", None) == stored_dtype]:
            module._buffers.update({name: buffers[name].to(dtype) for name in names})
            network._init_weights(module)
