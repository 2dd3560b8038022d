"""What a classifier predicts: one of some classes, several of them, or a number. It is inferred from the rows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

from regraft.core.errors import DataError
from regraft.data.cells import ensure_list, label_of
from regraft.data.shapes.labels import Label, LabelledRow

# transformers' names.
ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
SINGLE_LABEL: Final = "single_label_classification"
MULTI_LABEL: Final = "multi_label_classification"
REGRESSION: Final = "regression"
SEPARATOR = re.compile(r"\s*[,;|]\s*")
MAX_CODES = 20  # More distinct whole numbers than this, with gaps between them, may be amounts.
NOT_DESCRIPTIVE = {"class", "label", "category", "cluster", "group", "type", "true", "false", "yes", "no"}


@dataclass(frozen=True)
class LabelSet:
    problem_type: ProblemType
    classes: Sequence[Label]  # As the training rows spell them. For regression, the one output's name.
    multi_hot: bool = False  # Whether those rows had a zero or a one for each class.

    @property
    def names(self) -> list[str]:
        return list(map(str, self.classes))

    @cached_property
    def index_of(self) -> dict[str, int]:
        """Each class's index by its name. Where the names are not numbers, the index itself stands for it too."""
        by_name = {label_of(label): index for index, label in enumerate(self.classes)}
        has_numbers = any(name.lstrip("-").isdecimal() for name in by_name)
        return by_name if has_numbers else {str(index): index for index in range(len(self.classes))} | by_name

    def labels_of(self, row: LabelledRow) -> list[Any]:
        """The row's labels, from any of the forms that this problem type takes."""
        if self.problem_type != MULTI_LABEL:
            if isinstance(row.label, list) and len(row.label) != 1:
                raise DataError(f"The label {row.label!r:.60} is a list, and the model gives one label for each row.")
            return ensure_list(row.label)
        if isinstance(row.label, str) and label_of(row.label) not in self.index_of:
            return _split(row.label)
        # With two classes, [0, 1] may also be their indices.
        if _is_multi_hot(row.label, len(self.classes)) and (self.multi_hot or len(self.classes) > 2):
            return [label for label, is_set in zip(self.classes, ensure_list(row.label), strict=True) if is_set]
        return ensure_list(row.label)

    def indices(self, row: LabelledRow) -> list[int]:
        """The indices of the row's classes, with -1 for a label that is none of them."""
        return [self.index_of.get(label_of(label), -1) for label in self.labels_of(row)]

    def targets(self, rows: Iterable[LabelledRow]) -> NDArray[Any]:
        """Class indices [rows], booleans [rows, classes] or numbers [rows]."""
        if self.problem_type == REGRESSION:
            return np.array(list(map(_number_of, rows)))
        if self.problem_type == SINGLE_LABEL:
            return np.array([self.indices(row)[0] for row in rows])
        return np.array([np.isin(np.arange(len(self.classes)), self.indices(row)) for row in rows])

    def covers(self, other: "LabelSet") -> bool:
        """Whether a head for these labels also serves the `other`."""
        has_classes = set(map(label_of, other.classes)) <= set(map(label_of, self.classes))
        return self.problem_type == other.problem_type and (has_classes or self.problem_type == REGRESSION)

    def descriptions(self) -> list[str] | None:
        """The classes' names as texts, such as `card arrival`. None unless the words of most tell them apart."""
        texts = [re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower() for name in self.names]
        words = (re.findall(r"[a-z]{3,}|[^\x00-\x7f]+", text) for text in texts)
        distinct = {tuple(word for word in found if word not in NOT_DESCRIPTIVE) for found in words} - {()}
        return texts if len(distinct) > len(texts) / 2 else None


def infer_label_set(rows: Iterable[LabelledRow], problem_type: ProblemType | None = None) -> LabelSet:
    cells: dict[str, LabelledRow] = {}  # A row for each distinct cell.
    num_rows = 0
    for row in rows:
        cells.setdefault(repr(row.label), row._replace(content=f"{row.content!s:.40}", second=None))
        num_rows += 1
    distinct = list(cells.values())
    problem_type = problem_type or _problem_type(distinct, num_rows)
    if problem_type == REGRESSION:
        if len(set(map(_number_of, distinct))) < 2:
            raise DataError("Every row has the same label, so there is nothing to learn.")
        return LabelSet(REGRESSION, ["label"])
    width = len(ensure_list(distinct[0].label))
    if problem_type == MULTI_LABEL and all(_is_multi_hot(row.label, width) for row in distinct):
        return LabelSet(MULTI_LABEL, list(range(width)), multi_hot=True)
    spellings: dict[str, Label] = {}
    for row in distinct:
        for label in LabelSet(problem_type, ()).labels_of(row):
            spellings.setdefault(label_of(label), label)
    if len(spellings) < 2:
        raise DataError(f"A classifier needs two classes or more, and the rows have only {list(spellings.values())}.")
    order = sorted(spellings, key=lambda name: (int(name), "") if name.isdecimal() else (-1, name))
    return LabelSet(problem_type, [spellings[name] for name in order])


def _problem_type(distinct: list[LabelledRow], num_rows: int) -> ProblemType:
    if any(isinstance(row.label, list) for row in distinct):
        return MULTI_LABEL
    numbers = {row.number for row in distinct if row.number is not None}
    others = [row.label for row in distinct if row.number is None]
    has_fractions = not all(float(number).is_integer() for number in numbers)
    if has_fractions and len(numbers) > len(others):
        spellings: dict[float | None, str] = {}
        for row in (row for row in distinct if row.number is not None):
            if (first := spellings.setdefault(row.number, label_of(row.label))) != label_of(row.label):
                raise DataError(
                    f"The labels {first} and {row.label} are one number, or else two codes. Set "
                    f"model.problem_type={REGRESSION} or model.problem_type={SINGLE_LABEL}."
                )
        return REGRESSION
    if others:  # `billing, refund` is two labels if each also occurs alone.
        names = set(map(label_of, others))
        return (
            MULTI_LABEL if any(len(parts) > 1 and names >= set(parts) for parts in map(_split, names)) else SINGLE_LABEL
        )
    are_indices = min(numbers) in (0, 1) and max(numbers) <= len(numbers)
    if not are_indices and len(numbers) > min(MAX_CODES, max(2, num_rows / 2)):
        raise DataError(
            f"The labels are {len(numbers):,} whole numbers, from {min(numbers):g} to {max(numbers):g}. Set "
            f"model.problem_type={REGRESSION} if they are amounts, or model.problem_type={SINGLE_LABEL} if classes."
        )
    return SINGLE_LABEL


def _number_of(row: LabelledRow) -> float:
    if row.number is None:
        raise DataError(
            f"The label {row.label!r:.60} is not a number, and model.problem_type is {REGRESSION}. "
            f"Its row begins: {row.content!s:.40}"
        )
    return row.number


def _split(cell: str) -> list[str]:
    return list(filter(None, SEPARATOR.split(cell)))


def _is_multi_hot(label: Any, width: int) -> bool:
    return isinstance(label, list) and len(label) == width > 1 and set(label) <= {0, 1}
