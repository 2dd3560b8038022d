"""A mixture's experts, with LoRA's factors applied to each expert's tokens, against PEFT's merged weights."""

from contextlib import nullcontext

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM as LM

import regraft
from regraft.generation.settings import Decoding
from regraft.models.adapters import experts
from regraft.models.adapters.quantize import QuantizedWeight

import kills
import tiny
from gradients import assert_same_gradients, gradients_of
from pretend_cuda import H100, T4, Graph, pretend_cuda
from recipes import recipe
from runs import adapted, close, nudge

TEXTS, SEEDS = [row["positive"] for row in tiny.triplets(6)], [(i,) for i in range(6)]
# Their experts: gated; transposed, with biases and a gate of their own; ungated, with a norm; outside the interface.
SIZES = {
    "mixtral": {},
    "gpt_oss": {},
    "ergo": tiny.GROUPED | tiny.EXPERTS,
    "llama4_text": tiny.GROUPED | {"intermediate_size_mlp": 48, "num_local_experts": 2},
}


def adapted_layer(kind, patched):
    """One layer's experts under PEFT."""
    network = tiny.network(kind, **SIZES[kind])
    found = list(experts.expert_weights(network))
    path, targets = found[-1][0], [f"{path}.{name}" for path, _, name in found]
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=[], target_parameters=targets, init_lora_weights=False)
    peft.get_peft_model(network, config)
    for name, weight in network.named_parameters():
        if name.endswith("_bias"):
            weight.data.normal_()
    if patched:
        experts.patch_experts(network)
    return network.get_submodule(path)


def outputs_and_gradients(layer, tokens, device="cpu"):
    torch.manual_seed(tokens)
    scores, chosen = (torch.randn(tokens, 4) + torch.tensor([0, -9, 1, 0])).topk(2)  # No token takes the second.
    states, scores = (part.to(device).requires_grad_() for part in (torch.randn(tokens, 32), scores))
    outputs = layer.to(device)(states, chosen.to(device), scores)
    layer.zero_grad()
    outputs.square().sum().backward()
    found = gradients_of(layer) | {"outputs": outputs.detach(), "states": states.grad, "scores": scores.grad}
    return {name: tensor.cpu() for name, tensor in found.items()}


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "ergo"])
def test_outputs_and_gradients_are_pefts_for_any_number_of_tokens_and_on_any_device(kind):
    plain, ours = adapted_layer(kind, False), adapted_layer(kind, True)
    for tokens in (1, 3, 20, 100):
        expected = outputs_and_gradients(plain, tokens)
        assert_same_gradients(outputs_and_gradients(ours, tokens), expected)
    for capability, waits in ((H100, False), (T4, True)):
        with pretend_cuda(capability=capability) as device:
            layer, syncs = adapted_layer(kind, True), []
            layer.register_forward_pre_hook(lambda *_, syncs=syncs: syncs.append(device.counts["syncs"]))
            layer.register_forward_hook(lambda *_, syncs=syncs: syncs.append(device.counts["syncs"]))
            assert_same_gradients(outputs_and_gradients(layer, 100, "cuda"), expected)
        assert syncs[1] - syncs[0] == waits


class NewTensors(TorchDispatchMode):
    """Counts the tensors that are made with as many values as one of `weights`, and in three dimensions."""

    def __init__(self, weights):
        super().__init__()
        self.shapes, self.count = {weight.shape for weight in weights}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.count += sum(getattr(leaf, "shape", None) in self.shapes for leaf in tree_leaves(result))
        return result


