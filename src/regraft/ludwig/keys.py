"""The account of a Ludwig recipe: each key takes effect, gives way to our nearest, or is refused."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from regraft.core.errors import SettingsError
from regraft.core.progress import log
from regraft.core.settings import flatten

# Why a key that is left over cannot be honoured, by a pattern of its place, name and value.
REASONS = {
    "*missing_value_strategy=[bf]fill": "a row's prediction would depend on its neighbours. Fill the table beforehand",
    "*mc_dropout_samples=*": "predictions here are never random. For a number's uncertainty, predict with interval=0.9",
    "*.loss.*": "that loss is not built in. Write it as loss.function",
    "*.decoder.regex=*": "generation cannot be held to a pattern here",
    "*.decoder.json_schema*": "generation cannot be held to a schema here",
    "*.dependencies=*": "each target is predicted from the inputs alone",
    "*sample_m??ority=*": "rows are resampled for one binary target only. Give that class_weights",
    "*is_multimodal=*": "a language model is tuned on text alone here",
    "trainer.type=none": "nothing would be trained. Use regraft predict with data.template",
}
UNKNOWN = "it is not known here, and may change the result. Take it out"


class Account:
    def __init__(self) -> None:
        self.groups: list[Keys] = []
        self.dates: set[str | None] = set()  # The orders that the columns' formats name.
        self.nearest: dict[str, list[str]] = {}  # What is used, and in place of which keys.

    def open(self, values: Any, place: str) -> "Keys":
        if not isinstance(values, Mapping | None):
            raise SettingsError(f"{place} must be a group of settings, not {values!r:.60}.")
        given = {key: own for key, own in flatten(values or {}).items() if own is not None}
        self.groups.append(keys := Keys(given, place, self))
        return keys

    def close(self) -> None:
        refused: dict[str, list[str]] = {}
        for left in (keys.shown(key) for keys in self.groups for key in keys.values):
            reason = next((own for pattern, own in REASONS.items() if fnmatchcase(left, pattern)), UNKNOWN)
            refused.setdefault(reason, []).append(left)
        if refused:
            listed = " ".join(f"{', '.join(keys):.400}: {reason}." for reason, keys in refused.items())
            raise SettingsError(f"These keys of Ludwig's have no counterpart here. {listed}")
        if self.nearest:
            lines = (f"\n  {', '.join(keys)}: {ours}" for ours, keys in self.nearest.items())
            log.warning("These keys pick Ludwig's own parts, so our nearest are used:%s", "".join(lines))


class Keys:
    """One of Ludwig's groups, with dotted keys. Whatever is not taken out of it is refused."""

    def __init__(self, values: dict[str, Any], place: str, account: Account) -> None:
        self.values, self.place, self.account = values, place, account

    def shown(self, key: str) -> str:
        return f"{self.place}.{key}={self.values[key]!s:.40}".lstrip(".")

    def renamed(self, names: Mapping[str, str]) -> dict[str, Any]:
        taken = {ours: self.values.pop(theirs) for theirs, ours in names.items() if theirs in self.values}
        return {key: value for key, value in taken.items() if value != "auto"}

    def choice(self, key: str, choices: Mapping[Any, Any]) -> Any:
        value = self.values.get(key)
        return choices[self.values.pop(key)] if isinstance(value, str | int) and value in choices else None

    def accept(self, key: str, *same_as_ours: Any) -> None:
        self.choice(key, dict.fromkeys(same_as_ours))

    def group(self, name: str) -> dict[str, Any]:
        inside = [key for key in self.values if key.startswith(f"{name}.")]
        return {key.removeprefix(f"{name}."): self.values.pop(key) for key in inside}

    def nearest(self, ours: str, *patterns: str) -> None:
        for key in [key for key in self.values if any(fnmatchcase(key, pattern) for pattern in patterns)]:
            self.account.nearest.setdefault(ours, []).append(self.shown(key))
            del self.values[key]
