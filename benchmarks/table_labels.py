"""Several labels on NLU++: a `set` target with the defaults, beside one-against-rest logistic regression.

Both read frozen MiniLM. Six of the 20 folds are trained on, and the others score.
"""

import argparse
import logging
import tempfile
import warnings
from itertools import product
from pathlib import Path

import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

import regraft
from regraft.tasks.tables.settings import DEFAULT_ENCODER

FOLDS, TRAIN_FOLDS = 20, 6


def read(folder: Path, folds: range) -> pd.DataFrame:
    rows = pd.concat([pd.read_json(folder / f"fold{fold % FOLDS}.json") for fold in folds], ignore_index=True)
    return rows[["text"]].assign(intents=[labels if isinstance(labels, list) else [] for labels in rows["intents"]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--domain", default="banking", choices=["banking", "hotels"])
    parser.add_argument("--first-folds", type=int, nargs="+", default=[0])
    parser.add_argument("--qualities", nargs="+", default=["best"], choices=["best", "fast"])
    arguments = parser.parse_args()
    logging.getLogger("regraft").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="sklearn")
    folder = arguments.folder / "task-specific-datasets/nlupp/data" / arguments.domain
    everything = read(folder, range(FOLDS))
    binarize, texts = MultiLabelBinarizer().fit(everything["intents"]).transform, everything["text"].tolist()
    vectors = dict(zip(texts, regraft.load(DEFAULT_ENCODER).embed(texts), strict=True))
    for first in arguments.first_folds:
        train = read(folder, range(first, first + TRAIN_FOLDS))
        test, scores = read(folder, range(first + TRAIN_FOLDS, first + FOLDS)), {}
        for quality in arguments.qualities:
            # An ensemble's data.eval chooses nothing. It only spares the nested folds.
            data = {"train": train} | ({"eval": test[:20]} if quality == "best" else {})
            with tempfile.TemporaryDirectory() as output:
                settings = {"output_features": "intents", "quality": quality, "output": output}
                metrics = regraft.evaluate(regraft.train(task="tabular", data=data, **settings), test)
            scores |= {
                quality: metrics["intents/f1"],
                f"{quality}'s calibration error": metrics["intents/calibration_error"],
            }
        for strength, class_weight in product((10, 100), (None, "balanced")):
            peer = OneVsRestClassifier(LogisticRegression(C=strength, class_weight=class_weight))
            peer.fit([vectors[text] for text in train["text"]], binarize(train["intents"]))
            predicted = peer.predict([vectors[text] for text in test["text"]])
            scores[f"C={strength}, {class_weight}"] = f1_score(binarize(test["intents"]), predicted, average="micro")
        print(
            f"{len(train)} rows from fold {first}:",
            {name: round(score, 3) for name, score in scores.items()},
            flush=True,
        )
