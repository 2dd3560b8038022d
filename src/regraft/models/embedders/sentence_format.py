"""Reads the files by which sentence-transformers describes an embedder."""

import re
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from regraft.core.errors import ModelError, summarize
from regraft.core.settings import flatten
from regraft.inputs.chat_template import ChatTemplate
from regraft.inputs.text import PLACEHOLDER
from regraft.models.embedders import token_formats
from regraft.models.embedders.stages import STAGES, Stage, projection
from regraft.models.loading.source import Source
from regraft.models.pooling import check_pooling

# Ours, then its name there, then the flag that older releases use, in the order in which they are joined.
POOLING_NAMES = (
    ("cls", "cls", "pooling_mode_cls_token"),
    ("max", "max", "pooling_mode_max_tokens"),
    ("mean", "mean", "pooling_mode_mean_tokens"),
    ("mean_sqrt_length", "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    ("weighted_mean", "weightedmean", "pooling_mode_weightedmean_tokens"),
    ("last", "lasttoken", "pooling_mode_lasttoken"),
)


TRANSFORMER_FILES = [
    f"sentence_{own}_config.json"
    for own in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
DESCRIBING_FILES = ("modules.json", "config_sentence_transformers.json")
# For each family of embedders, the usual one first.
SIMILARITIES = {
    "dense": ("cosine", "dot", "euclidean", "manhattan"),
    "tokens": ("maxsim", "meanmaxsim"),
    "splade": ("dot",),
}
# Of the Transformer module, the keys that we read, or that change no vector.
READ = re.compile(
    r"max_seq_length|do_lower_case|(query|document)_length|unpad_inputs|backend|transformer_task|modality_config\..*"
    r"|module_output_name|processing_kwargs\.((text|common)\.(max_length|padding|pad_to_multiple_of)|chat_template\.add_generation_prompt|(image|audio|video)\..*)"
    r"|(tokenizer_args|processor_kwargs)\.(model_max_length|padding_side|use_fast)"
    r"|\w+args\.(trust_remote_code|(torch_)?dtype|attn_implementation|add_pooling_layer|use_cache|revision)"
)


@dataclass
class Description:
    """What a checkpoint says of itself as an embedder."""

    settings: dict[str, Any] = field(default_factory=dict)  # As `model.*` keys.
    stages: list[dict[str, str]] = field(default_factory=list)  # Each with a `type` and a `path`.
    default_prompt: str = ""  # For a text that is given no role.
    pool_prompt: bool = True
    lowercase: bool = False
    named_prompts: dict[str, str] = field(default_factory=dict)  # Besides those of the two roles.
    default_name: str | None = None
    lengths: dict[str, int] = field(default_factory=dict)  # Of a role that has a limit of its own.
    reading: dict[str, Any] = field(default_factory=dict)  # Of a multi-vector model, as `USUAL_READING`.
    # `pylate`, or `mlm` for the sparse models of sentence-transformers 5. Such a model is saved in that form again.
    form: str = ""


def describe(source: Source) -> Description:
    if pooling := token_formats.token_pooling(source):
        return _describe_by_token(source, pooling)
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
    config = _require(source, f"{modules[1]['path']}/config.json")
    stages = [{"type": kind, "path": module["path"]} for kind, module in zip(kinds[2:], modules[2:], strict=True)]
    described = _described(source, _read_pooling(source, config), _general_config(source), _transformer_config(source))
    return replace(described, stages=stages, pool_prompt=config.get("include_prompt", True))


def _describe_by_token(source: Source, pooling: str) -> Description:
    """A multi-vector or a sparse model."""
    modules, general, transformer = source.json("modules.json"), _general_config(source), _transformer_config(source)
    if not modules:
        general = token_formats.of_original_colbert(source)
        modules = [{"type": token_formats.MODULES[kind], "path": ""} for kind in ("Transformer", "Dense")]
    stages = [{"type": module["type"].rpartition(".")[2], "path": module["path"]} for module in modules]
    kinds = " ".join(stage["type"] for stage in stages)
    known = (
        "(MLM)?Transformer SpladePooling"
        if pooling == "splade"
        else r"Transformer( Dense| MultiVectorMask| Normalize)*"
    )
    packages = ("sentence_transformers.", token_formats.PYLATE_DENSE)
    if (
        not (re.fullmatch(known, kinds) and all(own["type"].startswith(packages) for own in modules))
        or stages[0]["path"]
    ):
        raise ModelError(
            f"{source.name} is made of {', '.join(own['type'] for own in modules)}, which is not supported."
        )
    if pooling == "splade":
        config = _require(source, f"{stages[1]['path']}/config.json")
        if odd := [key for key, usual in token_formats.SPLADE_POOLING.items() if config.get(key, usual) != usual]:
            raise ModelError(f"{source.name} has {odd[0]}={config[odd[0]]}, which is not supported.")
        form = "mlm" if stages[0]["type"] == "MLMTransformer" else ""
        return replace(_described(source, pooling, general, transformer), form=form)
    if general.get("model_type", "ColBERT") == "ColBERT":
        reading, prompts = token_formats.pylate_reading(general), dict(general.get("prompts") or {})
        for role in ("query", "document"):
            marker = general.get(f"{role}_prefix") or ""
            prompts[role] = marker + (prompts.get(role) or "").removeprefix(marker)
        general, stages = general | {"prompts": prompts}, [*stages, {"type": "Normalize", "path": "Normalize"}]
        transformer = transformer | {
            key: general[key] for key in ("query_length", "document_length") if general.get(key)
        }
    else:
        masks = [_require(source, f"{own['path']}/config.json") for own in stages if own["type"] == "MultiVectorMask"]
        reading = token_formats.mask_reading(source, masks[0] if masks else {}, transformer)
    described = _described(source, pooling, general, transformer)
    # Documents have the model's limit, so that `model.max_length` can raise it.
    if limit := described.lengths.get("query", described.settings["max_length"]):
        described.lengths["query"] = limit
    described.settings["max_length"] = described.lengths.pop("document", described.settings["max_length"])
    if (reading["expansion"] or {}).get("strategy") == "fixed":
        described.lengths["query"] = reading["expansion"]["length"]
    form = "pylate" if any(module["type"] == token_formats.PYLATE_DENSE for module in modules) else ""
    return replace(described, stages=[own for own in stages if own["type"] in STAGES], reading=reading, form=form)


def _described(source: Source, pooling: str, general: dict[str, Any], transformer: dict[str, Any]) -> Description:
    """What models of every pooling say in the same way."""
    if "message" in transformer.get("modality_config", {}):
        raise ModelError(f"{source.name} puts each text through a chat template, which embedders here do not.")
    usual = ("fill-mask", "logits") if pooling == "splade" else ("feature-extraction", "last_hidden_state")
    task = transformer.get("transformer_task", usual[0])
    output = flatten(transformer).get("modality_config.text.method_output_name", usual[1])
    if (task, output) != usual:
        raise ModelError(f"{source.name} pools the {output} of a transformer_task of {task}, and not the {usual[1]}.")
    prompts = {name: prompt for name, prompt in (general.get("prompts") or {}).items() if prompt is not None}
    if odd := [name for name, prompt in prompts.items() if PLACEHOLDER in prompt]:
        raise ModelError(
            f"The prompt {odd[0]!r} of {source.name} holds {PLACEHOLDER}, which here would mark a template."
        )
    document = next((prompts[name] for name in ("document", "passage", "corpus") if name in prompts), "")
    known = SIMILARITIES[family_of(pooling)]
    similarity = (general.get("similarity_fn_name") or known[0]).lower().replace("dot_product", "dot")
    if similarity not in known:
        raise ModelError(f"{source.name} has similarity_fn_name={similarity}. Supported are {', '.join(known)}.")
    settings = {
        "pooling": pooling,
        "max_length": length_limit(source),
        "add_eos": False,
        "prompts": {"query": prompts.get("query", ""), "document": document},
        "similarity": similarity,
        "dimensions": general.get("truncate_dim") or 0,
    }
    return Description(
        settings,
        default_prompt=prompts.get(general.get("default_prompt_name"), ""),
        lowercase=transformer.get("do_lower_case", False),
        named_prompts={name: prompt for name, prompt in prompts.items() if name not in ("query", "document")},
        default_name=general.get("default_prompt_name"),
        lengths={
            role: own
            for role in ("query", "document")
            if (own := transformer.get(f"{role}_length")) and not _forced_length(transformer)
        },
    )


def family_of(pooling: str | None) -> str:
    return str(pooling) if pooling in token_formats.MODEL_TYPES else "dense"


def _general_config(source: Source) -> dict[str, Any]:
    return source.json("config_sentence_transformers.json") or {}


def unread_keys(source: Source) -> list[str]:
    """Those that sentence-transformers would go by, and we do not."""
    if not source.file("modules.json"):
        return []
    config = source.json("config.json") or {}
    changes_nothing = {
        f"{group}.{key}": own for group in ("config_args", "config_kwargs") for key, own in config.items()
    }
    changes_nothing |= {"processing_kwargs.text.truncation": True, "processing_kwargs.text.add_special_tokens": True}
    given = flatten(_transformer_config(source)).items()
    if token_formats.token_pooling(source) == "tokens":
        given = {key: own for key, own in given if not key.startswith(("query_", "document_length"))}.items()
    longer = [
        key
        for key, own in given
        if key in ("query_length", "document_length") and (own or 0) > (length_limit(source) or inf)
    ]
    return longer + [
        key for key, own in given if own not in (None, {}, changes_nothing.get(key)) and not READ.fullmatch(key)
    ]


def length_limit(source: Source) -> int | None:
    """Earlier releases record it in a file of their own, and later ones in the tokenizer's."""
    own = flatten(transformer := _transformer_config(source))
    keys = ("tokenizer_args.model_max_length", "processor_kwargs.model_max_length", "max_seq_length")
    limit: int | None = _forced_length(transformer) or next(filter(None, map(own.get, keys)), None)
    limit = limit or (source.json("tokenizer_config.json") or {}).get("model_max_length")
    return limit if limit and limit < 1e9 else None


def _forced_length(transformer: dict[str, Any]) -> int | None:
    own = flatten(transformer)
    return own.get("processing_kwargs.common.max_length") or own.get("processing_kwargs.text.max_length")


def _transformer_config(source: Source) -> dict[str, Any]:
    return next(filter(None, map(source.json, TRANSFORMER_FILES)), {})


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
    transformer = _transformer_config(source)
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


def load_stage(source: Source, kind: str, path: str, vectors: str = "sentence_embedding") -> Stage:
    if not path:  # The original ColBERT's, among the backbone's weights.
        weight = source.tensors("model.safetensors", "pytorch_model.bin").get(token_formats.COLBERT_PROJECTION)
        if weight is None:
            raise ModelError(f"{source.name} is incomplete: it has no {token_formats.COLBERT_PROJECTION}.")
        return projection(weight.float().clone())
    config = (
        (source.json(f"{path}/config.json") or {}) if kind == "Normalize" else _require(source, f"{path}/config.json")
    )
    for key in ("module_input_name", "module_output_name"):
        if config.get(key) not in (None, vectors):
            raise ModelError(f"{source.name}: {path} has {key}={config[key]}, and only {vectors} is taken there.")
    stage = STAGES[kind]({} if kind == "Normalize" else config)
    if stage.state_dict():
        try:
            stage.load_state_dict(source.tensors(f"{path}/model.safetensors", f"{path}/pytorch_model.bin"))
        except RuntimeError as error:
            raise ModelError(f"{source.name}: the weights in {path} do not fit: {summarize(error)}") from error
    return stage


def _read_pooling(source: Source, config: dict[str, Any]) -> str:
    if "pooling_mode" not in config:
        return "+".join(ours for ours, _, flag in POOLING_NAMES if config.get(flag)) or "mean"
    modes = config["pooling_mode"]
    names = {theirs: ours for ours, theirs, _ in POOLING_NAMES}
    modes = [modes] if isinstance(modes, str) else modes
    if odd := set(modes) - names.keys():
        raise ModelError(f"{source.name} has pooling_mode={min(odd)}, which is not supported.")
    return "+".join(names[mode] for mode in modes)


def _require(source: Source, path: str) -> dict[str, Any]:
    config: dict[str, Any] | None = source.json(path)
    if config is None:
        raise ModelError(f"{source.name} is incomplete: it has no {path}.")
    return config
