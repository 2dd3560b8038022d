"""`doctor`: what was chosen for a model and why, and whether its outputs agree in a batch, alone and as saved."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from regraft.core.files import nonfinite_to_none
from regraft.inference.loading import ModelRequest
from regraft.models.loading.network import language_class, lends_encoder, load_config
from regraft.models.model import Model
from regraft.models.text_model import TextModel

LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")  # How their classes' names end.


def examine(name: str, assignments: Sequence[str]) -> dict[str, Any]:
    request = ModelRequest(name, assignments, fallback_kind="embed")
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
        "trains_as": trainable_tasks(model),
        **model.describe(),
        **({"ledger.damaged": request.source.damaged} if request.source.damaged else {}),
        "device": str(model.device),
        **nonfinite_to_none(errors),
        "healthy": all(error <= allowed for error in errors.values()) and not any(faults),
    }


def trainable_tasks(model: Model) -> list[str]:
    """The tasks that can start from this model."""
    if not isinstance(model, TextModel):
        return [model.kind]
    config, tasks = load_config(model.source, model.settings), []
    if not config.is_encoder_decoder or lends_encoder(config):
        tasks += ["embed", "rerank", "reward", "classify", "tag", "tabular"]
    elif model.kind != "policy":  # An encoder-decoder with a classifier's head.
        tasks += ["rerank", "reward", "classify"]
    has_output_layer = any(name.endswith(LANGUAGE_MODELS) for name in config.architectures or ())
    if not config.is_encoder_decoder:
        has_output_layer = model.engine.causal and (has_output_layer or getattr(config, "tie_word_embeddings", False))
    if model.kind == "policy" or (has_output_layer and language_class(config, text_only=False)):
        tasks += ["sft", "dpo", "kto", "distill", "ppo", "grpo"]
    return tasks
