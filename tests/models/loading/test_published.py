"""Checkpoints that are published in MXFP4 or FP8, made here byte by byte in their published layouts."""

import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM as LM
from transformers.integrations import hub_kernels
from transformers.models.rwkv import modeling_rwkv

import regraft
from regraft.core.errors import ModelError
from regraft.engine.parallel.world import World
from regraft.models.load_plan import LoadPlan, Placement
from regraft.models.loading.network import load_config
from regraft.models.loading.source import Source
from regraft.models.settings import ModelSettings

import tiny
from pretend_cuda import GPU, pretend_cuda
from runs import assert_same_curve, assert_same_weights
from sweep import PAIRS, answer_loss

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = 32  # The feed-forward layers are 48 wide, so their last block is a partial one.
SFT = {"task": "sft", "data.train": PAIRS, "train.max_steps": 2, "train.warmup": 0, "train.learning_rate": 1e-2}


def mxfp4(name, weight):
    """Two values in a byte, the first in the low bits. Each 32 along the input share a power of two."""
    if not re.search(r"experts\.\w+_proj$", name):
        return None
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    scales = torch.randint(120, 124, codes.shape[:-1], dtype=torch.uint8)
    values = E2M1[codes.long()] * 2.0 ** (scales[..., None].float() - 127)
    stored = {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
    return stored, values.flatten(2).transpose(1, 2)


def fp8(scale_name, grid, activation_scale=None):
    """`grid` gives the shape of a weight's scales."""

    def quantized(name, weight):
        if not name.endswith("_proj.weight"):
            return None
        scales = spread = (1 + torch.rand(grid(*weight.shape))) / 256
        if scale_name == "weight_scale_inv":
            spread = torch.kron(scales, torch.ones(BLOCK, BLOCK))[: len(weight), : weight.shape[1]]
        codes, layer = (weight / spread).to(torch.float8_e4m3fn), name.removesuffix("weight")
        stored = {name: codes, layer + scale_name: scales}
        if activation_scale:
            stored[layer + activation_scale] = torch.tensor(0.01)
        return stored, codes.float() * spread

    return quantized


IN_BLOCKS = fp8("weight_scale_inv", lambda rows, columns: (-(-rows // BLOCK), -(-columns // BLOCK)))
BLOCK_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
MXFP4_CONFIG = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
BITNET = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
FORMATS = {
    "mxfp4": ("gpt_oss", {"intermediate_size": 64}, mxfp4, MXFP4_CONFIG),
    "fp8": ("qwen3_moe", {"moe_intermediate_size": 48, "mlp_only_layers": [0]}, IN_BLOCKS, BLOCK_CONFIG),
    "fp8 by tensor": (
        "llama",
        {},
        fp8("weight_scale", lambda rows, columns: (), "input_scale"),
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    ),
    "fp8 by row": ("llama", {}, fp8("weight_scale", lambda rows, columns: (rows, 1)), {"quant_method": "fbgemm_fp8"}),
}


def publish(backbone, format, extra=None):
    """Writes `published`, and `plain` with the values that it stands for."""
    kind, options, quantized, quantization = FORMATS[format]
    folder, stored, values = backbone(kind, auto=LM, **options), {}, {}
    torch.manual_seed(0)
    for name, weight in (load_file(f"{folder}/model.safetensors") | (extra or {})).items():
        tensors, values[name] = quantized(name, weight) or ({name: weight}, weight)
        stored |= tensors
    for name, tensors in (("published", stored), ("plain", values)):
        shutil.copytree(folder, name)
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, f"{name}/model.safetensors")
    declare("published", quantization)


def declare(folder, quantization):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization}))


def train(model, output, **settings):
    trained = regraft.train(model=model, output=output, **SFT | settings)
    return trained, tiny.read_metrics(Path(output))[0]


