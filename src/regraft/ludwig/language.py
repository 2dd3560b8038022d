"""Ludwig's `model_type: llm`, with each of its trainers."""

from typing import Any

from regraft.core.errors import SettingsError
from regraft.ludwig import training
from regraft.ludwig.keys import Account, Keys

TASKS = {"finetune": "sft", "dpo": "dpo", "orpo": "dpo", "kto": "kto", "grpo": "grpo"}
LOSSES = {
    "dpo": {"beta": "beta", "dpo_beta": "beta", "dpo_loss_type": "name", "dpo_label_smoothing": "label_smoothing"},
    "orpo": {"beta": "beta", "orpo_beta": "beta"},
    "kto": {"beta": "beta", "kto_beta": "beta"} | {key: key for key in ("desirable_weight", "undesirable_weight")},
    "grpo": {"grpo_beta": "kl", "grpo_epsilon": "clip"},
}
USUAL: dict[str, dict[str, Any]] = {"orpo": {"name": "orpo"}, "grpo": {"kl": 0.04}}


def language_model(recipe: dict[str, Any], trainer: Keys, preprocessing: Keys, account: Account) -> dict[str, Any]:
    kind = trainer.choice("type", {name: name for name in TASKS}) or "finetune"
    column, answer = (_column(recipe.pop(key, None), key, account) for key in ("input_features", "output_features"))
    prompt = account.open(recipe.pop("prompt", None), "prompt").renamed({"template": "template", "task": "task"})
    template = str(prompt.get("template", "{__task__}\n{__sample__}" if "task" in prompt else "{__sample__}"))
    template = template.replace("{__sample__}", f"{{{column}}}").replace("{__task__}", str(prompt.get("task")))
    model = preprocessing.renamed({"global_max_sequence_length": "max_length"})
    model |= {
        ours: recipe.pop(key) for key, ours in (("base_model", "name"), ("trust_remote_code",) * 2) if key in recipe
    }
    if "quantization" in recipe:
        model["quantize"] = training.quantization(recipe.pop("quantization"), "quantization", account)
    made: dict[str, Any] = {
        "model": model,
        "adapter": training.adapter(recipe.pop("adapter", None), "adapter", account),
    }
    made["loss"] = USUAL.get(kind, {}) | trainer.renamed(LOSSES.get(kind, {}))
    generation = account.open(recipe.pop("generation", None), "generation")
    if kind == "grpo":
        made["rollout"] = {"samples": 4} | trainer.renamed({"grpo_num_generations": "samples"})
        made["rollout"] |= generation.renamed({key: key for key in ("max_new_tokens", "temperature", "top_p", "top_k")})
    generation.nearest("the settings that predict or serve is given", "*")
    if kind in ("finetune", "grpo"):
        return made | {"data": {"template": template} | ({"target": answer} if kind == "finetune" else {})}
    if prompt:
        raise SettingsError(f"With trainer.type={kind} a prompt is taken as it is in the data. Take `prompt` out.")
    answers = {"completion": answer} if kind == "kto" else {"chosen": answer, "rejected": "rejected"}
    answers |= {} if kind == "kto" else trainer.renamed({"rejected_column": "rejected"})
    return made | {"data": {"columns": {"prompt": column, **answers}}}


def _column(features: Any, key: str, account: Account) -> Any:
    if not (isinstance(features, list) and len(features) == 1):
        raise SettingsError(f"With model_type: llm, {key} must list one text column.")
    keys = account.open(features[0], f"{key}[0]")
    keys.accept("type", "text")
    keys.nearest("the text as it is written", "decoder.type")
    names = keys.renamed({"name": "name", "column": "column"})
    return names.get("column", names.get("name"))
