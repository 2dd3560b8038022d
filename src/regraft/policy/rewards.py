"""A weighted mix of reward models, classifiers and Python functions. All of them are given text."""

import inspect
import math
from asyncio import CancelledError
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import xxhash
from pydantic import Field, field_validator, model_validator

from regraft.backbone.backbone import has_tokenizer
from regraft.backbone.opening import locate, open_frozen
from regraft.backbone.sharing import share_equal_weights
from regraft.backbone.source import Source
from regraft.chats import bare
from regraft.errors import CodeError, ModelError, SettingsError, summarize
from regraft.files import file_hash
from regraft.fingerprints import bytecode, code_fingerprint
from regraft.io.dialogues import as_chat, join
from regraft.policy.model import Completion, Policy
from regraft.policy.shapes import Exchange, question_of
from regraft.preference.reward_model import RewardModel
from regraft.progress import log
from regraft.settings import Settings
from regraft.tokens import Dialogue
from regraft.user_code import IMPORT_PATH, Code, load, name_of
from regraft.world import World

Scores = list[float | None]


class RewardSettings(Settings):
    model: str | None = Field(None, description="A reward model or a classifier.")
    tokenizer: str | None = None
    label: str | int | None = None
    function: Code = Field(None, description="`file.py:name`, `package.module:name`, or a callable.")
    weight: float = 1.0

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, given: Any) -> Any:
        if callable(given) or (isinstance(given, str) and IMPORT_PATH.fullmatch(given) and not Path(given).exists()):
            return {"function": given}
        given = {"model": given} if isinstance(given, str | Path) else given
        return {k: str(v) if isinstance(v, Path) else v for k, v in given.items()} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.model is None) == (self.function is None) or (self.function and (self.tokenizer or self.label)):
            raise ValueError("each is {model, tokenizer, label, weight} or {function, weight}.")
        return self


