import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import yaml
from transformers import AutoModelForCausalLM

import regraft
from regraft.commands import study
from regraft.core.errors import RunError, SettingsError

import tiny

TABLE = {"task": "tabular", "input_features": ["size"], "output_features": "price", "data.train": tiny.table(40)}
TABLE |= {"train.max_steps": 6, "train.eval_every": 2, "output": "search"}
RATES = {"train.learning_rate": {"low": 1e-4, "high": 1e-1, "log": True}, "combiner.layers": {"low": 0, "high": 2}}


def trials(folder="search"):
    return json.loads(Path(folder, "tune.json").read_text())["trials"]


def test_the_command_finds_the_best_on_held_out_rows_and_its_recipe_trains_the_same_model(cli):
    tiny.write_jsonl(Path("t.jsonl"), tiny.table(40))
    Path("r.yaml").write_text(yaml.safe_dump(TABLE | {"data.train": "t.jsonl"}))
    code, out, err = cli("tune", "r.yaml", "space={train.learning_rate: [1e-7, 1e-2, 1e-5]}", "trials=9")
    assert code == 0, err
    found = json.loads(out)
    assert (found["settings"], found["trials"], found["metric"]) == ({"train.learning_rate": 1e-2}, 3, "loss")
    assert found["value"] == min(trial["value"] for trial in trials())
    assert [path.parent.name for path in Path("search").glob("*/model")] == [f"trial-{found['trial']}"]
    assert "1e-07" in Path("search/report.html").read_text()
    again = regraft.train("search/best.yaml")
    assert again.predict(tiny.table(5, 1)).equals(regraft.load(found["model"]).predict(tiny.table(5, 1)))


def test_a_search_that_is_stopped_goes_on_as_it_would_have(monkeypatch):
    monkeypatch.setattr(study, "RANDOM_TRIALS", 2)
    regraft.tune(space=RATES, trials=4, **TABLE | {"output": "unbroken"})
    failing = mock.patch("regraft.commands.tune.Search._check_comparable", side_effect=[None, None, OSError("Power")])
    with failing, pytest.raises(OSError, match="Power"):
        regraft.tune(space=RATES, trials=3, **TABLE)
    regraft.tune(space=RATES, trials=4, **TABLE)
    assert trials() == trials("unbroken") and len({trial["value"] for trial in trials()}) == 4
    with pytest.raises(RunError, match="another space"):
        regraft.tune(space={"combiner.layers": [1]}, **TABLE)
    with pytest.raises(regraft.RegraftError, match="batch_size"):
        regraft.tune(space=RATES, trials=5, **TABLE | {"train.batch_size": 3})


def test_a_poor_trial_is_given_up(monkeypatch):
    rates = [1e-2, 8e-3, 9e-3, 1e-8]
    order = iter(rates)
    monkeypatch.setattr("regraft.commands.tune.next_settings", lambda *_: {"train.learning_rate": next(order, None)})
    regraft.tune(space={"train.learning_rate": rates}, trials=4, **TABLE)
    assert [trial["state"] for trial in trials()] == ["complete"] * 3 + ["pruned"]
    assert len(tiny.read_metrics(Path("search/trial-4"))[0]) == 4


@pytest.mark.parametrize("task", ["embed", "sft", "grpo"])
@pytest.mark.thinned(2)
def test_other_tasks_are_tuned_by_their_own_metric(backbone, task):
    model = backbone("bert") if task == "embed" else backbone("llama", auto=AutoModelForCausalLM)
    names = {"embed": ("query", "positive"), "sft": ("prompt", "completion"), "grpo": ("prompt",)}[task]
    rows = [dict(zip(names, pair, strict=False)) for pair in zip(tiny.ANIMALS, tiny.PLACES, strict=False)]
    settings = {"task": task, "model": model, "data.train": rows, "train.max_steps": 2, "output": "search"}
    if task == "grpo":
        settings |= {"rewards": [lambda completions: list(map(len, completions))], "rollout.max_new_tokens": 3}
    settings["space"] = {"train.learning_rate": [1e-5, 1e-2]}
    with pytest.raises(SettingsError, match="judged on held-out data"):
        regraft.tune(**settings)
    found = regraft.tune(**settings | {"data.eval": rows})
    best = (min if found["metric"] == "loss" else max)(trials(), key=lambda trial: trial["value"])
    assert found["trial"] == best["number"]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"train.learning_rat": [1]}, "train.learning_rate"),
        ({"train.batch_size": {"low": 0, "high": 4}}, "batch_size"),
        ({"train.learning_rate": {"low": 0, "high": 1, "log": True}}, "above 0"),
        ({"data.eval": [0.1, 0.2]}, "the same in all trials"),
        ({"train.seed": []}, "no values"),
    ],
)
def test_a_space_is_checked_before_any_trial(space, message):
    with pytest.raises(SettingsError, match=message):
        regraft.tune(space=space, **TABLE)
    assert not Path("search").exists()


@pytest.mark.parametrize(
    "space", [{"train.seed": [1, 2]}, {"price.weight": [0.1, 1]}, {"size.missing": ["mean", "drop"]}]
)
def test_trials_that_are_judged_on_other_rows_or_by_another_loss_do_not_compare(space):
    rows = [row | {"size": row["size"] if row["tame"] else None} for row in tiny.table(60)]
    with pytest.raises(SettingsError, match="do not compare"):
        regraft.tune(space=space, **TABLE | {"data.train": rows})


def test_a_folder_of_other_files_is_left_alone():
    Path("search").mkdir()
    Path("search/best.yaml").write_text("mine")
    with pytest.raises(RunError, match="is not a regraft search"):
        regraft.tune(space=RATES, **TABLE)


def test_a_search_that_was_copied_elsewhere_goes_on_unless_its_recipe_was_edited(backbone):
    settings = {"task": "embed", "model": backbone("bert"), "data.train": tiny.triplets(8), "data.eval": 0.25}
    settings["space"] = {"train.learning_rate": [1e-5, 1e-4, 1e-3]}
    regraft.tune(**settings, trials=1, output="first")
    for name in ("moved", "edited"):
        shutil.copytree("first", name, copy_function=shutil.copyfile)
    assert regraft.tune(**settings, trials=2, output="moved")["trials"] == 2
    Path("edited/best.yaml").write_text(Path("edited/best.yaml").read_text() + "# Mine.\n")
    with pytest.raises(SettingsError, match="left alone"):
        regraft.tune(**settings, trials=2, output="edited")
