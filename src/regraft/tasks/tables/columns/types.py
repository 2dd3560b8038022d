"""The types of column. Each reads a cell, is fitted to the training rows, and is saved as JSON."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta, timezone
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from scipy import sparse

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.data import cells
from regraft.data.cells import BadRow
from regraft.data.spelling import Spelling, currency_of, zone_of
from regraft.tasks.tables.columns.images import Picture, read_picture
from regraft.tasks.tables.columns.ngrams import Ngrams, count_matrix
from regraft.tasks.tables.columns.outliers import outliers
from regraft.tasks.tables.columns.ramps import ramp_edges, ramps

TypeName = Literal["number", "binary", "category", "set", "date", "vector", "text", "image"]
Floats = NDArray[np.float32]

# These mean "missing" where a cell cannot be text. A category has its own list, and a text has none.
MISSING_WORDS = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
TRUTHS = dict.fromkeys(("true", "yes", "y", "t", "1", "ja", "wahr", "oui", "vrai", "sí", "sì"), True)
TRUTHS |= dict.fromkeys(("false", "no", "n", "f", "0", "nein", "falsch", "non", "faux"), False)
SEPARATORS = re.compile(r"[,;|]")
MOST_VALUES = 10_000
FARTHEST = 100.0  # In deviations. One wild cell must not overflow a network.
OUTLIER_GAP = 10.0
RAMP_HEIGHT = 0.7  # In deviations.
FAR = 5  # A value is pointed out if it lies so many times as far from the mean as any in training.


class Features(NamedTuple):
    """A column's rows as numbers. Either part may have no width."""

    dense: Floats  # [rows, numbers]
    counts: sparse.csr_array  # [rows, vocabulary], to be embedded

    def take(self, rows: Sequence[int]) -> "Features":
        return Features(self.dense[rows], self.counts[rows] if self.counts.shape[1] else _nothing(len(rows)))


class Column(BaseModel, ABC):
    """A value is what `read` makes of a cell: a JSON value, and None where the cell is missing."""

    name: str
    type: TypeName
    reason: str = ""
    holds_text: bool = False  # If not, NA and its like mean missing.
    spelling: Spelling = Spelling()  # The training table's, for later ones that leave it open.
    fill: Any = None  # The value that stands for a missing one.
    is_restored: bool = Field(False, exclude=True)  # From a saved model, and so fitted already.

    def read(self, cell: Any, spelling: Spelling | None = None, folder: Path | None = None) -> Any:
        """`folder` is where the cell's paths begin. Without one, no file is opened."""
        if cells.is_blank(cell) or (not self.holds_text and is_missing_word(cell)):
            return self.fill
        if isinstance(cell, dict):
            raise BadRow(f"{self.name!r} holds an object, not a value. From pandas, write JSON with orient='records'")
        return self._read(cell, spelling.or_else(self.spelling) if spelling else self.spelling)

    @abstractmethod
    def _read(self, cell: Any, spelling: Spelling) -> Any: ...

    def fit(self, values: list[Any], target: bool) -> None:
        """`values` are those of the training rows that are not missing."""

    @abstractmethod
    def features(self, values: Sequence[Any]) -> Features: ...

    def count_far(self, values: Sequence[Any]) -> int:
        """How many lie far beyond the training rows."""
        return 0


