"""Digests of the files and keys of a model's folder that its outputs depend on."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from regraft.core.files import file_hash, read_json

# Besides the weights. An adapter has its own tokenizer and heads, so it depends on its base's network alone.
NETWORK_FILES = ("config.json", "adapter_config.json", "configuration_*.py", "modeling_*.py")
TOKENIZER_FILES = ("tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt", "*.model", "tokenization_*.py")
MODULE_FILES = ("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "[0-9]*_*/*")
OTHER_FILES = ("angle[._]config*", "artifact.metadata", "*processor_config.json")
# Keys that change no output.
INERT = re.compile(
    r"(transformers|peft)_version|__version__|(_|base_model_)?name_or_path|revision|inference_mode|chat_template"
    r"|use_cache|gradient_checkpointing|initializer_range|(torch_)?dtype|.*(dropout|pdrop).*"
)


def digests_of(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    return {
        path.relative_to(folder).as_posix(): digest_of(_without_inert_keys(read_json(path)))
        if re.search(r"(config.*|modules)\.json$", path.name)
        else hash_once(path)
        for path in paths
    }


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def hash_once(path: Path) -> str:
    """`file_hash`, which is computed again only if the file was touched."""
    status = path.stat()
    return _hash(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(4096)
def _hash(path: Path, *status: int) -> str:
    return file_hash(path)


def _without_inert_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_inert_keys(item) for key, item in value.items() if not INERT.fullmatch(key)}
    return value
