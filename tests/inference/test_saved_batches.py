"""`predict` goes on after a stop."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import regraft
from regraft.commands import infer
from regraft.core.errors import Interrupted
from regraft.core.files import folder_lock
from regraft.generation.policy import Policy
from regraft.inference import kind, policy_predict

import tiny
from runs import COMMAND, nudge

ROWS = [{"prompt": f"the {tiny.ANIMALS[number % 4]}", "id": number} for number in range(6)]
ROLLOUT = {"samples": 2, "max_new_tokens": 4}
JUDGE = """
import os, pathlib, signal
def length(completions, id):
    if {stops_at} in id and (stop := pathlib.Path("stop")).exists():
        name = stop.read_text()
        stop.unlink()
        os.kill(os.getpid(), getattr(signal, name))
    return [{factor} * len(text) for text in completions]
"""


def write_judge(name="judge.py", factor=1, stops_at=4):
    Path(name).write_text(JUDGE.format(factor=factor, stops_at=stops_at))
    return f"{name}:length"


def written(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.fixture
def folder(backbone):
    return backbone("llama", auto=AutoModelForCausalLM)


@pytest.fixture
def sampled(monkeypatch):
    """The seeds of all that is sampled, in batches of two rows."""
    seeds, complete = [], Policy.complete
    monkeypatch.setattr(policy_predict, "CPU_BATCH", 4)
    monkeypatch.setattr(Policy, "complete", lambda *given: seeds.extend(given[3]) or complete(*given))
    return seeds


def stopped(model, how="no such signal", error=regraft.RunError):
    """Stop in the third batch's reward. Returns the settings."""
    Path("stop").write_text(how)
    settings = {"rewards": write_judge(), "rollout": ROLLOUT}
    with pytest.raises(error):
        regraft.predict(model, ROWS, "out.jsonl", overwrite=True, **settings)
    return settings


@pytest.mark.parametrize(
    ("how", "error"), [("nothing", regraft.RunError), ("SIGINT", KeyboardInterrupt), ("SIGTERM", Interrupted)]
)
def test_the_same_command_gives_the_unbroken_runs_file_though_it_has_no_seed(folder, sampled, how, error):
    Path("out.jsonl").write_text("mine")
    settings = stopped(folder, how, error)
    assert Path("out.jsonl").read_text() == "mine" and len(sampled) == len(set(sampled)) == 12
    regraft.predict(folder, ROWS, "out.jsonl", overwrite=True, **settings)
    assert len(sampled) == 12 and not list(Path().glob(".*"))
    regraft.predict(folder, ROWS, "whole.jsonl", **settings | {"rollout": ROLLOUT | {"seed": sampled[0][0]}})
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    regraft.predict(folder, ROWS, "out.jsonl", **settings)
    assert written() != written("whole.jsonl")


def test_a_mended_reward_scores_every_saved_sample_again(folder, sampled):
    settings = stopped(folder) | {"rewards": write_judge("mended.py", factor=2), "keep": "best"}
    regraft.predict(folder, ROWS, "out.jsonl", **settings)
    assert len(sampled) == 12 and [row["reward"] for row in written()] == [2 * len(r["completion"]) for r in written()]


@pytest.mark.parametrize("change", ["settings", "data", "weights", "weights in memory", "a damaged batch"])
def test_nothing_is_taken_from_another_command(folder, sampled, change):
    model = regraft.load(folder) if change == "weights in memory" else shutil.copytree(folder, "model")
    settings, rows, expected = stopped(model), ROWS, 12
    saved = Path(".out.jsonl.partial-regraft")
    if change == "settings":
        settings |= {"rollout": ROLLOUT | {"top_k": 50}}
    elif change == "data":
        rows, expected = [{"prompt": "the elk", "id": 0}, *ROWS[1:]], 8  # The last batch repeats the first prompt.
    elif change == "weights":
        tiny.network("llama", AutoModelForCausalLM, seed=1).save_pretrained(model)
    elif change == "weights in memory":
        nudge(model.requires_grad_(True))
    else:
        for path in saved.iterdir():
            path.write_bytes(path.read_bytes()[:-1])
    (saved / "notes.txt").write_text("mine")
    regraft.predict(model, rows, "out.jsonl", **settings)
    assert len(sampled) - 12 == expected and [path.name for path in saved.iterdir()] == ["notes.txt"]


def test_rewards_get_the_same_of_a_saved_reply_as_of_a_new_one(backbone):
    def summary(completions, completion_ids, stop_texts):
        return [{"score": 0, "saw": repr(seen)} for seen in zip(completions, completion_ids, stop_texts, strict=True)]

    folder = backbone("llama", auto=AutoModelForCausalLM, max_position_embeddings=1024)
    rows, rollout = (
        [{"prompt": "the cat", "answer": "barn"}],
        ROLLOUT | {"seed": 0, "stop": list("aeiou"), "samples": 4},
    )
    settings = {"rewards": [summary, {"judge": folder, "rubric": "It is right."}], "rollout": rollout}
    regraft.predict(folder, rows, "out.jsonl", **settings)
    assert written() == regraft.predict(folder, rows, **settings)


def test_a_second_command_on_one_output_is_refused(folder):
    with folder_lock(Path(".out.jsonl.partial-regraft/lock").absolute(), ""):
        with pytest.raises(regraft.RunError, match=r"Another command is writing out\.jsonl"):
            regraft.predict(folder, ROWS, "out.jsonl")


def test_an_embedder_goes_on_after_a_bad_row_is_mended(backbone, monkeypatch):
    rows, sizes, embed = [{"text": animal} for animal in tiny.ANIMALS], [], regraft.Embedder.embed
    for module in (kind, infer):
        monkeypatch.setattr(module, "BATCH_ROWS", 3)
    monkeypatch.setattr(regraft.Embedder, "embed", lambda *a, **k: sizes.append(len(a[1])) or embed(*a, **k))
    with pytest.raises(regraft.DataError, match="row 8"):
        regraft.predict(backbone("bert"), [*rows[:-1], {"text": None}], "out.jsonl", task="embed")
    regraft.predict(backbone("bert"), rows, "out.jsonl", task="embed")
    assert sizes == [3, 3, 2] and written() == regraft.predict(backbone("bert"), rows, task="embed")


@pytest.mark.thorough
@pytest.mark.parametrize("workers", [1, 2])
def test_a_killed_command_goes_on_in_any_number_of_processes(folder, cli, workers):
    file = tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": f"the {number}", "id": number} for number in range(40)])
    words = ["predict", folder, file, f"rewards={write_judge(stops_at=39)}", "keep=best", "rollout.samples=8"]
    words += ["rollout.max_new_tokens=4", "rollout.seed=1"]
    Path("stop").write_text("SIGKILL")
    done = subprocess.run([*COMMAND, *words, "-o", "out.jsonl", f"parallel.workers={workers}"], capture_output=True)
    assert done.returncode == (-signal.SIGKILL if workers == 1 else 2) and not Path("out.jsonl").exists()
    done = subprocess.run([*COMMAND, *words, "-o", "out.jsonl", f"parallel.workers={3 - workers}"], capture_output=True)
    assert done.returncode == 0 and b"Went on from" in done.stderr and not list(Path().glob(".*"))
    assert cli(*words, "-o", "whole.jsonl")[0] == 0 and written() == written("whole.jsonl")