class Standardised(Column):
    """A column of one or more numbers a row, with a flag for missing."""

    mean: list[float] = []
    deviation: list[float] = []
    reach: float | None = None  # The most deviations that a training row lay from the mean.
    bounds: tuple[float, float] = (-FARTHEST, FARTHEST)  # Of its features. Narrower on a side that had outliers.
    outlier_gap: float | None = Field(OUTLIER_GAP, exclude=True)  # None to fit on all values.

    def fit(self, values: list[Any], target: bool) -> None:
        """An outlier would leave the other values no spread, so the scale is theirs, and it lies just beyond them."""
        numbers = np.array([self._numbers(value) for value in values], np.float64)
        with np.errstate(all="ignore"):
            wild = self.outliers(values, self.outlier_gap) if self.outlier_gap else np.zeros(len(values), bool)
            self.mean, self.deviation = numbers[~wild].mean(0).tolist(), self._deviations(numbers[~wild])
        if not (np.isfinite([self.mean, self.deviation]).all() and all(self.deviation)):
            raise DataError(f"The numbers of {self.name!r} are too large or too small to be squared. Rescale them.")
        scaled = self._measured(self.standardised(values))
        self.reach = float(np.abs(scaled[~wild]).max())
        if wild.any() and not target:
            low, high = float(scaled[~wild].min()) - 1, float(scaled[~wild].max()) + 1
            self.bounds = (low if scaled.min() < low else -FARTHEST, high if scaled.max() > high else FARTHEST)
            message = "%d values of %r, such as %.60s, lie vastly beyond the others. They count as just beyond them."
            log.warning(message, wild.sum(), self.name, values[wild.argmax()])

    def outliers(self, values: list[Any], gap: float) -> NDArray[np.bool_]:
        return outliers(self._measured(np.array([self._numbers(value) for value in values], np.float64)), gap)

    def _deviations(self, numbers: NDArray[np.float64]) -> list[float]:
        return list(map(float, np.where(np.ptp(numbers, 0) > 0, numbers.std(0), 1)))

    def _measured(self, numbers: NDArray[Any]) -> NDArray[Any]:
        """A view of the numbers that can lie far out, which a date's place in the calendar cannot."""
        return numbers[:, :1]

    def count_far(self, values: Sequence[Any]) -> int:
        reach = 10 if self.reach is None else max(self.reach, 1)  # The first release kept none.
        return int((np.abs(self.standardised(values)).max(1, initial=0) > FAR * reach).sum())

    def standardised(self, values: Sequence[Any]) -> Floats:
        numbers = np.array([self.mean if value is None else self._numbers(value) for value in values], np.float64)
        with np.errstate(over="ignore"):
            scaled = (numbers.reshape(len(values), len(self.mean)) - self.mean) / self.deviation
        return np.asarray(scaled.clip(-1e30, 1e30), np.float32)

    def restored(self, standardised: Floats) -> NDArray[np.float64]:
        return np.asarray(standardised.astype(np.float64) * self.deviation + self.mean)

    def features(self, values: Sequence[Any]) -> Features:
        missing = np.array([value is None for value in values], np.float32)
        numbers = self.standardised(values).clip(-FARTHEST, FARTHEST)
        self._measured(numbers).clip(*self.bounds, out=self._measured(numbers))
        return Features(np.column_stack([numbers, missing]), _nothing(len(values)))

    def _numbers(self, value: Any) -> list[float]:
        return [value]


class Number(Standardised):
    type: Literal["number"] = "number"
    edges: list[float] = []  # Of its ramps, standardised.
    currency: str | None = None  # The one sign that the training table's amounts had.

    def _read(self, cell: Any, spelling: Spelling) -> float:
        if self.currency and isinstance(cell, str) and currency_of(cell) not in (None, self.currency):
            raise BadRow(f"{self.name!r} is {cell!r:.40}, and the model was trained on amounts in {self.currency}")
        return cells.number(cell, repr(self.name), spelling)

    def fit_ramps(self, values: list[Any], count: int) -> None:
        numbers = self.standardised(values)
        self.edges = ramp_edges(numbers.clip(*self.bounds), count).tolist()

    def features(self, values: Sequence[Any]) -> Features:
        own, edges = super().features(values), np.array(self.edges, np.float32)
        return own._replace(dense=np.hstack([own.dense, RAMP_HEIGHT * ramps(own.dense[:, :1], edges)]))


class Date(Standardised):
    type: Literal["date"] = "date"
    zoned: bool = True  # Whether offsets from UTC are kept.

    def _read(self, cell: Any, spelling: Spelling) -> str:
        moment = cells.timestamp(cell, repr(self.name), spelling)
        if self.zoned and isinstance(offset := zone_of(cell), timedelta):
            moment = moment.replace(tzinfo=timezone(offset))
        return moment.isoformat()

    def _numbers(self, value: str) -> list[float]:
        """Days since the year 1 in UTC; the local place in the year, month and day, each on a circle; the weekday."""
        moment = datetime.fromisoformat(value)
        turns = [moment.timetuple().tm_yday / 366, moment.day / 31, (moment.hour + moment.minute / 60) / 24]
        circles = [float(f(2 * np.pi * turn)) for turn in turns for f in (np.sin, np.cos)]
        days = moment.toordinal() + turns[2] - (moment.utcoffset() or timedelta()) / timedelta(days=1)
        return [days, *circles, *(float(moment.weekday() == day) for day in range(7))]

    def fit(self, values: list[Any], target: bool) -> None:
        super().fit(values, target)
        self.deviation[1:] = [1.0] * len(self.deviation[1:])  # A short range must not magnify the calendar's parts.


