"""Numbers and dates as people write them. What one cell leaves open, the rest of its column may settle."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any, Literal, NamedTuple, get_args

from dateutil import parser

DecimalMark = Literal["point", "comma"]
DateOrder = Literal["day_first", "month_first", "year_first"]

LAST_TWO_DIGIT_YEAR = 2049
LONGEST = 64  # No number or date has more characters.
FEWEST_TO_TELL_YEARS = 20
_SIGNS = "".join(sign for sign in map(chr, range(0x2100)) if unicodedata.category(sign) == "Sc") + "\uffe5"
_CODES = r"Rs\.?|kr\.?|zł|Kč|USD|EUR|GBP|INR|JPY|CNY|CHF|CAD|AUD"
_DRESSED = re.compile(
    rf"([+-]?)(?:[{_SIGNS}]|(?:R|US|A|C|HK|NZ)\$|Rs\.|(?:{_CODES}) )? ?([+-]?)([\d.,' ]*\d\.?)([eE][+-]?\d+)?"
    rf" ?([%{_SIGNS}]?|(?<= )(?:{_CODES}))",
    re.ASCII,
)
_DIGITS: dict[DecimalMark, re.Pattern[str]] = {
    "point": re.compile(r"(\d+|[1-9]\d{0,2}(?:[,' ]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})?(?:\.(\d*))?"),
    "comma": re.compile(r"(\d+|[1-9]\d{0,2}(?:[.' ]\d{3})+)?(?:,(\d+))?"),
}
_PLAIN_SIGNS = str.maketrans("\u2212\u00a0\u202f\u2019", "-  '")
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
    """None where it is not known."""

    decimal: DecimalMark | None = None
    dates: DateOrder | None = None

    def over(self, other: "Spelling") -> "Spelling":
        return Spelling(self.decimal or other.decimal, self.dates or other.dates)


def numbers_in(text: str) -> dict[DecimalMark, float]:
    """The text's value under each decimal mark that it can be read with."""
    if len(text) > LONGEST:
        return {}
    text = text.translate(_PLAIN_SIGNS).strip()
    if owed := re.fullmatch(r"([^\d(+-]*)\(([^()+-]+)\)", text):  # As accountants write a negative.
        text = f"-{owed[1]}{owed[2]}"
    elif re.fullmatch(r"[\d.,]*\d-", text):  # As SAP does.
        text = f"-{text[:-1]}"
    dressed = _DRESSED.fullmatch(text)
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
    """The value's time of day and date, under each order that it can be read in. `zone_of` gives its zone."""
    found: dict[DateOrder, datetime | None] = {}
    text = value.strip() if isinstance(value, str) and len(value) <= LONGEST else ""
    if isinstance(value, date):
        found = dict.fromkeys(get_args(DateOrder), _parse(value.isoformat()))
    elif parts := _YEAR_LAST.fullmatch(text):
        first, mark, second, year = parts.groups()
        if int(second) <= 12 and ("." not in mark or len(year) == 4 or len(first + second) == 4):  # Not version 1.2.10.
            found["day_first"] = _parse(f"{first}/{second}/{text[parts.start(4) :]}", dayfirst=True)
        if int(first) <= 12 and "." not in mark:
            found["month_first"] = _parse(text)
        if short := _SHORT_YEAR_FIRST.fullmatch(text):
            found["year_first"] = _parse(f"{20 if 2000 + int(short[1]) <= LAST_TWO_DIGIT_YEAR else 19}{text}")
    elif _YEAR_FIRST.fullmatch(text) or _NAMED_MONTH.fullmatch(text):
        found = dict.fromkeys(get_args(DateOrder), _parse(text))
    return {order: moment for order, moment in found.items() if moment}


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
    return next((sign for sign in text if sign in _SIGNS), None)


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
            own = Spelling(_agreed(numbers), _date_order(list(map(dates_in, texts))))
            if not own.decimal and any(len(set(readings.values())) > 1 for readings in numbers):
                own = own._replace(decimal=self._table_decimal())
            self._known[column] = self._given.over(own)
        return self._known[column]

    def _table_decimal(self) -> DecimalMark | None:
        columns = (list(map(numbers_in, self._texts(name))) for name in {name for row in self._sample for name in row})
        numeric = (column for column in columns if sum(map(bool, column)) > len(column) / 2)
        agreed: DecimalMark | None = _agreed(readings for column in numeric for readings in column)
        return agreed

    def _texts(self, column: str) -> set[str]:
        return {cell for row in self._sample if isinstance(cell := row.get(column), str) and cell.strip()}


def _date_order(readings: list[dict[DateOrder, datetime]]) -> DateOrder | None:
    """25-12-31 may begin or end with its year. Many dates tell which, as they have fewer years than days."""
    doubtful = [own for own in readings if own and not (len(own) == 3 and len({*own.values()}) == 1)]
    year_last = [{order: own[order] for order in own if order != "year_first"} for own in doubtful]
    if doubtful and all("year_first" in own for own in doubtful):
        if not all(year_last):
            return "year_first"
        first = len({own["year_first"].year for own in doubtful})
        last = len({moment.year for own in year_last for moment in own.values()})
        if len(doubtful) < FEWEST_TO_TELL_YEARS or max(first, last) < 2 * min(first, last):
            return None
        if first < last:
            return "year_first"
    agreed: DateOrder | None = _agreed(year_last)
    return agreed


def _agreed(readings: Iterable[Mapping[Any, Any]]) -> Any:
    shown = {next(iter(options)) for options in readings if len(options) == 1}
    return shown.pop() if len(shown) == 1 else None
