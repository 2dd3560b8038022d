"""A small recipe for each task, on a tiny decoder, for what must hold of all of them."""

from functools import partial
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import tiny

TASKS = ["embed", "rerank", "reward", "tabular", "sft", "dpo", "kto", "distill", "ppo", "grpo", "tag", "classify"]
ROWS = 17  # In batches of 8, the last is smaller than any world.


def recipe(task, backbone, kind="llama", **model):
    """Its files are written into the working folder. `backbone` makes a model's folder, as the fixture does."""
    triplets = tiny.triplets(ROWS)
    language_model, judge_kind = partial(backbone, kind, auto=AutoModelForCausalLM), kind
    if kind in tiny.ENCODER_DECODERS:
        language_model, judge_kind = partial(tiny.encoder_decoder, backbone, kind), "llama"
    settings = {"task": task, "model": language_model(**model), "device": "cpu"}
    settings |= {"train.batch_size": 8, "train.learning_rate": 1e-3, "train.max_steps": 4, "train.keep": "last"}
    if task in ("embed", "rerank"):
        rows = triplets
    elif task in ("reward", "dpo"):
        rows = tiny.preferences(ROWS)
    elif task == "classify":
        rows = [{"text": row["positive"], "label": tiny.ANIMALS[i % 3]} for i, row in enumerate(triplets)]
    elif task == "kto":
        pairs = enumerate(tiny.preferences(ROWS))
        rows = [
            {"prompt": r["prompt"], "completion": r["chosen" if i % 2 else "rejected"], "label": bool(i % 2)}
            for i, r in pairs
        ]
    elif task in ("sft", "distill"):
        rows = [{"prompt": row["query"], "completion": " " + row["positive"]} for row in triplets]
        if task == "distill":
            teacher = language_model(initializer_range=0.3)
            settings |= {"loss.teacher": teacher, "loss.on_policy": 0.5, "rollout.max_new_tokens": 5}
    elif task == "tag":
        rows = tiny.entities(ROWS)
    elif task == "tabular":
        rows = [{name: row[name] for name in ("review", "size", "liked")} for row in tiny.table(ROWS)]
        settings |= {
            "output_features": ["liked"],
            "encoder.trainable": True,
            "combiner.dropout": model.get("dropout", 0),
        }
    else:
        rows = [{"prompt": row["positive"]} for row in triplets]
        Path("reward.py").write_text("def last(completion_ids):\n    return [i[-1] / 100 for i in completion_ids]\n")
        judge = backbone(judge_kind, auto=AutoModelForSequenceClassification, num_labels=1)
        # Samples end at different lengths, so that some processes finish before others.
        settings |= {"rollout.max_new_tokens": 5, "rollout.stop": list("aeiost"), "loss.kl": 0.05}
        settings |= {"rewards": ["reward.py:last", judge], "rollout.samples": 2}
    file = tiny.write_jsonl(Path(f"{task}.jsonl"), rows)
    return settings | {"data.train": file, "data.eval": tiny.write_jsonl(Path(f"{task}-held.jsonl"), rows[:5])}


def assignments(settings):
    return [f"{key}={value}" for key, value in settings.items()]
