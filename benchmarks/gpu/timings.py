"""Steps of random models of real sizes, in bf16, beside each peer that is installed."""

import gc
import shutil
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import regraft

from harness import WARMUP, read_rows, run_trainer, timed, trainer_arguments
from works.preferences import RANK, lora
from works.rollouts import SAMPLES, distinct_words

IS_SMALL = "--small" in sys.argv
STEPS, WORDS = 3, 2000
NEW_TOKENS, PROMPTS, PAIRS, TRIPLETS = (4, 1, 4, 4) if IS_SMALL else (64, 4, 16, 256)
QWEN = {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "eos_token_id": 2}
SIZES = {
    "BERT-base": {"model_type": "bert"},
    "1.7B": QWEN | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
    "8B": QWEN | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
}
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "vocab_size": WORDS,
}
Side = Callable[[str, str], list[float]]  # From a model's folder and a device, to the seconds of each timed step.


def model_folder(size: str, device: str) -> str:
    """Only one is on the disk at a time."""
    if not (folder := Path("model", size).resolve()).exists():
        shutil.rmtree("model", ignore_errors=True)
        config = transformers.AutoConfig.for_model(**SIZES[size] | (SMALL if IS_SMALL else {}))
        auto = transformers.AutoModel if config.model_type == "bert" else transformers.AutoModelForCausalLM
        with torch.device(device):
            auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w1"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        special = {"pad_token": "w0", "eos_token": "w2", "model_max_length": 512}
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return str(folder)


def rows_of(count: int, **typical: int) -> list[dict[str, str]]:
    """For every step. Each column's lengths are spread around its typical one, as real ones are."""
    random = np.random.default_rng(0)

    def text(length: int) -> str:
        # So that no word begins as a special token does.
        words = random.choice(
            [i for i in range(3, WORDS) if str(i)[0] != "2"], min(int(length * random.lognormal(0, 0.6)) + 2, 240)
        )
        return "".join(f" w{word}" for word in words)

    return [{name: text(length) for name, length in typical.items()} for _ in range(count * (WARMUP + STEPS))]


ROWS = {
    "embed": partial(rows_of, TRIPLETS, query=16, positive=64, negative=64),
    "dpo": partial(rows_of, PAIRS, prompt=120, chosen=60, rejected=60),
    "grpo": partial(rows_of, PROMPTS, prompt=120),
}


def our_steps(task: str, folder: str, device: str) -> list[float]:
    rows = ROWS[task]()
    recipe: dict[str, Any] = {
        "train.batch_size": len(rows) // (WARMUP + STEPS),
        "train.shuffle": False,
        "train.precision": "bf16",
    }
    recipe |= {} if task == "embed" else {"adapter.rank": RANK}
    recipe |= {"rewards": [distinct_words, odd_words], "rollout.max_new_tokens": NEW_TOKENS} if task == "grpo" else {}
    regraft.train(task=task, model=folder, data={"train": rows}, output="run", overwrite=True, device=device, **recipe)
    return [line["seconds"] for line in read_rows(Path("run/metrics.jsonl"))][WARMUP:]


def odd_words(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """It differs within every group, so that neither side skips any."""
    return [float(sum(token % 2 for token in ids)) for ids in completion_ids]


def trl_steps(task: str, folder: str, device: str) -> list[float]:
    import datasets
    import trl

    rows, arguments = (
        ROWS[task](),
        {"bf16": True, "use_cpu": device == "cpu", "model_init_kwargs": {"dtype": "bfloat16"}},
    )
    # Four rows at a time, since an 8B model has no room for a whole padded step.
    size = PAIRS if task == "dpo" else PROMPTS * SAMPLES
    arguments = trainer_arguments(Path(), STEPS, size, size // (4 if task == "dpo" else 8)) | arguments
    options = {"train_dataset": datasets.Dataset.from_list(rows), "peft_config": lora("CAUSAL_LM")}
    if task == "dpo":
        return run_trainer(trl.DPOTrainer(folder, args=trl.DPOConfig(**arguments), **options))[0]
    settings = trl.GRPOConfig(
        num_generations=SAMPLES, max_completion_length=NEW_TOKENS, shuffle_dataset=False, **arguments
    )
    return run_trainer(trl.GRPOTrainer(folder, [distinct_words, odd_words], settings, **options))[0]


def sentence_transformers_steps(folder: str, device: str) -> list[float]:
    """Its loss and model in a bare loop, which spares it its trainer's costs."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = SentenceTransformer(folder, device=device, model_kwargs={"dtype": torch.float32}).train()
    loss, optimizer = MultipleNegativesRankingLoss(model), torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    rows = ROWS["embed"]()
    batches = (rows[start : start + TRIPLETS] for start in range(0, len(rows), TRIPLETS))

    def step() -> float:
        batch = next(batches)
        columns = [model.preprocess([row[name] for row in batch]) for name in batch[0]]
        columns = [
            {key: field.to(device) if torch.is_tensor(field) else field for key, field in column.items()}
            for column in columns
        ]
        with torch.autocast(device, torch.bfloat16):
            value = loss(columns, None)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return timed(lambda _: step(), range(WARMUP + STEPS))[0]


SAMPLINGS = range(WARMUP + 2)


def our_sampling(folder: str, device: str) -> list[float]:
    model, prompts = regraft.load(folder, device=device, precision="bf16"), [row["prompt"] for row in ROWS["grpo"]()]
    return timed(lambda _: model.generate(prompts * SAMPLES, max_new_tokens=NEW_TOKENS, temperature=1), SAMPLINGS)[0]


def transformers_sampling(folder: str, device: str) -> list[float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_kernels=False).to(
        device
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    inputs = tokenizer([row["prompt"] for row in ROWS["grpo"]()] * SAMPLES, padding=True, return_tensors="pt").to(
        device
    )
    return timed(
        lambda _: model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=True, top_k=0).cpu(), SAMPLINGS
    )[0]


def compare(ours: Side, library: str, peer: Side, size: str, device: str) -> dict[str, Any]:
    folder, results = model_folder(size, device), {}
    for name, side in {"regraft": ours, **({library: peer} if find_spec(library) else {})}.items():
        gc.collect()
        if device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        try:
            results[name] = {
                "seconds": median(side(folder, device)),
                "GB": torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else None,
            }
        except Exception as error:
            if side is ours:
                raise
            return results | {name: f"failed: {error!r:.300}"}
    return results | (
        {"as fast": results[library]["seconds"] / results["regraft"]["seconds"]} if library in results else {}
    )


def timings(device: str) -> dict[str, Callable[[], dict[str, Any]]]:
    works = {"embed BERT-base": (partial(our_steps, "embed"), "sentence_transformers", sentence_transformers_steps)}
    for size in ("1.7B", "8B"):
        works[f"sampling {size}"] = our_sampling, "transformers", transformers_sampling
        works |= {
            f"{task} {size}": (partial(our_steps, task), "trl", partial(trl_steps, task)) for task in ("dpo", "grpo")
        }
    return {f"time {name}": partial(compare, *sides, name.split()[1], device) for name, sides in works.items()}
