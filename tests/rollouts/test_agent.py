"""Trajectories: what is trained of them, and the tools and environments that make them."""

import json
import random
import signal
import time
from pathlib import Path
from statistics import fmean

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft
from regraft.commands.train import make_recipe, prepare
from regraft.core.errors import CodeError, Interrupted
from regraft.engine.parallel.world import World

import tiny
import tiny_agents
from gradients import assert_same_gradients, gradients_of
from runs import assert_same_curve, assert_same_weights
from tiny_agents import ROWS, Counter, add, good, like_add, run, sample, samples


@pytest.mark.parametrize("task", ["grpo", "ppo"])
@pytest.mark.thinned(2)
def test_the_loss_is_on_the_sampled_ids_alone_and_gae_steps_over_the_rest(caller, task):
    """A new critic's values are zero, so an advantage is the score, discounted once for each later sampled token."""
    loss = {"kl": 0} | ({"gamma": 0.99, "lambda": 1.0} if task == "ppo" else {"advantage": "centered"})
    values = {"task": task, "model": caller, "data.train": ROWS, "environment": Counter, "loss": loss}
    values |= {"rollout": {"samples": 6, "max_new_tokens": 80, "max_turns": 6}, "train.passes": 1}
    stepper = prepare(make_recipe(None, values), World(torch.device("cpu"))).stepper
    data, objective, _ = stepper.streams[""]
    rollouts = objective.sample_and_score([data[1]], 1)
    stepper.optimizer.accumulate(objective.updates([data[1]], 1)[0])
    plain, logprobs, advantages = AutoModelForCausalLM.from_pretrained(caller), [], []
    scores = [trajectory.scores["reward"] for trajectory in rollouts]
    for (trajectory, _, _), score in zip(rollouts, scores, strict=True):
        for before, turn in zip(trajectory.turns, trajectory.turns[1:], strict=False):
            assert turn.prompt.ids[: len(before.prompt) + len(before.sample.ids)] == (
                *before.prompt.ids,
                *before.sample.ids,
            )
        for turn in trajectory.turns:
            logits = plain(torch.tensor([[*turn.prompt.ids, *turn.sample.ids]])).logits[0, len(turn.prompt) - 1 : -1]
            logprobs.append(logits.log_softmax(1)[range(len(logits)), turn.sample.ids])
            assert turn.sample.logprobs == pytest.approx(logprobs[-1].tolist(), abs=1e-4)
        later = torch.arange(len(trajectory.sampled("ids"))).flip(0)
        advantages.append(score * 0.99**later if task == "ppo" else torch.full(later.shape, score - fmean(scores)))
    weights = torch.cat(advantages)
    weights = (weights - weights.mean()) / weights.std() if task == "ppo" else weights
    (-weights * torch.cat(logprobs)).mean().backward()
    assert len(set(scores)) > 1 and max(len(trajectory.trajectory.turns) for trajectory in rollouts) >= 4
    assert_same_gradients(gradients_of(stepper.model.backbone.network), gradients_of(plain), 1e-4)


def test_the_cache_is_kept_between_turns_and_changes_no_sample(caller):
    policy = regraft.load(caller)
    rollouts = sample(policy, environment=Counter)
    needed = {
        trajectory.sequences[0].ids[:end]
        for trajectory in rollouts
        for end in range(1, len(trajectory.turns[0].prompt) + 1)
    }
    assert policy.engine.tokens <= len(needed) + sum(len(trajectory.ids) for trajectory in rollouts)
    for options in ({"engine": "padded"}, {"max_tokens": 32}):  # The second has room for one row at a time.
        assert [trajectory.ids for trajectory in sample(regraft.load(caller, **options), 4, environment=Counter)] == [
            trajectory.ids for trajectory in rollouts[:4]
        ]
    chat = rollouts[0].prompt + rollouts[0].messages[:2]
    assert rollouts[0].turns[1].prompt == policy.dialogues.prompts([chat], 1)[0]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_where_the_template_rewrites_earlier_turns_each_has_its_own_sequence(backbone, kind):
    rewritten = "'x' * (m.role == 'assistant' and add_generation_prompt) + m.content"
    template = tiny.CHAT_TEMPLATE.replace("m.content", rewritten)
    options = {"auto": AutoModelForCausalLM, "tokenizer_options": {"chat_template": template}}
    folder = backbone(kind, **options, eos_token_id=list(range(0, 320, 2)), max_position_embeddings=256)
    policy = regraft.load(folder)

    class Chatty:
        def reset(self):
            return " ?"

        def step(self, message):
            return "where"

    rollouts = sample(policy, 4, {"max_turns": 3, "max_new_tokens": 20}, environment=Chatty)
    assert [len(trajectory.sequences) for trajectory in rollouts] == [3] * 4 and rollouts[0].prompt[-1][
        "content"
    ] == "cat ?"
    for trajectory in rollouts:
        assert (
            trajectory.turns[2].prompt == policy.dialogues.prompts([trajectory.prompt + trajectory.messages[:4]], 1)[0]
        )
        logprobs = torch.cat(
            [row[: len(s.reads)] for row, s in zip(policy(trajectory.sequences), trajectory.sequences, strict=True)]
        )
        assert logprobs.tolist() == pytest.approx(trajectory.sampled("logprobs"), abs=1e-4)
    settings = {"rewards": [lambda completion_ids: list(map(len, completion_ids))], "rollout__max_new_tokens": 20}
    _, [step, _] = run(folder, task="ppo", environment=Chatty, **settings)
    assert step["turns"] == 4 and step["sampler_gap"] < 1e-4 < step["grad_norm"]


