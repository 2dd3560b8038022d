"""Spares an update from parsing and cutting the documents that have not changed, which takes longer than hashing."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from regraft.core.files import file_hash, read_json
from regraft.data.store import content_hash, indices_by_key
from regraft.retrieval.index.manifest import Manifest
from regraft.retrieval.index.table import ROW_ID, engine_errors, files_path, open_table, scan, take


class KnownFiles:
    def __init__(self, folder: Path, previous: Manifest | None, data_settings: dict[str, Any]) -> None:
        self.hashes: dict[str, str] = {}  # Of the files that have been asked for, by name.
        self._reading = [version("regraft"), data_settings]  # Either may change a file's passages.
        self._stored_hashes: dict[str, str] = {}
        self._failure = f"Cannot read the index {folder}. If it is damaged, add --overwrite"
        if previous and (path := files_path(folder / previous.data, previous.version)).exists():
            with engine_errors(self._failure):
                self._stored_hashes, self._table = read_json(path), open_table(folder, previous)
                rows = scan(self._table, ["id"]).to_arrow()
            self._row_ids = rows[ROW_ID].to_numpy()
            self._rows_of = indices_by_key(passage_id.rpartition("#")[0] for passage_id in rows["id"].to_pylist())

    def passages(self, name: str, path: Path) -> list[dict[str, str]] | None:
        try:
            self.hashes[name] = content_hash([file_hash(path), self._reading])
        except OSError:  # Reading it will name the cause.
            return None
        if self._stored_hashes.get(name) != self.hashes[name] or name not in self._rows_of:
            return None
        with engine_errors(self._failure):
            rows = take(self._table, self._row_ids[self._rows_of[name]], ["id", "text"])
        return list(rows.select(["id", "text"]).to_pylist())
