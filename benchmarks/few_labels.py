"""Trains MiniLM on a BEIR folder's training queries with the defaults for few labels, and with those for many."""

import argparse
import logging
import tempfile
from pathlib import Path

import regraft

from harness import MINILM

# A given rate turns the defaults for few labels off.
SETTINGS = {"few": {}, "many": {"learning_rate": 5e-5}}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with qrels/train.tsv and qrels/test.tsv")
    parser.add_argument("--defaults", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--output", type=Path, help="keeps the rows and the runs")
    arguments = parser.parse_args()
    logging.getLogger("regraft").setLevel(logging.ERROR)
    regraft.tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.output or Path(scratch)
        if not (rows := folder / "rows.jsonl").exists():
            regraft.mine(MINILM, arguments.folder, rows, negatives=1)
        for seed in arguments.seeds:
            for name in arguments.defaults:
                train = SETTINGS[name] | {"seed": seed, "max_tokens": 16384}  # A whole step fits, so none is replayed.
                run = folder / f"{name}-{seed}"
                model = regraft.train(task="embed", model=MINILM, data={"train": rows}, train=train, output=run)
                metrics = regraft.evaluate(model, arguments.folder, baseline=MINILM)
                low, high = (metrics[f"difference/ndcg@10/{end}"] for end in ("low", "high"))
                change = f"{metrics['baseline/ndcg@10']:.3f} to {metrics['ndcg@10']:.3f} ({low:+.3f} to {high:+.3f})"
                print(f"The defaults for {name} labels, seed {seed}: nDCG@10 {change}", flush=True)
