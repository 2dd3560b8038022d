"""An unknown setting gets a suggestion only if one is close."""

import pytest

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
