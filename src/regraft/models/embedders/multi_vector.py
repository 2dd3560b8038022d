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
from regraft.core.tokens import Tokens
from regraft.data.store import chunks
from regraft.engine.devices import to_device
from regraft.engine.engine import Hidden
from regraft.models.embedders.embedder import Embedder
from regraft.models.embedders.similarity import all_pairs, paired
from regraft.models.embedders.stages import Dense, Normalize, Stage, projection
from regraft.models.embedders.token_formats import USUAL_READING
from regraft.models.loading.source import Source
from regraft.models.model import Floats

NEW_WIDTH, TEXTS_AT_ONCE = 128, 256


class MultiVectorEmbedder(Embedder):
    """`embed` gives a list with an array [tokens, width] for each text."""

    card = "A multi-vector embedder", "sentence-similarity", 'model.embed(["a text"], role="query")'
    onnx_output = None
    family = "tokens"

    def tokenize(self, texts: Sequence[str], role: str | None) -> list[Tokens]:
        """A sequence's `reads` are the positions that get a vector."""
        skipped = self._skipped if (role or "document") in self.described.reading["skipping_roles"] else ()
        expansion, sequences = self.described.reading["expansion"] if role == "query" else None, []
        for own in super().tokenize(texts, role):
            if expansion:
                count = max(expansion["length"] - len(own), 0)
                own = replace(
                    own, ids=own.ids + (self._filler,) * count, masked_tail=0 if expansion.get("attend") else count
                )
            reads = tuple(place for place, token in enumerate(own.ids) if token not in skipped)
            sequences.append(replace(own, reads=reads or (0,)))
        return sequences

    def forward(self, sequences: Sequence[Tokens], layers: Sequence[int] | None = None) -> Tensor:
        """[sequences, 1, most tokens, width], with zeros past a sequence's own."""

        def read(hidden: Hidden) -> Sequence[Tensor]:
            rows = [path[list(own.reads)] for path, own in zip(hidden.paths, hidden.sequences, strict=True)]
            return torch.split(self.stages(hidden.take(np.concatenate(rows))[:, 0]), list(map(len, rows)))

        return self.engine.map(sequences, read, longest=max(len(own.reads) for own in sequences))[:, None]

    def embed_tokens(self, sequences: Sequence[Tokens], *cut: Any) -> list[Floats]:
        found: list[Floats] = []
        for own in chunks(sequences, TEXTS_AT_ONCE):
            with self.inference():
                vectors = self.check_finite(self(own)[:, 0].cpu().numpy())
            found += [rows[: len(sequence.reads)].copy() for rows, sequence in zip(vectors, own, strict=True)]
        return found

    def joined(self, parts: list[Any], width: int) -> list[Floats]:
        return [own for part in parts for own in part]

    def scores(self, queries: Any, documents: Any) -> Tensor:
        if not (len(queries) and len(documents)):
            return torch.empty(len(queries), len(documents))
        padded, blocks = self._padded(documents), chunks(queries, TEXTS_AT_ONCE)
        return torch.cat([all_pairs(self._padded(own), padded, self.comparison) for own in blocks])

    def similarity(self, queries: Any, documents: Any) -> Floats:
        many = ([own] if getattr(own, "ndim", 0) == 2 else own for own in (queries, documents))
        scores: Floats = self.scores(*many).cpu().numpy()
        return scores

    def paired(self, first: Any, second: Any) -> Floats:
        scores: Floats = paired(self._padded(first), self._padded(second), self.comparison).cpu().numpy()
        return scores

    def from_bytes(self, stored: list[bytes]) -> list[Floats]:
        return [np.frombuffer(own, np.float32).reshape(-1, self.width) for own in stored]

    def check_outputs(self, inputs: Sequence[Any]) -> Floats:
        means = [[own.mean(0) for own in self.embed(inputs, role)] for role in ("query", "document")]
        return np.stack(means, -1)

    def _padded(self, texts: Any) -> Tensor:
        return to_device(pad_sequence([torch.tensor(np.asarray(own)) for own in texts], batch_first=True), self.device)

    def _open_stages(self, origin: Source) -> list[Stage]:
        """A backbone that has none gets a projection if it is to be trained. Otherwise its states are the vectors."""
        tokenizer, reading = self.backbone.tokenizer, self.described.reading or USUAL_READING
        self.described = replace(self.described, reading=reading)
        vocabulary = tokenizer.get_vocab()
        for marker in reading["markers"]:
            token = next((own for own in (marker, marker.strip()) if own in vocabulary), None)
            if token and tokenizer.tokenize(token) != [token]:
                tokenizer.add_tokens([AddedToken(token, normalized=False, special=True)], special_tokens=True)
        self._skipped = {vocabulary[word] for word in reading["skipped"] if word in vocabulary}
        filler = (reading["expansion"] or {}).get("token") or tokenizer.mask_token or tokenizer.eos_token
        self._filler: int = vocabulary.get(filler)
        if reading["expansion"] and self._filler is None:
            raise ModelError(f"{self.source.name} fills its queries up with {filler}, which is no token of its own.")
        stages = super()._open_stages(origin)
        if self.backbone.placement.training and not any(isinstance(own, Dense) for own in stages):
            # Orthogonal, so that it begins by keeping the backbone's angles as well as it can.
            stages = [projection(nn.init.orthogonal_(torch.empty(NEW_WIDTH, self.engine.width))), Normalize({})]
        return stages or [Normalize({})]
