"""How a column's labels are written: between which separators, and with which words for missing."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from regraft.core.progress import log
from regraft.data.cells import BadRow, is_blank
from regraft.data.spelling import currency_of
from regraft.tasks.tables.columns.inference import is_numeric
from regraft.tasks.tables.columns.types import SEPARATORS, Binary, Category, Column, Labelled, Number, Set, label

# Only programs write these, for a missing value. NA, N/A, None and null may all be classes.
NEVER_LABELS = {"NaN", "nan", "#N/A", "<NA>"}


def fit_spelling(column: Column, cells: list[Any]) -> None:
    """Labels stay as they are written: mW is not MW."""
    if isinstance(column, Binary) and column.true_label:
        written = {label(cell) for cell in cells if not is_blank(cell)}
        column.case_matters = len(written) == 2 and len({name.lower() for name in written}) == 1
    if isinstance(column, Number):
        signs = {sign for cell in cells if isinstance(cell, str) and (sign := currency_of(cell))}
        column.currency = signs.pop() if len(signs) == 1 else None
    if not isinstance(column, Labelled):
        return
    if isinstance(column, Category) and is_numeric(cells):
        column.holds_text = False
    texts = [cell for cell in cells if isinstance(cell, str) and cell]
    if isinstance(column, Set) and texts and not (column.separator or any(map(SEPARATORS.search, texts))):
        column.separator = " "
    forms = defaultdict(set)
    for cell in cells:
        with suppress(BadRow):  # It is reported with its row, when the table is read.
            if (value := column.read(cell)) is not None:
                for name in value if isinstance(value, list) else [value]:
                    forms[name.lower()].add(name)
    column.missing_words = sorted(word for word, names in forms.items() if names <= NEVER_LABELS)
    if alike := sorted(sorted(names) for names in forms.values() if len(names) > 1 and not names <= NEVER_LABELS):
        log.info("In %r, these are different labels: %s.", column.name, ", ".join(map(repr, alike[0])))
