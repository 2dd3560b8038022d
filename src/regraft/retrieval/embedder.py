"""Backbone, pooling and any dense layers: a text in, a vector out."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from regraft.backbone import sentence_format
from regraft.backbone.backbone import Backbone, NetworkSpec, Placement
from regraft.backbone.model import Floats, as_items, recorded_settings
from regraft.backbone.network import load_config, trunk_class
from regraft.backbone.pooling import choose_pooling, pool
from regraft.backbone.sentence_format import Description
from regraft.backbone.source import Source
from regraft.backbone.text.encoder import TextEncoder, split_prompt
from regraft.backbone.text.tokenizer import make_lowercase
from regraft.backbone.text_model import TextModel
from regraft.errors import DataError, SettingsError
from regraft.retrieval.settings import EmbedderSettings, Prompts
from regraft.settings import merge
from regraft.tokens import Tokens

Role = Literal["query", "document"]

TEXTS_AT_ONCE = 4096


class Embedder(TextModel):
    """Get one from `regraft.load` or `regraft.train`."""

    kind = "embed"
    card = "An embedder", "sentence-similarity", 'model.embed(["a text"], role="query")'
    onnx_output = "sentence_embedding"
    settings_type = EmbedderSettings
    check_inputs: Sequence[Any] = (
        "A short text.",
        "How do vectors of texts come to lie close together when the texts mean the same thing?",
        "A short text, and then some more of it: 3 words, 2 numbers, 1 naïve café.",
    )

    settings: EmbedderSettings

    def __init__(self, source: Source, settings: EmbedderSettings, placement: Placement) -> None:
        super().__init__(source, settings, placement)
        self.described, origin = _describe(source)
        recorded = self.described.settings
        chosen = merge(recorded, settings.model_dump(exclude_none=True))
        config = load_config(source, settings)
        spec = NetworkSpec(self.kind, config, trunk_class(config), chosen.get("bidirectional"))
        self.backbone = Backbone(source, settings, placement, spec)
        engine = self.engine
        self.pooling = choose_pooling(chosen.get("pooling"), engine)
        self.settings = self._resolved(
            settings,
            pooling=self.pooling,
            max_length=self.backbone.max_length(settings.max_length, recorded.get("max_length")),
            add_eos=chosen.get("add_eos", self.pooling == "last"),
            bidirectional=engine.decoder and not engine.causal,
            prompts=Prompts(**{"query": "", "document": ""} | chosen["prompts"]),
        )
        if self.described.lowercase:
            make_lowercase(self.backbone.tokenizer)
        self.encoder = TextEncoder(self.backbone.tokenizer, self.max_length, bool(self.settings.add_eos))
        for role in (None, "query", "document"):
            self.tokenize([], role)  # Refuses a prompt that leaves no room for text.
        stages = [sentence_format.load_stage(origin, stage["type"], stage["path"]) for stage in self.described.stages]
        self.stages = nn.Sequential(*stages).to(placement.device)
        self.eval()
        self.width: int = self._find_width()
        self.depth: int = engine.trunk.depth

    def embed(
        self,
        texts: str | Iterable[str],
        role: Role | None = None,
        *,
        dimensions: int | None = None,
        layers: int | None = None,
        normalize: bool = True,
    ) -> Floats:
        """A float32 array [texts, width], or [width] for a lone string.

        `role` picks the prompt. `dimensions` keeps the first so many numbers, and `layers` runs only the first
        so many layers. Vectors have unit length; `normalize=False` gives them as the checkpoint makes them.
        """
        if isinstance(texts, str):
            lone: Floats = self.embed([texts], role, dimensions=dimensions, layers=layers, normalize=normalize)[0]
            return lone
        self.check_cut("dimensions", dimensions, "layers", layers)
        texts = as_items(texts, "embed")
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                raise DataError(f"Item {number} must be a string, not {text!r:.60}.")
        result = np.empty((len(texts), dimensions or self.width), np.float32)
        with self.reporting_cuts():
            for start in range(0, len(texts), TEXTS_AT_ONCE):
                sequences = self.tokenize(texts[start : start + TEXTS_AT_ONCE], role)
                result[start : start + TEXTS_AT_ONCE] = self.embed_tokens(sequences, dimensions, layers, normalize)
        return result

    def embed_tokens(
        self, sequences: Sequence[Tokens], dimensions: int | None = None, layers: int | None = None, unit: bool = True
    ) -> Floats:
        with self.inference():
            vectors = self(sequences, [layers] if layers else None)[:, 0, :dimensions]
            result: Floats = (nn.functional.normalize(vectors, dim=-1) if unit else vectors).cpu().numpy()
        return result

    def tokenize(self, texts: Sequence[str], role: Role | None) -> list[Tokens]:
        if role not in (None, "query", "document"):
            raise SettingsError(f"role must be 'query' or 'document', not {role!r}.")
        prompt = getattr(self.settings.prompts, role) if role else self.described.default_prompt
        return self.counted(self.encoder.encode(texts, prompt, self.described.pool_prompt))

    def forward(self, sequences: Sequence[Tokens], layers: Sequence[int] | None = None) -> Tensor:
        """[sequences, layers, width], after each of `layers` or the last alone."""
        vectors: Tensor = self.stages(self.engine.map(sequences, partial(pool, name=self.pooling), layers))
        return vectors

    def variant(self, pooling: str | None, max_length: int | None) -> "Embedder":
        """The very same weights, read with another pooling or limit."""
        other = copy.copy(self)
        other.pooling = choose_pooling(pooling or self.pooling, self.engine)
        other.width = other._find_width()
        limit = self.backbone.max_length(max_length, self.max_length)
        other.settings = self.settings.model_copy(update={"pooling": other.pooling, "max_length": limit})
        other.encoder = TextEncoder(self.backbone.tokenizer, limit, self.encoder.add_eos)
        return other

    def check_cut(self, width_key: str, width: int | None, depth_key: str, depth: int | None) -> None:
        for key, value, most in ((width_key, width, self.width), (depth_key, depth, self.depth)):
            if value is not None and not (isinstance(value, int) and 1 <= value <= most):
                raise SettingsError(f"{key} must be from 1 to {most} for this model, not {value!r}.")

    def check_outputs(self, inputs: Sequence[Any]) -> Floats:
        return np.stack([self.embed(inputs, "query"), self.embed(inputs, "document")], -1)

    def finish(self, pooled: Tensor) -> Tensor:
        return nn.functional.normalize(self.stages(pooled), dim=-1)

    def check_sequences(self) -> list[Tokens]:
        return self.tokenize(self.check_inputs, "query") + self.tokenize(self.check_inputs, "document")

    def caveats(self) -> list[str]:
        found = [
            f"sentence-transformers has only prefixes, so it will leave out the end of the {role} prompt. "
            f"Append {split_prompt(prompt)[1]!r} to each {role} there."
            for role, prompt in self.settings.prompts
            if split_prompt(prompt)[1]
        ]
        return found + self.backbone.caveats()

    def _write_parts(self, folder: Path) -> dict[str, Any]:
        described = replace(self.described, settings=self.settings.model_dump())
        stages = sentence_format.write(folder, described, list(self.stages), self.engine.width)  # type: ignore[arg-type]
        return {"embedder": {k: v for k, v in asdict(replace(described, stages=stages)).items() if k != "settings"}}

    @torch.no_grad()
    def _find_width(self) -> int:
        pooled = torch.ones(1, self.engine.width * len(self.pooling.split("+")), device=self.backbone.device)
        try:
            return int(self.stages(pooled).shape[-1])
        except RuntimeError:
            raise SettingsError(f"model.pooling={self.pooling} does not fit the checkpoint's dense layer.") from None


def _describe(source: Source) -> tuple[Description, Source]:
    """With the model whose files say so. An adapter that says nothing of pooling was trained with its base's."""
    if settings := recorded_settings(source, Embedder.kind):
        return Description(settings, **source.manifest["embedder"]), source
    described = ((sentence_format.describe(place), place) for place in source.lineage)
    return next((found for found in described if found[0].settings), (Description(), source))
