"""How a column's labels are written: between which separators, in which cases, and with which words for missing."""

from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

from regraft.io.cells import BadRow
from regraft.progress import log
from regraft.tables.columns.inference import is_numeric
from regraft.tables.columns.types import SEPARATORS, Category, Labelled, Set

ALWAYS_MISSING = ("nan", "null", "n/a", "#n/a", "<na>")
VERBATIM = "data.verbatim=true keeps labels as they are written."


def note_habits(column: Labelled, cells: list[Any], verbatim: bool) -> None:
    if isinstance(column, Category) and is_numeric(cells):
        column.holds_text = False
    texts = [cell for cell in cells if isinstance(cell, str) and cell]
    if isinstance(column, Set) and texts and not (column.separator or any(map(SEPARATORS.search, texts))):
        column.separator = " "
    if verbatim or not column.holds_text:
        return
    counts = Counter[str]()
    for cell in cells:
        with suppress(BadRow):  # It is reported with its row, when the table is read.
            value = column.read(cell)
            counts.update(value if isinstance(value, list) else [value] * (value is not None))
    others = [name for name in counts if name.lower() not in (*ALWAYS_MISSING, "none", "na")]
    kept = {name.lower() for name in counts if name.lower() in ("none", "na") and _is_like(name, others)}
    column.missing_words = [word for word in (*ALWAYS_MISSING, "none", "na") if word not in kept]
    forms = defaultdict(list)
    for name, _ in counts.most_common():
        forms[name.casefold() if name.lower() not in column.missing_words else None].append(name)
    if missing := forms.pop(None, []):
        total = sum(counts[name] for name in missing)
        log.warning("In %r, %s mean missing (%d cells). %s", column.name, _listed(missing), total, VERBATIM)
    # If nothing else tells the labels apart, their case does.
    column.merged = {str(key): own[0] for key, own in forms.items() if own[1:] and len(forms) > 1}
    if column.merged:
        shown = "; ".join(_listed(forms[key]) for key in list(column.merged)[:3])
        log.warning("In %r, labels that differ only in case are one, such as %s. %s", column.name, shown, VERBATIM)


def _is_like(word: str, others: list[str]) -> bool:
    """`None` is a class beside `Mild` and `Severe`, and `NA` is one beside `EU`."""

    def style(name: str) -> tuple[bool, ...]:
        return name[0].isupper(), len(word) == 2 and len(name) == 2 and name.isupper()

    return 2 * sum(style(name) == style(word) for name in others) > len(others) or not others


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
