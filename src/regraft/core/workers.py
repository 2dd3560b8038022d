"""Worker processes for users' code, which may hang or crash. They are forked, as a DataLoader's are."""

import asyncio
import atexit
import gc
import multiprocessing
import operator
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from regraft.core.calling import CallTimeout, call, is_async

T = TypeVar("T")
SECONDS_TO_STOP = 3  # How long a call may overrun its time limit before its process is killed.
SECONDS_TO_CLEAN_UP = 30
_FORK_LOCK = threading.Lock()  # Or a worker could inherit another's end of a pipe, and hide that one's death.


class WorkerDied(RuntimeError):
    pass


class Worker:
    """Runs functions on `target`, one at a time, in the main thread of a process that has a copy of it.

    The process starts at the first call, and again after it has died. Unless `forked`, they run in this process.
    """

    def __init__(self, target: Any, forked: bool = True) -> None:
        self.target, self.forked = target, forked and hasattr(os, "fork")
        self.pid: int | None = None
        if self.forked:
            self._lock = multiprocessing.get_context("fork").Lock()  # A reward's worker may call an environment's.

    def run(self, function: Callable[..., T], *args: Any, timeout: float | None = None) -> T:
        """Return `function(target, *args)`. It should keep within `timeout` by itself, or else it is killed."""
        if not self.forked:
            return function(self.target, *args)
        with self._lock:
            self.start()
            try:
                self._pipe.send((function, args))
                if not self._pipe.poll(timeout and timeout + SECONDS_TO_STOP):
                    raise CallTimeout(timeout)
                reply = self._pipe.recv_bytes()
            except BaseException as error:
                self.kill()
                if isinstance(error, EOFError | ConnectionError):
                    raise WorkerDied("its process has died") from None
                raise
        result: T
        result, trace = pickle.loads(reply)
        if trace:
            assert isinstance(result, BaseException)
            raise result from RuntimeError(f"In a worker process:\n{trace}")
        return result

    def start(self) -> None:
        if self.pid or not self.forked:
            return
        with _FORK_LOCK:
            self._pipe, their_end = multiprocessing.Pipe()
            _allow_more_files(their_end.fileno())
            parent = os.getpid()
            _flush_output()
            if pid := os.fork():
                their_end.close()
                with suppress(OSError):  # It may have died already.
                    os.setpgid(pid, pid)
                self.pid = pid
                return
        _serve(self.target, their_end, parent)

    def stop(self) -> None:
        """Let an idle process clean up as Python would at its exit, and end it."""
        if self.pid:
            with suppress(CallTimeout, WorkerDied):
                self.run(_clean_up, timeout=SECONDS_TO_CLEAN_UP)
        self.kill()

    def kill(self) -> None:
        """End the process, and those that it has started. Any thread may call this."""
        pid, self.pid = self.pid, None
        if pid:
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            with suppress(OSError):
                os.waitpid(pid, 0)


def _allow_more_files(in_use: int) -> None:
    """Each worker takes a file descriptor, and the usual soft limit is 1,024."""
    import resource  # Windows has none.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * in_use:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard) if hard > 0 else 2 * soft, hard))


def _serve(target: Any, pipe: Connection, parent: int) -> NoReturn:
    try:
        atexit._clear()  # Those are the parent's.
        gc.freeze()  # A collection would copy every page that holds an object.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        if sys.stdout is not sys.__stdout__ and type(sys.stdout).__module__.startswith("rich."):
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # A progress bar's lock may be held for ever.
        torch.set_num_threads(1)
        torch.default_generator.seed()
        np.random.seed()  # Or all workers would draw the same numbers.
        threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
        while True:
            function, args = pipe.recv()
            try:
                reply = pickle.dumps((function(target, *args), None))
            except BaseException as error:
                reply = pickle.dumps((_sendable(error), traceback.format_exc()))
            _flush_output()
            pipe.send_bytes(reply)
    finally:
        os._exit(1)


def _clean_up(target: Any) -> None:
    atexit._run_exitfuncs()
    getattr(target, "shared", []).clear()
    gc.collect()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _sendable(error: BaseException) -> BaseException:
    if isinstance(error, Exception | SystemExit) and _survives_pickling(error):
        return error
    return RuntimeError(f"{type(error).__name__}: {error}")


def _survives_pickling(value: Any) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:  # An object's `__reduce__` may raise anything.
        return False
    return True


class Proxy:
    """Stands for an object in a worker, whose target holds it in a list `shared`. Its methods run there.

    An attribute or a result comes as a copy, or as another proxy if it cannot be pickled.
    """

    def __init__(self, worker: Worker, index: int, timeout: float, cls: Any = None, awaits: bool = False) -> None:
        vars(self).update(_worker=worker, _index=index, _timeout=timeout, _class=cls, _awaits=awaits)

    def _apply(self, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        worker, timeout = self._worker, self._timeout
        value, index = worker.run(_apply_in_worker, self._index, timeout, operation, args, kwargs, timeout=timeout)
        return value if index is None else Proxy(worker, index, timeout, awaits=value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._class or self._apply(type)

    def __getattr__(self, name: str) -> Any:
        return self._apply(getattr, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._apply(setattr, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        work = partial(self._apply, operator.call, *args, **kwargs)
        return asyncio.to_thread(work) if self._awaits else work()


def _forward(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda proxy, *args: proxy._apply(operation, *args)


for _operation in (bool, len, iter, next, str, repr, operator.getitem, operator.contains):
    setattr(Proxy, f"__{_operation.__name__}__", _forward(_operation))


def _apply_in_worker(
    target: Any, index: int, timeout: float, operation: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, int | None]:
    """Return a value and None; or for a proxy, whether its object is async, and that object's index."""
    result = call(partial(operation, target.shared[index], *args, **kwargs), timeout)
    if (isinstance(result, type) or not callable(result)) and _survives_pickling(result):
        return result, None
    target.shared.append(result)
    return is_async(result), len(target.shared) - 1
