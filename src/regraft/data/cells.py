"""Reads one cell as the type that its role needs."""

import ast
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import pairwise
from typing import Any

from regraft.data.spelling import Spelling, dates_in, numbers_in

UNKNOWN = Spelling()
SERIAL_START, SERIAL_DAYS = datetime(1899, 12, 30), range(10_000, 73_051)
PYTHON_WORD = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|,\s*dtype=[^)]*|array\(|\.\.\.|\S""", re.DOTALL)


class Cell(str):
    """Text from a CSV file or a spreadsheet, where a list has no other way to be written."""

    number: float | None = None  # What it was read as, so that a workbook gets the same.


class ContinentalCell(Cell):
    """From a file with semicolons, where 1.234 may as well be a thousand."""


class BadRow(Exception):
    """What is wrong with a row. The reader adds where it is."""


class ExcludedRow(Exception):
    """A sound row that says of itself that it is not to be trained on."""


class Struct(dict[str, Any]):
    """From Arrow, which gives each object of a column the keys of all the others, as nulls."""


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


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
    """A text, a list of them, or `{text}` objects. Blank ones are not texts."""
    if isinstance(value, Cell) and value.startswith(("['", '["')) and "..." in PYTHON_WORD.findall(value):
        raise BadRow(f"{role} is a list that was cut short, with `...`, when the file was written")
    value = parse_collection(value)
    return [text(item, role) for item in (value if isinstance(value, list | tuple) else [value]) if not is_blank(item)]


def label_of(value: Any) -> str:
    """The same for 1, 1.0 and "1"."""
    return str(value).strip().lower().removesuffix(".0")


def number(value: Any, role: str, spelling: Spelling = UNKNOWN) -> float:
    if is_blank(value):
        raise BadRow(f"{role} is missing or empty")
    read = value
    if isinstance(value, str):
        if value.strip().lower() in ("true", "false"):
            return float(value.strip().lower() == "true")
        readings = numbers_in(value)
        if (
            len(set(readings.values())) > 1
            and not spelling.decimal
            and ("," in value or isinstance(value, ContinentalCell))
        ):
            raise BadRow(
                f"{role} is {value.strip()}, which could be {readings['point']:g} or {readings['comma']:g}; "
                "say which with data.decimal=point or data.decimal=comma"
            )
        read = readings.get(spelling.decimal or "point", next(iter(readings.values()), None))
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(result := float(read)):
            if isinstance(value, Cell):
                value.number = result
            return result
    raise BadRow(f"{role} must be a finite number, not {value!r:.60}")


def is_serial_date(value: Any) -> bool:
    """As a spreadsheet counts days, from 1927 to 2099. Smaller numbers are more likely years, or no dates."""
    return bool(re.fullmatch(r"\d{5}([.,]\d+)?", text := str(value).strip())) and int(text[:5]) in SERIAL_DAYS


def timestamp(value: Any, role: str, spelling: Spelling = UNKNOWN) -> datetime:
    if is_serial_date(value):
        return SERIAL_START + timedelta(seconds=round(86_400 * float(str(value).replace(",", "."))))
    readings = dates_in(value)
    if not readings:
        raise BadRow(f"{role} must be a date, such as 2025-03-04 or 4 March 2025, not {value!r:.60}")
    if len(set(readings.values())) > 1 and not spelling.dates:
        form = "%d %B %Y" if "year_first" in readings else "%d %B"
        options, orders = (f"{own:{form}}" for own in readings.values()), (f"data.dates={own}" for own in readings)
        raise BadRow(
            f"{role} is {value.strip()}, which could be {' or '.join(options)}; say which with {' or '.join(orders)}"
        )
    if spelling.dates and spelling.dates not in readings and "." not in value:
        raise BadRow(f"{role} is {value.strip()}, which is not {spelling.dates} as the others are (see data.dates)")
    return readings.get(spelling.dates or "day_first", next(iter(readings.values())))


def parse_collection(value: Any, nested: bool = False) -> Any:
    """A list, where a table's cell spells one as JSON or as pandas does. With `nested`, any lists or objects."""
    starts = ('["', "['", "[{", "[]", *["[[", "[array(", '{"', "{'"] * nested)
    if isinstance(value, Cell) and value.startswith(starts):
        for parse in (json.loads, _literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _literal(text: str) -> Any:
    """NumPy writes an array with no commas, where Python would join two texts into one."""
    words = PYTHON_WORD.findall(text)
    if "..." in words:
        raise ValueError
    ends, starts = ("'", '"', "]", "}", ")"), ("'", '"', "[", "{", "array")
    spaced = (word + "," * (word.endswith(ends) and after.startswith(starts)) for word, after in pairwise([*words, ""]))
    return ast.literal_eval("".join(word.removeprefix("array") for word in spaced if not re.match(r",\s*dtype=", word)))


def to_python(value: Any, from_arrow: bool = False) -> Any:
    """Without NumPy's types."""
    if hasattr(value, "tolist"):
        value, from_arrow = value.tolist(), True  # pandas holds Arrow's lists as arrays.
    if isinstance(value, dict):
        return (Struct if from_arrow or type(value) is Struct else dict)(
            (key, to_python(own, from_arrow)) for key, own in value.items()
        )
    if isinstance(value, list) and value and not isinstance(value[0], str | int | float):
        return [to_python(own, from_arrow) for own in value]
    return value


def without_arrow_nulls(value: Any) -> Any:
    """Without the nulls that Arrow filled in."""
    if isinstance(value, dict):
        return {k: without_arrow_nulls(own) for k, own in value.items() if own is not None or type(value) is not Struct}
    return list(map(without_arrow_nulls, value)) if isinstance(value, list) else value


def dataframe_rows(frame: Any) -> Iterable[dict[str, Any]]:
    """The rows of a pandas frame, with None for each of its kinds of missing value."""
    names = list(map(str, frame.columns))
    filled = frame.astype(object).where(frame.notna(), None)
    return (dict(zip(names, map(to_python, row), strict=True)) for row in filled.itertuples(False, None))


def normal_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def columns_named(name: str, columns: Iterable[str]) -> list[str]:
    """The column of that very name, or else those that differ from it only in case and spacing."""
    return [name] if name in columns else [column for column in columns if normal_name(column) == normal_name(name)]
