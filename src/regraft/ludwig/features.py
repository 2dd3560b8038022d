"""Ludwig's columns, with their encoders and losses, and its combiners."""

from typing import Any

from regraft.core.errors import SettingsError
from regraft.core.settings import merge
from regraft.ludwig import training
from regraft.ludwig.keys import Account, Keys
from regraft.tasks.tables.columns.types import TYPES
from regraft.tasks.tables.settings import CombinerSettings, InputFeature, OutputFeature

# Ludwig's sum is the mean times the length, and a text's vector is brought to one length here anyway.
POOLINGS = {"sum": "mean", "avg": "mean", "mean": "mean", "max": "max", "last": "last", "cls_pooled": "cls"}
LOSSES = {"mean_squared_error": "squared", "root_mean_squared_error": "squared", "huber": "huber"}
CROSS_ENTROPIES = ("binary_weighted_cross_entropy", "softmax_cross_entropy", "sigmoid_cross_entropy")
MISSING = {"fill_with_mean": "mean", "fill_with_mode": "mode", "drop_row": "drop"}
FILLS = {"number": 0, "binary": False}  # Ludwig's usual constants. For other types ours is a value of its own.
DATE_ORDERS = {"%d": "day_first", "%m": "month_first", "%y": "year_first", "%Y": None}
SEPARATORS = {"space": " ", "comma": ",", "underscore": "_"}
BACKBONES = {
    "bert": "google-bert/bert-base-uncased",
    "distilbert": "distilbert/distilbert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "xlmroberta": "FacebookAI/xlm-roberta-base",
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
    "vit": "google/vit-base-patch16-224",
    "dinov2": "facebook/dinov2-base",
    "clip": "openai/clip-vit-base-patch32",
    "siglip": "google/siglip-base-patch16-224",
    "resnet": "microsoft/resnet-50",
}
LAYERS = ("*fc_layers", "output_size", "dropout", "activation", "norm*", "use_bias", "*_initializer", "reduce_input")
FOREIGN_TYPES = ("audio", "timeseries", "sequence", "bag", "h3", "anomaly", "category_distribution")
DENSE = {"num_fc_layers": "layers", "output_size": "width"}
TRANSFORMER = {"num_layers": "layers", "hidden_size": "width", "num_heads": "heads"}


def feature(given: dict[str, Any], key: str, defaults: dict[str, Any], rate: Any, account: Account) -> dict[str, Any]:
    is_input, kind = key == "input_features", given.get("type")
    name, own_keys = given.get("column", given.get("name")), (InputFeature if is_input else OutputFeature).model_fields
    if kind in FOREIGN_TYPES:
        raise SettingsError(f"{name!r} is of Ludwig's type {kind}, and the types here are {', '.join(TYPES)}.")
    if not is_input and kind in ("text", "image"):
        mend = " To write text, use model_type: llm with a base_model." * (kind == "text")
        raise SettingsError(f"The target {name!r} is of type {kind}, which a table model cannot predict.{mend}")
    groups = ("preprocessing", "encoder") if is_input else ("decoder", "loss")
    usual = {group: own for group, own in (defaults.get(str(kind)) or {}).items() if group in groups}
    given = merge(usual, {k: {"type": v} if k == "encoder" and isinstance(v, str) else v for k, v in given.items()})
    if kind not in (None, "text", "image") and "embedding_size" in (given.get("encoder") or ()):
        given["encoder"] = {"type": "dense"} | given["encoder"]
    theirs = {"encoder": "type" in (given.get("encoder") or ()), "loss": isinstance(given.get("loss"), dict)}
    ours = {k: given.pop(k) for k in list(given) if k in own_keys and not theirs.get(k)} | {"name": name}
    given.pop("column", None)
    encoder, loss = given.pop("encoder", None) if is_input else None, {} if is_input else given.pop("loss", {})
    keys = account.open(given, f"{key}[{name}]")
    if encoder:  # Older recipes have the encoder's keys beside it.
        beside = {own: keys.values.pop(own) for own in list(keys.values) if "." not in own and len(encoder) == 1}
        ours |= _encoder(encoder | beside, kind, f"{keys.place}.encoder", rate, account)
    ours = merge(ours, _preprocessing(keys, kind, is_input))
    if not is_input:
        ours |= _target(keys, loss, kind)
    return ours


def check_defaults(defaults: dict[str, Any], account: Account) -> None:
    """What is of no type or group of Ludwig's is left over, and so is refused."""
    for kind, groups in defaults.items():
        known = ("preprocessing", "encoder", "decoder", "loss") if kind in (*TYPES, *FOREIGN_TYPES) else ()
        account.open({key: own for key, own in (groups or {}).items() if key not in known}, f"defaults.{kind}")


def combiner(given: dict[str, Any], account: Account) -> dict[str, Any]:
    kind = given.get("type", "concat")
    ours = {key: own for key, own in given.items() if key in CombinerSettings.model_fields and key != "type"}
    keys = account.open({key: own for key, own in given.items() if key not in ours}, "combiner")
    keys.accept("type", "concat", "transformer", "comparator")
    is_foreign = "type" in keys.values
    ours["type"] = kind = "transformer" if "transformer" in str(kind) else "concat" if is_foreign else kind
    if kind == "transformer" or not is_foreign:
        ours |= keys.renamed(TRANSFORMER if kind == "transformer" else DENSE)
    if sizes := keys.values.get("fc_layers") if kind != "transformer" else None:
        ours |= {"layers": len(sizes), "width": max(dict(own).get("output_size", 256) for own in sizes)}
    if "entity_1" in keys.values or "entity_2" in keys.values:
        ours["groups"] = [keys.values.pop(key, []) for key in ("entity_1", "entity_2")]
    keys.accept("num_fc_layers", 0)
    keys.nearest(f"combiner={kind}", *["*"] * is_foreign, *LAYERS, "fc_*", "*residual", "*_size", "reduce_output")
    return ours


