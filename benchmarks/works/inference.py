"""Embedding, reranking and sampling."""

from functools import partial
from pathlib import Path
from typing import Any

from harness import MINILM, SMOL, Result, Work, layer_weights, read_rows, timed
from works.preferences import save_scorer

DOCUMENTS, PASSAGES, SAMPLES, NEW_TOKENS = 192, 32, 8, 64


def corpus(data: Path) -> list[str]:
    return [f"{row['title']} {row['text']}" for row in read_rows(data / "scifact/corpus.jsonl", DOCUMENTS)]


def our_embedding(data: Path, scratch: Path, steps: int) -> Result:
    import regraft

    regraft.tune_process()

    model, texts = regraft.load(MINILM, device="cpu"), corpus(data)
    seconds, vectors = timed(lambda: model.embed(texts), steps)
    return Result(
        seconds,
        vectors[:, :8].ravel().tolist(),
        2 * layer_weights(model) * sum(map(len, model.tokenize(texts, None))) * steps,
    )


def peer_embedding(batch_size: int, data: Path, scratch: Path, steps: int) -> Result:
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(MINILM, device="cpu"), corpus(data)
    seconds, vectors = timed(lambda: model.encode(texts, batch_size=batch_size), steps)
    return Result(seconds, vectors[:, :8].ravel().tolist())


def onnx_embedding(batch_size: int, data: Path, scratch: Path, steps: int) -> Result:
    """What its ONNX back end does. That needs optimum-onnx, which does not install beside this transformers."""
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    tokenizer, texts = AutoTokenizer.from_pretrained(MINILM), corpus(data)

    def embed() -> Any:
        order, vectors = np.argsort([-len(text) for text in texts]), np.empty((len(texts), 384), np.float32)
        for batch in np.array_split(order, len(texts) // batch_size):
            inputs = tokenizer(
                [texts[i] for i in batch], padding=True, truncation=True, max_length=256, return_tensors="np"
            )
            vectors[batch] = (session.run(None, dict(inputs))[0] * inputs["attention_mask"][..., None]).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    seconds, vectors = timed(embed, steps)
    return Result(seconds, vectors[:, :8].ravel().tolist())


def pairs(data: Path) -> list[tuple[str, str]]:
    """An abstract as the query, and claims as the passages."""
    return [(corpus(data)[0][:700], " " + row["text"]) for row in read_rows(data / "scifact/queries.jsonl", PASSAGES)]


def our_reranking(data: Path, scratch: Path, steps: int) -> Result:
    import regraft

    regraft.tune_process()

    model, items = (
        regraft.load(scratch / "scorer", task="rerank", template="{query}{document}", device="cpu"),
        pairs(data),
    )
    before = model.backbone.engine.tokens
    seconds, scores = timed(lambda: model.score(items), steps)
    return Result(
        seconds,
        scores.tolist(),
        2 * layer_weights(model) * (model.backbone.engine.tokens - before) * steps / (steps + 1),
    )


def peer_reranking(batch_size: int, data: Path, scratch: Path, steps: int) -> Result:
    import torch
    from sentence_transformers import CrossEncoder

    model, items = CrossEncoder(str(scratch / "scorer"), device="cpu", activation_fn=torch.nn.Identity()), pairs(data)
    seconds, scores = timed(lambda: model.predict(items, batch_size=batch_size), steps)
    return Result(seconds, scores.tolist())


def questions(data: Path) -> list[str]:
    return [row["question"] for row in read_rows(data / "gsm8k/train.jsonl", 2)]


def our_sampling(data: Path, scratch: Path, steps: int) -> Result:
    import regraft

    regraft.tune_process()

    model, prompts = regraft.load(SMOL, device="cpu"), questions(data)
    greedy = model.backbone.tokenizer(model.generate(prompts[:1], max_new_tokens=12)[0]).input_ids
    before = model.backbone.engine.tokens
    seconds, _ = timed(lambda: model.generate(prompts * SAMPLES, max_new_tokens=NEW_TOKENS, temperature=1), steps)
    weights = layer_weights(model) + model.backbone.network.lm_head.weight.numel()
    return Result(seconds, greedy, 2 * weights * (model.backbone.engine.tokens - before) * steps / (steps + 1))


def peer_sampling(cache: str | None, data: Path, scratch: Path, steps: int) -> Result:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(SMOL, padding_side="left"),
        AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"),
    )
    tokenizer.pad_token, prompts = tokenizer.eos_token, questions(data)
    greedy = model.generate(**tokenizer(prompts[:1], return_tensors="pt"), max_new_tokens=12)[0, -12:].tolist()
    options = {
        "do_sample": True,
        "top_k": 0,
        "num_return_sequences": SAMPLES,
        "max_new_tokens": NEW_TOKENS,
        "cache_implementation": cache,
    }
    seconds, _ = timed(
        lambda: model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), **options), steps
    )
    return Result(seconds, greedy)


WORKS = {
    "corpus": Work(
        f"embedding the first {DOCUMENTS} SciFact documents",
        "sentence-transformers",
        our_embedding,
        {
            "sentence-transformers": partial(peer_embedding, 32),
            "ONNX Runtime, batches of 32": partial(onnx_embedding, 32),
            "sentence-transformers, batch_size=4": partial(peer_embedding, 4),
            "ONNX Runtime, batches of 4": partial(onnx_embedding, 4),
        },
        2,
        "vectors",
        1e-4,
    ),
    "rerank": Work(
        f"reranking {PASSAGES} short passages for a long query",
        "sentence-transformers",
        our_reranking,
        {
            "sentence-transformers": partial(peer_reranking, 32),
            "sentence-transformers, batch_size=4": partial(peer_reranking, 4),
        },
        2,
        "scores",
        1e-3,
        partial(save_scorer, SMOL),
    ),
    "sample": Work(
        f"sampling {SAMPLES} completions of each of 2 prompts",
        "trl",
        our_sampling,
        {"generate": partial(peer_sampling, None), "generate, with a static cache": partial(peer_sampling, "static")},
        2,
        "greedy tokens",
        0,
    ),
}
