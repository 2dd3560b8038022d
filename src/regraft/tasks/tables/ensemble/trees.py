"""Gradient-boosted trees, by LightGBM. They are kept in its text format."""

import os
import sys
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from regraft.core.errors import ModelError, import_cleanly
from regraft.tasks.tables.columns.targets import Quantity, Target
from regraft.tasks.tables.ensemble.design import Design, Tensors
from regraft.tasks.tables.ensemble.member import Job, Member

MOST_ROUNDS, PATIENCE, LEAST_GAIN = 3000, 50, 1e-5
MOST_OUTPUTS = 26
IS_MACOS = sys.platform == "darwin"


def load_lightgbm() -> Any:
    """On macOS, torch and LightGBM each load an OpenMP runtime, and the second's worker threads crash the process."""
    try:
        lightgbm = import_cleanly("lightgbm")
    except OSError as error:
        library = "`brew install libomp`" if IS_MACOS else "the package libgomp1"
        raise ModelError(f"LightGBM cannot be loaded. It needs OpenMP, from {library}.") from error
    if IS_MACOS:
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "True")  # Or the second runtime aborts as it starts.
        lightgbm.basic._LIB.LGBM_SetMaxThreads(1)  # Reading a model's text heeds no `num_threads`.
    return lightgbm


class Trees(Member):
    effort = 2
    options: ClassVar[dict[str, Any]] = {"bagging_fraction": 0.8, "bagging_freq": 1, "feature_fraction": 0.6}

    @staticmethod
    def matrix(design: Design, base: Tensor) -> Any:
        return torch.cat([design.numbers, design.frequent, design.components], 1).numpy()

    @classmethod
    def obstacle(cls, target: Target) -> str | None:
        if target.width > MOST_OUTPUTS:
            return f"it has over {MOST_OUTPUTS} outputs"
        try:
            load_lightgbm()
        except ModelError as error:
            return str(error).rstrip(".")
        return None

    @classmethod
    def fit(cls, design: Design, base: Tensor, job: Job) -> Tensors:
        lightgbm, known = load_lightgbm(), (job.weights > 0).numpy()
        matrix, folds, weights = cls.matrix(design, base)[known], job.folds.numpy()[known], job.weights.numpy()[known]
        sides = [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(job.count)]
        if not all(len(side) for pair in sides for side in pair):
            return {}
        options = _options(job, len(matrix)) | cls.options
        columns, tensors = job.gold.reshape(len(known), -1).numpy()[known].T.copy(), {}

        def watch_time(state: Any) -> None:
            if job.is_overdue:
                raise lightgbm.callback.EarlyStopException(state.iteration, state.evaluation_result_list)

        for place, gold in enumerate(columns):  # A set's labels, or a vector's numbers.
            stops = [lightgbm.early_stopping(PATIENCE, verbose=False, min_delta=LEAST_GAIN), watch_time]
            rows = lightgbm.Dataset(matrix, gold, weight=weights)
            found = lightgbm.cv(options, rows, MOST_ROUNDS, sides, callbacks=stops, return_cvbooster=True)
            if job.is_overdue and place + 1 < len(columns):
                return {}
            for fold, booster in enumerate(found["cvbooster"].boosters):
                text = bytearray(booster.model_to_string().encode())
                tensors[f"{fold}/{place}"] = torch.frombuffer(text, dtype=torch.uint8)
        return tensors

    def outputs(self, fold: int, design: Design, base: Tensor) -> Tensor:
        matrix, options = self.matrix(design, base), {"raw_score": True, "num_threads": torch.get_num_threads()}
        count = sum(key.startswith(f"{fold}/") for key in self.tensors)
        found = [self._boosters[f"{fold}/{place}"].predict(matrix, **options) for place in range(count)]
        return torch.from_numpy(np.column_stack(found)).float()

    @cached_property
    def _boosters(self) -> dict[str, Any]:
        booster = load_lightgbm().Booster
        return {key: booster(model_str=own.numpy().tobytes().decode()) for key, own in self.tensors.items()}


class StackedTrees(Trees):
    """They read the linear member too, which sums up all the words. Their splits are random, and so smoother."""

    options: ClassVar[dict[str, Any]] = {"extra_trees": True, "feature_fraction": 0.8}

    @staticmethod
    def matrix(design: Design, base: Tensor) -> Any:
        return np.hstack([Trees.matrix(design, base), base.numpy()])


def _options(job: Job, rows: int) -> dict[str, Any]:
    if isinstance(job.target, Quantity):
        loss: dict[str, Any] = (
            {"objective": "huber", "alpha": 1} if job.target.fit.loss == "huber" else {"objective": "l2"}
        )
    elif job.target.column.type == "category":
        loss = {"objective": "multiclass", "num_class": job.target.width}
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
        "seed": job.seed % (1 << 31),
        "num_threads": torch.get_num_threads(),
        "verbosity": -1,
    }
