"""The manual's table of model families: what `doctor` says of a tiny model of each, checked by training it."""

import contextlib
import shutil
import tempfile
from collections import defaultdict
from functools import partial

import regraft
from regraft.cli.doctor import examine

import every_type
import tiny
from recipes import recipe

FAMILIES = {
    "Llama 2 and 3, SmolLM2": ["llama"],
    "Llama 4": ["llama4_text"],
    "Mistral, Mixtral": ["mistral", "mixtral"],
    "Qwen2.5, Qwen3, Qwen3-MoE": ["qwen2", "qwen3", "qwen3_moe"],
    "Qwen3.5, Qwen3-Next": ["qwen3_5", "qwen3_5_moe_text", "qwen3_next"],
    "Gemma 2, 3 and 4": ["gemma2", "gemma3", "gemma4", "gemma4_unified"],
    "gpt-oss": ["gpt_oss"],
    "Phi-3 and 4": ["phi3"],
    "OLMo 3": ["olmo3"],
    "GLM-4.5": ["glm4_moe"],
    "DeepSeek V3": ["deepseek_v3"],
    "DeepSeek V3.2": ["deepseek_v32"],
    "LFM2": ["lfm2"],
    "Granite 4-H": ["granitemoehybrid"],
    "Nemotron-H": ["nemotron_h"],
    "Falcon-H1": ["falcon_h1"],
    "Jamba, Mamba, Mamba-2": ["jamba", "mamba", "mamba2"],
    "GPT-2, Pythia": ["gpt2", "gpt_neox"],
    "BLOOM": ["bloom"],
    "BERT, DistilBERT, RoBERTa, XLM-R, ModernBERT": ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert"],
    "DeBERTa, MPNet": ["deberta-v2", "mpnet"],
    "MobileBERT": ["mobilebert"],
    "T5, Flan-T5": ["t5"],
    "BART": ["bart"],
}
# A task for each kind of model that stands on a backbone.
KINDS = {"embed": "Embedder", "rerank": "reranker", "reward": "reward model", "sft": "policy"}


def save(kind):
    shutil.rmtree("base", ignore_errors=True)
    if kind in tiny.ENCODER_DECODERS:
        return tiny.encoder_decoder(partial(tiny.save, "base"), kind)
    every_type.build(kind).save_pretrained("base")
    tiny.tokenizer("bert" if every_type.TYPES[kind] == "encoder" else "bare", words=["x"]).save_pretrained("base")
    return "base"


def trains(task, folder):
    settings = recipe(task, lambda *args, **options: folder) | {"train.max_steps": 1}
    try:
        regraft.train(output="run", overwrite=True, **settings)
    except regraft.RegraftError:
        return False
    return True


def describe(kind):
    """Its path, and what it can be trained as."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        findings = examine(base := save(kind), [])
        for task in KINDS:
            assert trains(task, base) == (task in findings["trains_as"]), f"doctor is wrong about {kind} as {task}"
    return findings["path"], ", ".join(name for task, name in KINDS.items() if task in findings["trains_as"])


def table():
    rows = defaultdict(list)
    for family, kinds in FAMILIES.items():
        [description] = set(map(describe, kinds))
        rows[description].append(family)
    lines = [f"| {'; '.join(families)} | {path} | {uses.capitalize()} |" for (path, uses), families in rows.items()]
    return "\n".join(["| Family | Path | Trains as |", "|---|---|---|", *lines])
