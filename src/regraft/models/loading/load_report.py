"""What was made of a checkpoint: each tensor and each key that changes the outputs is used, or is named."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import peft
import torch
import transformers

from regraft.core.errors import ModelError
from regraft.models.embedders import sentence_format, token_formats
from regraft.models.loading.source import Source

# What published checkpoints keep of old buffers and of pretraining, though no class of theirs reads it.
LEFTOVERS = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|masked_bias|causal_mask|embed_positions\.\w*weights?|_float_tensor)$"
    r"|(attn|attention)\.bias$|_predictions\.|\.embeddings_project\.|word_embeddings\._weight$"
    r"|^(deberta\.)?embeddings\.position_embeddings\.|^pooler\.dense\."
)
LANGUAGE_HEAD = re.compile(r"lm_head\.|^embed_out\.")
HEADED = ["", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_", "FOR_PRETRAINING_", "FOR_SEQUENCE_CLASSIFICATION_"]
HEADED += ["FOR_QUESTION_ANSWERING_", "FOR_TOKEN_CLASSIFICATION_", "FOR_IMAGE_TEXT_TO_TEXT_"]
# Keys that change the outputs in other code, with the value at which they do not.
FOREIGN_KEYS = {"position_embedding_type": "absolute", "use_bidirectional_attention": False, "bidirectional": False}
UNSUPPORTED_ADAPTER_KEYS = ("alora_invocation_tokens", "arrow_config")


@dataclass
class LoadReport:
    tensors_used: int = 0
    other_heads: list[str] = field(default_factory=list)  # Tensors that are known to be for another job.
    keys_not_read: list[str] = field(default_factory=list)  # Of config.json. The model's class has no use for them.
    not_understood: list[str] = field(default_factory=list)  # Tensors and keys that may change the outputs.
    left_out: list[str] = field(default_factory=list)  # The same, by `model.unused`.
    damaged: list[str] = field(default_factory=list)

    def note_network(self, source: Source, network: Any, unexpected: Collection[str], trusts_code: bool) -> None:
        self.tensors_used += len(network.state_dict())
        if token_formats.is_original_colbert(source):  # The embedder reads it by itself.
            unexpected = {*unexpected} - {token_formats.COLBERT_PROJECTION}
        config, prefix = network.config, f"{network.base_model_prefix}."
        known = {name for name in unexpected if LEFTOVERS.search(name) or source.draft_names.search(name)}
        known |= {name for name in unexpected if name.startswith("v_head.") and network.can_generate()}  # TRL's critic.
        known |= {name for name in unexpected if LANGUAGE_HEAD.search(name) and not network.can_generate()}
        for parts in _other_parts(network) if known != set(unexpected) else ():
            known |= {name for name in unexpected if name.removeprefix(prefix).partition(".")[0] in parts}
            if known == set(unexpected):
                break
        self.other_heads += grouped({*known, *source.draft_tensors})
        # sentence-transformers' modules say all that is computed, and it passes over such tensors too.
        (self.other_heads if source.file("modules.json") else self.not_understood).extend(
            grouped({*unexpected} - known)
        )

        raw, code = source.json("config.json"), _source_of(type(network)) + _source_of(transformers.PreTrainedModel)
        declared = {own.name for own in dataclasses.fields(config)}
        self.keys_not_read = [key for key in raw if key in vars(config) and key not in declared and key not in code]
        self.not_understood += [
            key
            for key, idle in FOREIGN_KEYS.items()
            if key in self.keys_not_read and raw[key] not in (idle, None, "rope", "rotary")
        ]
        if "auto_map" in raw and not (
            trusts_code or any(hasattr(transformers, own) for own in raw.get("architectures") or ["AutoModel"])
        ):
            self.not_understood.append("auto_map")

    def note_files(self, source: Source, kind: str) -> None:
        known = {own.name for own in dataclasses.fields(peft.LoraConfig)} - {*UNSUPPORTED_ADAPTER_KEYS}
        for place in source.lineage:
            self.damaged += [f"{place.name}/{name}" for name in place.damaged]
            if place.adapter.get("peft_type") == "LORA":
                self.not_understood += [key for key, value in place.adapter.items() if value and key not in known]
            if kind in ("embed", "rerank") and not place.manifest:
                self.not_understood += sentence_format.unread_keys(place)

    def settle(self, source: Source, unused: Collection[str], refuse: bool) -> None:
        """A model of ours was trained as it is read here, whatever its base holds besides."""
        meant = ["*"] if source.manifest else unused
        self.left_out += [
            name for name in self.not_understood if any(fnmatchcase(f".{name}.", f"*.{own}.*") for own in meant)
        ]
        self.not_understood = [name for name in self.not_understood if name not in self.left_out]
        if refuse and self.not_understood:
            names = self.not_understood
            code = "To run its own code, set model.trust_remote_code=true. " * ("auto_map" in names)
            raise ModelError(
                f"{source.name} has {', '.join(names):.400}, which nothing here would use, so the outputs might not be "
                f"that model's own. {code}To go on without, set model.unused='{','.join(names[:4])}'."
            )


def damage_message(path: str) -> str:
    return f"{path} is damaged: it is not as it was saved. Use another checkpoint or copy."


def grouped(names: Collection[str]) -> list[str]:
    """One name for those that differ only in a layer's number."""
    return sorted({re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names})


def _other_parts(network: Any) -> Iterator[set[str]]:
    """For each of transformers' classes for this config, the names of its heads and towers that `network` lacks."""
    own = {name for part in (network, network.base_model) for name, _ in part.named_children()}
    for name in HEADED:
        parts: set[str] = set()
        with suppress(Exception), torch.device("meta"):  # A class may not exist, or not suit this config.
            other = getattr(transformers, f"MODEL_{name}MAPPING")[type(network.config)](copy.deepcopy(network.config))
            parts = {name for part in (other, other.base_model) for name, _ in part.named_children()} - own
        yield parts


def _source_of(kind: type) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(inspect.getmodule(kind) or kind)
    return ""
