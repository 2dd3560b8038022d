"""The sets that `data.train` and `data.eval` name, each with its own settings."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.errors import DataError, SettingsError
from regraft.core.progress import log
from regraft.data.sources import is_columns, is_named


class SetSpec(NamedTuple):
    source: Any
    reading: dict[str, Any]  # Its own `data.*` settings, such as `columns`.
    weight: float = 1.0
    loss: Any = None  # Laid over the recipe's.


def named_sets(given: Any, key: str, quiet: bool = False) -> dict[str, SetSpec]:
    """`key` is `train` or `eval`. A lone set has the empty name."""
    if given is None:
        return {}
    split = "train" if key == "train" else "test"
    if not isinstance(given, Mapping) or is_columns(given) or hasattr(given, "with_format"):
        return {"": SetSpec(given, {})}
    if split in given and _is_in_memory(given[split]):  # The splits of one data set.
        if (others := [name for name in given if name != split]) and not quiet:
            mend = f"For several sets, give that one another name, or as {{source: ...}}. Not used: {others}."
            log.warning("data.%s has a split %r, so only that is read. %s", key, split, mend)
        return {"": SetSpec(given, {})}
    if not given:
        raise SettingsError(f"data.{key} names no set.")
    return {name: _spec(own, name, key) for name, own in given.items()}


def eval_fraction(source: Any) -> float | None:
    """The share of the training rows that a held-out set asks for, if it is a number."""
    if isinstance(source, int | float) or (isinstance(source, str) and not Path(source).exists()):
        with suppress(ValueError):
            if 0 < (share := float(source)) < 1:
                return share
            raise SettingsError(f"data.eval={source} is no file, and a fraction of the rows is between 0 and 1.")
    return None


@contextmanager
def name_set_in_errors(key: str, name: str) -> Iterator[None]:
    """Says which set an error is of."""
    try:
        yield
    except (DataError, SettingsError) as error:
        raise type(error)(f"data.{key}.{name}: {error}") if name else error from error.__cause__


def _is_in_memory(source: Any) -> bool:
    return not (is_named(source) or isinstance(source, Mapping | float))


def _spec(given: Any, name: object, key: str) -> SetSpec:
    if not isinstance(name, str) or not name or name in ("source", "weight", "columns", "loss"):
        raise SettingsError(f"data.{key}: {name!r} cannot be a set's name. Write {{NAME: {{source: FILE, ...}}}}.")
    if not isinstance(given, Mapping) or is_columns(given) or hasattr(given, "with_format"):
        return SetSpec(given, {})
    own = dict(given)
    if "source" not in own:
        raise SettingsError(f"data.{key}.{name} needs a `source`. It has: {', '.join(map(str, own))}.")
    if stray := [inner for inner in ("train", "eval", *["weight", "loss"] * (key == "eval")) if inner in own]:
        raise SettingsError(f"data.{key}.{name}.{stray[0]} has no effect.")
    source, weight, loss = own.pop("source"), own.pop("weight", 1.0), own.pop("loss", None)
    with suppress(TypeError, ValueError):
        if 0 < float(weight) < math.inf and not isinstance(weight, bool):
            return SetSpec(source, own, float(weight), loss)
    raise SettingsError(f"data.{key}.{name}.weight must be a number above 0, not {weight!r:.40}.")
