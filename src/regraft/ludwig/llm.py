"""Translates Ludwig's `model_type: llm`, with each of its trainers."""

from typing import Any

from regraft.core.errors import SettingsError
from regraft.ludwig.recognition import LLM_TASKS
from regraft.ludwig.sections import Section, Translation
from regraft.ludwig.trainer import translate_adapter, translate_quantization

LOSS_KEYS = {
    "dpo": {"beta": "beta", "dpo_beta": "beta", "dpo_loss_type": "name", "dpo_label_smoothing": "label_smoothing"},
    "orpo": {"beta": "beta", "orpo_beta": "beta"},
    "kto": {"beta": "beta", "kto_beta": "beta"} | {key: key for key in ("desirable_weight", "undesirable_weight")},
    "grpo": {"grpo_beta": "kl", "grpo_epsilon": "clip"},
}
LOSS_DEFAULTS: dict[str, dict[str, Any]] = {"orpo": {"name": "orpo"}, "grpo": {"kl": 0.04}}


def translate_llm(config: dict[str, Any], trainer: Section, preprocessing: Section) -> dict[str, Any]:
    """Translate an LLM config, and remove the translated sections from `config`."""
    translation = trainer.translation
    method = trainer.take_choice("type", {name: name for name in LLM_TASKS}) or "finetune"
    source, target = (_column(config.pop(key, None), key, translation) for key in ("input_features", "output_features"))
    prompt = translation.section(config.pop("prompt", None), "prompt").take({"template": "template", "task": "task"})
    template = str(prompt.get("template", "{__task__}\n{__sample__}" if "task" in prompt else "{__sample__}"))
    template = template.replace("{__sample__}", f"{{{source}}}").replace("{__task__}", str(prompt.get("task")))
    model = preprocessing.take({"global_max_sequence_length": "max_length"})
    for key, name in {"base_model": "name", "trust_remote_code": "trust_remote_code"}.items():
        if key in config:
            model[name] = config.pop(key)
    if "quantization" in config:
        model["quantize"] = translate_quantization(config.pop("quantization"), "quantization", translation)
    recipe = {"model": model, "adapter": translate_adapter(config.pop("adapter", None), "adapter", translation)}
    recipe["loss"] = LOSS_DEFAULTS.get(method, {}) | trainer.take(LOSS_KEYS.get(method, {}))
    generation = translation.section(config.pop("generation", None), "generation")
    if method == "grpo":
        recipe["rollout"] = {"samples": 4} | trainer.take({"grpo_num_generations": "samples"})
        recipe["rollout"] |= generation.take({key: key for key in ("max_new_tokens", "temperature", "top_p", "top_k")})
    generation.approximate("the settings that predict or serve is given", "*")
    if method == "grpo":
        return recipe | {"data": {"template": template}}
    if method == "finetune":
        return recipe | {"data": {"template": template, "target": target}}
    if prompt:
        raise SettingsError(f"With trainer.type={method} a prompt is taken as it is in the data. Take `prompt` out.")
    if method == "kto":
        return recipe | {"data": {"columns": {"prompt": source, "completion": target}}}
    columns = {"prompt": source, "chosen": target, "rejected": "rejected"}
    return recipe | {"data": {"columns": columns | trainer.take({"rejected_column": "rejected"})}}


def _column(features: Any, key: str, translation: Translation) -> Any:
    if not (isinstance(features, list) and len(features) == 1):
        raise SettingsError(f"With model_type: llm, {key} must list one text column.")
    feature = translation.section(features[0], f"{key}[0]")
    feature.accept("type", "text")
    feature.approximate("the text as it is written", "decoder.type")
    names = feature.take({"name": "name", "column": "column"})
    return names.get("column", names.get("name"))
