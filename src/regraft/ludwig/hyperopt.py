"""Translates Ludwig's `hyperopt` into the settings of `regraft tune`. Its parameters keep Ludwig's keys."""

from typing import Any

from regraft.core.errors import SettingsError
from regraft.ludwig.sections import Translation
from regraft.ludwig.trainer import translate_best_metric

INTEGER_RANGES = ("int", "randint", "qrandint", "lograndint", "qlograndint")
RANGES = ("uniform", "quniform", "loguniform", "qloguniform", *INTEGER_RANGES)


def translate_hyperopt(config: dict[str, Any]) -> dict[str, Any]:
    """Returns `space`, `trials`, and any `train.best_metric`."""
    translation, values = Translation(), dict(config["hyperopt"] or {})
    parameters = values.pop("parameters", None) or {}
    space = {key: _search_space(key, dict(parameter), translation) for key, parameter in parameters.items()}
    hyperopt = translation.section(values, "hyperopt")
    settings = {"space": space} | hyperopt.take({"executor.num_samples": "trials"})
    hyperopt.accept("split", "validation")
    hyperopt.accept("executor.type", "optuna")
    if (path := str(hyperopt.values.get("metric")).split("."))[0] == "validation" and len(path) == 3:
        hyperopt.values |= {"output_feature": path[1], "metric": path[2]}
    outputs = config.get("output_features") or [""]
    targets = [str(feature.get("name")) if isinstance(feature, dict) else feature for feature in outputs]
    if train := translate_best_metric(hyperopt, "output_feature", "metric", targets):
        settings["train"] = train
    is_error = train.get("best_metric", "loss").endswith(("loss", "rmse", "mae"))
    hyperopt.accept("goal", "minimize" if is_error else "maximize")
    hyperopt.approximate("Optuna's TPE and median pruning, here and in turn", "executor.*", "search_alg.*")
    translation.finish()
    return settings


def _search_space(key: str, values: dict[str, Any], translation: Translation) -> Any:
    parameter, kind = translation.section(values, f"hyperopt.parameters.{key}"), values.get("space")
    parameter.accept("space", "choice", "grid_search", *RANGES)
    parameter.approximate("any value in the range", "q", "base")
    try:
        if kind not in RANGES:
            return parameter.values.pop("values" if kind == "grid_search" else "categories")
        low, high = ((int if kind in INTEGER_RANGES else float)(parameter.values.pop(k)) for k in ("lower", "upper"))
    except (KeyError, TypeError, ValueError):
        problem = "must be a choice of categories, or a range with a lower and an upper"
        raise SettingsError(f"{parameter.path} {problem}.") from None
    if kind in ("randint", "lograndint"):  # Their upper bound is exclusive, as in Ray Tune.
        high -= 1
    return {"low": low, "high": high, "log": "log" in kind}
