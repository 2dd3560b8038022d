"""A program written against the second release, commit 366e225. It uses only what the manual of that commit shows.

Run by that commit in an empty folder, `python program_366e225.py ARCHIVE` stored the runs and the search in
`366e225.tar.xz`, and beside them what `observe` saw. Later releases must see the same. Neither this program nor that
archive is ever brought up to date.
"""

import contextlib
import json
import os
import runpy
import shutil
import signal
import sys
import tarfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import regraft

FIRST = runpy.run_path(str(Path(__file__).with_name("program.py")))
WORDS, TEXTS, PAIRS, outputs = (FIRST[name] for name in ("WORDS", "TEXTS", "PAIRS", "outputs"))

TASKS = ["embed", "rerank", "reward", "tabular", "sft", "dpo", "kto", "distill", "ppo", "grpo"]
JUDGED = [{"prompt": text, "completion": [" bad", " good"][i % 2], "label": i % 2 == 1} for i, text in enumerate(TEXTS)]
ROWS = FIRST["ROWS"] | {"kto": JUDGED, "distill": PAIRS}
# A run is named TASK or TASK-VARIANT.
VARIANTS = {
    "lora": {"adapter.rank": 2},
    "split": {"data.eval": 0.25},  # Of rows that each come twice.
    "stopped": {},
    "on-run": {"model": "sft", "adapter.rank": 2},
    "on-adapter": {"model": "sft-lora", "adapter.rank": 2},
    "from-run": {"model": "sft"},  # Whole weights, with that run as the reference.
    "from-adapter": {"model": "sft-lora"},  # It goes on with that adapter.
    "long-text": {"model.max_length": 24},
    "frozen": {"model": "embed", "encoder.trainable": False},
}
RUNS = [f"{task}{ending}" for task in TASKS for ending in ("", "-lora", "-split")]
RUNS += ["sft-on-run", "reward-on-adapter", "dpo-from-run", "dpo-from-adapter", "sft-long-text", "tabular-frozen"]
RUNS += ["grpo-stopped"]


def settings(run, steps):
    task, _, variant = run.partition("-")
    rows = ROWS.get(task, [{"prompt": text} for text in TEXTS])
    if variant == "split":
        rows = rows + rows[::-1]
    if variant == "long-text":
        rows = [{"text": " ".join([text] * 8)} for text in TEXTS]
    made = {"task": task, "model": "base", "output": run, "device": "cpu", "data.train": rows, "data.eval": rows[:6]}
    made["train"] = {"batch_size": 4, "max_steps": steps, "learning_rate": 0.01, "keep": "last"}
    made["train"] |= {"schedule": "constant", "warmup": 0}
    if task == "tabular":
        made |= {"output_features": ["liked"], "encoder.trainable": True, "types.review": "text", "combiner.width": 4}
        made |= {"quality": "fast"}
    if task == "distill":
        made |= {"loss.teacher": "teacher", "loss.on_policy": 0.5, "rollout.max_new_tokens": 4}
    if task in ("ppo", "grpo"):
        made |= {"rewards": ["reward.py:last", "judge"], "rollout": {"max_new_tokens": 4, "samples": 2}, "loss.kl": 0.1}
    if variant == "stopped":
        made |= {"rewards": [interrupting]}
    return made | VARIANTS.get(variant, {})


def interrupting(completion_ids):
    if Path("grpo-stopped/metrics.jsonl").exists() and os.environ.get("INTERRUPT"):
        signal.raise_signal(signal.SIGINT)
    return [len(set(ids)) for ids in completion_ids]


def observe(run):
    """Opens and exports the run, and then trains it further. The curve tells which rows it trains on."""
    seen = {"outputs": outputs(regraft.load(run))}
    seen["checkpoint"] = outputs(regraft.load(max(Path(run, "checkpoints").iterdir())))
    regraft.export(run, f"{run}-exported")
    seen["exported"] = outputs(regraft.load(f"{run}-exported"))
    seen["further"] = outputs(regraft.train(**settings(run, 4)))
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    seen["curve"] = [line[name] for line in lines for name in ("step", "loss", "grad_norm") if name in line]
    return seen | {"held-out loss": [lines[-1]["eval"].get("loss", 0), lines[-1]["eval"].get("count", 0)]}


def before_the_networks(record):
    return record["step"] >= 2


def ensemble():
    """Without its networks, which would take megabytes."""
    made = {"task": "tabular", "output": "ensemble", "data.train": FIRST["TABLE"] * 6, "output_features": ["liked"]}
    return regraft.train(**made, input_features=["size"], quality="best", device="cpu", callbacks=[before_the_networks])


def search(trials):
    recipe = settings("sft", 2) | {"output": "search", "trials": trials}
    del recipe["train"]["learning_rate"]
    return regraft.tune(**recipe, space={"train.learning_rate": [0.001, 0.01, 0.03]})


def observe_search():
    found = search(2)
    seen = {"outputs": outputs(regraft.load(found["model"]))}
    further = search(3)
    return seen | {"trials": [found["trial"], further["trial"], further["trials"]], "value": [further["value"]]}


def store():
    vocabulary = {word: number for number, word in enumerate(["</s>", "<pad>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", pad_token="<pad>")
    sizes = {"vocab_size": len(vocabulary), "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"eos_token_id": 0, "pad_token_id": 1, "bos_token_id": None, "initializer_range": 0.3, "num_labels": 1}
    torch.manual_seed(0)
    for name, kind in (("base", "CausalLM"), ("judge", "SequenceClassification"), ("teacher", "CausalLM")):
        network = getattr(transformers, f"LlamaFor{kind}")
        network(transformers.LlamaConfig(hidden_size=8, **sizes)).save_pretrained(name)
        tokenizer.save_pretrained(name)
    Path("reward.py").write_text(FIRST["REWARD"])
    for run in RUNS[:-1]:
        regraft.train(**settings(run, 2))
    os.environ["INTERRUPT"] = "1"
    with contextlib.suppress(KeyboardInterrupt):
        regraft.train(**settings("grpo-stopped", 4))
    del os.environ["INTERRUPT"]
    search(2)
    ensemble()
    for path in (*Path().rglob("report.html"), Path("search/best.yaml")):
        path.unlink()


def in_a_copy(look, *arguments):
    shutil.copytree("stored", "used")
    with contextlib.chdir("used"):
        seen = look(*arguments)
    shutil.rmtree("used")
    return seen


if __name__ == "__main__":
    archive, sys.dont_write_bytecode = Path(sys.argv[1]).resolve(), True
    os.environ["REGRAFT_CACHE"] = str(Path("cache").resolve())
    Path("stored").mkdir()
    with contextlib.chdir("stored"):
        store()
    expected = {run: in_a_copy(observe, run) for run in RUNS} | {"search": in_a_copy(observe_search)}
    expected["ensemble"] = {"outputs": outputs(regraft.load("stored/ensemble"))}
    Path("stored/expected.json").write_text(json.dumps(expected))
    with tarfile.open(archive, "w:xz") as file:
        file.add("stored", ".", filter=lambda member: member.replace(uname="", gname="", deep=False))
    shutil.rmtree("stored")  # Or the archive's adapters would find their bases here, and not beside them.
