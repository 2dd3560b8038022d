"""A corpus with judged queries: a BEIR folder, or the same made from query-positive rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.data import cells
from regraft.data.column_use import ColumnUsage
from regraft.data.formats.by_suffix import read_file
from regraft.data.settings import FileSettings, ReadingSettings
from regraft.data.shapes.reader import Examples, Reader, Shape, read_examples
from regraft.data.shapes.retrieval import QUERY_ROWS, SCORED_PAIRS, QueryRow, TextRow
from regraft.data.sources import Table, split_name
from regraft.data.store import Store, text_hash
from regraft.retrieval.corpus import Entry, document_text, find_table, is_beir, stored_corpus


class JudgedQuery(NamedTuple):
    text: str
    gains: dict[int, float]  # Place in the corpus to relevance. Judged irrelevant is 0.


@dataclass(frozen=True)
class Collection:
    corpus: Store[TextRow]
    queries: list[JudgedQuery]
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> JudgedQuery:
        return self.queries[index]

    @property
    def fingerprint(self) -> str:
        return f"{self.corpus.fingerprint}{text_hash(repr(self.queries)):016x}"

    def as_rows(self) -> Examples:
        def row(query: JudgedQuery) -> QueryRow:
            judged = [(self.corpus[place].text, gain) for place, gain in query.gains.items()]
            judged = [(text, gain) for text, gain in judged if text.strip()]
            return QueryRow(query.text, [t for t, gain in judged if gain > 0], [t for t, gain in judged if gain <= 0])

        rows = Store((made[:3] for made in map(row, self.queries) if made.positives), QueryRow)
        if not rows:
            raise DataError("Every relevant document is empty.")
        if len(rows) < len(self):
            log.warning("Left out %d queries whose relevant documents are empty.", len(self) - len(rows))
        return Examples(QUERY_ROWS, rows, self.skipped + len(self) - len(rows), ColumnUsage("a BEIR folder"))


def make_collection(examples: Examples, others: Iterable[str] = (), others_first: bool = False) -> Collection:
    """Each row's query against the distinct texts among all rows' documents and `others`.

    Rows with one query share their positives. The earlier document wins a tie, so `others_first` favours no positive.
    """
    places: dict[int, int] = {}
    relevant: dict[str, dict[int, float]] = {}

    def unseen(texts: Iterable[str]) -> Iterator[TextRow]:
        for text in texts:
            if text_hash(text) not in places:
                places[text_hash(text)] = len(places)
                yield TextRow(text)

    def documents() -> Iterator[TextRow]:
        yield from unseen(others if others_first else ())
        for row in examples.rows:
            yield from unseen((*row.positives, *row.negatives))
            relevant.setdefault(row.query, {}).update({places[text_hash(text)]: 1.0 for text in row.positives})
        yield from unseen(others)

    corpus = Store(documents(), TextRow)
    return Collection(corpus, [JudgedQuery(row.query, relevant[row.query]) for row in examples.rows], examples.skipped)


def _entry(row: Mapping[str, Any]) -> tuple[str, str]:
    return cells.text(row["id"], "_id").strip(), document_text(row)


def _judgement(row: Mapping[str, Any]) -> tuple[str, str, float]:
    query, document = cells.text(row["query"], "query-id"), cells.text(row["document"], "corpus-id")
    return query.strip(), document.strip(), cells.number(row["score"], "score")


ENTRIES = Shape(
    "texts with ids", tuple, _entry, {"id": ("_id", "id"), "text": ("text",)}, {"title": ("title",)}, passes_media=True
)
JUDGEMENTS = Shape(
    "judgements", tuple, _judgement, {"query": ("query_id",), "document": ("corpus_id",), "score": ("score",)}
)


def read_beir(source: str | Path, settings: ReadingSettings, default_split: str) -> Collection:
    folder, split = split_name(source, default_split)
    if settings.columns and default_split == "train":  # Beside `data.eval`, they are for the training rows.
        raise DataError("data.columns has no effect on a BEIR folder, whose columns are fixed.")
    paths = {name: find_table(folder, name) for name in ("corpus", "queries", f"qrels/{split}")}
    if paths[f"qrels/{split}"] is None:
        found = ", ".join(sorted(path.name for path in folder.glob("qrels/*"))) or "nothing"
        raise DataError(f"{folder} has no qrels/{split}.tsv; qrels holds {found}. Pick a split with {folder}:SPLIT.")
    reader = Reader([ENTRIES, JUDGEMENTS], ReadingSettings(bad_rows=settings.bad_rows, decimal=settings.decimal))

    def read(name: str, shape: Shape) -> Iterator[tuple[str, Any]]:
        if (path := paths[name]) is None:
            raise DataError(f"The BEIR folder {folder} has no {name}.jsonl.")
        reader.shapes = [shape]
        rows = reader.parse(Table(str(path), read_file(path, FileSettings(encoding=settings.encoding))))
        return ((row.record.location, row.example) for row in rows if row.example is not None)

    judgements = list(read(f"qrels/{split}", JUDGEMENTS))
    texts = dict(entry for _, entry in read("queries", ENTRIES))
    wanted = {document for _, (_, document, _) in judgements}
    places: dict[str, int] = {}

    def documents() -> Iterator[TextRow]:
        for place, (_, (key, text)) in enumerate(read("corpus", ENTRIES)):
            if key in wanted:
                places[key] = place
            yield TextRow(text)

    corpus = Store(documents(), TextRow)
    gains: dict[str, dict[int, float]] = {}
    for where, (query, document, score) in judgements:
        if query not in texts:
            reader.reject(where, f"there is no query {query!r}")
        elif document not in places:
            reader.reject(where, f"there is no document {document!r} in the corpus")
        else:
            gains.setdefault(query, {})[places[document]] = max(score, 0)
    answered = [JudgedQuery(texts[query], judged) for query, judged in gains.items() if any(judged.values())]
    if not answered:
        raise DataError(f"No query in {paths[f'qrels/{split}']} has a relevant document.")
    reader.report()
    return Collection(corpus, list(islice(answered, settings.limit)), reader.skipped + len(gains) - len(answered))


def read_shapes(source: Any, shapes: Sequence[Shape], settings: ReadingSettings, split: str) -> Examples | Collection:
    """Rows of one of `shapes`, or a BEIR folder: as rows for training, and else whole."""
    if isinstance(source, list | tuple) and any(map(is_beir, source)):
        if len(source) > 1:
            raise DataError("A BEIR folder cannot be joined with other data in a list. Give each as a set, by name.")
        source = source[0]
    if not is_beir(source):
        data = read_examples(source, shapes, settings, split)
        _question_labels(data, settings)
        return data
    collection = read_beir(source, settings, split)
    return collection.as_rows() if split == "train" else collection


def _question_labels(data: Examples, settings: ReadingSettings) -> None:
    """In NLI's data 2 is a contradiction, which as a score would be the most alike."""
    by_name = data.column_usage and "label" in map(cells.normal_name, data.column_usage.used) and not settings.labels
    is_open = data.shape is SCORED_PAIRS and by_name and not {"score", "label"} & settings.columns.keys()
    if is_open and {0, 2} <= {pair.score for pair in data} <= {-1, 0, 1, 2}:
        raise DataError(
            "What do the labels 0, 1 and 2 mean? If they are NLI's entailment, neutral and contradiction, set "
            "data.labels='{0: 1, 1: 0.5, 2: 0}'. If a higher one means more alike, set data.columns.score=label."
        )


