"""Hashes of a user's code, data and weights, so that a run resumes only with what it began with."""

import dis
import inspect
import json
import linecache
import re
import sys
import textwrap
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from tokenize import TokenError
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash
from torch import Tensor, nn

from regraft.core.user_code import import_file_or_module, load, name_of

LIBRARIES = ("abc", "builtins", "regraft", "torch", "typing")  # Their code counts by its name alone.
IMPORTS = re.compile(rb"^\s*(?:from|import)\s+([\w.]+)", re.MULTILINE)
IN_PLACE_METHOD = re.compile(r"append|extend|insert|add|update|setdefault|pop|clear|[a-z].*_")
SCALARS = (bool, int, float, str, bytes)
IMMUTABLE = (*SCALARS, tuple, frozenset, re.Pattern, classmethod)
BUILDS = ("BUILD_LIST", "BUILD_SET", "BUILD_MAP")
MAX_ITEMS = 1000


def data_fingerprint(data: Any) -> str:
    """The hash of anything that has a length and an item at each index."""
    if isinstance(fingerprint := getattr(data, "fingerprint", None), str):
        return fingerprint
    digest = xxhash.xxh3_128()
    for index in range(len(data)):
        digest.update(json.dumps(_as_json(data[index])).encode())
    return digest.hexdigest()


def files_fingerprint(folders: Sequence[Path], patterns: Sequence[str]) -> str:
    files = [path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))]
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in files if path.is_file()))


