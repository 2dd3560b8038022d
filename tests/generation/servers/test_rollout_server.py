"""A server samples from the trainer's weights, or is found out. The mocks have a real server behind them."""

import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import regraft
from regraft.core.errors import ServerError
from regraft.generation import http_client
from regraft.generation.remote import RemoteSampler, ServerSettings
from regraft.generation.settings import Decoding
from regraft.serve.routes.weights import WholeWeights

from mock_servers import Proxy, Sglang, Vllm, listening
from remote_runs import LM, ROWS, run
from servers import serving
from tiny_agents import samples

WHOLE = {"adapter__rank": None, "train__learning_rate": 1e-3}
SMALL = {"rollout__samples": 2, "rollout__max_new_tokens": 8}
FSDP = {"parallel__workers": 2, "parallel__strategy": "fsdp"}
thorough = pytest.mark.thorough


@pytest.fixture
def folder(backbone, monkeypatch):
    monkeypatch.setattr(http_client, "FIRST_PAUSE", 0.01)
    return backbone("llama", **LM)


@contextmanager
def mocked(kind, folder, meddle=None):
    with serving(folder, "serve.adapters=/", "serve.weights=/") as (port, _, _):
        with listening(mock := kind(port, meddle)) as mock.own_port:
            yield mock


def assert_on_policy(steps):
    assert len(steps) == 3 and all(step["sampler_gap"] < 2e-5 for step in steps if step["sampler_gap"] is not None)
    assert steps[-1]["drift"] > 1e-3


def restart(mock, folder):
    """Back to the base, with no adapter and no label."""
    mock.reload(folder)
    mock.version, mock.name = "default", "tiny"


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(Vllm, WHOLE), (Sglang, {}), pytest.param(Vllm, {}, marks=thorough), pytest.param(Sglang, WHOLE, marks=thorough)],
)
def test_nothing_is_trained_off_policy_though_a_server_restarts_within_a_step_and_between_two(folder, kind, settings):
    done, folders = [], []

    def meddle(route, body):
        if route == "/v1/completions" and len(done) == 1 and body["temperature"] and next(countdown, 1) == 0:
            restart(mock, folder)

    def after_step(record):
        done.append(record)
        folders.extend(Path("run").glob(".weights*/draft/*"))
        if len(done) == 2:
            restart(mock, folder)

    countdown = iter(range(3, -1, -1))
    with mocked(kind, folder, meddle) as mock:
        assert_on_policy(run(folder, mock.own_port, callbacks=[after_step], **SMALL | settings))
    assert len(folders) == 3 and not list(Path("run").glob(".weights*")) and not getattr(mock, "is_paused", False)


@pytest.mark.parametrize(
    ("kind", "route", "settings"),
    [(Vllm, "/collective_rpc", WHOLE), pytest.param(Sglang, "/update_weights_from_disk", WHOLE, marks=thorough)],
)
def test_a_server_that_ignores_the_reload_is_refused_before_step_1(folder, kind, route, settings):
    def ignore(asked, body):
        if asked == route:
            mock.version = body.get("weight_version")
        return asked == route and (200, {"success": True})

    with mocked(kind, folder, ignore) as mock, pytest.raises(ServerError, match="still samples from other weights"):
        run(folder, mock.own_port, **SMALL | settings)
    assert not Path("run").exists()


def test_a_server_that_runs_the_base_under_the_adapters_name_is_found_after_the_smallest_step(folder):
    class BareName(Sglang):
        def complete(self, body):
            status, answer = super().complete(body | {"model": "tiny"})
            return status, answer | {"model": body["model"]}

    with mocked(BareName, folder) as mock:
        with pytest.raises(ServerError, match="still samples from other weights"):
            run(folder, mock.own_port, train__learning_rate=1e-5, **SMALL)
        assert [path.name for path in Path("run/checkpoints").glob("step-*")] == ["step-000001"]
        with pytest.raises(ServerError, match="still samples from other weights"):  # Also in a run that goes on.
            run(folder, mock.own_port, train__learning_rate=1e-5, **SMALL)
        assert {sample["step"] for sample in samples("run")} == {1}


