"""The sweep behind the default rates of GRPO and PPO: short runs on simple rules, each scored from 0 to 1.

Prompts are the first words of SST-2's training rows. None is met twice, so each step's reward is on unseen ones.
"""

import argparse
import logging
import re
import tempfile
from itertools import product
from pathlib import Path
from statistics import fmean

import regraft

from harness import GPT2, read_rows

PROMPTS, TOKENS = 4, 12


def words_of(text: str) -> list[str]:
    return re.findall(r"[a-z']+", text.lower())


RULES = {
    "words": lambda text: fmean(word in words_of(text) for word in ("and", "you", "not")),
    "five": lambda text: max(0, 1 - abs(len(words_of(text.partition(".")[0])) - 5) / 5) if "." in text else 0,
    "no-e": lambda text: min(1, len({word for word in words_of(text) if "e" not in word}) / 10),
    "s-words": lambda text: min(1, len({word for word in words_of(text) if word.startswith("s")}) / 3),
}


def run(rows: list[dict[str, str]], rule: str, steps: int, recipe: dict[str, object]) -> str:
    def reward(completions: list[str]) -> list[float]:
        return list(map(RULES[rule], completions))

    recipe |= {"train.max_steps": steps, "train.batch_size": PROMPTS, "rollout.max_new_tokens": TOKENS}
    with tempfile.TemporaryDirectory() as folder:
        regraft.train(output=folder, rewards=[reward], data={"train": rows}, rollout={"samples": 8}, **recipe)
        lines = read_rows(Path(folder, "metrics.jsonl"))
    ends = {name: (lines[0][name], fmean(line[name] for line in lines[-5:])) for name in ("reward", "entropy")}
    moves = ", ".join(f"{name} {first:.2f} to {last:.2f}" for name, (first, last) in ends.items())
    return f"{moves}, drift {lines[-1]['drift']:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--task", default="grpo")
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--rank", type=int, default=16, help="0 trains the whole model")
    parser.add_argument("--rules", nargs="+", default=list(RULES), choices=RULES)
    parser.add_argument("--rates", nargs="+", type=float, default=[None], help="default: regraft's")
    parser.add_argument("--schedules", nargs="+", default=[None], help="default: regraft's")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    logging.getLogger("regraft").setLevel(logging.ERROR)
    regraft.tune_process()
    texts = (row["text"] for row in read_rows(arguments.data / "sst2/train.jsonl"))
    rows = [{"prompt": start} for start in dict.fromkeys(" ".join(text.split()[:4]) for text in texts)]
    for rule, schedule, rate in product(arguments.rules, arguments.schedules, arguments.rates):
        recipe = {"task": arguments.task, "model": arguments.model, "adapter.rank": arguments.rank or None}
        recipe |= {"train.learning_rate": rate} | ({"train.schedule": schedule} if schedule else {})
        result = run(rows, rule, arguments.steps, recipe)
        print(
            f"{arguments.task} {arguments.model} rank {arguments.rank}, {rule}, {schedule} {rate}: {result}", flush=True
        )


if __name__ == "__main__":
    main()