def weights_fingerprint(model: nn.Module) -> str:
    """The hash of a thousand numbers from each parameter."""
    samples = (weight.detach().flatten()[:: weight.numel() // 1000 + 1] for weight in model.parameters())
    return xxhash.xxh3_128_hexdigest(b"".join(sample.float().cpu().numpy().tobytes() for sample in samples))


def code_fingerprint(code: Any, values: bool = True) -> str:
    """For `file.py:name`, the hash of that file and of the files beside it that it imports.

    For an object, the hash of its source and, with `values`, of the constants that it reads.
    """
    if not isinstance(code, str):
        return xxhash.xxh3_128_hexdigest(ascii(_describe(code, values, [])).encode())
    # A package may only re-export the name.
    modules = import_file_or_module(code.rpartition(":")[0]), inspect.getmodule(load(code))
    files = list(dict.fromkeys(Path(file) for module in modules if (file := getattr(module, "__file__", None))))
    for file in files:  # The list grows meanwhile.
        for name in IMPORTS.findall(file.read_bytes()) if file.suffix == ".py" else ():
            stem = file.parent.joinpath(*name.decode().strip(".").split("."))
            files += [
                path for path in (Path(f"{stem}.py"), stem / "__init__.py") if path.is_file() and path not in files
            ]
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


def main_sources() -> dict[str, Any]:
    """The main script and a notebook's cells, as entries for the `linecache` of a worker, which may lack them."""
    names = [name for name, entry in linecache.cache.items() if entry[1:2] == (None,)]  # A cell has no mtime.
    if script := getattr(sys.modules["__main__"], "__file__", None):
        names.append(script)
    return {name: (0, None, linecache.getlines(name), name) for name in names}


def _as_json(value: Any) -> Any:
    if isinstance(value, bool | int | float | str | None):
        return value
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    if isinstance(value, Mapping | list | tuple):
        return list(map(_as_json, value.items() if isinstance(value, Mapping) else value))
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return _as_json(vars(value)) if hasattr(value, "__dict__") else repr(value)


def _describe(value: Any, with_values: bool, seen: list[Any]) -> Any:
    """What identifies a value, with no memory address in it. None if nothing of it counts."""
    if isinstance(value, SCALARS):
        return value if with_values else None
    if isinstance(value, re.Pattern):
        return (value.pattern, value.flags) if with_values else None
    if isinstance(value, Tensor | np.ndarray):
        return value.reshape(-1)[:MAX_ITEMS].tolist() if with_values and not isinstance(value, nn.Parameter) else None
    if any(value is other for other in seen):
        return None
    is_code = callable(value) or isinstance(value, classmethod) or not seen
    seen.append(value)
    source, children = _source_and_children(value, is_code)
    described = {repr(key): _describe(children[key], with_values, seen) for key in sorted(children, key=repr)}
    described = {key: child for key, child in described.items() if child is not None}
    return (source, described) if source or described else None


def _source_and_children(value: Any, is_code: bool) -> tuple[Any, Mapping[Any, Any]]:
    if isinstance(value, set | frozenset):
        value = sorted((item for item in value if isinstance(item, SCALARS)), key=repr)
    if isinstance(value, tuple | list | dict):
        return None, {} if len(value) > MAX_ITEMS else value if isinstance(value, dict) else dict(enumerate(value))
    if not is_code:
        is_record = is_dataclass(value) or isinstance(value, SimpleNamespace | Namespace)
        return None, getattr(value, "__dict__", {}) if is_record else {}
    if isinstance(value, partial):
        return None, {0: value.func, 1: value.args, **value.keywords}
    if hasattr(value, "__func__"):
        return None, {"function": value.__func__, "self": getattr(value, "__self__", None)}
    if inspect.isfunction(value):
        if _is_library(value):
            return value.__qualname__, {"wrapped": getattr(value, "__wrapped__", None)}
        return _source(value.__code__), _function_constants(value)
    if isinstance(value, nn.Module) and hasattr(value, "backbones"):  # A regraft model has its own fingerprint.
        return None, {}
    return name_of(value), _members(value)


def _source(code: CodeType) -> Any:
    """The source text, or the compiled code of a lambda (which shares its line) or of a REPL's function."""
    if code.co_name != "<lambda>":
        with suppress(OSError, SyntaxError, TokenError):  # The file may also have been edited since.
            return textwrap.dedent(inspect.getsource(code))
    return _compiled(code)


def _compiled(code: Any) -> Any:
    if isinstance(code, frozenset):  # Its order differs from one process to the next.
        return sorted(map(repr, code))
    return [code.co_code, code.co_names, *map(_compiled, code.co_consts)] if inspect.iscode(code) else code


def _function_constants(function: Any) -> dict[str, Any]:
    """A function's defaults, closure and the globals that it reads. An imported function or class counts by name."""
    code, variables = function.__code__, dict[Any, Any]()
    for name in names_in([code], "LOAD_GLOBAL"):
        value = function.__globals__.get(name)
        is_code = inspect.isroutine(value) or inspect.isclass(value)
        is_imported = is_code and getattr(value, "__module__", None) != function.__module__
        variables[name] = name_of(value) if is_imported else value
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            variables[name] = cell.cell_contents
    variables |= dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
    return _without_state(variables, names_in([code], "STORE_GLOBAL", "STORE_DEREF"), [code])


def _members(value: Any) -> dict[str, Any]:
    """The methods and constant attributes of a class or an instance."""
    cls = value if inspect.isclass(value) else type(value)
    members = {
        name: member for base in cls.__mro__[::-1] if not _is_library(base) for name, member in vars(base).items()
    }
    members = {name: member for name, member in members.items() if callable(member) or not name.startswith("__")}
    methods = [member.__code__ for name, member in members.items() if inspect.isfunction(member) and name != "__init__"]
    if value is not cls:
        members |= getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):
        bookkeeping = {name for name in vars(nn.Module()) if name.startswith("_")}
        members = {name: members[name] for name in members.keys() - bookkeeping} | dict(value.named_children())
        if _is_library(cls) and cls.__name__.endswith("Loss"):  # It keeps its class weights in buffers.
            members |= dict(value.named_buffers())
    return _without_state(members, {"training", *names_in(methods, "STORE_ATTR")}, methods)


def _without_state(variables: Mapping[str, Any], assigned: set[str], codes: list[CodeType]) -> dict[str, Any]:
    """Drop variables that hold state: those assigned to and, if the code mutates anything, all mutable ones."""
    mutates = names_in(codes, "STORE_SUBSCR", "STORE_ATTR") or any(map(_calls_in_place, codes))
    return {
        name: value
        for name, value in variables.items()
        if name not in assigned and (not mutates or callable(value) or isinstance(value, IMMUTABLE))
    }


def _calls_in_place(code: CodeType) -> bool:
    """Whether it calls a method such as `append` on anything but a container that it has just made."""
    pairs = list(pairwise(dis.get_instructions(code)))
    fresh = {store.argval for build, store in pairs if build.opname in BUILDS and store.opname == "STORE_FAST"}
    return any(
        IN_PLACE_METHOD.fullmatch(call.argval) and not (owner.opname.startswith("LOAD_FAST") and owner.argval in fresh)
        for owner, call in pairs
        if call.opname in ("LOAD_METHOD", "LOAD_ATTR")
    ) or any(map(_calls_in_place, filter(inspect.iscode, code.co_consts)))


def names_in(codes: list[CodeType], *operations: str) -> set[str]:
    """The names that these operations take, in nested functions too."""
    names = set()
    for code in codes:
        names |= {step.argval for step in dis.get_instructions(code) if step.opname in operations}
        names |= names_in(list(filter(inspect.iscode, code.co_consts)), *operations)
    return names


def _is_library(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] in LIBRARIES
