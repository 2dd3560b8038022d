"""Attaches a saved LoRA adapter, whichever class of the model it was trained under."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import peft
import torch
from torch import Tensor, nn

from regraft.core.errors import ModelError, summarize
from regraft.models.adapters.experts import expert_weights
from regraft.models.adapters.lora import peft_task
from regraft.models.loading.network import refuse_missing, text_part, trunk_of
from regraft.models.loading.source import PEFT_PREFIX, Source


def attach_saved(network: Any, source: Source, new_rows: int = 0) -> tuple[Any, set[str], set[str]]:
    """Returns PEFT's view of the network, the names of the adapter's weights, and those that found no place.

    `new_rows` were added to the embeddings after the adapter was saved.
    """
    if source.adapter.get("peft_type") != "LORA":
        raise ModelError(f"{source.name} is a {source.adapter.get('peft_type')} adapter. Only LoRA's kinds are read.")
    values, tensors = _fit(network, source)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PEFT only warns of missing weights; we refuse them below.
            adapted = peft.get_peft_model(network, peft.PeftConfig.from_peft_type(**values))
            needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            # PEFT fuses the weights of adapters that have a layer for each expert, so those are judged afterwards.
            missing = {name.removeprefix(PEFT_PREFIX) for name in needed} - tensors.keys()
            refuse_missing(source, {name for name in missing if not re.search(r"\.experts\.(base_layer|lora_)", name)})
            for name, tensor in tensors.items() if new_rows else ():
                grown = needed.get(PEFT_PREFIX + name, tensor)
                if "lora_" not in name and len(grown) == len(tensor) + new_rows:
                    tensors = tensors | {name: torch.cat([tensor.to(grown), grown[len(tensor) :]])}
            report = peft.set_peft_model_state_dict(adapted, {PEFT_PREFIX + name: own for name, own in tensors.items()})
            refuse_missing(source, {name for name in report.missing_keys if ".experts." in name and ".lora_" in name})
    except (ValueError, RuntimeError, KeyError, TypeError) as error:
        raise ModelError(f"The adapter {source.name} does not fit its base model: {summarize(error)}") from error
    return adapted, set(tensors), {name.removeprefix(PEFT_PREFIX) for name in report.unexpected_keys}


def _fit(network: Any, source: Source) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """An adapter's config and weights, renamed where it was trained under another head than `network` has."""
    # Any other initialisation would be computed from the base, and some would change it.
    values = source.adapter | {"inference_mode": False, "init_lora_weights": True}
    if str(source.adapter.get("init_lora_weights")).lower().startswith(("pissa", "olora", "loftq", "corda")):
        values["init_lora_weights"] = source.adapter["init_lora_weights"]  # These were trained on the changed base.
    values, tensors = _across_towers(network, values, source.adapter_tensors)
    prefix = f"{network.base_model_prefix}."
    if source.manifest and "experts" not in source.manifest and any(expert_weights(network)):  # The first release's.
        values |= {"target_modules": _targets_in(network, tensors, [])["target_modules"] or values["target_modules"]}
    had_head = any(name.startswith((prefix, "lm_head.", "embed_out.")) for name in tensors)
    has_head = network.base_model is not network
    if had_head == has_head and (not has_head or values.get("task_type") == peft_task(network)):
        return values | {"task_type": peft_task(network)}, tensors
    renamed = {
        prefix * has_head + name.removeprefix(prefix * had_head): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix * had_head)
    }
    renamed = {name: tensor for name, tensor in renamed.items() if ".pooler." not in f".{name}" or "lora_" in name}
    listed: list[str] = source.adapter.get("modules_to_save") or []
    whole = [module for module in listed if any(f".{module}." in f".{name}" for name in renamed)]
    tokens = values.get("trainable_token_indices")
    return values | {
        "task_type": None,
        **_targets_in(network, renamed, [own.removeprefix(prefix) for own in values.get("target_parameters") or ()]),
        "modules_to_save": whole or None,
        "trainable_token_indices": next(iter(tokens.values())) if isinstance(tokens, dict) else tokens,
    }, renamed


def _across_towers(
    network: Any, values: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A vision-language checkpoint has a class with its towers and one without. Their layers' names differ."""
    paths = {module: name for name, module in network.named_modules()}
    text = paths.get(text_part(trunk_of(network)), "")
    theirs = re.compile(r"^(model\.)?(language_model\.)?(model\.)?(?=layers\.|embed_tokens\.|norm\.)")
    starts = {found[0] for name in tensors if (found := theirs.match(name))}
    if "language_model" not in text + "".join(starts) or starts == {f"{text}."}:
        return values, tensors
    renamed = {theirs.sub(f"{text}." * bool(text), name): own for name, own in tensors.items()}
    renamed = {name: own for name, own in renamed.items() if not re.search(r"vis(ual|ion)|audio|modal", name)}
    weights = [theirs.sub("", own) for own in values.get("target_parameters") or ()]
    tokens = values.get("trainable_token_indices")
    tokens = {name.rpartition(".")[2]: own for name, own in tokens.items()} if isinstance(tokens, dict) else tokens
    whole = [theirs.sub("", f"{own}.")[:-1] for own in values.get("modules_to_save") or ()] or None
    return values | _targets_in(network, renamed, weights) | {
        "trainable_token_indices": tokens,
        "modules_to_save": whole,
    }, renamed


def _targets_in(network: Any, tensors: Iterable[str], weights: list[str]) -> dict[str, Any]:
    """The part of a config that adapts just what `tensors` are for."""
    adapted = {match[1] for name in tensors if (match := re.match(r"(.+)\.lora_(embedding_)?A\b", name))}
    layers = {name for name, module in network.named_modules() if hasattr(module, "weight")}
    layers -= {name for name in layers for own in weights if f".{name}.weight".endswith(f".{own}")}
    unset = dict.fromkeys(("layers_to_transform", "layers_pattern", "exclude_modules"))
    return {"target_modules": sorted(adapted & layers), "target_parameters": weights or None, **unset}


def untie(network: Any, source: Source) -> None:
    """Before an adapter is merged that changes tied embeddings on one side, they become two matrices."""
    inputs, outputs = network.get_input_embeddings(), network.get_output_embeddings()
    if outputs is None or outputs.weight is not inputs.weight or source.adapter.get("ensure_weight_tying"):
        return
    ends = {name.rpartition(".")[2] for name, module in network.named_modules() if module in (inputs, outputs)}
    changed = [name.partition(".lora_")[0] for name in source.adapter_tensors if ".lora_" in name]
    if ends & {name.rpartition(".")[2] for name in (*changed, *(source.adapter.get("modules_to_save") or ()))}:
        outputs.weight = nn.Parameter(outputs.weight.detach().clone())
        network.config.tie_word_embeddings = network.config.get_text_config().tie_word_embeddings = False


def merge(adapted: Any, source: Source) -> None:
    if source.adapter.get("layer_replication"):
        raise ModelError(f"The adapter {source.name} has layer_replication, so it cannot be merged into its base.")
    try:
        adapted.merge_and_unload().requires_grad_(True)
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"The adapter {source.name} cannot be merged: {summarize(error)}") from error
