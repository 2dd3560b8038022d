"""Rollouts on `regraft serve`, as a real process or in a thread, and on a mock that misbehaves."""

import re
import shutil
import subprocess
import time
from pathlib import Path
from statistics import fmean

import pytest

import regraft
from regraft.core.errors import ServerError
from regraft.generation import http_client

from mock_servers import Proxy, Sglang, listening
from remote_runs import LM, ROWS, run
from runs import COMMAND, close
from servers import call, serving
from tiny_agents import samples


@pytest.fixture
def folder(backbone, monkeypatch):
    monkeypatch.setattr(http_client, "LONGEST_PAUSE", 0.5)
    return backbone("llama", **LM)


def start_server(folder, port):
    words = "serve", folder, "serve.adapters=run", "serve.weights=run", "--port", str(port)
    return subprocess.Popen([*COMMAND, *words], stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("rank", [8, pytest.param(None, marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_grpo_learns_on_a_server_as_it_does_here_and_outlasts_its_restart(folder, caplog, rank):
    # A server batches by arrival, so its runs drift apart by rounding. This task is learned on any such path.
    settings = {"train__max_steps": 40, "train__learning_rate": 3e-2 if rank else 1e-2, "adapter__rank": rank}
    settings |= {"train__batch_size": len(ROWS), "rollout__max_new_tokens": 2}
    processes = [start_server(folder, 0)]
    try:
        port = int(re.search(r"127.0.0.1:(\d+)", next(line for line in processes[0].stderr if "Serving" in line))[1])

        def restart(record):
            if record["step"] == 10:
                processes[0].kill()
                processes[0].wait()
                processes.append(start_server(folder, port))

        steps = run(folder, port, callbacks=[restart], rollout__server_retries=240, **settings)
        assert len(call(port, "/v1/models")[1]["data"]) == 1
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    local = run(folder, None, "local", **settings)
    first, last, expected = (fmean(step["reward"] for step in window) for window in (steps[:3], steps[-8:], local[-8:]))
    assert first < 0.5 and last > 0.75 and last == pytest.approx(expected, abs=0.15)
    assert max(step["sampler_gap"] or 0 for step in steps) < 1e-4 and "Trying again" in caplog.text
    assert not list(Path("run").glob(".weights*"))


@pytest.mark.parametrize("task", ["grpo", "ppo"])
def test_one_step_ahead_the_samples_are_of_the_weights_before(folder, task):
    with serving(folder, "serve.adapters=.") as (port, _, _):
        steps = run(folder, port, task=task, rollout__ahead=True, data__eval=ROWS, loss__kl=0.01)
    assert steps[0]["sampler_gap"] < 1e-4 < 1e-2 < steps[1]["sampler_gap"]
    assert steps[0]["kl"] == pytest.approx(0, abs=1e-4)


def test_one_step_ahead_distillation_samples_its_second_step_from_the_first_weights(folder, backbone):
    settings = {"task": "distill", "loss__teacher": backbone("llama", **LM, seed=1)}
    with serving(folder, "serve.adapters=.") as (port, _, _):
        run(folder, port, "ahead", rollout__ahead=True, data__eval=ROWS, train__learning_rate=0.1, **settings)
        run(folder, port, "unmoved", train__learning_rate=1e-12, **settings)

    def completions(output, step):
        return [record["completion"] for record in samples(output) if record["step"] == step]

    assert [completions("ahead", step) == completions("unmoved", step) for step in (1, 2, 3)] == [True, True, False]


def test_turns_stop_texts_and_several_servers_of_which_one_dies(backbone, monkeypatch):
    folder = backbone("llama", **LM, max_position_embeddings=256)

    class Chatty:
        def reset(self): ...

        def step(self, message):
            return "where"

    settings = {
        "environment": Chatty,
        "rollout__max_turns": 3,
        "rollout__stop": list("aeio"),
        "rollout__temperature": 0.7,
    }
    with serving(folder, "serve.adapters=.") as (port, _, _):
        dying = Proxy(port, lambda route, body: len(dying.requests) > 20 and (503, {}))
        with listening(dying) as other:
            urls = [f"http://127.0.0.1:{number}/v1" for number in (port, other)]
            steps = run(folder, None, rollout__server=urls, **settings | {"rollout__max_new_tokens": 30})
    assert len(dying.requests) > 20 and all(step["turns"] > 2 and step["sampler_gap"] < 1e-4 for step in steps)


@pytest.mark.parametrize("proxy_type", [Sglang, pytest.param(Proxy, marks=pytest.mark.thorough)])
def test_a_schema_and_penalties_are_sent_and_a_server_that_ignores_the_schema_is_found(folder, proxy_type):
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.5, "logit_bias": {"9": 1}}
    settings = {f"rollout__{key}": value for key, value in penalties.items()}
    settings |= {"rollout__schema": {"enum": [1, 2]}, "train__max_steps": 1}

    def forget(route, body):
        for key in ("ebnf", "structured_outputs"):
            (body or {}).pop(key, None)

    with serving(folder, "serve.adapters=.") as (port, _, _), listening(proxy := proxy_type(port)) as front:
        [step] = run(folder, front, **settings)
        assert step["ended"] == 1 and {record["completion"].strip() for record in samples()} <= {"1", "2"}
        assert any(body.items() >= penalties.items() for body in proxy.bodies("/v1/completions"))
        proxy.meddle = forget
        with pytest.raises(ServerError, match="does not obey its schema"):
            run(folder, front, "other", **settings)


def test_a_server_that_stalls_costs_retries_and_then_a_checkpoint(folder):
    settings = {"rollout__server_timeout": 1, "rollout__server_retries": 1}
    done = []
    with serving(folder, "serve.adapters=.") as (port, _, _):
        with (
            listening(Proxy(port, lambda route, body: done and time.sleep(1.5))) as stalling,
            pytest.raises(ServerError, match=r"does not answer \(timed out\). It was tried 2 times"),
        ):
            run(folder, stalling, callbacks=[done.append], **settings)
        assert Path("run/checkpoints/step-000001").is_dir()
        assert [step["step"] for step in run(folder, port)] == [1, 2, 3]


def test_a_server_that_is_not_fit_is_refused_at_the_start(folder, backbone):
    def cold(route, body):
        if route == "/v1/completions" and body["temperature"]:
            body["temperature"] = 1

    def old(route, body):
        if route == "/v1/completions":
            body["return_token_ids"] = None

    with serving(backbone("llama", **LM, seed=1), "serve.adapters=.") as (port, _, _):
        with pytest.raises(ServerError, match=r"does not hold .*: its log-probabilities are"):
            run(folder, port)
    with (
        serving(folder) as (port, _, _),
        pytest.raises(ServerError, match=r"cannot load our adapter: 404.*serve.adapters"),
    ):
        run(folder, port)
    with serving(folder, "serve.adapters=.") as (port, _, _):
        with listening(Proxy(port, cold)) as raw, pytest.raises(ServerError, match="processed_logprobs"):
            run(folder, raw, rollout__temperature=0.5)
        with listening(Proxy(port, old)) as other, pytest.raises(ServerError, match="gives no token ids"):
            run(folder, other)
        with pytest.raises(ServerError, match=r"cannot load our weights: 404.*serve.weights"):
            run(folder, port, adapter__rank=None)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("port", "settings", "message"),
    [
        (9, {"adapter__kind": "dora", "model__quantize": "nf4"}, "DoRA, and this cannot be merged: its base is quant"),
        (None, {"rollout__ahead": True}, "no effect without rollout.server"),
        (None, {"rollout__server": "localhost:8000"}, "give a URL"),
    ],
)
def test_settings_that_a_server_cannot_follow_are_refused(folder, port, settings, message):
    with pytest.raises(regraft.SettingsError, match=message):
        run(folder, port, **settings)


def test_a_server_loads_adapters_only_from_its_folder_and_answers_with_each(folder):
    run(folder, None, "outside")
    shutil.copytree("outside/model", "allowed/tuned")
    Path("allowed/link").symlink_to(Path("outside/model").resolve())
    shutil.copytree("outside/model", "allowed/broken")
    Path("allowed/broken/adapter_model.safetensors").write_text("x")

    def logprobs(port, name):
        body = {"model": name, "prompt": "a", "max_tokens": 3, "temperature": 0, "logprobs": 0}
        status, answer = call(port, "/v1/completions", body)
        return answer["choices"][0]["logprobs"]["token_logprobs"] if status == 200 else status

    def load(name, path):
        return call(port, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})[0]

    with serving("outside") as (port, _, _):
        tuned = logprobs(port, "any")
        assert load("a", "allowed/tuned") == 404
    with serving(folder, "serve.adapters=allowed") as (port, _, _):
        base = logprobs(port, "tiny")
        for path in (str(Path("outside/model").resolve()), "../outside/model", "link", "none", "a\0b", "org/name"):
            assert load("a", path) == 404
        loads = [("b", "broken"), ("tiny", "tuned"), ("a", "tuned"), ("a", "tuned")]
        assert [load(name, path) for name, path in loads] == [400, 400, 200, 400]
        close(logprobs(port, "a"), tuned)
        assert logprobs(port, "tiny") == base != pytest.approx(tuned, abs=0.01)
        assert [model["id"] for model in call(port, "/v1/models")[1]["data"]] == ["tiny", "a"]
        assert [call(port, "/v1/unload_lora_adapter", {"lora_name": "a"})[0] for _ in range(2)] == [200, 404]
        assert logprobs(port, "a") == 404
