"""NeMo's retrieval files that give documents by id, with the corpus in folders beside them."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from regraft.core.errors import DataError
from regraft.data.formats.by_suffix import READERS, read_file
from regraft.data.records import Record, format_of

METADATA = "merlin_metadata.json"


def is_by_id(record: Record) -> bool:
    return isinstance(record.cells.get("corpus"), list | dict) and isinstance(record.cells.get("data"), list)


def corpus_rows(path: Path, index: Record) -> Iterator[tuple[str | None, Record]]:
    """Every document that the file at `path` points to, with its corpus's id."""
    listed = index.cells["corpus"]
    for entry in listed if isinstance(listed, list) else [listed]:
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
    wanted = {key for row in rows for column in ("pos_doc", "neg_doc") for key in _ids(row.get(column))}
    texts: dict[str, dict[str | None, Any]] = {}
    for corpus, record in corpus_rows(path, index):
        if str(record.cells["id"]) in wanted:
            texts.setdefault(str(record.cells["id"]), {})[corpus] = record.cells["text"]
    for number, row in enumerate(rows, 1):
        place, find = f"{path}, row {number}", _finder(texts, row.get("corpus_id"))
        try:
            yield Record(
                place, row | {column: list(map(find, _ids(row.get(column)))) for column in ("pos_doc", "neg_doc")}
            )
        except KeyError as error:
            yield Record(place, row, f"there is no document {error} in the corpus")


def _finder(texts: dict[str, dict[str | None, Any]], corpus: str | None) -> Callable[[str], Any]:
    def find(key: str) -> Any:
        found = texts[key]
        if corpus in found or None in found or (corpus is None and len(found) == 1):
            return found.get(corpus, next(iter(found.values())))
        raise KeyError(key)

    return find


def _ids(documents: Any) -> list[str]:
    listed = documents if isinstance(documents, list) else [documents] if documents else []
    return [str(item.get("id") if isinstance(item, dict) else item) for item in listed]


def _read_folder(folder: Path) -> Iterator[Record]:
    if (folder / "state.json").exists():
        import datasets  # It takes seconds, and files do not need it.

        for number, row in enumerate(datasets.load_from_disk(str(folder)), 1):
            yield Record(f"{folder}, row {number}", row)
        return
    for path in sorted(folder.rglob("*")):
        if format_of(path) in READERS and path.name not in (METADATA, "dataset_info.json") and path.is_file():
            yield from read_file(path)
