"""Translates Ludwig's `trainer`, `backend`, `preprocessing` and `adapter`."""

from typing import Any

from regraft.core.errors import SettingsError
from regraft.ludwig.sections import Section, Translation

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
UNLIKE_ADAM = ("sgd", "sgd_8bit", "lbfgs", "adadelta", "adagrad", "ftrl", "lars")  # Their rates would not suit AdamW.
METRICS = {"root_mean_squared_error": "rmse", "mean_squared_error": "rmse", "mean_absolute_error": "mae"}
METRICS |= {name: name for name in ("loss", "accuracy", "roc_auc", "r2")}
ADAPTER = {"r": "rank", "alpha": "alpha", "dropout": "dropout", "target_modules": "targets"}
QUANTIZATIONS = {4: "nf4", 8: "int8"}


def translate_trainer(section: Section, default_batch_size: int) -> dict[str, Any]:
    kind = section.values.get("optimizer.type")
    if kind == "lbfgs":
        section.approximate(
            "training until it stops improving", "train_steps", "epochs", "batch_size", "steps_per_checkpoint"
        )
    if kind in UNLIKE_ADAM:
        section.approximate("AdamW, at our own rate", "optimizer.*", "learning_rate")
    train = section.take(TRAINER)
    if optimizer := section.take_choice("optimizer.type", OPTIMIZERS):
        train["optimizer"] = optimizer
    section.approximate("AdamW", "optimizer.*")
    section.accept("eval_batch_size", "auto")
    section.approximate(
        "our own sizes and precision", "eval_batch_size", "max_batch_size", "use_mixed_precision", "compile"
    )
    section.accept("loss_balancing", "none")
    section.approximate("each target's fixed weight", "loss_balancing*")
    section.approximate("dropout, early stopping and train.weight_decay", "regularization_*")
    for key in ("learning_rate_scheduler.decay", "learning_rate_scheduler.type"):
        if schedule := section.take_choice(key, {"linear": "linear", "cosine": "cosine"}):
            train["schedule"] = schedule
        elif key in section.values:
            train["schedule"] = "linear"
            section.approximate("a linear decay", "learning_rate_scheduler.*")
    section.approximate(
        "our own schedule", "learning_rate_scheduler.*", "learning_rate_scaling", "increase_batch_size_*"
    )
    if "learning_rate" in train:  # It was tuned for Ludwig's schedule, which is constant by default.
        train = {"schedule": "constant", "warmup": 0} | train
    if train.get("early_stop") in (-1, 0):
        del train["early_stop"]
        train.setdefault("epochs", 100)  # Ludwig's default. Without a length we would stop early.
    # Our batch size is that of one update, which Ludwig calls the effective batch size.
    sizes = section.take({"gradient_accumulation_steps": "accumulation", "effective_batch_size": "effective"})
    if "effective" in sizes:
        train["batch_size"] = sizes["effective"]
    elif isinstance(sizes.get("accumulation"), int):
        train["batch_size"] = train.get("batch_size", default_batch_size) * sizes["accumulation"]
    return train


def translate_best_metric(section: Section, field_key: str, metric_key: str, targets: list[str]) -> dict[str, Any]:
    field, metric = section.values.pop(field_key, None), section.take_choice(metric_key, METRICS)
    if metric in (None, "loss"):
        if field not in (None, "combined") and len(targets) > 1:
            section.translation.approximated["the loss of all targets"].append(f"{section.path}.{field_key}={field}")
        return {}
    return {"best_metric": f"{field or targets[0]}/{metric}"}


def translate_backend(section: Section) -> dict[str, Any]:
    section.accept("type", "local")
    parallel = section.take({"trainer.num_workers": "workers"})
    if "deepspeed" in section.values.values() or "fsdp" in section.values.values():
        section.approximate("parallel.strategy=fsdp, on parallel.workers processes", "*")
        return parallel | {"strategy": "fsdp"}
    section.approximate("local processes. For a cluster, set parallel.launcher=ray", "*")
    return parallel


def translate_split(section: Section, is_table: bool) -> dict[str, Any]:
    """Translate the split to `data.*` settings. Ludwig's shares are of training, validation and test rows."""
    data = {"limit": size} if (size := section.values.get("sample_size")) else {}
    section.approximate("data.limit, which takes the first rows", "sample_size")
    if not any(key.startswith("split.") for key in section.values):
        return data
    columns = {"fixed": "split", "stratify": "stratify", "datetime": "time", "hash": "group"} if is_table else {}
    role = section.take_choice("split.type", {"random": None} | columns)
    if role:
        data[role] = section.values.pop("split.column", "split")
    if role != "split":
        shares = section.values.pop("split.probabilities", [0.7, 0.1, 0.2])
        are_numbers = isinstance(shares, list) and all(isinstance(share, int | float) for share in shares)
        if not are_numbers or len(shares) != 3 or abs(sum(shares) - 1) > 1e-6:
            raise SettingsError(f"preprocessing.split.probabilities must be three shares that sum to 1, not {shares}.")
        held_out = {"eval": shares[1], "test": shares[2]} if is_table else {"eval": shares[1] + shares[2]}
        data |= {key: share for key, share in held_out.items() if share}
        if not is_table:
            section.translation.approximated["one held-out set"].append(f"preprocessing.split.probabilities={shares}")
    return data


def translate_adapter(config: Any, path: str, translation: Translation) -> dict[str, Any]:
    if config is None:
        return {}
    section = translation.section({"type": config} if isinstance(config, str) else config, path)
    section.accept("type", "lora")
    section.accept("bias_type", "none")
    section.accept("init_lora_weights", True, "default")
    kinds = [kind for kind in ("dora", "rslora") if section.take_choice(f"use_{kind}", {True: True, False: False})]
    settings = section.take(ADAPTER | {name: name for name in (*ADAPTER.values(), "kind")})
    is_lora = "type" not in section.values
    section.approximate("plain LoRA", *(("init_lora_weights", "*_config.*", "bias_type") if is_lora else "*"))
    return {"rank": 8, "dropout": 0.05, **settings, **({"kind": kinds[0]} if kinds else {})}


def translate_quantization(config: Any, path: str, translation: Translation) -> str:
    section = translation.section(config, path)
    section.accept("bnb_4bit_quant_type", "nf4")
    section.approximate("our own quantization", "bnb_4bit_*", "llm_int8_*", "quantization_type", "compute_dtype")
    return str(section.take_choice("bits", QUANTIZATIONS) or "nf4")
