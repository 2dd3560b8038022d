"""Imports users' functions and classes by name, and calls them with the arguments that they accept."""

import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from inspect import Parameter
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import torch
import xxhash
from pydantic import AfterValidator, PlainSerializer

from regraft.core.errors import CodeError, RegraftError, SettingsError, summarize
from regraft.core.redaction import remember
from regraft.core.settings import IMPORT_PATH, comma_separated

EXPONENT = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+")


def load(spec: Any) -> Any:
    """Import `file.py:name` or `package.module:name`. A callable is returned as it is."""
    code = spec if callable(spec) else _import_callable(spec)
    # Its errors may quote the secrets in its bound arguments, its attributes and its module's constants.
    module = sys.modules.get(getattr(getattr(code, "func", code), "__module__", ""))
    for names in (getattr(code, "keywords", None), getattr(code, "__dict__", None), module and vars(module)):
        if isinstance(names, dict):
            remember({name: value for name, value in names.items() if isinstance(value, str) and len(value) < 4096})
    return code


def _import_callable(spec: Any) -> Any:
    if not (path := IMPORT_PATH.fullmatch(str(spec))):
        raise SettingsError(f"{spec!r:.80} is not a function or a class. Give FILE.py:NAME or package.module:NAME.")
    module = import_file_or_module(path["module"])
    with suppress(AttributeError):
        if callable(code := attrgetter(path["name"])(module)):
            return code
    raise SettingsError(f"{path['module']} has no function {path['name']!r}.")


def name_of(code: Any) -> str:
    return str(getattr(getattr(code, "func", code), "__name__", type(code).__name__))


def recipe_value(spec: Any) -> Any:
    return f"<Python object {name_of(spec)}>" if callable(spec) else spec


def _validate(spec: Any) -> Any:
    if spec is not None:
        load(spec)  # A mistake then shows before any weights are loaded.
    return spec


def code_list(specs: Any) -> Any:
    """A list of `Code` may also be given as one function, or as `a.py:f,a.py:g`."""
    specs = [] if specs is None else comma_separated(specs)
    return specs if isinstance(specs, list | tuple) else [specs]


def _parse_exponents(options: Mapping[str, Any]) -> dict[str, Any]:
    """Turn strings such as "1e-3" into floats, which YAML does not."""
    return {k: float(v) if isinstance(v, str) and EXPONENT.fullmatch(v) else v for k, v in options.items()}


Code = Annotated[Any, AfterValidator(_validate), PlainSerializer(recipe_value)]  # A setting for user code.
CodeOptions = Annotated[dict[str, Any], AfterValidator(_parse_exponents)]  # Its keyword arguments.


@contextmanager
def wrap_user_errors(who: str | None) -> Iterator[None]:
    """Re-raise an error as a `CodeError` that names `who` failed, the cause and the line; unless `who` is None."""
    try:
        yield
    except (CodeError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        if who is None or (isinstance(error, RegraftError) and not _user_line(error)):
            raise
        raise CodeError(f"{who} failed{_user_line(error)}: {type(error).__name__}: {summarize(error)}") from error


class UserFunction:
    """A user's function, passed only the arguments that it accepts. A class is first instantiated with `options`."""

    def __init__(self, role: str, spec: Any, options: Mapping[str, Any]) -> None:
        code = load(spec)
        self.title, self.function, self.options = f"{role} {name_of(code)}", code, dict(options)
        if inspect.isclass(code):
            with wrap_user_errors(f"Making {self.title}"):
                self.function, self.options = code(**options), {}
        function = getattr(self.function, "forward", self.function)
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise SettingsError(f"{self.title} must be a plain function or have `__call__`, and not be async.")
        try:
            self.parameters = inspect.signature(function).parameters
        except ValueError:
            raise SettingsError(f"{self.title} has no signature. Call it from a function of yours.") from None
        if unknown := [name for name in self.options if not self.accepts(name)]:
            raise SettingsError(f"{self.title} has no argument {unknown[0]!r}, which its options give.")

    def accepts(self, name: str) -> bool:
        return name in self.parameters or bool(self._names_of_kind(Parameter.VAR_KEYWORD))

    def _names_of_kind(self, *kinds: Any) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.kind in kinds]

    def bind(self, standard: Sequence[str], extra: Sequence[str] = ()) -> None:
        """Decide which arguments it is passed. It may rename the `standard` ones, which then go by position."""
        offered, variadic = [*standard, *extra], self._names_of_kind(Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        required = [name for name, parameter in self.parameters.items() if parameter.default is Parameter.empty]
        unknown = [name for name in required if name not in (*offered, *self.options, *variadic)]
        positional = self._names_of_kind(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        leading = takewhile(lambda name: name in unknown or name in standard, positional)
        meanings = dict(zip(leading, standard, strict=False))
        in_order = all(name == meaning or name in unknown for name, meaning in meanings.items())
        # An unknown name after known ones may be an argument that is not on offer, rather than a renamed one.
        ends_in_unknown = [*meanings][-1:] == unknown[-1:] and meanings.keys() != {*unknown}
        by_position = in_order and (len(meanings) == len(standard) or not ends_in_unknown)
        if missing := [name for name in unknown if not (by_position and name in meanings)]:
            raise SettingsError(f"{self.title} needs {missing[0]!r}. It can be given: {', '.join(offered)}.")
        needs_positions = unknown or self._names_of_kind(Parameter.POSITIONAL_ONLY)
        self._by_position = list(meanings.values()) if by_position and needs_positions else []
        if not positional and self._names_of_kind(Parameter.VAR_POSITIONAL):
            self._by_position = list(standard)
        self._by_name = [name for name in offered if self.accepts(name) and name not in self._by_position]

    def wants(self, name: str) -> bool:
        return name in self._by_position or name in self._by_name

    def __call__(self, **arguments: Any) -> Any:
        named = {name: arguments[name] for name in self._by_name} | self.options
        with wrap_user_errors(self.title):
            return self.function(*(arguments[name] for name in self._by_position), **named)


def import_file_or_module(location: str) -> ModuleType:
    path = Path(location).expanduser().resolve()
    if location.endswith(".py") and not path.is_file():
        raise SettingsError(f"There is no file {location}. Give FILE.py:NAME, of a file that exists.")
    # A file can import the modules beside it. A module is also looked for in the working folder, as by `python -m`.
    folder = str(path.parent if location.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        if not location.endswith(".py"):
            importlib.invalidate_caches()
            return importlib.import_module(location)
        text = path.read_bytes()
        key = f"regraft_user_{xxhash.xxh3_64_hexdigest(os.fsencode(path) + text)}"
        if not getattr(sys.modules.get(key), "__loaded__", False):
            module = sys.modules[key] = ModuleType(key)
            module.__file__ = str(path)
            # Compile the source, since cached bytecode misses an edit that keeps the file's size and mtime.
            exec(compile(text, path, "exec"), vars(module))
            vars(module)["__loaded__"] = True
        return sys.modules[key]
    except (Exception, SystemExit) as error:
        raise SettingsError(f"Cannot import {location}: {type(error).__name__}: {summarize(error)}") from error


def _user_line(error: BaseException) -> str:
    """The innermost line of the traceback that is in no library."""
    libraries = (str(Path(__file__).parents[1]), str(Path(inspect.__file__).parent))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not (frame.filename.startswith(libraries) or "-packages" in frame.filename):
            return f" at {Path(frame.filename).name}, line {frame.lineno}"
    return ""
