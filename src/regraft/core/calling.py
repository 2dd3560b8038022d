"""Calls users' functions, sync or async, side by side and within a time limit."""

import asyncio
import ctypes
import inspect
import re
import threading
import time
from collections.abc import Callable, Collection
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from regraft.core.progress import log
from regraft.core.user_code import name_of

T = TypeVar("T")
Job = Callable[[], None]
# What `signal`, `sqlite3` and `asyncio` say to code that was written for a trainer with one thread.
WRONG_THREAD = re.compile(r"only works in main thread|can only be used in that same thread|no current event loop")
IN_MAIN_THREAD = "For code that is tied to the main thread, set rollout.tool_threads=false."
SECONDS_TO_CANCEL = 1
_STARTING = threading.Lock()


class Dispatcher:
    """Belongs to the thread that trains. While that waits, it runs the code that can run nowhere else."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self.bound: set[Any] = set()  # The functions that have turned out to need this thread.

    def spawn(self, work: Callable[[], T]) -> Future[T]:
        """In a thread of its own, which never keeps the process alive."""
        future: Future[T] = Future()
        future.add_done_callback(lambda _: self._jobs.put(lambda: None))
        threading.Thread(target=_fulfil, args=(future, work), daemon=True).start()
        return future

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put(partial(_fulfil, future, work))
        return future

    def wait(self, spawned: Collection[Future[Any]], seconds: float | None = None, count: int | None = None) -> None:
        """Until `count` of them are done, by default all, or until the time is up."""
        deadline = None if seconds is None else time.monotonic() + seconds
        with suppress(Empty):
            while sum(future.done() for future in spawned) < min(count or len(spawned), len(spawned)):
                self._jobs.get(timeout=None if deadline is None else max(deadline - time.monotonic(), 0))()


class Worker:
    """Makes calls for a spawned thread. The sync ones all run in one other, since an object may be tied to it."""

    def __init__(self, dispatcher: Dispatcher, timeout: float | None, in_trainers_thread: bool = False) -> None:
        self._dispatcher, self._timeout, self._in_trainers_thread = dispatcher, timeout, in_trainers_thread
        self._jobs: SimpleQueue[Job | None] | None = None

    def call(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        """Raises what it raises, or TimeoutError."""
        work, key = partial(function, *arguments, **named), getattr(function, "__func__", id(function))
        if is_async(function):
            result = work()
        elif self._in_trainers_thread or key in self._dispatcher.bound:
            result = self._dispatcher.submit(work).result()
        else:
            try:
                result = self._in_own_thread(work)
            except Exception as error:
                if not WRONG_THREAD.search(str(error)):
                    raise
                if key not in self._dispatcher.bound:
                    self._dispatcher.bound.add(key)
                    log.warning("%s needs the main thread, so it has no time limit and runs alone.", name_of(function))
                result = self._dispatcher.submit(work).result()
        if not inspect.isawaitable(result):
            return result
        return self._on_the_loop(result)

    def close(self) -> None:
        if self._jobs:
            self._jobs.put(None)
        self._jobs = None

    def _on_the_loop(self, awaitable: Any) -> Any:
        """Its time counts from when it begins. A loop that a call has blocked is left to that call."""
        # The task's own result would wait its turn on the loop, behind calls that may block it.
        unclaimed, began, outcome = [awaitable], threading.Event(), Future[Any]()

        async def run() -> None:
            own = unclaimed.pop()  # Only one loop may.
            began.set()
            try:
                outcome.set_result(await own)
            except Exception as error:
                outcome.set_exception(error)
            except BaseException as error:  # It would end the loop, and every other call with it.
                outcome.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))

        def stop() -> None:
            running.cancel()
            with _STARTING:
                if _started_loop() is loop and futures.wait([outcome], SECONDS_TO_CANCEL).not_done:
                    _started_loop.cache_clear()

        running = asyncio.run_coroutine_threadsafe(run(), loop := _event_loop())
        while not began.wait(0.1):
            if _event_loop() is not loop:
                with suppress(IndexError):
                    return self._on_the_loop(unclaimed.pop())
        return self._result(outcome, stop)

    def _in_own_thread(self, work: Callable[[], Any]) -> Any:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            self._thread = threading.Thread(target=_serve, args=(self._jobs,), daemon=True)
            self._thread.start()
        future: Future[Any] = Future()
        self._jobs.put(partial(_fulfil, future, work))
        return self._result(future, self._abandon)

    def _result(self, future: Future[T], stop: Callable[[], Any]) -> T:
        if futures.wait([future], self._timeout).not_done:
            stop()
            raise TimeoutError(f"no answer within {self._timeout:g} seconds")
        return future.result()

    def _abandon(self) -> None:
        # A loop that went on would take turns at the interpreter's lock with every operation of torch.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
        )
        self.close()


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def accepted(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Of these keyword arguments, those that it takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def _fulfil(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except (Exception, SystemExit) as error:
        future.set_exception(error)
    except BaseException as error:  # Some libraries' timeouts are no Exception, so that nothing catches them.
        future.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise


def _serve(jobs: SimpleQueue[Job | None]) -> None:
    for job in iter(jobs.get, None):
        job()


def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, since a client or a semaphore is tied to the loop that first used it."""
    with _STARTING:
        return _started_loop()


@cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
