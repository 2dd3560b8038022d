import json
from pathlib import Path

import pytest
import torch

import regraft
from regraft.core.errors import RunError

import kills
from recipes import recipe
from runs import close


def lines():
    return [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]


def test_a_callback_gets_every_line_and_can_use_the_model_without_changing_the_run(backbone):
    seen = []

    def watch(record, model):
        seen.append((dict(record), model.embed(["a text"]), torch.rand(1)))
        record.clear()
        return len(seen)  # Only True stops.

    settings = recipe("embed", backbone, dropout=0.1)
    regraft.train(output="plain", **settings)
    trained = regraft.train(output="run", callbacks=[watch], **settings)
    assert [record for record, *_ in seen] == lines()
    close(seen[-1][1], trained.embed(["a text"]))
    assert kills.weights("run") == kills.weights("plain")


@pytest.mark.parametrize(("step", "at_evaluation"), [(0, True), (2, False), (3, True)])
def test_true_ends_the_run_as_early_stopping_does(backbone, step, at_evaluation):
    def stop(line):
        return line["step"] == step and ("eval" in line) == at_evaluation

    settings = recipe("embed", backbone) | {"callbacks": stop, "output": "run"}
    for _ in range(2):
        regraft.train(**settings)
        assert json.loads(Path("run/run.json").read_text())["result"]["kept_step"] == step
        assert lines()[-1]["step"] == step and "eval" in lines()[-1]
    regraft.train(**settings | {"train.max_steps": 5})
    assert [line["step"] for line in lines() if "loss" in line] == [1, 2, 3, 4, 5]


class Counter:
    def __init__(self, failing=False):
        self.count, self.failing = 0, failing

    def __call__(self, record):
        self.count += 1
        if self.failing and record["step"] == 2:
            raise OSError("no room")

    def state_dict(self):
        return {"count": self.count, "best": float("inf")}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_callback_that_fails_costs_no_step_and_its_state_is_resumed(backbone):
    settings = recipe("sft", backbone)
    with pytest.raises(RunError, match=r"The callback Counter failed at .*OSError: no room"):
        regraft.train(output="run", callbacks=[Counter(failing=True)], **settings)
    regraft.train(output="run", callbacks=[counter := Counter()], **settings)
    regraft.train(output="whole", **settings)
    assert kills.weights("run") == kills.weights("whole") and counter.count == len(lines())
    with pytest.raises(RunError, match="callbacks was"):
        regraft.train(output="run", **settings)


def test_in_several_processes_a_callback_runs_once_and_stops_them_all(backbone):
    Path("watch.py").write_text(
        "def watch(record, model):\n"
        "    print(record['step'], model.embed(['a text']).shape, file=open('seen', 'a'), flush=True)\n"
        "    return record['step'] == 2\n"
    )
    settings = recipe("embed", backbone) | {"callbacks": ["watch.py:watch"], "parallel.workers": 2}
    regraft.train(output="run", **settings)
    assert Path("seen").read_text().splitlines() == [f"{step} (1, 32)" for step in (0, 1, 2, 2)]
    with pytest.raises(RunError, match="cannot run or save a model that is split"):
        regraft.train(output="sharded", **settings | {"parallel.strategy": "fsdp"})
