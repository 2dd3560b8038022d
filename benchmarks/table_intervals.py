"""The coverage of 90% intervals in each fifth of the predictions, on skewed prices, with the defaults.

With `--squared`, each model is also fitted with `loss: squared`, which keeps the target on its own scale.
"""

import argparse
import logging
import tempfile
import time
from itertools import product
from pathlib import Path

import pandas as pd

import regraft

TABLES = {"king_county": "multiple-regression-in-R/kc_house_data.csv", "diamonds": "seaborn-data/diamonds.csv"}
TRAIN_ROWS, TEST_ROWS, EXPLAINED_ROWS = 4000, 10_000, 50


def measure(table: pd.DataFrame, quality: str, loss: str | None, seed: int) -> str:
    table = table.drop(columns="id", errors="ignore").sample(frac=1, random_state=seed)
    train, test = table[:TRAIN_ROWS], table[-TEST_ROWS:]
    # An ensemble's data.eval chooses nothing. It only spares the nested folds.
    data = {"train": train} | ({"eval": table[TRAIN_ROWS : TRAIN_ROWS + 50]} if quality == "best" else {})
    with tempfile.TemporaryDirectory() as output:
        settings = {"output_features": [{"name": "price", "loss": loss}], "quality": quality, "train": {"seed": seed}}
        model = regraft.train(task="tabular", data=data, output=output, **settings)
        rows = model.predict(test, interval=0.9)
        start = time.process_time()
        model.predict(test[:EXPLAINED_ROWS], explain=True)
        seconds = (time.process_time() - start) / EXPLAINED_ROWS
    errors, fifths = rows["price_prediction"] - rows["price"], pd.qcut(rows["price_prediction"].rank(), 5, labels=False)
    coverage = rows["price"].between(rows["price_low"], rows["price_high"]).groupby(fifths).mean()
    widths = (rows["price_high"] - rows["price_low"]).groupby(fifths).median()
    return (
        f"RMSE {errors.pow(2).mean() ** 0.5:,.0f}, MAE {errors.abs().mean():,.0f}, "
        f"coverage {coverage.round(3).tolist()}, median width {widths.round().tolist()}, "
        f"least low end {rows['price_low'].min():,.0f}, {1000 * seconds:.0f} ms of CPU to explain a row"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--squared", action="store_true")
    parser.add_argument("--qualities", nargs="+", default=["best", "fast"], choices=["best", "fast"])
    arguments = parser.parse_args()
    logging.getLogger("regraft").setLevel(logging.ERROR)
    losses = [None, "squared"] if arguments.squared else [None]
    for loss, quality, seed, name in product(losses, arguments.qualities, arguments.seeds, TABLES):
        result = measure(pd.read_csv(arguments.folder / TABLES[name]), quality, loss, seed)
        print(f"{name}, {quality}, {loss or 'default'}, seed {seed}: {result}", flush=True)
