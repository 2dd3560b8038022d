"""LoRA through PEFT: attaching a fresh adapter, and the settings in force. PEFT changes the network in place."""

import copy
from collections.abc import Iterable
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from regraft.core.errors import SettingsError, summarize
from regraft.core.progress import log
from regraft.engine.parallel.world import is_sharded
from regraft.models.adapters.experts import FUSED, expert_weights
from regraft.models.adapters.quantize import linear_layers
from regraft.models.loading.network import head_names, text_part, trunk_of
from regraft.models.loading.source import Source
from regraft.models.settings import AdapterSettings

ALL_LINEAR = "all-linear"


def peft_task(network: Any) -> str | None:
    if type(network).__name__.endswith("ForSequenceClassification"):
        return "SEQ_CLS"
    return "CAUSAL_LM" if network.can_generate() else None


def attach_fresh(
    network: Any, settings: AdapterSettings, token_ids: list[int], blank_ids: list[int], experts: bool
) -> Any:
    """Returns PEFT's view of the network."""
    config = _fresh_config(network, settings, token_ids, blank_ids, experts)
    paths = {*config.target_modules}
    try:
        adapted = peft.get_peft_model(network, config)
    except (ValueError, TypeError) as error:
        raise SettingsError(f"adapter.targets: PEFT cannot adapt this model so: {summarize(error)}") from error
    # PEFT shortens them, and on loading would take a dense `up_proj` for the experts'.
    if any(expert_weights(network)):
        adapted.peft_config["default"].target_modules = paths
    return adapted


def _expert_targets(network: Any, trunk: Any, settings: AdapterSettings) -> dict[str, list[str]]:
    """For each name that is asked for and is a projection of experts, the weights' paths."""
    inside = {*trunk.modules()}
    paths = [f"{path}.{name}" for path, module, name in expert_weights(network) if module in inside]
    found = {}
    for name in settings.targets or [ALL_LINEAR]:
        parent, dot, last = name.rpartition(".")
        endings = (f".{name}", f".{parent}{dot}{FUSED.get(last, last)}")
        found[name] = [own for own in paths if name == ALL_LINEAR or own.endswith(endings) or f".{name}." in own]
    if any(found.values()) and (settings.dropout or settings.kind == "dora"):
        log.warning("PEFT has neither DoRA nor dropout for a mixture's experts, so those are not adapted.")
        return {}
    return {name: own for name, own in found.items() if own}


def _fresh_config(
    network: Any, settings: AdapterSettings, token_ids: list[int], blank_ids: list[int], experts: bool
) -> Any:
    """Adapts the network without its head and towers. A classifier's head and added tokens train whole."""
    trunk = text_part(trunk_of(network))
    of_experts = _expert_targets(network, trunk, settings) if experts else {}
    paths = {module: name for name, module in network.named_modules()}
    linear = {paths[layer]: layer for _, layer in linear_layers(trunk)}
    ends = [paths[own] for own in (network.get_input_embeddings(), network.get_output_embeddings()) if own is not None]
    heads = head_names(network) if peft_task(network) == "SEQ_CLS" else []
    weighted = [name for module, name in paths.items() if name and next(module.parameters(), None) is not None]
    whole = [name for name in _named(settings.modules_to_save or (), weighted, "modules_to_save") if name not in heads]
    for name in whole:
        if any(is_sharded(own) or type(own) is not nn.Parameter for own in network.get_submodule(name).parameters()):
            raise SettingsError(f"adapter.modules_to_save: {name} is sharded or quantized, so it cannot train whole.")
    asked = settings.targets or [ALL_LINEAR]
    named = [own for own in asked if own != ALL_LINEAR]
    named = [own for own in named if own not in of_experts or any(path.endswith(f".{own}") for path in linear)]
    names = _named(named, [*linear, *ends], "targets")
    names = sorted({*names, *(linear if ALL_LINEAR in asked else ())})
    names, weights = (
        [name for name in sorted(group) if not any(f"{name}.".startswith(f"{own}.") for own in whole)]
        for group in (names, set().union(*of_experts.values()))
    )
    if not (linear or whole or names):
        raise SettingsError(f"A {network.config.model_type} model has no plain linear layer to adapt. Train it whole.")
    if not (names or weights):
        raise SettingsError("adapter.modules_to_save holds every layer of adapter.targets, so none is left to adapt.")
    token_ids = _rows_to_train(token_ids, blank_ids, {*ends} & {*names})
    tied = len({network.get_submodule(name).weight for name in ends}) == 1
    tokens = token_ids if tied and not {*ends} & {*whole} else {name: token_ids for name in ends if name not in whole}
    return peft.LoraConfig(
        task_type=peft_task(network),
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        use_dora=settings.kind == "dora",
        use_rslora=settings.kind == "rslora",
        target_modules=names,
        target_parameters=weights or None,
        modules_to_save=[*heads, *whole] or None,
        trainable_token_indices=(tokens or None) if token_ids else None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear.values()),
    )


def _rows_to_train(new_ids: list[int], blank_ids: list[int], adapted_embeddings: set[str]) -> list[int]:
    """LoRA on the embeddings reaches the blank rows by itself, and PEFT cannot train single rows beside it."""
    if new_ids and adapted_embeddings:
        raise SettingsError(
            f"With model.new_tokens, {min(adapted_embeddings)} cannot be adapted. Name it in adapter.modules_to_save."
        )
    return [] if adapted_embeddings else sorted({*new_ids, *blank_ids})


