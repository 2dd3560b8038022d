"""Whatever users give as data (files, folders, hub names, Python objects), as streams of rows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from regraft.errors import DataError, summarize
from regraft.io import nemo
from regraft.io.cells import frame_rows, plain
from regraft.io.formats import READERS, read_file
from regraft.io.records import Record, format_of
from regraft.io.settings import FileSettings

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Table(NamedTuple):
    name: str
    records: Iterator[Record]


def is_named(source: object) -> bool:
    """Whether `source` is text that a recipe can hold, and not a Python object."""
    if isinstance(source, list | tuple):
        return bool(source) and all(isinstance(item, str | Path) for item in source)
    return isinstance(source, str | Path)


def split_name(source: str | Path, default: str) -> tuple[Path, str]:
    """`NAME:split` in its parts. A path that exists is never taken apart."""
    name, colon, split = str(source).rpartition(":")
    whole = Path(source).expanduser()
    if colon and re.fullmatch(r"[\w-]+", split) and not whole.exists():
        return Path(name).expanduser(), split
    return whole, default


def open_tables(source: Any, split: str, settings: FileSettings) -> Iterator[Table]:
    """`split` is the one to take from a data set that has several, where its name does not say."""
    if not is_named(source):
        yield Table("the data given", _read_object(source, "the data given", split))
        return
    for name in source if isinstance(source, list | tuple) else [source]:
        path, chosen = split_name(name, split)
        if Path(name).expanduser().is_file():
            yield Table(str(name), _read_rows(path, settings))
        else:
            yield Table(str(name), _read_object(_load_data_set(str(name), path, chosen), str(name), chosen))


def attached_corpus(source: Any, settings: FileSettings) -> Iterator[Record]:
    """The documents that come with a data set and are not in its rows."""
    names = source if isinstance(source, list | tuple) else [source]
    for path in (Path(name).expanduser() for name in names) if is_named(source) else ():
        index = next(read_file(path, settings), None) if format_of(path) == "json" else None
        if index and nemo.is_by_id(index):
            yield from (record for _, record in nemo.corpus_rows(path, index))


def _read_rows(path: Path, settings: FileSettings) -> Iterator[Record]:
    for record in read_file(path, settings):
        yield from nemo.resolve_rows(path, record) if nemo.is_by_id(record) else [record]


def _load_data_set(name: str, path: Path, split: str) -> Any:
    location, _, subset = (str(path), "", "") if path.exists() else path.as_posix().partition(":")
    on_hub = HUB_NAME.fullmatch(location) and not (format_of(path) in READERS or path.parent.exists())
    if not (Path(location).is_dir() or on_hub):
        raise DataError(f"There is no file or folder {name}.")
    import datasets  # It takes seconds, and files do not need it.

    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(location)
        return datasets.load_dataset(location, subset or None, split=split)
    except Exception as error:  # `datasets` and the hub's client have no common base for theirs.
        what = "a file, nor a data set that the hub gives" if on_hub else "a BEIR folder or a data set"
        raise DataError(f"{name} is not {what}: {summarize(error)}") from error


def _read_object(source: Any, name: str, split: str) -> Iterator[Record]:
    if isinstance(source, Mapping):
        if split not in source:
            found = ", ".join(map(str, source))
            raise DataError(f"{name} has no split {split!r}, only: {found}. Pick one, as in NAME:split.")
        source = source[split]
    rows: Iterable[Any] = source
    if hasattr(source, "itertuples"):
        rows = frame_rows(source)
    elif hasattr(source, "with_format"):
        rows = source.with_format(None)
    elif not isinstance(source, Iterable):
        raise DataError(f"Data must be a path, a list of dicts, a data frame or a Dataset, not {source!r:.60}.")
    for number, row in enumerate(rows, 1):
        place = f"{name}, row {number}"
        if isinstance(row, Mapping):
            yield Record(place, {str(key): plain(value) for key, value in row.items()})
        else:
            yield Record(place, {}, "a row must be a dict of columns")
