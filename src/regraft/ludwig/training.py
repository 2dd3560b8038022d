"""Ludwig's `trainer`, `backend`, `preprocessing` and `adapter`."""

from typing import Any

from regraft.core.errors import SettingsError
from regraft.ludwig.keys import Account, Keys

TRAINER = {
    "epochs": "epochs",
    "train_steps": "max_steps",
    "batch_size": "batch_size",
    "optimizer.lr": "learning_rate",
    "learning_rate": "learning_rate",
    "early_stop": "early_stop",
    "should_shuffle": "shuffle",
    "steps_per_checkpoint": "save_every",
    "enable_gradient_checkpointing": "recompute",
    "optimizer.weight_decay": "weight_decay",
    "optimizer.betas": "betas",
    "optimizer.eps": "epsilon",
    "gradient_clipping.clipglobalnorm": "max_grad_norm",
    "learning_rate_scheduler.warmup_fraction": "warmup",
}
OPTIMIZERS = {"adam": None, "adamw": None, "muon": "muon", "adam_8bit": "adamw8bit", "adamw_8bit": "adamw8bit"}
OTHER_SCALES = ("sgd", "sgd_8bit", "lbfgs", "adadelta", "adagrad", "ftrl", "lars")  # Their rates would not suit AdamW.
METRICS = {"root_mean_squared_error": "rmse", "mean_squared_error": "rmse", "mean_absolute_error": "mae"}
METRICS |= {name: name for name in ("loss", "accuracy", "roc_auc", "r2")}
ADAPTER = {"r": "rank", "alpha": "alpha", "dropout": "dropout", "target_modules": "targets"}
QUANTIZATIONS = {4: "nf4", 8: "int8"}


def trainer(keys: Keys, usual_batch: int) -> dict[str, Any]:
    kind = keys.values.get("optimizer.type")
    if kind == "lbfgs":
        keys.nearest("training until it stops improving", "train_steps", "epochs", "batch_size", "steps_per_checkpoint")
    if kind in OTHER_SCALES:
        keys.nearest("AdamW, at our own rate", "optimizer.*", "learning_rate")
    training = keys.renamed(TRAINER)
    if optimizer := keys.choice("optimizer.type", OPTIMIZERS):
        training["optimizer"] = optimizer
    keys.nearest("AdamW", "optimizer.*")
    keys.accept("eval_batch_size", "auto")
    keys.nearest("our own sizes and precision", "eval_batch_size", "max_batch_size", "use_mixed_precision", "compile")
    keys.accept("loss_balancing", "none")
    keys.nearest("each target's fixed weight", "loss_balancing*")
    keys.nearest("dropout, early stopping and train.weight_decay", "regularization_*")
    for key in ("learning_rate_scheduler.decay", "learning_rate_scheduler.type"):
        if schedule := keys.choice(key, {"linear": "linear", "cosine": "cosine"}):
            training["schedule"] = schedule
        elif key in keys.values:
            training["schedule"] = "linear"
            keys.nearest("a linear decay", "learning_rate_scheduler.*")
    keys.nearest("our own schedule", "learning_rate_scheduler.*", "learning_rate_scaling", "increase_batch_size_*")
    if "learning_rate" in training:  # It was chosen for Ludwig's schedule, which is level unless the recipe says not.
        training = {"schedule": "constant", "warmup": 0} | training
    if training.get("early_stop") in (-1, 0):
        del training["early_stop"]
        training.setdefault("epochs", 100)  # Ludwig's default. Without a length we would stop early.
    # There is no accumulation here: the batch is that of one update.
    sizes = keys.renamed({"gradient_accumulation_steps": "times", "effective_batch_size": "whole"})
    if "whole" in sizes:
        training["batch_size"] = sizes["whole"]
    elif isinstance(sizes.get("times"), int):
        training["batch_size"] = training.get("batch_size", usual_batch) * sizes["times"]
    return training


def best_metric(keys: Keys, field_key: str, metric_key: str, targets: list[str]) -> dict[str, Any]:
    field, metric = keys.values.pop(field_key, None), keys.choice(metric_key, METRICS)
    if metric in (None, "loss"):
        if field not in (None, "combined") and len(targets) > 1:
            keys.account.nearest.setdefault("the loss of all targets", []).append(f"{keys.place}.{field_key}={field}")
        return {}
    return {"best_metric": f"{field or targets[0]}/{metric}"}


def backend(keys: Keys) -> dict[str, Any]:
    keys.accept("type", "local")
    parallel = keys.renamed({"trainer.num_workers": "workers"})
    if "deepspeed" in keys.values.values() or "fsdp" in keys.values.values():
        keys.nearest("parallel.strategy=fsdp, on parallel.workers processes", "*")
        return parallel | {"strategy": "fsdp"}
    keys.nearest("local processes. For a cluster, set parallel.launcher=ray", "*")
    return parallel


def splits(keys: Keys, is_table: bool) -> dict[str, Any]:
    """As `data.*`. Ludwig's shares are of training, validation and test rows."""
    data = {"limit": size} if (size := keys.values.get("sample_size")) else {}
    keys.nearest("data.limit, which takes the first rows", "sample_size")
    if not any(key.startswith("split.") for key in keys.values):
        return data
    columns = {"fixed": "split", "stratify": "stratify", "datetime": "time", "hash": "group"} if is_table else {}
    role = keys.choice("split.type", {"random": None} | columns)
    if role:
        data[role] = keys.values.pop("split.column", "split")
    if role != "split":
        shares = keys.values.pop("split.probabilities", [0.7, 0.1, 0.2])
        is_three = isinstance(shares, list) and [isinstance(own, int | float) for own in shares] == [True] * 3
        if not is_three or abs(sum(shares) - 1) > 1e-6:
            raise SettingsError(f"preprocessing.split.probabilities must be three shares that sum to 1, not {shares}.")
        if not is_table:
            keys.account.nearest.setdefault("one held-out set", []).append(
                f"preprocessing.split.probabilities={shares}"
            )
        shares = dict(zip(("eval", "test"), shares[1:] if is_table else (sum(shares[1:]), 0), strict=True))
        data |= {key: share for key, share in shares.items() if share}
    return data


def adapter(given: Any, place: str, account: Account) -> dict[str, Any]:
    if given is None:
        return {}
    keys = account.open({"type": given} if isinstance(given, str) else given, place)
    keys.accept("type", "lora")
    keys.accept("bias_type", "none")
    keys.accept("init_lora_weights", True, "default")
    kinds = [kind for kind in ("dora", "rslora") if keys.choice(f"use_{kind}", {True: True, False: False})]
    found = keys.renamed(ADAPTER | {name: name for name in (*ADAPTER.values(), "kind")})
    keys.nearest("plain LoRA", *["*"] * ("type" in keys.values), "init_lora_weights", "*_config.*", "bias_type")
    return {"rank": 8, "dropout": 0.05, **found, **({"kind": kinds[0]} if kinds else {})}


def quantization(given: Any, place: str, account: Account) -> str:
    keys = account.open(given, place)
    keys.accept("bnb_4bit_quant_type", "nf4")
    keys.nearest("our own quantization", "bnb_4bit_*", "llm_int8_*", "quantization_type", "compute_dtype")
    return str(keys.choice("bits", QUANTIZATIONS) or "nf4")