@pytest.mark.parametrize("is_plain", [False, True])
def test_no_merged_weight_or_gradient_of_one_is_made_unless_fast_paths_are_off(monkeypatch, is_plain):
    monkeypatch.setenv("REGRAFT_PLAIN", str(int(is_plain)))
    layer = adapted_layer("gpt_oss", True)
    with NewTensors(weight for weight in layer.parameters() if weight.ndim == 3) as made:
        found = outputs_and_gradients(layer, 20)
    assert bool(made.count) == is_plain
    assert_same_gradients(found, outputs_and_gradients(adapted_layer("gpt_oss", False), 20))


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("shape", [(3, 48, 32), (3, 64, 128), (3, 5, 10), (3, 7, 96)])
def test_experts_of_any_width_are_dequantized_closely_and_one_as_it_is_among_all(kind, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    quantized = QuantizedWeight(weight, kind)
    assert (quantized() - weight).norm() < 0.12 * weight.norm()
    assert torch.equal(torch.stack([quantized(expert) for expert in range(3)]), quantized())


def test_quantized_experts_have_the_plain_gradients_and_are_never_all_dequantized(backbone, monkeypatch):
    network = adapted(backbone("mixtral", auto=LM), quantize="nf4", engine="padded").backbone.network
    ids = torch.arange(20, 50)[None]
    gradients, indices, dequantize = [], [], QuantizedWeight.forward
    monkeypatch.setattr(QuantizedWeight, "forward", lambda self, *at: indices.append(at) or dequantize(self, *at))
    for is_plain in ("1", "0"):
        monkeypatch.setenv("REGRAFT_PLAIN", is_plain)
        indices.clear()
        network.zero_grad()
        network(input_ids=ids, labels=ids).loss.backward()
        gradients.append(gradients_of(network))
    assert_same_gradients(*gradients)
    assert indices and {*indices} <= {(0,), (1,), (2,), (3,)}


def samples_of(model, tokens):
    return [each.sample for each in model.complete(TEXTS, Decoding(max_new_tokens=tokens, temperature=1), SEEDS)]


@pytest.mark.parametrize(
    ("kind", "quantize", "device"),
    [
        ("mixtral", "none", "cpu"),
        ("mixtral", "int8", "cpu"),
        ("llama4_text", "none", "cpu"),
        ("mixtral", "none", "cuda"),
    ],
)
def test_a_rollout_assembles_experts_once_where_they_fit_and_the_next_one_has_the_new_weights(
    backbone, monkeypatch, kind, quantize, device
):
    folder, calls, replays = backbone(kind, auto=LM, **SIZES[kind]), [], Graph.replays
    for owner, name in ((QuantizedWeight, "forward"), (peft.tuners.lora.ParamWrapper, "get_delta_factors")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self, *given, call=original: calls.append(self) or call(self, *given))
    with pretend_cuda() if device == "cuda" else nullcontext():
        model = adapted(folder, quantize=quantize, device=device, precision="fp32")
        calls.clear()
        before = samples_of(model, 5)
        assert calls and len(calls) == len({*calls})
        nudge(model)
        held = samples_of(model, 5)
        monkeypatch.setattr(experts, "free_memory", lambda device: 0)
        calls.clear()
        short_of_memory = samples_of(model, 5)
        assert (len(calls) > len({*calls})) == (kind == "llama4_text" or quantize != "none")
        monkeypatch.setenv("REGRAFT_PLAIN", "1")
        plain = samples_of(model, 5)
    assert Graph.replays - replays == (3 * 4 if device == "cuda" else 0)
    assert before[0].logprobs != pytest.approx(plain[0].logprobs, abs=1e-3)
    for samples in (held, short_of_memory):
        for sample, expected in zip(samples, plain, strict=True):
            assert sample.ids == expected.ids
            close(sample.logprobs, expected.logprobs)


def test_reinforcement_learning_of_adapted_experts_resumes_bit_for_bit(backbone):
    settings = recipe("grpo", backbone, "gpt_oss") | {"adapter.rank": 2, "train.schedule": "constant"}
    settings |= {"train.warmup": 0, "train.max_steps": 2, "data.eval": None}
    regraft.train(output="whole", **settings)
    for steps in (1, 2):
        regraft.train(output="parts", **settings | {"train.max_steps": steps})
    assert kills.weights("parts") == kills.weights("whole")
