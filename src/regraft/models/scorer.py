"""What rerankers and reward models share: a backbone under a head that gives one number."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

from regraft.core.errors import ModelError, SettingsError
from regraft.core.settings import merge
from regraft.core.tokens import Tokens
from regraft.inputs.text import TextEncoder
from regraft.models.backbone import Backbone, NetworkSpec, Placement
from regraft.models.embedders.sentence_format import is_cross_encoder, length_limit, logit_score
from regraft.models.heads import native_logits, native_pooling
from regraft.models.loading.network import head_names, load_config, refuse_missing, trunk_class
from regraft.models.loading.source import Source
from regraft.models.loading.vocabulary import make_rows
from regraft.models.model import Floats, as_list
from regraft.models.pooling import choose_pooling, pool
from regraft.models.settings import ScorerSettings
from regraft.models.text_model import TextModel

HEAD_FILE = "head.safetensors"
NEW_PAD = "<|pad|>"
ITEMS_AT_ONCE = 2048


class Scorer(TextModel):
    onnx_output = "score"

    settings: ScorerSettings

    def __init__(self, source: Source, settings: ScorerSettings, placement: Placement) -> None:
        super().__init__(source, settings, placement)
        saved = source.manifest.get("scorer", {})
        recorded = source.manifest["settings"] if saved else {}
        if not saved and is_cross_encoder(source):
            recorded = {"max_length": length_limit(source)}
        self.chosen = merge(recorded, settings.model_dump(exclude_none=True))
        config, words = load_config(source, settings), None if saved else logit_score(source)
        self.trained = bool(saved or words) or is_classifier(source)
        if not (self.trained or placement.training):
            raise ModelError(
                f"{source.name} has no trained scoring head, so its scores would be random. "
                f"Give it one with `regraft train task={self.kind}`."
            )
        auto = transformers.AutoModelForCausalLM if words else self._choose_class(source, config, saved)
        self.backbone = Backbone(
            source, settings, placement, NetworkSpec(self.kind, config, auto, self.chosen.get("bidirectional"))
        )
        if self.trained:
            refuse_missing(source, self.backbone.untrained_head)
        self.head: nn.Linear | None = None  # Ours, where the architecture's own cannot serve.
        self.pooling = self._build_head(source, recorded.get("pooling"), words)
        self.column = self._find_column(self.chosen.get("label"))
        engine = self.engine
        self.settings = self._resolve_settings(
            settings,
            pooling=self.pooling,
            max_length=self.backbone.max_length(settings.max_length, recorded.get("max_length")),
            add_eos=self.chosen.get("add_eos", not self.trained and self.pooling == "last" and not placement.chats),
            bidirectional=engine.decoder and not engine.causal,
            label=self.chosen.get("label"),
        )
        self.encoder = TextEncoder(self.backbone.tokenizer, self.max_length, bool(self.settings.add_eos))
        self.encoder.measure_template("", "")  # Refuses a limit that leaves no room for text.
        # transformers trained another's decoder to score the last token that is not its pad id, even an EOS.
        self.skipped_end: int | None = None
        if self._native_decoder and not (placement.training or self.settings.add_eos):
            self.skipped_end = saved.get("skipped_end") if saved else engine.trunk.pad_id
        if self._native_decoder and self.skipped_end is None:
            self._choose_pad(may_add=self.backbone.peft_model is None and not placement.new_adapter)
        self.eval()

    @abstractmethod
    def tokenize(self, items: Sequence[Any]) -> list[Tokens]: ...

    def score(self, items: Iterable[Any]) -> Floats:
        """A float32 array [items] of raw logits."""
        items = as_list(items, "score")
        starts = range(0, len(items), ITEMS_AT_ONCE)
        with self.truncation_warning():
            parts = [self.score_tokens(self.tokenize(items[start : start + ITEMS_AT_ONCE])) for start in starts]
        return np.concatenate([np.empty(0, np.float32), *parts])

    def score_tokens(self, sequences: Sequence[Tokens]) -> Floats:
        with self.inference():
            scores: Floats = self(sequences).cpu().numpy()
        return self.check_finite(scores)

    def forward(self, sequences: Sequence[Tokens]) -> Tensor:
        """[sequences]"""
        engine = self.engine
        if self.pooling is None:
            logits = torch.cat([engine.run_with_head(self.backbone.network, sequence).logits for sequence in sequences])
            return logits[:, self.column].float()
        return self.finish(engine.map([self._read_part(s) for s in sequences], partial(pool, name=self.pooling))[:, 0])

    def finish(self, pooled: Tensor) -> Tensor:
        logits = native_logits(self.backbone.network, pooled) if self.head is None else self.head(pooled)
        return logits[:, self.column]

    def check_outputs(self, inputs: Sequence[Any]) -> Floats:
        return self.score(inputs)

    def check_sequences(self) -> list[Tokens]:
        return [self._read_part(sequence) for sequence in self.tokenize(self.check_inputs)]

    def compatibility_warnings(self) -> list[str]:
        found, config = self.backbone.compatibility_warnings(), self.backbone.network.config
        if self.max_length < self.backbone.tokenizer.model_max_length < 1e9 and self.backbone.placement.merged:
            found.append(f"Inputs are cut to {self.max_length} tokens here. Give other libraries that max_length.")
        if self.head is not None:
            found.append(
                f"No transformers class has this head ({self.pooling} pooling on {config.model_type}), so plain "
                f"transformers loads only the backbone. The head is in {HEAD_FILE}; an ONNX export holds it all."
            )
        elif config.num_labels > 1:
            found.append(f"In transformers this model gives {config.num_labels} logits. Ours is number {self.column}.")
        return found

    def _choose_class(self, source: Source, config: Any, saved: dict[str, Any]) -> Any:
        classifies = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if saved.get("own_head") or not (
            self.trained or (classifies and trunk_class(config) is transformers.AutoModel)
        ):
            return trunk_class(config)
        # An adapter's base does not know how many classes it was given.
        outputs = [
            len(tensor)
            for place in source.lineage[:-1]
            for name, tensor in place.adapter_tensors.items()
            if name in ("score.weight", "classifier.weight", "classifier.out_proj.weight")
        ]
        classes = outputs[0] if outputs else config.num_labels if self.trained else 1
        if classes != config.num_labels:
            config.num_labels = classes
        return transformers.AutoModelForSequenceClassification

    def _build_head(self, source: Source, recorded: str | None, words: list[int] | None) -> str | None:
        """Returns the pooling: None where only the architecture's whole forward gives its logits."""
        backbone, asked = self.backbone, self.chosen.get("pooling")
        network, engine = backbone.network, backbone.engine
        has_native = network.base_model is not network and not words
        usual = native_pooling(network, engine) if has_native else "last" if words else recorded
        if self.trained and asked not in (None, usual):
            raise SettingsError(f"This model's head was trained on {usual or 'its own'} pooling, not on {asked}.")
        if has_native and (self.trained or (usual and asked in (None, usual))):
            if not self.trained and hasattr(network, "score"):
                _start_small(network.score)
            return usual
        pooling = choose_pooling(asked or usual, engine)
        self.head = nn.Linear(engine.width * len(pooling.split("+")), 1, bias=False, device=backbone.device)
        if words:  # The logit of "yes", less that of "no".
            yes, *no = network.get_output_embeddings().weight.detach()[words].float()
            self.head.weight.data = (yes - sum(no))[None]
        elif self.trained:
            self.head.load_state_dict(source.tensors(HEAD_FILE))
        else:
            _start_small(self.head)
        backbone.network = engine.trunk.network if head_names(network) else network
        return pooling

    def _find_column(self, label: str | int | None) -> int:
        names = {0: "score"} if self.head is not None else self.backbone.network.config.id2label
        if label is None and len(names) == 1:
            return 0
        by_name = [int(column) for column, name in names.items() if name.lower() == str(label).lower()]
        if by_name or (str(label).isdecimal() and int(str(label)) < len(names)):
            return by_name[0] if by_name else int(str(label))
        problem = "This classifier has several classes" if label is None else f"There is no class {label!r}"
        raise SettingsError(f"{problem}. Set model.label to one of: {', '.join(names.values()):.300}.")

    def _choose_pad(self, may_add: bool) -> None:
        """transformers pools on the last token that is not the pad id, so that id must never end an input."""
        tokenizer, network = self.backbone.tokenizer, self.backbone.network
        ending = (tokenizer.chat_template or "") if isinstance(tokenizer.chat_template, str | None) else ""
        spare = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
        spare = [token for token in sorted(spare, key=lambda t: "pad" not in t.lower()) if token not in ending]
        rows = len(network.get_input_embeddings().weight)
        usable = set(range(rows)) - {self.encoder.eos_id, *self.encoder.special_tokens.after}
        pad = next(
            (t for t in (tokenizer.pad_token, *spare) if t and tokenizer.convert_tokens_to_ids(t) in usable), None
        )
        if pad is None and not may_add:
            return  # An adapter's base cannot be given a row. Its export will be.
        tokenizer.add_special_tokens({"pad_token": pad or NEW_PAD})
        if pad is None:
            make_rows(network, [tokenizer.pad_token_id], len(tokenizer))
        network.config.get_text_config().pad_token_id = tokenizer.pad_token_id

    def _read_part(self, sequence: Tokens) -> Tokens:
        end = len(sequence)
        while end > 1 and sequence.ids[end - 1] == self.skipped_end:
            end -= 1
        return replace(
            sequence, ids=sequence.ids[:end], segments=sequence.segments and sequence.segments[:end], start=0
        )

    def _write_parts(self, folder: Path) -> dict[str, Any]:
        if self.head is not None:
            save_file(self.head.state_dict(), folder / HEAD_FILE)
        return {"scorer": {"own_head": self.head is not None, "skipped_end": self.skipped_end}}

    @property
    def _native_decoder(self) -> bool:
        return self.head is None and self.engine.decoder


def is_classifier(source: Source) -> bool:
    """Whether the topmost weights were trained under a sequence-classification head."""
    if source.base is not None:
        task = source.adapter.get("task_type")
        return task == "SEQ_CLS" or (task != "CAUSAL_LM" and not source.manifest and is_classifier(source.base))
    return any(
        name.endswith("ForSequenceClassification") for name in source.json("config.json").get("architectures") or ()
    )


def _start_small(head: Any) -> None:
    """A decoder's states are long, so the usual start would open training with large scores that mean nothing."""
    nn.init.normal_(head.weight, std=1 / head.weight.shape[1])
