"""`doctor`: what was chosen for a model and why, and whether its outputs agree in a batch, alone and as saved."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from regraft.core.files import nonfinite_to_none
from regraft.inference.loading import ModelRequest


def examine(name: str, assignments: Sequence[str]) -> dict[str, Any]:
    request = ModelRequest(name, assignments)
    model = request.open(inspecting=True)
    batched = model.check_outputs(model.check_inputs)
    alone = np.concatenate([model.check_outputs([example]) for example in model.check_inputs])
    errors = {"batch_error": float(np.abs(batched - alone).max())}
    saved = request.source.manifest.get("check") if request.source.manifest.get("kind") == model.kind else None
    if saved and model.runs_as_saved():
        errors["saved_error"] = model.drift(saved)
    allowed = model.tolerance(saved or {}) * max(1.0, float(np.abs(alone).max()))
    faults = [request.source.damaged, *(b.load_report.not_understood + b.load_report.damaged for b in model.backbones)]
    return {
        "model": request.source.name,
        "task": model.kind,
        **model.describe(),
        **({"ledger.damaged": request.source.damaged} if request.source.damaged else {}),
        "device": str(model.device),
        **nonfinite_to_none(errors),
        "healthy": all(error <= allowed for error in errors.values()) and not any(faults),
    }