class Vector(Standardised):
    type: Literal["vector"] = "vector"
    size: int = 0  # That of the first cell read.

    def _read(self, cell: Any, spelling: Spelling) -> list[float]:
        items = re.split(r"[\s,;]+", cell.strip().strip("[]()").strip()) if isinstance(cell, str) else cell
        if not isinstance(items, list | tuple) or not items or len(items) != (self.size or len(items)):
            raise BadRow(f"{self.name!r} must be a list of {self.size or 'some'} numbers, not {cell!r:.60}")
        numbers = [cells.number(item, f"each item of {self.name!r}") for item in items]
        self.size = len(numbers)
        return numbers

    def _deviations(self, numbers: NDArray[np.float64]) -> list[float]:
        """One scale for all its numbers, so that the vector keeps its geometry."""
        return [float(np.sqrt(numbers.var(0).mean())) or 1.0] * self.size

    def _measured(self, numbers: NDArray[Any]) -> NDArray[Any]:
        return numbers

    def _numbers(self, value: list[float]) -> list[float]:
        return value


class Binary(Column):
    type: Literal["binary"] = "binary"
    true_label: str | None = None
    spelled: dict[str, str] = {}  # How the training table wrote `true` and `false`.
    case_matters: bool = False  # Where nothing else tells the two labels apart.
    is_fitted_input: bool = Field(False, exclude=True)

    def _read(self, cell: Any, spelling: Spelling) -> bool | float:
        written = label(cell)
        truth = TRUTHS.get(written.lower().removesuffix(".0"))
        if self.true_label is not None:
            truth = written == self.true_label if self.case_matters else written.lower() == self.true_label.lower()
            if not truth and written.lower() != self.spelled.get("false", written).lower():
                truth = None
        if truth is None and self.is_fitted_input and self.spelled.get("true") == "1" and not self.true_label:
            return cells.number(cell, repr(self.name), spelling)  # A count, which happened to be 0 or 1 in training.
        if truth is None:
            known = " or ".join(self.spelled.values()) if self.true_label else "true or false, yes or no, or 1 or 0"
            raise BadRow(f"{self.name!r} must be {known}, not {cell!r:.60}")
        self.spelled.setdefault(str(truth).lower(), written)
        return truth

    def features(self, values: Sequence[Any]) -> Features:
        """Another number counts as the nearer of 0 and 1, as nothing was learned of what lies beyond them."""
        truths = [None if value is None else value >= 0.5 for value in values]
        states = np.array([[truth is state for state in (True, False, None)] for truth in truths], np.float32)
        return Features(states.reshape(-1, 3), _nothing(len(values)))

    def count_far(self, values: Sequence[Any]) -> int:
        return sum(isinstance(value, float) for value in values)

    def written(self, truth: bool) -> Any:
        text = self.spelled.get(str(truth).lower(), "true")
        if text.lower() in ("true", "false"):
            return truth
        return int(truth) if text[0] in "01" and not self.true_label else text


class Labelled(Column):
    holds_text: bool = True
    labels: list[str] = []  # Most frequent first.
    missing_words: list[str] = []
    merged: dict[str, str] | None = None  # Only in models of 366e225, which merged labels that differ in case.

    def usual_form(self, name: str) -> str:
        if self.merged is None or name in self.places:
            return name
        return self.merged.get(name.casefold()) or self._by_case.get(name.casefold(), name)

    @cached_property
    def _by_case(self) -> dict[str, str]:
        return {name.casefold(): name for name in self.labels}

    @cached_property
    def places(self) -> dict[str, int]:
        """A code is also found without its leading zeros, which pandas drops when it reads a file."""
        bare = {str(int(name)): place for place, name in enumerate(self.labels) if re.fullmatch("0[0-9]{1,30}", name)}
        return bare | {name: place for place, name in enumerate(self.labels)}

    def _keep(self, seen: Iterable[str], target: bool) -> None:
        # An input's values that come only once are left to `unknown`, which would otherwise never be trained.
        self.labels = [name for name, count in Counter(seen).most_common(MOST_VALUES) if target or count > 1]

    def _features(self, rows: Iterable[Iterable[str] | None]) -> Features:
        unknown, missing = len(self.labels), len(self.labels) + 1
        places = [[missing] if row is None else {self.places.get(name, unknown) for name in row} for row in rows]
        return Features(np.empty((len(places), 0), np.float32), count_matrix(places, missing + 1))


