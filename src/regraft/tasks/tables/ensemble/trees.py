"""Gradient-boosted trees, by LightGBM. They are saved in its text format."""

import os
import sys
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from regraft.core.errors import ModelError, import_cleanly
from regraft.tasks.tables.columns.targets import NumericTarget, Target
from regraft.tasks.tables.ensemble.inputs import MemberInputs, Tensors
from regraft.tasks.tables.ensemble.member import CrossValidation, Member

MAX_ROUNDS, PATIENCE, MIN_GAIN = 3000, 50, 1e-5
MAX_OUTPUTS = 26
IS_MACOS = sys.platform == "darwin"


def load_lightgbm() -> Any:
    """Import LightGBM. On macOS it loads a second OpenMP runtime, whose worker threads would crash the process."""
    try:
        lightgbm = import_cleanly("lightgbm")
    except OSError as error:
        library = "`brew install libomp`" if IS_MACOS else "the package libgomp1"
        raise ModelError(f"LightGBM cannot be loaded. It needs OpenMP, from {library}.") from error
    if IS_MACOS:
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "True")  # Or the second runtime aborts as it starts.
        lightgbm.basic._LIB.LGBM_SetMaxThreads(1)  # Loading a model ignores `num_threads`.
    return lightgbm


def why_no_trees(target: Target) -> str | None:
    if target.width > MAX_OUTPUTS:
        return f"it has over {MAX_OUTPUTS} outputs"
    try:
        load_lightgbm()
    except ModelError as error:
        return str(error).rstrip(".")
    return None


class Trees(Member):
    time_share = 2
    options: ClassVar[dict[str, Any]] = {"bagging_fraction": 0.8, "bagging_freq": 1, "feature_fraction": 0.6}

    @classmethod
    def fit(cls, inputs: MemberInputs, cv: CrossValidation) -> Tensors:
        lightgbm, known = load_lightgbm(), (cv.weights > 0).numpy()
        matrix, folds, weights = _matrix(inputs)[known], cv.folds.numpy()[known], cv.weights.numpy()[known]
        splits = [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(cv.num_folds)]
        if not all(len(train) and len(held_out) for train, held_out in splits):
            return {}
        options = _options(cv, len(matrix)) | cls.options
        columns, tensors = cv.labels.reshape(len(known), -1).numpy()[known].T.copy(), {}

        def stop_at_deadline(state: Any) -> None:
            if cv.is_overdue:
                raise lightgbm.callback.EarlyStopException(state.iteration, state.evaluation_result_list)

        for index, labels in enumerate(columns):  # A set's labels, or a vector's numbers.
            callbacks = [lightgbm.early_stopping(PATIENCE, verbose=False, min_delta=MIN_GAIN), stop_at_deadline]
            rows = lightgbm.Dataset(matrix, labels, weight=weights)
            result = lightgbm.cv(options, rows, MAX_ROUNDS, splits, callbacks=callbacks, return_cvbooster=True)
            if cv.is_overdue and index + 1 < len(columns):
                return {}
            for fold, booster in enumerate(result["cvbooster"].boosters):
                text = bytearray(booster.model_to_string().encode())
                tensors[f"{fold}/{index}"] = torch.frombuffer(text, dtype=torch.uint8)
        return tensors

    def outputs(self, fold: int, inputs: MemberInputs) -> Tensor:
        matrix, options = _matrix(inputs), {"raw_score": True, "num_threads": torch.get_num_threads()}
        count = sum(key.startswith(f"{fold}/") for key in self.tensors)
        outputs = [self._boosters[f"{fold}/{index}"].predict(matrix, **options) for index in range(count)]
        return torch.from_numpy(np.column_stack(outputs)).float()

    @cached_property
    def _boosters(self) -> dict[str, Any]:
        booster, texts = load_lightgbm().Booster, {key: text for key, text in self.tensors.items() if "/" in key}
        return {key: booster(model_str=text.numpy().tobytes().decode()) for key, text in texts.items()}


class StackedTrees(Trees):
    """Extremely randomized trees that also read the linear member's outputs, and through those all the n-grams."""

    options: ClassVar[dict[str, Any]] = {"extra_trees": True, "feature_fraction": 0.8}


def _matrix(inputs: MemberInputs) -> Any:
    return torch.cat([inputs.numbers, inputs.frequent, inputs.components, inputs.stacked], 1).numpy()


def _options(cv: CrossValidation, rows: int) -> dict[str, Any]:
    loss: dict[str, Any]
    if isinstance(cv.target, NumericTarget):
        loss = {"objective": "huber", "alpha": 1} if cv.target.fit.loss == "huber" else {"objective": "l2"}
    elif cv.target.column.type == "category":
        loss = {"objective": "multiclass", "num_class": cv.target.width}
    else:
        loss = {"objective": "binary"}
    return loss | {
        "learning_rate": 0.05,
        "num_leaves": int(np.clip(rows // 100, 8, 63)),
        "min_data_in_leaf": int(np.clip(rows // 100, 2, 20)),
        "lambda_l2": 1,
        "feature_pre_filter": False,
        "deterministic": True,
        "force_col_wise": True,
        "seed": cv.seed % (1 << 31),
        "num_threads": torch.get_num_threads(),
        "verbosity": -1,
    }
