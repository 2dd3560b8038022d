"""The plan of a run's memory. benchmarks/scale.py holds it against what real processes take."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import regraft
from regraft.commands.dry_run.memory_plan import Device, estimate_memory, target_device
from regraft.commands.train import make_recipe, prepare
from regraft.engine.parallel.world import World

import tiny
from pretend_cuda import GPU, T4, pretend_cuda
from recipes import recipe

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "vocab_size": 128256, "architectures": ["LlamaForCausalLM"]}


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("task", ["reward", "sft", "dpo", "distill", "ppo", "grpo"])
def test_the_weights_and_the_optimizer_are_those_of_the_run(backbone, task, rank):
    asked = make_recipe(None, recipe(task, backbone) | {"adapter.rank": rank})
    stepper = prepare(asked, World(torch.device("cpu"))).stepper
    held = {w.data_ptr(): w for engine in stepper.engines for w in engine.trunk.network.parameters()}
    held |= {
        w.data_ptr(): w
        for stream in stepper.streams.values()
        for m in vars(stream.objective).values()
        for w in weights_of(m)
    }
    parts = estimate_memory(asked, Device(False, 1e10, "fp32"))
    planned = sum(size for name, size in parts.items() if name == "weights" or name.startswith("weights of"))
    # The tests' reward model has the policy's very weights, which a frozen policy then shares.
    planned -= parts.get("weights of the reward 2", 0) * bool(rank)
    assert planned == pytest.approx(sum(4 * weight.numel() for weight in held.values()), rel=0.01)
    assert parts["optimizer"] == pytest.approx(
        8 * sum(map(torch.numel, stepper.optimizer.parameters.values())), rel=0.02
    )


def weights_of(thing):
    return list(thing.parameters()) if isinstance(thing, torch.nn.Module) else []


def test_a_config_is_enough_and_each_change_that_is_offered_fits(cli):
    AutoConfig.for_model("llama", **LLAMA_8B).save_pretrained("large")
    rows = tiny.write_jsonl(Path("rows.jsonl"), tiny.preferences(4))
    words = "train", "task=dpo", "model=large", f"data.train={rows}", "--dry-run", "--gpu-memory", "80"
    code, shown, _ = cli(*words)
    sizes = {name.strip(): float(size) for name, size in re.findall(r"  ([a-z ]+?) +([\d.]+) GB", shown)}
    assert code == 0 and "does not fit" in shown and "4 rows" in shown and "large has no weights" in shown
    assert [sizes[name] for name in ("weights", "weights of the reference", "optimizer")] == [32.12, 32.12, 64.24]
    offers = re.findall("It would with (.*)", shown)
    assert "adapter.rank=16" in offers and any("fsdp" in offer for offer in offers)
    for offer in offers:
        assert "That fits." in cli(*words, *offer.split())[1]
    assert not Path("runs").exists()


def test_the_plan_of_qlora_on_a_t4_has_the_weights_that_the_run_holds(backbone):
    folder = backbone("mixtral", auto=AutoModelForCausalLM, hidden_size=64, intermediate_size=128)
    settings = recipe("sft", backbone) | {"model": folder, "adapter.rank": 2, "model.quantize": "nf4"}
    regraft.train(output="first", **settings | {"train.max_steps": 1})
    further = settings | {"model": "first", "model.quantize": None}
    for given in (settings, settings | {"model.experts": False}, further):
        asked = make_recipe(None, given)
        with pretend_cuda(capability=T4):
            planned = estimate_memory(asked, target_device("cuda", None))["weights"]
            weights = list(prepare(asked, World(GPU)).stepper.model.parameters())
        held = [*weights, *(weight.absmax for weight in weights if hasattr(weight, "absmax"))]
        assert planned == pytest.approx(sum(tensor.untyped_storage().nbytes() for tensor in held), rel=0.001)
