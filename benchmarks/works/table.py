"""One epoch over 3,200 reviews with MiniLM trained, from one Ludwig recipe. Timed from the file to the model."""

import logging
import time
from pathlib import Path
from typing import Any

from harness import MINILM, Result, Work, layer_weights

TARGET, ROWS, HELD_OUT = "Recommended IND", 3200, 64
ENCODER = {
    "type": "auto_transformer",
    "pretrained_model_name_or_path": MINILM,
    "trainable": True,
    "reduce_output": "mean",
}
RECIPE: dict[str, Any] = {
    "input_features": [
        {"name": "Review Text", "type": "text", "encoder": ENCODER},
        *({"name": name, "type": "number"} for name in ("Age", "Positive Feedback Count")),
        *({"name": name, "type": "category"} for name in ("Department Name", "Class Name")),
    ],
    "output_features": [{"name": TARGET, "type": "binary"}],
    "trainer": {"epochs": 1, "batch_size": 32, "learning_rate": 1e-4},
}


def tables(data: Path) -> tuple[Any, Any, Any]:
    import pandas

    train, test = (pandas.read_csv(data / f"clothing_reviews/{split}.csv") for split in ("train", "test"))
    return train[:ROWS], train[ROWS : ROWS + HELD_OUT], test


def ours(data: Path, scratch: Path, steps: int) -> Result:
    from regraft import evaluate, train

    rows, held_out, test = tables(data)
    started = time.perf_counter()
    model = train(
        output=scratch / "run", overwrite=True, device="cpu", data={"train": rows, "eval": held_out}, **RECIPE
    )
    seconds = time.perf_counter() - started
    tokens = sum(map(len, model.encoders.by_column["Review Text"].tokenize(list(rows["Review Text"].dropna()), None)))
    flops = 6 * layer_weights(model.backbones[0]) * tokens
    return Result([seconds], [evaluate(model, test)[f"{TARGET}/roc_auc"]], flops)


def peer(data: Path, scratch: Path, steps: int) -> Result:
    from ludwig.api import LudwigModel
    from sklearn.metrics import roc_auc_score

    rows, held_out, test = tables(data)
    started = time.perf_counter()
    model = LudwigModel(RECIPE | {"backend": {"type": "local"}}, logging_level=logging.ERROR, backend="local")
    model.train(
        training_set=rows, validation_set=held_out, output_directory=str(scratch), skip_save_processed_input=True
    )
    seconds = time.perf_counter() - started
    predicted = model.predict(test.copy(), batch_size=16, output_directory=str(scratch))[0]
    [column] = [name for name in predicted if name.endswith(("probabilities_True", "probabilities_1"))]
    return Result([seconds], [float(roc_auc_score(test[TARGET], predicted[column]))])


def shortfall(ours: float, theirs: float) -> float:
    return max(0.0, theirs - ours)


WORKS = {
    "table": Work(
        "a table with a trained text encoder", "ludwig", ours, {"Ludwig": peer}, "test ROC AUC", 0, gap=shortfall
    )
}
