"""The LanceDB table of an index's passages: its fields, and reading its rows."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from regraft.core.errors import RunError, os_error_message, summarize
from regraft.core.media import Content, Media
from regraft.data.media.contents import join_content
from regraft.data.store import text_hash
from regraft.models.embedders.embedder import Embedder
from regraft.retrieval.index.manifest import Manifest
from regraft.retrieval.index.vectors import engine, vector_format

NAME = "passages"
INDEX_CACHE_BYTES, METADATA_CACHE_BYTES = 768 << 20, 64 << 20  # LanceDB's own defaults add up to 7 GB.
FIELDS = {
    "key": pa.string(),  # A hash of all that the row is made from.
    "content_hash": pa.uint64(),  # Of its text and media, on which alone its vector depends.
    "id": pa.large_string(),
    "text": pa.large_string(),
    "media": pa.large_string(),  # As JSON.
    "columns": pa.large_string(),  # The corpus's other cells, as JSON.
    "facets": pa.list_(pa.string()),
    "language": pa.string(),
    "terms": pa.large_string(),  # BM25's, joined by spaces.
}
FREQUENCIES = pa.schema({"term_hash": pa.uint64(), "passages": pa.uint32()})
ROW_ID = "_rowid"  # LanceDB's own. It holds within one version.


def connect(data_folder: Path) -> Any:
    return engine().connect(data_folder, session=engine().Session(INDEX_CACHE_BYTES, METADATA_CACHE_BYTES))


def open_table(folder: Path, manifest: Manifest) -> Any:
    return connect(folder / manifest.data).open_table(NAME, version=manifest.version)


@contextmanager
def engine_errors(action: str) -> Iterator[None]:
    """Turn what LanceDB raises into a message, which starts with `action`."""
    try:
        yield
    except (RuntimeError, ValueError, OSError) as error:
        reason = os_error_message(error)
        if reason is None and "lance" not in str(error).lower():
            raise
        raise RunError(f"{action}: {reason or summarize(error)}.") from error


def terms_path(data_folder: Path, version: int) -> Path:
    return data_folder / f"terms-{version}.parquet"


def files_path(data_folder: Path, version: int) -> Path:
    return data_folder / f"files-{version}.json"


def scan(table: Any, fields: Sequence[str]) -> Any:
    """The query for these fields and the id of every row."""
    return table.search().select(list(fields)).with_row_id(True).limit(None)


def take(table: Any, row_ids: ArrayLike, fields: Sequence[str]) -> pa.Table:
    """These rows, in this order. There must be at least one."""
    distinct, places = np.unique(np.array(row_ids, np.uint64), return_inverse=True)
    rows = table.take_row_ids(distinct.tolist(), with_row_id=True).select(list(fields)).to_arrow()
    return rows.take(rows[ROW_ID].to_numpy().argsort()[places])


def content_of(row: dict[str, Any]) -> Content:
    return join_content(list(map(Media.from_record, json.loads(row["media"]))), row["text"])


def read_contents(folder: Path) -> Iterator[tuple[str, Content]]:
    """The id and content of each passage of the index in `folder`."""
    with engine_errors(f"Cannot read the index {folder}"):
        for batch in scan(open_table(folder, Manifest.read(folder)), ["id", "text", "media"]).to_batches():
            yield from ((row["id"], content_of(row)) for row in batch.to_pylist())


class StoredVectors:
    """Embeds only the documents that the table does not have."""

    def __init__(self, table: Any, model: Embedder) -> None:
        """Only the main process uses `table`, which must keep its rows meanwhile."""
        self._table, self._model, self._format = table, model, vector_format(model)
        self._row_ids: dict[int, int] = {}
        if model.world.is_main:
            rows = scan(table, ["content_hash"]).to_arrow()
            self._row_ids = dict(zip(rows["content_hash"].to_pylist(), rows[ROW_ID].to_pylist(), strict=True))
        self.num_embedded = 0

    def __call__(self, documents: Sequence[Content]) -> Any:
        model, hashes = self._model, list(map(text_hash, documents))
        vectors = model.world.on_main(lambda: self._read(hashes))
        if missing := {key: document for key, document in zip(hashes, documents, strict=True) if key not in vectors}:
            vectors |= zip(missing, model.to_bytes(model.embed(list(missing.values()), "document")), strict=True)
            self.num_embedded += len(missing)
        return model.from_bytes([vectors[key] for key in hashes])

    def _read(self, hashes: list[int]) -> dict[int, bytes]:
        if not (known := [key for key in hashes if key in self._row_ids]):
            return {}
        column = take(self._table, [self._row_ids[key] for key in known], ["vector"])["vector"].combine_chunks()
        return dict(zip(known, self._model.to_bytes(self._format.from_arrow(column)), strict=True))
