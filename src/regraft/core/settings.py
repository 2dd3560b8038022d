"""What all settings share: dotted keys, `key=value` assignments, recipe files and readable errors."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import cache
from itertools import chain
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, create_model
from pydantic.fields import FieldInfo

from regraft.core.errors import SettingsError, summarize
from regraft.core.redaction import hide, remember, resolve_references

MAX_RECIPE_BYTES, MAX_RECIPE_DEPTH, MAX_RECIPE_VALUES = 1 << 20, 32, 100_000
SHORT_FORMS = {"model": "name", "combiner": "type"}  # `model=X` stands for `model.name=X`.
# What other libraries call some settings.
ALIASES = {"lr": "learning_rate", "r": "rank", "lora_r": "rank", "lora_alpha": "alpha", "target_modules": "targets"}
ALIASES |= {"num_train_epochs": "epochs", "per_device_train_batch_size": "batch_size", "report_to": "trackers"}
ALIASES |= {"optim": "optimizer", "warmup_steps": "warmup", "warmup_ratio": "warmup", "output_dir": "output"}
IMPORT_PATH = re.compile(r"(?P<module>.+\.py|[^\W\d][\w.]*):(?P<name>[^\W\d][\w.]*)")
REQUIRED = ("model", "data")  # The groups that have a setting with no default.
DATA_SOURCES = {("data", "train"), ("data", "eval"), ("data", "examples")}


class Settings(BaseModel):
    """A group of settings. A field's description is its help text and its line in the reference."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_by_name=True, frozen=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate `values`. Error messages put `prefix`, this group's dotted path, before each key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            remember(without_data(values))  # The message may quote a key.
            # A value that fits no member of a union fails once for each: keep the first.
            problems: dict[str, str] = {}
            for problem in error.errors():
                key, message = cls._explain(problem, prefix)
                problems.setdefault(key, message)
            raise SettingsError("\n".join(problems.values())) from None

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with these values, by dotted key. They are not validated."""
        update = {key: value for key, value in changes.items() if "." not in key}
        for key, value in changes.items():
            group, dot, rest = key.partition(".")
            if dot:
                update[group] = update.get(group, getattr(self, group)).updated({rest: value})
        return self.model_copy(update=update)

    def is_given(self, key: str) -> bool:
        """Whether the setting with this dotted key was set, and not to None."""
        group, dot, rest = key.partition(".")
        if dot:
            return bool(getattr(self, group).is_given(rest))
        return key in self.model_fields_set and getattr(self, key) is not None

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        return self.updated({key: value for key, value in defaults.items() if not self.is_given(key)})

    @classmethod
    def fields(cls) -> dict[str, FieldInfo]:
        """Every setting, by dotted key."""
        fields: dict[str, FieldInfo] = {}
        for name, field in cls.model_fields.items():
            groups = [t for t in union_members(field.annotation) if isinstance(t, type) and issubclass(t, Settings)]
            if groups:
                fields |= {f"{name}.{key}": inner for key, inner in groups[0].fields().items()}
            else:
                fields[field.alias or name] = field
        return fields

    @classmethod
    def read_assignments(cls, assignments: Iterable[str]) -> dict[str, Any]:
        """Parse `key=value` arguments into nested values. Text settings are kept as typed; others are read as YAML."""
        fields = cls.fields()
        values: dict[str, Any] = {}
        for key, text in split_assignments(assignments):
            field = fields.get(key) or fields.get(f"{key}.name") or fields.get(key.rpartition(".")[0])
            keep = field is not None and _keeps_text(field, text, in_mapping=key not in fields)
            values = merge(values, {key: text if keep else read_yaml(text, key)})
        return values

    @classmethod
    def _explain(cls, problem: Any, prefix: str) -> tuple[str, str]:
        known = [prefix + name for name in cls.fields()]
        key = prefix + ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            value = problem["input"]
            if (listed := cls.model_fields.get(problem["loc"][0])) and prefix + problem["loc"][
                0
            ] in known:  # In a list.
                key = f"{prefix}{problem['loc'][0]}.{problem['loc'][-1]}"
                known = [f"{key.rpartition('.')[0]}.{name}" for name in _item_fields(listed.annotation)]
            if isinstance(value, dict) and value:
                key = f"{key}.{next(iter(value))}"
            return key, unknown_setting(key, known)
        key = next((name for name in known if f"{key}.".startswith(f"{name}.")), key)
        if problem["type"] == "missing" and isinstance(problem["loc"][-1], str):  # An index is of a short tuple.
            key = next((name for name in known if name.startswith(f"{key}.")), key)
            return key, f"{key} is required."
        if problem["type"] == "value_error":
            return key, f"{key}: {problem['ctx']['error']}".removeprefix(": ")
        reasons = {"model_type": "Input should be a group of settings", "missing": "Input should have more values"}
        return key, wrong_value(key, reasons.get(problem["type"], problem["msg"]), problem["input"])


def _item_fields(annotation: Any) -> list[str]:
    """The keys of the groups in a setting that is a list of them."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return list(annotation.model_fields)
    return [name for argument in get_args(annotation) for name in _item_fields(argument)]


