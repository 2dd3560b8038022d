"""Translates a whole Ludwig config into one of our recipes."""

import copy
from collections.abc import Mapping
from typing import Any

from regraft.core.errors import SettingsError
from regraft.core.progress import log
from regraft.core.settings import flatten, merge
from regraft.ludwig.features import check_defaults, translate_combiner, translate_feature
from regraft.ludwig.llm import translate_llm
from regraft.ludwig.recognition import FEATURE_LISTS, split_config
from regraft.ludwig.sections import Section, Translation
from regraft.ludwig.trainer import translate_backend, translate_best_metric, translate_split, translate_trainer


def translate(config: Mapping[str, Any]) -> dict[str, Any]:
    """Translate a Ludwig config to a recipe. Any regraft settings in it override the translated ones."""
    config, overrides = split_config(config)
    config, is_llm, translation = copy.deepcopy(config), config.get("model_type") == "llm", Translation()
    top_level = translation.section({key: config.pop(key, None) for key in ("model_type", "is_multimodal")}, "")
    top_level.accept("model_type", "ecd", "llm")
    top_level.accept("is_multimodal", False)
    config.pop("ludwig_version", None)
    if config.pop("hyperopt", None):
        log.warning("This trains the recipe as it stands. `regraft tune` runs its hyperopt.")
    trainer, preprocessing, backend = (
        translation.section(config.pop(key, None), key) for key in ("trainer", "preprocessing", "backend")
    )
    recipe = {
        "train": translate_trainer(trainer, default_batch_size=1 if is_llm else 32),
        "parallel": translate_backend(backend),
        "data": translate_split(preprocessing, is_table=not is_llm),
    }
    if is_llm:
        translation.section(config.pop("defaults", None), "defaults")
        recipe = merge(recipe, translate_llm(config, trainer, preprocessing))
    else:
        # Ludwig trains its encoders at the same rate as all other weights.
        overridden = flatten(overrides)
        learning_rate = overridden.get("train.learning_rate", recipe["train"].get("learning_rate"))
        encoder_rate = None if "encoder.learning_rate" in overridden else learning_rate
        recipe["train"] |= _translate_table(config, trainer, preprocessing, encoder_rate)
    if len(date_orders := translation.date_orders - {None}) > 1:
        raise SettingsError("The columns' datetime_format differ in their order, and a table has one data.dates.")
    if date_orders:
        recipe["data"]["dates"] = date_orders.pop()
    translation.finish()
    return merge(merge({key: group for key, group in recipe.items() if group}, config), overrides)


def _translate_table(config: dict[str, Any], trainer: Section, preprocessing: Section, rate: Any) -> dict[str, Any]:
    """Replaces the config's features and combiner with ours, in place. Returns further `train.*` settings."""
    translation, defaults = trainer.translation, config.pop("defaults", None) or {}
    check_defaults(defaults, translation)
    for key in FEATURE_LISTS:
        if isinstance(config.get(key), list):
            config[key] = [
                translate_feature(feature, key, defaults, rate, translation) if isinstance(feature, dict) else feature
                for feature in config[key]
                if not isinstance(feature, dict) or feature.pop("active", True)
            ]
    if isinstance(config.get("combiner"), dict):
        config["combiner"] = translate_combiner(config["combiner"], translation)
    outputs = config.get("output_features")
    targets = [feature for feature in outputs if isinstance(feature, dict)] if isinstance(outputs, list) else []
    if [target.get("type") for target in targets] == ["binary"] and "class_weights" not in targets[0]:
        if {"oversample_minority", "undersample_majority"} & preprocessing.values.keys():
            targets[0]["class_weights"] = "balanced"
        preprocessing.approximate("class_weights=balanced", "oversample_minority", "undersample_majority")
    trainer.accept("type", "trainer")
    names = [target["name"] for target in targets] or [""]
    return translate_best_metric(trainer, "validation_field", "validation_metric", names)
