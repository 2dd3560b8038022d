"""Calls a user's function in this process, whether it is sync or async, within a time limit."""

import asyncio
import inspect
import math
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
SECONDS_TO_CANCEL = 5
_LOOP_LOCK = threading.Lock()


class CallTimeout(TimeoutError):
    def __str__(self) -> str:
        return f"no answer within {self.args[0]:g} seconds"


class _TimeIsUp(BaseException):
    """It is no `Exception`, so that the interrupted code does not catch it."""


def call(function: Callable[[], Any], timeout: float | None) -> Any:
    """Return the function's result, awaited if need be. Raises what it raises, or `CallTimeout`."""
    if timeout is None:
        result = function()
    elif threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGVTALRM"):
        with _time_limit(timeout):
            result = function()
    else:  # Only the main thread can be interrupted, so a call that is late is left to itself.
        if wait([future := spawn_thread(function)], timeout).not_done:
            raise CallTimeout(timeout)
        result = future.result()
    return _await(result, timeout) if inspect.isawaitable(result) else result


def spawn_thread(work: Callable[[], T]) -> Future[T]:
    """Run `work` in a new daemon thread. Unlike an executor's, it never keeps the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def accepted_kwargs(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in kwargs.items() if takes_all or name in parameters}


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Interrupt the main thread by SIGVTALRM, since users' code often has its own use for SIGALRM."""
    deadline = time.monotonic() + seconds

    def interrupt(*_: object) -> None:
        if time.monotonic() >= deadline:
            raise _TimeIsUp

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    # The thread ends a call that waits. The CPU timer ends one that holds the GIL, as a regular expression does.
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    try:
        try:
            timer.start()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.05)
            yield
        finally:
            deadline = math.inf
    except _TimeIsUp:
        raise CallTimeout(seconds) from None
    finally:
        timer.cancel()
        timer.join()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def _await(awaitable: Awaitable[T], timeout: float | None) -> T:
    outcome: Future[T] = Future()

    async def run() -> None:
        try:
            outcome.set_result(await awaitable)
        except Exception as error:
            outcome.set_exception(error)
        except BaseException as error:  # It would stop the loop, and every other call with it.
            outcome.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))

    with _LOOP_LOCK:
        task = asyncio.run_coroutine_threadsafe(run(), _event_loop())
    if wait([outcome], timeout).done:
        return outcome.result()
    task.cancel()
    if wait([outcome], SECONDS_TO_CANCEL).not_done:  # It blocks the loop, so later calls get another.
        _event_loop.cache_clear()
    raise CallTimeout(timeout)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The process's one event loop. A client or a semaphore is tied to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _forget_loop() -> None:
    _event_loop.cache_clear()
    _LOOP_LOCK.release()


if hasattr(os, "fork"):
    os.register_at_fork(before=_LOOP_LOCK.acquire, after_in_parent=_LOOP_LOCK.release, after_in_child=_forget_loop)
