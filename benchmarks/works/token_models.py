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


def ours(pooling: str, data: Path, scratch: Path, steps: int) -> Result:
    recipe: dict[str, Any] = {
        "task": "embed",
        "model": str(scratch / "model"),
        "data.train": rows(pooling, data, steps),
    }
    model, lines = run_regraft(scratch, WARMUP + steps, **recipe)
    head = model.engine.width * model.width * (pooling == "splade")
    flops = (6 * layer_weights(model) + 2 * head) * sum(line["tokens"] for line in lines[WARMUP:])
    del model
    _, [plain] = run_regraft(scratch, 1, **recipe | {"model.dropout": 0})
    return Result([line["seconds"] for line in lines[WARMUP:]], [plain["loss"]], flops)


def peer(pooling: str, mini_batch: int | None, data: Path, scratch: Path, steps: int) -> Result:
    import datasets
    import sentence_transformers as st
    import torch
    from sentence_transformers.base.sampler import DefaultBatchSampler
    from sentence_transformers.multi_vector_encoder import losses as multi
    from sentence_transformers.sparse_encoder import losses as sparse

    kind = "MultiVectorEncoder" if pooling == "tokens" else "SparseEncoder"
    model = getattr(st, kind)(str(scratch / "model"), device="cpu")
    table, cached = datasets.Dataset.from_list(rows(pooling, data, steps)), {"mini_batch_size": mini_batch}
    if pooling == "tokens":
        ranking = multi.MultiVectorMultipleNegativesRankingLoss(model)
        loss = multi.CachedMultiVectorMultipleNegativesRankingLoss(model, **cached) if mini_batch else ranking
    else:
        ranking = sparse.SparseMultipleNegativesRankingLoss(model)
        loss = (partial(sparse.CachedSpladeLoss, **cached) if mini_batch else sparse.SpladeLoss)(
            model, ranking, **FLOPS
        )
    with torch.no_grad():
        columns = [
            model.preprocess(own, task="query" if name == "query" else "document")
            for name, own in table[:BATCH].items()
        ]
        plain = (
            ranking.eval()(columns)
            if pooling == "tokens"
            else sparse.SpladeLoss(model, ranking, **FLOPS).eval()(columns)["base_loss"]
        )
    settings = getattr(st, f"{kind}TrainingArguments")(
        batch_sampler=lambda dataset, **options: DefaultBatchSampler(range(len(dataset)), **options),
        **trainer_arguments(scratch, steps, BATCH),
    )
    return Result(run_trainer(getattr(st, f"{kind}Trainer")(model, settings, table, loss=loss))[0], [float(plain)])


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
    )
    for name, pooling, mini_batch in (("multi-vector", "tokens", 4), ("sparse", "splade", 8))
}