@pytest.mark.thorough
def test_a_policy_learns_from_an_environments_reward(caller):
    rows = [row | {"goal": 2} for row in ROWS]
    settings = {"rollout__samples": 8, "train__batch_size": 1, "train__max_steps": 16, "train__learning_rate": 1e-3}
    settings |= {"rollout__max_turns": 2}  # So there is one call, which must add 2.
    _, steps = run(caller, rows=rows, environment=Counter, **settings)
    assert {"turns", "tool_calls", "tool_errors", "reward/Counter"} <= steps[0].keys()
    before, after = (
        regraft.evaluate(model, rows, environment=Counter, rollout={"samples": 4, "max_new_tokens": 80, "max_turns": 2})
        for model in (caller, "run")
    )
    assert before["pass@1"] < before["pass@4"] and after["pass@1"] > before["pass@1"] + 0.2
    page = Path("run/report.html").read_text()
    samples = list(map(json.loads, Path("run/samples.jsonl").read_text().splitlines()))
    results = [m for record in samples[:4] + samples[-4:] for m in record["completion"] if m["role"] == "tool"]
    assert "add({&#34;n&#34;: 2})" in page and page.count("<b>tool</b>") == len(results) > 0


@pytest.mark.parametrize("task", ["grpo", "ppo"])
def test_a_run_resumes_exactly_however_long_its_tools_take(caller, task):
    jitter, steps = random.SystemRandom(), []

    @like_add
    def unsteady(n):
        time.sleep(jitter.random() / 20)
        return n + 1

    def stopping(record):
        steps.append(record["step"])
        if steps == [1, 2, 1]:
            signal.raise_signal(signal.SIGINT)

    settings = {"task": task, "tools": [unsteady], "rewards": [good], "rollout__patience": 0, "callbacks": [stopping]}
    expected, _ = run(caller, "unbroken", **settings)
    with pytest.raises(Interrupted):
        run(caller, **settings)
    assert_same_weights(run(caller, **settings)[0], expected)
    assert samples() == samples("unbroken")


@pytest.mark.parametrize(
    "layout",
    [
        {"workers": 2, "strategy": "fsdp"},
        pytest.param({"workers": 3}, marks=pytest.mark.thorough),
        pytest.param({"workers": 2, "tensor": 2}, marks=pytest.mark.thorough),
    ],
)
def test_the_layout_does_not_change_a_trajectory(caller, layout):
    Path("game.py").write_text(
        f"import sys\nsys.path.append({str(Path(tiny_agents.__file__).parent)!r})\nfrom tiny_agents import Counter\n"
        "def total(environments):\n    return [game.total for game in environments]\n"
    )
    settings = {"environment": "game.py:Counter", "rewards": ["game.py:total"], "rollout__max_turns": 3}
    assert_same_curve(run(caller, **settings, parallel=layout)[1], run(caller, "alone", **settings)[1])
    assert samples() == samples("alone")


def test_an_environment_draws_the_same_in_every_evaluation_and_a_limit_cuts_it(caller):
    class Lucky:
        def reset(self):
            self.luck = random.random()

        def step(self, message):
            return "more"

        def get_reward(self):
            return self.luck

    rollout = {"max_turns": 1, "max_new_tokens": 80}
    first, second = (regraft.evaluate(caller, ROWS, environment=Lucky, rollout=rollout) for _ in range(2))
    assert first == second and first["ended"] == 0


