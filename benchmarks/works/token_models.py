"""An InfoNCE step of a multi-vector and of a sparse embedder, on 32 shuffled rows, with dropout on."""

from functools import partial
from pathlib import Path
from typing import Any

from harness import (
    MINILM,
    WARMUP,
    Result,
    Work,
    layer_weights,
    run_regraft,
    run_trainer,
    shuffled_rows,
    trainer_arguments,
)

BATCH, LENGTH, MASKED = 32, 180, "distilbert/distilbert-base-uncased"
KINDS = {"tokens": "MultiVectorEncoder", "splade": "SparseEncoder"}
FLOPS = {"query_regularizer_weight": 5e-5, "document_regularizer_weight": 3e-5}


def rows(pooling: str, data: Path, steps: int) -> list[dict[str, str]]:
    """Dolly's pairs; for the far larger sparse model, NLI's shorter triplets."""
    name, columns = (
        ("dolly", ("instruction", "response")) if pooling == "tokens" else ("nli", ("text", "positive", "negative"))
    )
    chosen = shuffled_rows(data / name / "train.jsonl", BATCH * (WARMUP + steps))
    return [dict(zip(("query", "positive", "negative"), map(row.get, columns), strict=False)) for row in chosen]


def prepare(pooling: str, data: Path, scratch: Path, steps: int) -> None:
    import regraft

    name = MINILM if pooling == "tokens" else MASKED
    regraft.load(name, training=True, task="embed", pooling=pooling, max_length=LENGTH).save(scratch / "model")


def recipe(pooling: str, data: Path, scratch: Path, steps: int) -> dict[str, Any]:
    return {"task": "embed", "model": str(scratch / "model"), "data.train": rows(pooling, data, steps)}


def ours(pooling: str, data: Path, scratch: Path, steps: int) -> Result:
    model, lines = run_regraft(scratch, WARMUP + steps, **recipe(pooling, data, scratch, steps))
    head = model.engine.width * model.width if pooling == "splade" else 0
    flops = (6 * layer_weights(model) + 2 * head) * sum(line["tokens"] for line in lines[WARMUP:])
    return Result([line["seconds"] for line in lines[WARMUP:]], [], flops)


def our_loss(pooling: str, data: Path, scratch: Path, steps: int) -> Result:
    _, [line] = run_regraft(scratch, 1, **recipe(pooling, data, scratch, 0) | {"model.dropout": 0})
    return Result([], [line["loss"]])


def peer_model_and_loss(pooling: str, mini_batch: int | None, scratch: Path) -> tuple[Any, Any]:
    import sentence_transformers as st
    from sentence_transformers.multi_vector_encoder import losses as multi
    from sentence_transformers.sparse_encoder import losses as sparse

    model, cached = getattr(st, KINDS[pooling])(str(scratch / "model"), device="cpu"), {"mini_batch_size": mini_batch}
    if pooling == "splade":
        kind = partial(sparse.CachedSpladeLoss, **cached) if mini_batch else sparse.SpladeLoss
        return model, kind(model, sparse.SparseMultipleNegativesRankingLoss(model), **FLOPS)
    if mini_batch:
        return model, multi.CachedMultiVectorMultipleNegativesRankingLoss(model, **cached)
    return model, multi.MultiVectorMultipleNegativesRankingLoss(model)


def peer(pooling: str, mini_batch: int | None, data: Path, scratch: Path, steps: int) -> Result:
    import datasets
    import sentence_transformers as st
    from sentence_transformers.base.sampler import DefaultBatchSampler

    model, loss = peer_model_and_loss(pooling, mini_batch, scratch)
    settings = getattr(st, f"{KINDS[pooling]}TrainingArguments")(
        batch_sampler=lambda dataset, **options: DefaultBatchSampler(range(len(dataset)), **options),
        **trainer_arguments(scratch, steps, BATCH),
    )
    table = datasets.Dataset.from_list(rows(pooling, data, steps))
    return Result(run_trainer(getattr(st, f"{KINDS[pooling]}Trainer")(model, settings, table, loss=loss))[0], [])


def peer_loss(pooling: str, data: Path, scratch: Path, steps: int) -> Result:
    """In a process of its own, since a whole batch at once could be the cached loss's peak."""
    import torch

    (model, loss), batch = peer_model_and_loss(pooling, None, scratch), rows(pooling, data, 0)
    columns = [
        model.preprocess([row[name] for row in batch], task="query" if name == "query" else "document")
        for name in batch[0]
    ]
    with torch.no_grad():
        value = loss.eval()(columns)
    return Result([], [float(value if pooling == "tokens" else value["base_loss"])])


WORKS = {
    name: Work(
        f"a {name} step",
        "sentence-transformers",
        partial(ours, pooling),
        {
            f"its cached loss, mini_batch_size={mini_batch}": partial(peer, pooling, mini_batch),
            "sentence-transformers": partial(peer, pooling, None),
        },
        "first loss without dropout",
        1e-4,
        partial(prepare, pooling),
        check=(partial(our_loss, pooling), partial(peer_loss, pooling)),
    )
    for name, pooling, mini_batch in (("multi-vector", "tokens", 4), ("sparse", "splade", 8))
}
