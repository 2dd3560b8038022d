"""SPLADE (Formal et al., 2021): a weight for each word of the vocabulary, the most of log(1 + relu(logit))."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from scipy import sparse
from torch import Tensor

from regraft.core.errors import ModelError
from regraft.core.progress import log
from regraft.core.tokens import Tokens
from regraft.data.store import chunks
from regraft.engine.engine import Hidden
from regraft.engine.logits.logprobs import LanguageHead
from regraft.engine.logits.max_pooled import MaxPooledLogits
from regraft.models.embedders.embedder import Embedder
from regraft.models.embedders.stages import Stage
from regraft.models.loading.network import language_class, refuse_missing
from regraft.models.loading.source import Source
from regraft.models.model import Floats

WEIGHTS_AT_ONCE = 1 << 23
ENTRY = np.dtype([("index", "<i4"), ("value", "<f4")])


class SparseEmbedder(Embedder):
    """`embed` gives a SciPy CSR array, [texts, vocabulary]."""

    card = "A sparse embedder", "feature-extraction", 'model.embed(["a text"], role="query")'
    onnx_output = None
    family = "splade"

    def forward(self, sequences: Sequence[Tokens], layers: Sequence[int] | None = None) -> Tensor:
        """[sequences, 1, vocabulary]"""

        def read(hidden: Hidden) -> Tensor:
            states = hidden.take(np.concatenate(hidden.paths))[:, 0]
            return self._highest(states, list(map(len, hidden.paths))).relu().log1p()

        return self.engine.map(sequences, read)[:, None]

    def embed_tokens(self, sequences: Sequence[Tokens], *cut: Any) -> Any:
        with self.inference():
            blocks = (self(own)[:, 0].cpu().numpy() for own in chunks(sequences, WEIGHTS_AT_ONCE // self.width + 1))
            return self.joined([sparse.csr_array(self.check_finite(own)) for own in blocks], self.width)

    def joined(self, parts: list[Any], width: int) -> Any:
        return sparse.vstack([sparse.csr_array((0, width), dtype=np.float32), *parts], "csr")

    def scores(self, queries: Any, documents: Any) -> Tensor:
        return torch.from_numpy(self.similarity(queries, documents))

    def similarity(self, queries: Any, documents: Any) -> Floats:
        first, second = (sparse.csr_array(own.reshape(-1, self.width)) for own in (queries, documents))
        scores: Floats = (first @ second.T).toarray()
        return scores

    def paired(self, first: Any, second: Any) -> Floats:
        scores: Floats = (first * second).sum(1)
        return scores

    def to_bytes(self, embedded: Any) -> list[bytes]:
        entries = np.rec.fromarrays([embedded.indices, embedded.data], dtype=ENTRY)
        return [own.tobytes() for own in np.split(entries, embedded.indptr[1:-1])]

    def from_bytes(self, stored: list[bytes]) -> Any:
        entries, ends = np.frombuffer(b"".join(stored), ENTRY), np.cumsum([0, *map(len, stored)]) // ENTRY.itemsize
        return sparse.csr_array((entries["value"].copy(), entries["index"].copy(), ends), (len(stored), self.width))

    def to_json(self, embedded: Any) -> list[Any]:
        rows = (np.frombuffer(own, ENTRY) for own in self.to_bytes(embedded))
        return [{"indices": own["index"].tolist(), "values": own["value"].tolist()} for own in rows]

    def check_outputs(self, inputs: Sequence[Any]) -> Floats:
        """Sums over stretches of the vocabulary, since nearly every single weight is zero."""
        roles = (np.array_split(self.embed(inputs, role).toarray(), 8, 1) for role in ("query", "document"))
        return np.stack([part.sum(1) for parts in roles for part in parts], -1)

    def compatibility_warnings(self) -> list[str]:
        lacking = ["sentence-transformers opens only sparse models that are masked language models."]
        return super().compatibility_warnings() + lacking * (
            self.backbone.auto is not transformers.AutoModelForMaskedLM
        )

    def _network_class(self, config: Any) -> Any:
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
        if auto := transformers.AutoModelForMaskedLM if is_masked else language_class(config, False):
            return auto
        raise ModelError(f"model.pooling=splade needs logits for each token, and a {config.model_type} model has none.")

    def _open_stages(self, origin: Source) -> list[Stage]:
        backbone = self.backbone
        if backbone.untrained_head and backbone.placement.training and not backbone.placement.new_adapter:
            log.warning(
                "%s has no language head, so a new one is trained. One that has learns sooner.", self.source.name
            )
        else:
            refuse_missing(self.source, backbone.untrained_head)
        self._highest = MaxPooledLogits(LanguageHead(backbone.network, self.engine))
        return []

    def _find_width(self) -> int:
        return self.engine.trunk.vocab_size
