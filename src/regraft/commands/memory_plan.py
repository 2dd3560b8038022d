"""What a run will take on each device, from its models' configs alone, and what to change if that does not fit."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

from regraft.core.errors import ModelError, summarize
from regraft.engine.budgets import LOGIT_BYTES, budgets_within, token_costs
from regraft.engine.devices import choose_device, default_max_tokens, default_precision
from regraft.engine.engine import CPU_PASS
from regraft.engine.logits.logprobs import LOGITS_AT_ONCE
from regraft.engine.parallel.sharding import can_shard_embeddings
from regraft.generation.sampler import CACHED_PER_TRAINED, FOLDED_SHARE
from regraft.models.adapters.lora import ALL_LINEAR
from regraft.models.adapters.quantize import published_quantization
from regraft.models.by_name import locate
from regraft.models.loading.network import (
    language_class,
    load_config,
    quiet_transformers,
    text_part,
    trunk_class,
    trunk_of,
)
from regraft.models.settings import ModelSettings
from regraft.tasks.registry import find_task

GB = 1e9
USUAL_LENGTH = 1024  # Tokens in an example, if `model.max_length` is not set.
LIBRARIES = {False: 0.5 * GB, True: 1 * GB}  # On a CPU, and on a GPU.
MOMENT_BYTES = {"adamw": 8, "adamw8bit": 2, "muon": 4}
QUANTIZED_BYTES = {"nf4": 0.5 + 4 / 64, "int8": 1}
ONE_SEQUENCE = ("sft", "distill", "ppo", "grpo")  # The other tasks' examples are at least two.
# In the order of what they cost the result.
CHANGES: list[dict[str, Any]] = [
    {"train.recompute": True},
    {"train.optimizer": "adamw8bit"},
    {"adapter.rank": 16},
    {"adapter.rank": 16, "train.recompute": True},
    {"adapter.rank": 16, "train.recompute": True, "model.quantize": "nf4"},
    *({"parallel.strategy": "fsdp", "parallel.workers": count} for count in (2, 4, 8, 16, 32, 64)),
]


class Device(NamedTuple):
    is_gpu: bool
    memory: float  # In bytes. Processes on a CPU share it.
    precision: str


class Sizes(NamedTuple):
    """Counts of weights."""

    config: Any
    matrices: list[tuple[str, int, int]]  # Of the layers: each one's name, its size, and LoRA's size for a rank of 1.
    others: int  # Embeddings, heads and norms, which are not quantized.
    looked_up: int  # Those of them that FSDP shards, unless there is an adapter.

    @property
    def total(self) -> int:
        return self.others + sum(size for _, size, _ in self.matrices)


def this_device(name: str, gpu_memory: float | None) -> Device:
    """With `gpu_memory`, in GB, a GPU that is somewhere else."""
    if gpu_memory:
        return Device(True, gpu_memory * GB, "bf16")
    device = choose_device(name)
    is_gpu = device.type == "cuda"
    memory = torch.cuda.get_device_properties(device).total_memory if is_gpu else psutil.virtual_memory().total
    return Device(is_gpu, memory, default_precision(device))


def describe_plan(recipe: Any, device: Device) -> Iterator[str]:
    parts = plan(recipe, device)
    length = _length(
        recipe, load_config(locate(recipe.model.name, recipe.model.revision), recipe.model).get_text_config()
    )
    yield f"Memory for each {'GPU' if device.is_gpu else 'process'}, estimated for sequences of {length:,} tokens:"
    yield from (f"  {name:<28}{size / GB:8.2f} GB" for name, size in parts.items() if size)
    verdict = "That fits." if fits(recipe, device) else "That does not fit."
    yield f"  {'at most':<28}{peak(parts) / GB:8.2f} GB, of {_room(recipe, device) / GB:.3g}. {verdict}"
    if not fits(recipe, device):
        helping = [own for own in CHANGES if _is_possible(recipe, own, device) and fits(recipe.updated(own), device)]
        found = [own for own in helping if not any(other.items() < own.items() for other in helping)]
        found = [own for own in found if "parallel.workers" not in own] + [o for o in found if "parallel.workers" in o][
            :1
        ]
        for change in found:
            yield "It would with " + " ".join(f"{key}={str(value).lower()}" for key, value in change.items())
        if not found:
            yield "No one change would do. Lower model.max_length, or take a smaller model."


def fits(recipe: Any, device: Device) -> bool:
    return peak(plan(recipe, device)) <= _room(recipe, device)


def peak(parts: dict[str, float]) -> float:
    """Sampling and the update take turns."""
    update, sampling = parts["gradients"] + parts["activations"], parts["cache"] + parts["weights for sampling"]
    return sum(parts.values()) - min(update, sampling)


def plan(recipe: Any, device: Device) -> dict[str, float]:
    """Bytes, by what they are for. Every sequence is taken to be as long as it may be."""
    task, train, parallel = find_task(recipe.task), recipe.train, recipe.parallel
    is_half = (device.precision if train.precision == "auto" else train.precision) != "fp32"
    workers, number = parallel.workers or 1, 2 if is_half else 4
    shards: int = workers // parallel.sequence if parallel.strategy == "fsdp" else parallel.tensor
    fsdp_size: int = workers // parallel.group if parallel.strategy == "fsdp" else 1
    is_policy, trust = task.model_type.kind == "policy", recipe.model.trust_remote_code
    own, source = (
        _sizes(recipe.model.name, recipe.model.revision, is_policy, trust),
        locate(recipe.model.name, recipe.model.revision),
    )
    rank = recipe.adapter.rank or source.adapter.get("r")
    quantized = QUANTIZED_BYTES.get(recipe.model.quantize or published_quantization(own.config) or "", number)

    def outside(sizes: Sizes) -> float:
        return sizes.others - sizes.looked_up * (not rank) * (1 - 1 / fsdp_size)

    def frozen(sizes: Sizes, matrix_bytes: float = number) -> float:
        return (sizes.total - sizes.others) * matrix_bytes / shards + outside(sizes) * number

    def trained(sizes: Sizes) -> float:
        """How many weights."""
        if not rank:
            return (sizes.total - sizes.others) / shards + outside(sizes)
        names = recipe.adapter.targets or [ALL_LINEAR]
        chosen = re.compile(".*" if ALL_LINEAR in names else rf"(.*\.)?({'|'.join(map(re.escape, names))})(\.weight)?")
        return int(rank) * sum(narrow for name, _, narrow in sizes.matrices if chosen.fullmatch(name))

    learning = trained(own)
    parts = {"libraries": LIBRARIES[device.is_gpu], "weights": 4 * learning + (frozen(own, quantized) if rank else 0)}
    for role, (name, is_trained, writes) in task.companions(recipe).items():
        sizes = _sizes(name or recipe.model.name, None if name else recipe.model.revision, writes, trust)
        learning += trained(sizes) * is_trained
        if name is None and rank:  # On the model's own frozen weights, unless those are sharded.
            base = frozen(sizes) - sizes.others * number if shards > 1 else 0
        else:
            base = frozen(sizes) if rank or (name and not is_trained) else 4 * trained(sizes) * (not is_trained)
        parts[f"weights of the {role}"] = base + 4 * trained(sizes) * is_trained
    others_moments = (own.others - own.looked_up) * (not rank) * (1 - 1 / fsdp_size)  # Of tables that stay whole.
    parts |= {"optimizer": MOMENT_BYTES[train.optimizer] * (learning - others_moments), "gradients": 4 * learning}
    return parts | _for_tokens(recipe, device, own, is_half, shards, sum(parts.values()), bool(rank))


def _for_tokens(
    recipe: Any, device: Device, sizes: Sizes, is_half: bool, shards: int, taken: float, is_adapted: bool
) -> dict[str, float]:
    train, parallel, config = recipe.train, recipe.parallel, sizes.config.get_text_config()
    costs, rollout = (
        token_costs(config, is_half, train.recompute, not device.is_gpu and shards == 1),
        getattr(recipe, "rollout", None),
    )
    free, depth = max(_room(recipe, device) - taken, 0), getattr(config, "num_hidden_layers", 1)
    length = _length(recipe, config)
    if device.is_gpu:
        budget, _, cached, logits = budgets_within(int(free), costs)
    else:
        budget, logits = default_max_tokens(depth * config.hidden_size), LOGITS_AT_ONCE
        cached = (train.max_tokens or budget) * CACHED_PER_TRAINED
    rows = math.ceil(
        train.batch_size * (getattr(rollout, "samples", 1) or 1) * parallel.group / (parallel.workers or 1)
    )
    # One sequence is never split, and an example may be several.
    tokens = max(min(train.max_tokens or budget, rows * length * (1 if recipe.task in ONE_SEQUENCE else 2)), length)
    activations = tokens * costs.training / parallel.group
    if recipe.task == "embed" and not device.is_gpu and 2 * rows * length > tokens:
        # Passes are replayed, by default in small ones, and glibc's heap has holes of about one more.
        activations += min(tokens, train.max_tokens or CPU_PASS) * costs.training / parallel.group
    if find_task(recipe.task).model_type.kind == "policy":
        activations += LOGIT_BYTES * min(logits, tokens * config.vocab_size)
    layers, number = sizes.total - sizes.others, 2 if is_half else 4
    activations += 3 * layers / depth * number * (shards > parallel.tensor)  # Gathered: two layers, and a gradient.
    # Autocast keeps a narrow copy of each trained matrix for the backward pass.
    activations += 2 * layers * (is_half and not is_adapted and shards == 1 and not train.recompute)
    if rollout is None or rollout.server:
        return {"activations": activations, "cache": 0, "weights for sampling": 0}
    copy = sizes.total * number * (shards == 1 and recipe.model.quantize in (None, "none"))
    return {
        "activations": activations,
        "cache": min(cached, rows * length) * costs.kv_cache / parallel.tensor,
        "weights for sampling": copy if not is_half or copy < FOLDED_SHARE * free else 0,
    }


def _length(recipe: Any, config: Any) -> int:
    """A model's own limit would be far more than most data has."""
    limit = getattr(config, "max_position_embeddings", None) or USUAL_LENGTH
    return int(recipe.model.max_length or min(limit, USUAL_LENGTH))


