"""Embedding, reranking and sampling."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from zlib import crc32

from harness import MINILM, SMOL, WARMUP, Result, Side, Work, layer_weights, shuffled_rows, timed
from works.preferences import save_scorer

DOCUMENTS, PASSAGES, PROMPTS, SAMPLES, NEW_TOKENS = 48, 32, 2, 8, 64
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def batches(path: Path, form: str, size: int, steps: int) -> list[list[str]]:
    texts = [form.format(**row) for row in shuffled_rows(path, size * (WARMUP + steps))]
    return [texts[start : start + size] for start in range(0, len(texts), size)]


def corpus(data: Path, steps: int, size: int = DOCUMENTS) -> list[list[str]]:
    return batches(data / "scifact/corpus.jsonl", "{title} {text}", size, steps)


def timed_and_counted(model: Any, work: Callable[[Any], Any], inputs: list[Any]) -> tuple[list[float], Any, int]:
    """With the tokens that the timed steps computed."""
    engine, counts = model.backbone.engine, []
    seconds, first = timed(lambda batch: (work(batch), counts.append(engine.tokens))[0], inputs)
    return seconds, first, counts[-1] - counts[0]


def our_embedding(data: Path, scratch: Path, steps: int) -> Result:
    import regraft

    regraft.tune_process()

    model = regraft.load(MINILM, device="cpu")
    seconds, vectors, tokens = timed_and_counted(model, model.embed, corpus(data, steps))
    return Result(seconds, vectors[:, :8].ravel().tolist(), 2 * layer_weights(model) * tokens)


def peer_embedding(batch_size: int, data: Path, scratch: Path, steps: int) -> Result:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, device="cpu")
    seconds, vectors = timed(partial(model.encode, batch_size=batch_size), corpus(data, steps))
    return Result(seconds, vectors[:, :8].ravel().tolist())


def onnx_embedding(batch_size: int, data: Path, scratch: Path, steps: int) -> Result:
    """A published export, run directly: sentence-transformers' ONNX extra does not install beside transformers 5."""
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer  # transformers' own would bring torch into this side's memory.

    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()

    def embed(texts: list[str]) -> Any:
        order, vectors = np.argsort([-len(text) for text in texts]), np.empty((len(texts), 384), np.float32)
        for batch in np.array_split(order, len(texts) // batch_size):
            encoded = tokenizer.encode_batch([texts[i] for i in batch])
            names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
            inputs = {
                name: np.array([getattr(encoding, field) for encoding in encoded]) for name, field in names.items()
            }
            vectors[batch] = (session.run(None, inputs)[0] * inputs["attention_mask"][..., None]).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    seconds, vectors = timed(embed, corpus(data, steps))
    return Result(seconds, vectors[:, :8].ravel().tolist())


def pairs(is_encoder: bool, data: Path, steps: int) -> list[list[tuple[str, str]]]:
    """For the encoder, a claim and abstracts. For the decoder, our best case: an abstract as the query, and claims."""
    claims = partial(batches, data / "scifact/queries.jsonl", "{text}")
    if is_encoder:
        queries, documents = claims(1, steps), corpus(data, steps, PASSAGES // 2)
    else:
        queries, documents = corpus(data, steps, 1), claims(PASSAGES, steps)
    return [[(query[:700], f" {text}") for text in texts] for [query], texts in zip(queries, documents, strict=True)]


def our_reranking(is_encoder: bool, data: Path, scratch: Path, steps: int) -> Result:
    import regraft

    regraft.tune_process()

    options = {} if is_encoder else {"task": "rerank", "template": "{query}{document}"}
    model = regraft.load(CROSS_ENCODER if is_encoder else scratch / "scorer", device="cpu", **options)
    seconds, scores, tokens = timed_and_counted(model, model.score, pairs(is_encoder, data, steps))
    return Result(seconds, scores.tolist(), 2 * layer_weights(model) * tokens)


def peer_reranking(is_encoder: bool, batch_size: int, data: Path, scratch: Path, steps: int) -> Result:
    import torch
    from sentence_transformers import CrossEncoder

    name = CROSS_ENCODER if is_encoder else str(scratch / "scorer")
    model = CrossEncoder(name, device="cpu", activation_fn=torch.nn.Identity())
    seconds, scores = timed(partial(model.predict, batch_size=batch_size), pairs(is_encoder, data, steps))
    return Result(seconds, scores.tolist())


def questions(data: Path, steps: int) -> list[list[str]]:
    return batches(data / "gsm8k/train.jsonl", "{question}", PROMPTS, steps)


def our_sampling(data: Path, scratch: Path, steps: int) -> Result:
    import regraft

    regraft.tune_process()

    model, prompts = regraft.load(SMOL, device="cpu"), questions(data, steps)
    [greedy] = model.generate(prompts[0][:1], max_new_tokens=12)
    sample = partial(model.generate, max_new_tokens=NEW_TOKENS, temperature=1)
    seconds, _, tokens = timed_and_counted(model, lambda batch: sample(batch * SAMPLES), prompts)
    sampled = min(tokens, len(seconds) * PROMPTS * SAMPLES * NEW_TOKENS)
    head = model.backbone.network.lm_head.weight.numel()
    return Result(seconds, [crc32(greedy.encode())], 2 * (layer_weights(model) * tokens + head * sampled))


def peer_sampling(cache: str | None, data: Path, scratch: Path, steps: int) -> Result:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(SMOL, padding_side="left"),
        AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"),
    )
    tokenizer.pad_token, prompts = tokenizer.eos_token, questions(data, steps)
    greedy = model.generate(**tokenizer(prompts[0][:1], return_tensors="pt"), max_new_tokens=12)[0, -12:].tolist()
    options = {
        "do_sample": True,
        "top_k": 0,
        "num_return_sequences": SAMPLES,
        "max_new_tokens": NEW_TOKENS,
        "cache_implementation": cache,
    }
    seconds, _ = timed(
        lambda batch: model.generate(**tokenizer(batch, padding=True, return_tensors="pt"), **options), prompts
    )
    return Result(seconds, [crc32(tokenizer.decode(greedy).encode())])


def rerankers(is_encoder: bool, *sizes: int) -> dict[str, Side]:
    return {f"sentence-transformers, batch_size={size}": partial(peer_reranking, is_encoder, size) for size in sizes}


WORKS = {
    "corpus": Work(
        f"embedding SciFact documents, {DOCUMENTS} to a call",
        "sentence-transformers",
        our_embedding,
        {f"ONNX Runtime, batches of {size}": partial(onnx_embedding, size) for size in (1, 4, 24)}
        | {f"sentence-transformers, batch_size={size}": partial(peer_embedding, size) for size in (4, 32)},
        "vectors",
        1e-4,
    ),
    "rerank-encoder": Work(
        f"reranking {PASSAGES // 2} abstracts for a claim",
        "sentence-transformers",
        partial(our_reranking, True),
        rerankers(True, 2, 32),
        "scores",
        1e-3,
    ),
    "rerank-decoder": Work(
        f"reranking {PASSAGES} short passages for a long query",
        "sentence-transformers",
        partial(our_reranking, False),
        rerankers(False, 4, 32),
        "scores",
        1e-3,
        partial(save_scorer, SMOL),
    ),
    "sample": Work(
        f"sampling {SAMPLES} completions of each of {PROMPTS} prompts",
        "trl",
        our_sampling,
        {"generate": partial(peer_sampling, None), "generate, with a static cache": partial(peer_sampling, "static")},
        "checksum of a greedy completion",
        0,
    ),
}