@pytest.fixture(autouse=True)
def fetched(monkeypatch):
    """No test may ask the hub for a kernel."""
    names = []
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda name, **options: names.append(name))
    yield names
    assert not names


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("format", FORMATS)
def test_it_loads_with_the_values_that_it_stands_for(backbone, format, device):
    publish(backbone, format)
    with pretend_cuda() if device == "cuda" else nullcontext():
        network = regraft.load("published", device=device, precision="fp32").backbone.network
        assert {weight.device.type for weight in network.parameters()} == {device}
    assert_same_weights(network, LM.from_pretrained("plain"))


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        ("mxfp4", {"adapter.rank": 2, "model.quantize": "nf4"}),
        ("fp8", {}),
        pytest.param("mxfp4", {}, marks=pytest.mark.thorough),
        pytest.param("mxfp4", {"adapter.rank": 2}, marks=pytest.mark.thorough),
        pytest.param("fp8", {"adapter.rank": 2, "model.quantize": "nf4"}, marks=pytest.mark.thorough),
    ],
)
def test_on_a_gpu_it_trains_as_its_plain_twin_then_reloads_and_exports(backbone, format, settings):
    publish(backbone, format)
    twin, expected = train("plain", "twin", **settings)
    loss = pytest.approx(regraft.evaluate(twin, PAIRS)["loss"], abs=1e-4)
    with pretend_cuda():
        model, steps = train("published", "run", **settings | {"device": "cuda", "train.precision": "fp32"})
    assert_same_curve(steps, expected)
    assert steps[1]["loss"] < steps[0]["loss"]
    packed = [name for name, weight in model.named_parameters() if weight.dtype == torch.uint8]
    assert all(any(part in name for name in packed) == ("model.quantize" in settings) for part in ("experts", "attn"))
    assert regraft.evaluate("run", PAIRS)["loss"] == loss
    regraft.export("run", "merged")
    assert "quantization_config" not in Path("merged/config.json").read_text()
    assert load_file("merged/model.safetensors").keys() == load_file("plain/model.safetensors").keys()
    assert answer_loss(LM.from_pretrained("merged"), tiny.tokenizer()) == loss


def test_multi_token_prediction_layers_are_exported_dequantized_too(backbone):
    publish(backbone, "fp8", {"mtp.up_proj.weight": torch.linspace(-1, 1, 48 * 32).view(48, 32)})
    regraft.export("published", "merged")
    torch.testing.assert_close(
        *(load_file(f"{name}/model.safetensors") for name in ("merged", "plain")), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("quantize", "placement", "dequantizes"),
    [(None, {}, False), ("nf4", {}, True), (None, {"training": True, "new_adapter": True}, True)],
)
def test_the_hubs_kernels_keep_it_quantized_only_for_inference(backbone, quantize, placement, dequantizes):
    publish(backbone, "mxfp4")
    source, settings = Source.find("published"), ModelSettings(name="published", hub_kernels=True, quantize=quantize)
    plan = LoadPlan(source, settings, Placement(World(GPU), **placement), "policy", load_config(source, settings))
    assert plan.dequantizes == dequantizes


def test_a_format_that_needs_the_hubs_kernel_is_refused(backbone):
    declare(shutil.copytree(backbone("llama", auto=LM), "published"), {"quant_method": "eetq"})
    with pytest.raises(ModelError, match=r"quantized by eetq.*model\.hub_kernels=true"):
        regraft.load("published")


def test_a_format_that_cannot_be_undone_refuses_nf4(backbone):
    declare(shutil.copytree(backbone("llama", auto=LM), "published"), BITNET)
    with pytest.raises(ModelError, match="cannot be trained whole, merged or quantized again"):
        regraft.load("published", quantize="nf4")


def test_a_layer_that_would_fetch_its_kernel_as_it_is_built_does_not(backbone, monkeypatch, fetched):
    folder = backbone("rwkv", auto=LM)
    for name in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(modeling_rwkv, name, lambda: True)
    regraft.load(folder)
    assert not fetched
    LM.from_pretrained(folder, use_kernels=False)
    assert {*fetched} == {"kernels-community/rwkv"}
    fetched.clear()
