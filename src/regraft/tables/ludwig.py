"""Translates a Ludwig recipe into ours. Our own keys pass through, so the two may be mixed."""

from collections.abc import Mapping
from typing import Any

from regraft.errors import SettingsError
from regraft.settings import flatten, merge

FEATURE_LISTS = ("input_features", "output_features")
TOP_LEVEL = ("model_type", "backend", "preprocessing", "hyperopt", "defaults")
ANY_MODEL = (*FEATURE_LISTS, *TOP_LEVEL, "trainer", "ludwig_version")
LLM_ONLY = ("base_model", "prompt", "adapter", "quantization", "trust_remote_code")
QUANTIZATIONS = {4: "nf4", 8: "int8"}
# Ludwig's sum is the mean times the length, and a text's vector is brought to one length here anyway.
POOLINGS = {"sum": "mean", "avg": "mean", "mean": "mean", "max": "max", "last": "last", "cls_pooled": "cls"}
LOSSES = {"mean_squared_error": "squared", "huber": "huber"}
CROSS_ENTROPIES = ("binary_weighted_cross_entropy", "softmax_cross_entropy", "sigmoid_cross_entropy")
PLAIN_ENCODERS = ("passthrough", "dense", "embed")
TRAINER = {
    "epochs": "epochs",
    "train_steps": "max_steps",
    "batch_size": "batch_size",
    "learning_rate": "learning_rate",
    "early_stop": "early_stop",
    "should_shuffle": "shuffle",
    "enable_gradient_checkpointing": "recompute",
    "optimizer.weight_decay": "weight_decay",
    "gradient_clipping.clipglobalnorm": "max_grad_norm",
    "learning_rate_scheduler.warmup_fraction": "warmup",
}
ADAPTER = {"r": "rank", "alpha": "alpha", "dropout": "dropout", "target_modules": "targets"}
DENSE = {"num_fc_layers": "layers", "output_size": "width"}
TRANSFORMER = {"num_layers": "layers", "hidden_size": "width", "num_heads": "heads"}


class _Keys:
    """One of Ludwig's groups, with dotted keys. Whatever is not taken out of it has no counterpart."""

    def __init__(self, values: Any, place: str, left: list["_Keys"]) -> None:
        if not isinstance(values, Mapping | None):
            raise SettingsError(f"{place} must be a group of settings, not {values!r:.60}.")
        self.values, self.place = flatten(values or {}), place
        left.append(self)

    def renamed(self, names: Mapping[str, str]) -> dict[str, Any]:
        taken = {ours: self.values.pop(theirs) for theirs, ours in names.items() if theirs in self.values}
        return {key: value for key, value in taken.items() if value not in ("auto", None)}

    def choice(self, key: str, choices: Mapping[Any, Any]) -> Any:
        value = self.values.get(key)
        return choices[self.values.pop(key)] if isinstance(value, str | int) and value in choices else None

    def accept(self, key: str, *same_as_ours: Any) -> None:
        self.choice(key, dict.fromkeys(same_as_ours))


def task_of(recipe: Mapping[str, Any]) -> str | None:
    """For a recipe that names none, as Ludwig's never do."""
    return "sft" if recipe.get("model_type") == "llm" else "tabular" if "output_features" in recipe else None