def unknown_setting(key: str, known: list[str]) -> str:
    same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = difflib.get_close_matches(key, same_leaf, n=1, cutoff=0) or _closest_by_last_part(key, known)
    return f"Unknown setting {key}. " + (f"Did you mean {nearest[0]}?" if nearest else "See --help for the settings.")


def wrong_value(key: str, reason: str, value: Any) -> str:
    return f"{key}: {reason}, not {hide(repr(value)):.80}."


@cache
def with_groups(settings: type[Settings], **groups: type[Settings]) -> Any:
    """A subclass of `settings` in which these groups are added or replaced."""
    fields: dict[str, Any] = {name: (group, ... if name in REQUIRED else group()) for name, group in groups.items()}
    return create_model(settings.__name__, __base__=settings, **fields)


def split_assignments(assignments: Iterable[str]) -> Iterator[tuple[str, str]]:
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise SettingsError(f"{assignment!r} is not of the form key=value.")
        yield key, text


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any], group: str = "") -> dict[str, Any]:
    """Merge `overrides` into a copy of `base`, recursively. Keys of `overrides` may be dotted, or in a short form."""
    merged = dict(base)
    for key, value in overrides.items():
        head, dot, rest = str(key).partition(".")
        if (group, head) in DATA_SOURCES:
            for part in reversed(rest.split(".") if dot else []):
                value = _Patch({part: value})
            merged[head] = _apply_patch(merged.get(head), str(value) if isinstance(value, Path) else value)
            continue
        if (group, head) == ("", "space") or (group, head) == ("hyperopt", "parameters"):  # Its keys stay dotted.
            merged[head] = {**merged.get(head, {}), rest: value} if dot else value
            continue
        if dot:
            value = {rest: value}
        elif head in SHORT_FORMS and not isinstance(value, dict | None):
            value = {SHORT_FORMS[head]: value}
        if isinstance(value, dict):
            earlier = merged[head] if isinstance(merged.get(head), dict) else {}
            # Their keys may have dots.
            has_user_keys = head in ("types", "options", "labels", "chat_template_kwargs", "schema", "where")
            value = earlier | value if has_user_keys else merge(earlier, value, head)
        merged[head] = str(value) if isinstance(value, Path) else value
    return merged


class _Patch(dict[str, Any]):
    """A dict built from a dotted key. It changes part of a data source, where an ordinary dict replaces all of it."""


def _apply_patch(earlier: Any, value: Any, depth: int = 0) -> Any:
    """Merge for data sources, whose keys are users' names of sets or columns and so have no short forms."""
    if not isinstance(value, _Patch) or earlier is None:
        return value
    if not isinstance(earlier, dict):
        return {"source": earlier} | value if depth == 1 else value  # A set's source was given in its short form.
    return type(earlier)(earlier | {key: _apply_patch(earlier.get(key), value[key], depth + 1) for key in value})


