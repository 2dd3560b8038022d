"""The documents to search, and the queries to search for, each with an id."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from regraft.core.errors import DataError, SettingsError
from regraft.core.progress import log
from regraft.data import cells
from regraft.data.formats.by_suffix import READERS, wrap_read_errors
from regraft.data.formats.documents import DOCUMENT_READERS, is_documents
from regraft.data.records import format_of, read_lines
from regraft.data.settings import ReadingSettings
from regraft.data.shapes.reader import Reader, Shape
from regraft.data.sources import is_columns, split_name
from regraft.data.store import Store

S = TypeVar("S", bound=ReadingSettings)
CORPUS_ROLES = ("document", "title", "id")


class Entry(NamedTuple):
    id: str | None
    text: str


def document_text(row: Mapping[str, Any]) -> str:
    title = None if cells.is_blank(row["title"]) else row["title"]
    return cells.text({"title": title, "text": row.get("document", row.get("text"))}, "text", may_be_empty=True)


def _id(row: Mapping[str, Any]) -> str | None:
    given = next((row[role] for role in ("id", "_id") if not cells.is_blank(row[role])), None)
    return None if given is None else cells.text(given, "id").strip()


DOCUMENTS = Shape(
    "documents",
    Entry,
    lambda row: Entry(_id(row), document_text(row)),
    {"document": ("document", "text", "passage")},
    {"title": ("title",), "id": ("id",), "_id": ("_id", "doc_id", "docid")},
    takes_documents=True,
    passes_media=True,
)
QUERIES = replace(
    DOCUMENTS,
    name="queries",
    parse=lambda row: Entry(_id(row), cells.text(row["query"], "query")),
    required={"query": ("query", "question", "text")},
    optional={"id": ("id",), "_id": ("_id", "query_id", "qid")},
    takes_documents=False,
)


def is_beir(source: object) -> bool:
    if not isinstance(source, str | Path):
        return False
    folder, _ = split_name(source, "")
    return (folder / "qrels").is_dir() or find_table(folder, "corpus") is not None


def is_path(given: object) -> bool:
    """Any text may be asked about, even one that is too long for a name."""
    return isinstance(given, str | Path) and os.path.exists(os.path.expanduser(given))  # noqa: PTH110, PTH111


def paths_among(*sources: Any) -> list[Any]:
    """A list may be of files, or of the texts themselves."""
    listed = (own for source in sources for own in (source if isinstance(source, list | tuple) else [source]))
    return [own for own in listed if is_path(own) or (isinstance(own, str) and is_path(own.rpartition(":")[0]))]


def find_table(folder: Path, name: str) -> Path | None:
    candidates = (folder / f"{name}.{kind}{packed}" for kind in READERS for packed in ("", ".gz"))
    return next((path for path in candidates if path.is_file()), None)


def split_settings(settings: S, has_corpus: bool = True) -> tuple[S, S]:
    """The settings for rows, and for a corpus beside them. `data.limit` is for the rows."""
    of_corpus = {role: own for role, own in settings.columns.items() if role in CORPUS_ROLES and has_corpus}
    of_rows = {role: own for role, own in settings.columns.items() if role not in of_corpus}
    return settings.model_copy(update={"columns": of_rows}), settings.model_copy(
        update={"columns": of_corpus, "limit": None}
    )


def read_corpus(source: Any, settings: ReadingSettings) -> Iterator[Entry]:
    """Of a table, a BEIR folder, a folder of documents or a list of texts. One with no id gets its row's number."""
    has_documents = any(map(is_documents, source if isinstance(source, list | tuple) else [source]))
    if is_beir(source) and not (has_documents and find_table(split_name(source, "")[0], "queries") is None):
        source, has_documents = find_table(split_name(source, "")[0], "corpus") or source, False
    elif isinstance(source, str | Path) and not has_documents and Path(source).expanduser().is_dir():
        log.info("%s is read as a data set, and not as a folder of documents.", source)
    if settings.passage_length and not has_documents:
        raise SettingsError("data.passage_length is for a folder of documents. A table's rows are not cut up.")
    for number, row in enumerate(Reader([DOCUMENTS], settings).rows(_as_table(source), "train"), 1):
        if row.example:
            yield Entry(row.example.id or str(number), row.example.text)


def stored_corpus(source: Any, settings: ReadingSettings) -> Store[Entry]:
    """Without the empty documents, which nothing should find."""
    empty = 0

    def entries() -> Iterator[Entry]:
        nonlocal empty
        for entry in read_corpus(source, settings):
            empty += not entry.text.strip()
            yield from [entry] if entry.text.strip() else ()

    corpus = Store(entries(), Entry)
    if not corpus:
        raise DataError("The corpus has no document with any text.")
    if empty:
        log.warning("Left out %d empty documents.", empty)
    return corpus


def read_queries(given: Any, settings: ReadingSettings) -> list[Entry]:
    """A text, a list of texts, a table, or a text file with one on each line."""
    if isinstance(given, str | Path):
        path = Path(given).expanduser() if is_path(given) else Path(given)
        is_named = format_of(path) in (*READERS, *DOCUMENT_READERS)
        if not (isinstance(given, Path) or (is_named and is_path(given))):
            if is_named or is_path(given):
                log.warning("%.200s is no .txt file or table that is here, so it is taken as the query.", given)
            given = [{"query": given}]
        elif format_of(path) in DOCUMENT_READERS:
            with wrap_read_errors(path, settings):
                given = [{"query": line.strip()} for line in read_lines(path, settings) if line.strip()]
            if not given:
                raise DataError(f"{path} has no queries.")
    elif isinstance(given, list | tuple) and all(isinstance(own, str) for own in given):
        given = [{"query": own} for own in given]
    return [row.example for row in Reader([QUERIES], settings).rows(given, "test") if row.example]


def _as_table(source: Any) -> Any:
    is_texts = isinstance(source, list | tuple) and is_columns({"text": source})
    return [{"text": text} for text in source] if is_texts else source
