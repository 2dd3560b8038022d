"""Calls users' functions, sync or async, concurrently and with a timeout."""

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
# The errors that `signal`, `sqlite3` and `asyncio` raise in code that was written for a single-threaded trainer.
WRONG_THREAD = re.compile(r"only works in main thread|can only be used in that same thread|no current event loop")
MAIN_THREAD_HINT = "For code that is tied to the main thread, set rollout.tool_threads=false."
SECONDS_TO_CANCEL = 1
_LOOP_LOCK = threading.Lock()


def spawn_thread(work: Callable[[], T]) -> Future[T]:
    """Run `work` in a new daemon thread. Unlike an executor's, it never keeps the process alive."""
    future: Future[T] = Future()
    threading.Thread(target=_run_into, args=(future, work), daemon=True).start()
    return future


class Dispatcher:
    """Lets the main thread wait for spawned threads, and meanwhile run the calls that only it can run."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self.needs_main_thread: set[Any] = set()  # The functions that have failed in other threads.

    def spawn(self, work: Callable[[], T]) -> Future[T]:
        future = spawn_thread(work)
        future.add_done_callback(lambda _: self._jobs.put(lambda: None))  # Wakes `wait`.
        return future

    def call_in_main_thread(self, work: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._jobs.put(partial(_run_into, future, work))
        return future.result()

    def wait(self, spawned: Collection[Future[Any]], seconds: float | None = None, count: int | None = None) -> None:
        """Wait until `count` of the spawned threads are done, by default all, or until the time is up."""
        deadline = None if seconds is None else time.monotonic() + seconds
        with suppress(Empty):
            while sum(future.done() for future in spawned) < min(count or len(spawned), len(spawned)):
                job = self._jobs.get(timeout=None if deadline is None else max(deadline - time.monotonic(), 0))
                job()


class Worker:
    """Makes the calls of a spawned thread. All its sync calls share one thread, since an object may be tied to it."""

    def __init__(self, dispatcher: Dispatcher, timeout: float | None, in_main_thread: bool = False) -> None:
        self._dispatcher, self._timeout, self._in_main_thread = dispatcher, timeout, in_main_thread
        self._jobs: SimpleQueue[Job | None] | None = None

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function. Raises what it raises, or TimeoutError."""
        work, key = partial(function, *args, **kwargs), getattr(function, "__func__", id(function))
        if is_async(function):
            result = work()
        elif self._in_main_thread or key in self._dispatcher.needs_main_thread:
            result = self._dispatcher.call_in_main_thread(work)
        else:
            try:
                result = self._call_in_thread(work)
            except Exception as error:
                if not WRONG_THREAD.search(str(error)):
                    raise
                if key not in self._dispatcher.needs_main_thread:
                    self._dispatcher.needs_main_thread.add(key)
                    log.warning("%s needs the main thread, so it has no time limit and runs alone.", name_of(function))
                result = self._dispatcher.call_in_main_thread(work)
        return self._await_on_loop(result) if inspect.isawaitable(result) else result

    def close(self) -> None:
        if self._jobs:
            self._jobs.put(None)
        self._jobs = None

    def _await_on_loop(self, awaitable: Any) -> Any:
        """Await on the shared loop, timing from the start. If it blocks the loop, other calls move to a new one."""
        # The task's future is resolved by the loop, behind calls that may block it, so `outcome` is set directly.
        unclaimed, started, outcome = [awaitable], threading.Event(), Future[Any]()

        async def run() -> None:
            claimed = unclaimed.pop()  # Only one loop may await it.
            started.set()
            try:
                outcome.set_result(await claimed)
            except Exception as error:
                outcome.set_exception(error)
            except BaseException as error:  # It would stop the loop, and every other call with it.
                outcome.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))

        def cancel() -> None:
            task.cancel()
            with _LOOP_LOCK:
                if _current_loop() is loop and futures.wait([outcome], SECONDS_TO_CANCEL).not_done:
                    _current_loop.cache_clear()

        task = asyncio.run_coroutine_threadsafe(run(), loop := _event_loop())
        while not started.wait(0.1):
            if _event_loop() is not loop:
                with suppress(IndexError):
                    return self._await_on_loop(unclaimed.pop())
        return self._result(outcome, cancel)

    def _call_in_thread(self, work: Callable[[], Any]) -> Any:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            self._thread = threading.Thread(target=_run_jobs, args=(self._jobs,), daemon=True)
            self._thread.start()
        future: Future[Any] = Future()
        self._jobs.put(partial(_run_into, future, work))
        return self._result(future, self._kill_thread)

    def _result(self, future: Future[T], on_timeout: Callable[[], Any]) -> T:
        if futures.wait([future], self._timeout).not_done:
            on_timeout()
            raise TimeoutError(f"no answer within {self._timeout:g} seconds")
        return future.result()

    def _kill_thread(self) -> None:
        """Raise SystemExit in the thread. An endless loop would otherwise compete with torch for the GIL."""
        thread_id = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))
        self.close()


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def accepted_kwargs(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in kwargs.items() if takes_all or name in parameters}


def _run_into(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except (Exception, SystemExit) as error:
        future.set_exception(error)
    except BaseException as error:  # Some libraries raise their timeouts as a BaseException.
        future.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise


def _run_jobs(jobs: SimpleQueue[Job | None]) -> None:
    for job in iter(jobs.get, None):
        job()


def _event_loop() -> asyncio.AbstractEventLoop:
    """The process's one event loop. A client or a semaphore is tied to the loop that first used it."""
    with _LOOP_LOCK:
        return _current_loop()


@cache
def _current_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
