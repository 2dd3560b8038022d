"""Writes a file that a user names, replacing an existing one only if regraft wrote it and it is unchanged.

The proof is a receipt: the file's hash, kept in an extended attribute and in the cache.
"""

import os
import shutil
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import xxhash

from regraft.core.errors import Interrupted, RunError, SettingsError
from regraft.core.files import cache_home, draft_path, file_hash, file_state, fsync_files, unused_name
from regraft.core.run_files import LOGS, RECORD, enclosing_run, is_run
from regraft.core.signals import handle_stop_signals

FORMAT = 1
ATTRIBUTE = f"user.regraft.written-{FORMAT}"


def has_receipt(path: Path) -> bool:
    """Whether the file matches a receipt in its extended attribute or in the cache. Either may be missing."""
    receipts = []
    with suppress(OSError, AttributeError):
        receipts.append(os.getxattr(path, ATTRIBUTE))
    with suppress(OSError):
        receipts.append(_cached_receipt_path(path).read_bytes())
    return bool(receipts) and file_hash(path).encode() in receipts


class Output:
    """An output file. It is checked on construction, so that a refusal comes before the work."""

    def __init__(
        self,
        name: str | Path,
        inputs: Iterable[Path] = (),
        overwrite: bool = False,
        is_ours: Callable[[Path], bool] = has_receipt,
    ) -> None:
        self.name, self.path = Path(name), Path(os.path.realpath(Path(name).expanduser()))
        self._initial_state = file_state(self.path)
        if self._initial_state is None:
            return
        if not self.path.is_file():
            raise SettingsError(f"The output {name} must be a file.")
        for input_path in filter(Path.exists, inputs):
            if self.path.samefile(input_path) or self.path.is_relative_to(input_path.resolve()):
                raise SettingsError(f"The output {name} would replace the data or the model. Pick another name.")
        is_run_file = self.path.name in (RECORD, *LOGS) and is_run(self.path.parent)
        if enclosing_run(self.path) or (is_run_file and not is_ours(self.path)):
            raise SettingsError(f"The output {name} belongs to a run. Pick another name.")
        if not (overwrite or self.path.stat().st_size == 0 or is_ours(self.path)):
            raise SettingsError(
                f"{name} exists, and is not a file as regraft wrote it, so it is left alone. Pick another name, "
                "or replace it with --overwrite (overwrite=True in Python)."
            )

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a temporary path to write to. On any failure, the existing file is left as it was."""
        with handle_stop_signals(_interrupt), draft_path(self.path) as draft:
            yield draft
            fsync_files(draft)
            digest = file_hash(draft).encode()
            with suppress(OSError, AttributeError):
                os.setxattr(draft, ATTRIBUTE, digest)
            if file_state(self.path) not in (None, self._initial_state):
                draft.replace(fallback := unused_name(self.path, "new"))
                raise RunError(f"Something else wrote {self.name} meanwhile, so the result is in {fallback}.")
            with suppress(OSError):
                shutil.copymode(self.path, draft)
            draft.replace(self.path)
        with suppress(OSError):
            _cached_receipt_path(self.path).parent.mkdir(parents=True, exist_ok=True)
            _cached_receipt_path(self.path).write_bytes(digest)


def _cached_receipt_path(path: Path) -> Path:
    return cache_home() / f"written-{FORMAT}" / xxhash.xxh3_128_hexdigest(os.fsencode(path))


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Turn SIGTERM into an exception, so that the draft is cleaned up."""
    raise Interrupted(number) if number == signal.SIGTERM else KeyboardInterrupt
