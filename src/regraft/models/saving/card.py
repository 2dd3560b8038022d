"""The model card: the model's origin, licence and training, without any local path."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from regraft.core.redaction import REFERENCE
from regraft.models.loading.source import Source
from regraft.models.saving.source_files import ancestors

LOADING_CODE = 'import regraft\n\nmodel = regraft.load(".")  # This folder.\n'
USE_HEADING = "\n## Use\n"
LICENCE_KEYS = ("license", "license_name", "license_link")
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
SNAPSHOT = re.compile(r"models--([^/\\]+)[/\\]snapshots[/\\][0-9a-f]{40}$")  # A folder in the hub's cache.
ELIDED = ".../"  # Stands for the folders that a file was in.
ABSOLUTE = re.compile(r"(file://|~|\.\.?|[A-Za-z]:)?[/\\].*[/\\].+")
FOLDERS_IN_TEXT = re.compile(r"(?:(?<=[\s='\"(])|(?<=:///))~?(/[^\s/'\"]+){2,}/")


def origin_of(source: Source) -> dict[str, Any]:
    """The `name` of the hub's model that this one goes back to, and its licence, as far as they are known."""
    name, licence = None, dict[str, Any]()
    for ancestor in ancestors(source):
        recorded = ancestor.manifest.get("origin") or {}
        name = name or _hub_name(ancestor) or recorded.get("name")
        licence = licence or _licence_in(_front_matter(ancestor)) or _licence_in(recorded)
    return {"name": name, **licence}


def write_card(
    folder: Path, manifest: Mapping[str, Any], library: str, title: str, pipeline: str | None, code: str
) -> None:
    origin = manifest["origin"]
    bases = [name for name in (origin["name"], *origin.get("others", ())) if name]
    front = {"base_model": bases, "library_name": library, "pipeline_tag": pipeline, "tags": ["regraft"]}
    front |= {key: origin.get(key) for key in LICENCE_KEYS}
    header = yaml.safe_dump({key: value for key, value in front.items() if value})
    lines = [f"---\n{header}---\n", f"# {title} made with regraft\n"]
    if bases:
        lines.append(f"Its base is {', '.join(map(_code, bases))}.\n")
    card = "\n".join(lines) + _training_sections(manifest.get("training") or {})
    (folder / "README.md").write_text(f"{card}{USE_HEADING}\n```python\n{code}\n```\n", "utf-8", "replace")


def with_training(card: str, training: Mapping[str, Any]) -> str:
    """The card with its sections on training replaced."""
    opening = re.split(r"\n## |\n- Base: ", card, maxsplit=1)[0]  # Earlier releases began with a list.
    return opening + _training_sections(training) + USE_HEADING + card.rpartition(USE_HEADING)[2]


def without_paths(value: Any) -> Any:
    """JSON values, with each local path reduced to its last component."""
    if isinstance(value, Mapping):
        return {without_paths(key): without_paths(child) for key, child in value.items()}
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
    """A model's training history, without local paths and without the string options of users' functions."""
    history: dict[str, Any] = without_paths(training)
    return history | {key: _without_options(history[key]) for key in history.keys() & {"recipe", "loss"}}


def _without_options(value: Any, is_option: bool = False) -> Any:
    """Hide every string under an `options` key, since any of them may be a secret."""
    if isinstance(value, dict):
        return {key: _without_options(child, is_option or key == "options") for key, child in value.items()}
    if isinstance(value, list):
        return [_without_options(child, is_option) for child in value]
    return "..." if is_option and isinstance(value, str) and not REFERENCE.fullmatch(value) else value


def _training_sections(training: Mapping[str, Any]) -> str:
    training, lines = publishable(training), []
    keys = [key for key in ("task", "data", "step") if training.get(key)]
    if facts := [f"- {key.capitalize()}: {_code(training[key])}" for key in keys]:
        lines += ["", "## Training", "", *facts]
    if metrics := training.get("metrics"):
        lines += ["", "## On held-out data", ""]
        lines += [f"- {_code(name)}: {value:.4g}" for name, value in metrics.items() if value is not None]
    if recipe := training.get("recipe"):
        text = yaml.safe_dump(_without_empty(recipe | {"output": None}), sort_keys=False, allow_unicode=True)
        fence = "`" * max(3, _longest_fence(text) + 1)
        lines += ["", "## Recipe", "", f"{fence}yaml\n{text}{fence}"]
    return "".join(f"{line}\n" for line in lines)


def _without_empty(value: Any) -> Any:
    if isinstance(value, dict):
        children = ((key, _without_empty(child)) for key, child in value.items())
        return {key: child for key, child in children if child not in (None, [], {})}
    return list(map(_without_empty, value)) if isinstance(value, list) else value


def _code(value: Any) -> str:
    """The value as a Markdown code span, in which nothing is markup."""
    text = " ".join(str(value).split())
    fence = "`" * (1 + _longest_fence(text))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _longest_fence(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _hub_name(source: Source) -> str | None:
    if source.revision:
        return source.name
    return match[1].replace("--", "/") if (match := SNAPSHOT.search(source.name)) else None


def _front_matter(source: Source) -> Any:
    card = source.side_files.get("README.md")
    with suppress(OSError, yaml.YAMLError):
        if card and (match := re.match(r"\s*---\r?\n(.*?)\n---", card.read_text("utf-8", "replace"), re.DOTALL)):
            return yaml.safe_load(match[1])
    return None


def _licence_in(values: Any) -> dict[str, Any]:
    return {key: values[key] for key in LICENCE_KEYS if values.get(key)} if isinstance(values, dict) else {}
