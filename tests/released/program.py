"""A program written against the first release, commit 21392f7. It uses only what the manual of that commit shows.

Run by that commit, `python program.py ARCHIVE` stored the runs and the cache in `21392f7.tar.xz`, and beside them what
`observe` saw. Later releases must see the same. Neither this program nor that archive is ever brought up to date.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import tarfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import regraft

TASKS = ["embed", "rerank", "reward", "tabular", "sft", "dpo", "ppo", "grpo"]
RUNS = [f"{task}{ending}" for task in TASKS for ending in ("", "-lora")] + ["distill", "stopped"]
WORDS = ["cat", "dog", "owl", "fox", "barn", "lake", "hill", "road", "good", "bad", "the", "is"]
TEXTS = [f"the {WORDS[i % 4]} is {WORDS[4 + i // 4]}" + " good" * (i % 3) for i in range(10)]
TABLE = [{"review": text, "size": i * 1.5, "liked": i % 3 > 0} for i, text in enumerate(TEXTS)]
TRIPLETS = [{"query": text[:7], "positive": text, "negative": f"bad {TEXTS[i - 3]}"} for i, text in enumerate(TEXTS)]
PAIRS = [{"prompt": text, "chosen": " good", "rejected": " bad bad"} for text in TEXTS]
ROWS = {"embed": TRIPLETS, "rerank": TRIPLETS, "tabular": TABLE, "reward": PAIRS, "dpo": PAIRS, "sft": PAIRS}
REWARD = "def last(completion_ids):\n    return [ids[-1] / 10 for ids in completion_ids]\n"


def settings(run, steps):
    task, _, adapted = {"distill": "embed", "stopped": "grpo"}.get(run, run).partition("-")
    rows = ROWS.get(task, [{"prompt": text} for text in TEXTS])
    train = {"batch_size": 4, "max_steps": steps, "learning_rate": 0.01, "schedule": "constant", "warmup": 0}
    made = {"task": task, "model": "base", "output": run, "device": "cpu", "train": train | {"keep": "last"}}
    made |= {"data": {"train": {"train": rows, "test": rows[:2]}, "eval": rows[:6]}}
    made |= {"adapter": {"rank": 2}} if adapted else {}
    if task == "tabular":
        made |= {"output_features": ["liked"], "encoder.trainable": True, "types.review": "text", "combiner.width": 4}
    if task in ("ppo", "grpo"):
        made |= {"rewards": ["reward.py:last", "judge"], "rollout": {"max_new_tokens": 4, "samples": 2}}
        made |= {"loss": {"kl": 0.1, "kl_target": 0.5, "kl_horizon": 16}}
    return made | {"distill": {"loss.teacher": "teacher"}, "stopped": {"rewards": [interrupting]}}.get(run, {})


def interrupting(completion_ids):
    if Path("stopped/metrics.jsonl").exists() and os.environ.get("INTERRUPT"):
        signal.raise_signal(signal.SIGINT)
    return [len(set(ids)) for ids in completion_ids]


def outputs(model):
    if isinstance(model, regraft.Embedder):
        return model.embed(TEXTS[:3], role="query").ravel().tolist()
    if isinstance(model, regraft.Reranker):
        return model.score([(TEXTS[0], text) for text in TEXTS[:3]]).tolist()
    if isinstance(model, regraft.RewardModel):
        return model.score(TEXTS[:3]).tolist()
    if isinstance(model, regraft.TabularModel):
        return model.predict(TABLE[:3])["liked_probability"].tolist()
    assert isinstance(model, regraft.Policy)
    return model.generate(TEXTS[:3], max_new_tokens=4, temperature=1, seed=1)


def observe(run):
    """Opens, evaluates and exports the run, and then trains it further."""
    asked = settings(run, 4)
    rows = PAIRS if asked["task"] in ("ppo", "grpo") else asked["data"]["eval"]
    seen = {"outputs": outputs(regraft.load(run)), "metrics": regraft.evaluate(run, rows)}
    seen["checkpoint"] = outputs(regraft.load(max(Path(run, "checkpoints").iterdir())))
    regraft.export(run, f"{run}-exported")
    seen["exported"] = outputs(regraft.load(f"{run}-exported"))
    seen["further"] = outputs(regraft.train(**asked))
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    seen["curve"] = [line[name] for line in lines for name in ("step", "loss", "grad_norm") if name in line]
    return seen | {"last evaluation": lines[-1]["eval"]}


def mined():
    return regraft.mine("embed", TRIPLETS, negatives=2, margin=-1)


def store():
    vocabulary = {word: number for number, word in enumerate(["</s>", "<pad>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", pad_token="<pad>")
    sizes = {"vocab_size": len(vocabulary), "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"eos_token_id": 0, "pad_token_id": 1, "bos_token_id": None, "initializer_range": 0.3, "num_labels": 1}
    torch.manual_seed(0)
    for name, kind, width in (("base", "CausalLM", 8), ("judge", "SequenceClassification", 8), ("teacher", None, 12)):
        network = getattr(transformers, f"LlamaFor{kind}" if kind else "LlamaModel")
        network(transformers.LlamaConfig(hidden_size=width, **sizes)).save_pretrained(name)
        tokenizer.save_pretrained(name)
    Path("reward.py").write_text(REWARD)
    for run in RUNS[:-1]:
        regraft.train(**settings(run, 2))
        Path(run, "report.html").unlink()
    os.environ["INTERRUPT"] = "1"
    with contextlib.suppress(KeyboardInterrupt):
        regraft.train(**settings("stopped", 4))
    del os.environ["INTERRUPT"]
    mined()


if __name__ == "__main__":
    archive, sys.dont_write_bytecode = Path(sys.argv[1]).resolve(), True
    os.environ["REGRAFT_CACHE"] = "cache"
    Path("stored").mkdir()
    with contextlib.chdir("stored"):
        store()
    shutil.copytree("stored", "used")
    with contextlib.chdir("used"):
        expected = {"mined": mined()} | {run: observe(run) for run in RUNS}
    Path("stored/expected.json").write_text(json.dumps(expected))
    with tarfile.open(archive, "w:xz") as file:
        file.add("stored", ".")
