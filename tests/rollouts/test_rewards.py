"""Reward functions as people write them, DAPO's choice of samples, and pass@k."""

import asyncio
import json
import os
import signal
import threading
import time
from pathlib import Path
from statistics import fmean

import pytest
from transformers import AutoModelForCausalLM
from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward

import regraft
from regraft.core.errors import CodeError

import tiny
from runs import assert_same_curve, curve, train
from tiny_agents import note, notes, samples

ROWS = [{"prompt": f"the {name}", "index": i, "data_source": "ab"[i % 2]} for i, name in enumerate(tiny.ANIMALS)]


@pytest.fixture
def folder(backbone):
    return backbone("llama", auto=AutoModelForCausalLM, eos_token_id=list(range(0, 320, 8)))


def run(folder, rewards, output="run", **settings):
    defaults = {"rollout__max_new_tokens": 6, "rollout__samples": 2, "train__shuffle": False}
    return train(folder, ROWS, output, "grpo", rewards=rewards, **defaults | settings)[1]


def first_token(completion_ids):
    return [ids[0] for ids in completion_ids]


def test_trls_functions_get_its_state_and_hooks_and_metrics_are_split_by_source(folder):
    seen = []

    def judge(prompts, completions, index, trainer_state, log_metric, log_extra, **others):
        seen.append((trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch))
        for value in (1, 3):
            log_metric("custom", value)
        log_metric("loss", 7)
        log_extra("verdict", [f"row {index}" for index in index])
        return index

    rewards = [judge, think_format_reward, get_repetition_penalty_reward(2), get_soft_overlong_punishment(6, 2)]
    settings = {"train__batch_size": 4, "data__eval": ROWS, "data__chat": True}
    [step, _] = run(folder, rewards, **settings)
    assert seen == [(0, 2, 0), (0, 2, 0), (1, 2, 0.5), (2, 2, 1)]
    assert (step["custom"], step["reward/judge/loss"], step["a/reward/judge"], step["b/reward/judge"]) == (2, 7, 1, 2)
    assert samples()[1]["verdict"] == "row 1"
    held_out = tiny.read_metrics(Path("run"))[1][0]["eval"]
    assert (held_out["custom"], held_out["a/reward/judge"], held_out["b/reward/judge"]) == (2, 3, 4)


def test_a_function_of_a_module_has_its_own_options_and_its_extra_keys_are_logged(cli, folder):
    Path("judges").mkdir()
    Path("judges/mine.py").write_text(
        "def score(solution_str, index, scale, **others):\n"
        "    return {'score': index * scale, 'acc': index > 5, 'pred': 'x', 'none': None}\n"
        "class Constant:\n"
        "    def __init__(self, value): self.value = value\n"
        "    async def __call__(self, completions): return [self.value] * len(completions)\n"
    )
    rewards = "[{function: judges.mine:score, options: {scale: 1e1}, name: ten}, "
    rewards += "{function: judges.mine:Constant, options: {value: 2}}]"
    words = f"model={folder}", f"data.train={tiny.write_jsonl(Path('rows.jsonl'), ROWS)}", "rollout.max_new_tokens=2"
    assert cli("train", "task=grpo", *words, f"rewards={rewards}", "output=run")[0] == 0
    [step], _ = tiny.read_metrics(Path("run"))
    assert (step["reward"], step["reward/ten/acc"], samples()[0]["reward/ten/pred"]) == (37, 0.25, "x")
    assert cli("train", "run/recipe.yaml")[0] == 0
    with pytest.raises(regraft.SettingsError, match="first_token has no argument 'scale'"):
        run(folder, [{"function": first_token, "options": {"scale": 1}}], "other")


