import pytest

from regraft.tasks.tables.ensemble import mlp, trees


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    """On tables with no noise, an ensemble's members would improve for a long time."""
    monkeypatch.setattr(trees, "MAX_ROUNDS", 80)
    monkeypatch.setattr(mlp, "MAX_EPOCHS", 8)


@pytest.fixture
def one_nested_fold(monkeypatch):
    monkeypatch.setattr("regraft.tasks.tables.ensemble.objective.ENOUGH_SCORED", 1)
