"""Which task a recipe of Ludwig's is for, and which keys are its own. This imports no torch."""

from collections.abc import Mapping
from typing import Any

from regraft.core.settings import flatten, merge
from regraft.ludwig.language import TASKS

FEATURE_LISTS = ("input_features", "output_features")
ANY_MODEL = (
    *FEATURE_LISTS,
    "model_type",
    "backend",
    "preprocessing",
    "hyperopt",
    "defaults",
    "trainer",
    "ludwig_version",
)
LLM_ONLY = ("base_model", "prompt", "adapter", "quantization", "trust_remote_code", "generation", "is_multimodal")


def named_task(written: Mapping[str, Any], values: Mapping[str, Any], words: Mapping[str, str]) -> Any:
    """Ludwig's recipes never name theirs."""
    if named := words.get("task") or values.get("task") or written.get("task"):
        return named
    recipe = merge(merge(written, values), {key: words[key] for key in words.keys() & {"trainer.type"}})
    if recipe.get("model_type") == "llm":
        return TASKS.get(str(flatten(recipe).get("trainer.type")), "sft")
    return "tabular" if "output_features" in recipe else None


def separate(recipe: Mapping[str, Any], task: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys that `translate` must see, and the rest."""
    keys = (
        (*ANY_MODEL, *LLM_ONLY) if recipe.get("model_type") == "llm" else (*ANY_MODEL, "combiner") * (task == "tabular")
    )
    return {k: v for k, v in recipe.items() if k in keys}, {k: v for k, v in recipe.items() if k not in keys}
