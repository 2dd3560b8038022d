"""Accounts for a checkpoint: each tensor, and each config key that changes the outputs, is used or is reported."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Collection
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

# Old buffers and pretraining heads that published checkpoints still hold, and that no model class reads.
LEFTOVERS = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|masked_bias|causal_mask|embed_positions\.\w*weights?|_float_tensor)$"
    r"|(attn|attention)\.bias$|_predictions\.|\.embeddings_project\.|word_embeddings\._weight$"
    r"|^(deberta\.)?embeddings\.position_embeddings\.|^pooler\.dense\."
)
LANGUAGE_HEAD, TRL_VALUE_HEAD = re.compile(r"lm_head\.|^embed_out\."), re.compile(r"^v_head\.")
AUTO_MAPPINGS = ["", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_", "FOR_PRETRAINING_", "FOR_SEQUENCE_CLASSIFICATION_"]
AUTO_MAPPINGS += ["FOR_QUESTION_ANSWERING_", "FOR_TOKEN_CLASSIFICATION_", "FOR_IMAGE_TEXT_TO_TEXT_"]
# Config keys that change the outputs in other libraries' code, each with the value at which it has no effect.
FOREIGN_KEYS = {"position_embedding_type": "absolute", "use_bidirectional_attention": False, "bidirectional": False}
UNSUPPORTED_ADAPTER_KEYS = {"alora_invocation_tokens", "arrow_config"}


@dataclass
class LoadReport:
    """What a checkpoint holds that loading did not use. `regraft doctor` prints these fields."""

    tensors_used: int = 0
    other_heads: list[str] = field(default_factory=list)  # Tensors that are known to be for another job.
    keys_not_read: list[str] = field(default_factory=list)  # config.json keys that the model's class ignores.
    not_understood: list[str] = field(default_factory=list)  # Tensors and keys that may change the outputs.
    left_out: list[str] = field(default_factory=list)  # The ones that `model.unused` lets us ignore.
    damaged: list[str] = field(default_factory=list)

    def add_network(self, source: Source, network: Any, unexpected_keys: set[str], trusts_code: bool) -> None:
        """Account for the full model's tensors and for its config.json."""
        self.tensors_used += len(network.state_dict())
        if token_formats.is_original_colbert(source):  # The embedder reads the projection itself.
            unexpected_keys = unexpected_keys - {token_formats.COLBERT_PROJECTION}
        harmless = _harmless_tensors(source, network, unexpected_keys)
        self.other_heads += group_by_layer({*harmless, *source.mtp_tensors})
        # sentence-transformers' modules define all that is computed, and that library ignores such tensors too.
        category = self.other_heads if source.file("modules.json") else self.not_understood
        category += group_by_layer(unexpected_keys - harmless)

        raw, config = source.json("config.json"), network.config
        code = _module_source(type(network)) + _module_source(transformers.PreTrainedModel)
        declared = {config_field.name for config_field in dataclasses.fields(config)}
        self.keys_not_read = [key for key in raw if key in vars(config) and key not in declared and key not in code]
        for key, neutral in FOREIGN_KEYS.items():
            if key in self.keys_not_read and raw[key] not in (neutral, None, "rope", "rotary"):
                self.not_understood.append(key)
        is_built_in = any(hasattr(transformers, name) for name in raw.get("architectures") or ["AutoModel"])
        if "auto_map" in raw and not (trusts_code or is_built_in):
            self.not_understood.append("auto_map")

    def add_files(self, source: Source, kind: str) -> None:
        """Account for damaged weights, and for the configs of adapters and of sentence-transformers."""
        supported = {lora_field.name for lora_field in dataclasses.fields(peft.LoraConfig)} - UNSUPPORTED_ADAPTER_KEYS
        for model in source.lineage:
            self.damaged += [f"{model.name}/{name}" for name in model.damaged]
            if model.adapter.get("peft_type") == "LORA":
                self.not_understood += [key for key, value in model.adapter.items() if value and key not in supported]
            if kind in ("embed", "rerank") and not model.manifest:
                self.not_understood += sentence_format.unread_keys(model)

    def check(self, source: Source, unused: Collection[str], refuse: bool) -> None:
        """Move what `model.unused` names to `left_out`. With `refuse`, anything else not understood is an error."""
        # A model that regraft saved was trained without them, so none can change its outputs.
        patterns = ["*.*.*"] if source.manifest else [f"*.{name}.*" for name in unused]
        self.left_out += [name for name in self.not_understood if any(fnmatchcase(f".{name}.", p) for p in patterns)]
        self.not_understood = names = [name for name in self.not_understood if name not in self.left_out]
        if refuse and names:
            hint = "To run its own code, set model.trust_remote_code=true. " if "auto_map" in names else ""
            raise ModelError(
                f"{source.name} has {', '.join(names):.400}, which nothing here would use, so the outputs might not be "
                f"that model's own. {hint}To go on without, set model.unused='{','.join(names[:4])}'."
            )


def damage_message(path: str) -> str:
    return f"{path} is damaged: it is not as it was saved. Use another checkpoint or copy."


def group_by_layer(names: Collection[str]) -> list[str]:
    """The names with each layer's index as `*`, without duplicates."""
    return sorted({re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names})


def _harmless_tensors(source: Source, network: Any, unexpected: set[str]) -> set[str]:
    """The unexpected tensors that cannot change the outputs: leftovers, and the heads and towers of other classes."""
    other_head = TRL_VALUE_HEAD if network.can_generate() else LANGUAGE_HEAD
    patterns = LEFTOVERS, source.mtp_pattern, other_head
    harmless = {name for name in unexpected if any(pattern.search(name) for pattern in patterns)}
    config, prefix = network.config, f"{network.base_model_prefix}."
    for mapping in AUTO_MAPPINGS:
        if harmless == unexpected:
            break
        with suppress(Exception), torch.device("meta"):  # A class may not exist, or not suit this config.
            other = getattr(transformers, f"MODEL_{mapping}MAPPING")[type(config)](copy.deepcopy(config))
            extra_modules = _top_modules(other) - _top_modules(network)
            harmless |= {name for name in unexpected if name.removeprefix(prefix).partition(".")[0] in extra_modules}
    return harmless


def _top_modules(network: Any) -> set[str]:
    return {name for module in (network, network.base_model) for name, _ in module.named_children()}


def _module_source(cls: type) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(inspect.getmodule(cls) or cls)
    return ""
