"""Finds the state that users' code keeps outside its arguments. Worker processes would each change a copy of it."""

import asyncio
import inspect
import io
import socket
import sqlite3
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel

from regraft.core.fingerprints import names_in

CONTAINERS = (list, dict, set, deque)
RESOURCES = (io.IOBase, socket.socket, sqlite3.Connection, threading.Thread, Executor)  # A fork cannot share them.
LOCKS = (asyncio.Lock, asyncio.Semaphore, threading.Semaphore, type(threading.Lock()), type(threading.RLock()))


def find_shared_state(functions: Iterable[Any]) -> str | None:
    """The name of a variable that this code assigns or fills, of a cache, lock or connection, or of a GPU's model.

    It follows functions, classes and objects within their own modules.
    """
    pending = list(functions)
    modules = {getattr(getattr(code, "func", code), "__module__", None) for code in pending}
    for code in pending:  # The list grows meanwhile.
        if inspect.isfunction(code):
            nonlocals = names_in([code.__code__], "STORE_DEREF") & set(code.__code__.co_freevars)
            if assigned := names_in([code.__code__], "STORE_GLOBAL") | nonlocals:
                return min(assigned)
        for name, value in _references(code):
            if _is_state(value):
                return name
            is_own = isinstance(value, partial) or getattr(value, "__module__", None) in modules - {None}
            is_record = inspect.isclass(value) and issubclass(
                value, BaseModel | Enum | tuple
            )  # With empty bookkeeping.
            if is_own and not is_record and not any(value is seen for seen in pending):
                pending.append(value)
    return None


def _references(code: Any) -> Iterator[tuple[str, Any]]:
    if inspect.isfunction(code):
        names = sorted(names_in([code.__code__], "LOAD_GLOBAL") & code.__globals__.keys())
        yield from ((name, code.__globals__[name]) for name in names)
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                yield name, cell.cell_contents
    elif isinstance(code, partial):
        yield from (("an argument", value) for value in (code.func, *code.args, *code.keywords.values()))
    elif inspect.ismethod(code):
        yield from (("self", code.__self__), (code.__name__, code.__func__))
    else:
        yield from ((name, value) for name, value in getattr(code, "__dict__", {}).items() if name[:2] != "__")
        is_class = inspect.isclass(code)
        yield from (("its class", cls) for cls in (code.__bases__ if is_class else [type(code)]))
        yield from ((name, getattr(code, name)) for name in ("__init__", "__call__") if is_class and name in vars(code))


def _is_state(value: Any) -> bool:
    if isinstance(value, CONTAINERS):  # One that is empty, or holds only zeros, is there to be filled.
        items = value.values() if isinstance(value, Mapping) else value
        return all(isinstance(item, (int, float, type(None), *CONTAINERS)) and not item for item in items)
    if inspect.ismodule(value):
        return False
    with suppress(Exception):  # A property may raise anything.
        if any(isinstance(part, RESOURCES) for part in (value, *getattr(value, "__dict__", {}).values())):
            return True
        if isinstance(value.device, torch.device):
            return value.device.type != "cpu"
    return isinstance(value, LOCKS) or hasattr(type(value), "cache_info")
