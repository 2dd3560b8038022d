"""Signals, kills, dead workers, full disks and too little memory."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import cloudpickle
import psutil
import pytest
import torch
from transformers import AutoModelForSequenceClassification

import regraft
from regraft.commands.train import make_recipe, prepare
from regraft.engine.parallel.settings import ParallelSettings
from regraft.engine.parallel.world import World
from regraft.engine.passes import Trunk
from regraft.training.parallel.launch import launch

import tiny
from kills import kill_and_resume
from recipes import assignments, recipe
from runs import COMMAND, assert_same_curve, assert_same_weights, curve, train


def words(folder, file, *more):
    settings = ["device=cpu", "train.batch_size=8", "train.learning_rate=1e-3"]
    return [*COMMAND, "train", "task=embed", f"model={folder}", f"data.train={file}", "output=run", *settings, *more]


def test_a_terminated_run_resumes_to_the_unbroken_runs_weights(backbone):
    folder, file = backbone("bert", dropout=0.1), tiny.write_jsonl(Path("rows.jsonl"), tiny.triplets(20))
    unbroken, expected = train(folder, file, "unbroken", train__max_steps=60)
    with subprocess.Popen(words(folder, file, "train.max_steps=60")) as process:
        when_running(process)
        process.terminate()
    assert process.returncode == 143
    assert list(Path("run/checkpoints").glob("step-*"))
    resumed, steps = train(folder, file, train__max_steps=60)
    assert curve(steps) == curve(expected)
    assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize("task", ["tabular", "ppo"])
@pytest.mark.thinned(2)
def test_a_kill_at_any_write_loses_nothing(backbone, task):
    settings = recipe(task, backbone, dropout=0.1) | {"train.save_every": 1, "train.keep": "best"}
    kills = kill_and_resume(settings, ["checkpoints/.step-000002.*/draft", ".model.*/draft", 0.15])
    assert kills >= 2


def when_running(process, lines=4):
    metrics = Path("run/metrics.jsonl")
    while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= lines):
        time.sleep(0.01)


def test_a_second_run_is_refused_and_a_workers_death_ends_the_others(backbone, cli):
    settings = recipe("sft", backbone) | {"output": "run", "train.max_steps": 100_000, "train.save_every": 2}
    command = [*COMMAND, "train", *assignments(settings), "parallel.workers=2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            when_running(process)
            code, _, message = cli("train", *assignments(settings), "--overwrite")
            assert code == 2 and "Another command is training in run" in message
            family = psutil.Process(process.pid).children(recursive=True)
            workers = [member for member in family if member.ppid() != process.pid]
            workers[1].kill()
            assert "Worker 1 was ended by SIGKILL" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 2 and not psutil.wait_procs(family, timeout=10)[1]


def test_a_signal_to_the_starter_checkpoints_all_workers(backbone):
    def signal_starter(prompts, starter=os.getpid(), calls=[]):  # noqa: B006, B008
        calls.append(1)
        if len(calls) == 3:
            os.kill(starter, signal.SIGTERM)
        return list(map(len, prompts))

    settings = recipe("ppo", backbone) | {"rewards": [signal_starter], "train.max_steps": 10_000}
    with pytest.raises(KeyboardInterrupt):
        regraft.train(output="run", parallel={"workers": 2}, **settings)
    steps, _ = tiny.read_metrics(Path("run"))
    assert [path.name for path in Path("run/checkpoints").iterdir()][-1] == f"step-{len(steps):06}"


def test_an_unexpected_error_in_one_worker_is_shown(backbone):
    class Treacherous(list):
        def __iter__(self):
            assert os.environ.get("RANK") != "1", "only the second worker sees this"
            return super().__iter__()

        def __reduce__(self):
            return type(self), (self[:],)

    with pytest.raises(regraft.RunError, match=r"(?s)Worker 1 failed.*only the second worker"):
        train(backbone("bert"), Treacherous(tiny.triplets(9)), parallel__workers=2)


def test_a_full_disk_leaves_the_checkpoint_before(backbone):
    settings = recipe("sft", backbone) | {"train.schedule": "constant", "train.warmup": 0}
    unbroken = regraft.train(output="unbroken", **settings)
    regraft.train(output="run", **settings | {"train.max_steps": 2})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # Room for the model, and not for its state.
    try:
        with pytest.raises(regraft.RunError, match=r"Cannot write.*goes on from the checkpoint of step 2"):
            regraft.train(output="run", **settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000002"]
    assert_same_weights(regraft.train(output="run", **settings), unbroken)


def test_one_changed_bit_in_a_checkpoint_is_noticed(backbone, caplog):
    settings = recipe("sft", backbone) | {"train.schedule": "constant", "train.warmup": 0, "train.save_every": 1}
    unbroken = regraft.train(output="unbroken", **settings)
    regraft.train(output="run", **settings | {"train.max_steps": 2})
    shutil.copytree("run/checkpoints/step-000002", "kept")
    regraft.train(output="run", **settings | {"train.max_steps": 3})
    shutil.copytree("kept", "run/checkpoints/step-000002", dirs_exist_ok=True)
    state = Path("run/checkpoints/step-000003/training/state.safetensors")
    state.write_bytes(state.read_bytes()[:-1] + bytes([state.read_bytes()[-1] ^ 1]))
    assert_same_weights(regraft.train(output="run", **settings), unbroken)
    assert "Passing over run/checkpoints/step-000003" in caplog.text


def short_of_memory(settings, most_tokens, world):
    """Trains on a device that the last process's passes overflow, in the forward or the backward pass."""
    recipe_, run = make_recipe(None, settings), Trunk.run

    def fail(*_):
        raise torch.OutOfMemoryError

    def limited(trunk, call, layers=None):
        states = run(trunk, call, layers)
        if world.rank == world.size - 1 and call.size > 2 * most_tokens:
            fail()
        if world.rank == world.size - 1 and call.size > most_tokens and states.requires_grad:
            states.register_hook(fail)
        return states

    loop = prepare(recipe_, world)
    with mock.patch.object(Trunk, "run", limited):
        loop.train()
    return loop.stepper.engines[0].max_tokens


