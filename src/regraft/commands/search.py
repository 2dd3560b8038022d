"""`search`: a corpus's best documents for each query."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from regraft.commands.infer import warn_if_truncated
from regraft.core.errors import SettingsError
from regraft.core.media import Content
from regraft.core.outputs import Output
from regraft.data.media.contents import as_object
from regraft.data.records import format_of
from regraft.data.store import chunks
from regraft.data.writers import RUN_WRITERS, open_output, write_rows
from regraft.engine.parallel.world import World
from regraft.inference.loading import ModelLike, ModelRequest, Overrides, retriever_request
from regraft.retrieval.bm25 import is_bm25_name
from regraft.retrieval.corpus import input_paths, read_queries, split_settings, stored_corpus
from regraft.retrieval.passages import reading_for_model
from regraft.retrieval.pipeline import (
    Found,
    RetrieverOptions,
    SearchSettings,
    make_retriever,
    open_reranker,
    ranked_results,
)

USAGE = "A search takes INDEX QUERY, or else MODEL CORPUS QUERY."


class SearchOptions(SearchSettings, RetrieverOptions):
    pass


def search(
    name: ModelLike,
    corpus: Any,
    queries: Any,
    path: str | Path | None,
    overrides: Overrides,
    overwrite: bool,
    prints: bool = False,
) -> list[dict[str, Any]] | None:
    """Search the corpus, or with none the index, and write the results to `path`, or else print or return them."""
    request = retriever_request(name, overrides, SearchOptions)
    options = request.options
    if bool(request.index) != (corpus is None):
        raise SettingsError(f"{USAGE} {name} is {'an' if request.index else 'no'} index.")
    for key in ("language", "data.passage_length") if request.index else ():
        if options.is_given(key):
            raise SettingsError(f"{key} has no effect on an index that is built. Give it to `regraft index`.")
    if not request.index:
        options.check_retriever(is_bm25_name(name))
        if options.where is not None:
            raise SettingsError("where is for an index. Make one with `regraft index MODEL CORPUS -o INDEX`.")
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
    queries = read_queries(query_source, query_settings)
    texts = [query.text for query in queries]
    corpus = None if request.index else stored_corpus(corpus_source, corpus_settings)
    index = request.open_index(world) if corpus is None else None
    model = index.snapshot.model if index else request.open(world)
    reranker = open_reranker(options.reranker, model)

    def found() -> Iterator[list[Found]]:
        if corpus is not None:
            hits = make_retriever(model, corpus, options).search(texts, options.depth)
            for indices, scores in zip(hits.indices, hits.scores, strict=True):
                yield [Found(*corpus[i], score) for i, score in zip(indices, scores.tolist(), strict=True)]
        elif index:
            for batch in chunks(texts):
                yield from index.retrieve(batch, options.depth, options, options.where)

    def rows() -> Iterator[dict[str, Any]]:
        ranked = ranked_results(texts, found(), options.top_k, reranker)
        for number, (query, results) in enumerate(zip(queries, ranked, strict=True), 1):
            query_id = query.id or (str(number) if output and format_of(output.name) == "trec" else None)
            for result in results:
                yield _query_columns(query.text) | result | ({"query_id": query_id} if query_id else {})

    with warn_if_truncated(model, reranker):
        if not (output or prints):
            return list(rows())
        write_rows(rows(), output, world.is_main)
        return None
