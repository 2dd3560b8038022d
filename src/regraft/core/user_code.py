"""Users' functions and classes: finding one by its name, and calling it."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from regraft.core.settings import IMPORT_PATH


def load(given: Any) -> Any:
    """What `file.py:name` or `package.module:name` names. An object stands for itself."""
    code = given if callable(given) else _find(given)
    _remember_secrets(code)
    return code


def _remember_secrets(code: Any) -> None:
    """Its errors may quote a key that it is bound to, or one that is a constant of its module."""
    module = sys.modules.get(getattr(getattr(code, "func", code), "__module__", ""))
    for names in (getattr(code, "keywords", None), getattr(code, "__dict__", None), module and vars(module)):
        if isinstance(names, dict):
            remember({name: value for name, value in names.items() if isinstance(value, str) and len(value) < 4096})


def _find(given: Any) -> Any:
    if not (path := IMPORT_PATH.fullmatch(str(given))):
        raise SettingsError(f"{given!r:.80} is not a function or a class. Give FILE.py:NAME or package.module:NAME.")
    module = import_file_or_module(path["place"])
    try:
        found = attrgetter(path["name"])(module)
    except AttributeError:
        found = None
    if not callable(found):
        raise SettingsError(f"{path['place']} has no function {path['name']!r}.")
    return found


def name_of(code: Any) -> str:
    return str(getattr(getattr(code, "func", code), "__name__", type(code).__name__))


def recipe_value(given: Any) -> Any:
    return f"<Python object {name_of(given)}>" if callable(given) else given


def _checked(given: Any) -> Any:
    if given is not None:
        load(given)  # So that a mistake shows before any weights are loaded.
    return given


Code = Annotated[Any, AfterValidator(_checked), PlainSerializer(recipe_value)]  # A setting that names some.


@contextmanager
def wrap_user_errors(who: str) -> Iterator[None]:
    """Makes whatever a user's code raises an error that names it, the cause and the line."""
    try:
        yield
    except (CodeError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, RegraftError) and not _place(error):
            raise
        raise CodeError(f"{who} failed{_place(error)}: {type(error).__name__}: {summarize(error)}") from error


class UserFunction:
    """Is given only the arguments that it accepts. A class is made into an instance first, with `options`."""

    def __init__(self, role: str, given: Any, options: Mapping[str, Any]) -> None:
        code = load(given)
        self.title, self.function, self.options = f"{role} {name_of(code)}", code, dict(options)
        if inspect.isclass(code):
            with wrap_user_errors(f"Making {self.title}"):
                self.function, self.options = code(**options), {}
        called = getattr(self.function, "forward", self.function)
        if not callable(called) or inspect.iscoroutinefunction(called):
            raise SettingsError(f"{self.title} must be a plain function or have `__call__`, and not be async.")
        try:
            self.parameters = inspect.signature(called).parameters
        except ValueError:
            raise SettingsError(
                f"{self.title} does not tell its arguments. Call it from a function of yours."
            ) from None
        if stray := [name for name in self.options if not self.accepts(name)]:
            raise SettingsError(f"{self.title} has no argument {stray[0]!r}, which its options give.")

    def accepts(self, name: str) -> bool:
        return name in self.parameters or any(own.kind is own.VAR_KEYWORD for own in self.parameters.values())

    def bind(self, usual: Sequence[str], further: Sequence[str] = ()) -> None:
        """Match its parameters to the arguments on offer. It may have names of its own for the `usual` ones."""
        offered, parameters = [*usual, *further], self.parameters.values()
        needed = [
            own.name
            for own in parameters
            if own.default is own.empty and own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)
        ]
        unknown = [name for name in needed if name not in offered and name not in self.options]
        leading = [own.name for own in parameters if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
        places = dict(zip(takewhile(lambda name: name in unknown or name in usual, leading), usual, strict=False))
        # An odd name after known ones may be an argument that we lack, and must not get its neighbour's value.
        in_place = all(name == meant or name in unknown for name, meant in places.items())
        by_place = in_place and (
            len(places) == len(usual) or places.keys() == {*unknown} or [*places][-1:] != unknown[-1:]
        )
        if missing := [name for name in unknown if not (by_place and name in places)]:
            raise SettingsError(f"{self.title} needs {missing[0]!r}. It can be given: {', '.join(offered)}.")
        by_place &= bool(unknown) or any(own.kind is own.POSITIONAL_ONLY for own in parameters)
        self._by_place = list(places.values()) if by_place else []
        if not leading and any(own.kind is own.VAR_POSITIONAL for own in parameters):
            self._by_place = list(usual)
        self._by_name = [name for name in offered if self.accepts(name) and name not in self._by_place]

    def wants(self, name: str) -> bool:
        return name in self._by_place or name in self._by_name

    def __call__(self, **arguments: Any) -> Any:
        named = {name: arguments[name] for name in self._by_name} | self.options
        with wrap_user_errors(self.title):
            return self.function(*(arguments[name] for name in self._by_place), **named)


def import_file_or_module(place: str) -> ModuleType:
    path = Path(place).expanduser().resolve()
    if place.endswith(".py") and not path.is_file():
        raise SettingsError(f"There is no file {place}. Give FILE.py:NAME, of a file that exists.")
    # For the modules beside a file; and as `python -m` would, for those in the working folder.
    beside = str(path.parent if place.endswith(".py") else Path.cwd())
    sys.path += [beside] * (beside not in sys.path)
    try:
        if not place.endswith(".py"):
            importlib.invalidate_caches()
            return importlib.import_module(place)
        text = path.read_bytes()
        key = f"regraft_user_{xxhash.xxh3_64_hexdigest(os.fsencode(path) + text)}"
        if not getattr(sys.modules.get(key), "__loaded__", False):
            module = sys.modules[key] = ModuleType(key)
            module.__file__ = str(path)
            # From the text, since cached bytecode misses an edit that keeps the size and the second.
            exec(compile(text, path, "exec"), vars(module))
            vars(module)["__loaded__"] = True
        return sys.modules[key]
    except (Exception, SystemExit) as error:
        raise SettingsError(f"Cannot import {place}: {type(error).__name__}: {summarize(error)}") from error


def _place(error: BaseException) -> str:
    """The innermost line of the traceback that is in no library."""
    libraries = (str(Path(__file__).parents[1]), str(Path(inspect.__file__).parent))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not (frame.filename.startswith(libraries) or "-packages" in frame.filename):
            return f" at {Path(frame.filename).name}, line {frame.lineno}"
    return ""
