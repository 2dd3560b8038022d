"""Reads one cell as the type that its role needs: text, a number, a date or a list."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import pairwise
from typing import Any

from regraft.data.spelling import Spelling, dates_in, is_ambiguous, numbers_in

UNKNOWN = Spelling()
SERIAL_START, SERIAL_DAYS = datetime(1899, 12, 30), range(10_000, 73_051)
REPR_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|,\s*dtype=[^)]*|array\(|\.\.\.|\S""", re.DOTALL)
LIST_STARTS = ('["', "['", "[{", "[]")
NESTED_STARTS = (*LIST_STARTS, "[[", "[array(", '{"', "{'")


class Cell(str):
    """Text from a CSV file or a spreadsheet, where numbers and lists can only be written as text."""

    number: float | None = None  # The number that it was read as, so that xlsx output gets the same one.
    with_crlf: str | None = None  # The text as the file has it, if that has CRLF where this has LF.


class ContinentalCell(Cell):
    """Text from a CSV file with semicolons, where 1.234 may mean 1234."""


class BadRow(Exception):
    """A row is malformed. The reader adds the row's location to the message."""


class ExcludedRow(Exception):
    """A valid row is marked as not to be trained on, such as by a label of false."""


class Struct(dict[str, Any]):
    """An object from Arrow, which gives each object in a column the keys of all the others, as nulls."""


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def ensure_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def text(value: Any, role: str, may_be_empty: bool = False) -> str:
    if isinstance(value, dict) and "text" in value:
        title = value.get("title")
        body = text(value["text"], role, may_be_empty or bool(title))
        return f"{title} {body}".strip() if title else body
    if is_blank(value) and not (may_be_empty and isinstance(value, str)):
        raise BadRow(f"{role} is missing or empty")
    if isinstance(value, bool) or not isinstance(value, str | int | float | date):
        raise BadRow(f"{role} must be text, not {value!r:.60}")
    return str(value)


def texts(value: Any, role: str) -> list[str]:
    """The non-blank texts in a cell that holds one text, a list of them, or `{text}` objects."""
    return [text(entry, role) for entry in entries(value, role)]


def entries(value: Any, role: str) -> list[Any]:
    """The non-blank entries of a cell that holds one value or a list."""
    if isinstance(value, Cell) and value.startswith(("['", '["')) and "..." in REPR_TOKEN.findall(value):
        raise BadRow(f"{role} is a list that was cut short, with `...`, when the file was written")
    return [entry for entry in ensure_list(parse_collection(value)) if not is_blank(entry)]


def label_of(value: Any) -> str:
    """A label in a form that is the same for 1, 1.0 and "1"."""
    return str(value).strip().lower().removesuffix(".0")


def number(value: Any, role: str, spelling: Spelling = UNKNOWN) -> float:
    if is_blank(value):
        raise BadRow(f"{role} is missing or empty")
    parsed = value
    if isinstance(value, str):
        if value.strip().lower() in ("true", "false"):
            return float(value.strip().lower() == "true")
        readings = numbers_in(value)
        if is_ambiguous(readings) and not spelling.decimal and ("," in value or isinstance(value, ContinentalCell)):
            raise BadRow(
                f"{role} is {value.strip()}, which could be {readings['point']:g} or {readings['comma']:g}; "
                "say which with data.decimal=point or data.decimal=comma"
            )
        parsed = readings.get(spelling.decimal or "point", next(iter(readings.values()), None))
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(result := float(parsed)):
            if isinstance(value, Cell):
                value.number = result
            return result
    raise BadRow(f"{role} must be a finite number, not {value!r:.60}")


def is_serial_date(value: Any) -> bool:
    """Whether it is a spreadsheet's day number, from 1927 to 2099. Smaller numbers are more likely not dates."""
    digits = str(value).strip()
    return bool(re.fullmatch(r"\d{5}([.,]\d+)?", digits)) and int(digits[:5]) in SERIAL_DAYS


