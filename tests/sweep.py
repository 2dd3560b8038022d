"""A LoRA step, an export, and a comparison with transformers, for a tiny model of every text model type.

python tests/sweep.py [TYPE ...]
"""

import contextlib
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file

import regraft
from regraft.models.adapters.experts import expert_weights

import every_type
import tiny

PAIRS = [
    {"prompt": f"where is the {a}", "completion": f" in the {p}"}
    for a, p in zip(tiny.ANIMALS, tiny.PLACES, strict=True)
]
TEXTS = ["the cat is in the barn", "where", "the cat is in the wood . good . bad . the owl is on the road"]
SETTINGS = {"adapter.rank": 2, "train.max_steps": 1, "train.warmup": 0, "train.learning_rate": 1e-2, "output": "run"}


@torch.no_grad()
def answer_loss(network, tokenizer):
    losses = []
    for row in PAIRS:
        start = len(tokenizer(row["prompt"])["input_ids"])
        ids = torch.tensor([[*tokenizer(row["prompt"] + row["completion"])["input_ids"], tokenizer.eos_token_id]])
        logits = network(input_ids=ids[:, :-1]).logits[0, start - 1 :].float()
        losses.append(torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="none"))
    return float(torch.cat(losses).mean())


@torch.no_grad()
def vectors(network, tokenizer):
    states = (network(input_ids=torch.tensor([tokenizer(text)["input_ids"]]))[0][0] for text in TEXTS)
    return torch.nn.functional.normalize(torch.stack([hidden.mean(0) for hidden in states]), dim=-1).numpy()


def check(kind):
    """Raises RegraftError for a refusal, and anything else for a fault."""
    base, is_causal = every_type.build(kind), every_type.TYPES.get(kind, "causal") == "causal"
    base.save_pretrained("base")
    # Ids that no tiny model keeps for images or sounds.
    tokenizer = tiny.tokenizer("bare" if is_causal else "bert", words=["x"])
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained("base")
    if is_causal:
        job, reference = {"task": "sft", "data.train": PAIRS, "model": "base"}, answer_loss
    else:
        job, reference = (
            {
                "task": "embed",
                "data.train": tiny.triplets(8),
                "model": {"name": "base", "pooling": "mean", "add_eos": False},
            },
            vectors,
        )

    def ours(model):
        return regraft.evaluate(model, PAIRS)["loss"] if is_causal else model.embed(TEXTS)

    before = ours(
        regraft.load("base", task=job["task"], **({} if is_causal else {"pooling": "mean", "add_eos": False}))
    )
    np.testing.assert_allclose(before, reference(base, tokenizer), atol=1e-4, rtol=0, err_msg="the base")
    model = regraft.train(**job, **SETTINGS)
    regraft.export("run", "merged")
    merged, report = type(base).from_pretrained("merged", output_loading_info=True)
    assert not report["missing_keys"], report
    np.testing.assert_allclose(ours(model), reference(merged, tokenizer), atol=1e-4, rtol=0, err_msg="the export")
    assert np.abs(ours(model) - before).max() > 1e-6, "nothing was learned"
    for path, module, name in expert_weights(base):
        moved = not torch.equal(getattr(module, name), merged.get_parameter(f"{path}.{name}"))
        assert moved or "visual" in path or "vision" in path, f"{path}.{name} was not adapted"
    idle = [
        name
        for name, weight in load_file("run/model/adapter_model.safetensors").items()
        if "lora_B" in name and not weight.any()
    ]
    return sorted({name.split(".")[-3] for name in idle})


def verdict(kind):
    offline = mock.patch.object(constants, "HF_HUB_OFFLINE", True)  # Some models look for kernels on the hub.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), offline:
        if reason := every_type.runs(kind):
            return "not run by transformers", reason
        try:
            idle = check(kind)
            return "agrees", f"no gradient reached {', '.join(idle)}" if idle else ""
        except regraft.RegraftError as error:
            return "refused", str(error).replace(f"{Path.cwd()}/", "")
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return "FAULT", f"{Path(frame.filename).name}:{frame.lineno}: {error!r:.400}"


def main(kinds):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for kind in kinds or [*every_type.TYPES, *every_type.VISION_LANGUAGE]:
        outcome, reason = verdict(kind)
        counts[outcome] += 1
        print(f"{kind}: {outcome}. {reason}", flush=True)
    print(dict(counts))
    return counts["FAULT"]


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
