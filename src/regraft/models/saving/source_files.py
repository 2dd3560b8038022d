"""Makes a saved model's files those of its source, with only what training changed.

transformers 5 renames keys and drops files that transformers 4, llama.cpp's converter and servers still read.
"""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from regraft.core.errors import ModelError
from regraft.core.files import read_json
from regraft.models.loading.source import LICENCE_FILES, Source
from regraft.models.saving.folders import COPIED_FROM

RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:\s+import\s+)?(\w+)", re.MULTILINE)


def ancestors(source: Source) -> Iterator[Source]:
    """The model and its bases. One that lacks its source's files is followed by that source, if it is found."""
    seen: list[Source] = []
    while source not in seen:
        yield source
        seen.append(source)
        if source.base:
            source = source.base
        elif lacks_source_files(source):
            parent = source.manifest.get("base") if source.manifest else source.json(COPIED_FROM)
            with suppress(ModelError):
                source = Source.find(parent["name"], parent["revision"]) if parent else source


def lacks_source_files(source: Source) -> bool:
    """Whether it has only what `save_pretrained` writes, as models of formats 1 and 2 and copies of objects do."""
    if source.manifest:
        return bool(source.manifest["format"] < 3)
    return not source.revision and source.file(COPIED_FROM) is not None


def restore_config(folder: Path, config_type: Any, source: Source) -> None:
    """Rewrite the config.json in `folder` as the source's, with the keys that now have other values."""
    path = folder / "config.json"
    donors = (model for model in ancestors(source) if not (model.adapter or lacks_source_files(model)))
    original = next((donor.json("config.json") for donor in donors), None)
    if not original:
        return
    written = read_json(path)

    def as_loaded(values: dict[str, Any]) -> Any:
        _write_config(path, values)
        return json.loads(config_type.from_pretrained(folder).to_json_string())

    wanted = as_loaded(written)
    if original.get("model_type") != written["model_type"]:  # It is a vision-language model without its towers.
        original = (original.get("text_config") or original) | {"model_type": written["model_type"]}
    try:
        restored = _apply_changes(original, as_loaded(original), wanted, config_type.attribute_map)
        is_same = as_loaded(restored) == wanted
    except Exception:  # The source's folder may hold another model by now, and each class has its own errors.
        is_same = False
    if not is_same:
        _write_config(path, written)


def _apply_changes(
    original: dict[str, Any], before: dict[str, Any], after: dict[str, Any], aliases: Mapping[str, str]
) -> dict[str, Any]:
    """`original`, with the changes from `before` to `after`. Older names of a changed key follow it."""
    patched = {key: value for key, value in original.items() if key != "_name_or_path"}
    for key in before | after:
        if all(isinstance(values.get(key), dict) for values in (original, before, after)) and key.endswith("_config"):
            patched[key] = _apply_changes(original[key], before[key], after[key], {})
        elif key not in after:
            patched.pop(key, None)
        elif key not in before or before[key] != after[key]:
            patched[key] = after[key]
            older = [alias for alias, name in {**aliases, "torch_dtype": "dtype"}.items() if name == key]
            patched |= {alias: after[key] for alias in older if alias in original}
            if key == "id2label":
                patched |= {alias: len(after[key]) for alias in ("num_labels", "_num_labels") if alias in original}
    return patched


def copy_files(sources: Iterable[Source], patterns: list[str], folder: Path) -> None:
    """Copy the side files that match a pattern and that `folder` lacks, each from the first source that has it."""
    for source in sources:
        for name, path in source.side_files.items():
            if any(map(Path(name).match, patterns)) and path.is_file() and not (folder / name).exists():
                shutil.copyfile(path, folder / name)


def copy_licences(source: Source, folder: Path) -> None:
    copy_files(ancestors(source), LICENCE_FILES, folder)


def copy_code(source: Source, folder: Path) -> None:
    """Copy the Python modules that the configs in `folder` name, and those that they import. No other script."""
    modules = []
    for path in folder.glob("*config.json"):
        modules += re.findall(r'"(\w+)\.\w+"', json.dumps(read_json(path).get("auto_map")))
    for module in modules:
        copy_files(ancestors(source), [f"{module}.py"], folder)
        if (folder / f"{module}.py").exists():
            imported = RELATIVE_IMPORT.findall((folder / f"{module}.py").read_text("utf-8", "replace"))
            modules += [name for name in dict.fromkeys(imported) if name not in modules]


def _write_config(path: Path, config: dict[str, Any]) -> None:
    path.write_text(json.dumps(config, indent=2) + "\n")  # `write_json` refuses the infinities in some configs.
