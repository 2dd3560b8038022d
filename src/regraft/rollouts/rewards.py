"""A weighted mix of reward models, classifiers and Python functions. All of them are given text."""

import re
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator
from transformers import TrainerState

from regraft.core.calling import Dispatcher
from regraft.core.errors import ModelError, SettingsError
from regraft.core.fingerprints import code_fingerprint
from regraft.core.progress import log
from regraft.core.settings import IMPORT_PATH, Settings
from regraft.core.tokens import Dialogue
from regraft.core.user_code import Code, load, name_of
from regraft.data.chats import ends_in_prefill, transcript
from regraft.data.dialogues import as_chat, join
from regraft.generation.policy import Policy
from regraft.models.adapters.sharing import share_equal_weights
from regraft.models.by_name import locate, open_frozen
from regraft.models.loading.source import Source
from regraft.models.loading.tokenizer import has_tokenizer
from regraft.models.reward_model import RewardModel
from regraft.rollouts.reward_functions import LOGGED, Judgement, RewardFunction, checked
from regraft.rollouts.trajectories import Trajectory
from regraft.training.loss import parse_exponents

Scores = list[float | None]
MOST_SOURCES = 32
OPEN_THOUGHT = re.compile(r"(?i)[<\[](?![\w|]*end)[\w|:]*(think|thought|reason)[\w|]*[>\]]\s*\Z")
REQUIRED = "rewards is required, as in rewards='[{model: NAME}]' or '[{function: file.py:name}]'."
# The names of our own figures, which one that a function logs must not replace.
TAKEN = re.compile(
    r"explained_variance|value_loss|loss|clip_fraction|grad_norm|learning_rate|(padded_)?tokens|seconds|step|count|"
    r"reward(/.*)?|pass@\d+(/.*)?|kl(_coefficient)?|entropy|length|ended|unscored|turns|tool_(calls|errors)|"
    r"drift|sampler_gap|equal_groups|prompts?|row|completion|samples?"
)


class RewardSettings(Settings):
    model: str | None = Field(None, description="A reward model or a classifier.")
    tokenizer: str | None = None
    label: str | int | None = None
    function: Code = Field(None, description="`file.py:name`, `package.module:name`, or a callable.")
    weight: float = 1.0
    name: str | None = Field(None, min_length=1, description="In the metrics.")
    options: dict[str, Any] | None = Field(None, description="Keyword arguments for the function or class.")
    concurrency: PositiveInt | None = Field(None, description="Call it for one completion at a time, so many at once.")
    timeout: PositiveFloat | None = Field(None, description="Seconds for one call.")
    retries: NonNegativeInt | None = Field(None, description="Further tries of a call that fails or times out.")

    @field_validator("options")
    @classmethod
    def _with_numbers(cls, options: dict[str, Any] | None) -> dict[str, Any] | None:
        return options and parse_exponents(options)

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, given: Any) -> Any:
        if callable(given) or (isinstance(given, str) and IMPORT_PATH.fullmatch(given) and not Path(given).exists()):
            return {"function": given}
        given = {"model": given} if isinstance(given, str | Path) else given
        return {k: str(v) if isinstance(v, Path) else v for k, v in given.items()} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        others = (
            (self.tokenizer, self.label)
            if self.function
            else (self.options, self.concurrency, self.timeout, self.retries)
        )
        if (self.model is None) == (self.function is None) or any(others):
            raise ValueError(
                "each is {model, tokenizer, label, weight} or {function, weight}. "
                "A function may also have options, concurrency, timeout and retries."
            )
        return self


