"""Writes the files by which sentence-transformers describes an embedder."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from regraft.core.files import write_json
from regraft.inputs.text import split_prompt
from regraft.models.embedders.sentence_format import POOLING_NAMES, Description
from regraft.models.embedders.stages import Dense, Normalize, Stage, projection
from regraft.models.embedders.token_formats import MLM_MODULES, MODEL_TYPES, MODULES, PYLATE_MODULES, SPLADE_POOLING


class Module(NamedTuple):
    kind: str
    config: dict[str, Any]
    weights: dict[str, Tensor]


def write(
    folder: Path, described: Description, stages: Sequence[Stage], width: int, whole_width: int
) -> list[dict[str, str]]:
    """Write the files for a backbone of `width`, and stages that give `whole_width`. Returns where `stages` went."""
    settings = described.settings
    if settings["pooling"] in MODEL_TYPES:
        return _write_by_token(folder, described, stages)
    parts = settings["pooling"].replace("cls_", "cls+").split("+")
    before = [_averaging(settings["pooling"], width)] if "cls_" in settings["pooling"] else []
    after: list[Stage] = [projection(torch.eye(settings["dimensions"], whole_width))] if settings["dimensions"] else []
    # For a cosine our vectors have unit length, so they must there too.
    if settings["similarity"] == "cosine" and (after or not (stages and isinstance(stages[-1], Normalize))):
        after.append(Normalize({}))
    pooling = Module("Pooling", _pooling_config(parts, width, described.pool_prompt), {})
    modules = [pooling, *(_module(stage) for stage in (*before, *stages, *after))]
    written = _write_modules(folder, modules, "sentence_transformers.models.{}".format)
    _write_configs(folder, described, {}, {"truncate_dim": settings["dimensions"]} if settings["dimensions"] else {})
    return written[1 + len(before) :][: len(stages)]


def _write_by_token(folder: Path, described: Description, stages: Sequence[Stage]) -> list[dict[str, str]]:
    pooling, reading = described.settings["pooling"], described.reading
    if pooling == "splade" and described.form == "mlm":
        _write_modules(folder, [Module("SpladePooling", SPLADE_POOLING, {})], MLM_MODULES.__getitem__)
        _write_configs(folder, described, {}, {"model_type": MODEL_TYPES[pooling]})
        return []
    if pooling == "tokens" and described.form == "pylate" and described.settings["similarity"] == "maxsim":
        return _write_for_pylate(folder, described, stages)
    if pooling == "splade":
        modules, transformer = [Module("SpladePooling", SPLADE_POOLING, {})], {"transformer_task": "fill-mask"}
    else:
        names = dict.fromkeys(("module_input_name", "module_output_name"), "token_embeddings")
        mask = {"skiplist_words": reading["skipped"], "skiplist_tasks": reading["skipping_roles"]}
        modules = [*(_module(stage, **names) for stage in stages), Module("MultiVectorMask", mask, {})]
        transformer = {"query_expansion": reading["expansion"]}
    written = _write_modules(folder, modules, MODULES.__getitem__)
    _write_configs(folder, described, transformer, {"model_type": MODEL_TYPES[pooling]})
    return written[: len(stages)]


def _write_for_pylate(folder: Path, described: Description, stages: Sequence[Stage]) -> list[dict[str, str]]:
    """PyLate has no module for the last stage, since it always normalizes."""
    reading, settings, expansion = described.reading, described.settings, described.reading["expansion"]
    written = _write_modules(folder, [_module(stage) for stage in stages[:-1]], PYLATE_MODULES.__getitem__)
    general = {
        "query_length": described.lengths.get("query"),
        "document_length": settings["max_length"],
        "do_query_expansion": expansion is not None,
        "attend_to_expansion_tokens": bool(expansion and expansion["attend"]),
        "skiplist_words": reading["skipped"],
    }
    prompts = {role: split_prompt(prompt)[0] for role, prompt in settings["prompts"].items()}
    for role, prompt in prompts.items():
        general[f"{role}_prefix"] = marker = next(filter(prompt.startswith, reading["markers"]), "")
        prompts[role] = prompt.removeprefix(marker)
    as_pylate = replace(described, lengths={}, settings=settings | {"prompts": prompts, "similarity": "MaxSim"})
    _write_configs(folder, as_pylate, {}, general)
    return [*written, {"type": "Normalize", "path": "Normalize"}]


def _module(stage: Stage, **config: str) -> Module:
    return Module(type(stage).__name__, stage.config | config, stage.state_dict())


def _write_modules(folder: Path, modules: Sequence[Module], class_of: Callable[[str], str]) -> list[dict[str, str]]:
    """Those that follow the Transformer. Returns each one's `type` and `path`."""
    written = [{"type": "Transformer", "path": ""}]
    for kind, config, weights in modules:
        written.append({"type": kind, "path": (path := f"{len(written)}_{kind}")})
        (folder / path).mkdir()
        if config:
            write_json(folder / path / "config.json", config)
        if weights:
            save_file(weights, folder / path / "model.safetensors")
    listed = [
        {"idx": i, "name": str(i), "path": own["path"], "type": class_of(own["type"])} for i, own in enumerate(written)
    ]
    write_json(folder / "modules.json", listed)
    return written[1:]


def _write_configs(folder: Path, described: Description, transformer: dict[str, Any], general: dict[str, Any]) -> None:
    settings = described.settings
    limits = {"max_seq_length": settings["max_length"], "do_lower_case": described.lowercase}
    limits |= {f"{role}_length": limit for role, limit in described.lengths.items()}
    write_json(folder / "sentence_bert_config.json", limits | transformer)
    prompts = described.named_prompts | {role: split_prompt(prompt)[0] for role, prompt in settings["prompts"].items()}
    name = described.default_name
    if prompts.get(name, "") != described.default_prompt:
        prompts[name := "default"] = described.default_prompt
    usual = {"prompts": prompts, "default_prompt_name": name, "similarity_fn_name": settings["similarity"]}
    write_json(folder / "config_sentence_transformers.json", usual | general)


def _pooling_config(parts: list[str], width: int, pool_prompt: bool) -> dict[str, Any]:
    config: dict[str, Any] = {"word_embedding_dimension": width}
    if not pool_prompt:  # Older releases refuse the key.
        config["include_prompt"] = False
    # The flags are what every release and inference server reads, but they fix the order of the parts.
    if parts == [ours for ours, _, _ in POOLING_NAMES if ours in parts]:
        return config | {flag: ours in parts for ours, _, flag in POOLING_NAMES}
    names = {ours: theirs for ours, theirs, _ in POOLING_NAMES}
    return config | {"pooling_mode": [names[part] for part in parts]}


def _averaging(pooling: str, width: int) -> Dense:
    """`cls_mean` and `cls_max` have no name there, but are two poolings side by side, then a fixed dense layer."""
    same = torch.eye(width)
    blocks = [torch.cat([same, same], 1) / 2 if "cls_" in part else same for part in pooling.split("+")]
    return projection(torch.block_diag(*blocks))