def _room(recipe: Any, device: Device) -> float:
    return device.memory if device.is_gpu else device.memory / (recipe.parallel.workers or 1)


def _is_possible(recipe: Any, change: dict[str, Any], device: Device) -> bool:
    changed = recipe.updated(change)
    is_sharded = changed.parallel.strategy == "fsdp" or changed.parallel.group > 1
    if is_sharded and (
        changed.train.optimizer != "adamw" or (changed.model.quantize == "nf4" and changed.parallel.group > 1)
    ):
        return False
    return "parallel.workers" not in change or (
        device.is_gpu and change["parallel.workers"] >= (recipe.parallel.workers or 1)
    )


def download_size(recipe: Any) -> int:
    """About how many bytes of weights the run's models lack on this machine. Each number is taken to have two."""
    task, trust = find_task(recipe.task), recipe.model.trust_remote_code
    named = {(recipe.model.name, recipe.model.revision)} | {
        (own.name, None) for own in task.companions(recipe).values() if own.name
    }
    missing = [(name, revision) for name, revision in named if not locate(name, revision).lineage[-1].has_weights]
    return sum(2 * _sizes(name, revision, False, trust).total for name, revision in missing)


@quiet_transformers()
def _sizes(name: str, revision: str | None, writes: bool, trust: bool) -> Sizes:
    config = load_config(locate(name, revision), ModelSettings(name=name, trust_remote_code=trust))
    auto = (writes and language_class(config, False)) or trunk_class(config)
    try:
        with torch.device("meta"):
            network = auto.from_config(config, trust_remote_code=trust)
    except Exception as error:  # Any architecture may fail in any way.
        raise ModelError(f"{name} cannot be built from its config: {summarize(error)}") from error
    trunk = text_part(trunk_of(network))
    tables = {own.weight for own in trunk.modules() if isinstance(own, nn.Embedding)}
    matrices = [
        (path, weight.numel(), math.prod(weight.shape[:-2]) * sum(weight.shape[-2:]))
        for path, weight in trunk.named_parameters()
        if weight.ndim > 1 and weight not in tables
    ]
    others = sum(own.numel() for own in network.parameters()) - sum(own[1] for own in matrices)
    return Sizes(
        config, matrices, others, network.get_input_embeddings().weight.numel() if can_shard_embeddings(network) else 0
    )
