"""Turns Ctrl-C and SIGTERM into a request to stop at the next safe point."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from regraft.core.errors import Interrupted
from regraft.core.progress import log


@contextmanager
def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    # Only the main thread may set handlers, and only it gets signals.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number in previous:
            signal.signal(number, previous[number])


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        self._raises_at_once = False

    @contextmanager
    def at_once(self, safe: bool) -> Iterator[None]:
        """If `safe`, a signal raises `Interrupted` immediately in this block. Use it where no weights change."""
        self._raises_at_once = safe
        try:
            yield
        finally:
            self._raises_at_once = False

    def handle(self, number: int, frame: FrameType | None) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number
        if self._raises_at_once:
            raise Interrupted(number)
        log.warning("Stopping after this step, with a checkpoint. Ctrl-C again stops without one.")
