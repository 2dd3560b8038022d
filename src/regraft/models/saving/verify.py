"""Holds a written folder against the model that it came from, by loading it with the plain library."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from regraft.core.errors import ModelError, summarize
from regraft.inputs.chat_template import DUMMY_QUESTION
from regraft.inputs.tokenizer import plain_ids
from regraft.models.loading.network import quiet_transformers, trunk_class
from regraft.models.model import TOLERANCES
from regraft.models.text_model import TextModel

TEXT = "a short text, with 3 words and 1 naïve café."

Replay = Callable[[Path], None]  # It keeps nothing of the model, which can be freed before the folder is loaded.


def require_close(found: Any, expected: Any, what: str, precision: str = "fp32") -> float:
    error = float(np.abs(found - expected).max()) if found.shape == expected.shape else np.inf
    if not error <= TOLERANCES[precision] * max(1.0, float(np.abs(expected).max())):
        raise ModelError(f"{what}, the outputs differ by {error:.1e}, which is more than rounding. Nothing is written.")
    return error


def transformers_check(model: TextModel) -> Replay:
    network, trust, tokenizer = model.backbone.network, model.trusts_code, model.backbone.tokenizer
    has_head = network.base_model is not network or network.can_generate()
    auto = model.backbone.auto if has_head else trunk_class(network.config)
    calls = [model.engine.trunk.padded([sequence]).arguments for sequence in model.check_sequences()]
    with model.inference(), model.engine.trunk.plain_attention():
        outputs = [network(**call)[0].numpy() for call in calls]
    written = _written_by(tokenizer, model.backbone.template_options)

    @quiet_transformers()
    def replay(folder: Path) -> None:
        try:
            plain = auto.from_pretrained(folder, dtype=torch.float32, trust_remote_code=trust, use_kernels=False)
            theirs = _written_by(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust), {})
            with torch.no_grad():
                found = [plain(**call)[0].numpy() for call in calls]
        except Exception as error:  # The model's own code may raise anything.
            raise ModelError(f"transformers cannot run what was exported: {summarize(error)}") from error
        if theirs != written:
            raise ModelError("In transformers, the exported tokenizer gives other tokens. Nothing is written.")
        for own, expected in zip(found, outputs, strict=True):
            require_close(own, expected, "In transformers")

    return replay


def _written_by(tokenizer: Any, options: dict[str, Any]) -> list[Any]:
    try:
        chat = tokenizer.apply_chat_template([DUMMY_QUESTION], tokenize=False, add_generation_prompt=True, **options)
    except Exception:  # It has no template, or one for other chats.
        chat = ""
    # Without digits, since a template may write the time.
    return plain_ids(tokenizer, [TEXT, "".join(own for own in chat if not own.isdigit())])
