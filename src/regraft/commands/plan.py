"""Makes a run's plan: its recipe as JSON values, and fingerprints of all that the recipe names."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from regraft.core.fingerprints import code_fingerprint, data_fingerprint, files_fingerprint
from regraft.core.redaction import with_references
from regraft.core.run_files import BASE
from regraft.core.settings import Settings, flatten
from regraft.core.user_code import recipe_value
from regraft.data.sets import eval_fraction, named_sets
from regraft.data.sources import is_named
from regraft.models.loading.source import Source
from regraft.models.parameter_counts import describe_parameters
from regraft.tasks.registry import TASKS
from regraft.training.runs.plan import Plan
from regraft.training.task import RunData, Task

REPEATED = "repeat a training row, or its prompt or text, so the held-out scores are too good"
MODEL_FILES = {
    "tokenizer": ("tokenizer*.json", "vocab.*", "merges.txt", "*.model", "*_tokens*.json", "chat_template.*"),
    "processor": ("*processor_config.json",),
    "config": (
        "config*.json",
        "generation_config.json",
        "adapter_config.json",
        "modules.json",
        "sentence_*.json",
        "[0-9]_*/config.json",
    ),
}


def make_plan(task: Task, data: RunData, sources: Mapping[str, Source], steps: int, code: Mapping[str, str]) -> Plan:
    """Build the run's plan. `code` holds the callbacks' fingerprints."""
    fingerprints = data_fingerprints(data) | _model_fingerprints(task, sources) | _code_fingerprints(task, data)
    recipe = _recorded_recipe(task.recipe, data, fingerprints)
    skipped = sum(getattr(train_set.data, "skipped", 0) for train_set in data.train.values())
    read = sum(len(train_set.data) for train_set in data.train.values()) + skipped
    repeats = _count_repeats(task, data)
    repeat_warnings = [
        f"{_set_key('eval', name)}: {count:,} of {len(data.held_out[name]):,} rows {REPEATED}."
        for name, count in repeats.items()
        if count
    ]
    train_sources = recipe["data"]["train"]
    if isinstance(train_sources, dict):
        train_sources = {name: spec["source"] for name, spec in train_sources.items()}
    base_names = _as_json(sorted({source.name for source in sources.values()}))
    return Plan(
        recipe,
        fingerprints | dict(code),
        steps,
        rows={"read": read, "dropped": skipped + task.dropped, "repeated": sum(repeats.values())},
        card={"task": recipe["task"], "bases": base_names, "data": train_sources} | task.card,
        defaults=defaults_of(type(task.recipe)),
        summary=(*_describe_sets(task, data), *repeat_warnings, *describe_parameters(task.model)),
        bases=tuple(source.name for source in task.model.bases()),
    )


def defaults_of(settings: type[Settings], prefix: str = "") -> dict[str, Any]:
    defaults = {prefix + key: field.default for key, field in settings.fields().items() if not field.is_required()}
    return flatten(_as_json(defaults))


def data_fingerprints(data: RunData) -> dict[str, str]:
    return {key: data_fingerprint(rows) for key, rows, _ in _all_sets(data)}


def _model_fingerprints(task: Task, sources: Mapping[str, Source]) -> dict[str, str]:
    fingerprints, settings = {}, task.recipe.model
    for key, source in {**sources, **task.sources}.items():
        fingerprints[key] = source.fingerprint
        names = [ancestor.name for ancestor in source.lineage]
        if key == "model" and getattr(settings, "tokenizer", None):
            names.append(settings.tokenizer)
        folders = [Path(name).expanduser() for name in names if not BASE.fullmatch(Path(name).name)]
        for kind, patterns in MODEL_FILES.items():
            fingerprints[f"{key}'s {kind}"] = files_fingerprint(folders, patterns)
    if getattr(settings, "chat_template", None):
        fingerprints["model.chat_template"] = data_fingerprint([task.model.backbone.tokenizer.chat_template])
    return fingerprints


def _code_fingerprints(task: Task, data: RunData) -> dict[str, str]:
    fingerprints = dict(task.code)
    for name, (_, loss, _) in data.train.items():
        if loss.function:
            key = f"data.train.{name}.loss.function" if name else "loss.function"
            fingerprints[key] = code_fingerprint(loss.function)
            fingerprints[f"{key}.options"] = code_fingerprint(with_references(loss.options))
    if task.recipe.task not in TASKS:
        fingerprints["task.function"] = code_fingerprint(task.recipe.task)
    return fingerprints


def _count_repeats(task: Task, data: RunData) -> dict[str, int]:
    """For each held-out set, how many of its rows have a duplicate among the training rows."""
    held_out = {name: [set(keys) for keys in task.row_keys(rows)] for name, rows in data.held_out.items()}
    held_out_keys = {key for rows in held_out.values() for keys in rows for key in keys}
    shared = set()
    for train_set in data.train.values() if held_out_keys else ():
        shared |= {key for keys in task.row_keys(train_set.data) for key in keys if key in held_out_keys}
    return {name: sum(not keys.isdisjoint(shared) for keys in rows) for name, rows in held_out.items()}


def _describe_sets(task: Task, data: RunData) -> Iterator[str]:
    """For each set: its shape, its loss, and which columns are used."""
    for key, rows, loss in _all_sets(data):
        if usage := getattr(rows, "column_usage", None):
            line = f"{key}: {len(rows):,} rows, read as {usage.shape}."
            if loss:
                line += f" Loss: {recipe_value(loss.function) or getattr(loss, 'name', None) or task.loss_name}."
            yield f"{line} {usage}".rstrip()


def _all_sets(data: RunData) -> Iterator[tuple[str, Any, Any]]:
    """Each set's key, its rows, and its loss if it is trained on."""
    yield from ((_set_key("train", name), rows, loss) for name, (rows, loss, _) in data.train.items())
    yield from ((_set_key("eval", name), rows, None) for name, rows in data.held_out.items())


