"""The quality on test data of the example recipes that train a table's backbone.

FOLDER holds clothing_reviews/{train,test}.csv and sst2/{train,dev,test}.jsonl.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import regraft

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
TARGET = "Recommended IND"


def run(recipe: str, test: str, metric: str) -> None:
    with tempfile.TemporaryDirectory() as output:
        started = time.monotonic()
        model = regraft.train(EXAMPLES / recipe, output=output)
        minutes = (time.monotonic() - started) / 60
        print(f"{recipe}: {metric} {regraft.evaluate(model, test)[metric]:.4f}, trained in {minutes:.1f} minutes")


TRIALS = {
    "trained": lambda: run("table_trained.yaml", "clothing_reviews/test.csv", f"{TARGET}/roc_auc"),
    "sst2": lambda: run("classify.yaml", "sst2/test.jsonl", "label/accuracy"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--only", nargs="+", choices=list(TRIALS), default=list(TRIALS))
    arguments = parser.parse_args()
    with contextlib.chdir(arguments.folder):
        for name in arguments.only:
            TRIALS[name]()
