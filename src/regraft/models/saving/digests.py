"""Digests of the files and keys of a model's folder that its outputs depend on."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from regraft.core.files import file_hash, file_state, read_json

# An adapter has its own tokenizer and heads, so it depends only on its base's weights and on these files.
NETWORK_FILES = ["config.json", "adapter_config.json", "configuration_*.py", "modeling_*.py"]
# A frozen encoder also depends on its tokenizer, its sentence-transformers modules and its processor.
OTHER_FILES = ["tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt", "*.model", "tokenization_*.py"]
OTHER_FILES += ["modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "[0-9]*_*/*"]
OTHER_FILES += ["angle[._]config*", "artifact.metadata", "*processor_config.json"]
TEMPLATE_FILES = ["chat_template.*", "additional_chat_templates/*"]
# Config keys that change no output.
INERT = re.compile(
    r"(transformers|peft)_version|__version__|(_|base_model_)?name_or_path|revision|inference_mode|chat_template"
    r"|use_cache|gradient_checkpointing|initializer_range|(torch_)?dtype|.*(dropout|pdrop).*"
)


def file_digests(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    digests = {}
    for path in sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}):
        is_config = re.search(r"(config.*|modules)\.json$", path.name)
        digest = json_digest(_without_inert_keys(read_json(path))) if is_config else cached_file_hash(path)
        digests[path.relative_to(folder).as_posix()] = digest
    return digests


def json_digest(value: Any, sort_keys: bool = True) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=sort_keys).encode())


def sampled_weights_hash(folder: Path) -> str:
    """A hash of about 512 blocks of each weight file."""
    digest = xxhash.xxh3_128()
    for path in sorted(folder.glob("*model*")):
        if path.suffix in (".safetensors", ".bin"):
            with path.open("rb") as file:
                for offset in range(0, path.stat().st_size, max(path.stat().st_size // 512, 4096)):
                    file.seek(offset)
                    digest.update(file.read(4096))
    return digest.hexdigest()


def cached_file_hash(path: Path) -> str:
    """Like `file_hash`, but computed again only if the file was touched."""
    return _hash(path, file_state(path), path.stat().st_ctime_ns)


@lru_cache(4096)
def _hash(path: Path, *state: Any) -> str:
    return file_hash(path)


def _without_inert_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_inert_keys(child) for key, child in value.items() if not INERT.fullmatch(key)}
    return value
