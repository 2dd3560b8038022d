"""Finds the state that users' code keeps outside its arguments. Worker processes would each change a copy of it."""

import ast
import asyncio
import inspect
import io
import random
import socket
import sqlite3
import textwrap
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from enum import Enum
from functools import partial
from queue import Queue
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from regraft.core.fingerprints import names_in

CONTAINERS = (list, dict, set, deque)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator, Iterator, Queue)
RESOURCES = (io.IOBase, socket.socket, sqlite3.Connection, threading.Thread, Executor)
LOCKS = (asyncio.Lock, asyncio.Semaphore, threading.Semaphore, type(threading.Lock()), type(threading.RLock()))
ADDING = {"add", "append", "appendleft", "extend", "insert", "setdefault", "update"}
TAKING = {"clear", "discard", "heappop", "pop", "popitem", "popleft", "remove", "rotate"}


def find_shared_state(functions: Iterable[Any]) -> str | None:
    """The name of a variable outside this code that it may change, or that a forked process could not use.

    It follows functions, classes and objects within their own modules.
    """
    pending, variables = list(functions), dict[str, Any]()
    modules = {getattr(getattr(code, "func", code), "__module__", None) for code in pending} - {None}
    changed, changed_attributes, takes = set[str](), set[str](), False
    for code in pending:  # The list grows meanwhile.
        references = dict(_references(code))
        variables |= references
        if inspect.isfunction(code):
            nonlocals = names_in([code.__code__], "STORE_DEREF") & set(code.__code__.co_freevars)
            changed |= names_in([code.__code__], "STORE_GLOBAL") | nonlocals
            takes |= bool(TAKING & {*code.__code__.co_names})
            for root, *attributes in _changed_paths(code):
                if root in ("cls", "type") or "__class__" in attributes:
                    changed.add(attributes[-1] if attributes else root)
                elif root in references and not inspect.ismodule(references[root]):
                    changed.add(root)
                elif root == "self" and code.__name__ != "__init__":
                    changed_attributes.update(attributes[:1])
        elif not inspect.isclass(code):  # An object that exists already, and that all rollouts would share.
            variables |= {f"self.{name}": value for name, value in references.items()}
        for name, value in references.items():
            if _is_state(value):
                return name
            is_own = isinstance(value, partial) or getattr(value, "__module__", None) in modules
            is_record = inspect.isclass(value) and issubclass(value, BaseModel | Enum | tuple)
            if is_own and not is_record and not any(value is seen for seen in pending):
                pending.append(value)
    changed |= {name for name in changed_attributes if f"self.{name}" in variables}
    # A pool of tasks may be emptied under any other name.
    changed |= {name for name, value in variables.items() if takes and isinstance(value, list | set | deque)}
    return min(changed, default=None)


def _references(code: Any) -> Iterator[tuple[str, Any]]:
    if inspect.isfunction(code):
        names = sorted(names_in([code.__code__], "LOAD_GLOBAL") & code.__globals__.keys())
        yield from ((name, code.__globals__[name]) for name in names)
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                yield name, cell.cell_contents
    elif isinstance(code, partial):
        yield from {f"argument {i}": value for i, value in enumerate((code.func, *code.args))}.items()
        yield from code.keywords.items()
    elif inspect.ismethod(code):
        yield from (("its object", code.__self__), (code.__name__, code.__func__))
    else:
        for name, value in getattr(code, "__dict__", {}).items():
            if not name.startswith("__") or name in ("__init__", "__call__"):
                yield name, value.__func__ if isinstance(value, classmethod | staticmethod) else value
        yield from ((cls.__name__, cls) for cls in (code.__bases__ if inspect.isclass(code) else [type(code)]))


def _changed_paths(function: Any) -> Iterator[list[str]]:
    """For `a.b[0].c = 1` or `a.b.c.append(1)` in its source: [a, b, c]."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, TokenError):  # A REPL's function, or a lambda within a line.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in ADDING | TAKING:
            node = node.value
        elif not isinstance(node, ast.Attribute | ast.Subscript) or isinstance(node.ctx, ast.Load):
            continue
        attributes: list[str] = []
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            attributes[:0] = [node.attr] if isinstance(node, ast.Attribute) else []
            node = node.func if isinstance(node, ast.Call) else node.value
        if isinstance(node, ast.Name):
            yield [node.id, *attributes]


def _is_state(value: Any) -> bool:
    if isinstance(value, CONTAINERS):  # One that is empty, or holds only zeros, is there to be filled.
        items = value.values() if isinstance(value, Mapping) else value
        return all(isinstance(item, (int, float, type(None), *CONTAINERS)) and not item for item in items)
    if inspect.ismodule(value):
        return False
    with suppress(Exception):  # A property may raise anything.
        if any(isinstance(part, GENERATORS + RESOURCES) for part in (value, *getattr(value, "__dict__", {}).values())):
            return True
        if isinstance(value.device, torch.device):
            return value.device.type != "cpu"
    return isinstance(value, LOCKS) or hasattr(type(value), "cache_info")
