"""Writes the files by which sentence-transformers describes an embedder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from regraft.backbone.sentence_format import POOLING_NAMES, Description
from regraft.backbone.stages import Dense, Normalize, Stage
from regraft.backbone.text.encoder import split_prompt
from regraft.files import write_json


def write(
    folder: Path, described: Description, stages: Sequence[Stage], width: int, whole_width: int
) -> list[dict[str, str]]:
    """Write the files for a backbone of `width`, and stages that give `whole_width`. Returns where `stages` went."""
    settings = described.settings
    parts = settings["pooling"].replace("cls_", "cls+").split("+")
    before = [_averaging(settings["pooling"], width)] if "cls_" in settings["pooling"] else []
    after: list[Stage] = [_fixed(torch.eye(settings["dimensions"], whole_width))] if settings["dimensions"] else []
    # For a cosine our vectors have unit length, so they must there too.
    if settings["similarity"] == "cosine" and (after or not (stages and isinstance(stages[-1], Normalize))):
        after.append(Normalize({}))
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}]
    for stage in (*before, *stages, *after):
        path = f"{len(modules)}_{type(stage).__name__}"
        modules.append({"type": type(stage).__name__, "path": path})
        (folder / path).mkdir()
        if stage.config:
            write_json(folder / path / "config.json", stage.config)
        if stage.state_dict():
            save_file(stage.state_dict(), folder / path / "model.safetensors")
    listed = [
        {"idx": i, "name": str(i), "path": module["path"], "type": f"sentence_transformers.models.{module['type']}"}
        for i, module in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling/config.json", _pooling_config(parts, width, described.pool_prompt))
    transformer = {"max_seq_length": settings["max_length"], "do_lower_case": described.lowercase}
    transformer |= {f"{role}_length": limit for role, limit in described.lengths.items()}
    write_json(folder / "sentence_bert_config.json", transformer)
    prompts = described.named_prompts | {role: split_prompt(prompt)[0] for role, prompt in settings["prompts"].items()}
    name = described.default_name
    if prompts.get(name, "") != described.default_prompt:
        prompts[name := "default"] = described.default_prompt
    general = {"prompts": prompts, "default_prompt_name": name, "similarity_fn_name": settings["similarity"]}
    general |= {"truncate_dim": settings["dimensions"]} if settings["dimensions"] else {}
    write_json(folder / "config_sentence_transformers.json", general)
    return modules[2 + len(before) :][: len(stages)]


def _pooling_config(parts: list[str], width: int, pool_prompt: bool) -> dict[str, Any]:
    config: dict[str, Any] = {"word_embedding_dimension": width, "include_prompt": pool_prompt}
    # The flags are what every release and inference server reads, but they fix the order of the parts.
    if parts == [ours for ours, _, _ in POOLING_NAMES if ours in parts]:
        return config | {flag: ours in parts for ours, _, flag in POOLING_NAMES}
    names = {ours: theirs for ours, theirs, _ in POOLING_NAMES}
    return config | {"pooling_mode": [names[part] for part in parts]}


def _averaging(pooling: str, width: int) -> Dense:
    """`cls_mean` and `cls_max` have no name there, but are two poolings side by side, then a fixed dense layer."""
    same = torch.eye(width)
    blocks = [torch.cat([same, same], 1) / 2 if "cls_" in part else same for part in pooling.split("+")]
    return _fixed(torch.block_diag(*blocks))


def _fixed(weight: Tensor) -> Dense:
    sizes = {"in_features": weight.shape[1], "out_features": weight.shape[0]}
    with torch.random.fork_rng([]):
        dense = Dense(sizes | {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"})
    dense.linear.weight.data = weight
    return dense
