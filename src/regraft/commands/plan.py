"""What a run's folder records of a recipe: its settings as plain values, and fingerprints of all that it names."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from regraft.core.fingerprints import code_fingerprint, data_fingerprint, files_fingerprint
from regraft.core.redaction import with_references
from regraft.core.run_files import BASE
from regraft.core.settings import Settings, flatten
from regraft.core.user_code import recipe_value
from regraft.data.sets import SetSpec, eval_fraction, named_sets
from regraft.data.sources import is_named
from regraft.models.loading.source import Source
from regraft.models.parameter_counts import describe_parameters
from regraft.tasks.registry import TASKS
from regraft.training.runs.run import Plan
from regraft.training.task import RunData, Task

REPEATED = "repeat a training row, or its prompt or text, so the held-out scores are too good"
DESCRIBING_FILES = {
    "tokenizer": ("tokenizer*.json", "vocab.*", "merges.txt", "*.model", "*_tokens*.json", "chat_template.*"),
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
    recipe, training = task.recipe, {name: own.data for name, own in data.train.items()}
    parts = {"train": training, "eval": data.held_out}
    prints = {
        f"data.{key}.{name}".rstrip("."): data_fingerprint(own) for key in parts for name, own in parts[key].items()
    }
    prints |= {key: source.fingerprint for key, source in {**sources, **task.sources}.items()} | task.code | dict(code)
    for name, own in data.train.items():
        if own.loss.function:
            key = f"data.train.{name}.loss" if name else "loss"
            prints[f"{key}.function"] = code_fingerprint(own.loss.function)
            prints[f"{key}.function.options"] = code_fingerprint(with_references(own.loss.options))
    if getattr(recipe.model, "chat_template", None):
        prints["model.chat_template"] = data_fingerprint([task.model.backbone.tokenizer.chat_template])
    if recipe.task not in TASKS:
        prints["task.function"] = code_fingerprint(recipe.task)
    skipped = sum(getattr(own, "skipped", 0) for own in training.values())
    rows = {"read": sum(map(len, training.values())) + skipped, "dropped": skipped + task.dropped}
    repeats = _count_repeats(task, data)
    rows["repeated"] = sum(repeats.values())
    record = _record(recipe, data, prints)
    shown = record["data"]["train"]
    shown = {name: own["source"] for name, own in shown.items()} if isinstance(shown, dict) else shown
    card = {"task": record["task"], "bases": _plain(sorted({s.name for s in sources.values()})), "data": shown}
    bases = tuple(source.name for source in task.model.bases())
    ledger = (*_ledger(task, data), *_describe_repeats(repeats, data), *describe_parameters(task.model))
    defaults = defaults_of(type(recipe))
    for key, source in {**sources, **task.sources}.items():
        names = [own.name for own in source.lineage] + [getattr(recipe.model, "tokenizer", None)] * (key == "model")
        folders = [Path(own).expanduser() for own in names if own and not BASE.fullmatch(Path(own).name)]
        prints |= {f"{key}'s {part}": files_fingerprint(folders, files) for part, files in DESCRIBING_FILES.items()}
    return Plan(record, prints, steps, frozenset(), rows, card | task.card, defaults, bases, ledger)


def _count_repeats(task: Task, data: RunData) -> dict[str, int]:
    """For each held-out set, its rows that have a twin among the training rows."""
    held_out = {name: [set(keys) for keys in task.row_keys(rows)] for name, rows in data.held_out.items()}
    wanted = {key for rows in held_out.values() for keys in rows for key in keys}
    training = data.train.values() if wanted else ()
    seen = {key for part in training for keys in task.row_keys(part.data) for key in keys if key in wanted}
    return {name: sum(not keys.isdisjoint(seen) for keys in rows) for name, rows in held_out.items()}


def _describe_repeats(repeats: Mapping[str, int], data: RunData) -> Iterator[str]:
    for name, count in repeats.items():
        if count:
            key = f"data.eval.{name}" if name else "data.eval"
            yield f"{key}: {count:,} of {len(data.held_out[name]):,} rows {REPEATED}."


def _ledger(task: Task, data: RunData) -> Iterator[str]:
    """For each set: its shape, its loss, and which columns are used."""
    sets = [("train", name, own.data, own.loss) for name, own in data.train.items()]
    for key, name, rows, loss in [*sets, *(("eval", name, rows, None) for name, rows in data.held_out.items())]:
        if ledger := getattr(rows, "column_usage", None):
            chosen = (recipe_value(loss.function) or getattr(loss, "name", None) or task.loss_name) if loss else ""
            read = f"data.{key}.{name}".rstrip(".") + f": {len(rows):,} rows, read as {ledger.shape}."
            yield " ".join(filter(None, [read, chosen and f"Loss: {chosen}.", str(ledger)]))


def defaults_of(settings: type[Settings], prefix: str = "") -> dict[str, Any]:
    known = {prefix + key: field.default for key, field in settings.fields().items() if not field.is_required()}
    return flatten(_plain(known))


def _record(recipe: Any, data: RunData, prints: Mapping[str, str]) -> dict[str, Any]:
    """Data that was a Python object is recorded by its fingerprint."""

    def source(given: Any, key: str) -> Any:
        if key.startswith("data.eval") and (share := eval_fraction(given)):
            return share
        return given if given is None or is_named(given) else f"<Python object {prints.get(key)}>"

    def described(key: str, name: str, spec: SetSpec) -> dict[str, Any]:
        own = {"source": source(spec.source, f"data.{key}.{name}"), **spec.reading}
        if key == "train":
            own |= {"weight": spec.weight, "loss": data.train[name].loss.model_dump(by_alias=True)}
        return own

    record = recipe.model_dump(by_alias=True, exclude={"data": {"train", "eval", "examples"}})
    named = {}
    for key in ("train", "eval"):
        sets = named_sets(getattr(recipe.data, key), key, quiet=True)
        lone = source(getattr(recipe.data, key), f"data.{key}") if not any(sets) else None
        named[key] = lone or {name: described(key, name, spec) for name, spec in sets.items()} or None
    if hasattr(recipe.data, "examples"):
        named["examples"] = source(recipe.data.examples, "data.train")
    return dict(with_references(_plain({"task": None, **record, "data": named | record["data"]})))


def _plain(value: Any) -> Any:
    """As JSON values. The copy of a model that was a Python object goes by its digest, wherever it lies."""
    value = to_jsonable_python(
        value, fallback=lambda own: recipe_value(own) if callable(own) else f"<{type(own).__name__}>"
    )
    if isinstance(value, dict):
        return {key: _plain(own) for key, own in value.items()}
    if isinstance(value, str) and (copied := BASE.fullmatch(Path(value).name)):
        return f"<Python object {copied[1]}>"
    return list(map(_plain, value)) if isinstance(value, list) else value
