"""Parses `data.train` and `data.eval` into named data sets, each with its own settings."""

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
    reading: dict[str, Any]  # Overrides of the `data.*` settings, such as `columns`.
    weight: float = 1.0
    loss: Any = None  # Overrides of the recipe's `loss`.


def named_sets(value: Any, key: str, quiet: bool = False) -> dict[str, SetSpec]:
    """The sets in `value`, the setting `data.<key>`. A single unnamed set gets the name ""."""
    if value is None:
        return {}
    if _is_source(value):
        return {"": SetSpec(value, {})}
    split = "train" if key == "train" else "test"
    # A dict whose split holds rows in memory is one data set's splits, as a DatasetDict is.
    if split in value and not (is_named(value[split]) or isinstance(value[split], Mapping | float)):
        if (others := [name for name in value if name != split]) and not quiet:
            hint = f"For several sets, give that one another name, or as {{source: ...}}. Not used: {others}."
            log.warning("data.%s has a split %r, so only that is read. %s", key, split, hint)
        return {"": SetSpec(value, {})}
    if not value:
        raise SettingsError(f"data.{key} names no set.")
    return {name: _parse_set(spec, name, key) for name, spec in value.items()}


def eval_fraction(source: Any) -> float | None:
    """The fraction of the training rows to hold out, if `source` is a number."""
    if isinstance(source, int | float) or (isinstance(source, str) and not Path(source).exists()):
        with suppress(ValueError):
            if 0 < (fraction := float(source)) < 1:
                return fraction
            raise SettingsError(f"data.eval={source} is no file, and a fraction of the rows is between 0 and 1.")
    return None


@contextmanager
def name_set_in_errors(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except (DataError, SettingsError) as error:
        raise type(error)(f"data.{key}.{name}: {error}") if name else error from error.__cause__


def _is_source(value: Any) -> bool:
    """Whether `value` is the data itself, rather than a dict of sets or of one set's settings."""
    return not isinstance(value, Mapping) or is_columns(value) or hasattr(value, "with_format")


def _parse_set(spec: Any, name: object, key: str) -> SetSpec:
    if not isinstance(name, str) or not name or name in ("source", "weight", "columns", "loss"):
        raise SettingsError(f"data.{key}: {name!r} cannot be a set's name. Write {{NAME: {{source: FILE, ...}}}}.")
    # `unused` is the one setting that takes a list, so beside a list as the source it would pass for a column.
    if _is_source(spec) and not (isinstance(spec, Mapping) and spec.keys() == {"source", "unused"}):
        return SetSpec(spec, {})
    if "source" not in spec:
        raise SettingsError(f"data.{key}.{name} needs a `source`. It has: {', '.join(map(str, spec))}.")
    for forbidden in ("train", "eval", "weight", "loss") if key == "eval" else ("train", "eval"):
        if forbidden in spec:
            raise SettingsError(f"data.{key}.{name}.{forbidden} has no effect.")
    reading = dict(spec)
    source, weight, loss = reading.pop("source"), reading.pop("weight", 1.0), reading.pop("loss", None)
    with suppress(TypeError, ValueError):
        if 0 < float(weight) < math.inf and not isinstance(weight, bool):
            return SetSpec(source, reading, float(weight), loss)
    raise SettingsError(f"data.{key}.{name}.weight must be a number above 0, not {weight!r:.40}.")