class WithRewards(Settings):
    rewards: list[RewardSettings] = Field(
        [], description="A list of `{model, tokenizer, label, weight}` or `{function: file.py:name, weight}`."
    )

    @field_validator("rewards", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return given if isinstance(given, list | tuple) else [given]


class Attempt(NamedTuple):
    row: int  # In the data, from 1.
    prompt: Dialogue
    completion: str
    ids: list[int]
    columns: Mapping[str, Any]


def attempts_of(rows: Sequence[tuple[int, Exchange]], completions: Sequence[Completion]) -> list[Attempt]:
    return [
        Attempt(index + 1, question_of(row), completion.text, completion.sample.ids, row.columns)
        for (index, row), completion in zip(rows, completions, strict=True)
    ]


class Rewards:
    def __init__(self, settings: Sequence[RewardSettings], policy: Policy) -> None:
        like = policy.backbone.placement
        self.sources: dict[str, Source] = {}
        self.code: dict[str, str] = {}
        self.whole_code: dict[str, str] = {}  # With what it imports, closes over or is given.
        self.models: list[RewardModel] = []
        self._parts: dict[str, tuple[float, Callable[[str, Sequence[Attempt]], Scores]]] = {}
        for number, reward in enumerate(settings):
            scorer: Callable[[str, Sequence[Attempt]], Scores]
            if reward.model is None:
                function = load(reward.function)
                self.code[f"rewards[{number}].function"] = _fingerprint(reward.function)
                self.whole_code[f"rewards[{number}].function"] = code_fingerprint(reward.function)
                name, scorer = name_of(function), partial(_in_first_process, like.world, _function_scorer(function))
            else:
                source = self.sources[f"rewards[{number}]"] = locate(reward.model)
                tokenizer = reward.tokenizer or borrowed_tokenizer(source, policy, "its `tokenizer` in rewards")
                try:
                    model = open_frozen(RewardModel, source, like, "rewards", tokenizer=tokenizer, label=reward.label)
                except SettingsError as error:
                    raise SettingsError(str(error).replace("model.label", f"rewards[{number}]'s `label`")) from None
                share_equal_weights(model, policy)
                self.models.append(model)
                name, scorer = Path(reward.model).name, partial(_checked, _model_scorer(model))
            self._parts[f"{name}#{number + 1}" if name in self._parts else name] = reward.weight, scorer

    def score(self, attempts: Sequence[Attempt]) -> dict[str, Scores]:
        """The mix as `reward`, which is None where no part gave a score; and each part's own as `reward/NAME`."""
        parts = {name: scorer(name, attempts) if attempts else [] for name, (_, scorer) in self._parts.items()}
        mixed: Scores = []
        for scores in zip(*parts.values(), strict=True):
            given = [weight * s for (weight, _), s in zip(self._parts.values(), scores, strict=True) if s is not None]
            mixed.append(sum(given) if given else None)
        return {"reward": mixed, **{f"reward/{name}": scores for name, scores in parts.items()}}


def borrowed_tokenizer(source: Source, policy: Policy, mend: str) -> str | None:
    """Where the policy's tokenizer is, for a model that has none of its own or of its base. Else None."""
    if any(map(has_tokenizer, source.lineage)):
        return None
    backbone = policy.backbone
    size = source.lineage[-1].json("config.json").get("vocab_size")
    if size not in (len(backbone.tokenizer), backbone.engine.trunk.vocabulary):
        tried = ", ".join(place.name for place in source.lineage)
        raise ModelError(
            f"Found no tokenizer in: {tried}; and the policy's does not fit its {size} tokens. Set {mend}."
        )
    log.warning("%s has no tokenizer. Using the policy's, whose vocabulary is of the same size.", source.name)
    return backbone.tokenizer_name


def _fingerprint(given: Any) -> str:
    """Of a function's one file, or of a callable's own code, as the first release stored it."""
    if not callable(given):
        return file_hash(Path(given.rpartition(":")[0]).expanduser()) if ".py:" in given else code_fingerprint(given)
    return xxhash.xxh3_128_hexdigest(ascii(bytecode(getattr(getattr(given, "func", given), "__code__", None))).encode())


def _function_scorer(function: Callable[..., Any]) -> Callable[[str, Sequence[Attempt]], Scores]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def call(arguments: Mapping[str, Any]) -> Any:
        return function(**{name: value for name, value in arguments.items() if takes_all or name in parameters})

    def as_in_verl(attempt: Attempt) -> Any:
        row = attempt.columns
        judged = row.get("reward_model")
        truth = judged.get("ground_truth") if isinstance(judged, dict) else row.get("ground_truth")
        named = {name: value for name, value in row.items() if name in parameters}
        standard = {"data_source": row.get("data_source"), "extra_info": row.get("extra_info"), "ground_truth": truth}
        result = call(named | standard | {"solution_str": attempt.completion})
        return result["score"] if isinstance(result, dict) else result

    def as_in_trl(attempts: Sequence[Attempt]) -> Any:
        names = dict.fromkeys(name for attempt in attempts for name in attempt.columns)
        completions = [
            a.completion if isinstance(a.prompt, str) else as_chat(a.completion, "assistant") for a in attempts
        ]
        own = {"prompts": [bare(a.prompt) for a in attempts], "completion_ids": [list(a.ids) for a in attempts]}
        return call(
            {name: [a.columns.get(name) for a in attempts] for name in names} | own | {"completions": completions}
        )

    def one_by_one(name: str, attempts: Sequence[Attempt]) -> Scores:
        return [_checked(lambda own: [as_in_verl(*own)], name, [attempt])[0] for attempt in attempts]

    return one_by_one if "solution_str" in parameters else partial(_checked, as_in_trl)


def _model_scorer(model: RewardModel) -> Callable[[Sequence[Attempt]], Any]:
    def as_trained(prompt: Dialogue, completion: str) -> Dialogue:
        if model.reads_chats:
            return join(as_chat(prompt, "user"), completion)
        if isinstance(prompt, str) or (model.reads_chats is None and model.backbone.tokenizer.chat_template):
            return join(prompt, completion)
        # Ours was trained on prompts and answers joined as they are. Another's classifier just reads text.
        asked = "\n\n".join(str(turn["content"]) for turn in prompt)
        return asked + "\n\n" * (model.reads_chats is None) + completion

    return lambda attempts: model.score([as_trained(attempt.prompt, attempt.completion) for attempt in attempts])


def _in_first_process(
    world: World, scorer: Callable[[str, Sequence[Attempt]], Scores], name: str, attempts: Sequence[Attempt]
) -> Scores:
    """A function sees the whole step, as it would in one process, since it may compare completions."""
    return world.on_main(partial(scorer, name, attempts))


def _checked(scorer: Callable[[Sequence[Attempt]], Any], name: str, attempts: Sequence[Attempt]) -> Scores:
    others = sorted({attempt.row for attempt in attempts} - {attempts[0].row})
    rows = f"row {attempts[0].row}" + f" or another of its batch ({str(others)[1:-1]:.200})" * bool(others)
    try:
        results = scorer(attempts)
        results = list(results) if hasattr(results, "__iter__") else [results]
    except torch.OutOfMemoryError:
        raise
    except (Exception, SystemExit, CancelledError) as error:
        # It is not called again to find the row, since a call may cost money.
        raise CodeError(f"The reward {name} failed on {rows}: {type(error).__name__}: {summarize(error)}") from error
    if len(results) != len(attempts):
        raise CodeError(f"The reward {name} gave {len(results)} scores for {len(attempts)} completions, on {rows}.")
    return [_number(name, attempt, result) for attempt, result in zip(attempts, results, strict=True)]


def _number(name: str, attempt: Attempt, result: Any) -> float | None:
    if result is None:
        return None
    with suppress(TypeError, ValueError, RuntimeError):
        if math.isfinite(result):
            return float(result)
    raise CodeError(f"The reward {name} gave {result!r:.40} on row {attempt.row}. Return a number or None.")
