"""Counts what costs a GPU time besides arithmetic: waits for the device, casts, and operations to launch.

It runs on the tests' stand-in for CUDA, with a narrow Llama of 32 layers under LoRA, in bf16. A graph is one launch.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import peft
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from regraft.commands.train import make_recipe, prepare
from regraft.engine.parallel.world import World

import tiny
from pretend_cuda import GPU, Graph, pretend_cuda

ROWS = [{"prompt": row["query"], "completion": " " + row["positive"]} for row in tiny.triplets(8)]


class Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not Graph.is_replaying:
            is_cast = (
                func.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to) and result.dtype != args[0].dtype
            )
            self.counts.update({"casts": is_cast, "operations": is_cast or not func.is_view})
        return result


def as_one_kernel(query: Any, key: Any, value: Any, *others: Any) -> Any:
    """The stand-in's attention is many operations for each sequence, and the real one is one. Values do not matter."""
    parts = (part.transpose(0, 1)[None] for part in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*parts, enable_gqa=True)[0].transpose(0, 1)


def counted(work: Callable[[], Any], device: Any) -> Counter[str]:
    device.counts.clear()
    replays = Graph.replays
    with patch("pretend_cuda.flash", as_one_kernel), Operations() as operations:
        work()
    return operations.counts + device.counts + Counter(operations=Graph.replays - replays)


def for_a_token(sample: Callable[[int], Any], device: Any) -> dict[str, float]:
    few, many = (counted(lambda count=count: sample(count), device) for count in (16, 24))
    return {name: (many[name] - few[name]) / 8 for name in ("syncs", "casts", "operations")}


def main(folder: str, device: Any) -> None:
    values = {"task": "sft", "model": folder, "adapter.rank": 4, "data.train": ROWS, "train.epochs": 3}
    stepper, prompts = prepare(make_recipe(None, values), World(GPU)).stepper, [row["prompt"] for row in ROWS]
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_kernels=False).to(GPU)
    peft_model = peft.get_peft_model(network, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<pad>", padding_side="left")
    trained = [weight for weight in peft_model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)

    def their_step() -> None:
        inputs = tokenizer([row["prompt"] + row["completion"] for row in ROWS], padding=True, return_tensors="pt").to(
            GPU
        )
        with torch.autocast("cuda", torch.bfloat16):
            loss = peft_model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    def their_samples(count: int) -> None:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(GPU)
        peft_model.generate(**inputs, max_new_tokens=count, do_sample=True, top_k=0)

    stepper.step(1), their_step()
    results = {
        "A step, regraft": counted(lambda: stepper.step(2), device),
        "A step, transformers and PEFT": counted(their_step, device),
        "A token, regraft": for_a_token(
            lambda n: stepper.model.generate(prompts, max_new_tokens=n, temperature=1), device
        ),
        "A token, generate": for_a_token(their_samples, device),
    }
    for name, counts in results.items():
        print(f"{name}: " + ", ".join(f"{counts[kind]:,.0f} {kind}" for kind in ("syncs", "casts", "operations")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tiny.save(scratch, "llama", AutoModelForCausalLM, num_hidden_layers=32)
        with pretend_cuda() as mode:
            main(scratch, mode)
