"""The check that comes before torch says what the settings' own classes would, and refuses nothing else."""

import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

from regraft import SettingsError
from regraft.cli.precheck import LISTING, precheck, precheck_recipe
from regraft.cli.reference import listing
from regraft.commands.train import make_recipe

NEEDED = ["model=m", "data.train=d"]


def test_the_list_of_keys_is_current():
    assert files("regraft.cli").joinpath(LISTING).read_text() == listing(), "Run `make docs`."


@pytest.mark.parametrize("words", ["train recipe.yaml", "tune recipe.yaml trials=2", "eval a b model.poolin=cls"])
def test_a_mistake_is_answered_without_torch(words):
    Path("recipe.yaml").write_text("task: sft\ntrain: {epcohs: 2}\n")
    program = "import sys; sys.modules['torch'] = None; from regraft.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, *words.split()], capture_output=True, text=True)
    assert done.returncode == 2 and "Did you mean" in done.stderr, done.stderr


@pytest.mark.parametrize(
    "words",
    [
        "task=embd",
        "task=embed train.lr=1",
        "task=embed loss.beta=1",
        "task=dpo adaptor.rank=8",
        "task=sft epochs=2",
        "task=sft train.epochs=two",
        "task=sft train.epochs=1.5",
        "task=grpo rollout.temperature=[1]",
        "task=reward train.shuffle=maybe",
        "task=embed device=gpu",
        "task=tabular output_features=y quality=good",
    ],
)
def test_the_message_is_that_of_the_whole_check(words):
    messages = []
    for check in (precheck_recipe, lambda path, assignments: make_recipe(path, {}, assignments)):
        with pytest.raises(SettingsError) as refusal:
            check(None, [*words.split(), *NEEDED])
        messages.append(str(refusal.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    "words",
    [
        "task=embed model.prompts.query=[Q]: data.columns.query={x train.learning_rate=1e-4 train.max_steps=null",
        "task=embed train={epochs:\t2} train.shuffle=no train.batch_size=1_024 loss.options.any.depth=1",
        "task=ppo rewards=r.py:f loss.lambda=0.5",
        "task=ppo rewards=r.py:f loss.lambda_=0.5",
        "task=tabular output_features=y trainer.epochs=2 combiner=concat",
    ],
)
def test_what_the_whole_check_takes_passes(words):
    Path("r.py").write_text("def f(completions, **others): ...")
    given = [word.replace("\t", " ") for word in words.split(" ")] + NEEDED
    precheck_recipe(None, given)
    assert make_recipe(None, {}, given).model.name == "m"


def test_a_pipe_is_left_unread_and_a_searchs_own_keys_pass():
    reading, writing = os.pipe()
    os.write(writing, b"task: sft")
    os.close(writing)
    precheck_recipe(f"/dev/fd/{reading}", [])
    assert os.read(reading, 99) == b"task: sft"
    Path("recipe.yaml").write_text("task: sft\nhyperopt: {goal: minimize}")
    precheck_recipe("recipe.yaml", ["space={}", "space.train.epochs=[1]"], ("space", "hyperopt"))
    with pytest.raises(SettingsError, match="hyperopt"):
        precheck_recipe("recipe.yaml", [])


def test_another_command_passes_a_key_of_any_kind_of_model():
    precheck("eval", ["model.pooling=cls", "rollout.samples=2"])
    with pytest.raises(SettingsError, match=r"Unknown setting train\.epochs"):
        precheck("eval", ["train.epochs=2"])