def _set_key(split: str, name: str) -> str:
    return f"data.{split}.{name}".rstrip(".")


def _recorded_recipe(recipe: Any, data: RunData, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """The recipe as the run records it, with a fingerprint in place of data that was a Python object."""

    def recorded_source(source: Any, split: str, name: str = "") -> Any:
        if split == "eval" and (fraction := eval_fraction(source)):
            return fraction
        if source is None or is_named(source):
            return source
        return f"<Python object {fingerprints.get(_set_key(split, name))}>"

    sources: dict[str, Any] = {}
    for split in ("train", "eval"):
        sets = {}
        for name, spec in named_sets(getattr(recipe.data, split), split, quiet=True).items():
            sets[name] = {"source": recorded_source(spec.source, split, name), **spec.reading}
            if split == "train":
                sets[name] |= {"weight": spec.weight, "loss": data.train[name].loss.model_dump(by_alias=True)}
        sources[split] = sets[""]["source"] if "" in sets else sets or None
    if hasattr(recipe.data, "examples"):
        sources["examples"] = recorded_source(recipe.data.examples, "train")
    values = recipe.model_dump(by_alias=True, exclude={"data": {"train", "eval", "examples"}})
    return dict(with_references(_as_json({"task": None, **values, "data": sources | values["data"]})))


def _as_json(value: Any) -> Any:
    """Convert to JSON values. The copy of a model object is named by its digest rather than its path."""
    value = to_jsonable_python(
        value, fallback=lambda obj: recipe_value(obj) if callable(obj) else f"<{type(obj).__name__}>"
    )
    if isinstance(value, dict):
        return {key: _as_json(child) for key, child in value.items()}
    if isinstance(value, str) and (copy := BASE.fullmatch(Path(value).name)):
        return f"<Python object {copy[1]}>"
    return list(map(_as_json, value)) if isinstance(value, list) else value
