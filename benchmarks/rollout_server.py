"""GRPO on whole weights, by the rule `words` of rates.py: in the process, or on a server that is killed halfway."""

import argparse
import logging
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import regraft

from harness import GPT2, read_rows
from rates import PROMPTS, RULES, TOKENS


class Server:
    def __init__(self, folder: str) -> None:
        self.folder, self.port = folder, 0
        self.start()
        assert self.process.stderr
        line = next(line for line in self.process.stderr if "Serving" in line)
        self.port = int(re.findall(r":(\d+)/", line)[0])

    def start(self) -> None:
        words = "serve", GPT2, "task=sft", f"serve.weights={self.folder}", "--port", str(self.port)
        self.process = subprocess.Popen([sys.executable, "-m", "regraft", *words], stderr=subprocess.PIPE, text=True)

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()


def reward(completions: list[str]) -> list[float]:
    return list(map(RULES["words"], completions))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("where", choices=["process", "server"])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("regraft").setLevel(logging.WARNING)
    texts = (row["text"] for row in read_rows(arguments.data / "sst2/train.jsonl"))
    rows = [{"prompt": start} for start in dict.fromkeys(" ".join(text.split()[:4]) for text in texts)]
    train = {"max_steps": arguments.steps, "batch_size": PROMPTS, "learning_rate": 1e-4, "seed": arguments.seed}
    rollout: dict[str, Any] = {"samples": 8, "max_new_tokens": TOKENS}
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder) if arguments.where == "server" else None

        def restart(record: dict[str, Any]) -> None:
            if server and record["step"] == arguments.steps // 2:
                server.kill()
                server.start()

        try:
            rollout |= {"server": f"http://127.0.0.1:{server.port}"} if server else {}
            recipe = {"data": {"train": rows}, "train": train, "rollout": rollout, "rewards": [reward]}
            regraft.train(task="grpo", model=GPT2, output=f"{folder}/run", callbacks=[restart], **recipe)
        finally:
            if server:
                server.kill()
        lines = read_rows(Path(folder, "run/metrics.jsonl"))
    rewards = [fmean(line["reward"] for line in lines[start : start + 5]) for start in range(0, len(lines), 5)]
    print("Reward, five steps at a time:", " ".join(f"{value:.2f}" for value in rewards))
    print(f"Largest sampler_gap: {max(line['sampler_gap'] or 0 for line in lines):.1e}")


if __name__ == "__main__":
    main()
