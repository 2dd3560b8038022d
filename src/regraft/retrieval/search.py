"""Exact nearest neighbours, over a corpus that is seen one chunk at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from regraft.engine.devices import put
from regraft.io.store import Store, chunks
from regraft.progress import track
from regraft.retrieval.shapes import Text
from regraft.retrieval.similarity import all_pairs

Vectors = NDArray[np.float32]
Embed = Callable[[list[str]], Vectors]

DOCUMENTS_AT_ONCE, QUERIES_AT_ONCE = 512, 8192


class Hits(NamedTuple):
    scores: Vectors  # [queries, k], best first
    places: NDArray[np.int64]  # [queries, k], in the corpus


def corpus_vectors(corpus: Store[Text], embed: Embed) -> Iterator[Vectors]:
    with track("Embedding the corpus", len(corpus)) as advance:
        for chunk in chunks(corpus, DOCUMENTS_AT_ONCE):
            yield embed([document.text for document in chunk])
            advance(len(chunk), "")


def search(
    queries: Vectors,
    corpus: Iterator[Vectors],
    k: int,
    ceilings: Vectors | None = None,
    similarity: str = "dot",
    device: torch.device | None = None,
) -> Hits:
    """Each query's `k` documents of highest similarity, or all of a smaller corpus. The earlier wins a tie.

    A document that scores above its query's ceiling is given minus infinity.
    """
    device = device or torch.device("cpu")
    ceilings = np.full(len(queries), np.inf, np.float32) if ceilings is None else ceilings
    blocks, limits = (put(own, device).split(QUERIES_AT_ONCE) for own in (queries, ceilings))
    best = [(block.new_empty(len(block), 0), block.new_empty(len(block), 0, dtype=torch.long)) for block in blocks]
    offset = 0
    for vectors in corpus:
        documents, places = put(vectors, device), torch.arange(offset, offset + len(vectors), device=device)
        for number, block in enumerate(blocks):
            scores = all_pairs(block, documents, similarity)
            scores = torch.cat([best[number][0], scores.masked_fill_(scores > limits[number][:, None], -np.inf)], 1)
            candidates = torch.cat([best[number][1], places.expand(len(block), -1)], 1)
            kept = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
            best[number] = scores.gather(1, kept), candidates.gather(1, kept)
        offset += len(vectors)
    return Hits(*(torch.cat(parts).cpu().numpy() for parts in zip(*best, strict=True)))