def without_data(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys that may hold rows of data rather than settings."""
    return {key: value for key, value in values.items() if key not in ("data", "train", "eval", "examples")}


def with_secrets(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Read each `${REGRAFT_...}` from the environment. From now on, the recipe's secrets are hidden."""

    def resolve(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        try:
            resolved: dict[str, Any] = resolve_references(dict(values))
        except LookupError as error:
            key, variable = error.args
            raise SettingsError(f"{prefix}{key} is a secret. Give it in the environment variable {variable}.") from None
        remember(resolved)
        return resolved

    resolved = dict(recipe) | resolve(without_data(recipe))
    data = recipe.get("data")
    if isinstance(data, dict) and isinstance(sets := data.get("train"), dict):  # A set may have loss.options.
        resolved["data"] = data | {"train": copy(sets)}
        for name, spec in sets.items():
            if isinstance(spec, dict) and isinstance(spec.get("loss"), dict):
                resolved["data"]["train"][name] = spec | resolve({"loss": spec["loss"]}, f"data.train.{name}.")
    return resolved


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def read_recipe(path: str | Path) -> dict[str, Any]:
    try:
        if Path(path).stat().st_size > MAX_RECIPE_BYTES:
            raise SettingsError(f"{path} is over 1 MB, too large for a recipe. Give data as data.train=FILE.")
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from None
    values = read_yaml(text, str(path))
    if not isinstance(values, dict):
        raise SettingsError(f"The recipe {path} must hold settings, as in `task: embed`.")
    if text.startswith("# regraft recipe, format 1\n"):
        upgrade_recipe(values)
    return merge({}, values)


def upgrade_recipe(values: dict[str, Any]) -> None:
    """Replace the settings that a stored recipe of format 1 may have, and that are gone."""
    if isinstance(data := values.get("data"), dict):
        data.pop("verbatim", None)
    if isinstance(rollout := values.get("rollout"), dict):
        if not rollout.pop("tool_threads", True):
            rollout["tool_concurrency"] = 1
        elif rollout.get("tool_concurrency") == 64:  # It was the default.
            del rollout["tool_concurrency"]


class _StrictLoader(yaml.SafeLoader):
    """Refuses duplicate keys, of which PyYAML silently keeps the last, and oversized documents."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Refuse an oversized document before building it: aliases can make a few lines billions of values."""
        pending, total = [(node, 0)], 0
        while pending:
            parent, depth = pending.pop()
            if isinstance(parent, yaml.CollectionNode):
                children = parent.value if isinstance(parent, yaml.SequenceNode) else [*chain(*parent.value)]
                pending += [(child, depth + 1) for child in children]
                total += len(children)
            if depth > MAX_RECIPE_DEPTH or total > MAX_RECIPE_VALUES:
                raise ValueError(f"it is over the limit of {MAX_RECIPE_DEPTH} levels or {MAX_RECIPE_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise SettingsError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SettingsError(f"{origin}: not valid YAML: {summarize(error)}.") from None


def _closest_by_last_part(key: str, known: list[str]) -> list[str]:
    """The known key closest to `key`, comparing only last parts, since all the keys of a group look alike."""
    group, _, leaf = key.rpartition(".")
    leaves = {name.rpartition(".")[2]: name for name in sorted(known, key=lambda name: name.startswith(f"{group}."))}
    leaves |= {name.partition(".")[0]: name.partition(".")[0] for name in known if not group}
    return [leaves[name] for name in difflib.get_close_matches(ALIASES.get(leaf, leaf), leaves, n=1, cutoff=0.7)]


def union_members(annotation: Any) -> list[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        return union_members(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in union_members(argument)]
    return [origin or annotation]


def _keeps_text(field: FieldInfo, text: str, in_mapping: bool) -> bool:
    """Whether the value `text` is taken as a string, rather than parsed as YAML."""
    members = union_members(field.annotation)
    if dict in members:
        holds_text = get_args(field.annotation)[1] not in (Any, float)
        return in_mapping and holds_text and not text.startswith("[")
    if text.startswith("[") and (list in members or Any in members):
        return False
    if text.startswith("{") and (in_mapping or Any in members):
        return False
    return str in members or Any in members or (Literal in members and text not in ("null", "true", "false"))


def one_or_several(value: Any) -> Any:
    """Let a list setting be given a single value."""
    return [value] if isinstance(value, str | int | dict) or callable(value) else value


def comma_separated(value: Any) -> Any:
    """As `one_or_several`, and split `a,b` from the command line."""
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else one_or_several(value)


Names = Annotated[list[str] | str, AfterValidator(comma_separated)]  # Always a list, once it is validated.
