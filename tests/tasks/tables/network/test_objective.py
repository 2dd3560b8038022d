"""What keeps one network from overfitting few rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import regraft
from regraft.core.errors import DataError, RunError, SettingsError
from regraft.tasks.tables.columns.types import RAMP_HEIGHT, Number

import tiny
from runs import assert_same_weights, close


def bent(count, seed=0):
    """The target follows the logarithm of a column with a long tail. Three columns are noise."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(count, 5)), columns=list("abcdy"))
    return frame.assign(a=np.exp(2 * frame["a"]), y=frame["a"] + 0.3 * frame["y"])


def fit(rows, output="run", **settings):
    defaults = {"task": "tabular", "quality": "fast", "data.train": rows, "output_features": "y", "device": "cpu"}
    return regraft.train(output=output, **defaults | {key.replace("__", "."): value for key, value in settings.items()})


def interrupt(record):
    if record["step"] == 4 and not Path("once").exists():
        Path("once").touch()
        raise KeyboardInterrupt


def recipe_of(rows, **settings):
    with pytest.raises(KeyboardInterrupt):
        fit(rows, callbacks=interrupt, train__save_every=3, **settings)
    return yaml.safe_load(Path("run/recipe.yaml").read_text())


def forget_the_settings():
    record = json.loads(Path("run/run.json").read_text())
    del record["recipe"]["combiner"]["regularized"], record["recipe"]["combiner"]["ramps"]
    Path("run/run.json").write_text(json.dumps(record | {"format": 1}))


def ramps_of(values, count, asked):
    column = Number(name="a")
    column.fit(values, target=False)
    column.fit_ramps(values, count)
    return column.features(asked).dense[:, 2:] / RAMP_HEIGHT + 0.5


def test_each_ramp_rises_from_one_quantile_to_the_next():
    result = ramps_of([0, 1, 4, 16, 64], 4, [-5, 0.5, 4, 40, 1e9])
    close(result, [[0, 0, 0, 0], [0.5, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0.5], [1, 1, 1, 1]])
    close(ramps_of([0, 1, 5], 2, [None]), [[1, 0.25]])  # As the mean.


@pytest.mark.parametrize(("values", "count"), [([0] * 6 + [1, 2, 3], 2), ([0] * 8 + [1], 0), ([7, 7], 0), ([7], 0)])
def test_tied_quantiles_make_no_ramp(values, count):
    result = ramps_of(values, 4, values)
    assert result.shape == (len(values), count) and np.isfinite(result).all()


def test_few_rows_are_learned_better_and_the_model_opens_as_it_was():
    rows, test = bent(120), bent(500, 1)
    model, plain = fit(rows), fit(rows, "plain", combiner__regularized=False)
    assert regraft.evaluate(model, test)["y/rmse"] < 0.8 * regraft.evaluate(plain, test)["y/rmse"]
    pd.testing.assert_frame_equal(regraft.load("run").predict(test), model.predict(test))


def test_ramps_are_fitted_on_the_training_rows_alone():
    rows = bent(50)
    model = fit(rows, data__eval=bent(50, 1).assign(a=1e6), combiner__ramps=2, train__max_steps=1)
    column = model.schema.inputs[0]
    assert column.restored(np.array(column.edges)) == pytest.approx(rows["a"].quantile([0, 0.5, 1]).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "settings", "ramps", "rate", "decay"),
    [
        (12, {}, 3, 2e-3, 1),
        (640, {}, 6, 2e-3, 0.5),
        (640, {"train__learning_rate": 0.01}, 6, 0.01, 0.1),
        (640, {"train__weight_decay": 0, "combiner__ramps": 0}, 0, 2e-3, 0),
        (640, {"train__epochs": 1, "combiner__regularized": True}, 6, 2e-3, 0.5),
    ],
)
def test_the_defaults_follow_the_number_of_rows(rows, settings, ramps, rate, decay):
    result = recipe_of(bent(rows), data__eval=bent(9, 1), train__batch_size=32, **settings)
    assert (result["combiner"]["regularized"], result["combiner"]["ramps"]) == (True, ramps)
    assert (result["train"]["learning_rate"], result["train"]["weight_decay"]) == (rate, decay)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [(40, {"train__epochs": 9}), (40, {"train__max_steps": 9}), (40, {"encoder__trainable": True}), (6, {})],
)
def test_a_given_length_a_trained_backbone_or_no_held_out_row_turns_it_off(backbone, rows, settings):
    result = recipe_of(tiny.table(rows), model=backbone("bert"), output_features="liked", **settings)
    assert (result["combiner"]["regularized"], result["combiner"]["ramps"]) == (False, 0)
    assert (result["train"]["learning_rate"], result["train"]["weight_decay"]) == (1e-3, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_features": "animal", "combiner__ramps": 3}, "No input is a number"),
        ({"encoder__trainable": True, "combiner__regularized": True}, "is for frozen backbones"),
        ({"quality": "best", "combiner__ramps": 3}, "combiner.ramps is for one network"),
    ],
)
def test_what_could_not_take_effect_is_refused(backbone, settings, message):
    with pytest.raises(SettingsError, match=message):
        fit(tiny.table(40), model=backbone("bert"), output_features="liked", **settings)


