"""The model card that is saved with every model. It names no path of the machine that made it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from regraft.core.redaction import REFERENCE
from regraft.models.saving.ancestry import LICENCE_KEYS

OPENING = 'import regraft\n\nmodel = regraft.load(".")  # This folder.\n'
USE = "\n## Use\n"
ELIDED = ".../"  # Stands for the folders that a file was in.
ABSOLUTE = re.compile(r"(file://|~|\.\.?|[A-Za-z]:)?[/\\].*[/\\].+")
FOLDERS_IN_TEXT = re.compile(r"(?:(?<=[\s='\"(])|(?<=:///))~?(/[^\s/'\"]+){2,}/")


def model_card(manifest: Mapping[str, Any], library: str, what: str, pipeline: str | None, code: str) -> str:
    origin = manifest["origin"]
    bases = [name for name in (origin["name"], *origin.get("others", ())) if name]
    front = {"base_model": bases, "library_name": library, "pipeline_tag": pipeline, "tags": ["regraft"]}
    front |= {key: origin.get(key) for key in LICENCE_KEYS}
    header = yaml.safe_dump({key: value for key, value in front.items() if value})
    lines = [f"---\n{header}---\n", f"# {what} made with regraft\n"]
    if bases:
        lines.append(f"Its base is {', '.join(map(_code, bases))}.\n")
    return "\n".join(lines) + _training_sections(manifest.get("training") or {}) + f"{USE}\n```python\n{code}\n```\n"


def with_training(card: str, training: Mapping[str, Any]) -> str:
    """The card, with another account of the model's training."""
    opening = re.split(r"\n## |\n- Base: ", card, maxsplit=1)[0]  # Earlier releases began with a list.
    return opening + _training_sections(training) + USE + card.rpartition(USE)[2]


def without_paths(value: Any) -> Any:
    """JSON values, with each local path cut down to its last name."""
    if isinstance(value, Mapping):
        return {without_paths(key): without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_paths, value))
    if not isinstance(value, str):
        return value
    name = PureWindowsPath(value).name
    exists = any(os.path.lexists(path) for path in (value, value.rpartition(":")[0]) if "\0" not in path)
    if name not in ("", value) and (exists or ABSOLUTE.fullmatch(value) or Path(value).is_relative_to("~")):
        return ELIDED + name
    return FOLDERS_IN_TEXT.sub(ELIDED, value)


def publishable(training: Mapping[str, Any]) -> dict[str, Any]:
    """A model's training history, without local paths and without the texts that users' own functions were given."""
    history: dict[str, Any] = without_paths(training)
    return history | {key: _without_options(history[key]) for key in history.keys() & {"recipe", "loss"}}


def _without_options(value: Any, is_option: bool = False) -> Any:
    """An option may be a key of any form, under any name."""
    if isinstance(value, dict):
        return {key: _without_options(item, is_option or key == "options") for key, item in value.items()}
    if isinstance(value, list):
        return [_without_options(item, is_option) for item in value]
    return "..." if is_option and isinstance(value, str) and not REFERENCE.fullmatch(value) else value


def _training_sections(training: Mapping[str, Any]) -> str:
    training, lines = publishable(training), []
    if facts := [
        f"- {key.capitalize()}: {_code(training[key])}" for key in ("task", "data", "step") if training.get(key)
    ]:
        lines += ["", "## Training", "", *facts]
    if metrics := training.get("metrics"):
        lines += ["", "## On held-out data", ""]
        lines += [f"- {_code(name)}: {value:.4g}" for name, value in metrics.items() if value is not None]
    if recipe := training.get("recipe"):
        text = yaml.safe_dump(_set_values(recipe | {"output": None}), sort_keys=False, allow_unicode=True)
        fence = "`" * max(3, _longest_fence(text) + 1)
        lines += ["", "## Recipe", "", f"{fence}yaml\n{text}{fence}"]
    return "".join(f"{line}\n" for line in lines)


def _set_values(value: Any) -> Any:
    if isinstance(value, dict):
        items = ((key, _set_values(item)) for key, item in value.items())
        return {key: item for key, item in items if item not in (None, [], {})}
    return list(map(_set_values, value)) if isinstance(value, list) else value


def _code(value: Any) -> str:
    """As a code span, in which nothing is markup."""
    text = " ".join(str(value).split())
    fence = "`" * (1 + _longest_fence(text))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _longest_fence(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
