"""ColBERT's late interaction (Khattab and Zaharia, 2020): a vector for each token, compared by MaxSim."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tokenizers import AddedToken
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from regraft.core.errors import ModelError
from regraft.core.media import Content
from regraft.core.tokens import Tokens
from regraft.data.store import chunks
from regraft.engine.devices import to_device
from regraft.engine.engine import Hidden
from regraft.models.embedders.embedder import Embedder
from regraft.models.embedders.similarity import all_pairs, paired
from regraft.models.embedders.stages import Dense, Normalize, Stage, projection
from regraft.models.embedders.token_formats import DEFAULT_TOKEN_RULES
from regraft.models.loading.source import Source
from regraft.models.model import Floats

PROJECTION_WIDTH, TEXTS_AT_ONCE = 128, 256


class MultiVectorEmbedder(Embedder):
    """An embedder whose `embed` gives a list with an array [tokens, width] for each text."""

    card = "A multi-vector embedder", "sentence-similarity", 'model.embed(["a text"], role="query")'
    onnx_output = None
    family = "tokens"

    def tokenize(self, texts: Sequence[Content], role: str | None) -> list[Tokens]:
        """Tokenize the texts. Each sequence's `reads` are the positions that get a vector."""
        rules, sequences = self.description.reading, []
        skipped_ids = self._skipped_ids if (role or "document") in rules["skipping_roles"] else ()
        for sequence in super().tokenize(texts, role):
            if role == "query" and (expansion := rules["expansion"]):
                padding = (self._expansion_id,) * max(expansion["length"] - len(sequence), 0)
                masked_tail = 0 if expansion.get("attend") else len(padding)
                sequence = replace(sequence, ids=sequence.ids + padding, masked_tail=masked_tail)
            reads = tuple(position for position, token in enumerate(sequence.ids) if token not in skipped_ids)
            sequences.append(replace(sequence, reads=reads or (0,)))
        return sequences

    def forward(self, sequences: Sequence[Tokens], layers: Sequence[int] | None = None) -> Tensor:
        """The token vectors, [sequences, 1, most tokens, width], padded with zeros."""

        def read(hidden: Hidden) -> Sequence[Tensor]:
            rows = [path[list(sequence.reads)] for path, sequence in zip(hidden.paths, hidden.sequences, strict=True)]
            return torch.split(self.stages(hidden.take(np.concatenate(rows))[:, 0]), list(map(len, rows)))

        return self.engine.map(sequences, read, longest=max(len(sequence.reads) for sequence in sequences))[:, None]

    def embed_tokens(self, sequences: Sequence[Tokens], *dense_options: Any) -> list[Floats]:
        vectors: list[Floats] = []
        for batch in chunks(sequences, TEXTS_AT_ONCE):
            with self.inference():
                padded = self.check_finite(self(batch)[:, 0].cpu().numpy())
            vectors += [rows[: len(sequence.reads)].copy() for rows, sequence in zip(padded, batch, strict=True)]
        return vectors

    def concatenate(self, batches: list[Any], width: int) -> list[Floats]:
        return [vectors for batch in batches for vectors in batch]

    def scores(self, queries: Any, documents: Any) -> Tensor:
        if not (len(queries) and len(documents)):
            return torch.empty(len(queries), len(documents))
        padded, batches = self._pad(documents), chunks(queries, TEXTS_AT_ONCE)
        return torch.cat([all_pairs(self._pad(batch), padded, self.search_similarity) for batch in batches])

    def similarity(self, queries: Any, documents: Any) -> Floats:
        """The MaxSim scores. Either side may be a single text's [tokens, width]."""
        sides = ([side] if getattr(side, "ndim", 0) == 2 else side for side in (queries, documents))
        return self.scores(*sides).cpu().numpy()

    def paired(self, first: Any, second: Any) -> Floats:
        return paired(self._pad(first), self._pad(second), self.search_similarity).cpu().numpy()

    def from_bytes(self, stored: list[bytes]) -> list[Floats]:
        return [np.frombuffer(blob, np.float32).reshape(-1, self.width) for blob in stored]

    def check_outputs(self, inputs: Sequence[Any]) -> Floats:
        means = [[vectors.mean(0) for vectors in self.embed(inputs, role)] for role in ("query", "document")]
        return np.stack(means, -1)

    def _pad(self, texts: Any) -> Tensor:
        tensors = [torch.tensor(np.asarray(vectors)) for vectors in texts]
        return to_device(pad_sequence(tensors, batch_first=True), self.device)

    def _open_stages(self, origin: Source) -> list[Stage]:
        """Open the stages. A bare backbone gets a projection only in training; otherwise its states are used."""
        tokenizer, rules = self.backbone.tokenizer, self.description.reading or DEFAULT_TOKEN_RULES
        self.description = replace(self.description, reading=rules)
        vocabulary = tokenizer.get_vocab()
        add_markers(tokenizer, rules["markers"])
        self._skipped_ids = {vocabulary[token] for token in rules["skipped"] if token in vocabulary}
        filler = (rules["expansion"] or {}).get("token") or tokenizer.mask_token or tokenizer.eos_token
        self._expansion_id: int = vocabulary.get(filler)
        if rules["expansion"] and self._expansion_id is None:
            raise ModelError(f"{self.source.name} pads its queries with {filler}, which is not in its vocabulary.")
        stages = super()._open_stages(origin)
        if self.placement.training and not any(isinstance(stage, Dense) for stage in stages):
            # Orthogonal, so that at first it preserves the angles between hidden states as far as it can.
            return [projection(nn.init.orthogonal_(torch.empty(PROJECTION_WIDTH, self.engine.width))), Normalize({})]
        return stages or [Normalize({})]


def add_markers(tokenizer: Any, markers: Sequence[str]) -> None:
    """Keep the tokenizer from splitting those of the markers that are in its vocabulary."""
    for marker in markers:
        token = next((form for form in (marker, marker.strip()) if form in tokenizer.get_vocab()), None)
        if token and tokenizer.tokenize(token) != [token]:
            tokenizer.add_tokens([AddedToken(token, normalized=False, special=True)], special_tokens=True)
