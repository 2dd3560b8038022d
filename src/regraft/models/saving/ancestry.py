"""The models that a model was made from: where its files came from, and its name and licence on the hub."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from regraft.core.errors import ModelError
from regraft.models.loading.source import Source
from regraft.models.saving.folders import COPIED_FROM

LICENCE_KEYS = ("license", "license_name", "license_link")
SNAPSHOT = re.compile(r"models--([^/\\]+)[/\\]snapshots[/\\][0-9a-f]{40}$")  # A folder in the hub's cache.


def ancestors(source: Source) -> Iterator[Source]:
    """The model, its bases, and for one that lacks its source's files, that source if it can still be found."""
    seen: list[Source] = []
    current: Source | None = source
    while current is not None and current not in seen:
        yield current
        seen.append(current)
        current = current.base or _made_from(current)


def lacks_source_files(source: Source) -> bool:
    """Whether it has only what `save_pretrained` writes, as earlier releases' models and copies of objects do."""
    if source.manifest:
        return bool(source.manifest["format"] < 3)
    return not source.revision and source.file(COPIED_FROM) is not None


def origin_of(source: Source) -> dict[str, Any]:
    """The `name` of the hub's model that this one goes back to, and its licence, as far as they are known."""
    name, licence = None, dict[str, Any]()
    for ancestor in ancestors(source):
        recorded = ancestor.manifest.get("origin") or {}
        name = name or _hub_name(ancestor) or recorded.get("name")
        licence = licence or _licence_in(_front_matter(ancestor)) or _licence_in(recorded)
    return {"name": name, **licence}


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))


def _made_from(source: Source) -> Source | None:
    if lacks_source_files(source):
        named = source.manifest.get("base") if source.manifest else source.json(COPIED_FROM)
        with suppress(ModelError):
            return Source.find(named["name"], named["revision"]) if named else None
    return None


def _hub_name(source: Source) -> str | None:
    if source.revision:
        return source.name
    cached = SNAPSHOT.search(source.name)
    return cached[1].replace("--", "/") if cached else None


def _front_matter(source: Source) -> Any:
    card = source.side_files.get("README.md")
    with suppress(OSError, yaml.YAMLError):
        if card and (found := re.match(r"\s*---\r?\n(.*?)\n---", card.read_text("utf-8", "replace"), re.DOTALL)):
            return yaml.safe_load(found[1])
    return None


def _licence_in(values: Any) -> dict[str, Any]:
    return {key: values[key] for key in LICENCE_KEYS if values.get(key)} if isinstance(values, dict) else {}
