"""Distils SmolLM2-360M-Instruct into the 135M, beside SFT on the same rows and steps. Gives the held-out KL."""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import regraft

from harness import read_rows

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
STEPS, ROWS, TOKENS, HELD_OUT = 32, 8, 48, 32
MODEL = {"max_length": 96}  # A prompt takes about half, so the data's replies are cut to about as many tokens.
RUNS = {
    "Distilled, on its own samples": {"task": "distill", "loss.teacher": TEACHER, "rollout.max_new_tokens": TOKENS},
    "Distilled, on the data's replies": {"task": "distill", "loss": {"teacher": TEACHER, "on_policy": 0, "beta": 0}},
    "SFT": {"task": "sft"},
}


def without_context(path: Path, count: int) -> list[dict[str, str]]:
    rows = (row for row in read_rows(path) if not row["context"] and len(row["instruction"]) < 100)
    return [{name: row[name] for name in ("instruction", "response")} for row in rows][:count]


def kls(model: str, rows: list[dict[str, str]]) -> str:
    replies = regraft.evaluate(model, rows, teacher=TEACHER, **{"model.max_length": MODEL["max_length"]})
    prompts, rollout = (
        [{"instruction": row["instruction"]} for row in rows],
        {"max_new_tokens": TOKENS, "temperature": 1},
    )
    samples = regraft.evaluate(model, prompts, teacher=TEACHER, rollout=rollout)
    return f"KL {replies['kl']:.3f} on people's replies, reverse KL {samples['reverse_kl']:.3f} on its own"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    dolly = parser.parse_args().data / "dolly"
    logging.getLogger("regraft").setLevel(logging.ERROR)
    regraft.tune_process()
    train, test = without_context(dolly / "train.jsonl", STEPS * ROWS), without_context(dolly / "test.jsonl", HELD_OUT)
    print(f"Untuned: {kls(STUDENT, test)}", flush=True)
    for name, recipe in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            started, recipe = time.monotonic(), recipe | {"adapter.rank": 16, "train.batch_size": ROWS}
            regraft.train(model={"name": STUDENT, **MODEL}, data={"train": train}, output=folder, **recipe)
            print(f"{name}, in {time.monotonic() - started:.0f} s: {kls(folder, test)}", flush=True)
