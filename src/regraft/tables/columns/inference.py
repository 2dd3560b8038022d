"""Tells a column's type from its cells, and says why."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from regraft.io import cells
from regraft.io.spelling import dates_in, numbers_in
from regraft.progress import log
from regraft.tables.columns.pictures import are_names, are_pictures
from regraft.tables.columns.types import SEPARATORS, TRUTHS, TypeName, is_missing_word, label

SAMPLE = 2000
NEARLY_ALL = 0.8  # The rest are then mistakes to point out, not a reason to take numbers for categories.
FEW_CLASSES = 12
ID_NAME = re.compile(
    r"(?i:(\A|[\W_])(id|uuid|guid|key|code|zip|zipcode|postcode|sku)\Z|\Aindex\Z)|[a-z]I[dD]\Z|\AUnnamed: |\A\Z"
)
DATE_NAME = re.compile(r"(?i:(\A|[\W_])(date|day|datum|fecha|dob|timestamp)([\W_]|\Z)|[ _](at|on)\Z)|[a-z]Date\Z")
CJK = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{2}")


class Guess(NamedTuple):
    type: TypeName | None  # None for a column that is better left out.
    reason: str


def guess_type(name: str, column: Sequence[Any], target: bool, folder: Path | None = None) -> Guess:
    present = [cell for cell in column if not cells.is_blank(cell)]
    if not present:
        return Guess(None, "every cell is empty")
    if not target and are_pictures(present[:: max(1, len(present) // 20)], folder):
        return Guess("image", "pictures")
    if not target and folder and are_names(present[:SAMPLE]):
        log.warning("%r names pictures, such as %.80r, but they are not under %s.", name, present[0], folder.resolve())
    sample = [cells.structured(cell) for cell in present[:: max(1, len(present) // SAMPLE)]]
    solid = [cell for cell in sample if not is_missing_word(cell)]
    names = {label(cell) for cell in present}
    counted = f"{len(names):,} distinct in {len(present):,} cells"
    unique = len(present) >= 10 and len(names) >= 0.98 * len(present)

    def mostly(test: Callable[[Any], Any]) -> bool:
        return bool(solid) and fmean(bool(test(cell)) for cell in solid) >= NEARLY_ALL

    if mostly(_is_vector):
        return Guess("vector", "lists of numbers")
    if mostly(lambda cell: isinstance(cell, list | tuple | set)):
        return Guess("set", "lists of labels")
    truths = {name.lower() for name in names if not is_missing_word(name)}
    if truths <= TRUTHS.keys() and len({TRUTHS[word] for word in truths}) == 2:
        return Guess("binary", " and ".join(sorted(truths)))
    if mostly(dates_in):
        return Guess("date", "dates")
    if not target and DATE_NAME.search(name) and mostly(lambda cell: cells.is_serial_date(cell) or dates_in(cell)):
        return Guess("date", "a spreadsheet's serial dates")
    padded = [name for name in names if re.fullmatch(r"0\d+", name)]
    codes = padded and (len(padded) > len(names) / 20 or len(set(map(len, names))) == 1 < len(padded[0]) - 1)
    if mostly(_is_number) and not codes:
        return _guess_number(name, names, len(present), counted, unique, target)
    texts = [label(cell) for cell in sample]
    words = fmean(len(text.split()) + len(CJK.findall(text)) for text in texts)
    if unique and words < 1.5 and not target and (ID_NAME.search(name) or mostly(lambda c: re.search(r"\d", str(c)))):
        return Guess(None, f"an id: codes, {counted}")
    if _are_sets(texts):
        return Guess("set", "a few labels in each cell, between separators")
    repeated = len(names) <= len(present) / 2
    if (repeated and (target or words < 5)) or (words < 1.5 and not unique):
        return Guess("category", f"repeated values, {counted}")
    return Guess("text", f"{words:.0f} words a cell, {counted}")


def _guess_number(name: str, names: set[str], size: int, counted: str, unique: bool, target: bool) -> Guess:
    whole = [int(text) for text in names if re.fullmatch(r"-?[0-9]{1,18}", text)]
    if len(whole) < sum(not is_missing_word(text) for text in names):
        return Guess("number", "numbers")
    if target:
        few = len(whole) <= min(FEW_CLASSES, size / 2)
        return Guess("category", f"{len(whole)} whole numbers") if few else Guess("number", "numbers")
    # A running count is an id, unless it counts years.
    if unique and (ID_NAME.search(name) or (np.ptp(whole) == len(whole) - 1 and not 1900 <= min(whole) <= 2050)):
        return Guess(None, f"an id: whole numbers, {counted}")
    if ID_NAME.search(name):
        return Guess("category", f"whole numbers under the name of a code, {counted}")
    return Guess("number", "numbers")


def _is_number(cell: Any) -> bool:
    return (
        bool(numbers_in(cell)) if isinstance(cell, str) else hasattr(cell, "__float__") and not isinstance(cell, bool)
    )


def _is_vector(cell: Any) -> bool:
    if isinstance(cell, str) and not _is_number(cell):
        cell = re.split(r"[\s,]+", cell.strip("[] ")) if cell.startswith("[") or "." in cell else None
    return isinstance(cell, list | tuple) and len(cell) > 1 and all(map(_is_number, cell))


def is_numeric(column: Sequence[Any]) -> bool:
    solid = [cell for cell in column if not (cells.is_blank(cell) or is_missing_word(cell))]
    return bool(solid) and all(map(_is_number, set(map(str, solid))))


def _are_sets(texts: list[str]) -> bool:
    """Short parts from a small stock, in varying number. "Paris, France" always has two, and is one value."""
    rows = [[part.strip() for part in SEPARATORS.split(text)] for text in texts]
    parts = [part for row in rows for part in row]
    stock = set(parts)
    return (
        fmean(len(row) > 1 for row in rows) >= 0.2
        and len(set(map(len, rows))) > 1
        and len(stock) <= min(len(set(texts)), len(parts) / 4)
        and fmean(len(part.split()) for part in stock) <= 3
    )
