"""Tells a column's type from its cells, and says why."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from regraft.core.errors import DataError
from regraft.data import cells
from regraft.data.spelling import currency_of, dates_in, numbers_in
from regraft.tasks.tables.columns.images import are_names, are_pictures
from regraft.tasks.tables.columns.types import SEPARATORS, TRUTHS, TypeName, is_missing_word, label

SAMPLE = 2000
NEARLY_ALL = 0.8  # The rest are then mistakes to point out, not a reason to take numbers for categories.
FEW_CLASSES, FEW_CODES = 12, 50
ID_NAME = re.compile(
    r"(?i:(\A|[\W_])(id|uuid|guid|key|code|zip|zipcode|postcode|sku)\Z|\Aindex\Z)|[a-z]I[dD]\Z|\AUnnamed: |\A\Z"
)
COUNTER_NAME = re.compile(
    r"(?i)\A(row|record|serial|s[lr]?[\W_](?=no))?[\W_]*(idx|index|no|nr|num|number|#)?\.?\Z|\w{3}-?(nr|nummer)\.?\Z"
)
FILE_NAME = re.compile(
    r"(?i)[^\n]{1,300}\.(wav|mp3|flac|ogg|opus|m4a|aac|aiff?|wma|midi?|mp4|mov|avi|mkv|webm|wmv|mpe?g|m4v|"
    r"pdf|docx?|pptx?|xlsx?|odt|rtf|epub|txt|npy|npz|dcm|nii(\.gz)?|heic|avif|svg)\s*"
)
DATE_NAME = re.compile(r"(?i:(\A|[\W_])(date|day|datum|fecha|dob|timestamp)([\W_]|\Z)|[ _](at|on)\Z)|[a-z]Date\Z")
CJK = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{2}")


class Guess(NamedTuple):
    type: TypeName | None  # None for a column that is better left out.
    reason: str


def guess_type(
    name: str, column: Sequence[Any], target: bool, folder: Path | None = None, is_listed: bool = False
) -> Guess:
    """A column that `is_listed` among the inputs is never taken for an id."""
    present = [cell for cell in column if not cells.is_blank(cell)]
    if not present:
        return Guess(None, "every cell is empty")
    if not target and are_pictures(present[:: max(1, len(present) // 20)], folder):
        return Guess("image", "pictures")
    if not target:
        _refuse_files(name, present[:SAMPLE], folder)
    sample = [cells.parse_collection(cell) for cell in present[:: max(1, len(present) // SAMPLE)]]
    solid = [cell for cell in sample if not is_missing_word(cell)]
    names = {label(cell) for cell in present}
    counted = f"{len(names):,} distinct in {len(present):,} cells"
    unique = len(present) >= 10 and len(names) >= 0.98 * len(present)
    may_be_id = unique and not (target or is_listed)

    def mostly(test: Callable[[Any], Any]) -> bool:
        return bool(solid) and fmean(bool(test(cell)) for cell in solid) >= NEARLY_ALL

    if mostly(_is_vector):
        return Guess("vector", "lists of numbers")
    if mostly(lambda cell: isinstance(cell, list | tuple | set)):
        return Guess("set", "lists of labels")
    truths = {name.lower() for name in names if not is_missing_word(name)}
    if _are_truths(truths):
        return Guess("binary", " and ".join(sorted(truths)))
    if mostly(dates_in):
        return Guess("date", "dates")
    if not target and DATE_NAME.search(name) and mostly(lambda cell: cells.is_serial_date(cell) or dates_in(cell)):
        return Guess("date", "a spreadsheet's serial dates")
    padded = [name for name in names if re.fullmatch(r"0\d+", name)]
    codes = padded and (len(padded) > len(names) / 20 or len(set(map(len, names))) == 1 < len(padded[0]) - 1)
    if mostly(_is_number) and not codes:
        if _are_codes(solid):
            return Guess("category", f"whole numbers and short codes, {counted}")
        _refuse_ambiguous_numbers(name, [cell.strip() for cell in solid if isinstance(cell, str) and _is_number(cell)])
        return _guess_number(name, names, len(present), counted, may_be_id, target)
    texts = [label(cell) for cell in sample]
    words = fmean(map(count_words, texts))
    if may_be_id and words < 1.5 and (ID_NAME.search(name) or COUNTER_NAME.search(name) or _are_serials(texts)):
        return Guess(None, f"an id: codes, {counted}")
    if _are_sets(texts):
        return Guess("set", "a few labels in each cell, between separators")
    repeated = len(names) <= len(present) / 2
    if (repeated and (target or words < 5)) or (words < 1.5 and not unique):
        return Guess("category", f"repeated values, {counted}")
    return Guess("text", f"{words:.0f} words a cell, {counted}")


def count_words(text: str) -> int:
    return len(text.split()) + len(CJK.findall(text))


def _refuse_files(name: str, sample: Sequence[Any], folder: Path | None) -> None:
    mend = f"Leave it out with data.unused={name}, or read the names themselves with types.{name}=text."
    if folder and are_names(sample):
        where = f"but they are not under {folder.resolve()}"
        raise DataError(f"{name!r} names pictures, such as {sample[0]!r:.80}, {where}. {mend}")
    files = [cell for cell in sample if isinstance(cell, bytes) or FILE_NAME.fullmatch(str(cell))]
    if len(files) >= NEARLY_ALL * len(sample):
        raise DataError(f"{name!r} holds files that a table model cannot read, such as {files[0]!r:.80}. {mend}")


def _refuse_ambiguous_numbers(name: str, texts: list[str]) -> None:
    """Numbers in several units, and versions or codes that only look like numbers."""
    signs = {sign for text in texts if (sign := currency_of(text))}
    if len(signs) > 1:
        raise DataError(
            f"{name!r} has amounts in {' and '.join(sorted(signs))}. Convert them to one currency, "
            f"or set types.{name}=number to read them without their signs."
        )
    percent = next((text for text in texts if text.endswith("%")), None)
    bare = (text for text in texts if not text.endswith("%") and min(map(abs, numbers_in(text).values())) > 1)
    if percent and (plain := next(bare, None)):
        raise DataError(
            f"{name!r} has both {percent} and {plain}. Write them all as percentages, "
            f"or set types.{name}=number to read 50% as 0.5 and 50 as 50."
        )
    decimals = {text for text in texts if re.fullmatch(r"\d+\.\d+", text)}
    if len(set(texts)) <= min(FEW_CODES, len(texts) / 2):
        for text in sorted(decimals):
            if f"{text}0" in decimals:
                raise DataError(
                    f"{name!r} has both {text} and {text}0. If they are different codes or versions, "
                    f"set types.{name}=category. If they are one number, set types.{name}=number."
                )


def _are_truths(words: set[str]) -> bool:
    """`y` and `yes` are one truth. But `T`, `F` and `N` are three codes, and so are `0`, `1` and `N`."""
    if not words <= TRUTHS.keys() or len({TRUTHS[word] for word in words}) != 2:
        return False
    initials = {word[0] for word in words if len(word) > 1}
    return len(words) == 2 or not any(len(word) == 1 and word.isalpha() for word in words - initials)


def _are_codes(column: Sequence[Any]) -> bool:
    """A few whole numbers among short codes, such as A or 5+. One such cell alone is more likely a slip."""
    labels = list(map(label, column))
    others = [text for text in labels if not re.fullmatch("[0-9]+", text)]
    return (
        sum(not _is_number(text) for text in others) > 1
        and all(len(part) <= 3 and not re.search(r"\d[.,]\d", part) for text in others for part in text.split())
        and len(set(labels)) <= min(FEW_CODES, len(labels) / 2)
    )


def _are_serials(texts: list[str]) -> bool:
    """Numbers behind one prefix, such as A-00031, or hashes. 12kg and a molecule's formula are neither."""
    prefixes = {numbered and numbered[1] for text in texts for numbered in [re.fullmatch(r"(\D*)\d[\d-]*", text)]}
    hashes = all(re.fullmatch(r"[0-9a-fA-F-]{16,}", text) for text in texts)
    return hashes or (len(prefixes) == 1 and None not in prefixes)


def _guess_number(name: str, names: set[str], size: int, counted: str, may_be_id: bool, target: bool) -> Guess:
    whole = [int(text) for text in names if re.fullmatch(r"-?[0-9]{1,18}", text)]
    if len(whole) < sum(not is_missing_word(text) for text in names):
        return Guess("number", "numbers")
    if target:
        few = len(whole) <= min(FEW_CLASSES, size / 2)
        return Guess("category", f"{len(whole)} whole numbers") if few else Guess("number", "numbers")
    # Doses or days may also run 1, 2, 3, so only its name tells that a count is an id.
    if may_be_id and (ID_NAME.search(name) or (COUNTER_NAME.search(name) and np.ptp(whole) == len(whole) - 1)):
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
