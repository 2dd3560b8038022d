"""`search`: a corpus's best documents for each query."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from regraft.commands.infer import warn_if_truncated
from regraft.core.errors import SettingsError
from regraft.core.media import Content
from regraft.core.outputs import Output
from regraft.data.media.contents import as_object
from regraft.data.records import format_of
from regraft.data.writers import RUN_WRITERS, open_output, write_rows
from regraft.engine.parallel.world import World
from regraft.inference.loading import ModelLike, ModelRequest, Overrides, retriever_request
from regraft.retrieval.bm25 import is_bm25_name
from regraft.retrieval.corpus import input_paths, read_queries, split_settings, stored_corpus
from regraft.retrieval.passages import reading_for_model
from regraft.retrieval.pipeline import (
    RetrieverOptions,
    best_first,
    make_retriever,
    open_reranker,
    rerank_scores,
)

DEFAULT_CANDIDATES = 50


class SearchOptions(RetrieverOptions):
    top_k: PositiveInt = Field(10, description="How many documents are given for each query.")
    reranker: Any = Field(None, description="A reranker, which puts the best `candidates` in order.")
    candidates: PositiveInt | None = Field(None, description="Default: 50, or `top_k` if that is more.")


def search(
    name: ModelLike,
    corpus: Any,
    queries: Any,
    path: str | Path | None,
    overrides: Overrides,
    overwrite: bool,
    prints: bool = False,
) -> list[dict[str, Any]] | None:
    """Search the corpus, and write the results to `path`. Without a path, print or return them."""
    request = retriever_request(name, overrides, SearchOptions)
    options = request.options
    options.check_retriever(is_bm25_name(name))
    if options.candidates and (options.reranker is None or options.candidates < options.top_k):
        raise SettingsError("candidates is for a reranker, and must be at least top_k.")
    output = open_output(path, request.inputs(input_paths(corpus, queries)), overwrite, formats=RUN_WRITERS)
    return request.launch(partial(_search, request, corpus, queries, output, prints), prints and output is None)


def _query_columns(query: Content) -> dict[str, Any]:
    """`query`, which is its text, and any `query_image` or `query_audio`."""
    parts = as_object(query)
    return {"query": parts.pop("text", "")} | {f"query_{kind}": source for kind, source in parts.items()}


def _search(
    request: ModelRequest, corpus_source: Any, query_source: Any, output: Output | None, prints: bool, world: World
) -> list[dict[str, Any]] | None:
    options = request.options
    query_settings, corpus_settings = split_settings(reading_for_model(request.source, options.data, options.model))
    queries, corpus = read_queries(query_source, query_settings), stored_corpus(corpus_source, corpus_settings)
    model = request.open(world)
    reranker = open_reranker(options.reranker, model)
    depth = options.top_k if reranker is None else options.candidates or max(options.top_k, DEFAULT_CANDIDATES)

    def rows(hits: Any) -> Iterator[dict[str, Any]]:
        texts = ([corpus[index].text for index in indices] for indices in hits.indices)
        pairs = zip((query.text for query in queries), texts, strict=True)
        all_scores = hits.scores if reranker is None else rerank_scores(reranker, pairs, len(queries))
        for number, (query, indices, scores) in enumerate(zip(queries, hits.indices, all_scores, strict=True), 1):
            query_id = query.id or (str(number) if output and format_of(output.name) == "trec" else None)
            for rank, hit in enumerate(best_first(scores)[: options.top_k], 1):
                document, score = corpus[indices[hit]], float(scores[hit])
                row = _query_columns(query.text) | {"rank": rank, "id": document.id, "score": score, "text": ""}
                row |= as_object(document.text)
                yield row | ({"query_id": query_id} if query_id else {})

    with warn_if_truncated(model, reranker):
        hits = make_retriever(model, corpus, options).search([query.text for query in queries], depth)
        if not (output or prints):
            return list(rows(hits))
        write_rows(rows(hits), output, world.is_main)
        return None
