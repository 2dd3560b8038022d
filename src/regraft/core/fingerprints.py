"""Tells one version of a user's code or data from another, so that a run resumes only with what it began with."""

import dis
import inspect
import json
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash
from torch import Tensor, nn

from regraft.core.user_code import import_file_or_module, load, name_of

LIBRARIES = ("abc", "builtins", "regraft", "torch", "typing")
IMPORTS = re.compile(rb"^\s*(?:from|import)\s+([\w.]+)", re.MULTILINE)
CHANGING = re.compile(r"append|extend|insert|add|update|setdefault|pop|clear|[a-z].*_")  # Methods that work in place.


def data_fingerprint(data: Any) -> str:
    """Of anything with a length and an item at each index."""
    if isinstance(own := getattr(data, "fingerprint", None), str):
        return own
    digest = xxhash.xxh3_128()
    for index in range(len(data)):
        digest.update(json.dumps(_plain(data[index])).encode())
    return digest.hexdigest()


def code_fingerprint(given: Any, values: bool = True) -> str:
    """Of a named function's file, and those beside it that it imports.

    Of an object: its code and, with `values`, the constants that the code reads.
    """
    if not isinstance(given, str):
        return xxhash.xxh3_128_hexdigest(ascii(_described(given, values, [])).encode())
    # A package may only pass the name on.
    modules = import_file_or_module(given.rpartition(":")[0]), inspect.getmodule(load(given))
    files = list(dict.fromkeys(Path(str(own.__file__)) for own in modules if own and getattr(own, "__file__", None)))
    for file in files:
        for name in IMPORTS.findall(file.read_bytes()) if file.suffix == ".py" else ():
            beside = file.parent.joinpath(*name.decode().strip(".").split("."))
            files += [
                own for own in (Path(f"{beside}.py"), beside / "__init__.py") if own.is_file() and own not in files
            ]
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


def files_fingerprint(folders: Sequence[Path], patterns: Sequence[str]) -> str:
    files = [path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))]
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in files if path.is_file()))


def weights_fingerprint(model: nn.Module) -> str:
    """From a thousand numbers of each weight."""
    samples = (own.detach().flatten()[:: own.numel() // 1000 + 1].float().cpu() for own in model.parameters())
    return xxhash.xxh3_128_hexdigest(b"".join(own.numpy().tobytes() for own in samples))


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
    """What the code itself changes is its state, and not its version."""

    def each(items: Any) -> list[Any]:
        pairs = (
            sorted(items.items(), key=lambda pair: repr(pair[0])) if isinstance(items, Mapping) else enumerate(items)
        )
        return [(key, own) for key, item in pairs if (own := _described(item, values, seen)) is not None]

    if isinstance(thing, bool | int | float | str | bytes):
        return thing if values else None
    if isinstance(thing, Tensor | np.ndarray):
        return thing.reshape(-1)[:1000].tolist() if values and not isinstance(thing, nn.Parameter) else None
    is_code = callable(thing) or isinstance(thing, classmethod) or not seen
    if any(thing is other for other in seen):
        return None
    seen.append(thing)
    if isinstance(thing, tuple | list | dict):
        return (each(thing) or None) if len(thing) <= 1000 else None
    if (is_dataclass(thing) and not is_code) or isinstance(thing, SimpleNamespace | Namespace):
        return each(getattr(thing, "__dict__", {})) or None
    if not is_code:
        return None
    if isinstance(thing, partial):
        return each([thing.func, thing.args, tuple(sorted(thing.keywords.items()))])
    if hasattr(thing, "__func__"):
        return each([thing.__func__, getattr(thing, "__self__", None)])
    if inspect.isfunction(thing):
        if _is_library(thing):
            return each([thing.__qualname__, getattr(thing, "__wrapped__", None)])
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        read = {name: thing.__globals__.get(name) for name in _names(thing.__code__, "LOAD_GLOBAL")}
        read = {
            name: own
            for name, own in read.items()
            if (not inspect.isroutine(own) and not inspect.isclass(own)) or own.__module__ == thing.__module__
        }
        read |= {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}
        read |= {str(place): own for place, own in enumerate(thing.__defaults__ or ())} | (thing.__kwdefaults__ or {})
        changed = _names(thing.__code__, "STORE_GLOBAL", "STORE_DEREF")
        return [bytecode(thing.__code__), each(_constants(read, changed, [thing.__code__]))]
    kind = thing if inspect.isclass(thing) else type(thing)
    if isinstance(thing, nn.Module) and hasattr(thing, "backbones"):  # One of our models, which has its own.
        return None
    members = {name: own for base in kind.__mro__[::-1] if not _is_library(base) for name, own in vars(base).items()}
    members = {name: own for name, own in members.items() if callable(own) or not name.startswith("__")}
    methods = [own.__code__ for name, own in members.items() if inspect.isfunction(own) and name != "__init__"]
    changed = {"training"}.union(*(_names(code, "STORE_ATTR") for code in methods))
    members |= {} if thing is kind else getattr(thing, "__dict__", {})
    if isinstance(thing, nn.Module):  # Of torch's own bookkeeping, only what a loss such as BCE keeps its weights in.
        members = {
            name: own for name, own in members.items() if not (name.startswith("_") and name in vars(nn.Module()))
        }
        members |= dict(thing.named_children()) | dict(
            thing.named_buffers() if name_of(thing).endswith("Loss") and _is_library(kind) else ()
        )
    return [name_of(thing), each(_constants(members, changed, methods))]


def _constants(read: Mapping[str, Any], changed: set[str], codes: list[Any]) -> dict[str, Any]:
    """Where the code changes anything in place, no container or tensor counts as constant."""
    stores = any(_names(code, "STORE_SUBSCR", "STORE_ATTR") for code in codes)
    in_place = stores or any(
        CHANGING.fullmatch(name) for code in codes for name in _names(code, "LOAD_METHOD", "LOAD_ATTR")
    )
    fixed = (bool, int, float, str, bytes, tuple, classmethod)
    return {
        k: own
        for k, own in read.items()
        if k not in changed and (not in_place or callable(own) or isinstance(own, fixed))
    }


def _names(code: Any, *operations: str) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    return own.union(*(_names(inner, *operations) for inner in code.co_consts if inspect.iscode(inner)))


def _is_library(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] in LIBRARIES