def test_calls_run_side_by_side_up_to_their_limit_and_give_the_plain_result(folder):
    pair, running, most = threading.Barrier(2), [], []

    def in_threads(completion_ids):
        running.append(1)
        pair.wait(30)
        most.append(len(running))
        time.sleep(0.01)
        running.pop()
        return first_token(completion_ids)

    meeting = asyncio.Barrier(2)

    async def meets(completion_ids):
        await asyncio.wait_for(meeting.wait(), 30)
        return first_token(completion_ids)

    expected = run(folder, [first_token], "plain", train__epochs=2)
    assert_same_curve(run(folder, [{"function": in_threads, "concurrency": 2}], "threads", train__epochs=2), expected)
    assert max(most) == 2
    assert_same_curve(run(folder, [{"function": meets, "weight": 0.5}] * 2, train__epochs=2), expected)


@pytest.mark.parametrize("options", [{}, {"timeout": 30}, {"concurrency": 2}])
def test_a_sync_function_runs_once_and_in_a_main_thread(folder, options):
    def with_an_alarm(solution_str):
        note(os.getpid())
        try:
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        except ValueError:
            return 0
        return 1

    assert run(folder, [{"function": with_an_alarm, **options}])[0]["reward"] == 1
    assert len(notes()) == 16 and (str(os.getpid()) in notes()) == (not options)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_fails_or_hangs_is_tried_again_and_then_stops_the_run(folder, is_async):
    def flaky(prompts):
        note(1)
        if (call := len(notes())) in (2, 4, 5, 6):
            time.sleep(2)
        return [1 / (call != 1)] * len(prompts)

    async def in_a_loop(prompts):
        return await asyncio.to_thread(flaky, prompts)

    reward = {"function": in_a_loop if is_async else flaky, "timeout": 0.2, "retries": 2}
    with pytest.raises(CodeError, match=r"failed on row 1 .*CallTimeout: no answer within 0.2 seconds"):
        run(folder, [reward], train__epochs=2)
    assert [step["reward"] for step in run(folder, [reward | {"timeout": 60}], train__epochs=2)] == [1, 1]


def test_rewards_see_the_stop_text_and_the_whole_conversation(folder):
    seen = []

    def look(completions, stop_texts, trajectories):
        seen.append((completions, stop_texts, trajectories))
        return [0] * len(completions)

    for output, kept in (("cut", False), ("kept", True)):
        run(folder, [look], output, rollout__stop=list("aeo"), rollout__keep_stop=kept)
    (cut, stops, chats), (kept, _, _) = seen
    assert {*stops} > {None} and {*stops} <= {None, *"aeo"}
    assert kept == [text + (stop or "") for text, stop in zip(cut, stops, strict=True)]
    assert chats[0] == tiny.chat("the cat", cut[0])


def test_dynamic_sampling_fills_the_batch_with_prompts_that_teach(folder):
    def odd_rows_only(index, completion_ids):
        return [ids[0] * (index % 2) for index, ids in zip(index, completion_ids, strict=True)]

    sizes = []

    def counting(advantages, mask, logprobs, old_logprobs):
        sizes.append(len(advantages))
        assert advantages[:, 0].all()
        return -advantages * logprobs

    settings = {"train__batch_size": 4, "loss__dynamic_sampling": True}
    steps = run(folder, [odd_rows_only], loss__function=counting, loss__max_batches=9, **settings)
    assert sizes == [8, 8] and all(step["prompts"] > 4 and 0 < step["equal_groups"] < 1 for step in steps)
    steps = run(folder, [lambda index: index], "none", **settings)
    assert [step["prompts"] for step in steps] == [16, 16] and curve(steps) == [0] * 4


def test_the_overlong_penalty_is_trls(folder):
    options = {"max_completion_len": 6, "soft_punish_cache": 4}
    expected = run(
        folder, [first_token, {"function": "trl.rewards:get_soft_overlong_punishment", "options": options}], "theirs"
    )
    assert_same_curve(run(folder, [first_token], loss__overlong_buffer=4), expected)
    zero, theirs = (lambda index: [0] * len(index)), get_soft_overlong_punishment(6, 4)
    assert_same_curve(run(folder, [zero], "alone", loss__overlong_buffer=4), expected := run(folder, [theirs], "only"))
    assert expected[0]["grad_norm"] > 0


