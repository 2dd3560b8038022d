"""A model that has passed its probes is not probed again, until it or the way it is opened changes."""

import os
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import regraft
from regraft.engine.passes import Trunk
from regraft.models import backbone as backbones
from regraft.models.settings import AdapterSettings
from regraft.models.text_model import TextModel

import kills
import tiny
from recipes import recipe


@pytest.fixture(autouse=True)
def work(monkeypatch):
    """Gets an entry for each forward pass, and for each saved tokenizer."""
    monkeypatch.setattr(backbones, "MIN_WEIGHTS_TO_CACHE_PROBES", 0)
    calls, run, write = [], Trunk.run, TextModel.write_tokenizer
    monkeypatch.setattr(Trunk, "run", lambda *args, **kwargs: (calls.append("pass"), run(*args, **kwargs))[1])
    monkeypatch.setattr(TextModel, "write_tokenizer", lambda *args: (calls.append("save"), write(*args))[1])
    return calls


def test_a_second_start_runs_nothing_until_the_files_or_the_settings_change(work):
    folder = tiny.save(Path("model"), "llama", AutoModelForCausalLM)

    def start(**settings):
        work.clear()
        model = regraft.load(folder, training=True, **settings)
        model.prepare_for_training(AdapterSettings(rank=2))
        model.check_savable(Path("out").resolve())
        return set(work), model.engine.verdict

    first, verdict = start()
    assert first == {"pass", "save"} and start() == (set(), verdict)
    assert start(engine="padded")[1].path == "padded"
    assert start(dropout=0.1)[0] == first
    os.utime(Path(folder, "tokenizer.json"), (0, 0))
    assert start()[0] == first
    for path in Path(os.environ["REGRAFT_CACHE"]).glob("probes-*/*"):
        path.write_bytes(path.read_bytes()[:-1])
    assert start() == (first, verdict)


@pytest.mark.parametrize("task", ["dpo", "embed"])
def test_a_run_ends_with_the_same_weights_either_way(backbone, task):
    for output in ("probed", "remembered"):
        regraft.train(output=output, **recipe(task, backbone))
    assert kills.weights("probed") == kills.weights("remembered")