def separate(recipe: Mapping[str, Any], task: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys that `translate` must see, and the rest."""
    keys = (
        (*ANY_MODEL, *LLM_ONLY) if recipe.get("model_type") == "llm" else (*ANY_MODEL, "combiner") * (task == "tabular")
    )
    return {k: v for k, v in recipe.items() if k in keys}, {k: v for k, v in recipe.items() if k not in keys}


def translate(recipe: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` are our own keys, which will be laid over the result."""
    ours, is_llm, given = dict(recipe), recipe.get("model_type") == "llm", flatten(overrides)
    if not recipe:
        return {}
    groups: list[_Keys] = []
    top = _Keys({key: ours.pop(key) for key in TOP_LEVEL if key in ours}, "", groups)
    top.accept("model_type", "ecd", "llm")
    top.accept("backend.type", "local")
    ours.pop("ludwig_version", None)
    training = _trainer(_Keys(ours.pop("trainer", None), "trainer", groups), 1 if is_llm else 32)
    # Ludwig has one rate for all weights.
    rate = None if "encoder.learning_rate" in given else given.get("train.learning_rate", training.get("learning_rate"))
    made = _llm(ours, top, groups) if is_llm else _table(ours, rate, groups)
    if left := [f"{g.place}.{key}={value}".lstrip(".") for g in groups for key, value in g.values.items()]:
        raise SettingsError(f"These keys of Ludwig's have no counterpart here: {', '.join(left):.600}. Take them out.")
    return merge(merge(made, {"train": training} if training else {}), ours)


def _trainer(keys: _Keys, usual_batch: int) -> dict[str, Any]:
    training = keys.renamed(TRAINER)
    keys.accept("type", "finetune")
    keys.accept("optimizer.type", "adam", "adamw")
    keys.accept("eval_batch_size", "auto")
    if schedule := keys.choice("learning_rate_scheduler.decay", {"linear": "linear", "cosine": "cosine"}):
        training["schedule"] = schedule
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


def _llm(recipe: dict[str, Any], top: _Keys, groups: list[_Keys]) -> dict[str, Any]:
    columns = []
    for key in FEATURE_LISTS:
        features = recipe.pop(key, None)
        if not (isinstance(features, list) and len(features) == 1):
            raise SettingsError(f"With model_type: llm, {key} must list one text column.")
        keys = _Keys(features[0], key, groups)
        keys.accept("type", "text")
        names = keys.renamed({"name": "name", "column": "column"})
        columns.append(names.get("column", names.get("name")))
    prompt = _Keys(recipe.pop("prompt", None), "prompt", groups).renamed({"template": "template", "task": "task"})
    template = str(prompt.get("template", "{__task__}\n{__sample__}" if "task" in prompt else "{__sample__}"))
    template = template.replace("{__sample__}", f"{{{columns[0]}}}").replace("{__task__}", str(prompt.get("task")))
    model = top.renamed({"preprocessing.global_max_sequence_length": "max_length"})
    model |= {
        ours: recipe.pop(key) for key, ours in (("base_model", "name"), ("trust_remote_code",) * 2) if key in recipe
    }
    if "quantization" in recipe:
        model["quantize"] = _quantization(recipe.pop("quantization"), "quantization", groups)
    adapter = _adapter(recipe.pop("adapter", None), "adapter", groups)
    return {"task": "sft", "model": model, "adapter": adapter, "data": {"template": template, "target": columns[1]}}


def _table(recipe: dict[str, Any], rate: Any, groups: list[_Keys]) -> dict[str, Any]:
    for key in FEATURE_LISTS:
        if isinstance(recipe.get(key), list):
            recipe[key] = [_feature(dict(f), key, rate, groups) if isinstance(f, dict) else f for f in recipe[key]]
    if isinstance(recipe.get("combiner"), dict):
        combiner = recipe["combiner"] = dict(recipe["combiner"])
        names = TRANSFORMER if combiner.get("type") == "transformer" else DENSE
        combiner |= {ours: combiner.pop(key) for key, ours in names.items() if key in combiner}
        if left := {key: combiner.pop(key) for key in (*TRANSFORMER, *DENSE) if key in combiner}:
            _Keys(left, "combiner", groups).accept("num_fc_layers", 0)
        if "entity_1" in combiner or "entity_2" in combiner:
            combiner["groups"] = [combiner.pop(key, []) for key in ("entity_1", "entity_2")]
    return {"task": "tabular"}


def _feature(feature: dict[str, Any], key: str, rate: Any, groups: list[_Keys]) -> dict[str, Any]:
    if "column" in feature:
        feature["name"] = feature.pop("column")
    place = f"{key}[{feature.get('name')}]"
    keys = _Keys(
        {group: feature.pop(group) for group in ("preprocessing", "decoder") if group in feature}, place, groups
    )
    keys.accept("preprocessing.normalization", "zscore")
    feature |= keys.renamed({"preprocessing.fallback_true_label": "true_label"})
    if separator := keys.choice(
        "preprocessing.tokenizer",
        {"space": " ", "comma": ",", "underscore": "_"} if feature.get("type") == "set" else {},
    ):
        feature["separator"] = separator
    encoder = feature.get("encoder")
    if isinstance(encoder, str) or (isinstance(encoder, dict) and "type" in encoder):
        del feature["encoder"]
        feature |= _encoder(
            {"type": encoder} if isinstance(encoder, str) else dict(encoder), feature, place, rate, groups
        )
    if limit := keys.renamed({"preprocessing.max_sequence_length": "max_length"}):
        feature["encoder"] = feature.get("encoder", {}) | limit
    if isinstance(feature.get("loss"), dict):
        loss = dict(feature.pop("loss"))
        weights = {"class_weights": loss.pop("class_weights")} if isinstance(loss.get("class_weights"), dict) else {}
        keys = _Keys(loss, f"{place}.loss", groups)
        keys.accept("type", *CROSS_ENTROPIES)
        feature |= weights | keys.renamed({"weight": "weight"}) | {"loss": keys.choice("type", LOSSES)}
        if positive := keys.renamed({"positive_class_weight": "true"}):
            feature["class_weights"] = positive
    return feature


def _encoder(
    given: dict[str, Any], feature: dict[str, Any], place: str, rate: Any, groups: list[_Keys]
) -> dict[str, Any]:
    place, parts = f"{place}.encoder", {key: given.pop(key, None) for key in ("adapter", "quantization")}
    keys = _Keys(given, place, groups)
    if feature.get("type") != "text" and given["type"] in PLAIN_ENCODERS:
        keys.accept("type", *PLAIN_ENCODERS)
        return keys.renamed({"embedding_size": "width"})
    if keys.choice("type", {"tf_idf": True}):
        [_, longest] = keys.values.pop("ngram_range", [1, 1])
        return {"encoder": {"backbone": False, "ngrams": longest}}
    keys.accept("type", "auto_transformer", "llm")
    keys.accept("use_pretrained", True)
    names = {"pretrained_model_name_or_path": "model", "base_model": "model", "max_sequence_length": "max_length"}
    encoder = {"ngrams": 0, "pooling": keys.choice("reduce_output", POOLINGS)} | keys.renamed(
        names | {"trainable": "trainable"}
    )
    if parts["adapter"]:
        encoder |= {"adapter": _adapter(parts["adapter"], f"{place}.adapter", groups), "trainable": True}
    if parts["quantization"]:
        encoder["quantize"] = _quantization(parts["quantization"], f"{place}.quantization", groups)
    return {"encoder": encoder | ({"learning_rate": rate} if encoder.get("trainable") else {})}


def _adapter(given: Any, place: str, groups: list[_Keys]) -> dict[str, Any]:
    if given is None:
        return {}
    keys = _Keys({"type": given} if isinstance(given, str) else given, place, groups)
    keys.accept("type", "lora")
    kinds = [kind for kind in ("dora", "rslora") if keys.choice(f"use_{kind}", {True: True, False: False})]
    own = {name: name for name in (*ADAPTER.values(), "kind")}
    return {"rank": 8, "dropout": 0.05, **keys.renamed(ADAPTER | own), **({"kind": kinds[0]} if kinds else {})}


def _quantization(given: Any, place: str, groups: list[_Keys]) -> str:
    keys = _Keys(given, place, groups)
    keys.accept("bnb_4bit_quant_type", "nf4")
    return str(keys.choice("bits", QUANTIZATIONS) or "nf4")