@pytest.mark.parametrize("cut", [{"rollout__top_k": 5}, {"rollout__min_p": 0.7}])
def test_the_gap_to_a_sampler_that_cuts_is_logged(folder, cut):
    assert run(folder, [first_token], "whole")[0]["sampler_gap"] < 1e-5
    assert run(folder, [first_token], **cut)[0]["sampler_gap"] > 1


def test_pass_at_k_counts_a_prompt_with_any_reward_above_zero(cli, folder):
    Path("odd.py").write_text(
        "def odd(completions):\n    return [(len(text) % 4 == 1) - 0.5 for text in completions]\n"
    )
    words = folder, tiny.write_jsonl(Path("rows.jsonl"), ROWS), "rewards=odd.py:odd", "rollout.max_new_tokens=5"
    code, printed, errors = cli("eval", *words, "rollout.samples=3", "-o", "each.jsonl")
    assert code == 0, errors
    rows = [json.loads(line) for line in Path("each.jsonl").read_text().splitlines()]
    passes, metrics = [[len(text) % 4 == 1 for text in row["samples"]] for row in rows], json.loads(printed)
    assert 0 < metrics["pass@1"] == pytest.approx(fmean(map(fmean, passes)))
    assert 1 > metrics["pass@3"] == fmean(map(any, passes)) > metrics["pass@1"]
    assert metrics["b/pass@3"] == fmean(map(any, passes[1::2])) and metrics["count"] == 8
    assert "would be the same" in cli("eval", *words, "rollout.samples=3", "rollout.temperature=0")[2]
    run(folder, ["odd.py:odd"], data__eval=ROWS, rollout__eval_samples=3, rollout__max_new_tokens=5)
    assert tiny.read_metrics(Path("run"))[1][0]["eval"]["pass@3"] == metrics["pass@3"]


def test_credit_for_the_format_is_no_pass(folder):
    def checker(completions):
        return [0.0] * len(completions)

    def shape(completions):
        return [0.1] * len(completions)

    def passes(*rewards):
        metrics = regraft.evaluate(folder, ROWS, rewards=list(rewards), rollout={"samples": 3, "max_new_tokens": 2})
        return {name: value for name, value in metrics.items() if name.startswith("pass@3")}

    assert passes(checker, shape) == {"pass@3/checker": 0, "pass@3/shape": 1}
    assert passes(shape) == {"pass@3": 0, "pass@3/shape": 0}


@pytest.mark.parametrize(
    ("ending", "opening"),
    [("<think>\n", "<think>\n"), ("[THINK]", "[THINK]"), ("<think>\n\n</think>\n\n", ""), ("<|end_thought|>", "")],
)
def test_a_reward_sees_the_tag_with_which_the_prompt_opened_the_thought(backbone, ending, opening):
    template = tiny.CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n{{ " + repr(ending) + " }}{% endif")
    folder, seen = backbone("llama", auto=AutoModelForCausalLM, tokenizer_options={"chat_template": template}), []

    def listed(completions):
        seen.append(completions[0][0]["content"])
        return [0]

    def single(solution_str):
        seen.append(solution_str)

    asked = tiny.chat("where")
    regraft.evaluate(folder, [{"prompt": asked}], rewards=[listed, single], rollout={"max_new_tokens": 3})
    assert seen == [opening + regraft.load(folder).generate([asked], max_new_tokens=3)[0]] * 2


@pytest.mark.parametrize(("rate", "is_told"), [(1e-6, True), (1e-2, False)])
def test_the_report_says_when_a_policy_has_hardly_moved(folder, rate, is_told):
    steps = run(folder, [first_token], train__learning_rate=rate, train__max_steps=12)
    assert [step["step"] for step in steps if "drift" in step] == [10, 12]
    assert ("hardly moved" in Path("run/report.html").read_text()) == is_told
