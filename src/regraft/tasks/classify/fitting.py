"""What a classifier fits without a gradient: a new output layer, its temperature and its thresholds."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit

from regraft.data.label_set import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSet
from regraft.data.shapes.labels import LabelledRow
from regraft.evaluation.calibration import fit_label_thresholds, fit_temperature
from regraft.models.classifiers.classifier import Classifier

Array = NDArray[Any]
# scikit-learn's C, for features that lie at a mean distance of 1 from their centre.
INVERSE_PENALTIES = {SINGLE_LABEL: 10.0, MULTI_LABEL: 100.0, REGRESSION: 1.0}
FOLDS = 5
CERTAIN = 10.0  # The logit of a label that every row has, and minus that of one that none has.


class HeadFitter:
    """Keeps the output layer and its calibration in step with the backbone.

    Neither changes what a step trains, and both follow from the weights alone, so a resumed run needs no state of it.
    """

    def __init__(
        self, model: Classifier, rows: Sequence[LabelledRow], calibration: Sequence[LabelledRow], refits: bool
    ) -> None:
        """`rows` fit the output layer: once if it is new, and with `refits` whenever the backbone has changed."""
        self.model, self.rows, self.calibration, self.refits = model, rows, calibration, refits
        self._temperature = 1.0
        if not (model.has_new_head or refits):
            return
        features, targets = self._features(rows), model.label_set.targets(rows)
        if model.label_set.problem_type == REGRESSION:
            model.logit_scale = float(targets.std()) or 1.0  # The head is trained on numbers of a usual size.
            targets = targets / model.logit_scale
        elif not calibration:  # The backbone has not seen these rows yet, so folds of them can stand in for new ones.
            self._temperature = self._calibrate(*self._out_of_fold(features, targets))
        self._fit_output_layer(features, targets)

    def fit(self) -> None:
        model, targets_of = self.model, self.model.label_set.targets
        if self.refits:
            self._fit_output_layer(self._features(self.rows), targets_of(self.rows))
        if self.calibration:
            logits = model.infer(model, (row.input for row in self.calibration))
            if np.isfinite(logits).all():
                model.logit_scale = 1 / self._calibrate(logits, targets_of(self.calibration))

    def _features(self, rows: Sequence[LabelledRow]) -> Array:
        return self.model.infer(self.model.features, (row.input for row in rows)).astype(np.float64)

    def _calibrate(self, logits: Array, targets: Array) -> float:
        """Set any thresholds, and return the temperature."""
        temperature = fit_temperature(logits, targets) if len(targets) else 1.0
        if self.model.label_set.problem_type == MULTI_LABEL:
            self.model.thresholds = fit_label_thresholds(expit(logits / temperature), targets).tolist()
        return temperature

    def _out_of_fold(self, features: Array, targets: Array) -> tuple[Array, Array]:
        """The logits and the targets of the rows that a layer fitted on other rows could get right."""
        folds = np.empty(len(targets), int)
        folds[np.argsort(targets if targets.ndim == 1 else targets.argmax(1), kind="stable")] = range(len(targets))
        folds %= FOLDS
        logits, is_known = np.zeros((len(targets), len(self.model.labels))), np.ones(len(targets), bool)
        for is_out in (folds == fold for fold in np.unique(folds)):
            weight, bias = self._solve(features[~is_out], targets[~is_out])
            logits[is_out] = features[is_out] @ weight.T + bias
            if targets.ndim == 1:
                is_known[is_out] = np.isin(targets[is_out], targets[~is_out])
        return logits[is_known], targets[is_known]

    def _solve(self, features: Array, targets: Array) -> tuple[Array, Array]:
        return fit_linear(features, targets, self.model.label_set, self.model.output_layer.bias is not None)

    @torch.no_grad()
    def _fit_output_layer(self, features: Array, targets: Array) -> None:
        # Every process takes the first one's, since a solver's last digits depend on the machine.
        solution = self.model.world.on_main(lambda: self._solve(np.nan_to_num(features), targets))
        for weight, values in zip(self.model.output_layer.parameters(), solution, strict=False):
            weight.copy_(torch.from_numpy(values / self._temperature))


def fit_linear(features: Array, targets: Array, label_set: LabelSet, has_bias: bool) -> tuple[Array, Array]:
    """The weight, [classes, width], and the bias of a logistic or a ridge regression."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge

    problem_type, num_classes = label_set.problem_type, len(label_set.classes)
    centre = features.mean(0)
    spread = np.linalg.norm(features - centre, axis=1).mean() or 1.0
    inputs = (features - centre * has_bias) / spread
    weight, bias = np.zeros((num_classes, features.shape[1])), np.full(num_classes, -CERTAIN)

    def logistic(labels: Array) -> Any:
        regression = LogisticRegression(C=INVERSE_PENALTIES[problem_type], fit_intercept=has_bias, max_iter=300)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of many classes with few rows.
            warnings.simplefilter("ignore", ConvergenceWarning)
            return regression.fit(inputs, labels)

    if problem_type == REGRESSION:
        ridge = Ridge(1 / INVERSE_PENALTIES[problem_type], fit_intercept=has_bias).fit(inputs, targets)
        weight[0], bias[0] = ridge.coef_, ridge.intercept_
    elif problem_type == MULTI_LABEL:
        bias[targets.all(0)] = CERTAIN
        for label in np.flatnonzero(targets.any(0) & ~targets.all(0)):
            fitted = logistic(targets[:, label])
            [weight[label]], [bias[label]] = fitted.coef_, fitted.intercept_
    elif len(present := np.unique(targets)) > 1:
        fitted = logistic(targets)
        halves = np.array([-0.5, 0.5]) if len(present) == 2 else np.ones(1)  # Two classes get one row of log-odds.
        weight[present], bias[present] = fitted.coef_ * halves[:, None], fitted.intercept_ * halves
    weight /= spread
    return weight, (bias - weight @ centre) * has_bias