def test_a_server_that_ignores_the_adapter_on_embeddings_is_found(folder):
    def drop_embeddings(route, body):
        if route == "/v1/load_lora_adapter":
            tensors = load_file(path := Path(body["lora_path"], "adapter_model.safetensors"))
            save_file({name: tensor * ("embed_tokens" not in name) for name, tensor in tensors.items()}, path)

    settings = {"adapter__targets": ["all-linear", "embed_tokens"], "train__learning_rate": 1e-4}
    with mocked(Vllm, folder, drop_embeddings) as mock, pytest.raises(ServerError, match="lora-embedding-modules"):
        run(folder, mock.own_port, **SMALL | settings)


@pytest.mark.parametrize(
    ("label", "message"), [("regraft-0a-3", "weights of another run"), (None, "replaced while it sampled")]
)
def test_weights_that_another_client_loads_within_a_step_are_not_trained_on(folder, label, message):
    done = []

    def meddle(route, body):
        if route == "/v1/completions" and len(done) == 1 and body["temperature"]:
            done.append(mock.reload(folder))
            mock.version = label or mock.version

    with mocked(Vllm, folder, meddle) as mock, pytest.raises(ServerError, match=message):
        run(folder, mock.own_port, callbacks=[done.append], **SMALL | WHOLE | {"train__learning_rate": 1e-5})
    assert {sample["step"] for sample in samples("run")} == {1}


def test_aborted_and_empty_replies_are_sampled_again_and_any_number_of_stop_texts_end_one(folder):
    replies = [{"finish_reason": "abort", "token_ids": [7]}, {"finish_reason": "stop", "token_ids": []}] * 2

    def break_off(route, body):
        if route == "/v1/completions" and body["temperature"] and body["max_tokens"] == 8 and replies:
            choice = replies.pop()
            choice = choice | {"logprobs": {"token_logprobs": [-99.0] * len(choice["token_ids"])}}
            return 200, {"model": body["model"], "choices": [choice]}
        return None

    with mocked(Vllm, folder, break_off) as mock:
        assert_on_policy(run(folder, mock.own_port, rollout__stop=list("1234aeiou"), **SMALL))
    assert not replies and not any(set(sample["completion"]) & set("aeiou") for sample in samples("run"))


def test_limits_of_a_server_are_named_with_what_to_set(folder):
    def clamp(route, body):
        if route == "/v1/completions" and body["max_tokens"] == 8:
            body["max_tokens"] = 4

    with mocked(Vllm, folder, clamp) as mock:
        with pytest.raises(ServerError, match=r"cut a reply at 4 of 8 tokens.*--generation-config vllm"):
            run(folder, mock.own_port, **SMALL)
        with pytest.raises(ServerError, match=r"LoRA rank 24 is greater.*--max-lora-rank 32\b"):
            run(folder, mock.own_port, adapter__rank=24)
        mock.meddle = lambda route, body: route == "/collective_rpc" and (500, {"error": "out of memory"})
        with pytest.raises(ServerError, match=r"cannot load our weights: 500.*out of memory"):
            run(folder, mock.own_port, **WHOLE)
        assert not mock.is_paused


@thorough
@pytest.mark.parametrize("settings", [WHOLE, {}], ids=["whole", "adapter"])
def test_one_step_ahead_and_with_evaluations_a_server_needs_room_for_one_version(folder, settings):
    def is_crowded(route, body):
        return route == "/v1/load_lora_adapter" and len(mock.answer("/v1/models", None)[1]["data"]) > 1 and (400, {})

    ahead = SMALL | settings | {"rollout__ahead": True, "data__eval": ROWS[:2], "train__eval_every": 1}
    with mocked(Vllm, folder, is_crowded) as mock:
        steps = run(folder, mock.own_port, "ahead", **ahead)
        run(folder, mock.own_port, "unmoved", **SMALL | settings | {"train__learning_rate": 1e-12})

    def completions(output, step):
        return [record["completion"] for record in samples(output) if record["step"] == step]

    assert completions("ahead", 2) == completions("unmoved", 2) and steps[1]["sampler_gap"] > 1e-3