class Category(Labelled):
    type: Literal["category"] = "category"

    def _read(self, cell: Any, spelling: Spelling) -> Any:
        return self.fill if (name := label(cell)).lower() in self.missing_words else self.usual_form(name)

    def fit(self, values: list[Any], target: bool) -> None:
        self._keep(values, target)

    def features(self, values: Sequence[Any]) -> Features:
        return self._features(None if value is None else [value] for value in values)

    @cached_property
    def written(self) -> list[Any]:
        """The labels as a table holds them: whole numbers if all of them are."""
        whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", name) for name in self.labels)
        return list(map(int, self.labels)) if whole else self.labels


class Set(Labelled):
    type: Literal["set"] = "set"
    separator: str | None = None  # None for commas, semicolons and bars alike; a space for any white space.

    def _read(self, cell: Any, spelling: Spelling) -> list[str]:
        items = cells.parse_collection(cells.Cell(cell) if isinstance(cell, str) else cell)
        if isinstance(items, str):
            items = SEPARATORS.split(items) if self.separator is None else items.split(self.separator.strip() or None)
        listed = items if isinstance(items, list | tuple | set) else [items]
        names = (label(item) for item in listed if not cells.is_blank(item))
        return sorted({self.usual_form(name) for name in names if name.lower() not in self.missing_words})

    def fit(self, values: list[Any], target: bool) -> None:
        self._keep(chain.from_iterable(values), target)

    def features(self, values: Sequence[Any]) -> Features:
        return self._features(values)


class Text(Column):
    """Its features here are the n-grams and a flag for missing. The model adds a backbone's vector."""

    type: Literal["text"] = "text"
    holds_text: bool = True
    ngrams: Ngrams = Ngrams()

    def _read(self, cell: Any, spelling: Spelling) -> str:
        return (label(cell) if isinstance(cell, bool | float) else str(cell)).replace("\r\n", "\n")

    def fit(self, values: list[Any], target: bool) -> None:
        self.ngrams.fit(values)

    def features(self, values: Sequence[Any]) -> Features:
        missing = np.array([value is None for value in values], np.float32)
        return Features(missing[:, None], self.ngrams.weights([value or "" for value in values]))


class Image(Column):
    """Its feature here is a flag for missing. The model adds a backbone's vector."""

    type: Literal["image"] = "image"

    def read(self, cell: Any, spelling: Spelling | None = None, folder: Path | None = None) -> Picture | None:
        return None if is_missing_word(cell) else read_picture(cell, repr(self.name), folder)

    def _read(self, cell: Any, spelling: Spelling) -> Picture | None:
        return self.read(cell)

    def features(self, values: Sequence[Any]) -> Features:
        return Features(np.array([value is None for value in values], np.float32)[:, None], _nothing(len(values)))


TYPES: dict[TypeName, type[Column]] = {
    kind.model_fields["type"].default: kind for kind in (Number, Binary, Category, Set, Date, Vector, Text, Image)
}


def restore_column(saved: dict[str, Any]) -> Column:
    # A date column that was saved without `zoned` drops offsets.
    return TYPES[saved["type"]].model_validate({"zoned": False, **saved, "is_restored": True})


def label(cell: Any) -> str:
    """One name for a value, whether a CSV file or a data frame held it: there, a blank turns 7 into 7.0."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    text = str(cell).strip()
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"\A(-?[0-9]+)\.0\Z", r"\1", text)


def is_missing_word(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower() in MISSING_WORDS


def _nothing(rows: int) -> sparse.csr_array:
    return sparse.csr_array((rows, 0), dtype=np.float32)
