"""Reads and writes the files by which sentence-transformers describes an embedder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from regraft.backbone.pooling import check_pooling
from regraft.backbone.source import Source
from regraft.backbone.text.chat import ChatTemplate
from regraft.backbone.text.encoder import split_prompt
from regraft.errors import ModelError, summarize
from regraft.files import write_json
from regraft.progress import log

# Ours, then its name there, then the flag that older releases use, in the order in which they are joined.
POOLING_NAMES = (
    ("cls", "cls", "pooling_mode_cls_token"),
    ("max", "max", "pooling_mode_max_tokens"),
    ("mean", "mean", "pooling_mode_mean_tokens"),
    ("mean_sqrt_length", "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    ("weighted_mean", "weightedmean", "pooling_mode_weightedmean_tokens"),
    ("last", "lasttoken", "pooling_mode_lasttoken"),
)


class Stage(nn.Module):
    """A step after pooling. Its class and parameters are named as in sentence-transformers."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config


class Normalize(Stage):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class LayerNorm(Stage):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, vectors: Tensor) -> Tensor:
        return torch.as_tensor(self.norm(vectors))


class Dropout(Stage):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.dropout(vectors, self.config.get("dropout", 0.2), self.training)


class Dense(Stage):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        inputs, outputs = config["in_features"], config["out_features"]
        path = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, path.rpartition(".")[2], None)
        if not (path.startswith("torch.nn.") and isinstance(activation, type) and issubclass(activation, nn.Module)):
            raise ModelError(f"A dense layer's activation must be one of torch.nn, not {path}.")
        self.linear = nn.Linear(inputs, outputs, bias=config.get("bias", True))
        self.activation_function = activation()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        result: Tensor = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


STAGES: dict[str, type[Stage]] = {stage.__name__: stage for stage in (Dense, Dropout, LayerNorm, Normalize)}


@dataclass
class Description:
    """What a checkpoint says of itself as an embedder."""

    settings: dict[str, Any] = field(default_factory=dict)  # As `model.*` keys.
    stages: list[dict[str, str]] = field(default_factory=list)  # Each with a `type` and a `path`.
    default_prompt: str = ""  # For a text that is given no role.
    pool_prompt: bool = True
    lowercase: bool = False


def describe(source: Source) -> Description:
    modules = source.json("modules.json")
    if not modules or is_cross_encoder(source):
        return _describe_angle(source)
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    foreign = [module["type"] for module in modules if not module["type"].startswith("sentence_transformers.")]
    if foreign or kinds[:2] != ["Transformer", "Pooling"] or not STAGES.keys() >= set(kinds[2:]) or modules[0]["path"]:
        raise ModelError(
            f"{source.name} is made of {', '.join(foreign or kinds)}. Supported are a Transformer at the folder's "
            f"top, then Pooling, then any of {', '.join(STAGES)}."
        )
    pooling = _require(source, f"{modules[1]['path']}/config.json")
    transformer = source.json("sentence_bert_config.json") or {}
    if "message" in transformer.get("modality_config", {}):
        raise ModelError(f"{source.name} puts each text through a chat template, which embedders here do not.")
    general = source.json("config_sentence_transformers.json") or {}
    prompts = {name: prompt for name, prompt in (general.get("prompts") or {}).items() if prompt}
    default = prompts.get(general.get("default_prompt_name"), "")
    document = next((prompts[name] for name in ("document", "passage", "corpus") if name in prompts), default)
    for key in ("truncate_dim", "query_length", "document_length"):
        if value := general.get(key) or transformer.get(key):
            mend = "dimensions" if key == "truncate_dim" else "model.max_length"
            log.warning("%s has %s=%s, which is not applied here. Use %s for that.", source.name, key, value, mend)
    settings = {
        "pooling": _read_pooling(pooling),
        "max_length": length_limit(source),
        "add_eos": False,
        "prompts": {"query": prompts.get("query", default), "document": document},
    }
    stages = [{"type": kind, "path": module["path"]} for kind, module in zip(kinds[2:], modules[2:], strict=True)]
    lowercase = transformer.get("do_lower_case", False)
    return Description(settings, stages, default, pooling.get("include_prompt", True), lowercase)


def length_limit(source: Source) -> int | None:
    """Earlier releases record it in a file of their own, and later ones in the tokenizer's."""
    own = (source.json("sentence_bert_config.json") or {}).get("max_seq_length")
    limit: int | None = own or (source.json("tokenizer_config.json") or {}).get("model_max_length")
    return limit if limit and limit < 1e9 else None


def is_cross_encoder(source: Source) -> bool:
    if (source.json("config_sentence_transformers.json") or {}).get("model_type") == "CrossEncoder":
        return True
    return bool(
        {"sbert_ce_default_activation_function", "sentence_transformers"} & set(source.json("config.json") or ())
    )


