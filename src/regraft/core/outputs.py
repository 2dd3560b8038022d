"""The one guarded way to write a file that a user names. We replace only what we wrote, as we wrote it."""

import os
import shutil
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import xxhash

from regraft.core.errors import Interrupted, RunError, SettingsError
from regraft.core.files import cache_home, draft_path, file_hash, fsync_files, unused_name
from regraft.core.run_files import LOGS, RECORD, enclosing_run, is_run
from regraft.core.signals import handle_stop_signals

FORMAT = 1
ATTRIBUTE = f"user.regraft.written-{FORMAT}"


def has_receipt(path: Path) -> bool:
    return bool(receipts := _receipts(path)) and file_hash(path).encode() in receipts


def _receipts(path: Path) -> list[bytes]:
    """The file's own outlives a container's cache. The cache's serves where files can have none."""
    receipts = []
    with suppress(OSError, AttributeError):
        receipts.append(os.getxattr(path, ATTRIBUTE))
    with suppress(OSError):
        receipts.append(_receipt_of(path).read_bytes())
    return receipts


class Output:
    """Checked when it is made, so that a refusal comes before the work."""

    def __init__(
        self,
        name: str | Path,
        inputs: Iterable[Path] = (),
        overwrite: bool = False,
        is_ours: Callable[[Path], bool] = has_receipt,
    ) -> None:
        self.name, self.path = Path(name), Path(os.path.realpath(Path(name).expanduser()))
        self._found = self._state()
        if self._found is None:
            return
        if not self.path.is_file():
            raise SettingsError(f"The output {name} must be a file.")
        for own in filter(Path.exists, inputs):
            if self.path.samefile(own) or self.path.is_relative_to(own.resolve()):
                raise SettingsError(f"The output {name} would replace the data or the model. Pick another name.")
        if enclosing_run(self.path) or (
            self.path.name in (RECORD, *LOGS) and is_run(self.path.parent) and not is_ours(self.path)
        ):
            raise SettingsError(f"The output {name} belongs to a run. Pick another name.")
        if not (overwrite or self.path.stat().st_size == 0 or is_ours(self.path)):
            raise SettingsError(
                f"{name} exists, and is not a file as regraft wrote it, so it is left alone. Pick another name, "
                "or replace it with --overwrite (overwrite=True in Python)."
            )

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a path to write at. A failure never costs the file that was there."""
        with handle_stop_signals(_interrupt), draft_path(self.path) as draft:
            yield draft
            fsync_files(draft)
            digest = file_hash(draft).encode()
            with suppress(OSError, AttributeError):
                os.setxattr(draft, ATTRIBUTE, digest)
            if self._state() not in (None, self._found):
                draft.replace(aside := unused_name(self.path, "new"))
                raise RunError(f"Something else wrote {self.name} meanwhile, so this command's result is in {aside}.")
            with suppress(OSError):
                shutil.copymode(self.path, draft)
            draft.replace(self.path)
        with suppress(OSError):
            _receipt_of(self.path).parent.mkdir(parents=True, exist_ok=True)
            _receipt_of(self.path).write_bytes(digest)

    def _state(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            found = self.path.stat()
            return found.st_ino, found.st_size, found.st_mtime_ns
        return None


def _receipt_of(path: Path) -> Path:
    return cache_home() / f"written-{FORMAT}" / xxhash.xxh3_128_hexdigest(os.fsencode(path))


def _interrupt(number: int, frame: FrameType | None) -> None:
    """SIGTERM would end the process with its draft left behind."""
    raise Interrupted(number) if number == signal.SIGTERM else KeyboardInterrupt
