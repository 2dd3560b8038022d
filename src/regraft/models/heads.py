"""Applies an architecture's own classification head to pooled states, so that it works on a packed row."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from regraft.engine.engine import Engine
from regraft.engine.logits.head_only import head_logits
from regraft.engine.probe import trial_sequences
from regraft.models.pooling import pool


def native_logits(network: Any, pooled: Tensor) -> Tensor:
    """Logits [sequences, classes] from pooled states [sequences, width]."""
    if hasattr(network, "score"):  # A decoder. Its own forward would look for pad tokens.
        return torch.as_tensor(network.score(pooled))
    trunk, states = network.base_model, pooled[:, None]
    pooler_output = None
    if hasattr(trunk, "pooler_activation"):  # ALBERT.
        pooler_output = trunk.pooler_activation(trunk.pooler(pooled))
    elif getattr(trunk, "pooler", None) is not None:
        pooler_output = trunk.pooler(states)
    return head_logits(network, states, pooler_output)  # As if each text were its one pooled token.


@torch.no_grad()
def native_pooling(network: Any, engine: Engine) -> str | None:
    """The pooling under which `native_logits` gives the classifier's own logits. None if there is none."""
    if network.config.is_encoder_decoder:
        return None
    sequences = trial_sequences(engine.trunk)
    expected = torch.cat([engine.run_with_head(network, sequence).logits for sequence in sequences]).float()
    errors = {}
    for name in ("last",) if engine.decoder else ("cls", "mean", "last"):
        pooled = engine.map(sequences, partial(pool, name=name))[:, 0]
        try:
            errors[name] = float((native_logits(network, pooled) - expected).abs().max())
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return None
    best = min(errors, key=errors.__getitem__)
    is_rounded = engine.trunk.autocast or engine.trunk.int8 or getattr(network, "is_loaded_in_8bit", False)
    tolerance = 0.1 if is_rounded else 2e-3
    return best if errors[best] <= tolerance * max(1.0, float(expected.abs().max())) else None
