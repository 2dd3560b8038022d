"""An InfoNCE step of MiniLM on 32 rows, with dropout on."""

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

BATCH = 32
COLUMNS = {
    "nli": {"query": "text", "positive": "positive", "negative": "negative"},
    "dolly": {"query": "instruction", "positive": "response"},
}


def rows(name: str, data: Path, steps: int) -> list[dict[str, str]]:
    read = shuffled_rows(data / name / "train.jsonl", BATCH * (WARMUP + steps))
    return [{role: row[column] for role, column in COLUMNS[name].items()} for row in read]


def ours(name: str, data: Path, scratch: Path, steps: int) -> Result:
    recipe: dict[str, Any] = {"task": "embed", "model": MINILM, "data.train": rows(name, data, steps)}
    recipe["train.learning_rate"] = 5e-5  # The defaults for few labels would spare us the peer's dropout.
    model, lines = run_regraft(scratch, WARMUP + steps, **recipe)
    flops = 6 * layer_weights(model) * sum(line["tokens"] for line in lines[WARMUP:])
    del model
    _, [plain] = run_regraft(scratch, 1, **recipe | {"model.dropout": 0})
    return Result([line["seconds"] for line in lines[WARMUP:]], [plain["loss"]], flops)


def peer(name: str, mini_batch: int | None, data: Path, scratch: Path, steps: int) -> Result:
    import datasets
    import sentence_transformers as st
    import torch
    from sentence_transformers.base.sampler import DefaultBatchSampler
    from sentence_transformers.sentence_transformer import losses

    def in_order(dataset: Any, **options: Any) -> Any:
        return DefaultBatchSampler(range(len(dataset)), **options)

    model, table = st.SentenceTransformer(MINILM, device="cpu"), datasets.Dataset.from_list(rows(name, data, steps))
    cached = partial(losses.CachedMultipleNegativesRankingLoss, mini_batch_size=mini_batch)
    loss = (cached if mini_batch else losses.MultipleNegativesRankingLoss)(model)
    settings = st.SentenceTransformerTrainingArguments(
        batch_sampler=in_order, **trainer_arguments(scratch, steps, BATCH)
    )
    seconds, _ = run_trainer(st.SentenceTransformerTrainer(model, settings, table, loss=loss))
    del model, loss
    model = st.SentenceTransformer(MINILM, device="cpu").eval()
    with torch.no_grad():  # In small parts, which add no peak.
        columns = [[column[i : i + 2] for i in range(0, BATCH, 2)] for column in table[:BATCH].values()]
        vectors = [
            torch.cat([model(model.preprocess(texts))["sentence_embedding"] for texts in column]) for column in columns
        ]
        plain = losses.MultipleNegativesRankingLoss(model).compute_loss_from_embeddings(vectors, None)
    return Result(seconds, [float(plain)])


WORKS = {
    f"embed-{name}": Work(
        f"an embedder step on {title}",
        "sentence-transformers",
        partial(ours, name),
        {
            f"its cached loss, mini_batch_size={mini_batch}": partial(peer, name, mini_batch),
            "sentence-transformers": partial(peer, name, None),
        },
        "first loss without dropout",
        1e-4,
    )
    for name, title, mini_batch in (("nli", "NLI triplets", 8), ("dolly", "Dolly pairs", 2))
}