def with_corpus(data: Examples | Collection, source: Any, settings: ReadingSettings) -> Collection:
    """The data's queries against its own documents and those of a corpus. A row may name a positive by its id there."""
    corpus = stored_corpus(source, settings)
    if isinstance(data, Collection):
        known = {text_hash(document.text) for document in data.corpus}
        added = (TextRow(own.text) for own in corpus if text_hash(own.text) not in known)
        return replace(data, corpus=Store(chain(data.corpus, added), TextRow))
    if data.shape is not QUERY_ROWS:
        raise DataError(f"corpus is for queries with positives, and the data is {data.shape.name}.")
    data = resolve_document_ids(data, corpus, warns=True)
    return make_collection(data, (own.text for own in corpus), others_first=True)


def resolve_document_ids(rows: Examples, corpus: Store[Entry], warns: bool = False) -> Examples:
    """With each document that is named by its id in the corpus written out."""
    wanted = {text_hash(text) for row in rows for text in (*row.positives, *row.negatives)}
    texts = {own.id: own.text for own in corpus if text_hash(str(own.id)) in wanted}
    present = {text_hash(own.text) for own in corpus} & wanted
    texts = {key: text for key, text in texts.items() if text_hash(str(key)) not in present}
    absent = [text for row in rows for text in row.positives if text not in texts and text_hash(text) not in present]
    if absent and warns:
        log.warning(
            "%d positives are neither a text nor an id of the corpus, so are added to it: %.60r. An id is %.60r.",
            *(len(absent), absent[0], corpus[0].id),
        )
    written = ((row.query, *([texts.get(own, own) for own in side] for side in row[1:3])) for row in rows)
    return replace(rows, rows=Store(written, QueryRow))