def _preprocessing(keys: Keys, kind: Any, is_input: bool) -> dict[str, Any]:
    found = keys.renamed({"preprocessing.fallback_true_label": "true_label"})
    strategy = "preprocessing.missing_value_strategy"
    if missing := keys.choice(strategy, MISSING if is_input else {"drop_row": None}):
        found["missing"] = missing
    fill = keys.values.pop("preprocessing.fill_value", FILLS.get(kind))
    fill = keys.choice(strategy, {"fill_with_const": fill, "fill_with_false": False, "fill_with_true": True})
    if fill not in (None, ""):
        found["fill"] = fill
    if separator := keys.choice("preprocessing.tokenizer", SEPARATORS if kind == "set" else {}):
        found["separator"] = separator
    if limit := keys.renamed({"preprocessing.max_sequence_length": "max_length"}):
        found["encoder"] = limit
    keys.accept("preprocessing.normalization", "zscore")
    if str(keys.values.get("preprocessing.datetime_format", ""))[:2] in DATE_ORDERS:
        keys.account.dates.add(DATE_ORDERS[keys.values.pop("preprocessing.datetime_format")[:2]])
    keys.nearest("standardising", "preprocessing.normalization")
    keys.nearest("dates as the cells show them, or data.dates", "preprocessing.datetime_format")
    keys.nearest("our own vocabularies", "preprocessing.most_common", "preprocessing.lowercase")
    keys.nearest(
        "the backbone's own tokenizer", *["preprocessing.tokenizer", "preprocessing.padding*"] * (kind == "text")
    )
    sizes = (
        "height",
        "width",
        "num_channels",
        "resize_method",
        "standardize_image",
        "infer_*",
        "in_memory",
        "num_processes",
    )
    keys.nearest("the backbone's own image processor", *(f"preprocessing.{own}" for own in sizes if kind == "image"))
    return found


def _encoder(given: dict[str, Any], kind: Any, place: str, rate: Any, account: Account) -> dict[str, Any]:
    parts = {key: given.pop(key, None) for key in ("adapter", "quantization")}
    keys, name = account.open(given, place), given["type"]
    if kind not in ("text", "image") and (kind or name in ("passthrough", "dense", "embed")):
        keys.accept("type", "passthrough", "dense", "embed")
        found = keys.renamed({"embedding_size": "width"})
        keys.nearest("our own encoder of that type", "*")
        return found
    if keys.choice("type", {"tf_idf": True}):
        [_, longest] = keys.values.pop("ngram_range", [1, 1])
        return {"encoder": {"backbone": False, "ngrams": longest}}
    encoder = keys.renamed({"pretrained_model_name_or_path": "model", "base_model": "model"})
    if not (encoder or name in BACKBONES) or keys.values.get("use_pretrained") is False:
        keys.nearest("a frozen pretrained backbone" + " with n-grams" * (kind == "text"), "*")
        return {}
    del keys.values["type"]
    keys.accept("use_pretrained", True)
    encoder = {"model": BACKBONES.get(name)} | encoder | keys.renamed({"trainable": "trainable"})
    if kind != "image":
        encoder |= {"ngrams": 0, "pooling": keys.choice("reduce_output", POOLINGS)}
        encoder |= keys.renamed({"max_sequence_length": "max_length"})
    keys.nearest(
        "the checkpoint's own shape and pooling",
        "reduce_output",
        "*_size",
        "num_*",
        "img_*",
        "in_channels",
        "*dropout*",
        "model_variant",
    )
    if parts["adapter"]:
        encoder |= {"adapter": training.adapter(parts["adapter"], f"{place}.adapter", account), "trainable": True}
        if kind == "image":  # It trains with no dropout.
            del encoder["adapter"]["dropout"]
    if parts["quantization"]:
        encoder["quantize"] = training.quantization(parts["quantization"], f"{place}.quantization", account)
    return {"encoder": encoder | ({"learning_rate": rate} if encoder.get("trainable") else {})}


def _target(keys: Keys, loss: dict[str, Any], kind: Any) -> dict[str, Any]:
    keys.accept("calibration", True)
    keys.accept("decoder.calibration", "temperature_scaling")
    keys.accept("decoder.mc_dropout_samples", 0)
    found = keys.renamed({"decoder.threshold": "threshold"} if kind == "binary" else {})
    keys.nearest("our own decoder", "decoder.type", *LAYERS, *(f"decoder.{own}" for own in LAYERS))
    if isinstance(loss.get("class_weights"), dict):
        found["class_weights"] = loss.pop("class_weights")
    own = keys.account.open(loss, f"{keys.place}.loss")
    own.accept("type", *CROSS_ENTROPIES)
    found |= own.renamed({"weight": "weight"}) | ({"loss": own.choice("type", LOSSES)} if loss else {})
    return found | ({"class_weights": true} if (true := own.renamed({"positive_class_weight": "true"})) else {})
