"""Whatever users give as data (files, folders, hub names, Python objects), as streams of rows."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, cast

from regraft.core.errors import DataError, summarize
from regraft.data.cells import dataframe_rows, to_python
from regraft.data.formats import nemo
from regraft.data.formats.by_suffix import READERS, read_file
from regraft.data.formats.documents import is_documents, read_documents
from regraft.data.records import Record, format_of, within_limit
from regraft.data.settings import FileSettings

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Table(NamedTuple):
    name: str
    records: Iterator[Record]


def is_named(source: object) -> bool:
    """Whether `source` is text that a recipe can hold, and not a Python object."""
    if isinstance(source, list | tuple):
        return bool(source) and all(isinstance(item, str | Path) for item in source)
    return isinstance(source, str | Path)


def is_columns(source: object) -> bool:
    """Whether `source` is a dict from each column's name to its cells, and not from names to sources."""
    if not (isinstance(source, Mapping) and source):
        return False
    columns = source.values()
    if not all(isinstance(own, Sized) and not (isinstance(own, str | Mapping) or _is_table(own)) for own in columns):
        return False
    return not all(all(map(_could_be_data, islice(own, 8))) for own in columns)


def split_name(source: str | Path, default: str) -> tuple[Path, str]:
    """`NAME:split` in its parts. A path that exists is never taken apart."""
    name, colon, split = str(source).rpartition(":")
    whole = Path(source).expanduser()
    if colon and re.fullmatch(r"[\w-]+", split) and not whole.exists():
        return Path(name).expanduser(), split
    return whole, default


def open_tables(source: Any, split: str, settings: FileSettings, documents: bool = False) -> Iterator[Table]:
    """`split` is the one to take from a data set that has several, where its name does not say."""
    several = is_named(source) or (isinstance(source, list | tuple) and any(map(_is_table, source)))
    sources = source if several and isinstance(source, list | tuple) else [source]
    for number, name in enumerate(sources, 1):
        if not is_named(name):
            title = f"part {number} of the data given" if several else "the data given"
            yield Table(title, _read_object(name, title, split))
            continue
        path, chosen = split_name(name, split)
        if documents and is_documents(name):
            yield Table(str(name), read_documents(name, settings, len(sources) == 1))
        elif Path(name).expanduser().is_file():
            yield Table(str(name), _read_rows(path, settings))
        else:
            records = _read_object(_load_data_set(str(name), path, chosen), str(name), chosen)
            yield Table(str(name), map(within_limit, records))


def attached_corpus(source: Any, settings: FileSettings) -> Iterator[Record]:
    """The documents that come with a data set and are not in its rows."""
    names = source if isinstance(source, list | tuple) else [source]
    for path in (Path(name).expanduser() for name in names) if is_named(source) else ():
        index = next(read_file(path, settings), None) if format_of(path) == "json" else None
        if index and nemo.is_by_id(index):
            yield from (record for _, record in nemo.corpus_rows(path, index))


def _is_table(source: object) -> bool:
    return hasattr(source, "itertuples") or hasattr(source, "with_format")


def _could_be_data(item: object) -> bool:
    """Whether an item of a list is a row or a part of a data set, and not a cell."""
    if not isinstance(item, str):
        return isinstance(item, Mapping | Path) or _is_table(item)
    name = re.sub(r"(:[\w-]+)+$", "", item)
    known = " " not in name and (format_of(Path(name)) in READERS or HUB_NAME.fullmatch(name))
    return bool(known) or os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 - Path raises on long texts.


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
    if isinstance(source, Mapping) and not is_columns(source):
        if split not in source:
            found = ", ".join(map(str, source))
            raise DataError(f"{name} has no split {split!r}, only: {found}. Pick one, as in NAME:split.")
        source = source[split]
    rows: Iterable[Any] = source
    if is_columns(source):
        if len({len(own) for own in source.values()}) > 1:
            lengths = ", ".join(f"{column} has {len(own)}" for column, own in source.items())
            raise DataError(f"The columns of {name} differ in length: {lengths}.")
        rows = (dict(zip(source, own, strict=True)) for own in zip(*source.values(), strict=True))
    elif hasattr(source, "itertuples"):
        rows = dataframe_rows(source)
    elif hasattr(source, "with_format"):
        rows = source.with_format(None)
        for column, feature in (getattr(source, "features", None) or {}).items():
            if getattr(feature, "decode", False):  # Images and sounds stay as the bytes that they are.
                rows = cast(Any, rows).cast_column(column, replace(feature, decode=False))
    elif not isinstance(source, Iterable):
        raise DataError(f"Data must be a path, rows or columns, a data frame or a Dataset, not {source!r:.60}.")
    for number, row in enumerate(rows, 1):
        place = f"{name}, row {number}"
        if isinstance(row, Mapping):
            yield Record(
                place, {str(key): to_python(value, hasattr(source, "with_format")) for key, value in row.items()}
            )
        else:
            yield Record(place, {}, "a row must be a dict of columns")
