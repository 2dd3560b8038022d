"""`serve.weights`: a client replaces the whole weights."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import regraft

from remote_runs import LM
from runs import close
from servers import call, serving, until


def sample(port):
    body = {"prompt": "the cat", "max_tokens": 6, "temperature": 0, "logprobs": 0, "return_weight_versions": True}
    [choice] = call(port, "/v1/completions", body)[1]["choices"]
    return choice["logprobs"]["token_logprobs"], choice["weight_versions"][0]["version"]


def reload(port, path, method="reload_weights"):
    return call(port, "/collective_rpc", {"method": method, "kwargs": {"weights_path": path}})[0]


def test_a_reload_waits_for_running_samples_and_those_behind_it_get_the_new_weights(backbone):
    shutil.copytree(backbone("llama", **LM, seed=1), "allowed/new")
    with serving("allowed/new") as (port, _, _):
        expected, _ = sample(port)
        assert reload(port, "allowed/new") == 404
    gate = threading.Event()
    with serving(backbone("llama", **LM), "serve.weights=allowed", gate=gate) as (port, _, sizes):
        with ThreadPoolExecutor() as threads:
            running = threads.submit(sample, port)
            until(lambda: sizes)
            reloading = threads.submit(reload, port, "new")
            until(lambda: call(port, "/health")[1]["waiting"] == 1)
            behind = threads.submit(sample, port)
            until(lambda: call(port, "/health")[1]["waiting"] == 2)
            gate.set()
        assert (running.result()[1], reloading.result(), behind.result()[1]) == ("default", 200, "new")
        close(behind.result()[0], expected)
        assert call(port, "/pause?mode=wait", "")[0] == 200  # A client that dies now holds nobody up.
        assert call(port, "/update_weight_version", {"new_version": "7"})[0] == 200
        assert sample(port)[1] == "7"
    with serving(backbone("llama", **LM)) as (port, _, _):  # The checkpoint's files are as they were.
        close(running.result()[0], sample(port)[0])


def test_a_refused_reload_leaves_the_old_weights_whole(backbone):
    outside = backbone("llama", **LM, seed=1, tie_word_embeddings=True)
    tensors, norm = load_file(Path(outside, "model.safetensors")), "model.norm.weight"
    damaged = {
        "missing": {name: tensor for name, tensor in tensors.items() if name != norm},
        "extra": tensors | {"model.other.weight": torch.ones(2)},
        "shape": tensors | {norm: torch.ones(3)},
        "nan": tensors | {norm: tensors[norm] * torch.nan},
        "untied": tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 1},
    }
    for name in (*damaged, "cut", "pickle", "linked", "good"):
        Path("allowed", name).mkdir(parents=True)
    for name, content in (damaged | {"good": tensors}).items():
        save_file(content, f"allowed/{name}/model.safetensors")
    Path("allowed/cut/model.safetensors").write_bytes(Path(outside, "model.safetensors").read_bytes()[:-9])
    torch.save(tensors, "allowed/pickle/pytorch_model.bin")
    Path("allowed/linked/model.safetensors").symlink_to(Path(outside, "model.safetensors"))
    Path("allowed/link").symlink_to(outside)
    with serving(backbone("llama", **LM, tie_word_embeddings=True), "serve.weights=allowed") as (port, _, _):
        before = sample(port)
        assert {reload(port, path) for path in (outside, "..", "link", "linked", "pickle", "a\0b", "org/name")} == {404}
        assert {path: reload(port, path) for path in (*damaged, "cut")} == dict.fromkeys((*damaged, "cut"), 400)
        assert reload(port, "good", "shutdown") == 400
        assert sample(port) == before
        assert reload(port, "good") == 200 and sample(port)[0] != pytest.approx(before[0], abs=0.01)


def test_a_quantized_model_takes_no_weights(backbone):
    with pytest.raises(regraft.SettingsError, match="not quantized"):
        with serving(backbone("llama", **LM), "serve.weights=.", "model.precision=int8"):
            pass