@pytest.mark.parametrize(("name", "scale"), [("b", 1e200), ("b", 1e-200), ("y", 1e307), ("v", 1e200)])
def test_numbers_whose_squares_do_not_fit_a_float_are_refused(name, scale):
    rows = bent(30).assign(v=list(np.random.default_rng(0).normal(size=(30, 2))))
    with pytest.raises(DataError, match=f"'{name}' are too large or too small"):
        fit(rows.assign(**{name: rows[name] * scale}))


def test_three_held_out_rows_that_are_right_sharpen_it_less():
    rows = bent(63).eval("y = y > 0")
    easy = rows.nlargest(3, "a")
    settings = {"data__eval": easy, "train__max_steps": 30, "train__learning_rate": 0.02, "combiner__ramps": 0}
    settings |= {"train__weight_decay": 0, "train__keep": "last"}
    firm, loose = (fit(rows.drop(easy.index), str(on), combiner__regularized=on, **settings) for on in (True, False))
    assert_same_weights(firm, loose)
    assert 1 < firm.schema.targets[0].fit.sharpness < loose.schema.targets[0].fit.sharpness


def test_a_text_is_damped_and_its_run_goes_on_bit_for_bit(backbone):
    rows, settings = tiny.table(40), {"model": backbone("bert"), "output_features": "liked", "train__early_stop": 1}
    settings |= {"input_features": ["review", "size"], "train__batch_size": 8, "train__epochs": 2}
    settings |= {"combiner__regularized": True}
    recipe_of(rows, **settings)
    model = fit(rows, callbacks=interrupt, train__save_every=3, **settings)
    assert_same_weights(model, fit(rows, "unbroken", **settings))
    pd.testing.assert_frame_equal(regraft.load("run").predict(rows), model.predict(rows))
    prepared, ngrams = model.prepare(rows), model.columns[0].table.detach().numpy()
    [vectors], (text, number) = model.eval().encode_all(prepared), prepared.features.values()
    close(vectors["review"].detach(), 0.3 * np.hstack([text.dense, text.counts @ ngrams]))
    close(vectors["size"], number.dense)
    [vectors] = model.train().encode_all(prepared)
    dropped = vectors["review"][:, : text.dense.shape[1]].detach().numpy()[text.dense != 0] == 0
    assert dropped.mean() == pytest.approx(0.4, abs=0.07)


def test_a_run_that_began_before_there_was_the_setting_goes_on_without_it(monkeypatch):
    monkeypatch.setattr("regraft.tasks.tables.recipe.MAX_EPOCHS", 10)
    rows, settings = bent(40), {"callbacks": interrupt, "train__save_every": 3}
    recipe_of(rows, combiner__regularized=False)
    forget_the_settings()
    with pytest.raises(RunError, match=r"combiner\.regularized was None and is now True"):
        fit(rows, combiner__regularized=True, **settings)
    assert_same_weights(fit(rows, **settings), fit(rows, "unbroken", combiner__regularized=False))


def test_an_ensemble_from_before_the_setting_stays_one(one_nested_fold):
    board = fit(bent(20), quality=None).leaderboard
    forget_the_settings()
    assert board and fit(bent(20), quality=None).leaderboard == board
