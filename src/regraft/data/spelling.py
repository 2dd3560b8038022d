"""Parses numbers and dates as people write them. An ambiguous cell is read as the rest of its column is."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from dateutil import parser

DecimalMark = Literal["point", "comma"]
DateOrder = Literal["day_first", "month_first", "year_first"]
Key = TypeVar("Key")

LAST_TWO_DIGIT_YEAR = 2049
MAX_CHARACTERS = 64  # No number or date has more characters.
MIN_DATES_TO_FIND_YEAR = 20
_CURRENCY_SIGNS = "".join(sign for sign in map(chr, range(0x2100)) if unicodedata.category(sign) == "Sc") + "\uffe5"
_CURRENCY_CODES = r"Rs\.?|kr\.?|zł|Kč|USD|EUR|GBP|INR|JPY|CNY|CHF|CAD|AUD"
_NUMBER = re.compile(  # Groups: the sign before or after a currency, the digits, the exponent and the unit.
    rf"([+-]?)(?:[{_CURRENCY_SIGNS}]|(?:R|US|A|C|HK|NZ)\$|Rs\.|(?:{_CURRENCY_CODES}) )? ?([+-]?)"
    rf"([\d.,' ]*\d\.?)([eE][+-]?\d+)? ?([%{_CURRENCY_SIGNS}]?|(?<= )(?:{_CURRENCY_CODES}))",
    re.ASCII,
)
_DIGITS: dict[DecimalMark, re.Pattern[str]] = {
    "point": re.compile(r"(\d+|[1-9]\d{0,2}(?:[,' ]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})?(?:\.(\d*))?"),
    "comma": re.compile(r"(\d+|[1-9]\d{0,2}(?:[.' ]\d{3})+)?(?:,(\d+))?"),
}
_TO_ASCII = str.maketrans("\u2212\u00a0\u202f\u2019", "-  '")
_TIME = r"(?:(?:T|,? )\d{1,2}:\d\d.*)?"
_YEAR_FIRST = re.compile(rf"\d{{4}}([-/.])\d{{1,2}}\1\d{{1,2}}{_TIME}|\d{{4}}-\d\d")
_YEAR_LAST = re.compile(rf"(\d{{1,2}})([-/]|\. ?)(\d{{1,2}})\2(\d{{4}}|\d\d){_TIME}")
_SHORT_YEAR_FIRST = re.compile(rf"(\d\d)-(?:0\d|1[0-2])-\d\d{_TIME}")
_NAMED_MONTH = re.compile(
    r"(?=.*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))(.*\b\d{4}\b.*|\d\d?.\w+.\d\d)", re.I
)

_ZONE = re.compile(r"\d:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[AaPp]\.?[Mm]\b\.? ?)?([A-Z]*) ?(?:([+-])(\d\d?):?(\d\d)?\b)?")
_ZONE_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "EST": -5, "EDT": -4, "CST": -6, "CDT": -5}
_ZONE_HOURS |= {"MST": -7, "MDT": -6, "PST": -8, "PDT": -7}


class Spelling(NamedTuple):
    """A column's decimal mark and date order. Each is None if unknown."""

    decimal: DecimalMark | None = None
    dates: DateOrder | None = None

    def or_else(self, fallback: "Spelling") -> "Spelling":
        return Spelling(self.decimal or fallback.decimal, self.dates or fallback.dates)


def is_ambiguous(readings: Mapping[Any, Any]) -> bool:
    return len(set(readings.values())) > 1


def numbers_in(text: str) -> dict[DecimalMark, float]:
    """The text's value under each decimal mark that it can be read with."""
    if len(text) > MAX_CHARACTERS:
        return {}
    text = text.translate(_TO_ASCII).strip()
    if bracketed := re.fullmatch(r"([^\d(+-]*)\(([^()+-]+)\)", text):  # Accountants bracket a negative.
        text = f"-{bracketed[1]}{bracketed[2]}"
    elif re.fullmatch(r"[\d.,]*\d-", text):  # SAP puts the minus sign last.
        text = f"-{text[:-1]}"
    match = _NUMBER.fullmatch(text)
    if not match or (match[1] and match[2]):
        return {}
    readings = {}
    for mark, pattern in _DIGITS.items():
        if parts := pattern.fullmatch(match[3]):
            integer = re.sub(r"\D", "", parts[1] or "0")
            value = float(f"{match[1]}{match[2]}{integer}.{parts[2] or 0}{match[4] or ''}")
            readings[mark] = value / 100 if match[5] == "%" else value
    return readings


