"""How time and memory grow: with the data, and with how a model is spread over processes. Linux only."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from transformers import AutoTokenizer, BertConfig, BertModel

from regraft.commands.dry_run.memory_plan import estimate_memory, peak, target_device
from regraft.commands.train import make_recipe

from harness import MINILM, SMOL, peak_memory

DISTILBERT = "distilbert/distilbert-base-uncased"
WORDS = ["cat", "dog", "owl", "fox", "bee", "cow", "ant", "elk", "barn", "lake", "hill", "road", "wood", "yard"]


def watch(
    words: list[str], until: Callable[[], bool] = lambda: False, kind: str = "RssAnon"
) -> tuple[float, list[int], list[int]]:
    """Seconds until `until`, and each process's most memory until then and in all. By default, without mapped files."""
    started, reached, peaks, before = time.monotonic(), None, {}, []
    with subprocess.Popen(
        [sys.executable, "-m", "regraft", *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for pid in (process.pid, *(child.pid for child in psutil.Process(process.pid).children(True))):
                    peaks[pid] = max(peaks.get(pid, 0), peak_memory(pid, kind))
            before = before if reached else list(peaks.values())
            reached = reached or (time.monotonic() if until() else None)
            time.sleep(0.1)
    if process.returncode:
        sys.exit(f"regraft {' '.join(words)} failed.")
    return (reached or time.monotonic()) - started, before, list(peaks.values())


def write(path: Path, columns: tuple[str, ...], count: int, words: int = 7) -> Path:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            file.write(json.dumps({name: " ".join(rng.choices(WORDS, k=words)) for name in columns}) + "\n")
    return path


def tiny_bert(scratch: Path) -> Path:
    model = scratch / "tiny"
    BertModel(
        BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    ).save_pretrained(model)
    AutoTokenizer.from_pretrained(MINILM).save_pretrained(model)
    return model


def with_data(scratch: Path) -> None:
    model = tiny_bert(scratch)
    for count in (100_000, 1_000_000):
        pairs, run = write(scratch / "pairs.jsonl", ("query", "positive"), count), scratch / f"run-{count}"
        words = ["train", "task=embed", f"model={model}", f"data.train={pairs}", f"output={run}", "train.max_steps=50"]
        seconds, _, [most] = watch(words, (run / "metrics.jsonl").exists)
        print(f"{count:,} training pairs: step 1 after {seconds:.0f} s, {most / 1e9:.2f} GB", flush=True)
        texts = write(scratch / "texts.jsonl", ("text",), count)
        seconds, _, [most] = watch(["predict", str(model), str(texts), "task=embed", "-o", str(scratch / "out.jsonl")])
        print(f"{count:,} texts through predict: {seconds:.0f} s, {most / 1e9:.2f} GB", flush=True)


def with_search(scratch: Path) -> None:
    """A million vectors of MiniLM's width, made by a tiny model. The second search finds them cached."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    model = SentenceTransformer(str(tiny_bert(scratch)), device="cpu")
    model.append(Dense(8, 384)).save(str(scratch / "flat"))
    os.environ["REGRAFT_CACHE"] = str(scratch / "cache")
    words = ["search", str(scratch / "flat"), str(write(scratch / "texts.jsonl", ("text",), 1_000_000, 9)), "an owl"]
    for state in ("new", "cached"):
        seconds, _, [most] = watch(words, kind="VmHWM")
        stored = sum(path.stat().st_size for path in (scratch / "cache").rglob("*.sqlite"))
        print(
            f"A search, {state}: {seconds:.0f} s, {most / 1e9:.2f} GB in all; the cache has {stored / 1e9:.1f} GB",
            flush=True,
        )


def with_processes(scratch: Path) -> None:
    """In bf16, on rows as long as the plan takes them to be. Peaks are before the checkpoint, and with it."""
    texts, run = write(scratch / "texts.jsonl", ("text",), 8, words=200), scratch / "run"
    words = ["train", "task=sft", f"model={SMOL}", f"data.train={texts}", f"output={run}", "model.max_length=64"]
    words += ["train.precision=bf16", "train.batch_size=4", "parallel.strategy=fsdp"]
    for workers in (1, 2, 4):
        shutil.rmtree(run, ignore_errors=True)
        _, before, peaks = watch([*words, f"parallel.workers={workers}"], lambda: lines(run) > 1)
        print(
            f"{workers} workers: {shown(before[-workers:])} GB; with the checkpoint {shown(peaks[-workers:])}",
            flush=True,
        )


def with_plan(scratch: Path) -> None:
    """The dry run's estimate beside the most that was resident, in one process."""
    texts, prompts = (write(scratch / f"{name}.jsonl", (name,), 16, words=300) for name in ("text", "prompt"))
    pairs, lora = write(scratch / "pairs.jsonl", ("query", "positive"), 64, words=300), "adapter.rank=16"
    sampling = [
        "task=grpo",
        lora,
        f"rewards={Path(__file__)}:variety",
        "rollout.max_new_tokens=16",
        "train.batch_size=2",
    ]
    for name, words in {
        "MiniLM, embed": ["task=embed", f"model={MINILM}", f"data.train={pairs}", "train.blend=0"],
        "DistilBERT, embed": ["task=embed", f"model={DISTILBERT}", f"data.train={pairs}", "train.batch_size=12"],
        "SmolLM2-135M, SFT": ["task=sft", f"model={SMOL}", f"data.train={texts}", "train.batch_size=6"],
        "SmolLM2-135M, SFT with LoRA": ["task=sft", f"model={SMOL}", f"data.train={texts}", "train.batch_size=6", lora],
        "SmolLM2-135M, GRPO with LoRA": [*sampling, f"model={SMOL}", f"data.train={prompts}"],
    }.items():
        words = [*words, "model.max_length=128", "train.max_steps=2", f"output={scratch / name}"]
        planned = peak(estimate_memory(make_recipe(None, {}, words), target_device("cpu", None)))
        [measured] = watch(["train", *words], kind="VmHWM")[2]
        print(
            f"{name}: planned {planned / 1e9:.2f} GB, measured {measured / 1e9:.2f}: {planned / measured - 1:+.0%}",
            flush=True,
        )


def variety(completion_ids: list[list[int]]) -> list[int]:
    return [sum(ids) for ids in completion_ids]


def lines(run: Path) -> int:
    return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0


def shown(peaks: list[int]) -> str:
    return ", ".join(f"{size / 1e9:.2f}" for size in peaks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("growth", choices=["data", "search", "processes", "plan"])
    with tempfile.TemporaryDirectory() as folder:
        {"data": with_data, "search": with_search, "processes": with_processes, "plan": with_plan}[
            parser.parse_args().growth
        ](Path(folder))
