"""`mine`: adds hard negatives to queries with positives."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from regraft.app.loading import ModelLike, Request
from regraft.errors import SettingsError
from regraft.io.cells import structured
from regraft.io.shapes import read_examples
from regraft.io.sources import attached_corpus
from regraft.io.writers import open_output, write_rows
from regraft.outputs import Output
from regraft.progress import log
from regraft.retrieval import mining
from regraft.retrieval.collection import collect, is_beir, read_beir, read_corpus
from regraft.retrieval.mining import MineOptions
from regraft.retrieval.shapes import QUERY_ROWS
from regraft.world import World

DEFAULT_RELATIVE_MARGIN = 0.05


def mine(
    name: ModelLike,
    source: Any,
    path: str | Path | None,
    values: Mapping[str, Any],
    assignments: Sequence[str] = (),
    overwrite: bool = False,
) -> list[dict[str, Any]] | None:
    """Writes the rows to `path`, or returns them if there is none."""
    request = Request(name, values, assignments, lambda kind: MineOptions, default_kind="embed")
    if (kind := request.kind.model_type.kind) != "embed":
        raise SettingsError(f"Mining searches with an embedder, and this model is of task={kind}.")
    output = open_output(path, request.inputs(source), overwrite, _is_mined)
    return request.launch(partial(_mine, request, source, output))


def _is_mined(row: dict[str, Any]) -> bool:
    return [*row] == ["query", "positive", "negative"] and isinstance(structured(row["positive"]), list)


def _mine(request: Request, source: Any, output: Output | None, world: World) -> list[dict[str, Any]] | None:
    options = request.options
    if options.margin is not None and options.relative_margin is not None:
        raise SettingsError("Give margin or relative_margin, not both.")
    others: Iterator[str] = (str(record.cells["text"] or "") for record in attached_corpus(source, options.data))
    # `data.columns.document` is the corpus's column, and the other roles are the rows'.
    columns = dict(options.data.columns)
    of_corpus = {"document": columns.pop("document")} if options.corpus is not None and "document" in columns else {}
    corpus_settings = options.data.updated({"columns": of_corpus, "limit": None})
    row_settings = options.data.updated({"columns": columns})
    if is_beir(source):
        beir = read_beir(source, row_settings, "train")
        rows, others = beir.as_rows(), (document.text for document in beir.corpus)
    else:
        rows = read_examples(source, [QUERY_ROWS], row_settings, "train")
    if options.corpus is not None:
        others = chain(others, read_corpus(options.corpus, corpus_settings))
    collection = collect(rows, filter(str.strip, others))
    model = request.open(world)
    margin = next(m for m in (options.margin, options.relative_margin, DEFAULT_RELATIVE_MARGIN) if m is not None)
    counts: list[int] = []
    cut_before = model.texts_cut

    def mined() -> Iterator[dict[str, Any]]:
        for row in mining.mine(model, rows, collection, options.negatives, margin, options.margin is None):
            counts.append(len(row["negative"]))
            yield row

    result = None if output else list(mined())
    if output:
        write_rows(mined(), output, world.is_main)
    model.report_cut(cut_before)
    log.info("Found %d negatives for %d rows among %d documents.", sum(counts), len(counts), len(collection.corpus))
    if short := sum(count < options.negatives for count in counts):
        log.warning("%d rows have fewer than %d negatives, %d of them none.", short, options.negatives, counts.count(0))
    return result
