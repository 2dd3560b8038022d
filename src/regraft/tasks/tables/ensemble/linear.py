"""Ridge and logistic regression, by scikit-learn. The out-of-fold loss chooses the L2 penalty."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from regraft.tasks.tables.columns.targets import NumericTarget, SetTarget
from regraft.tasks.tables.ensemble.inputs import MemberInputs, Tensors
from regraft.tasks.tables.ensemble.member import CrossValidation, Member

PENALTIES = [10 ** (power / 2) for power in range(4, -4, -1)]
# The inputs' scales, beside TF-IDF rows of norm 1. The smaller the scale, the stronger the penalty's effect.
NUMBERS_SCALE, RAMPS_SCALE, VECTORS_SCALE = 0.5, 0.4, 0.7
HUBER_ITERATIONS = 5
PLACEHOLDER_WEIGHT = 1e-3
MAX_PLATT_CELLS = 1 << 19


class Linear(Member):
    """Reads the columns, TF-IDF, the backbones' embeddings, and the piecewise-linear encoding of each number."""

    time_share = 2.5

    @staticmethod
    def dense(inputs: MemberInputs) -> Tensor:
        blocks = NUMBERS_SCALE * inputs.numbers, RAMPS_SCALE * inputs.ramps, VECTORS_SCALE * inputs.vectors
        return torch.cat(blocks, 1)

    @classmethod
    def fit(cls, inputs: MemberInputs, cv: CrossValidation) -> Tensors:
        dense = cls.dense(inputs)
        matrix = sparse.hstack([sparse.csr_array(dense.numpy()), inputs.counts], "csr", np.float64)
        fit_path = _ridge_path if isinstance(cv.target, NumericTarget) else _logistic_path
        paths = [fit_path(matrix[rows], cv, rows) for rows in map(np.flatnonzero, cv.train_weights.numpy())]
        best, best_loss = {}, math.inf
        is_set = isinstance(cv.target, SetTarget)
        for penalty in PENALTIES:
            with warnings.catch_warnings(action="ignore"):  # A fit that has not converged is judged by its loss.
                weights = torch.from_numpy(np.stack([next(path) for path in paths])).float().contiguous()
            if is_set:
                weights = _platt_scaled(weights, _out_of_fold(weights, dense, inputs.counts, cv), cv)
            loss = cv.loss(_out_of_fold(weights, dense, inputs.counts, cv))
            # Under strong penalties the loss is nearly flat, so a slight rise does not end the search there.
            has_stalled = loss > best_loss * (1.002 if penalty > 1 else 0.9995)
            if loss < best_loss:
                best, best_loss = {"weights": weights}, loss
            # Platt scaling undoes most of a strong penalty, so a set's loss may rise and then fall far lower.
            if (has_stalled and not is_set) or cv.is_overdue:
                break
        return best

    def outputs(self, fold: int, inputs: MemberInputs) -> Tensor:
        return _predict(self.tensors["weights"][fold], self.dense(inputs), inputs.counts)


class PlainLinear(Linear):
    """Reads only the columns and TF-IDF. New ensembles do not have it, but saved ones may."""

    @staticmethod
    def dense(inputs: MemberInputs) -> Tensor:
        return NUMBERS_SCALE * inputs.numbers


def _predict(weights: Tensor, dense: Tensor, counts: sparse.csr_array) -> Tensor:
    intercept, dense_weights, sparse_weights = torch.split(weights, [1, dense.shape[1], counts.shape[1]])
    return intercept + dense @ dense_weights + torch.from_numpy(counts @ sparse_weights.numpy())


def _out_of_fold(weights: Tensor, dense: Tensor, counts: sparse.csr_array, cv: CrossValidation) -> Tensor:
    outputs = torch.stack([_predict(fold_weights, dense, counts) for fold_weights in weights])
    return outputs[cv.folds.clamp(min=0), torch.arange(len(dense))]


def _label_odds(cv: CrossValidation) -> Any:
    """The odds of each of a set's labels, which are never zero or infinite."""
    positives = cv.weights @ cv.labels
    return ((positives + 0.5) / (cv.weights.sum() - positives + 0.5)).double().numpy()


