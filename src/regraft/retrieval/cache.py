"""Document vectors on disk, by the content of both the model and the text, so that none can be stale."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
import xxhash

from regraft.errors import RunError
from regraft.files import cache_home
from regraft.retrieval.embedder import Embedder
from regraft.retrieval.search import Embed, Vectors
from regraft.tokens import Tokens
from regraft.world import local_part

FORMAT = 1


def cache_folder() -> Path:
    return cache_home() / f"vectors-{FORMAT}"


def cached_documents(model: Embedder, dimensions: int | None = None, layers: int | None = None) -> Embed:
    """A function that embeds documents. Each call's new vectors are on disk when it returns."""
    path = cache_folder() / f"{_model_key(model, dimensions, layers)}.sqlite"

    def look_up(keys: list[bytes]) -> dict[bytes, bytes]:
        with _opened(path) as store:
            return dict(
                row for key in keys for row in store.execute("SELECT key, vector FROM vectors WHERE key = ?", (key,))
            )

    def keep(fresh: dict[bytes, bytes]) -> None:
        with _opened(path) as store, store:
            store.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", fresh.items())

    def embed(texts: list[str]) -> Vectors:
        # Keyed by tokens, so the tokenizer, the prompt and the limit are all accounted for.
        sequences = model.tokenize(texts, "document")
        keys = [_text_key(sequence) for sequence in sequences]
        found = model.world.on_main(partial(look_up, keys))  # So that all processes go on to compute the same ones.
        if missing := {key: sequence for key, sequence in zip(keys, sequences, strict=True) if key not in found}:
            vectors = model.embed_tokens(list(missing.values()), dimensions, layers)
            fresh = {key: vector.tobytes() for key, vector in zip(missing, vectors, strict=True)}
            model.world.on_main(partial(keep, fresh))
            found |= fresh
        return np.stack([np.frombuffer(found[key], np.float32) for key in keys])

    return embed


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
    return xxhash.xxh3_128_digest(np.array([sequence.start, *sequence.ids]).tobytes())


def _model_key(model: Embedder, dimensions: int | None, layers: int | None) -> str:
    backbone = model.backbone
    config = {key: value for key, value in backbone.network.config.to_dict().items() if not key.startswith("_")}
    scalings = [module.scaling for module in model.modules() if hasattr(module, "lora_A")]
    stages = [(type(stage).__name__, stage.config) for stage in model.stages]
    facts = [config, scalings, stages, model.pooling, backbone.engine.causal, backbone.precision, dimensions, layers]
    if (model.settings.similarity, model.settings.dimensions) != ("cosine", 0):  # Else the key is the first release's.
        facts += [model.settings.similarity, model.settings.dimensions]
    digest = xxhash.xxh3_128(json.dumps(facts, sort_keys=True, default=str).encode())
    for name, tensor in model.state_dict().items():
        # A pooler is never used, and is random where the checkpoint has none.
        if isinstance(tensor, torch.Tensor) and ".pooler." not in name:
            digest.update(local_part(tensor).cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    parts = model.world.all_gather(digest.digest()) if model.world.sharded else [digest.digest()]
    return xxhash.xxh3_128_hexdigest(b"".join(parts))