def with_token_rows(adapted: Any, new_ids: list[int], blank_ids: list[int]) -> Any:
    """The same adapter, which also trains these tokens' rows. Its outputs do not change."""
    network, config = adapted.get_base_model(), copy.deepcopy(adapted.peft_config["default"])
    layers = network.get_input_embeddings(), network.get_output_embeddings()
    paths = {module: name for name, module in network.named_modules()}
    ends = {paths[layer]: layer for layer in layers if layer is not None}
    token_ids = _rows_to_train(new_ids, blank_ids, {name for name in ends if isinstance(ends[name], LoraLayer)})
    present = config.trainable_token_indices or {}
    if isinstance(present, list):
        present = {paths[layers[0]]: present}
    rows = {}
    for name in (name for name in ends if not isinstance(ends[name], ModulesToSaveWrapper)):
        earlier: list[int] = next((ids for ending, ids in present.items() if f".{name}".endswith(f".{ending}")), [])
        rows[name] = list(dict.fromkeys([*earlier, *token_ids]))
    if len(rows) == 2 and len({_embedding_weight(layer) for layer in ends.values()}) == 1:
        del rows[paths[layers[1]]]  # PEFT ties its rows to the input's.
    if not token_ids or sum(map(len, rows.values())) == sum(map(len, present.values())):
        return adapted

    trained = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    trained = {
        name: (tensor.full_tensor() if is_sharded(tensor) else tensor).clone() for name, tensor in trained.items()
    }
    initialisation, targets = config.init_lora_weights, config.target_modules
    config.trainable_token_indices, config.init_lora_weights = rows, True  # Some initialisations change the base.
    adapted.unload()
    grown = peft.get_peft_model(network, config)
    config.init_lora_weights, config.target_modules = initialisation, targets
    weights = peft.get_peft_model_state_dict(grown, save_embedding_layers=False)
    for name, tensor in trained.items():
        weights[name] = torch.cat([tensor, weights[name][len(tensor) :]])
    peft.set_peft_model_state_dict(grown, weights)
    return grown


def _embedding_weight(layer: Any) -> Any:
    return (layer.token_adapter.get_base_layer() if hasattr(layer, "token_adapter") else layer).weight


def differs(asked: AdapterSettings, saved: Source) -> bool:
    """Whether `asked` is for another shape of adapter than the saved one."""
    config, targets = saved.adapter, saved.manifest.get("adapter_targets") or [ALL_LINEAR]
    kind = "dora" if config.get("use_dora") else "rslora" if config.get("use_rslora") else "lora"
    pairs = (asked.kind, kind), (asked.rank, config.get("r")), (asked.alpha, config.get("lora_alpha"))
    if any(given is not None and given != present for given, present in pairs):
        return True
    known = [_last_names(config.get("target_modules")), _last_names(targets) if saved.manifest else set()]
    if asked.targets and _last_names(asked.targets) not in known:
        return True
    whole, present = _last_names(asked.modules_to_save), _last_names(config.get("modules_to_save"))
    # A classifier's head is among them unasked.
    return bool(whole) and not (whole <= present if config.get("task_type") == "SEQ_CLS" else whole == present)


def _last_names(paths: Iterable[str] | None) -> set[str]:
    return {path.rpartition(".")[2] for path in ([paths] if isinstance(paths, str) else paths or ())}


def _named(asked: Iterable[str], known: list[str], key: str) -> list[str]:
    """The paths that end in one of the names."""
    found = []
    for name in asked:
        if not (own := [path for path in known if f".{path}".endswith(f".{name}")]):
            names = ", ".join(sorted({path.rpartition(".")[2] for path in known if not path[-1].isdigit()}))
            what = "linear layer" if key == "targets" else "module"
            raise SettingsError(f"adapter.{key}: there is no {what} {name!r}. The model has: {names}.")
        found += own
    return list(dict.fromkeys(found))


def set_dropout(adapted: Any, rate: float) -> None:
    adapted.peft_config["default"].lora_dropout = rate
    for module in list(adapted.modules()):
        if "default" in getattr(module, "lora_dropout", ()):
            module.lora_dropout["default"] = (nn.Dropout(rate) if rate else nn.Identity()).train(module.training)


def resolve(asked: AdapterSettings, adapted: Any | None, recorded_targets: list[str] | None) -> AdapterSettings:
    """The settings in force: a present adapter's, which `asked` may not contradict, or `asked` with defaults."""
    given = asked.model_dump(exclude_none=True)
    if adapted is None:
        if asked.rank is None:
            if given:
                raise SettingsError(f"adapter.{next(iter(given))} has no effect without adapter.rank.")
            return asked
        return AdapterSettings(**{"kind": "lora", "alpha": 2 * asked.rank, "dropout": 0.0} | given)
    config = adapted.peft_config["default"]
    heads = (*head_names(adapted.get_base_model()), "classifier", "score") if config.task_type == "SEQ_CLS" else ()
    present = AdapterSettings(
        kind="dora" if config.use_dora else "rslora" if config.use_rslora else "lora",
        rank=config.r,
        alpha=config.lora_alpha,
        dropout=config.lora_dropout,
        targets=recorded_targets,
        modules_to_save=[own for own in config.modules_to_save or () if own not in heads] or None,
    )
    if asked.targets and _last_names(asked.targets) in (
        _last_names(config.target_modules),
        _last_names(recorded_targets or [ALL_LINEAR]),
    ):
        del given["targets"]
    if asked.modules_to_save and _last_names(asked.modules_to_save) - {*heads} <= _last_names(present.modules_to_save):
        del given["modules_to_save"]
    present = present.updated({"dropout": given.get("dropout", present.dropout)})  # It is no part of the weights.
    for key, value in given.items():
        if value != getattr(present, key):
            raise SettingsError(
                f"adapter.{key}={value} conflicts with the model's own adapter, which has {getattr(present, key)}. "
                "Leave it out to go on training that adapter, or give it when the model is loaded for training."
            )
    return present
