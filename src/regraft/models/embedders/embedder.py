"""Backbone, pooling and any dense layers: a text in, a vector out."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.errors import DataError, ModelError, SettingsError, import_cleanly, summarize
from regraft.core.progress import log
from regraft.core.settings import merge
from regraft.core.tokens import Tokens
from regraft.data.store import chunks
from regraft.engine.devices import to_device
from regraft.inputs.text import TextEncoder, split_prompt
from regraft.models.backbone import Backbone, NetworkSpec
from regraft.models.embedders import sentence_format, sentence_writing
from regraft.models.embedders.sentence_format import SIMILARITIES, Description, family_of
from regraft.models.embedders.settings import EmbedderSettings, Prompts
from regraft.models.embedders.similarity import all_pairs, paired
from regraft.models.embedders.stages import Stage
from regraft.models.embedders.token_formats import COLBERT_PROJECTION, is_original_colbert
from regraft.models.load_plan import Placement
from regraft.models.loading.network import load_config, quiet_transformers, remove_layers, trunk_class
from regraft.models.loading.source import Source
from regraft.models.loading.tokenizer import make_lowercase
from regraft.models.model import Floats, as_list, recorded_settings
from regraft.models.pooling import choose_pooling, pool
from regraft.models.saving.verify import require_close
from regraft.models.text_model import TextModel

Role = Literal["query", "document"]

TEXTS_AT_ONCE = 4096
COSINE_SCALE = 20.0  # Turns cosines into logits, as InfoNCE trained them.
# By `model.pooling`: the class here, and the one in sentence-transformers.
FAMILIES = {
    "dense": ("regraft.models.embedders.embedder:Embedder", "SentenceTransformer"),
    "tokens": ("regraft.models.embedders.multi_vector:MultiVectorEmbedder", "MultiVectorEncoder"),
    "splade": ("regraft.models.embedders.sparse:SparseEmbedder", "SparseEncoder"),
}


class Embedder(TextModel):
    """Get one from `regraft.load` or `regraft.train`."""

    kind = "embed"
    card = "An embedder", "sentence-similarity", 'model.embed(["a text"], role="query")'
    onnx_output: ClassVar[str | None] = "sentence_embedding"
    family = "dense"
    settings_type = EmbedderSettings
    check_inputs: Sequence[Any] = (
        "A short text.",
        "How do vectors of texts come to lie close together when the texts mean the same thing?",
        "A short text, and then some more of it: 3 words, 2 numbers, 1 naïve café.",
    )

    settings: EmbedderSettings

    def __new__(cls, source: Source | None = None, settings: Any = None, placement: Any = None) -> "Embedder":
        """One of the family that the pooling asks for. A copy is made with no arguments."""
        if source is None or cls is not Embedder:
            return super().__new__(cls)
        family: type[Embedder] = resolve_name(FAMILIES[embedder_family(source, settings)][0])
        return super().__new__(family)

    def __init__(self, source: Source, settings: EmbedderSettings, placement: Placement) -> None:
        super().__init__(source, settings, placement)
        self.described, origin = _describe(source)
        if family_of(self.described.settings.get("pooling", settings.pooling)) != self.family or _is_bare(
            source, settings
        ):
            self.described = _backbone_alone(self.described, source)
        similarities = SIMILARITIES[self.family]
        recorded: dict[str, Any] = {"similarity": similarities[0], "dimensions": 0} | self.described.settings
        chosen = merge(recorded, settings.model_dump(exclude_none=True))
        if chosen["similarity"] not in similarities:
            raise SettingsError(f"With this model.pooling, model.similarity must be {' or '.join(similarities)}.")
        config = load_config(source, settings)
        spec = NetworkSpec(self.kind, config, self._network_class(config), chosen.get("bidirectional"))
        self.backbone = Backbone(source, settings, placement, spec)
        engine, tokenizer = self.engine, self.backbone.tokenizer
        side = chosen.get("truncation_side", "right" if source.manifest else tokenizer.truncation_side)
        if side != tokenizer.truncation_side:
            tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = side
        self.pooling = choose_pooling(chosen.get("pooling"), engine)
        self.settings = self._resolve_settings(
            settings,
            pooling=self.pooling,
            max_length=self.backbone.max_length(settings.max_length, recorded.get("max_length")),
            add_eos=chosen.get("add_eos", self.pooling == "last"),
            bidirectional=engine.decoder and not engine.causal,
            prompts=Prompts(**{"query": "", "document": ""} | chosen["prompts"]),
            truncation_side=side,
            similarity=chosen["similarity"],
            dimensions=chosen["dimensions"],
        )
        # What losses go by. Between vectors of unit length, the dot product and the distance rank as the cosine does.
        is_unit = [stage["type"] for stage in self.described.stages[-1:]] == ["Normalize"]
        self.trained_similarity: str = (
            "cosine" if is_unit and chosen["similarity"] in ("dot", "euclidean") else chosen["similarity"]
        )
        self.logit_scale = COSINE_SCALE if self.trained_similarity == "cosine" else 1.0
        # For what `embed` gives, which for a cosine has unit length already.
        self.comparison: str = "dot" if chosen["similarity"] == "cosine" else chosen["similarity"]
        if self.described.lowercase:
            make_lowercase(self.backbone.tokenizer)
        self.encoder = TextEncoder(self.backbone.tokenizer, self.max_length, bool(self.settings.add_eos))
        self.stages = nn.Sequential(*self._open_stages(origin)).to(placement.device)
        for role in (None, "query", "document"):
            self.tokenize([], role)  # Refuses a prompt that leaves no room for text.
        self.eval()
        self.width: int = self._find_width()
        self.depth: int = engine.trunk.depth
        self.check_truncation(settings.dimensions or None, prefix="model.")
        if self.family != "dense":
            self.check_truncation(chosen["dimensions"] or None, prefix="model.")
        self.width = min(self.width, self.settings.dimensions or self.width)

    def embed(
        self,
        texts: str | Iterable[str],
        role: str | None = None,
        *,
        dimensions: int | None = None,
        layers: int | None = None,
        normalize: bool | None = None,
    ) -> Any:
        """A float32 array [texts, width], or [width] for a lone string.

        A multi-vector model gives a list of arrays [tokens, width], and a sparse one a SciPy CSR array.

        `role` picks the prompt: `query`, `document`, or another that the checkpoint names. `dimensions` keeps the first
        so many numbers, and `layers` runs only the first so many layers. Vectors that are compared by cosine have unit
        length; `normalize=False` gives them as the checkpoint makes them.
        """
        if isinstance(texts, str):
            return self.embed([texts], role, dimensions=dimensions, layers=layers, normalize=normalize)[0]
        if normalize is not None and self.family != "dense":
            raise SettingsError(f"normalize has no effect with model.pooling={self.pooling}.")
        self.check_truncation(dimensions, layers)
        texts = as_list(texts, "embed")
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                raise DataError(f"Item {number} must be a string, not {text!r:.60}.")
        with self.truncation_warning():
            blocks = (self.tokenize(own, role) for own in chunks(texts, TEXTS_AT_ONCE))
            parts = [self.embed_tokens(own, dimensions, layers, normalize) for own in blocks]
        return self.joined(parts, dimensions or self.width)

    def embed_tokens(
        self,
        sequences: Sequence[Tokens],
        dimensions: int | None = None,
        layers: int | None = None,
        unit: bool | None = None,
    ) -> Any:
        unit = self.settings.similarity == "cosine" if unit is None else unit
        with self.inference():
            vectors = self(sequences, [layers] if layers else None)[:, 0, :dimensions]
            result: Floats = (nn.functional.normalize(vectors, dim=-1) if unit else vectors).cpu().numpy()
        return self.check_finite(result)

    def similarity(self, queries: Any, documents: Any) -> Floats:
        """[queries, documents], of vectors that `embed` gave. Higher is nearer."""
        first, second = (torch.atleast_2d(torch.as_tensor(own)) for own in (queries, documents))
        scores: Floats = all_pairs(first, second, str(self.settings.similarity)).numpy()
        return scores

    def paired(self, first: Floats, second: Floats) -> Floats:
        """[pairs]: the same for each row with its counterpart."""
        scores: Floats = paired(torch.as_tensor(first), torch.as_tensor(second), self.comparison).numpy()
        return scores

    def scores(self, queries: Any, documents: Any) -> Tensor:
        """As `similarity`, on the model's device, and with no need to scale them again."""
        return all_pairs(to_device(queries, self.device), to_device(documents, self.device), self.comparison)

    def joined(self, parts: list[Any], width: int) -> Any:
        """The results of several calls of `embed`, as that of one."""
        return np.concatenate([np.empty((0, width), np.float32), *parts])

    def to_bytes(self, embedded: Any) -> list[bytes]:
        return [own.tobytes() for own in embedded]

    def from_bytes(self, stored: list[bytes]) -> Any:
        return np.frombuffer(bytearray().join(stored), np.float32).reshape(len(stored), -1)

    def to_json(self, embedded: Any) -> list[Any]:
        return [own.tolist() for own in embedded]

    def tokenize(self, texts: Sequence[str], role: str | None) -> list[Tokens]:
        described = self.described
        prompts: dict[Any, str] = dict(self.settings.prompts) | described.named_prompts
        prompts[None] = described.default_prompt
        if not isinstance(role, str | None) or role not in prompts:
            raise SettingsError(f"role must be {' or '.join(repr(own) for own in prompts if own)}, not {role!r}.")
        most = (self.engine.trunk.max_positions or math.inf) if self.family == "tokens" else self.max_length
        limit = int(min(described.lengths.get(str(role), self.max_length), most))
        return self.count_truncated(self.encoder.encode(texts, prompts[role], described.pool_prompt, limit))

    def forward(self, sequences: Sequence[Tokens], layers: Sequence[int] | None = None) -> Tensor:
        """[sequences, layers, width], after each of `layers` or the last alone."""
        vectors: Tensor = self.stages(self.engine.map(sequences, partial(pool, name=self.pooling), layers))
        return vectors[..., : self.settings.dimensions] if self.settings.dimensions else vectors

    def keep_layers(self, count: int) -> None:
        """Remove the later layers for good. Refused where `embed(layers=count)` would give other vectors."""
        self.check_truncation(layers=count)
        expected = self.embed(self.check_inputs, "query", layers=count)
        if count < self.depth:
            remove_layers(self.engine.trunk.network, count)
        self.depth = self.engine.trunk.depth = count
        if not np.allclose(self.embed(self.check_inputs, "query"), expected, 1e-3, 1e-3):
            raise ModelError(
                f"layers={count} cannot be exported: a {self.engine.trunk.config.model_type} model ends in a norm, "
                "which no file can turn off, and which would change these vectors."
            )

    def shared_weight_copy(self, pooling: str | None, max_length: int | None) -> "Embedder":
        """The very same weights, read with another pooling or limit."""
        if family_of(pooling) != "dense":
            raise SettingsError(f"A column's text becomes one short vector, so its pooling cannot be {pooling}.")
        other = copy.copy(self)
        other.pooling = choose_pooling(pooling or self.pooling, self.engine)
        other.width = other._find_width()
        limit = self.backbone.max_length(max_length, self.max_length)
        other.settings = self.settings.model_copy(update={"pooling": other.pooling, "max_length": limit})
        other.encoder = TextEncoder(self.backbone.tokenizer, limit, self.encoder.add_eos)
        return other

    def check_truncation(self, dimensions: int | None = None, layers: int | None = None, prefix: str = "") -> None:
        for key, value, most in (
            (f"{prefix}dimensions", dimensions, self.width),
            (f"{prefix}layers", layers, self.depth),
        ):
            if value is not None and self.family != "dense":
                raise SettingsError(f"{key} cuts one vector for a text, so it is not for model.pooling={self.pooling}.")
            if value is not None and not (isinstance(value, int) and 1 <= value <= most):
                raise SettingsError(f"{key} must be from 1 to {most} for this model, not {value!r}.")

    def check_outputs(self, inputs: Sequence[Any]) -> Floats:
        return np.stack([self.embed(inputs, "query"), self.embed(inputs, "document")], -1)

    def finish(self, pooled: Tensor) -> Tensor:
        vectors: Tensor = self.stages(pooled)[..., : self.width]
        return nn.functional.normalize(vectors, dim=-1) if self.settings.similarity == "cosine" else vectors

    def check_sequences(self) -> list[Tokens]:
        return self.tokenize(self.check_inputs, "query") + self.tokenize(self.check_inputs, "document")

    def compatibility_warnings(self) -> list[str]:
        found = [
            f"sentence-transformers has only prefixes, so it will leave out the end of the {role} prompt. "
            f"Append {split_prompt(prompt)[1]!r} to each {role} there."
            for role, prompt in self.settings.prompts
            if split_prompt(prompt)[1]
        ]
        return found + self.backbone.compatibility_warnings()

    def export_checks(self) -> list[Callable[[Path], None]]:
        texts, trust = list(self.check_inputs), self.trusts_code
        endings = {role: split_prompt(prompt)[1] for role, prompt in self.settings.prompts}
        endings = {
            role: own
            for role, own in endings.items()
            if not (own and any(s.truncated for s in self.tokenize(texts, role)))
        }
        vectors = {role: _flat(self.embed(texts, role)) for role in endings}
        their_class = FAMILIES[self.family][1]

        @quiet_transformers()
        def in_sentence_transformers(folder: Path) -> None:
            try:
                plain = getattr(import_cleanly("sentence_transformers"), their_class)(
                    str(folder), device="cpu", trust_remote_code=trust, model_kwargs={"dtype": torch.float32}
                )
                found = {
                    role: getattr(plain, f"encode_{role}")([text + ending for text in texts], batch_size=1)
                    for role, ending in endings.items()
                }
            except Exception as error:  # It need not be installed, and does not take every backbone.
                log.warning("The vectors were not checked in sentence-transformers: %s", summarize(error))
                return
            for role in found:
                require_close(_flat(found[role]), vectors[role], "In sentence-transformers")

        return [in_sentence_transformers]

    def _write_parts(self, folder: Path) -> dict[str, Any]:
        whole = self._find_width()
        described = replace(
            self.described, settings=self.settings.model_dump() | {"dimensions": self.width * (self.width < whole)}
        )
        stages = sentence_writing.write(folder, described, list(self.stages), self.engine.width, whole)  # type: ignore[arg-type]
        return {"embedder": {k: v for k, v in asdict(replace(described, stages=stages)).items() if k != "settings"}}

    def _network_class(self, config: Any) -> Any:
        return trunk_class(config)

    def _open_stages(self, origin: Source) -> list[Stage]:
        vectors = "sentence_embedding" if self.family == "dense" else "token_embeddings"
        return [sentence_format.load_stage(origin, own["type"], own["path"], vectors) for own in self.described.stages]

    @torch.no_grad()
    def _find_width(self) -> int:
        pooled = torch.ones(1, self.engine.width * len(self.pooling.split("+")), device=self.backbone.device)
        try:
            return int(self.stages(pooled).shape[-1])
        except RuntimeError:
            raise SettingsError(f"model.pooling={self.pooling} does not fit the checkpoint's dense layer.") from None


