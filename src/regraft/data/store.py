"""Examples on disk and memory-mapped, so that a data set takes eight bytes of memory a row."""

import base64
import json
import mmap
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time
from decimal import Decimal
from itertools import islice
from typing import Any, Generic, TypeVar

import xxhash

from regraft.core.errors import RunError

T = TypeVar("T")
TAG = "\0regraft"
WRITTEN_TAG = json.dumps(TAG).encode()
READERS: dict[str, Callable[[str], Any]] = {"bytes": base64.b64decode, "Decimal": Decimal}
READERS |= {"datetime": datetime.fromisoformat, "date": date.fromisoformat, "time": time.fromisoformat}


class Store(Generic[T]):
    """A read-only sequence of records, each a tuple of values that `build` makes an example of.

    The file has no name and goes with the process, so there is no cache to go stale or to clean.
    """

    def __init__(self, records: Iterable[Any], build: Callable[..., T]) -> None:
        self._build = build
        self._offsets = array("q", [0])
        self._objects: list[Any] = []  # Those that have no form on disk, such as images.
        digest = xxhash.xxh3_128()
        try:
            with tempfile.TemporaryFile() as file:
                for record in records:
                    line = json.dumps(record, default=self._tagged).encode()
                    digest.update(json.dumps(record, default=_content).encode() if WRITTEN_TAG in line else line)
                    self._offsets.append(self._offsets[-1] + file.write(line))
                file.flush()
                self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if len(self) else b""
        except OSError as error:
            folder = tempfile.gettempdir()
            raise RunError(f"Cannot keep the data in {folder}: {error.strerror}. Point TMPDIR elsewhere.") from None
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> T:
        return self._build(*self._record(index))

    def take(self, places: Iterable[int]) -> "Store[T]":
        return Store(map(self._record, places), self._build)

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))

    def _record(self, index: int) -> Any:
        line = self._bytes[self._offsets[index] : self._offsets[index + 1]]
        return json.loads(line, object_hook=self._untagged if WRITTEN_TAG in line else None)

    def _tagged(self, value: Any) -> dict[str, Any]:
        kind = next((own for own in (bytes, datetime, date, time, Decimal) if isinstance(value, own)), None)
        if kind is None:
            self._objects.append(value)
            return {TAG: ["object", len(self._objects) - 1]}
        return {TAG: [kind.__name__, base64.b64encode(value).decode() if kind is bytes else str(value)]}

    def _untagged(self, found: dict[str, Any]) -> Any:
        if TAG not in found:
            return found
        kind, written = found[TAG]
        return self._objects[written] if kind == "object" else READERS[kind](written)


def _content(value: Any) -> str:
    """An image's own text holds its address in memory, which differs after a restart."""
    return xxhash.xxh3_128_hexdigest(value.tobytes()) if hasattr(value, "tobytes") else str(value)


def chunks(items: Iterable[T], size: int = 1024) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def text_hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
