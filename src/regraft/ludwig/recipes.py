"""A whole recipe of Ludwig's."""

import copy
from collections.abc import Mapping
from typing import Any

from regraft.core.errors import SettingsError
from regraft.core.progress import log
from regraft.core.settings import flatten, merge
from regraft.ludwig import features, training
from regraft.ludwig.keys import Account, Keys
from regraft.ludwig.language import language_model
from regraft.ludwig.recognition import FEATURE_LISTS


def translate(recipe: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` are our own keys, which will be laid over the result."""
    ours, is_llm, account = copy.deepcopy(dict(recipe)), recipe.get("model_type") == "llm", Account()
    top = account.open({key: ours.pop(key, None) for key in ("model_type", "is_multimodal")}, "")
    top.accept("model_type", "ecd", "llm")
    top.accept("is_multimodal", False)
    ours.pop("ludwig_version", None)
    if ours.pop("hyperopt", None):
        log.warning("This trains the recipe as it stands. `regraft tune` runs its hyperopt.")
    trainer, preprocessing, backend = (
        account.open(ours.pop(key, None), key) for key in ("trainer", "preprocessing", "backend")
    )
    made = {"train": training.trainer(trainer, 1 if is_llm else 32), "parallel": training.backend(backend)}
    made["data"] = training.splits(preprocessing, not is_llm)
    if is_llm:
        account.open(ours.pop("defaults", None), "defaults")
        made = merge(made, language_model(ours, trainer, preprocessing, account))
    else:
        # Ludwig has one rate for all weights.
        given = flatten(overrides)
        rate = given.get("train.learning_rate", made["train"].get("learning_rate"))
        made["train"] |= _table(ours, trainer, preprocessing, None if "encoder.learning_rate" in given else rate)
    if len(orders := account.dates - {None}) > 1:
        raise SettingsError("The columns' datetime_format differ in their order, and a table has one data.dates.")
    made["data"] |= {"dates": orders.pop()} if orders else {}
    account.close()
    return merge({key: own for key, own in made.items() if own}, ours)


def _table(recipe: dict[str, Any], trainer: Keys, preprocessing: Keys, rate: Any) -> dict[str, Any]:
    """Changes the recipe's columns and combiner to ours. Returns more of `train.*`."""
    account, defaults = trainer.account, recipe.pop("defaults", None) or {}
    features.check_defaults(defaults, account)
    for key in FEATURE_LISTS:
        if isinstance(recipe.get(key), list):
            recipe[key] = [
                features.feature(own, key, defaults, rate, account) if isinstance(own, dict) else own
                for own in recipe[key]
                if not isinstance(own, dict) or own.pop("active", True)
            ]
    if isinstance(recipe.get("combiner"), dict):
        recipe["combiner"] = features.combiner(recipe["combiner"], account)
    listed = recipe.get("output_features")
    targets = [own for own in listed if isinstance(own, dict)] if isinstance(listed, list) else []
    if [own.get("type") for own in targets] == ["binary"] and "class_weights" not in targets[0]:
        if {"oversample_minority", "undersample_majority"} & preprocessing.values.keys():
            targets[0]["class_weights"] = "balanced"
        preprocessing.nearest("class_weights=balanced", "oversample_minority", "undersample_majority")
    trainer.accept("type", "trainer")
    return training.best_metric(
        trainer, "validation_field", "validation_metric", [own["name"] for own in targets] or [""]
    )