class WithRewards(Settings):
    rewards: list[RewardSettings] = Field(
        [], description="A list of `{model, tokenizer, label, weight}` or `{function, weight, options, ...}`."
    )

    @field_validator("rewards", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return given if isinstance(given, list | tuple) else [given]


class Scored(NamedTuple):
    """For each trajectory, by name."""

    numbers: dict[str, Scores]  # `reward` is the mix, or None where no part gave a score. `reward/NAME` is one part.
    notes: dict[str, list[Any]]  # What functions logged that is no number.


class Rewards:
    def __init__(self, settings: Sequence[RewardSettings], policy: Policy, environments: Sequence[str] = ()) -> None:
        """`environments` are the names of those that give a reward of their own."""
        like, self._dispatcher, self._world = policy.backbone.placement, Dispatcher(), policy.world
        self._tokenizer = policy.backbone.tokenizer
        self.state = TrainerState(is_world_process_zero=True)  # What TRL's functions know a run's progress by.
        self.sources: dict[str, Source] = {}
        self.code: dict[str, str] = {}
        self.models: dict[str, RewardModel] = {}
        self._functions: dict[str, RewardFunction] = {}
        self._environments, self._weights = list(environments), dict.fromkeys(environments, 1.0)
        for number, reward in enumerate(settings):
            name = reward.name or (name_of(load(reward.function)) if reward.model is None else Path(reward.model).name)
            name = f"{name}#{number + 1}" if name in self._weights else name
            self._weights[name] = reward.weight
            if reward.model is None:
                self.code[f"rewards[{number}].function"] = code_fingerprint(reward.function)
                self._functions[name] = RewardFunction(name, load(reward.function), reward, self._dispatcher)
                continue
            source = self.sources[f"rewards[{number}]"] = locate(reward.model)
            tokenizer = reward.tokenizer or borrowed_tokenizer(source, policy, "its `tokenizer` in rewards")
            try:
                model = open_frozen(RewardModel, source, like, "rewards", tokenizer=tokenizer, label=reward.label)
            except SettingsError as error:
                raise SettingsError(str(error).replace("model.label", f"rewards[{number}]'s `label`")) from None
            share_equal_weights(model, policy)
            self.models[name] = model
        if not self._weights:
            raise SettingsError(f"{REQUIRED} Or give the environment a `get_reward`.")

    def score(self, trajectories: Sequence[Trajectory]) -> Scored:
        trajectories = list(map(self._with_opened_thought, trajectories))
        # A function sees the whole step, as it would in one process, since it may compare completions.
        parts = self._world.on_main(partial(self._by_functions, trajectories))
        for name, model in self.models.items():
            parts[name] = checked(partial(_by_model, model), name, trajectories)
        for name in self._environments:
            parts[name] = checked(partial(_by_environment, name), name, trajectories)
        mixed: Scores = []
        for place in range(len(trajectories)):
            given = [w * s for name, w in self._weights.items() if (s := parts[name][place]["score"]) is not None]
            mixed.append(sum(given) if given else None)
        scored = Scored({"reward": mixed}, {})
        for name in self._weights:
            for key in dict.fromkeys(key for own in parts[name] for key in own):
                values = [own.get(key) for own in parts[name]]
                is_text = any(isinstance(value, str) for value in values)
                (scored.notes if is_text else scored.numbers)[_figure(name, key)] = values
        return scored

    @property
    def names(self) -> list[str]:
        return list(self._weights)

    def _with_opened_thought(self, trajectory: Trajectory) -> Trajectory:
        """Some chat templates end the prompt with `<think>`. That is part of the reply that rewards judge."""
        if isinstance(trajectory.prompt, str) or ends_in_prefill(trajectory.prompt):
            return trajectory
        first, *later = trajectory.turns
        if not (opening := OPEN_THOUGHT.search(self._tokenizer.decode(first.prompt.ids[-32:]))):
            return trajectory
        turns = [first._replace(text=opening[0] + first.text), *later]
        return replace(trajectory, turns=turns, text=opening[0] + trajectory.text)

    def _by_functions(self, trajectories: Sequence[Trajectory]) -> dict[str, list[Judgement]]:
        started, failed = {}, threading.Event()
        for name, function in sorted(self._functions.items(), key=lambda pair: pair[1].is_plain):
            started[name] = function.start(trajectories, self.state, failed)
            self._dispatcher.wait(started[name] * function.is_plain)  # Those run one after the other, in their order.
        self._dispatcher.wait([call for calls in started.values() for call in calls])
        found = {
            name: dict(pair for call in calls for pair in call.result().items()) for name, calls in started.items()
        }
        return {name: [own[place] for place in range(len(trajectories))] for name, own in found.items()}


def by_source(columns: Mapping[str, Scores], sources: Sequence[Any]) -> dict[str, Scores]:
    """Each column again as `SOURCE/name`, with None for the rows of other sources."""
    counts = Counter(str(source) for source in sources if source is not None)
    return {
        f"{source}/{name}": [value if str(own) == source else None for value, own in zip(values, sources, strict=True)]
        for source in sorted(dict(counts.most_common(MOST_SOURCES)))
        for name, values in columns.items()
    }


def borrowed_tokenizer(source: Source, policy: Policy, mend: str) -> str | None:
    """Where the policy's tokenizer is, for a model that has none of its own or of its base. Else None."""
    if any(map(has_tokenizer, source.lineage)):
        return None
    backbone = policy.backbone
    size = source.lineage[-1].json("config.json").get("vocab_size")
    if size not in (len(backbone.tokenizer), backbone.engine.trunk.vocab_size):
        tried = ", ".join(place.name for place in source.lineage)
        raise ModelError(
            f"Found no tokenizer in: {tried}; and the policy's does not fit its {size} tokens. Set {mend}."
        )
    log.warning("%s has no tokenizer. Using the policy's, whose vocabulary is of the same size.", source.name)
    return backbone.tokenizer_name


def _figure(reward: str, key: str) -> str:
    if key.startswith(LOGGED) and not TAKEN.fullmatch(key[1:]):
        return key[1:]
    return f"reward/{reward}" if key == "score" else f"reward/{reward}/{key.removeprefix(LOGGED)}"


def _by_environment(name: str, trajectories: Sequence[Trajectory]) -> list[Any]:
    return [own.own_rewards.get(name) for own in trajectories]


def _by_model(model: RewardModel, trajectories: Sequence[Trajectory]) -> Any:
    def as_trained(prompt: Dialogue, completion: Dialogue) -> Dialogue:
        if model.reads_chats:
            return join(as_chat(prompt, "user"), completion)
        if isinstance(prompt, str) or (model.reads_chats is None and model.backbone.tokenizer.chat_template):
            return join(prompt, completion)
        # Ours was trained on prompts and answers joined as they are. Another's classifier just reads text.
        asked = "\n\n".join(str(turn["content"]) for turn in prompt)
        said = completion if isinstance(completion, str) else transcript(completion)
        return asked + "\n\n" * (model.reads_chats is None) + said

    return model.score_in_windows([as_trained(made.prompt, made.completion) for made in trajectories])