def dates_in(value: Any) -> dict[DateOrder, datetime]:
    """The value as a naive datetime, under each date order that it can be read in. `zone_of` gives its zone."""
    readings: dict[DateOrder, datetime | None] = {}
    text = value.strip() if isinstance(value, str) and len(value) <= MAX_CHARACTERS else ""
    if isinstance(value, date):
        readings = dict.fromkeys(get_args(DateOrder), _parse(value.isoformat()))
    elif parts := _YEAR_LAST.fullmatch(text):
        first, mark, second, year = parts.groups()
        if int(second) <= 12 and ("." not in mark or len(year) == 4 or len(first + second) == 4):  # Not version 1.2.10.
            readings["day_first"] = _parse(f"{first}/{second}/{text[parts.start(4) :]}", dayfirst=True)
        if int(first) <= 12 and "." not in mark:
            readings["month_first"] = _parse(text)
        if short := _SHORT_YEAR_FIRST.fullmatch(text):
            readings["year_first"] = _parse(f"{20 if 2000 + int(short[1]) <= LAST_TWO_DIGIT_YEAR else 19}{text}")
    elif _YEAR_FIRST.fullmatch(text) or _NAMED_MONTH.fullmatch(text):
        readings = dict.fromkeys(get_args(DateOrder), _parse(text))
    return {order: reading for order, reading in readings.items() if reading}


def zone_of(value: Any) -> timedelta | str | None:
    """A date's offset from UTC; or the name of its zone, if that is not known; or None if it has neither."""
    if isinstance(value, datetime):
        return value.utcoffset()
    if not (isinstance(value, str) and (zone := _ZONE.search(value))):
        return None
    name, sign, hours, minutes = zone.groups()
    if sign and int(hours) < 24 and int(minutes or 0) < 60:
        return int(f"{sign}1") * timedelta(hours=int(hours), minutes=int(minutes or 0))
    return timedelta(hours=_ZONE_HOURS[name]) if name in _ZONE_HOURS else name or None


def currency_of(text: str) -> str | None:
    """The currency sign that a number is written with."""
    return next((sign for sign in text if sign in _CURRENCY_SIGNS), None)


def _parse(text: str, dayfirst: bool = False) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text).replace(tzinfo=None)
    with suppress(ValueError, OverflowError):
        parsed: datetime = parser.parse(text, default=datetime(2000, 1, 1), ignoretz=True, dayfirst=dayfirst)
        is_last_century = parsed.year > LAST_TWO_DIGIT_YEAR and str(parsed.year) not in text
        return parsed.replace(year=parsed.year - 100) if is_last_century else parsed
    return None


class Spellings:
    """Each column's spelling: what the user's settings say, or else what its unambiguous cells show."""

    def __init__(self, sample: Sequence[Mapping[str, Any]], settings: Spelling) -> None:
        self._sample, self._settings = sample, settings
        self._by_column: dict[str, Spelling] = {}

    def of(self, column: str) -> Spelling:
        if column not in self._by_column:
            texts = self._texts(column)
            numbers = list(map(numbers_in, texts))
            decimal = _consensus(numbers)
            if not decimal and any(map(is_ambiguous, numbers)):
                decimal = self._table_decimal()
            self._by_column[column] = self._settings.or_else(Spelling(decimal, _date_order(map(dates_in, texts))))
        return self._by_column[column]

    def _table_decimal(self) -> DecimalMark | None:
        columns = (list(map(numbers_in, self._texts(name))) for name in {name for row in self._sample for name in row})
        numeric = (column for column in columns if sum(map(bool, column)) > len(column) / 2)
        return _consensus(readings for column in numeric for readings in column)

    def _texts(self, column: str) -> set[str]:
        return {cell for row in self._sample if isinstance(cell := row.get(column), str) and cell.strip()}


def _date_order(column: Iterable[dict[DateOrder, datetime]]) -> DateOrder | None:
    """Infer a column's date order. For dates like 25-12-31, the year is the end with fewer distinct values."""
    dates = [readings for readings in column if readings and (len(readings) < 3 or is_ambiguous(readings))]
    year_last = [{order: readings[order] for order in readings if order != "year_first"} for readings in dates]
    if dates and all("year_first" in readings for readings in dates):
        if not all(year_last):
            return "year_first"
        first_count = len({readings["year_first"].year for readings in dates})
        last_count = len({reading.year for readings in year_last for reading in readings.values()})
        if len(dates) < MIN_DATES_TO_FIND_YEAR or max(first_count, last_count) < 2 * min(first_count, last_count):
            return None
        if first_count < last_count:
            return "year_first"
    return _consensus(year_last)


def _consensus(column: Iterable[Mapping[Key, Any]]) -> Key | None:
    """The mark or order that all cells with a single reading agree on."""
    keys = {next(iter(readings)) for readings in column if len(readings) == 1}
    return keys.pop() if len(keys) == 1 else None
