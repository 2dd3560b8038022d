"""Detects target leakage: an input that predicts a target too well. Each check returns its evidence, or None."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from regraft.tasks.tables.columns.types import BACKBONE_TYPES, Binary, Column, Row

MAX_ROWS, MIN_ROWS = 4000, 20
MIN_AUC, MIN_R2 = 0.97, 0.97
MAX_P_VALUE = 1e-6


def missingness_leak(column: Column, target: Column, rows: Sequence[Row]) -> str | None:
    """Whether the column is filled, or is blank, only where the target has one value, more often than chance allows."""
    known = [row for row in rows if row[target.name] is not None]
    for state, is_blank in (("filled", False), ("blank", True)):
        values = [row[target.name] for row in known if (row[column.name] is None) == is_blank]
        if values and all(value == values[0] for value in values):
            frequency = sum(row[target.name] == values[0] for row in known) / len(known)
            if frequency ** (len(values) - 1) < MAX_P_VALUE:
                shown = target.written(values[0]) if isinstance(target, Binary) else values[0]
                return f"is {state} only where {target.name!r} is {shown!r:.60} ({len(values)} rows)"
    return None


def predicts_target(column: Column, target: Column, rows: Sequence[Row]) -> str | None:
    """How well a small tree on `column` alone predicts rows that it has not seen, if that is too well."""
    from sklearn import metrics, tree

    known = [row for row in rows if row[target.name] is not None]
    if column.type in ("vector", *BACKBONE_TYPES) or target.type in ("set", "vector") or len(known) < MIN_ROWS:
        return None
    sample = [known[i] for i in np.random.default_rng(0).permutation(len(known))[:MAX_ROWS]]
    dense, counts = column.features([row[column.name] for row in sample])
    inputs = sparse.csr_matrix(np.hstack([dense, counts[:, :256].toarray()]))
    labels, half = np.array([row[target.name] for row in sample]), len(sample) // 2
    options = {"max_leaf_nodes": 64, "min_samples_leaf": max(2, half // 100), "random_state": 0}
    if target.type == "number":
        predicted = tree.DecisionTreeRegressor(**options).fit(inputs[:half], labels[:half]).predict(inputs[half:])
        r2 = metrics.r2_score(labels[half:], predicted) if np.ptp(labels[half:]) else 0
        return f"R² {r2:.3f}" if r2 >= MIN_R2 else None
    fitted = tree.DecisionTreeClassifier(**options).fit(inputs[:half], labels[:half])
    one_hot = labels[half:, None] == fitted.classes_
    usable = one_hot.any(0) & ~one_hot.all(0)
    if not usable.any():
        return None
    scores = fitted.predict_proba(inputs[half:])
    auc = metrics.roc_auc_score(one_hot[:, usable], scores[:, usable], average="weighted")
    return f"ROC AUC {auc:.3f}" if auc >= MIN_AUC else None
