"""Flan-T5 as a policy: its loss and text beside transformers', and what SFT and GRPO teach it at the default rates."""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import regraft

from harness import read_rows
from rates import RULES

FLAN_T5 = "google/flan-t5-small"


def bookings(path: Path, count: int | None = None) -> list[dict[str, str]]:
    """A guest's message, and its slots as `people: 9 people; date: August 23rd`."""
    rows = []
    for row in read_rows(path, count):
        spans = sorted(row["spans"], key=lambda span: span["start"])
        slots = "; ".join(f"{span['label']}: {row['text'][span['start'] : span['end']]}" for span in spans)
        rows.append({"prompt": f"List the details of this booking: {row['text']}", "completion": slots or "none"})
    return rows


def exact(completions: list[str], completion: list[str]) -> list[float]:
    return [float(found == expected) for found, expected in zip(completions, completion, strict=True)]


@torch.no_grad()
def agreement(data: Path, model: str, rank: int | None) -> None:
    rows, policy = bookings(data / "restaurants8k/train.jsonl", 64), regraft.load(model)
    network, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    prompts, completions = ([row[key] for row in rows] for key in ("prompt", "completion"))
    batch = tokenizer(prompts, text_target=completions, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    print(f"loss: {regraft.evaluate(policy, rows)['loss']:.6f}, and in transformers {network(**batch).loss:.6f}")
    prompts = [f"{row['instruction']} {row['context']}" for row in read_rows(data / "dolly/train.jsonl", 32)]
    outputs = [network.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=32)[0] for prompt in prompts]
    expected = [tokenizer.decode(output[1:]).removesuffix(tokenizer.eos_token) for output in outputs]
    found = policy.generate(prompts, max_new_tokens=32)
    print(f"greedy text: {sum(exact(found, expected)):.0f} of {len(prompts)} equal `generate`'s")


def sft(data: Path, model: str, rank: int | None) -> None:
    held_out = bookings(data / "restaurants8k/test.jsonl")[::12]

    def score(policy: Any) -> str:
        texts = policy.generate([row["prompt"] for row in held_out], max_new_tokens=32)
        matches = exact(texts, [row["completion"] for row in held_out])
        loss = regraft.evaluate(policy, held_out, data={"bad_rows": "skip"})["loss"]
        return f"loss {loss:.3f}, exact match {fmean(matches):.3f} of {len(held_out)}"

    print("before:", score(regraft.load(model)))
    recipe = {"task": "sft", "data.train": bookings(data / "restaurants8k/train.jsonl"), "data.bad_rows": "skip"}
    print("after:", score(train(model, rank, recipe | {"train.batch_size": 8, "train.epochs": 2})))


def grpo(data: Path, model: str, rank: int | None) -> None:
    def s_words(completions: list[str]) -> list[float]:
        return list(map(RULES["s-words"], completions))

    def prompts(split: str) -> list[str]:
        return list(dict.fromkeys(" ".join(row["text"].split()[:4]) for row in read_rows(data / f"sst2/{split}.jsonl")))

    trained = prompts("train")
    starts = trained, [start for start in prompts("dev") if start not in set(trained)][:256]
    rows, held_out = ([{"prompt": f"Continue the review: {start}"} for start in split] for split in starts)
    settings: dict[str, Any] = {"rewards": [s_words], "rollout.max_new_tokens": 12, "rollout.temperature": 1.0}
    print(f"before: reward {regraft.evaluate(regraft.load(model), held_out, **settings)['reward']:.3f}")
    recipe = {"task": "grpo", "data.train": rows, "train.batch_size": 4, "train.max_steps": 60}
    print(
        f"after: reward {regraft.evaluate(train(model, rank, recipe | settings), held_out, **settings)['reward']:.3f}"
    )


def train(model: str, rank: int | None, recipe: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        policy = regraft.train(model=model, output=folder, adapter={"rank": rank}, **recipe)
        lines = read_rows(Path(folder, "metrics.jsonl"))
    tokens, padded = (sum(line[key] for line in lines) for key in ("tokens", "padded_tokens"))
    print(
        f"{len(lines)} steps in {time.process_time() - started:.0f} s of CPU; {tokens:,} tokens, {padded:,} if padded"
    )
    return policy


def main() -> None:
    works = {work.__name__: work for work in (agreement, sft, grpo)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--works", nargs="+", default=list(works), choices=works)
    parser.add_argument("--model", default=FLAN_T5)
    parser.add_argument("--rank", type=int, default=16, help="0 trains the whole model")
    arguments = parser.parse_args()
    logging.getLogger("regraft").setLevel(logging.ERROR)
    regraft.tune_process()
    for name in arguments.works:
        works[name](arguments.data, arguments.model, arguments.rank or None)


if __name__ == "__main__":
    main()
