"""A model's outputs on disk, by the content of both the model and the text, so that none can be stale."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash

from regraft.core.errors import RunError
from regraft.core.files import cache_home
from regraft.core.tokens import Tokens
from regraft.data.store import chunks
from regraft.engine.parallel.world import World, local_shard
from regraft.models.embedders.embedder import Embedder
from regraft.models.model import Floats
from regraft.models.reranker import Reranker
from regraft.models.text_model import TextModel

T = TypeVar("T")
FORMAT = 1
KEY_BYTES, KEYS_AT_ONCE = 16, 512


def cache_folder() -> Path:
    return cache_home() / f"vectors-{FORMAT}"


class DiskCache:
    """One model's file. The first process reads and writes it, so that all go on to compute the same things."""

    def __init__(self, world: World, name: str) -> None:
        self.world, self.path = world, cache_folder() / f"{name}.sqlite"
        self._read([])  # So that a folder that cannot be written shows before any work.

    def get_or_compute(
        self, inputs: Mapping[bytes, T], compute: Callable[[list[T]], list[bytes]]
    ) -> dict[bytes, bytes]:
        """The outputs, by the inputs' keys. What is new is on disk when this returns."""
        found = self._read(list(inputs))
        if missing := [key for key in inputs if key not in found]:
            fresh = dict(zip(missing, compute([inputs[key] for key in missing]), strict=True))
            self.world.on_main(partial(self._write, fresh))
            found |= fresh
        return found

    def _of_sequences(
        self, sequences: list[Tokens], compute: Callable[[list[Tokens]], list[bytes]]
    ) -> tuple[list[bytes], list[bytes]]:
        """Each one's key and output. The keys are of tokens, so the tokenizer, prompt and limit are accounted for."""
        keys = list(map(_text_key, sequences))
        found = self.get_or_compute(dict(zip(keys, sequences, strict=True)), compute)
        return keys, [found[key] for key in keys]

    def _read(self, keys: list[bytes]) -> dict[bytes, bytes]:
        def look_up() -> dict[bytes, bytes]:
            with _opened(self.path) as store:
                asking = "SELECT key, vector FROM vectors WHERE key IN ({})".format
                return dict(
                    row
                    for own in chunks(keys, KEYS_AT_ONCE)
                    for row in store.execute(asking(",".join("?" * len(own))), own)
                )

        return self.world.on_main(look_up)

    def _write(self, fresh: dict[bytes, bytes]) -> None:
        with _opened(self.path) as store, store:
            store.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", fresh.items())


class VectorCache(DiskCache):
    def __init__(self, model: Embedder, dimensions: int | None = None, layers: int | None = None) -> None:
        stages = [(type(stage).__name__, stage.config) for stage in model.stages]
        facts = [stages, model.pooling, model.engine.causal, model.backbone.precision, dimensions, layers]
        if (model.settings.similarity, model.settings.dimensions) != ("cosine", 0):  # Else it is the first release's.
            facts += [model.settings.similarity, model.settings.dimensions]
        super().__init__(model.world, _model_key(model, facts))
        self.model, self._cut = model, (dimensions, layers)

    def embed(self, texts: Sequence[str], role: str) -> tuple[bytes, Any]:
        """Their keys, end to end, and their vectors."""
        keys, found = self._of_sequences(self.model.tokenize(texts, role), self._compute)
        return b"".join(keys), self.model.from_bytes(found)

    def _compute(self, sequences: list[Tokens]) -> list[bytes]:
        return self.model.to_bytes(self.model.embed_tokens(sequences, *self._cut))

    def stored(self, joined: bytes) -> Any:
        keys = [joined[start : start + KEY_BYTES] for start in range(0, len(joined), KEY_BYTES)]
        if (found := self._read(keys)).keys() != {*keys}:
            raise RunError(f"The vector cache {self.path} was deleted while it was in use. Run the command again.")
        return self.model.from_bytes([found[key] for key in keys])


class ScoreCache(DiskCache):
    def __init__(self, model: Reranker) -> None:
        facts = [model.saved_settings(), model.column, model.backbone.precision]
        super().__init__(model.world, _model_key(model, facts))
        self.model = model

    def score(self, pairs: Sequence[tuple[str, str]]) -> Floats:
        _, found = self._of_sequences(self.model.tokenize(pairs), self._compute)
        return np.frombuffer(bytearray().join(found), np.float32)

    def _compute(self, sequences: list[Tokens]) -> list[bytes]:
        return [own.tobytes() for own in self.model.score_tokens(sequences)]


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=60)) as store:
            store.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
            yield store
    except (OSError, sqlite3.Error) as error:
        raise RunError(f"Cannot use the vector cache {path}: {error}. Delete it, or set REGRAFT_CACHE.") from error


def _text_key(sequence: Tokens) -> bytes:
    more = [-1, sequence.masked_tail, *sequence.reads] if sequence.reads else []
    more += [-2, *sequence.segments] if sequence.segments else []
    return xxhash.xxh3_128_digest(np.array([sequence.start, *sequence.ids, *more]).tobytes())


def _model_key(model: TextModel, facts: list[Any]) -> str:
    config = {key: value for key, value in model.backbone.network.config.to_dict().items() if not key.startswith("_")}
    scalings = [module.scaling for module in model.modules() if hasattr(module, "lora_A")]
    digest = xxhash.xxh3_128(json.dumps([config, scalings, *facts], sort_keys=True, default=str).encode())
    for name, tensor in model.state_dict().items():
        # An embedder never uses a pooler, which is random where the checkpoint has none.
        if isinstance(tensor, torch.Tensor) and not (".pooler." in name and model.kind == "embed"):
            digest.update(local_shard(tensor).cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    parts = model.world.all_gather(digest.digest()) if model.world.sharded else [digest.digest()]
    return xxhash.xxh3_128_hexdigest(b"".join(parts))
