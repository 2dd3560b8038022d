"""A corpus that keeps changing, and a process that keeps indexing it."""

import random

import regraft
from regraft.retrieval.index import update

WORDS = ["cat", "dog", "owl", "fox", "barn", "tree"]


def corpus(version, count=300):
    """Each version replaces a third of the rows."""
    rngs = [random.Random(f"{i} {(version + i) // 3}") for i in range(count)]
    return [{"id": f"d{i}", "text": " ".join(rng.choices(WORDS, k=9))} for i, rng in enumerate(rngs)]


def contents(index):
    return {row["id"]: row["text"] for row in index.search(" ".join(WORDS), 999)}


def run_updates(model, versions, is_exact, started):
    update.PASSAGES_AT_ONCE, update.MAX_EXACT_PASSAGES = 32, 1000 if is_exact else 10
    regraft.index(model, corpus(versions[0]), "index", language="none")
    started.set()
    for version in versions[1:]:
        regraft.index(model, corpus(version), "index", language="none")