def embedder_family(source: Source, settings: EmbedderSettings | None = None) -> str:
    """`dense`, `tokens` or `splade`, from the files alone."""
    if settings and (settings.pooling or _is_bare(source, settings)):
        return family_of(settings.pooling)
    return family_of(_describe(source)[0].settings.get("pooling"))


def _is_bare(source: Source, settings: EmbedderSettings) -> bool:
    """Whether ColBERT's projection is named as unused, which leaves a plain backbone."""
    is_named = any(fnmatchcase(f".{COLBERT_PROJECTION}.", f"*.{own}.*") for own in settings.unused)
    return is_named and is_original_colbert(source.lineage[-1]) and not source.manifest


def _backbone_alone(described: Description, source: Source) -> Description:
    """For a pooling of another family than the checkpoint's. Markers are of no use to it, and prompts may be."""
    if any(stage["type"] != "Normalize" for stage in described.stages):
        log.warning("With this pooling, the layers that %s has after its backbone are left out.", source.name)
    if described.reading:
        return Description()
    settings = {
        key: own for key, own in described.settings.items() if key not in ("pooling", "similarity", "dimensions")
    }
    return replace(described, settings=settings, stages=[], pool_prompt=True)


def _flat(embedded: Any) -> Floats:
    """All the numbers of any family's vectors, as we or sentence-transformers give them."""
    if isinstance(embedded, Tensor) or hasattr(embedded, "toarray"):
        embedded = embedded.to_dense() if isinstance(embedded, Tensor) else embedded.toarray()
    return np.concatenate([np.ravel(np.asarray(own)) for own in embedded])


def _describe(source: Source) -> tuple[Description, Source]:
    """With the model whose files say so. An adapter that says nothing of pooling was trained with its base's."""
    if settings := recorded_settings(source, Embedder.kind):
        return Description(settings, **source.manifest["embedder"]), source
    described = ((sentence_format.describe(place), place) for place in source.lineage)
    return next((found for found in described if found[0].settings), (Description(), source))
