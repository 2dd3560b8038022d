"""`doctor`: what was chosen for a model and why, and whether it keeps the promises."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from regraft.app.loading import Request

# What rounding can explain, relative to the outputs' size.
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1, "int8": 1e-1}


def examine(name: str, assignments: Sequence[str]) -> dict[str, Any]:
    request = Request(name, {}, assignments)
    model = request.open()
    batched = model.check_outputs(model.check_inputs)
    alone = np.concatenate([model.check_outputs([item]) for item in model.check_inputs])
    errors = {"batch_error": float(np.abs(batched - alone).max())}
    saved = request.source.manifest.get("check") if request.source.manifest.get("kind") == model.kind else None
    # With other settings than it was saved with, a model is meant to give other outputs.
    if saved and model.saved_settings() == request.source.manifest["settings"]:
        errors["saved_error"] = model.drift(saved)
    tolerance = max(TOLERANCES[model.precision], TOLERANCES[(saved or {}).get("precision", "fp32")])
    # Its activations are rounded too, which magnifies any difference.
    if any(backbone.quantize == "int8" for backbone in model.backbones):
        tolerance = max(TOLERANCES.values())
    allowed = tolerance * max(1.0, float(np.abs(alone).max()))
    return {
        "model": request.source.name,
        "task": model.kind,
        **model.describe(),
        "device": str(model.device),
        **{key: error if np.isfinite(error) else None for key, error in errors.items()},
        "healthy": all(error <= allowed for error in errors.values()),
    }
