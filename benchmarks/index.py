"""A served index: its median query and its memory, and what it finds beside exact search. Linux only."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

import regraft
from regraft.data.settings import ReadingSettings
from regraft.retrieval.collection import read_beir
from regraft.retrieval.index.snapshot import Snapshot

from harness import MINILM, peak_memory


@contextmanager
def served(folder: Path) -> Iterator[tuple[HTTPConnection, int]]:
    words = [sys.executable, "-m", "regraft", "serve", str(folder), "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(found[1] for line in server.stderr if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
            yield HTTPConnection("127.0.0.1", int(port)), server.pid
        finally:
            server.terminate()


def time_queries(folder: Path, queries: list[str], filters: list[dict | None]) -> None:
    with served(folder) as (connection, pid):
        for where in filters:
            seconds = []
            for query in queries:
                started = time.perf_counter()
                connection.request("POST", "/search", json.dumps({"query": query, "where": where}))
                assert len(json.loads(connection.getresponse().read())["results"]) == 10
                seconds.append(time.perf_counter() - started)
            median, slow = 1e3 * np.quantile(seconds, [0.5, 0.95])
            print(f"where={where}: median {median:.1f} ms, 95th percentile {slow:.1f} ms", flush=True)
        print(f"The server peaked at {peak_memory(pid, 'VmHWM') / 1e9:.2f} GB", flush=True)


def with_corpus(beir: Path, folder: Path, queries: list[str]) -> None:
    regraft.index(MINILM, beir, folder)
    exact, found = regraft.evaluate(MINILM, beir, hybrid=True), regraft.evaluate(folder, beir)
    print(f"nDCG@10: {found['ndcg@10']:.4f} by the index, {exact['ndcg@10']:.4f} by exact search", flush=True)
    time_queries(folder, queries, [None])


def build_made_up(texts: list[str], folder: Path, count: int) -> None:
    """Passages of 30 to 90 of the texts' words. Their vectors have the mean and covariance of real ones."""
    rng, model = np.random.default_rng(0), regraft.load(MINILM)
    real, embed = model.embed([text[:300] for text in texts[:1000]], "document"), model.embed
    factor = np.linalg.qr(real - real.mean(0), mode="r") / len(real) ** 0.5

    def made_up_vectors(inputs: list[str], role: str | None = None) -> np.ndarray:
        if inputs[0] == model.check_inputs[0]:
            return embed(inputs, role)
        vectors = real.mean(0) + rng.standard_normal((len(inputs), len(factor)), np.float32) @ factor
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    words = np.array(" ".join(texts).split(), object)
    with (corpus := folder.with_suffix(".jsonl")).open("w") as file:
        for number in range(count):
            text = " ".join(words[rng.integers(len(words), size=rng.integers(30, 91))])
            file.write(json.dumps({"id": number, "text": text, "year": 2000 + number % 25}) + "\n")
    model.embed = made_up_vectors
    regraft.index(model, corpus, folder, language="english")
    corpus.unlink()


def print_recall(folder: Path, queries: list[str]) -> None:
    approximate = regraft.load(folder).snapshot
    exact = Snapshot(folder, approximate.manifest.model_copy(update={"trained_on": 0}), approximate.model)
    for name, bm25_weight in (("dense", 0), ("hybrid", 1)):
        rankings = zip(*(side.rank(queries, 10, None, bm25_weight) for side in (approximate, exact)), strict=True)
        recall = np.mean([len({*found.row_ids} & {*best.row_ids}) / 10 for found, best in rankings])
        print(f"{name}: recall@10 against exact search {recall:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("beir", type=Path, help="A BEIR folder, whose test queries are asked.")
    parser.add_argument("index", type=Path, help="Where the index is kept, for another run.")
    parser.add_argument("--made-up", type=int, help="Index so many made-up passages in place of the corpus.")
    arguments = parser.parse_args()
    collection = read_beir(arguments.beir, ReadingSettings(), "test")
    asked, output = [query.text for query in collection.queries], arguments.index.resolve()
    if not arguments.made_up:
        with_corpus(arguments.beir, output, asked)
    else:
        if not output.exists():
            build_made_up([document.text for document in collection.corpus], output, arguments.made_up)
        time_queries(output, asked, [None, {"year": 2007}, {"year": {"min": 2020}}])
        print_recall(output, asked[:100])
