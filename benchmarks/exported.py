"""ONNX graphs in int8 beside fp32: size, speed and, with --quality, what is lost.

DATA holds stsb/ and scifact/. The graphs are exported into GRAPHS, unless they are there.
"""

import argparse
import gzip
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score
from tokenizers import Tokenizer

import regraft

from harness import MINILM

MODELS = {"embedder": MINILM, "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2"}
BATCH_SIZE, ROUNDS = 8, 3
QUERIES, CANDIDATES = 48, 10  # The reranker orders BM25's best for SciFact's first training queries.


def load(folder: Path, threads: int) -> Callable[[list], np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def run_batch(texts: list) -> np.ndarray:
        batch = np.array([(row.ids, row.attention_mask, row.type_ids) for row in tokenizer.encode_batch(texts)])
        return session.run(None, {entry.name: batch[:, i] for i, entry in enumerate(session.get_inputs())})[0]

    def run(texts: list, batch_size: int = 1) -> np.ndarray:
        return np.concatenate([run_batch(texts[i : i + batch_size]) for i in range(0, len(texts), batch_size)])

    return run


def read_rows(path: Path) -> list[dict]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return list(map(json.loads, file))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare_speed(graphs: dict, data: Path) -> None:
    queries = [row["text"] for row in read_rows(data / "scifact/queries.jsonl")[:64]]
    abstracts = [row["text"] for row in read_rows(data / "scifact/corpus.jsonl.gz")[:16]]
    works = [
        ("embedder", "queries, one at a time", queries, 1),
        ("embedder", f"abstracts, by {BATCH_SIZE}", abstracts, BATCH_SIZE),
        ("reranker", "pairs, one at a time", list(zip(queries, abstracts, strict=False)), 1),
    ]
    for kind, title, texts, batch_size in works:
        sides = [partial(graphs[kind, precision], texts, batch_size) for precision in ("fp32", "int8")]
        exact, rounded = np.median([list(map(seconds, sides)) for _ in range(ROUNDS)], 0) * 1000 / len(texts)
        print(f"{kind}, {title}: {exact:.1f} ms each in fp32 and {rounded:.1f} in int8, {exact / rounded:.2f}x as fast")


def compare_quality(graphs: dict, data: Path) -> None:
    similar = read_rows(data / "stsb/dev.jsonl")
    labels = {tuple(line.split()[:2]) for line in (data / "scifact/qrels/train.tsv").read_text().splitlines()}
    labelled = {query_id for query_id, _ in labels}
    queries = [row for row in read_rows(data / "scifact/queries.jsonl") if row["_id"] in labelled][:QUERIES]
    query_ids = {row["text"]: row["_id"] for row in queries}
    hits = regraft.search("bm25", data / "scifact/corpus.jsonl.gz", list(query_ids), top_k=CANDIDATES)
    pairs = [(hit["query"], hit["text"]) for hit in hits]
    relevant = np.reshape([(query_ids[hit["query"]], hit["id"]) in labels for hit in hits], (-1, CANDIDATES))
    for precision in ("fp32", "int8"):
        first, second = (graphs["embedder", precision]([row[key] for row in similar]) for key in ("text1", "text2"))
        spearman = spearmanr((first * second).sum(1), [row["score"] for row in similar]).statistic
        ndcg = ndcg_score(relevant, graphs["reranker", precision](pairs).reshape(relevant.shape))
        print(f"{precision}: the embedder's Spearman is {spearman:.4f}, and the reranker's nDCG {ndcg:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("graphs", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--quality", action="store_true")
    arguments, graphs = parser.parse_args(), {}
    for kind, name in MODELS.items():
        for precision in ("fp32", "int8"):
            if not (folder := arguments.graphs / f"{kind}-{precision}").exists():
                regraft.export(name, folder, "onnx", precision=precision)
            graphs[kind, precision] = load(folder, arguments.threads)
            print(f"{kind} in {precision}: {(folder / 'model.onnx').stat().st_size / 1e6:.1f} MB")
    (compare_quality if arguments.quality else compare_speed)(graphs, arguments.data)
