"""RL on a user's agent, which calls the run through the `openai` client."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import httpx
import numpy as np
import openai
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft
from regraft.commands.train import make_recipe, prepare
from regraft.core.errors import CodeError, Interrupted
from regraft.data.chats import tool_schema
from regraft.engine.parallel.world import World

import tiny
from gradients import assert_same_gradients, gradients_of
from runs import assert_same_curve, assert_same_weights, train
from tiny_agents import ROWS, add, note, notes, sample, samples


def post(base_url, api_key, route="chat/completions", **body):
    headers = {"authorization": f"Bearer {api_key}"}
    return httpx.post(f"{base_url}/{route}", json=body, headers=headers, trust_env=False, verify=False, timeout=60)


def ask(base_url, api_key, messages, **options):
    response = post(base_url, api_key, messages=messages, **options)
    assert response.is_success, response.text
    return response.json()["choices"][0]["message"]


def adding(base_url, api_key, prompt):
    """Calls the tool until it has an answer."""
    messages = list(prompt)
    for _ in range(3):
        messages.append(reply := ask(base_url, api_key, messages, tools=[tool_schema(add)]))
        for call in reply.get("tool_calls", ()):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "2"})
        if "tool_calls" not in reply:
            break
    return reply["content"] == "good"


def wandering(base_url, api_key, prompt):
    """Branches, retries, rewrites its history and starts another chat, and asks for other ways to sample."""
    greedy = {"temperature": 0, "top_p": 0.1, "seed": 1, "max_tokens": 1000}
    first = ask(base_url, api_key, prompt, **greedy)["content"] or "none"
    with ThreadPoolExecutor(2) as threads:
        chats = [[*prompt, *tiny.chat("", first, word)[1:]] for word in ("dog", "owl")]
        replies = list(threads.map(lambda chat: ask(base_url, api_key, chat, **greedy)["content"], chats))
    replies.append(ask(base_url, api_key, prompt, **greedy)["content"])
    replies.append(ask(base_url, api_key, [*prompt, *tiny.chat("", "shorter", "dog")[1:]])["content"])
    replies += [
        choice["text"] for choice in post(base_url, api_key, "completions", prompt="the", n=2).json()["choices"]
    ]
    return len("".join(replies))


def run(folder, agent, output="run", task="grpo", **settings):
    defaults = {"rollout__max_new_tokens": 80, "rollout__samples": 4, "train__batch_size": 2, "train__max_steps": 2}
    return train(folder, ROWS, output, task, agent=agent, **defaults | settings)


@pytest.fixture
def untrained(backbone):
    return backbone(
        "llama", auto=AutoModelForCausalLM, eos_token_id=list(range(0, 320, 8)), max_position_embeddings=256
    )


def test_every_call_is_trained_as_a_row_of_its_own_would_be_and_shared_tokens_are_computed_once(untrained):
    values = {"task": "grpo", "model": untrained, "data.train": ROWS, "agent": wandering, "loss.advantage": "centered"}
    values["rollout"] = {"samples": 3, "max_new_tokens": 6, "temperature": 0.7}
    stepper = prepare(make_recipe(None, values), World(torch.device("cpu"))).stepper
    data, objective, _ = stepper.streams[""]
    scored = objective.sample_and_score([data[1]], 1)
    update, before = objective.updates([data[1]], 1)[0], stepper.model.engine.tokens
    stepper.optimizer.accumulate(update)
    objective.close()
    plain, terms, rows = AutoModelForCausalLM.from_pretrained(untrained), [], []
    rewards = [scores["reward"] for _, scores, _ in scored]
    for (trajectory, _, _), reward in zip(scored, rewards, strict=True):
        assert len(trajectory.turns) == 7
        for turn in trajectory.turns:
            rows.append(ids := (*turn.prompt.ids, *turn.sample.ids))
            logits = plain(torch.tensor([ids])).logits[0, len(turn.prompt) - 1 : -1] / 0.7
            logprobs = logits.log_softmax(1)[range(len(logits)), turn.sample.ids]
            assert turn.sample.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4) and len(logprobs) <= 6
            terms.append((fmean(rewards) - reward) * logprobs)
    torch.cat(terms).mean().backward()
    assert_same_gradients(gradients_of(stepper.model.backbone.network), gradients_of(plain), 1e-4)
    assert len({trajectory.turns[0].text for trajectory, _, _ in scored}) == 3 and fmean(rewards) not in rewards
    assert any(trajectory.turns[0].text != trajectory.turns[3].text for trajectory, _, _ in scored)
    assert stepper.model.engine.tokens - before == len({ids[:end] for ids in rows for end in range(1, len(ids))})


@pytest.mark.thorough
def test_a_policy_learns_from_what_its_agent_returns(caller):
    settings = {"rollout__samples": 8, "train__batch_size": 1, "train__max_steps": 10, "train__learning_rate": 2e-3}
    _, steps = run(caller, adding, **settings)
    options = {"agent": adding, "rollout": {"samples": 4, "max_new_tokens": 80, "tool_concurrency": 8}}
    metrics = regraft.evaluate("run", ROWS, baseline=caller, **options)
    assert metrics["reward/agent"] > metrics["baseline/reward/agent"] + 0.2
    assert steps[0]["turns"] > 1 and steps[0]["tool_calls"] > 0 == steps[0]["failed"] and steps[0]["sampler_gap"] < 1e-4
    assert [message["role"] for message in samples()[0]["completion"]][:3] == ["assistant", "tool", "assistant"]


def test_the_openai_clients_routes_and_streams_give_the_agent_what_is_recorded(untrained, monkeypatch):
    for name, value in {"http_proxy": "http://127.0.0.1:9", "no_proxy": "", "NO_PROXY": ""}.items():
        monkeypatch.setenv(name, value)

    async def agent(base_url, api_key):
        client, chat = openai.AsyncOpenAI(base_url=base_url, api_key=api_key), tiny.chat("cat")
        stream = await client.chat.completions.create(model="gpt", messages=chat, stream=True)
        texts = ["".join([chunk.choices[0].delta.content or "" async for chunk in stream])]
        texts.append((await client.responses.create(model="gpt", input="cat")).output_text)
        short = await client.chat.completions.create(
            model="gpt", messages=chat, max_tokens=1, logprobs=True, top_logprobs=2
        )
        assert short.usage.completion_tokens == 1
        return {"score": 1, "texts": texts}

    [trajectory] = sample(regraft.load(untrained), 1, {"max_new_tokens": 8}, agent=agent)
    assert trajectory.failed is None and len(trajectory.turns) == 3
    assert trajectory.environment_rewards["agent"]["texts"] == [turn.text for turn in trajectory.turns[:2]]


def test_an_agent_that_raises_hangs_or_dies_costs_one_rollout(untrained, caplog):
    def fragile(base_url, api_key, prompt, goal):
        note(os.getpid(), "pids")
        failures = {"cat": lambda: 1 / 0, "dog": lambda: sum(range(10**15)), "owl": lambda: os._exit(1)}
        if (animal := prompt[0]["content"]) == "fox":
            return 1.0  # Without a call.
        text = ask(base_url, api_key, prompt)["content"]
        while animal == "bee":  # Each call past the limit is refused.
            post(base_url, api_key, messages=prompt)
        return failures.get(animal, lambda: len(text))()

    rows = [{"prompt": tiny.chat(animal), "goal": 1} for animal in ("cat", "dog", "owl", "fox", "bee", "cow")]
    settings = {
        "rollout": {"samples": 2, "max_new_tokens": 4, "tool_timeout": 3, "max_turns": 2},
        "train__batch_size": 6,
    }
    _, [step] = train(untrained, rows, "run", "grpo", agent=fragile, train__shuffle=False, **settings)
    assert step["failed"] == step["unscored"] == pytest.approx(5 / 6) and len(notes("pids")) == 12
    errors = [record["error"] for record in samples()]
    for error, cause in zip(errors, ["line .*ZeroDivisionError", "for 3 seconds", "has died", "no call"], strict=True):
        assert re.search(cause, error)
    assert caplog.text.count("Such rollouts get no reward") == 1
    assert not any(psutil.pid_exists(int(pid)) for pid in notes("pids"))


@pytest.mark.parametrize("task", ["grpo", "ppo", "distill"])
@pytest.mark.thinned(3)
def test_failed_rollouts_are_left_out_of_training_and_evaluation(untrained, task):
    def picky(base_url, api_key, goal):
        assert goal != 2
        text = ask(base_url, api_key, tiny.chat(f"cat {goal}"), response_format={"type": "json_object"})["content"]
        note(text.lstrip()[:1])
        assert goal != 3
        return len(text)

    loss = {"teacher": untrained} if task == "distill" else {"kl": 0.1}
    rows, settings = [{"goal": goal} for goal in (4, 2, 3, 5)], {"rollout": {"samples": 2, "max_new_tokens": 4}}
    _, [step] = train(untrained, rows, "run", task, agent=picky, loss=loss, data__eval=rows, **settings)
    held_out = tiny.read_metrics(Path("run"))[1][-1]["eval"]
    assert step["failed"] == held_out.get("failed", 0.5) == 0.5 and held_out["kl"] is not None
    assert {"{"} <= set(notes()) <= {"{", "<", ""}  # JSON, or the thought before it.
    assert "AssertionError" in Path("run/report.html").read_text()


def test_an_agent_that_never_finishes_stops_the_run_with_its_error(untrained):
    def broken(base_url, api_key, question):
        return 1

    with pytest.raises(CodeError, match=r"No rollout has finished. On row \d, the agent broken failed: .*'question'"):
        run(untrained, broken, train__max_steps=4)


def test_a_key_works_only_for_its_own_rollout_while_that_runs(untrained):
    def agent(base_url, api_key, prompt):
        earlier = [line.split() for line in notes()]
        note(f"{base_url} {api_key}")
        for url, key in earlier:
            assert {
                post(*pair, messages=prompt).status_code for pair in ((url, key), (base_url, key), (url, api_key))
            } == {401}
        assert post(base_url, api_key, messages=[{"role": "user", "content": "cat " * 999}]).status_code == 400
        return len(ask(base_url, api_key, prompt))

    rollouts = sample(regraft.load(untrained), 2, {"tool_concurrency": 1, "max_new_tokens": 2}, agent=agent)
    assert [(trajectory.failed, len(trajectory.turns)) for trajectory in rollouts] == [(None, 1)] * 2
    assert all(line.startswith("http://127.0.0.1:") for line in notes())


GENERATOR = np.random.default_rng(0)


def test_an_agent_may_keep_a_client_or_a_generator_in_a_variable(untrained):
    client = None

    def agent(base_url, api_key, prompt):
        nonlocal client
        client = client or partial(ask, base_url, api_key)
        return len(client(prompt)) * GENERATOR.random()

    rollouts = sample(regraft.load(untrained), 2, {"tool_concurrency": 1, "max_new_tokens": 2}, agent=agent)
    assert [(trajectory.failed, len(trajectory.turns)) for trajectory in rollouts] == [(None, 1)] * 2
    assert rollouts[0].environment_rewards != rollouts[1].environment_rewards


@pytest.mark.parametrize("task", ["grpo", pytest.param("ppo", marks=pytest.mark.thorough)])
def test_a_run_resumes_exactly(caller, task):
    steps = []

    def stopping(record):
        steps.append(record["step"])
        if steps == [1, 2, 1]:
            signal.raise_signal(signal.SIGINT)

    expected, _ = run(caller, adding, "unbroken", task, callbacks=[stopping])
    with pytest.raises(Interrupted):
        run(caller, adding, "run", task, callbacks=[stopping])
    assert_same_weights(run(caller, adding, "run", task, callbacks=[stopping])[0], expected)
    assert samples() == samples("unbroken") and "max_turns: 100" in Path("run/recipe.yaml").read_text()


@pytest.mark.thorough
def test_the_layout_does_not_change_what_an_agent_is_told(caller):
    Path("mine.py").write_text(
        f"import sys\nsys.path += [{str(Path(tiny.__file__).parent)!r}, {str(Path(__file__).parent)!r}]\n"
        "from test_user_agent import adding\n"
    )
    expected = run(caller, "mine.py:adding", "alone")[1]
    assert_same_curve(run(caller, "mine.py:adding", parallel={"workers": 2, "strategy": "fsdp"})[1], expected)
    assert samples() == samples("alone")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": lambda url: 0}, "must take `base_url` and `api_key`"),
        ({"tools": [add]}, "brings its own tools"),
        ({"rollout__max_tool_tokens": 4}, "no effect with an agent"),
    ],
)
def test_what_could_not_work_is_refused(untrained, settings, message):
    with pytest.raises(regraft.SettingsError, match=message):
        run(untrained, **{"agent": adding} | settings)


def test_only_a_rollout_that_is_one_chat_as_sampled_is_accepted_as_data(caller):
    def agent(base_url, api_key, prompt, way):
        call = partial(ask, base_url, api_key, tools=[tool_schema(add)])
        reply = call(prompt, n=2 if way == "choices" else 1)
        if way == "changed":
            reply["tool_calls"][0]["function"]["arguments"] = '{"n": 9}'
        if way != "choices":
            call(prompt if way == "again" else [*prompt, reply, {"role": "tool", "content": "2"}])
        return 1

    rows = [{"prompt": tiny.chat("cat"), "way": way} for way in ("kept", "again", "choices", "changed")]
    written = regraft.predict(caller, rows, agent=agent, min_reward=1, rollout={"max_new_tokens": 80})
    assert [row["accepted"] for row in written] == [True, False, False, False]
