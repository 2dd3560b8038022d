"""`loss.function`: a user's copy of each built-in loss follows it, and a faulty one costs nothing."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import regraft
from regraft.core.errors import RunError, SettingsError

import kills
import tiny
from recipes import assignments, recipe
from runs import assert_same_curve, snapshot

SIGMOID = """
from torch.nn.functional import logsigmoid

def sigmoid(chosen, rejected, reference_chosen, reference_rejected):
    return -logsigmoid(0.1 * (chosen - reference_chosen - rejected + reference_rejected))
"""


def infonce(queries, positives, negatives, scale):
    logits = scale * functional.normalize(queries) @ functional.normalize(torch.cat([positives, negatives])).T
    return functional.cross_entropy(logits, torch.arange(len(queries)))


def cosent(u, v, y):
    cosines = 20 * functional.cosine_similarity(u, v)
    return torch.cat([torch.zeros(1), (cosines[:, None] - cosines)[y[:, None] < y]]).logsumexp(0)


def clipped(logprobs, old_logprobs, advantages, clip=0.2, **others):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def binary(outputs, targets, name):
    assert name == "liked"
    return functional.binary_cross_entropy_with_logits(outputs[:, 0], targets.float(), reduction="none")


LABELLED = [
    {"query": row["text1"], "document": row["text2"], "label": row["score"] // 4} for row in tiny.scored_pairs(17)
]
COPIES = {
    "embed": (infonce, {}),
    "embed on scored pairs": (cosent, {"data.train": tiny.scored_pairs(17), "loss.dimensions": [8, 32]}),
    "rerank": (lambda scores, labels: -(scores.log_softmax(0) * labels).sum(), {}),
    "rerank on labelled pairs": (
        lambda s, y: functional.binary_cross_entropy_with_logits(s, y),
        {"data.train": LABELLED},
    ),
    "reward": (lambda chosen, rejected: -functional.logsigmoid(chosen - rejected), {}),
    "tabular": (binary, {}),
    "sft": (lambda logprobs, mask: torch.where(mask, -logprobs, torch.nan), {}),
    "ppo": (clipped, {"loss.clip": 0.01}),
    "grpo": (clipped, {"train.passes": 2, "loss.entropy": 0.01}),
}


def steps(run):
    return tiny.read_metrics(Path(run))[0]


@pytest.mark.parametrize("case", COPIES)
@pytest.mark.thinned(4)
def test_a_copy_of_the_built_in_loss_follows_its_curve_in_any_micro_batches(backbone, case):
    function, changes = COPIES[case]
    settings = recipe(case.split()[0], backbone) | changes
    regraft.train(output="ours", **settings)
    regraft.train(output="theirs", **settings | {"loss.function": function, "train.max_tokens": 64})
    assert_same_curve(steps("theirs"), steps("ours"))


@pytest.mark.parametrize("name", ["own.py:sigmoid", "own_package.losses:sigmoid"])
def test_so_does_the_sigmoid_dpo_loss_from_a_file_or_a_module_which_may_not_change(backbone, cli, name):
    Path("own_package").mkdir()
    file = Path("own.py" if ".py" in name else "own_package/losses.py")
    file.write_text(SIGMOID)
    settings = recipe("dpo", backbone)
    regraft.train(output="ours", **settings)
    words = [*assignments(settings), "output=theirs", f"loss.function={name}"]
    assert cli("train", *words)[0] == 0
    assert_same_curve(steps("theirs"), steps("ours"))
    found, expected = (tiny.read_metrics(Path(run))[1][-1]["eval"] for run in ("theirs", "ours"))
    assert found == pytest.approx(expected, abs=1e-5)
    assert cli("train", "theirs/recipe.yaml")[0] == 0
    file.write_text(SIGMOID.replace("0.1", "0.2"))
    code, _, message = cli("train", *words, "train.max_steps=6")
    assert code == 2 and "the content of loss.function has changed" in message


class Learned(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.head = torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 1)

    def forward(self, first, second, labels):
        noise = random.random() * 1e-3
        return (self.head(self.norm(first * second))[:, 0] - labels + noise).square().mean()


def test_a_module_is_trained_with_the_model_and_resumes_exactly(backbone):
    settings = recipe("embed", backbone) | {"data.train": tiny.scored_pairs(16), "train.schedule": "constant"}
    settings |= {"loss": {"function": Learned, "options": {"width": 32}}, "train.warmup": 0, "data.eval": None}
    regraft.train(output="whole", **settings)
    regraft.train(output="parts", **settings | {"train.max_steps": 2})
    halfway = load_file("parts/checkpoints/step-000002/training/state.safetensors")
    regraft.train(output="parts", **settings)
    assert kills.weights("parts") == kills.weights("whole")
    end = load_file("parts/checkpoints/step-000004/training/state.safetensors")
    for name in ("weight/function.head.weight", "buffer/function.norm.running_mean"):
        assert not torch.equal(halfway[name], end[name])


def in_place(chosen, rejected):
    loss = (rejected - chosen).exp()
    return loss.mul_(2)


FAULTS = {
    "ZeroDivisionError": lambda chosen, rejected: 1 / 0,
    "SystemExit": lambda chosen, rejected: __import__("sys").exit(1),
    r"a loss for each pair, a tensor of shape \[1\], and gave shape \[\]": lambda chosen, rejected: chosen.mean(),
    "and gave None": lambda chosen, rejected: None,
    "no gradient": lambda chosen, rejected: chosen.detach(),
    "inplace operation": in_place,
}


@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.thinned(2)
def test_a_faulty_loss_is_named_and_the_run_goes_on_once_it_is_mended(backbone, message):
    def sound(chosen, rejected):
        return -functional.logsigmoid(chosen - rejected)

    def flaky(chosen, rejected):
        return (FAULTS[message] if len(chosen) == 1 else sound)(chosen, rejected)  # The third batch has one pair.

    settings = recipe("reward", backbone)
    regraft.train(output="whole", **settings, **{"loss.function": sound})
    with pytest.raises(RunError, match=f"The loss flaky.*{message}"):
        regraft.train(output="run", **settings, **{"loss.function": flaky})
    assert len(steps("run")) == 2 and Path("run/checkpoints/step-000002").exists()
    regraft.train(output="run", **settings, **{"loss.function": sound})
    assert kills.weights("run") == kills.weights("whole")


@pytest.mark.parametrize("parallel", [{"workers": 2}, {"workers": 2, "strategy": "fsdp"}], ids=["ddp", "fsdp"])
@pytest.mark.thinned(2)
def test_so_it_is_in_several_processes(backbone, parallel):
    def flaky(chosen, rejected):
        import os

        assert len(chosen) > 1 or (os.environ["RANK"] == "0" and len(parallel) == 1)
        return -functional.logsigmoid(chosen - rejected)

    settings = recipe("reward", backbone)
    with pytest.raises(RunError, match=r"The loss flaky failed at .*, line \d+: AssertionError"):
        regraft.train(output="run", parallel=parallel, **settings, **{"loss.function": flaky})
    regraft.train(output="run", parallel=parallel, **settings, **{"loss.function": COPIES["reward"][0]})
    regraft.train(output="ours", **settings)
    assert_same_curve(steps("run"), steps("ours"))


def test_a_failure_between_the_updates_of_one_step_keeps_those_that_were_made(backbone):
    calls = []

    def flaky(logprobs, advantages):
        calls.append(1)
        assert len(calls) != 4
        return -logprobs * advantages

    settings = recipe("grpo", backbone) | {"train.passes": 2, "loss.function": flaky}
    with pytest.raises(RunError, match="flaky"):
        regraft.train(output="run", **settings)
    assert Path("run/checkpoints/step-000002").exists()
    regraft.train(output="run", **settings)
    assert [line["step"] for line in steps("run")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ({"function": "none.py:f"}, "no file none.py"),
        ({"function": "no_such_module:f"}, "Cannot import no_such_module"),
        ({"function": "math:tau"}, "no function 'tau'"),
        ({"function": "sigmoid"}, "FILE.py:NAME"),
        ({"function": lambda chosen, rejected, temperature: 0}, "needs 'temperature'. It can be given: chosen"),
        ({"function": lambda chosen: 0, "beta": 0.5}, "loss.beta has no effect with loss.function"),
        ({"function": lambda **all: 0, "name": "ipo"}, "loss.name has no effect with loss.function"),
        ({"function": lambda chosen: 0, "options": {"x": 1}}, "no argument 'x'"),
        ({"options": {"x": 1}}, "no effect without loss.function"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(backbone, loss, message):
    with pytest.raises(SettingsError, match=message):
        regraft.train(output="run", loss=loss, **recipe("dpo", backbone))
    assert not Path("run").exists()


def test_a_function_keeps_its_own_default_for_a_setting_unless_that_is_given(backbone):
    seen = []

    def custom(chosen, rejected, beta=0.7):
        seen.append(beta)
        return rejected - chosen

    for number, (given, expected) in enumerate([({}, 0.7), ({"beta": 0.1}, 0.1)]):
        regraft.train(output=f"run{number}", loss={"function": custom, **given}, **recipe("dpo", backbone))
        assert seen[-1] == json.loads(Path(f"run{number}/run.json").read_text())["recipe"]["loss"]["beta"] == expected


def test_a_faulty_loss_shows_in_a_dry_run_and_costs_no_run_that_it_was_to_replace(backbone):
    settings = recipe("reward", backbone) | {"output": "run"}
    regraft.train(**settings)
    before = snapshot("run")
    for dry_run in (True, False):
        with pytest.raises(RunError, match="ZeroDivisionError"):
            regraft.train(overwrite=True, dry_run=dry_run, loss={"function": lambda a, b: 1 / 0}, **settings)
    assert {path: content for path, (_, content) in snapshot("run").items()} == {p: c for p, (_, c) in before.items()}
    options = {"function": lambda good, bad, scale=1: scale * (bad - good), "options": {"scale": "1e-1"}}
    regraft.train(overwrite=True, loss=options, **settings)
    assert not list(Path("run").glob(".*"))


def test_a_weight_that_would_not_be_trained_is_refused(backbone):
    head = torch.nn.Linear(32, 1)
    settings = recipe("embed", backbone) | {"loss.function": lambda anchors, positives: head(anchors - positives).sum()}
    with pytest.raises(SettingsError, match="would not be trained"):
        regraft.train(**settings)
    head.requires_grad_(False)
    regraft.train(**settings)
