import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import f1_score

from regraft.evaluation.calibration import calibration_error, fit_label_thresholds, fit_temperature, fit_threshold
from regraft.evaluation.result import is_lower_better


def test_the_calibration_error_is_the_mean_gap_in_each_bin_and_counts_repeat_examples():
    probabilities, outcomes = np.array([0.95, 1.0, 0.3, 0.3]), np.array([True, False, True, False])
    errors = calibration_error(np.array([[1.0, 1, 1, 1], [2, 0, 0, 1], [0, 0, 0, 0]]), probabilities, outcomes)
    assert errors == pytest.approx([(0.95 + 0.4) / 4, (0.1 + 0.3) / 3, np.nan], nan_ok=True)
    assert np.isnan(calibration_error(np.ones((1, 0)), np.empty(0), np.empty(0, bool))).all()
    assert is_lower_better("label/calibration_error")


def test_the_temperature_undoes_overconfidence_of_a_softmax_and_of_sigmoids():
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(4000, 3))
    classes = random.multinomial(1, softmax(logits, 1)).argmax(1)
    assert fit_temperature(3 * logits, classes) == pytest.approx(3, rel=0.06)
    assert fit_temperature(3 * logits, random.random(logits.shape) < expit(logits)) == pytest.approx(3, rel=0.06)
    assert 0.7 < fit_temperature(logits[:4], logits[:4].argmax(1)) < 1
    assert fit_temperature(logits[:0], classes[:0]) == pytest.approx(1)


def test_a_threshold_lies_between_the_classes():
    assert fit_threshold(np.array([0.1, 0.2, 0.3, 0.9]), np.array([0, 0, 1, 1])) == pytest.approx(0.25)


def test_rare_labels_keep_near_the_shared_threshold_and_a_common_one_gets_its_own():
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(20_000, 21)) + [0, *[-6] * 20]
    labels, probabilities = random.random(logits.shape) < expit(logits), expit(logits - 2 * (np.arange(21) == 0))
    seen, new = slice(600), slice(600, None)
    thresholds = fit_label_thresholds(probabilities[seen], labels[seen])
    unshrunk = [fit_threshold(*label) for label in zip(probabilities[seen].T, labels[seen].T, strict=True)]
    scores = [f1_score(labels[new], probabilities[new] >= t, average="micro") for t in (thresholds, unshrunk, 0.5)]
    assert scores[0] > max(scores[1:]) and np.ptp(thresholds[1:]) < 0.1 and thresholds[0] < thresholds[1:].min()
    assert fit_label_thresholds(probabilities[:3], np.zeros((3, 21))).tolist() == [0.5] * 21
