"""Logging and progress, both on stderr. Progress is a bar on a terminal, and an occasional line elsewhere."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from regraft.core.errors import RunError
from regraft.core.redaction import hide

log = logging.getLogger("regraft")
console = Console(stderr=True)

SECONDS_BETWEEN_LINES = 20
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, so that data cannot send commands to a terminal."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _sanitize(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (safe := printable(hide(message))) != message:
        record.msg, record.args = safe, ()
    return True


log.addFilter(_sanitize)


@contextmanager
def to_stdout() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        if isinstance(error, BrokenPipeError):  # The reader, such as `head`, closed the pipe.
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python's final flush would fail again on exit.
        raise RunError(f"Cannot write to standard output: {error.strerror}.") from None


def is_verbose() -> bool:
    return os.environ.get("REGRAFT_VERBOSE", "0") not in ("", "0")


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _ConsoleHandler(logging.Handler):
    """Prints through the console that draws the progress bar, so that the two do not collide."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_first_process():
            console.print(Text(record.getMessage()), soft_wrap=True)


def show_notices(level: int = logging.INFO) -> None:
    log.handlers, log.propagate = [_ConsoleHandler()], False
    log.setLevel(level)


@contextmanager
def track(label: str, total: int | None, done: int = 0, show_bar: bool = True) -> Iterator[Callable[[int, str], None]]:
    """Yield `advance(count, detail)`. `show_bar=False` is for work whose results may go to the same terminal."""
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[detail]}")
    show_bar = show_bar and is_first_process() and (console.is_terminal or console.is_jupyter)
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=total, completed=done, detail="")
    started = last_line = time.monotonic()
    initial = done

    def advance(count: int, detail: str) -> None:
        nonlocal done, last_line
        now, done = time.monotonic(), done + count
        if total is not None and done > initial:
            left = timedelta(seconds=round((total - done) * (now - started) / (done - initial)))
            detail = f"{detail}  {left} left".strip()
        bar.update(task, completed=done, detail=detail)
        if not show_bar and now - last_line >= SECONDS_BETWEEN_LINES:
            last_line = now
            log.info("%s %s  %s", label, done if total is None else f"{done}/{total}", detail)

    with bar if show_bar else nullcontext():
        yield advance