def _platt_scaled(weights: Tensor, out_of_fold: Tensor, cv: CrossValidation) -> Tensor:
    """Turns a set's balanced logits into log-odds, by three numbers that all labels share."""
    from sklearn.linear_model import LogisticRegression

    width, priors = cv.target.width, np.log(_label_odds(cv))
    rows = np.flatnonzero(cv.weights * (cv.folds >= 0))
    rows = rows[:: len(rows) * width // MAX_PLATT_CELLS + 1]
    cells = np.column_stack([out_of_fold[rows].ravel(), np.tile(priors, len(rows))])
    # Two empty cells make sure of both classes.
    cells, labels = np.vstack([cells, np.zeros((2, 2))]), np.append(cv.labels[rows].ravel(), [0, 1])
    cell_weights = np.append(cv.weights[rows].repeat_interleave(width), [PLACEHOLDER_WEIGHT] * 2)
    model = LogisticRegression(solver="newton-cholesky").fit(cells, labels, cell_weights)
    scaled = weights * float(model.coef_[0, 0])
    scaled[:, 0] += torch.from_numpy(model.coef_[0, 1] * priors + model.intercept_).float()
    return scaled


def _ridge_path(matrix: Any, cv: CrossValidation, rows: Any) -> Iterator[Any]:
    """For each penalty, [1 + features, width], with the intercept first."""
    from sklearn.linear_model import Ridge

    is_huber = cv.target.fit.loss == "huber"
    matrix, labels, weights = _training_set(matrix, cv, rows, np.zeros((1, cv.target.width)))
    residuals = labels
    for penalty in PENALTIES:
        model = Ridge(penalty if is_huber else penalty / 2)
        for _ in range(HUBER_ITERATIONS if is_huber else 1):
            # Huber's loss is least squares, repeated with less weight on the rows that lie far off.
            damping = np.abs(residuals).max(1).clip(min=1) if is_huber else 1
            model.fit(matrix, labels, weights / damping)
            residuals = labels - model.predict(matrix).reshape(labels.shape)
        yield _coefficients(model)


def _logistic_path(matrix: Any, cv: CrossValidation, rows: Any) -> Iterator[Any]:
    """As `_ridge_path`. A set has one model for each label, whose positives weigh as much in all as its negatives.

    Otherwise the penalty would hold a rare label back more than a common one.
    """
    from sklearn.linear_model import LogisticRegression

    width, is_category = cv.target.width, cv.target.column.type == "category"
    every_class = np.arange(width)[:, None] if is_category else np.repeat([[0], [1]], width, 1)
    matrix, labels, weights = _training_set(matrix, cv, rows, every_class)
    balances = [{0: 1, 1: 1 / odds} for odds in _label_odds(cv)] if isinstance(cv.target, SetTarget) else [None]
    models = [LogisticRegression(solver="newton-cg", warm_start=True, class_weight=balance) for balance in balances]
    for penalty in PENALTIES:
        for model, column in zip(models, labels.T, strict=True):
            model.set_params(C=1 / penalty).fit(matrix, column, weights)
        coefficients = np.hstack([_coefficients(model) for model in models])
        # For two classes, scikit-learn gives only the difference of their logits.
        yield coefficients * [-0.5, 0.5] if is_category and width == 2 else coefficients


def _training_set(matrix: Any, cv: CrossValidation, rows: Any, placeholders: Any) -> tuple[Any, Any, Any]:
    """Adds an empty row of negligible weight for each placeholder label, since a fold may lack a class."""
    matrix = sparse.vstack([matrix, sparse.csr_array((len(placeholders), matrix.shape[1]))], "csr")
    labels = np.vstack([cv.labels.reshape(len(cv.labels), -1).numpy()[rows], placeholders])
    weights = np.append(cv.weights.numpy()[rows], np.full(len(placeholders), PLACEHOLDER_WEIGHT))
    return matrix.toarray() if matrix.nnz > math.prod(matrix.shape) / 5 else matrix, labels, weights


def _coefficients(model: Any) -> Any:
    return np.vstack([model.intercept_, np.atleast_2d(model.coef_).T])
