"""Caches frozen towers' features in memory and on disk, by the tower's identity and the content of the media."""

import os
import shutil
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import xxhash
from cachetools import LRUCache
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from regraft.core.errors import RunError, SettingsError
from regraft.core.files import atomic_write, cache_home
from regraft.core.media import Media
from regraft.core.progress import log

FORMAT = 1
MEMORY_BYTES = 256 << 20
SIZE_VARIABLE, DEFAULT_GIGABYTES = "REGRAFT_FEATURE_CACHE_GB", 10.0
SPARE_BYTES = 2 << 30  # The cache leaves this much of the disk free, for checkpoints.
BLOCK_BYTES = 4096  # A file takes whole blocks, which matters for a table's small vectors.
EVICTED_SHARE = 0.1  # Of the limit, at a time, since each eviction lists the whole folder.

Features = dict[str, Tensor]


def _size_of(features: Features) -> int:
    return sum(tensor.nbytes for tensor in features.values())


# One for the process, so that a policy, its reference and its critic share it.
IN_MEMORY, _memory_lock = LRUCache[str, Features](MEMORY_BYTES, _size_of), threading.Lock()


def cached_features(identity: str, media: Media, compute: Callable[[], Features], on_disk: bool) -> Features:
    """The features of `media`, on the CPU. Callers must not change them."""
    return cached_batch(identity, [media], lambda _: [compute()], lambda _: on_disk)[0]


def cached_batch(
    identity: str,
    batch: Sequence[Media],
    compute: Callable[[list[Media]], Sequence[Features]],
    on_disk: Callable[[Media], bool],
) -> list[Features]:
    """`cached_features` for each of a batch. One call of `compute` gets all that are missing."""
    keys = {media: xxhash.xxh3_128_hexdigest(f"{identity} {media.digest}".encode()) for media in batch}
    disks = {media: _disk() if on_disk(media) else None for media in keys}
    found = {media: features for media, key in keys.items() if (features := _find(key, disks[media])) is not None}
    if missing := [media for media in keys if media not in found]:
        for media, features in zip(missing, compute(missing), strict=True):
            found[media] = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in features.items()}
    for media, key in keys.items():
        if disk := disks[media]:
            disk.keep(key, found[media])
        with _memory_lock, suppress(ValueError):  # They may be larger than the whole cache.
            IN_MEMORY[key] = found[media]
    return [found[media] for media in batch]


def _find(key: str, disk: "DiskFeatures | None") -> Features | None:
    with _memory_lock:
        features = IN_MEMORY.get(key)
    return disk.read(key) if features is None and disk else features


def weights_hash(tensors: Iterable[Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class DiskFeatures:
    """A file for each entry. Over the limit, those that were used longest ago are deleted.

    Any number of processes may share the folder. A failure costs only time, so it is no error.
    """

    def __init__(self, folder: Path, limit: float) -> None:
        self.folder, self.limit = folder, limit
        self._room = 0.0  # How many bytes this process may write before it measures the folder again.
        self._has_warned = False

    def read(self, key: str) -> Features | None:
        with suppress(OSError, SafetensorError):
            content = (self.folder / key).read_bytes()
            if xxhash.xxh3_64_digest(content[8:]) == content[:8]:
                return load(content[8:])
            (self.folder / key).unlink()  # It is damaged, and will be written again.
        return None

    def keep(self, key: str, features: Features) -> None:
        """Mark the entry as just used, or write it if it is not there."""
        path = self.folder / key
        with suppress(OSError):
            return os.utime(path)
        content = save(features)
        try:
            if self._make_room(_in_blocks(len(content) + 8)):
                with atomic_write(path) as draft:
                    draft.write_bytes(xxhash.xxh3_64_digest(content) + content)
        except (OSError, RunError) as error:
            if not self._has_warned:
                log.warning("Features are not cached on disk, which costs only time. Set REGRAFT_CACHE. %s", error)
            self._has_warned = True

    def _make_room(self, size: int) -> bool:
        if size > self._room:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            entries = []
            for path in self.folder.glob("[0-9a-f]*"):
                with suppress(OSError):  # Another process may have deleted it.
                    entries.append(((stat := path.stat()).st_mtime_ns, _in_blocks(stat.st_size), path))
            used = sum(size for _, size, _ in entries)
            limit = min(self.limit, used + shutil.disk_usage(self.folder).free - SPARE_BYTES)
            wanted = max(size, EVICTED_SHARE * limit)
            for _, evicted, path in sorted(entries):
                if used + wanted > limit:
                    path.unlink(missing_ok=True)
                    used -= evicted
            self._room = min(wanted, limit - used)
        if size > self._room:
            return False
        self._room -= size
        return True


def _in_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


def _disk() -> DiskFeatures | None:
    setting = os.environ.get(SIZE_VARIABLE) or DEFAULT_GIGABYTES
    try:
        limit = float(setting) * 1e9
    except ValueError:
        raise SettingsError(f"{SIZE_VARIABLE} must be a number of gigabytes, not {setting!r}.") from None
    return _open_disk(cache_home() / f"features-{FORMAT}", limit) if limit > 0 else None


_open_disk = cache(DiskFeatures)
