"""Finds an input that gives a target away, as one that was made from the target would."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from regraft.tasks.tables.columns.types import Binary, Column

ROWS, FEWEST_ROWS = 4000, 20
AUC, EXPLAINED = 0.97, 0.97
CHANCE = 1e-6


def telling_blanks(column: Column, target: Column, rows: Sequence[Mapping[str, Any]]) -> str | None:
    """Whether the column is filled, or is blank, only where the target has one value, more often than chance allows."""
    known = [row for row in rows if row[target.name] is not None]
    for state, is_blank in (("filled", False), ("blank", True)):
        values = [row[target.name] for row in known if (row[column.name] is None) == is_blank]
        if values and all(value == values[0] for value in values):
            share = sum(row[target.name] == values[0] for row in known) / len(known)
            if share ** (len(values) - 1) < CHANCE:
                shown = target.written(values[0]) if isinstance(target, Binary) else values[0]
                return f"is {state} only where {target.name!r} is {shown!r:.60} ({len(values)} rows)"
    return None


def give_away(column: Column, target: Column, rows: Sequence[Mapping[str, Any]]) -> str | None:
    """How well a small tree on `column` alone predicts rows that it has not seen, if that is too well."""
    from sklearn import metrics, tree

    known = [row for row in rows if row[target.name] is not None]
    if column.type in ("text", "vector", "image") or target.type in ("set", "vector") or len(known) < FEWEST_ROWS:
        return None
    sample = [known[i] for i in np.random.default_rng(0).permutation(len(known))[:ROWS]]
    dense, counts = column.features([row[column.name] for row in sample])
    inputs = sparse.csr_matrix(np.hstack([dense, counts[:, :256].toarray()]))
    gold, half = np.array([row[target.name] for row in sample]), len(sample) // 2
    shape = {"max_leaf_nodes": 64, "min_samples_leaf": max(2, half // 100), "random_state": 0}
    if target.type == "number":
        predicted = tree.DecisionTreeRegressor(**shape).fit(inputs[:half], gold[:half]).predict(inputs[half:])
        explained = metrics.r2_score(gold[half:], predicted) if np.ptp(gold[half:]) else 0
        return f"R² {explained:.3f}" if explained >= EXPLAINED else None
    fitted = tree.DecisionTreeClassifier(**shape).fit(inputs[:half], gold[:half])
    members = gold[half:, None] == fitted.classes_
    usable = members.any(0) & ~members.all(0)
    if not usable.any():
        return None
    scores = fitted.predict_proba(inputs[half:])
    area = metrics.roc_auc_score(members[:, usable], scores[:, usable], average="weighted")
    return f"ROC AUC {area:.3f}" if area >= AUC else None
