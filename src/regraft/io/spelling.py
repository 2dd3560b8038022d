"""Numbers and dates as people write them. What one cell leaves open, the rest of its column may settle."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any, Literal, NamedTuple

from dateutil import parser

Decimal = Literal["point", "comma"]
DateOrder = Literal["day_first", "month_first"]

LAST_TWO_DIGIT_YEAR = 2049
LONGEST = 64  # No number or date has more characters.
_DRESSED = re.compile(r"([+-]?)[$€£¥]? ?([+-]?)([\d.,' ]*\d\.?)([eE][+-]?\d+)? ?([%$€£¥]?)", re.ASCII)
_DIGITS: dict[Decimal, re.Pattern[str]] = {
    "point": re.compile(r"(\d+|[1-9]\d{0,2}(?:[,' ]\d{3})+)?(?:\.(\d*))?"),
    "comma": re.compile(r"(\d+|[1-9]\d{0,2}(?:[.' ]\d{3})+)?(?:,(\d+))?"),
}
_PLAIN_SIGNS = str.maketrans("\u2212\u00a0\u202f\u2019", "-  '")
_TIME = r"(?:(?:T|,? )\d{1,2}:\d\d.*)?"
_YEAR_FIRST = re.compile(rf"\d{{4}}([-/.])\d{{1,2}}\1\d{{1,2}}{_TIME}|\d{{4}}-\d\d")
_YEAR_LAST = re.compile(rf"(\d{{1,2}})([-/]|\. ?)(\d{{1,2}})\2(\d{{4}}|\d\d){_TIME}")
_NAMED_MONTH = re.compile(
    r"(?=.*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))(.*\b\d{4}\b.*|\d\d?.\w+.\d\d)", re.I
)


class Spelling(NamedTuple):
    """None where it is not known."""

    decimal: Decimal | None = None
    dates: DateOrder | None = None

    def over(self, other: "Spelling") -> "Spelling":
        return Spelling(self.decimal or other.decimal, self.dates or other.dates)


def numbers_in(text: str) -> dict[Decimal, float]:
    """The text's value under each decimal mark that it can be read with."""
    dressed = len(text) <= LONGEST and _DRESSED.fullmatch(text.translate(_PLAIN_SIGNS).strip())
    if not dressed or (dressed[1] and dressed[2]):
        return {}
    found = {}
    for mark, pattern in _DIGITS.items():
        if parts := pattern.fullmatch(dressed[3]):
            whole = re.sub(r"\D", "", parts[1] or "0")
            value = float(f"{dressed[1]}{dressed[2]}{whole}.{parts[2] or 0}{dressed[4] or ''}")
            found[mark] = value / 100 if dressed[5] == "%" else value
    return found


def dates_in(value: Any) -> dict[DateOrder, datetime]:
    """The value's time of day and date, under each order that it can be read in. A time zone is left off."""
    found: dict[DateOrder, datetime | None] = {}
    text = value.strip() if isinstance(value, str) and len(value) <= LONGEST else ""
    if isinstance(value, date):
        found = dict.fromkeys(("day_first", "month_first"), _parse(value.isoformat()))
    elif parts := _YEAR_LAST.fullmatch(text):
        first, mark, second, year = parts.groups()
        if int(second) <= 12 and ("." not in mark or len(year) == 4 or len(first + second) == 4):  # Not version 1.2.10.
            found["day_first"] = _parse(f"{first}/{second}/{text[parts.start(4) :]}", dayfirst=True)
        if int(first) <= 12 and "." not in mark:
            found["month_first"] = _parse(text)
    elif _YEAR_FIRST.fullmatch(text) or _NAMED_MONTH.fullmatch(text):
        found = dict.fromkeys(("day_first", "month_first"), _parse(text))
    return {order: moment for order, moment in found.items() if moment}


def _parse(text: str, dayfirst: bool = False) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text).replace(tzinfo=None)
    with suppress(ValueError, OverflowError):
        parsed: datetime = parser.parse(text, default=datetime(2000, 1, 1), ignoretz=True, dayfirst=dayfirst)
        far = parsed.year > LAST_TWO_DIGIT_YEAR and str(parsed.year) not in text
        return parsed.replace(year=parsed.year - 100) if far else parsed
    return None


class Spellings:
    """How each column of a table is spelled: as the user says, else as the cells with only one reading show."""

    def __init__(self, sample: Sequence[Mapping[str, Any]], given: Spelling) -> None:
        self._sample, self._given = sample, given
        self._known: dict[str, Spelling] = {}

    def of(self, column: str) -> Spelling:
        if column not in self._known:
            texts = self._texts(column)
            numbers = list(map(numbers_in, texts))
            own = Spelling(_agreed(numbers), _agreed(map(dates_in, texts)))
            if not own.decimal and any(len(set(readings.values())) > 1 for readings in numbers):
                own = own._replace(decimal=self._table_decimal())
            self._known[column] = self._given.over(own)
        return self._known[column]

    def _table_decimal(self) -> Decimal | None:
        columns = (list(map(numbers_in, self._texts(name))) for name in {name for row in self._sample for name in row})
        numeric = (column for column in columns if sum(map(bool, column)) > len(column) / 2)
        agreed: Decimal | None = _agreed(readings for column in numeric for readings in column)
        return agreed

    def _texts(self, column: str) -> set[str]:
        return {cell for row in self._sample if isinstance(cell := row.get(column), str) and cell.strip()}


def _agreed(readings: Iterable[Mapping[Any, Any]]) -> Any:
    shown = {next(iter(options)) for options in readings if len(options) == 1}
    return shown.pop() if len(shown) == 1 else None
