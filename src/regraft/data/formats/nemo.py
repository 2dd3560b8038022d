"""Reads NeMo's retrieval files, which name documents by id and keep the corpus in folders beside them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.core.errors import DataError
from regraft.data.cells import ensure_list
from regraft.data.formats.by_suffix import READERS, read_file
from regraft.data.records import Record, format_of

METADATA = "merlin_metadata.json"
ID_COLUMNS = ("pos_doc", "neg_doc")


def is_by_id(record: Record) -> bool:
    return isinstance(record.cells.get("corpus"), list | dict) and isinstance(record.cells.get("data"), list)


def corpus_rows(path: Path, index: Record) -> Iterator[tuple[str | None, Record]]:
    """Every document that the file at `path` points to, with its corpus's id."""
    for entry in ensure_list(index.cells["corpus"]):
        folder = path.parent / str(entry.get("path") if isinstance(entry, dict) else entry)
        if not folder.is_dir():
            raise DataError(f"{path} names the corpus {folder}, which is not a folder.")
        metadata = next(read_file(folder / METADATA)).cells if (folder / METADATA).exists() else {}
        for record in _read_folder(folder):
            if record.problem or not {"id", "text"} <= record.cells.keys():
                raise DataError(f"{record.location}: {record.problem or 'a corpus row needs an id and a text'}.")
            yield metadata.get("corpus_id"), record


def resolve_rows(path: Path, index: Record) -> Iterator[Record]:
    """The file's rows, with each document's text in place of its id."""
    rows = [row if isinstance(row, dict) else {} for row in index.cells["data"]]
    needed_ids = {document_id for row in rows for column in ID_COLUMNS for document_id in _ids(row, column)}
    texts: dict[str, dict[str | None, Any]] = {}  # By document id, then by corpus id.
    for corpus_id, record in corpus_rows(path, index):
        if str(record.cells["id"]) in needed_ids:
            texts.setdefault(str(record.cells["id"]), {})[corpus_id] = record.cells["text"]

    def text_of(document_id: str, corpus_id: str | None) -> Any:
        by_corpus = texts[document_id]
        if corpus_id in by_corpus or None in by_corpus or (corpus_id is None and len(by_corpus) == 1):
            return by_corpus.get(corpus_id, next(iter(by_corpus.values())))
        raise KeyError(document_id)

    for number, row in enumerate(rows, 1):
        try:
            documents = {name: [text_of(key, row.get("corpus_id")) for key in _ids(row, name)] for name in ID_COLUMNS}
            yield Record(f"{path}, row {number}", row | documents)
        except KeyError as error:
            yield Record(f"{path}, row {number}", row, f"there is no document {error} in the corpus")


def _ids(row: dict[str, Any], column: str) -> list[str]:
    return [str(entry.get("id") if isinstance(entry, dict) else entry) for entry in ensure_list(row.get(column) or [])]


def _read_folder(folder: Path) -> Iterator[Record]:
    if (folder / "state.json").exists():
        import datasets  # Imported late, since it takes seconds.

        for number, row in enumerate(datasets.load_from_disk(str(folder)), 1):
            yield Record(f"{folder}, row {number}", row)
        return
    for path in sorted(folder.rglob("*")):
        if format_of(path) in READERS and path.name not in (METADATA, "dataset_info.json") and path.is_file():
            yield from read_file(path)
