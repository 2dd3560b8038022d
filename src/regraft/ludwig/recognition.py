"""Tells a Ludwig config from one of our recipes, and which task it is for. This imports no torch."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from regraft.core.settings import flatten, merge

FEATURE_LISTS = ("input_features", "output_features")
LUDWIG_SECTIONS = ("model_type", "backend", "preprocessing", "hyperopt", "defaults", "trainer", "ludwig_version")
LLM_SECTIONS = ("base_model", "prompt", "adapter", "quantization", "trust_remote_code", "generation", "is_multimodal")
LLM_TASKS = {"finetune": "sft", "dpo": "dpo", "orpo": "dpo", "kto": "kto", "grpo": "grpo"}
UNSUPPORTED_TYPES = ("timeseries", "sequence", "bag", "h3", "anomaly", "category_distribution")
COMBINERS = ("concat", "transformer", "comparator")
# Keys that mark a config as Ludwig's: our table recipes have features and a combiner too, but not these keys.
LAYER_KEYS = ("*fc_layers", "*_size", "activation", "norm*", "use_bias", "*_initializer", "reduce_*")
FEATURE_GROUPS = ("preprocessing*", "decoder*", "loss.*", "encoder", "encoder.type", "encoder.embedding_size")
FEATURE_KEYS = (*LAYER_KEYS, *FEATURE_GROUPS, "dropout", "column", "active", "calibration", "dependencies")
COMBINER_KEYS = (*LAYER_KEYS, "num_*", "fc_*", "entity_*", "*residual")


def task_name(from_file: Mapping[str, Any], values: Mapping[str, Any], assigned: Mapping[str, str]) -> Any:
    """The task that a recipe names. A Ludwig config names none, so its model type and trainer decide."""
    if name := assigned.get("task") or values.get("task") or from_file.get("task"):
        return name
    config = merge(from_file, values)
    if config.get("model_type") == "llm":
        return LLM_TASKS.get(str(assigned.get("trainer.type", flatten(config).get("trainer.type"))), "sft")
    return "tabular" if "output_features" in config else None


def is_ludwig_config(config: Mapping[str, Any], task: str) -> bool:
    if task != "tabular":
        return config.get("model_type") == "llm"
    feature_lists = [config[key] for key in FEATURE_LISTS if isinstance(config.get(key), list)]
    features = [feature for features in feature_lists for feature in features if isinstance(feature, dict)]
    combiner = config["combiner"] if isinstance(config.get("combiner"), dict) else {}
    return (
        any(key in config for key in LUDWIG_SECTIONS)
        or any(feature.get("type") in UNSUPPORTED_TYPES or _has_key(feature, FEATURE_KEYS) for feature in features)
        or combiner.get("type", "concat") not in COMBINERS
        or _has_key(combiner, COMBINER_KEYS)
    )


def split_config(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ludwig's sections of a Ludwig config, and any of our own settings that were given beside them."""
    keys = (*FEATURE_LISTS, *LUDWIG_SECTIONS, *(LLM_SECTIONS if config.get("model_type") == "llm" else ["combiner"]))
    sections = {key: value for key, value in config.items() if key in keys}
    return sections, {key: value for key, value in config.items() if key not in keys}


def _has_key(section: Mapping[str, Any], patterns: tuple[str, ...]) -> bool:
    keys = [key for key, value in flatten(section).items() if value is not None]
    return any(fnmatchcase(key, pattern) for key in keys for pattern in patterns)
