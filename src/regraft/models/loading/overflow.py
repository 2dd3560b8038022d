"""Finds the models that fp16 cannot run. Some that were trained in bf16 have activations beyond its range."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from regraft.core.tokens import Tokens
from regraft.engine.encoder_decoder import EncoderDecoderTrunk
from regraft.engine.engine import Engine

TEXT = "The river rose 3 metres in the night.\n\nWhy did nobody warn the town? Answer in one sentence."
LIMIT = torch.finfo(torch.float16).max / 2  # Other texts will reach further than this one.


@torch.no_grad()
def overflows_fp16(engine: Engine, tokenizer: Any) -> bool:
    """Whether a short text comes near the end of fp16's range, in any process."""
    trunk, peaks = engine.trunk, []
    text = Tokens(tuple(tokenizer(TEXT).input_ids[: trunk.max_positions]))
    call = trunk.padded([Tokens(text.ids, source=text) if isinstance(trunk, EncoderDecoderTrunk) else text])
    with ExitStack() as hooks, trunk.plain_attention():
        for layer in trunk.network.modules():  # The final states are not enough: some models clamp an infinity.
            if isinstance(layer, nn.Linear | Conv1D):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, output: peaks.append(_peak(output))))
        peaks.append(_peak(trunk.run(call)))
    return any(engine.world.all_gather(not torch.stack(peaks).max() < LIMIT))


def _peak(output: Any) -> torch.Tensor:
    values: torch.Tensor = output[0] if isinstance(output, tuple) else output  # A router may return several.
    return values.abs().max().float() if values.numel() else values.new_zeros((), dtype=torch.float32)