@pytest.mark.parametrize(("task", "workers"), [("embed", 1), ("ppo", 1), ("ppo", 2)])
@pytest.mark.thinned(4)
def test_out_of_memory_the_step_is_made_on_a_smaller_budget(backbone, task, workers):
    settings = recipe(task, backbone) | {"train.max_tokens": 512, "loss.kl_target": 0.1 if task == "ppo" else None}
    settings = {key: value for key, value in settings.items() if value is not None}
    regraft.train(output="roomy", **settings)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    work = partial(short_of_memory, settings | {"output": "run"}, 45)
    assert launch(work, ParallelSettings(workers=workers), "cpu") < 512
    assert_same_curve(tiny.read_metrics(Path("run"))[0], tiny.read_metrics(Path("roomy"))[0])


def test_an_example_that_can_never_fit_is_an_error(backbone):
    with pytest.raises(regraft.RunError, match="even with one example at a time"):
        short_of_memory(recipe("sft", backbone), 1, World(torch.device("cpu")))


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_a_smaller_budget_reaches_a_teachers_engine_too(backbone, task):
    teacher = backbone("bert", auto=AutoModelForSequenceClassification, num_labels=1)
    settings = recipe(task, backbone) | {"loss.teacher": teacher, "train.max_tokens": 512}
    stepper = prepare(make_recipe(None, settings), World(torch.device("cpu"))).stepper
    failures = [torch.OutOfMemoryError()]

    def work():
        if failures:
            raise failures.pop()

    stepper.within_memory(work)
    assert [engine.max_tokens for engine in stepper.engines] == [256, 256]
