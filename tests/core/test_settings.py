"""An unknown setting gets a suggestion only if one is close."""

import pytest

import regraft
from regraft.commands.train import make_recipe
from regraft.core.errors import SettingsError
from regraft.training.settings import TrainSettings


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("train.lr", "train.learning_rate"),
        ("train.epoch", "train.epochs"),
        ("train.momentum", None),
        ("adapter.r", "adapter.rank"),
    ],
)
def test_a_hint_fits_or_is_not_given(key, hint):
    with pytest.raises(SettingsError, match=f"Did you mean {hint}" if hint else "See --help"):
        make_recipe(None, {"task": "embed", "model": "none", "data.train": "a.csv", key: 1})


@pytest.mark.parametrize("betas", [0, [0.9]])
def test_too_few_values_are_not_called_a_missing_setting(betas):
    with pytest.raises(SettingsError, match=r"train\.betas: Input should have more values"):
        TrainSettings.parse({"betas": betas}, "train.")


@pytest.mark.parametrize(("typo", "key"), [("widht", "width"), ("tpye", "type")])
def test_a_typo_in_a_lists_entry_gets_a_hint_from_that_entrys_keys(typo, key):
    recipe = {"output_features": ["y"], "data.train": "none.csv", "input_features": [{"name": "x", typo: 3}]}
    with pytest.raises(SettingsError, match=f"input_features.{typo}. Did you mean input_features.{key}"):
        regraft.train(**recipe)
