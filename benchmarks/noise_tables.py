"""The ROC AUC that a run reports for tables of pure noise. On average it must be a half."""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import regraft


def reported_auc(rows: int, seed: int, quality: str) -> float:
    """Of eight normal inputs, and a balanced target that they say nothing about."""
    inputs = np.random.default_rng([rows, seed]).normal(size=(rows, 8))
    table = pd.DataFrame(inputs).add_prefix("x").assign(y=np.arange(rows) % 2 == 0)
    with tempfile.TemporaryDirectory() as folder:
        regraft.train(task="tabular", data={"train": table}, output_features="y", quality=quality, output=folder)
        area = json.loads(Path(folder, "run.json").read_text())["result"]["after"]["y/roc_auc"]
    return np.nan if area is None else float(area)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[30, 100, 1000])
    parser.add_argument("--tables", type=int, nargs="+", default=[60, 40, 4], help="how many of each size")
    parser.add_argument("--quality", choices=["best", "fast"], default="best")
    arguments = parser.parse_args()
    logging.getLogger("regraft").setLevel(logging.ERROR)
    regraft.tune_process()
    for rows, count in zip(arguments.rows, arguments.tables, strict=True):
        areas = pd.Series([reported_auc(rows, seed, arguments.quality) for seed in range(count)]).dropna()
        print(f"{len(areas)} tables of {rows} rows: {areas.mean():.3f}, standard error {areas.sem():.3f}", flush=True)
