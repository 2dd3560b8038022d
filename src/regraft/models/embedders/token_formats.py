"""The files of multi-vector and sparse embedders: those of sentence-transformers, of PyLate and of ColBERT itself."""

import string
from typing import Any

from regraft.core.errors import ModelError
from regraft.models.loading.source import Source

MODULES = {
    "Transformer": "sentence_transformers.base.modules.transformer.Transformer",
    "Dense": "sentence_transformers.base.modules.dense.Dense",
    "Normalize": "sentence_transformers.base.modules.normalize.Normalize",
    "MultiVectorMask": "sentence_transformers.multi_vector_encoder.modules.multi_vector_mask.MultiVectorMask",
    "SpladePooling": "sentence_transformers.sparse_encoder.modules.splade_pooling.SpladePooling",
}
MODEL_TYPES = {"tokens": "MultiVectorEncoder", "splade": "SparseEncoder"}
PYLATE_DENSE, COLBERT_PROJECTION = "pylate.models.Dense.Dense", "linear.weight"
PYLATE_MODULES = {"Transformer": "sentence_transformers.models.Transformer", "Dense": PYLATE_DENSE}
MLM_MODULES = {
    "Transformer": "sentence_transformers.sparse_encoder.models.MLMTransformer",
    "SpladePooling": "sentence_transformers.sparse_encoder.models.SpladePooling",
}
SPLADE_POOLING = {"pooling_strategy": "max", "activation_function": "relu"}
# Which tokens of a text get a vector in a multi-vector model, unless its files say otherwise.
DEFAULT_TOKEN_RULES: dict[str, Any] = {
    "skipped": list(string.punctuation),  # Tokens that get no vector.
    "skipping_roles": ["document"],  # The roles in whose texts they are skipped.
    "expansion": None,  # How queries are padded, with sentence-transformers' keys.
    "markers": [],  # Prompts that are one token of the vocabulary, though the tokenizer would split them.
}


def is_original_colbert(source: Source) -> bool:
    architectures = (source.json("config.json") or {}).get("architectures") or ()
    return "HF_ColBERT" in architectures and not source.file("modules.json")


def token_pooling(source: Source) -> str | None:
    """`tokens` or `splade`, if the files are those of such a model."""
    kinds = {module["type"].rpartition(".")[2] for module in source.json("modules.json") or ()}
    model_type = (source.json("config_sentence_transformers.json") or {}).get("model_type")
    if "SpladePooling" in kinds:
        return "splade"
    is_multi_vector = "MultiVectorMask" in kinds or model_type in ("MultiVectorEncoder", "ColBERT")
    return "tokens" if is_multi_vector or is_original_colbert(source) else None


def original_colbert_config(source: Source) -> dict[str, Any]:
    """The original ColBERT's `artifact.metadata`, translated to PyLate's keys."""
    metadata = source.json("artifact.metadata") or {}
    if (similarity := metadata.get("similarity", "cosine")) != "cosine":
        raise ModelError(f"{source.name} compares tokens by {similarity}, and only the cosine is supported.")
    return {
        "query_prefix": (metadata.get("query_token_id") or "[unused0]") + " ",
        "document_prefix": (metadata.get("doc_token_id") or "[unused1]") + " ",
        "query_length": metadata.get("query_maxlen"),
        "document_length": metadata.get("doc_maxlen"),
        "attend_to_expansion_tokens": metadata.get("attend_to_mask_tokens"),
        "skiplist_words": None if metadata.get("mask_punctuation", True) else [],
    }


def pylate_token_rules(config: dict[str, Any]) -> dict[str, Any]:
    rules = DEFAULT_TOKEN_RULES | {"markers": list(filter(None, map(config.get, ("query_prefix", "document_prefix"))))}
    if config.get("do_query_expansion") is not False:
        attends = config.get("attend_to_expansion_tokens", config.get("attend_to_mask_tokens"))
        rules["expansion"] = {"strategy": "fixed", "attend": bool(attends), "length": config.get("query_length") or 32}
    if config.get("skiplist_words") is not None:
        rules["skipped"] = config["skiplist_words"]
    return rules


def mask_token_rules(source: Source, mask: dict[str, Any], transformer: dict[str, Any]) -> dict[str, Any]:
    if mask.get("keep_only_token_ids"):
        raise ModelError(f"{source.name} has keep_only_token_ids, which is for images and is not supported.")
    roles = mask.get("skiplist_tasks")
    return DEFAULT_TOKEN_RULES | {
        "skipped": mask.get("skiplist_words") or [],
        "skipping_roles": ["document"] if roles is None else roles,
        "expansion": transformer.get("query_expansion"),
    }
