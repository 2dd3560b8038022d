"""What each member adds to the table ensemble: `tables.py FOLDER --ablate`.

Each half of a table's training split is fitted once. The out-of-fold predictions are then blended and calibrated
again without a member, and scored on the other half, which chose nothing. The test split is never used.
"""

import logging
import math
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

import regraft
from regraft.data.spelling import Spelling
from regraft.tasks.tables.ensemble.blend import MEMBERS
from regraft.tasks.tables.ensemble.fitting import EnsembleFitter
from regraft.tasks.tables.evaluation import GroundTruth

from public_tables import TABLES, Table

PAIRS = [("plain linear", "linear"), ("trees", "stacked trees")]
LEFT_OUT = [(), *((name,) for name in MEMBERS), *PAIRS]


def losses_without(table: Table, train: pd.DataFrame, development: pd.DataFrame) -> Any:
    """[LEFT_OUT, development rows]: the squared error or log loss."""
    target = {"name": table.target, "type": "number" if table.is_number else None}
    spy = mock.patch.object(EnsembleFitter, "calibrate", autospec=True, side_effect=EnsembleFitter.calibrate)
    with tempfile.TemporaryDirectory() as scratch, spy as calibrate:
        data = {"train": train, "eval": development}
        regraft.train(task="tabular", data=data, output_features=[target], output=f"{scratch}/run")
        model, [fitter] = regraft.load(f"{scratch}/run"), calibrate.call_args.args
    fitter.add_member(0, "plain linear", math.inf)  # No run fits it, since it adds nothing here.
    ensemble, records = fitter.ensemble, development.to_dict("records")
    inputs = ensemble.inputs(model.prepare(model.read(records, Spelling()), cached=True).features)
    outputs = {name: ensemble.member_outputs(0, name, inputs) for name in ensemble.members[0]}
    column = ensemble.schema.targets[0].column
    truth = GroundTruth(ensemble.schema.targets, [{column.name: column.read(row[column.name])} for row in records])
    losses = []
    for names in LEFT_OUT:
        others = {name: predictions for name, predictions in fitter.out_of_fold(0).items() if name not in names}
        ensemble.choose_shares(0, others, fitter.cvs[0])
        fitter.calibrate()
        losses += truth.losses([ensemble.blend(0, outputs, len(records))])
    return np.array(losses)


def ablate(names: list[str], folder: Path, rows: int) -> None:
    """Prints how much the RMSE or log loss rises, in percent, with a 95% interval over the development rows."""
    logging.getLogger("regraft").setLevel(logging.ERROR)
    regraft.tune_process()
    print("| Without |", " | ".join(" and ".join(members) for members in LEFT_OUT[1:]), "|")
    rises, random = [], np.random.default_rng(0)
    for name in names:
        table, (available, _) = TABLES[name], TABLES[name].split(folder)
        available = available[: 2 * rows]
        halves = [available[::2], available[1::2]]
        losses = np.hstack([losses_without(table, *pair) for pair in (halves, halves[::-1])])
        draws = random.integers(losses.shape[1], size=(2000, losses.shape[1]))
        means = np.array([[row.mean(), *row[draws].mean(1)] for row in losses])  # The first is of the rows as they are.
        figures = np.sqrt(means) if table.is_number else means
        rises.append(100 * (figures[1:] / figures[0] - 1))
        print_line(f"`{name}`, {len(halves[0])}", rises[-1])
    print_line("Mean", np.mean(rises, 0))


def print_line(title: str, rises: Any) -> None:
    cells = ("{:+.1f} ({:.1f} to {:.1f})".format(row[0], *np.percentile(row[1:], [2.5, 97.5])) for row in rises)
    print(f"| {title} |", " | ".join(cells), "|", flush=True)
