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
# How a multi-vector model reads a text, unless its files say otherwise.
USUAL_READING: dict[str, Any] = {
    "skipped": list(string.punctuation),  # Tokens that get no vector,
    "skipping_roles": ["document"],  # in texts of these roles.
    "expansion": None,  # How queries are filled up, by sentence-transformers' keys.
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


def of_original_colbert(source: Source) -> dict[str, Any]:
    """What its `artifact.metadata` says, by the keys that PyLate has for the same."""
    given = source.json("artifact.metadata") or {}
    if given.get("similarity", "cosine") != "cosine":
        raise ModelError(f"{source.name} compares tokens by {given['similarity']}, and only the cosine is supported.")
    return {
        "query_prefix": (given.get("query_token_id") or "[unused0]") + " ",
        "document_prefix": (given.get("doc_token_id") or "[unused1]") + " ",
        "query_length": given.get("query_maxlen"),
        "document_length": given.get("doc_maxlen"),
        "attend_to_expansion_tokens": given.get("attend_to_mask_tokens"),
        "skiplist_words": None if given.get("mask_punctuation", True) else [],
    }


def pylate_reading(general: dict[str, Any]) -> dict[str, Any]:
    attends = general.get("attend_to_expansion_tokens", general.get("attend_to_mask_tokens"))
    expansion = {"strategy": "fixed", "attend": bool(attends), "length": general.get("query_length") or 32}
    return (
        USUAL_READING
        | {"expansion": None if general.get("do_query_expansion") is False else expansion}
        | {"markers": [own for role in ("query", "document") if (own := general.get(f"{role}_prefix"))]}
        | ({} if general.get("skiplist_words") is None else {"skipped": general["skiplist_words"]})
    )


def mask_reading(source: Source, mask: dict[str, Any], transformer: dict[str, Any]) -> dict[str, Any]:
    if mask.get("keep_only_token_ids"):
        raise ModelError(f"{source.name} has keep_only_token_ids, which is for images and is not supported.")
    roles = mask.get("skiplist_tasks")
    return USUAL_READING | {
        "skipped": mask.get("skiplist_words") or [],
        "skipping_roles": ["document"] if roles is None else roles,
        "expansion": transformer.get("query_expansion"),
    }
