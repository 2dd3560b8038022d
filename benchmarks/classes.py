"""Trains a classifier on few labels with the defaults, beside SetFit and logistic regression on the same backbone.

The files have `text` and `label`. Each time runs from the model's name to a trained classifier, loading included.
SetFit is left out unless it is installed, and where rows have several labels.
"""

import argparse
import importlib
import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

import regraft

from harness import MINILM, read_rows

Rows = list[dict[str, Any]]
Predict = Callable[[list[str]], Any]
# Its default pairs every two rows, which on banking77 is over 100,000 pairs. Its paper draws 20 of each kind for a row.
SETFIT_SETTINGS = {
    "quickest": {"num_iterations": 1, "batch_size": 32, "body_learning_rate": 1e-4},
    "quick": {"num_iterations": 5, "batch_size": 32, "body_learning_rate": 1e-4},
    "paper": {"num_iterations": 20, "batch_size": 16},
    "default": {},
}


def ours(model: str, rows: Rows, seed: int, scratch: Path) -> Predict:
    trained = regraft.train(task="classify", model=model, data={"train": rows}, train={"seed": seed}, output=scratch)
    return trained.predict


def logistic_regression(model: str, rows: Rows, seed: int, scratch: Path) -> Predict:
    embedder, labels = regraft.load(model, task="embed"), [row["label"] for row in rows]
    vectors, regression = embedder.embed([row["text"] for row in rows]), LogisticRegression(C=100, max_iter=1000)
    if not isinstance(labels[0], list):
        regression.fit(vectors, labels)
        return lambda texts: regression.predict(embedder.embed(texts))
    binarizer = MultiLabelBinarizer()
    one_against_rest = OneVsRestClassifier(regression.set_params(class_weight="balanced"))
    one_against_rest.fit(vectors, binarizer.fit_transform(labels))
    return lambda texts: binarizer.inverse_transform(one_against_rest.predict(embedder.embed(texts)))


def setfit(settings: dict[str, Any], model: str, rows: Rows, seed: int, scratch: Path) -> Predict:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    quiet = {"report_to": "none", "save_strategy": "no", "show_progress_bar": False}
    arguments = TrainingArguments(output_dir=str(scratch), seed=seed, **quiet, **settings)
    classifier = SetFitModel.from_pretrained(model, head_params={"C": 100, "max_iter": 1000})
    Trainer(model=classifier, args=arguments, train_dataset=Dataset.from_list(rows)).train()
    return classifier.predict


def micro_f1(predicted: Any, rows: Rows) -> float:
    """With one label for each row, this is the accuracy."""

    def as_set(labels: Any) -> set[str]:
        return set(map(str, labels)) if isinstance(labels, list | tuple) else {str(labels)}

    pairs = [(as_set(labels), as_set(row["label"])) for labels, row in zip(predicted, rows, strict=True)]
    return 2 * sum(len(first & second) for first, second in pairs) / sum(len(a) + len(b) for a, b in pairs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, help="use only the first N of each file")
    parser.add_argument("--setfit", nargs="*", choices=SETFIT_SETTINGS, default=["quickest", "quick", "paper"])
    arguments = parser.parse_args()
    logging.getLogger("regraft").setLevel(logging.ERROR)
    regraft.tune_process()
    train, test = (read_rows(path, arguments.rows) for path in (arguments.train, arguments.test))
    train = [
        {"text": row["text"], "label": row["label"] if isinstance(row["label"], list) else str(row["label"])}
        for row in train
    ]
    sides = {"Logistic regression": logistic_regression, "regraft": ours}
    if arguments.setfit and not isinstance(train[0]["label"], list):
        try:
            importlib.import_module("setfit")

            sides |= {f"SetFit, {name}": partial(setfit, SETFIT_SETTINGS[name]) for name in arguments.setfit}
        except ImportError as error:
            print(f"SetFit is left out: {error}")
    print("| | Accuracy, or micro F1 | Its deviation | Seconds | CPU seconds |\n|---|---|---|---|---|")
    for name, side in sides.items():
        scores, seconds, cpu_seconds = [], [], []
        for seed in range(1 if side is logistic_regression else arguments.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                started, cpu_started = time.monotonic(), time.process_time()
                predict = side(arguments.model, train, seed, Path(scratch, "run"))
                seconds.append(time.monotonic() - started)
                cpu_seconds.append(time.process_time() - cpu_started)
                scores.append(micro_f1(predict([row["text"] for row in test]), test))
        deviation = f"{stdev(scores):.3f}" if len(scores) > 1 else ""
        print(
            f"| {name} | {fmean(scores):.3f} | {deviation} | {fmean(seconds):.0f} | {fmean(cpu_seconds):.0f} |",
            flush=True,
        )
