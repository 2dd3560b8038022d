"""Remembers on disk which probes a model has passed, so that its next run starts sooner."""

import json
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from regraft.core.files import cache_home
from regraft.engine.fast_paths import is_plain

FOLDER = "probes-1"


class ProbeCache:
    """Only what passed is kept. A failure is found anew each time, with its message."""

    def __init__(self, key: object | None = None) -> None:
        """The `repr` of `key` says all that the probes depend on, besides the code. With None, nothing is kept."""
        self._key = key and xxhash.xxh3_128_hexdigest(ascii((key, _code_version(), is_plain())).encode())

    def get(self, probe: str) -> Any:
        """What `put` was given in an earlier run, or None."""
        with suppress(OSError, ValueError):
            return json.loads(self._path(probe).read_bytes()) if self._key else None
        return None

    def put(self, probe: str, result: Any = True) -> None:
        """A file that is cut short is no JSON, so it counts as missing."""
        if self._key:
            with suppress(OSError):
                self._path(probe).parent.mkdir(parents=True, exist_ok=True)
                self._path(probe).write_text(json.dumps(result))

    def _path(self, probe: str) -> Path:
        return cache_home() / FOLDER / f"{self._key}-{probe}.json"


@cache
def _code_version() -> tuple[Any, ...]:
    """Our own version stays the same between the commits that a user may install, so our files are hashed."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return xxhash.xxh3_128_hexdigest(sources), *map(version, ("torch", "transformers", "tokenizers", "peft"))
