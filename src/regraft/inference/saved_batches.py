"""Saves each batch's results beside the output until that is written, so that a stopped command goes on."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import PydanticSerializationError, to_json

from regraft.core.files import atomic_write, folder_lock, remove_dead_drafts
from regraft.core.outputs import Output
from regraft.core.progress import log
from regraft.data.store import content_hash
from regraft.engine.parallel.world import World

T = TypeVar("T")
FORMAT = 1
ENTRY = re.compile(r"[0-9a-f]{32}\.json")


class SavedBatches:
    """A file for each result, named by a hash of all that it depends on. So no other command's result is ever taken."""

    def __init__(self, folder: Path | None, world: World, identity: Any) -> None:
        """With no `folder`, nothing is saved. `identity` is what every result depends on, such as the weights."""
        self.folder, self.world, self._identity = folder, world, content_hash([FORMAT, identity])
        self.reused = 0
        self._choice: tuple[Path, Any] | None = None

    def first_choice(self, choice: T) -> T:
        """What the first command of this identity chose, such as its seed. It is saved with the first result."""
        if self.folder is None:
            return choice
        path = self.folder / f"{self._identity}.json"
        earlier: T | None = self.world.on_main(partial(_read, path))
        self._choice = (path, choice) if earlier is None else None
        return choice if earlier is None else earlier

    def get(self, key: Any, compute: Callable[[], T]) -> T:
        """The saved result, or else `compute()`, which must give JSON values. Every process must call this."""
        if self.folder is None:
            return compute()
        path = self.folder / f"{content_hash([self._identity, key])}.json"
        result: T | None = self.world.on_main(partial(_read, path))
        if result is None:
            result = compute()
            if self._choice:
                self.world.on_main(partial(_write, *self._choice))
            self._choice = None
            self.world.on_main(partial(_write, path, result))
        else:
            self.reused += 1
        return result


@contextmanager
def saving_batches(output: Output | None, world: World, identity: Callable[[], Any]) -> Iterator[SavedBatches]:
    """What was saved is removed if the block ends well. Nothing is saved for standard output."""
    if output is None:
        yield SavedBatches(None, world, None)
        return
    folder = output.path.with_name(f".{output.path.name[:200]}.partial-regraft")
    with ExitStack() as cleanup:
        world.on_main(partial(cleanup.enter_context, folder_lock(folder / "lock", f"writing {output.name}")))
        saved, has_earlier = SavedBatches(folder, world, world.on_main(identity)), bool(_entries(folder))
        try:
            yield saved
        except BaseException:
            if _entries(folder):
                log.info("The finished batches are saved in %s. The same command goes on from them.", folder)
            raise
        if has_earlier and saved.reused:
            log.info("Went on from the batches that a stopped command had saved.")
        elif has_earlier:
            log.info("A stopped command's batches were of other settings, data or weights, and were not used.")
        if world.is_main:
            remove_dead_drafts(folder)
            for path in _entries(folder):
                path.unlink()
    if world.is_main:
        with suppress(OSError):  # It stays if it holds anything else.
            folder.rmdir()


def _entries(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if ENTRY.fullmatch(path.name)]


def _read(path: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _write(path: Path, result: Any) -> None:
    try:
        content = to_json(result)  # For vectors, several times as fast as `json`.
    except PydanticSerializationError:  # A text has a lone surrogate.
        content = json.dumps(result).encode()
    with atomic_write(path) as draft:
        draft.write_bytes(content)
