"""Kills runs with SIGKILL, resumes them, and holds them against unbroken ones, bit for bit.

As a script, it does so at random moments of every task: python tests/kills.py [KILLS]
"""

import contextlib
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import regraft
from regraft.training.parallel.local import PRELOADED

import tiny
from recipes import TASKS, recipe


def weights(run):
    """Of the final model, and all the state of the last checkpoint: optimizer and critic too."""
    last = max(Path(run, "checkpoints").glob("step-*"))
    files = sorted([*Path(run, "model").rglob("*.safetensors"), *last.rglob("*.safetensors")])
    return {str(path.relative_to(run)): path.read_bytes() for path in files}


def log(run):
    steps, evaluations = tiny.read_metrics(Path(run))
    return [(step["step"], step["loss"], step["grad_norm"]) for step in steps], evaluations


def start(settings, output):
    """Returns once the run has begun, or has ended."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    process = multiprocessing.get_context("forkserver").Process(
        target=regraft.train, kwargs=settings | {"output": output}
    )
    process.start()
    while process.is_alive() and not Path(output, "run.json").exists():
        time.sleep(0.001)
    return process


def kill_and_resume(settings, moments):
    """A moment is a share of the unbroken run's time, or a pattern of files. Returns how many kills came in time."""
    prefix = settings["task"]
    unbroken = start(settings, f"{prefix}-unbroken")
    began = time.monotonic()
    unbroken.join()
    seconds, kills = Path(f"{prefix}-unbroken/run.json").stat().st_mtime - time.time() + time.monotonic() - began, 0
    for number, moment in enumerate(moments):
        output = f"{prefix}-{number}"
        process = start(settings, output)
        if isinstance(moment, float):
            time.sleep(moment * seconds)
        while isinstance(moment, str) and process.is_alive():
            if any(Path(output).glob(moment)):
                break
        process.kill()
        process.join()
        kills += process.exitcode == -9
        resumed = start(settings, output)
        resumed.join()
        assert resumed.exitcode == 0
        assert log(output) == log(f"{prefix}-unbroken"), moment
        assert weights(output) == weights(f"{prefix}-unbroken"), moment
    return kills


def main(count):
    rng, kills = random.Random(0), 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for index, task in enumerate(TASKS):
            settings = recipe(
                task, lambda kind, **o: tiny.save(Path(tempfile.mkdtemp(dir=folder)), kind, **o), dropout=0.1
            )
            settings |= {"train.save_every": 1, "train.max_steps": 7, "train.keep": "best"}
            kills += kill_and_resume(settings, [rng.random() for _ in range(index, count, len(TASKS))])
            print(f"{task}: every resumed run equals the unbroken one; {kills} kills so far", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
