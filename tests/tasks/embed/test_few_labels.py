"""The defaults for small sets, and `train.blend`, which is one of them."""

import json
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

import regraft
from regraft.commands.train import make_recipe, prepare
from regraft.core.errors import Interrupted
from regraft.engine.parallel.world import World
from regraft.tasks.embed import task

import tiny
from runs import assert_same_weights, train

ROWS = tiny.triplets(8)
USUAL = (5e-5, 1, 0, None)


@pytest.fixture
def embedder(backbone):
    regraft.load(backbone("bert", dropout=0.1), task="embed").save("embedder")
    return "embedder"


def chosen(model, rows, **settings):
    """The rate, epochs, blend and dropout that a run would record."""
    recipe = make_recipe(None, {"task": "embed", "model": model, "data.train": rows, "output": "run"} | settings)
    recorded = prepare(recipe, World(torch.device("cpu"))).plan.recipe
    return *(recorded["train"][key] for key in ("learning_rate", "epochs", "blend")), recorded["model"]["dropout"]


def with_positives(count):
    return [{"query": f"query {row}", "positive": [f"text {row} {i}" for i in range(count)]} for row in range(10)]


def stop_after_step_1(**settings):
    updates = task.EmbedObjective.updates

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return updates(*arguments)

    with mock.patch.object(task.EmbedObjective, "updates", interrupted), pytest.raises(Interrupted):
        regraft.train(**settings)


def test_the_defaults_follow_the_number_of_positives_in_all_sets(embedder):
    assert chosen(embedder, ROWS) == (1e-4, 4, 0.5, 0)
    assert chosen(embedder, with_positives(100)) == (1e-4, 2, 0.5, 0)
    assert chosen(embedder, with_positives(200)) == USUAL
    assert chosen(embedder, {"first": with_positives(100), "second": with_positives(101)}) == USUAL


def test_given_settings_win_and_a_given_rate_turns_the_defaults_off(embedder):
    assert chosen(embedder, ROWS, **{"train.epochs": 1, "train.blend": 0, "model.dropout": 0.2}) == (1e-4, 1, 0, 0.2)
    assert chosen(embedder, ROWS, **{"train.learning_rate": 5e-5}) == USUAL


def test_other_models_and_losses_keep_the_usual_defaults(embedder, backbone):
    assert chosen(backbone("bert"), ROWS) == USUAL
    assert chosen(embedder, ROWS, **{"model.pooling": "max"}) == USUAL
    assert chosen(embedder, ROWS, **{"adapter.rank": 2}) == (2e-4, *USUAL[1:])
    assert chosen(embedder, tiny.scored_pairs(8)) == USUAL


def test_a_blend_lies_between_the_starting_weights_and_the_trained_ones(embedder):
    start, end = regraft.load(embedder).state_dict(), train(embedder, ROWS, train__epochs=2)[0].state_dict()
    blended, _ = train(embedder, ROWS, "blended", train__epochs=2, train__blend=0.25)
    expected = {name: 0.25 * start[name] + 0.75 * end[name] for name in start}
    torch.testing.assert_close(blended.state_dict(), expected, atol=1e-6, rtol=0)


def test_a_stopped_run_still_blends_with_its_starting_weights(embedder):
    settings = {"task": "embed", "model": embedder, "data.train": ROWS, "device": "cpu"}
    stop_after_step_1(output="run", **settings)
    assert_same_weights(regraft.train(output="run", **settings), regraft.train(output="unbroken", **settings))


def test_a_run_that_began_before_these_defaults_goes_on_without_them(embedder, monkeypatch):
    settings = {"task": "embed", "model": embedder, "data.train": ROWS, "device": "cpu", "train.batch_size": 4}
    with monkeypatch.context() as patch:
        patch.setattr(task, "FEW_LABELS", 0)
        unbroken = regraft.train(output="unbroken", **settings)
        stop_after_step_1(output="run", **settings)
    record = json.loads(Path("run/run.json").read_text())
    del record["recipe"]["train"]["blend"]
    Path("run/run.json").write_text(json.dumps(record))
    assert_same_weights(regraft.train(output="run", **settings), unbroken)