def logit_score(source: Source) -> list[int] | None:
    """For a cross-encoder that is a language model: the token that means yes, and any that means no."""
    for module in source.json("modules.json") or ():
        if module["type"].endswith(".LogitScore"):
            config = _require(source, f"{module['path']}/config.json")
            return [config[key] for key in ("true_token_id", "false_token_id") if config.get(key) is not None]
    return None


def pair_template(source: Source, tokenizer: Any) -> str:
    """How a cross-encoder writes a pair: by its chat template and its default prompt, or else as nothing says."""
    others = {module["type"].rpartition(".")[2] for module in source.json("modules.json") or ()}
    if others := others - {"Transformer", "LogitScore"}:
        raise ModelError(f"{source.name} is a cross-encoder with {', '.join(sorted(others))}, which is not supported.")
    transformer = source.json("sentence_bert_config.json") or {}
    general = source.json("config_sentence_transformers.json") or {}
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name"))
    if "message" not in transformer.get("modality_config", {}):
        if prompt:
            raise ModelError(f"{source.name} has a default prompt. Write it into model.template, before {{query}}.")
        return ""
    turns = [("system", prompt), ("query", "{query}"), ("document", "{document}")]
    chat = [{"role": role, "content": content} for role, content in turns if content]
    options = transformer.get("processing_kwargs", {}).get("chat_template", {})
    return ChatTemplate(tokenizer, {}).render(chat, options.get("add_generation_prompt", False))


def angle_config(source: Source) -> dict[str, Any]:
    """What AnglE saves beside a model or an adapter, under its present name or its earlier one."""
    return source.json("angle_config.json") or source.json("angle.config") or {}


def _describe_angle(source: Source) -> Description:
    config = angle_config(source)
    if not config:
        return Description()
    strategy = str(config.get("pooling_strategy") or ("last" if config.get("is_llm") else "cls"))
    try:
        pooling = check_pooling(strategy.replace("cls_avg", "cls_mean"))
    except ValueError as error:
        raise ModelError(f"The pooling that AnglE saved with {source.name} is not supported: {error}") from None
    settings = {"pooling": pooling, "max_length": config.get("max_length"), "add_eos": False}
    return Description(settings | ({"bidirectional": True} if config.get("apply_billm") else {}))


def load_stage(source: Source, kind: str, path: str) -> Stage:
    stage = STAGES[kind]({} if kind == "Normalize" else _require(source, f"{path}/config.json"))
    if stage.state_dict():
        try:
            stage.load_state_dict(source.tensors(f"{path}/model.safetensors", f"{path}/pytorch_model.bin"))
        except RuntimeError as error:
            raise ModelError(f"{source.name}: the weights in {path} do not fit: {summarize(error)}") from error
    return stage


def write(folder: Path, described: Description, stages: Sequence[Stage], width: int) -> list[dict[str, str]]:
    """Write the files for a backbone of `width`. Returns where `stages` went."""
    settings = described.settings
    parts = settings["pooling"].replace("cls_", "cls+").split("+")
    before = [_averaging(settings["pooling"], width)] if "cls_" in settings["pooling"] else []
    # Our vectors have unit length unless asked otherwise, so they must there too.
    after = [] if stages and isinstance(stages[-1], Normalize) else [Normalize({})]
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
    write_json(folder / "sentence_bert_config.json", transformer)
    prompts = {role: split_prompt(prompt)[0] for role, prompt in settings["prompts"].items()}
    default = {"default": described.default_prompt} if described.default_prompt else {}
    general = {"prompts": prompts | default, "default_prompt_name": next(iter(default), None)}
    write_json(folder / "config_sentence_transformers.json", general | {"similarity_fn_name": "cosine"})
    return modules[2 + len(before) :][: len(stages)]


def _read_pooling(config: dict[str, Any]) -> str:
    if "pooling_mode" not in config:
        return "+".join(ours for ours, _, flag in POOLING_NAMES if config.get(flag)) or "mean"
    modes = config["pooling_mode"]
    names = {theirs: ours for ours, theirs, _ in POOLING_NAMES}
    return "+".join(names[mode] for mode in ([modes] if isinstance(modes, str) else modes))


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
    weight = torch.block_diag(*blocks)
    sizes = {"in_features": weight.shape[1], "out_features": weight.shape[0]}
    with torch.random.fork_rng([]):
        dense = Dense(sizes | {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"})
    dense.linear.weight.data = weight
    return dense


def _require(source: Source, path: str) -> dict[str, Any]:
    config: dict[str, Any] | None = source.json(path)
    if config is None:
        raise ModelError(f"{source.name} is incomplete: it has no {path}.")
    return config
