"""Tracks the keys of a Ludwig config: each is translated, approximated with a warning, or refused."""

from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from regraft.core.errors import SettingsError
from regraft.core.progress import log
from regraft.core.settings import flatten

# Why a key cannot be translated, by a pattern of `path.key=value`.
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


class Translation:
    """The state of one config's translation."""

    def __init__(self) -> None:
        self.sections: list[Section] = []
        self.date_orders: set[str | None] = set()  # From the columns' `datetime_format`.
        self.approximated: dict[str, list[str]] = defaultdict(list)  # What we use, and the keys that it stands in for.

    def section(self, values: Any, path: str) -> "Section":
        if not isinstance(values, Mapping | None):
            raise SettingsError(f"{path} must be a group of settings, not {values!r:.60}.")
        values = {key: value for key, value in flatten(values or {}).items() if value is not None}
        self.sections.append(Section(values, path, self))
        return self.sections[-1]

    def finish(self) -> None:
        """Refuses the keys that are left in any section, and warns of those that were approximated."""
        refused = defaultdict(list)
        for assignment in (section.describe(key) for section in self.sections for key in section.values):
            reason = next((why for pattern, why in REASONS.items() if fnmatchcase(assignment, pattern)), UNKNOWN)
            refused[reason].append(assignment)
        if refused:
            reasons = " ".join(f"{', '.join(keys):.400}: {reason}." for reason, keys in refused.items())
            raise SettingsError(f"These keys of Ludwig's have no counterpart here. {reasons}")
        if self.approximated:
            lines = (f"\n  {', '.join(keys)}: {substitute}" for substitute, keys in self.approximated.items())
            log.warning("These keys pick Ludwig's own parts, so our nearest are used:%s", "".join(lines))


class Section:
    """One section of a config, with dotted keys. Its methods remove the keys that they handle."""

    def __init__(self, values: dict[str, Any], path: str, translation: Translation) -> None:
        self.values, self.path, self.translation = values, path, translation

    def describe(self, key: str) -> str:
        return f"{self.path}.{key}={self.values[key]!s:.40}".lstrip(".")

    def take(self, our_names: Mapping[str, str]) -> dict[str, Any]:
        """The values of these keys, under our names. `auto` leaves a setting to our default."""
        settings = {name: self.values.pop(key) for key, name in our_names.items() if key in self.values}
        return {name: value for name, value in settings.items() if value != "auto"}

    def take_choice(self, key: str, our_choices: Mapping[Any, Any]) -> Any:
        """Our counterpart of the key's value. If there is none, the key stays and the result is None."""
        value = self.values.get(key)
        return our_choices[self.values.pop(key)] if isinstance(value, str | int) and value in our_choices else None

    def accept(self, key: str, *same_as_ours: Any) -> None:
        """Removes the key if its value asks for what we do anyway."""
        self.take_choice(key, dict.fromkeys(same_as_ours))

    def approximate(self, substitute: str, *patterns: str) -> None:
        for key in [key for key in self.values if any(fnmatchcase(key, pattern) for pattern in patterns)]:
            self.translation.approximated[substitute].append(self.describe(key))
            del self.values[key]