def test_rows_choose_among_environments_and_need_no_prompt(caller):
    class Asking(Counter):
        async def reset(self, goal, **others):
            assert not others
            super().reset(goal)
            return "owl"

    class Silent:
        def reset(self):
            return "dog"

        def get_reward(self):
            return 5

    rows = [{"environment": name, "goal": 2} for name in "ab"]
    _, [step, _] = run(caller, rows=rows, environment={"a": Asking, "b": Silent})
    assert step["reward/Silent"] == 5 and step["reward"] == (5 + step["reward/Asking"]) / 2
    assert {record["prompt"][0]["content"] for record in samples()} == {"owl", "dog"}
    with pytest.raises(regraft.DataError, match=r"Row 2: Its `environment` is 'b', and not one of: a"):
        run(caller, "other", rows=rows, environment={"a": Asking})


def test_a_failing_environment_stops_the_run_with_its_row_and_may_be_fixed(caller):
    text = "class Game:\n def reset(self, goal): self.goal = goal\n def get_reward(self): return 1 / (self.goal - {})\n"
    Path("game.py").write_text(text.format(4))
    with pytest.raises(CodeError, match=r"On row 3, Game.get_reward failed at game.py, line 3: ZeroDivisionError"):
        run(caller, environment="game.py:Game", train__shuffle=False)
    Path("game.py").write_text(text.format(9))
    assert [step["step"] for step in run(caller, environment="game.py:Game", train__shuffle=False)[1]] == [1, 2]


def test_a_trajectory_at_a_limit_is_cut(caller):
    [one] = sample(regraft.load(caller), 1, {"max_turns": 1}, tools=[add])
    assert (one.ended, one.tool_calls, "tool_calls" in one.messages[-1]) == (False, 0, True)
    limit = len(one.turns[0].prompt) + len(one.ids) + 2
    [long] = sample(regraft.load(caller, max_length=limit), 1, {"max_new_tokens": len(one.ids)}, tools=[add])
    assert (long.ended, long.tool_calls, len(long.messages)) == (False, 1, 1)


class VerlTool:
    async def create(self): ...
    async def execute(self): ...
    async def release(self): ...


class Undocumented:
    def reset(self): ...
    def jump(self): ...


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [VerlTool]}, "VerlTool is a verl tool"),
        ({"environment": VerlTool}, "VerlTool is a verl tool"),
        ({"tools": [lambda n: n]}, "<lambda>: a tool needs type hints and a docstring"),
        ({"environment": Undocumented}, "jump: .* must begin with `_`"),
        ({"environment": dict}, "needs a method `reset"),
        ({"environment": Counter, "tools": [add]}, "Two tools are called add"),
        ({"tools": []}, "rollout.max_turns has no effect"),
        ({"rows": [ROWS[0] | {"tools": [{"name": "other"}]}]}, "Row 1: It offers the tool other"),
        ({"model__chat_template": "bare.jinja"}, "leaves out the tools"),
    ],
)
def test_what_could_not_work_is_refused_by_name_before_step_one(caller, settings, message):
    Path("bare.jinja").write_text(tiny.CHAT_TEMPLATE)
    with pytest.raises(regraft.RegraftError, match=message):
        run(caller, **settings)
    assert not Path("run").exists()


def test_verls_multi_turn_rows_reach_an_environment_or_are_refused(caller):
    extra = {"need_tools_kwargs": True, "tools_kwargs": {"add": {"create_kwargs": {"ground_truth": "2"}}}}
    row = {
        "data_source": "sums",
        "prompt": tiny.chat("cat"),
        "reward_model": {"ground_truth": "2"},
        "extra_info": extra,
    }
    pd.DataFrame([row] * 2).to_parquet("verl.parquet")

    class Port(Counter):
        def reset(self, extra_info):
            super().reset(int(extra_info["tools_kwargs"]["add"]["create_kwargs"]["ground_truth"]))

    def compute_score(data_source, solution_str, ground_truth, extra_info):
        return {"score": 0, "results": solution_str.count("Tool: "), "num_turns": extra_info["num_turns"]}

    with pytest.raises(regraft.DataError, match=r"Row 1: verl's extra_info.tools_kwargs would reach no tool"):
        run(caller, rows="verl.parquet")
    _, [step, _] = run(caller, rows="verl.parquet", environment=Port, rewards=[compute_score])
    assert step["sums/reward/compute_score/results"] == step["tool_calls"] > 0
    assert step["reward/compute_score/num_turns"] == 2 * step["turns"]
