"""Ludwig's `hyperopt`, as the settings of `regraft tune`. Its parameters keep Ludwig's keys."""

from typing import Any

from regraft.core.errors import SettingsError
from regraft.ludwig import training
from regraft.ludwig.keys import Account

WHOLE = ("int", "randint", "qrandint", "lograndint", "qlograndint")
RANGES = ("uniform", "quniform", "loguniform", "qloguniform", *WHOLE)


def search_of(recipe: dict[str, Any]) -> dict[str, Any]:
    """`space`, `trials`, and any `train.best_metric`."""
    account, given = Account(), dict(recipe["hyperopt"] or {})
    space = {key: _dimension(key, dict(own), account) for key, own in (given.pop("parameters", None) or {}).items()}
    keys = account.open(given, "hyperopt")
    found = {"space": space} | keys.renamed({"executor.num_samples": "trials"})
    keys.accept("split", "validation")
    keys.accept("executor.type", "optuna")
    if (path := str(keys.values.get("metric")).split("."))[0] == "validation" and len(path) == 3:
        keys.values |= {"output_feature": path[1], "metric": path[2]}
    targets = [str(own.get("name")) if isinstance(own, dict) else own for own in recipe.get("output_features") or [""]]
    judge = training.best_metric(keys, "output_feature", "metric", targets)
    keys.accept(
        "goal", "minimize" if judge.get("best_metric", "loss").endswith(("loss", "rmse", "mae")) else "maximize"
    )
    keys.nearest("Optuna's TPE and median pruning, here and in turn", "executor.*", "search_alg.*")
    account.close()
    return found | ({"train": judge} if judge else {})


def _dimension(key: str, given: dict[str, Any], account: Account) -> Any:
    keys, kind = account.open(given, f"hyperopt.parameters.{key}"), given.get("space")
    keys.accept("space", "choice", "grid_search", *RANGES)
    keys.nearest("any value in the range", "q", "base")
    try:
        if kind not in RANGES:
            return keys.values.pop("values" if kind == "grid_search" else "categories")
        low, high = ((int if kind in WHOLE else float)(keys.values.pop(end)) for end in ("lower", "upper"))
    except (KeyError, TypeError, ValueError):
        raise SettingsError(
            f"{keys.place} must be a choice of categories, or a range with a lower and an upper."
        ) from None
    return {"low": low, "high": high - (kind in ("randint", "lograndint")), "log": "log" in kind}  # Ray's leave it out.
