"""Examples on disk and memory-mapped, so that a data set takes eight bytes of memory a row."""

import json
import mmap
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

import xxhash

from regraft.errors import RunError

T = TypeVar("T")


class Store(Generic[T]):
    """A read-only sequence of records, each a tuple of JSON values that `build` makes an example of.

    The file has no name and goes with the process, so there is no cache to go stale or to clean.
    """

    def __init__(self, records: Iterable[Any], build: Callable[..., T]) -> None:
        self._build = build
        self._offsets = array("q", [0])
        digest = xxhash.xxh3_128()
        try:
            with tempfile.TemporaryFile() as file:
                for record in records:
                    line = json.dumps(record, default=str).encode()
                    digest.update(line)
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
        return self._build(*json.loads(self._bytes[self._offsets[index] : self._offsets[index + 1]]))

    def take(self, places: Iterable[int]) -> "Store[T]":
        return Store((json.loads(self._bytes[self._offsets[i] : self._offsets[i + 1]]) for i in places), self._build)

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))


def chunks(items: Iterable[T], size: int = 1024) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def text_hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
