"""SPLADE (Formal et al., 2021): each vocabulary token's weight is log(1 + relu(logit)), max-pooled over the text."""

from collections.abc import Sequence
from typing import Any, cast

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
    """An embedder whose `embed` gives a SciPy CSR array, [texts, vocabulary]."""

    card = "A sparse embedder", "feature-extraction", 'model.embed(["a text"], role="query")'
    onnx_output = None
    family = "splade"

    def forward(self, sequences: Sequence[Tokens], layers: Sequence[int] | None = None) -> Tensor:
        """The term weights, [sequences, 1, vocabulary]."""

        def read(hidden: Hidden) -> Tensor:
            states = hidden.take(np.concatenate(hidden.paths))[:, 0]
            return self._max_logits(states, list(map(len, hidden.paths))).relu().log1p()

        return self.engine.map(sequences, read)[:, None]

    def embed_tokens(self, sequences: Sequence[Tokens], *dense_options: Any) -> Any:
        with self.inference():
            dense = (self(batch)[:, 0].cpu().numpy() for batch in chunks(sequences, WEIGHTS_AT_ONCE // self.width + 1))
            return self.concatenate([sparse.csr_array(self.check_finite(batch)) for batch in dense], self.width)

    def concatenate(self, batches: list[Any], width: int) -> Any:
        return sparse.vstack([sparse.csr_array((0, width), dtype=np.float32), *batches], "csr")

    def scores(self, queries: Any, documents: Any) -> Tensor:
        return torch.from_numpy(self.similarity(queries, documents))

    def similarity(self, queries: Any, documents: Any) -> Floats:
        first, second = (sparse.csr_array(vectors.reshape(-1, self.width)) for vectors in (queries, documents))
        return cast(Floats, (first @ second.T).toarray())

    def paired(self, first: Any, second: Any) -> Floats:
        return cast(Floats, (first * second).sum(1))

    def to_bytes(self, vectors: Any) -> list[bytes]:
        entries = np.rec.fromarrays([vectors.indices, vectors.data], dtype=ENTRY)
        return [row.tobytes() for row in np.split(entries, vectors.indptr[1:-1])]

    def from_bytes(self, stored: list[bytes]) -> Any:
        entries, ends = np.frombuffer(b"".join(stored), ENTRY), np.cumsum([0, *map(len, stored)]) // ENTRY.itemsize
        return sparse.csr_array((entries["value"].copy(), entries["index"].copy(), ends), (len(stored), self.width))

    def to_json(self, vectors: Any) -> list[Any]:
        rows = (np.frombuffer(blob, ENTRY) for blob in self.to_bytes(vectors))
        return [{"indices": row["index"].tolist(), "values": row["value"].tolist()} for row in rows]

    def check_outputs(self, inputs: Sequence[Any]) -> Floats:
        """The weights summed over ranges of the vocabulary, since nearly every single weight is zero."""
        weights = (self.embed(inputs, role).toarray() for role in ("query", "document"))
        return np.stack([columns.sum(1) for matrix in weights for columns in np.array_split(matrix, 8, 1)], -1)

    def compatibility_warnings(self) -> list[str]:
        warnings = super().compatibility_warnings()
        if self.backbone.auto is not transformers.AutoModelForMaskedLM:
            warnings.append("sentence-transformers opens only sparse models that are masked language models.")
        return warnings

    def _network_class(self, config: Any) -> Any:
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        auto = transformers.AutoModelForMaskedLM if is_masked else language_class(config, False)
        if auto and not config.is_encoder_decoder:
            return auto
        raise ModelError(f"model.pooling=splade needs logits for each token, and a {config.model_type} model has none.")

    def _open_stages(self, origin: Source) -> list[Stage]:
        backbone = self.backbone
        if backbone.untrained_head and self.placement.training and not self.placement.new_adapter:
            log.warning("%s has no language head, so a new one is trained, which takes longer.", self.source.name)
        else:
            refuse_missing(self.source, backbone.untrained_head)
        self._max_logits = MaxPooledLogits(LanguageHead(backbone.network, self.engine))
        return []

    def _full_width(self) -> int:
        return self.engine.trunk.vocab_size
