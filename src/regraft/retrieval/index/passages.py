"""Reads a corpus for an index: each passage with the row's other columns."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from regraft.core.errors import DataError
from regraft.core.files import nonfinite_to_none
from regraft.core.media import Content, split_content
from regraft.core.progress import log
from regraft.data import cells
from regraft.data.column_use import ALL_OTHERS
from regraft.data.media.contents import join_content
from regraft.data.settings import ReadingSettings
from regraft.data.shapes.reader import SAMPLE_SIZE
from regraft.data.spelling import Spelling
from regraft.data.store import Store, text_hash
from regraft.retrieval.corpus import CorpusRow, corpus_rows, without_empty
from regraft.retrieval.index.filters import ColumnReader, facets, leaves

RESULT_COLUMNS = ("query", "query_id", "rank", "id", "score", "text", "image", "audio")
MAX_FACETS = 256  # A longer list in a cell is no list of tags, but such as a vector.


class Passage(NamedTuple):
    id: str
    content: Content
    columns: str  # As JSON.
    facets: list[str]


def read_passages(
    source: Any, settings: ReadingSettings, unused_before: Sequence[str] = ()
) -> tuple[Store[Passage], ColumnReader]:
    """All of the corpus, so that a bad row is found before the index is touched."""
    unused, seen = set(map(cells.normal_name, settings.unused)), set[str]()
    rows = ((row, _other_columns(row, unused, seen)) for row in corpus_rows(source, settings))
    sample = list(islice(rows, SAMPLE_SIZE))
    reader = ColumnReader([columns for _, columns in sample], Spelling(settings.decimal, settings.dates))

    def passages() -> Iterator[Passage]:
        id_hashes = set[int]()
        for (entry, record, usage, _), columns in without_empty(chain(sample, rows), lambda pair: pair[0].entry.text):
            # Several passages may share a `doc_id`.
            if text_hash(str(entry.id)) in id_hashes and {"id", "_id"} & set(map(cells.normal_name, usage.used)):
                raise DataError(f"{record.location}: the id {entry.id!r:.80} is that of an earlier row too.")
            id_hashes.add(text_hash(str(entry.id)))
            media, text = split_content(entry.text)
            filterable = {"id": entry.id, "text": text, **columns}
            reader.add(filterable | {"text": None}, record.location)
            found_by = (facets(name, cell) for name, cell in leaves(filterable) if _count(cell) <= MAX_FACETS)
            stored = json.dumps(nonfinite_to_none(columns), ensure_ascii=False, default=str)
            content = join_content(media, _valid(text))
            yield Passage(_valid(str(entry.id)), content, _valid(stored), list(chain.from_iterable(found_by)))

    store = Store(passages(), Passage)
    earlier = set(map(cells.normal_name, unused_before))  # Such a column may have left the corpus since.
    if unknown := unused - seen - earlier - {ALL_OTHERS}:
        raise DataError(
            f"data.unused names {min(unknown)!r}, which is no column. There are: {', '.join(sorted(seen)):.500}."
        )
    if ALL_OTHERS not in unused and (returned := (earlier - unused) & seen):
        log.warning("data.unused no longer names %s, so results now show that.", ", ".join(sorted(returned)))
    return store, reader


def _other_columns(row: CorpusRow, unused: set[str], seen: set[str]) -> dict[str, Any]:
    """The cells that results show. The names of all are added to `seen`, in the form that those of `unused` have."""

    def without_unused(columns: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        kept = {}
        for name, cell in columns.items():
            seen.add(path := cells.normal_name(f"{prefix}{name}"))
            if any(other.startswith(f"{path}.") for other in unused):
                cell = cells.parse_collection(cell, nested=True)
            if path not in unused:
                kept[name] = without_unused(cell, f"{path}.") if isinstance(cell, dict) else cell
        return kept

    def is_other(name: str) -> bool:
        if role := row.usage.used.get(name):  # A `doc_id` beside an `id` says which document a passage is from.
            return role == "title" or (role == "_id" and str(row.record.cells[name]).strip() != row.entry.id)
        return ALL_OTHERS not in unused

    if row.is_from_file:
        file = str(row.entry.id)
        return without_unused({"file": file.rpartition("#")[0] if isinstance(row.entry.text, str) else file})
    kept = without_unused({name: cells.without_arrow_nulls(cell) for name, cell in row.record.cells.items()})
    return cells.rename_clashes({name: cell for name, cell in kept.items() if is_other(name)}, RESULT_COLUMNS)


def _count(cell: Any) -> int:
    return len(cell) if isinstance(cell, list | tuple) else 1


def _valid(text: str) -> str:
    """Arrow holds only valid UTF-8, and JSON may have half a surrogate pair."""
    return text.encode(errors="replace").decode()