def timestamp(value: Any, role: str, spelling: Spelling = UNKNOWN) -> datetime:
    if is_serial_date(value):
        return SERIAL_START + timedelta(seconds=round(86_400 * float(str(value).replace(",", "."))))
    readings = dates_in(value)
    if not readings:
        raise BadRow(f"{role} must be a date, such as 2025-03-04 or 4 March 2025, not {value!r:.60}")
    if is_ambiguous(readings) and not spelling.dates:
        date_format = "%d %B %Y" if "year_first" in readings else "%d %B"
        dates = " or ".join(reading.strftime(date_format) for reading in readings.values())
        settings = " or ".join(f"data.dates={order}" for order in readings)
        raise BadRow(f"{role} is {value.strip()}, which could be {dates}; say which with {settings}")
    if spelling.dates and spelling.dates not in readings and "." not in value:
        raise BadRow(f"{role} is {value.strip()}, which is not {spelling.dates} as the others are (see data.dates)")
    return readings.get(spelling.dates or "day_first", next(iter(readings.values())))


def parse_collection(value: Any, nested: bool = False) -> Any:
    """Parse a `Cell` that holds a list, as JSON or as pandas writes it. `nested` adds objects and lists of lists."""
    if isinstance(value, Cell) and value.startswith(NESTED_STARTS if nested else LIST_STARTS):
        for parse in (json.loads, _parse_repr):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _parse_repr(source: str) -> Any:
    """`ast.literal_eval`, extended to NumPy's arrays, which are printed without commas."""
    tokens = REPR_TOKEN.findall(source)
    if "..." in tokens:
        raise ValueError
    literal = []
    for token, following in pairwise([*tokens, ""]):
        if not re.match(r",\s*dtype=", token):
            literal.append(token.removeprefix("array"))
            if token.endswith(("'", '"', "]", "}", ")")) and following.startswith(("'", '"', "[", "{", "array")):
                literal.append(",")
    return ast.literal_eval("".join(literal))


def to_python(value: Any, from_arrow: bool = False, name: str = "") -> Any:
    """Replace NumPy's types with Python's, and mark the objects that came from Arrow as `Struct`.

    Pixels and samples stay arrays. `name` is the column or the key that the value is under.
    """
    if hasattr(value, "tolist"):
        if _is_pixels_or_samples(value, name):
            return value
        value, from_arrow = value.tolist(), True  # pandas holds Arrow's lists as arrays.
    if isinstance(value, dict):
        dict_type = Struct if from_arrow or type(value) is Struct else dict
        return dict_type((key, to_python(child, from_arrow, str(key))) for key, child in value.items())
    if isinstance(value, list) and value and not isinstance(value[0], str | int | float):
        return [to_python(child, from_arrow, name) for child in value]
    return value


def _is_pixels_or_samples(array: Any, name: str) -> bool:
    axes, dtype = getattr(array, "ndim", 0), str(getattr(array, "dtype", ""))
    if not (axes and re.search("int|float|bool", dtype)):
        return False
    if axes == 1:  # Under any other name, this may be a table's vector.
        return name == "array"
    return bool(re.fullmatch(r"array|(image|audio)s?(_?\d+)?", normal_name(name))) or (axes > 2 and "uint8" in dtype)


def without_arrow_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        keeps_nulls = type(value) is not Struct
        return {key: without_arrow_nulls(child) for key, child in value.items() if keeps_nulls or child is not None}
    return list(map(without_arrow_nulls, value)) if isinstance(value, list) else value


def dataframe_rows(dataframe: Any) -> Iterable[dict[str, Any]]:
    """The rows of a pandas DataFrame, with None for each of its kinds of missing value."""
    names = list(map(str, dataframe.columns))
    filled = dataframe.astype(object).where(dataframe.notna(), None)
    rows = (zip(names, row, strict=True) for row in filled.itertuples(False, None))
    return ({name: to_python(cell, name=name) for name, cell in row} for row in rows)


def normal_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def columns_named(name: str, columns: Iterable[str]) -> list[str]:
    """The column with exactly that name, or else those that differ from it only in case and spacing."""
    return [name] if name in columns else [column for column in columns if normal_name(column) == normal_name(name)]


def rename_clashes(cells: Mapping[str, Any], added: Sequence[str]) -> dict[str, Any]:
    """Rename input columns that clash with `added` ones: a gold `score` becomes `given_score`."""

    def unused_name(name: str) -> str:
        return unused_name(f"given_{name}") if name in cells or name in added else name

    return {unused_name(name) if name in added else name: cell for name, cell in cells.items()}