@thorough
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"adapter__kind": "dora", "adapter__modules_to_save": ["lm_head"]}),
        ("gpt2", {"adapter__kind": "dora"}),
        ("gpt2", WHOLE),
        ("qwen3_moe", WHOLE),
        ("qwen3_moe", {"adapter__modules_to_save": ["norm"]}),
        ("llama", WHOLE | FSDP),
        ("llama", WHOLE | {"parallel__workers": 2, "parallel__tensor": 2}),
        ("llama", FSDP),
        ("llama", FSDP | {"adapter__modules_to_save": ["lm_head"]}),
    ],
)
def test_two_servers_follow_whole_sharded_and_merged_weights(backbone, monkeypatch, kind, settings):
    def read_alone(*arguments):  # These servers share a process, and transformers patches itself while it loads.
        with lock:
            return read(*arguments)

    lock, read = threading.Lock(), WholeWeights._read
    monkeypatch.setattr(WholeWeights, "_read", read_alone)
    folder = backbone(kind, **LM)
    flags = "serve.adapters=.", "serve.weights=."
    with serving(folder, *flags) as (first, _, sizes), serving(folder, *flags) as (second, _, other_sizes):
        urls = [f"http://127.0.0.1:{port}" for port in (first, second)]
        assert_on_policy(run(folder, None, rollout__server=urls, **SMALL | settings))
    assert sizes and other_sizes


@thorough
def test_an_adapter_on_experts_is_marked_as_fused(backbone):
    with mocked(Vllm, folder := backbone("qwen3_moe", **LM)) as mock:
        assert_on_policy(run(folder, mock.own_port, **SMALL))
    assert all(body["is_3d_lora_weight"] for body in mock.bodies("/v1/load_lora_adapter"))


@thorough
@pytest.mark.parametrize("settings", [WHOLE, {}], ids=["whole", "adapter"])
def test_rounding_is_not_taken_for_other_weights(folder, settings):
    with serving(folder, "serve.adapters=.", "serve.weights=.", "model.precision=bf16") as (port, _, _):
        for precision in ("fp32", "bf16"):
            steps = run(folder, port, precision, train__precision=precision, **settings | {"train__max_steps": 12})
            assert len(steps) == 12


def sample_without_a_run(model, port):
    policy, decoding = regraft.load(model, task="sft"), Decoding(max_new_tokens=6)
    settings = ServerSettings(server=f"http://127.0.0.1:{port}")
    with closing(RemoteSampler(policy, settings, decoding, None)) as remote:
        [there], [here] = (policy.complete(["the cat"], decoding, [(0,)], sampler) for sampler in (remote, None))
    assert there.sample.ids == here.sample.ids
    assert there.sample.logprobs == pytest.approx(here.sample.logprobs, abs=2e-5)


def test_without_a_run_a_server_is_used_as_it_is_or_sent_an_adapter_and_never_whole_weights(folder):
    run(folder, None, "lora", train__learning_rate=1e-4, **SMALL)
    run(folder, None, "whole", **SMALL | WHOLE | {"train__learning_rate": 1e-5})
    for model in ("lora", "whole"):
        with serving(model) as (port, _, _):
            sample_without_a_run(model, port)
    with serving(folder) as (port, _, _), pytest.raises(ServerError, match="cannot load our adapter"):
        sample_without_a_run("lora", port)
    with mocked(Proxy, folder) as mock:
        sample_without_a_run(folder, mock.own_port)
        sample_without_a_run("lora", mock.own_port)
        with pytest.raises(ServerError, match=r"does not hold .*Start it with that model"):
            sample_without_a_run("whole", mock.own_port)
    assert len(mock.bodies("/v1/load_lora_adapter")) == 1 and not mock.bodies("/collective_rpc")
