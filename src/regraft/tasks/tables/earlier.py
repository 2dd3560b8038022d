"""What only a run of 21392f7 or 366e225 needs. It stored no splits, so it reads and divides its rows as they did."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.core.files import read_json
from regraft.core.run_files import RECORD
from regraft.data.cells import is_blank
from regraft.data.splits.stored import Splits
from regraft.tasks.tables import splitting
from regraft.tasks.tables.columns.inference import Guess
from regraft.tasks.tables.columns.label_spelling import fit_separators, labels_in
from regraft.tasks.tables.columns.types import Column, Date, Labelled, Standardised, label
from regraft.tasks.tables.reading import GROUP, TIME
from regraft.tasks.tables.splitting import HELD_OUT, TRAINED, Units, Values

ALWAYS_MISSING = ("nan", "null", "n/a", "#n/a", "<na>")


class EarlierRun:
    def __init__(self, output: str, splits: Splits) -> None:
        recipe = read_json(Path(output, RECORD).expanduser())["recipe"]
        self.is_first_release = splits.release == "21392f7"
        self.types = {f["name"]: f["type"] for f in (*recipe["input_features"], *recipe["output_features"])}
        # The setting `data.verbatim` leaves the record when the run goes on, so it is stored beside the splits.
        [self.verbatim] = splits.get("verbatim", 1, lambda: [recipe["data"].get("verbatim", True)])

    def guess(self, name: str, cells: list[Any]) -> Guess | None:
        """None for a column that the run cannot have had."""
        if name in self.types:
            return Guess(self.types[name], "as when the run began")
        labels = [label(cell) for cell in cells if not is_blank(cell)]
        return Guess(None, "as when the run began") if len(set(labels)) >= 0.98 * len(labels) else None

    def fit_spelling(self, column: Column, cells: list[Any]) -> None:
        """366e225 merged labels that differ in case, and took more words for missing."""
        if isinstance(column, Standardised):
            column.outlier_gap = None
        if isinstance(column, Date):
            column.zoned = False
        if not isinstance(column, Labelled):
            return
        fit_separators(column, cells)
        if self.verbatim or not column.holds_text:
            return
        counts = Counter(labels_in(column, cells))
        others = [name for name in counts if name.lower() not in (*ALWAYS_MISSING, "none", "na")]
        kept = {name.lower() for name in counts if name.lower() in ("none", "na") and _is_styled_like(name, others)}
        column.missing_words = [word for word in (*ALWAYS_MISSING, "none", "na") if word not in kept]
        forms = defaultdict(list)
        for name, _ in counts.most_common():
            if name.lower() not in column.missing_words:
                forms[name.casefold()].append(name)
        column.merged = {key: names[0] for key, names in forms.items() if len(names) > 1 and len(forms) > 1}

    def hold_out(self, rows: Values, target: Column, share: float, seed: int) -> NDArray[np.int64]:
        random, sides = np.random.default_rng([seed, len(rows)]), np.full(len(rows), TRAINED)
        stride = 10 if self.is_first_release else 1 / share  # That of 366e225 can fall just short of 10.
        if GROUP in rows[0] or TIME in rows[0]:
            sides[splitting.last_of(_units(rows, random), share * len(rows), TIME in rows[0])] = HELD_OUT
        elif len(rows) >= stride:
            singles = [[place] for place in range(len(rows))]
            order = np.ravel(splitting.stratified(rows, singles, target, random))
            places = (random.integers(int(stride)) + np.arange(len(rows)) * stride + 1e-6).astype(int)
            sides[order[places[places < len(rows)]]] = HELD_OUT
            sides[splitting.sole_examples(rows, singles, target)] = TRAINED
        return sides

    def folds(self, rows: Values, target: Column, count: int, seed: int) -> NDArray[np.int64]:
        random, singles = np.random.default_rng([seed, len(rows)]), [[place] for place in range(len(rows))]
        if TIME in rows[0]:
            found = splitting.stretches(_units(rows, random), count)
        elif GROUP in rows[0]:
            found = splitting.dealt(sorted(_units(rows, random), key=len, reverse=True), count)
        else:
            found = splitting.dealt(splitting.stratified(rows, singles, target, random), count)
        return splitting.renumbered(found, splitting.sole_examples(rows, singles, target))


def _units(rows: Values, random: np.random.Generator) -> Units:
    if TIME in rows[0]:
        return splitting.by_time(rows)
    groups = defaultdict(list)
    for place, row in enumerate(rows):
        groups[(place,) if row[GROUP] is None else row[GROUP]].append(place)
    units = list(groups.values())
    return [units[place] for place in random.permutation(len(units))]


def _is_styled_like(word: str, others: list[str]) -> bool:
    def style(name: str) -> tuple[bool, ...]:
        return name[0].isupper(), len(word) == 2 and len(name) == 2 and name.isupper()

    return 2 * sum(style(name) == style(word) for name in others) > len(others) or not others
