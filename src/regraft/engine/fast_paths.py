"""Decides whether a fast path may be used: a device's tuning, or a private torch operation. Each has a fallback."""

import os
from collections.abc import Callable, Hashable
from functools import cache

from regraft.core.errors import summarize
from regraft.core.progress import log


def is_plain() -> bool:
    """Whether REGRAFT_PLAIN turns all fast paths off."""
    return os.environ.get("REGRAFT_PLAIN", "0") not in ("", "0")


def works(trial: Callable[..., bool], *arguments: Hashable) -> bool:
    """Whether a fast path may be used. `trial` runs it on a small case and checks the answer.

    A trial runs once, at any point of a run, so it must not draw random numbers.
    """
    return not is_plain() and _passes(trial, *arguments)


@cache
def _passes(trial: Callable[..., bool], *arguments: Hashable) -> bool:
    try:
        if trial(*arguments):
            return True
        reason = "a wrong result"
    except Exception as error:  # A private operation may change in any way.
        reason = summarize(error)
    log.warning("A fast path fails with this torch (%s: %s), so a slower one is used.", trial.__name__, reason)
    return False
