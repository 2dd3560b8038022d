"""Tells one version of a user's code or data from another, so that a run resumes only with what it began with."""

import dis
import inspect
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from regraft.user_code import import_place, load, name_of

LIBRARIES = ("abc", "builtins", "regraft", "torch", "typing")


def data_fingerprint(data: Any) -> str:
    """Of anything with a length and an item at each index."""
    if isinstance(own := getattr(data, "fingerprint", None), str):
        return own
    digest = xxhash.xxh3_128()
    for index in range(len(data)):
        digest.update(json.dumps(_plain(data[index])).encode())
    return digest.hexdigest()


def code_fingerprint(given: Any, values: bool = True) -> str:
    """Of a named function's file. Of an object: its code and, with `values`, the constants that the code reads."""
    if not isinstance(given, str):
        return xxhash.xxh3_128_hexdigest(ascii(_described(given, values, [])).encode())
    file = import_place(str(given).rpartition(":")[0]).__file__
    defining = getattr(inspect.getmodule(load(given)), "__file__", None)  # A package may only pass the name on.
    files = dict.fromkeys([file] if ".py:" in given else [file, defining])
    return xxhash.xxh3_128_hexdigest(b"".join(Path(path).read_bytes() for path in files if path))


def bytecode(code: Any) -> Any:
    """What a code object does, whichever file and line it is on."""
    if isinstance(code, frozenset):  # Its order differs from one process to the next.
        return sorted(map(repr, code))
    return [code.co_code, code.co_names, *map(bytecode, code.co_consts)] if inspect.iscode(code) else code


def _plain(item: Any) -> Any:
    """As JSON values, with no addresses in memory."""
    if isinstance(item, bool | int | float | str | None):
        return item
    if hasattr(item, "tolist"):
        return _plain(item.tolist())
    if isinstance(item, Mapping | list | tuple):
        return list(map(_plain, item.items() if isinstance(item, Mapping) else item))
    if isinstance(item, set | frozenset):
        return sorted(map(repr, item))
    return _plain(vars(item)) if hasattr(item, "__dict__") else repr(item)


def _described(thing: Any, values: bool, seen: list[Any]) -> Any:
    """Values that the code itself changes, and lists and dicts, are its state and not its version."""

    def each(items: Any) -> list[Any]:
        pairs = sorted(items.items()) if isinstance(items, Mapping) else enumerate(items)
        return [(key, own) for key, item in pairs if (own := _described(item, values, seen)) is not None]

    if isinstance(thing, bool | int | float | str | bytes):
        return thing if values else None
    if isinstance(thing, tuple):
        return each(thing) or None
    if not (callable(thing) or isinstance(thing, classmethod) or not seen) or any(thing is other for other in seen):
        return None
    seen.append(thing)
    if isinstance(thing, partial):
        return each([thing.func, thing.args, tuple(sorted(thing.keywords.items()))])
    if hasattr(thing, "__func__"):
        return each([thing.__func__, getattr(thing, "__self__", None)])
    if inspect.isfunction(thing):
        if _is_library(thing):
            return each([thing.__qualname__, getattr(thing, "__wrapped__", None)])
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        read = {name: thing.__globals__.get(name) for name in _names(thing.__code__, "LOAD_GLOBAL")}
        read = {name: own for name, own in read.items() if getattr(own, "__module__", None) in (None, thing.__module__)}
        read |= {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}
        changed = _names(thing.__code__, "STORE_GLOBAL", "STORE_DEREF")
        constants = {name: own for name, own in read.items() if name not in changed} | (thing.__kwdefaults__ or {})
        return [bytecode(thing.__code__), each(thing.__defaults__ or ()), each(constants)]
    kind = thing if inspect.isclass(thing) else type(thing)
    members = {name: own for base in kind.__mro__[::-1] if not _is_library(base) for name, own in vars(base).items()}
    members = {name: own for name, own in members.items() if callable(own) or not name.startswith("__")}
    methods = [own.__code__ for name, own in members.items() if inspect.isfunction(own) and name != "__init__"]
    changed = {"training"}.union(*(_names(code, "STORE_ATTR") for code in methods))
    members |= {} if thing is kind else getattr(thing, "__dict__", {})
    return [name_of(thing), each({name: own for name, own in members.items() if name not in changed})]


def _names(code: Any, *operations: str) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    return own.union(*(_names(inner, *operations) for inner in code.co_consts if inspect.iscode(inner)))


def _is_library(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] in LIBRARIES
