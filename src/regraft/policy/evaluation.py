"""What SFT, DPO, PPO and GRPO share: the model is a policy, and it is evaluated and used in one way."""

import math
from abc import ABC
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from pydantic import Field, field_validator

from regraft.backbone.backbone import Placement
from regraft.backbone.settings import ModelSettings
from regraft.backbone.source import Source
from regraft.errors import SettingsError
from regraft.io.shapes import Examples, Shape, read_examples
from regraft.io.store import chunks
from regraft.metrics import portrait
from regraft.metrics.portrait import Evaluation
from regraft.policy.model import Completion, Decoding, Policy, SeededDecoding, own_seeds
from regraft.policy.rewards import Attempt, Rewards, RewardSettings, Scores
from regraft.policy.shapes import BETWEEN_SHOTS, Exchange, PromptReadingSettings, policy_shapes, question_of
from regraft.progress import track
from regraft.settings import Settings
from regraft.tasks.base import BaseTask, DataOptions, LoadOptions, Recipe
from regraft.training.task import Metrics

PROMPTING = {"template", "target", "chat"}


class WithRewards(Settings):
    rewards: list[RewardSettings] = Field(
        [], description="A list of `{model, tokenizer, label, weight}` or `{function: file.py:name, weight}`."
    )

    @field_validator("rewards", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return given if isinstance(given, list | tuple) else [given]


class PolicyLoadOptions(LoadOptions):
    model: ModelSettings


class PolicyPredictOptions(DataOptions):
    model: ModelSettings
    data: PromptReadingSettings = PromptReadingSettings()
    rollout: SeededDecoding = SeededDecoding()


class PolicyEvalOptions(WithRewards, PolicyPredictOptions):
    pass


class PolicyTask(BaseTask, ABC):
    model_type = Policy
    load_options = PolicyLoadOptions
    eval_options = PolicyEvalOptions
    predict_options = PolicyPredictOptions

    model: Policy

    @classmethod
    def adopt(cls, options: Any, source: Source) -> None:
        settings = getattr(options, "data", None)
        if settings is not None and settings.template is None:
            for key, value in source.manifest.get("prompting", {}).items():
                if key not in settings.model_fields_set:
                    setattr(settings, key, value)

    @classmethod
    def read(cls, source: Any, settings: PromptReadingSettings, split: str) -> Examples:
        return read_examples(source, policy_shapes(settings, answers=None), settings, split)

    @classmethod
    def check(cls, data: Examples, options: PolicyEvalOptions) -> None:
        if not options.rewards and all(row.completion is None for row in data.rows):
            raise SettingsError("These rows have no completions to give a loss. To score samples, add rewards=[...].")
        if not options.rewards and options.rollout.model_fields_set:
            raise SettingsError("rollout.* has no effect on the loss. To score samples, add rewards=[...].")
        if options.rewards and not all(question_of(row) for row in data.rows):
            raise SettingsError("To score samples, each row needs a prompt. Name it with data.columns.prompt=COLUMN.")

    @classmethod
    def measure(cls, model: Policy, data: Examples, options: PolicyEvalOptions) -> Metrics:
        metrics = measure_loss(model, data)
        if options.rewards:
            rewards = Rewards(options.rewards, model, model.backbone.placement)
            metrics |= measure_reward(model, data, rewards, options.rollout, options.rollout.seed)[0]
        metrics["count"] = len(data)
        return metrics

    @classmethod
    def predict_shapes(cls, options: PolicyPredictOptions) -> tuple[Shape, ...]:
        return tuple(policy_shapes(options.data, answers=False))

    @classmethod
    def predict_columns(cls, options: Any) -> list[str]:
        return ["completion"]

    @classmethod
    def predict(cls, model: Policy, examples: list[Exchange], options: PolicyPredictOptions) -> list[list[Any]]:
        data, settings = options.data, options.rollout.model_dump()
        if data.examples is not None and not data.chat:
            settings["stop"] = settings["stop"] or [BETWEEN_SHOTS]  # Or it would go on to invent the next row.
        texts = model.generate(map(question_of, examples), **settings)
        return [[text.strip() for text in texts] if data.template else texts]

    def __init__(self, recipe: Recipe, model: Policy, data: Any, held_out: Any, placement: Placement) -> None:
        super().__init__(recipe, model, data, held_out, placement)
        model.prompting = recipe.data.model_dump(include=PROMPTING) if getattr(recipe.data, "template", None) else {}


def measure_loss(model: Policy, data: Examples) -> Metrics:
    """Over the tokens of all completions. Empty where the data has only prompts."""
    losses: dict[int, tuple[float, int]] = {}  # By row: the sum, and the number of tokens.
    with model.inference(), track("Evaluating", len(data)) as advance:
        for rows in chunks(enumerate(data.rows), 64):
            encoded = {i: model.dialogues.answer(r.prompt, r.completion) for i, r in rows if r.completion is not None}
            model.counted(list(encoded.values()))
            if scored := {i: sequence for i, sequence in encoded.items() if sequence.labels}:
                sums = model(list(scored.values())).sum(1).tolist()
                losses |= {i: (-total, len(scored[i].labels)) for i, total in zip(scored, sums, strict=True)}
            advance(len(rows), "")
    if not losses:
        return {}
    places, means = list(losses), [total / tokens for total, tokens in losses.values()]
    loss = sum(total for total, _ in losses.values()) / sum(tokens for _, tokens in losses.values())

    def describe(i: int) -> dict[str, object]:
        return {"prompt": data.rows[places[i]].prompt, "completion": data.rows[places[i]].completion, "loss": means[i]}

    picture = portrait.histogram("Held-out rows by their loss", "mean loss for a token", means)
    return Evaluation(
        {"loss": loss, "perplexity": math.exp(min(loss, 700))}, [picture], portrait.worst(means, describe)
    )


def measure_reward(
    model: Policy, data: Examples, rewards: Rewards, decoding: Decoding, seed: int
) -> tuple[Metrics, list[Completion]]:
    """One sample of each prompt, from the same seeds each time, so that two evaluations differ only by the model."""
    seeds = own_seeds(map(question_of, data.rows), seed)
    completions: list[Completion] = []
    scores: dict[str, Scores] = {}
    with track("Sampling", len(data)) as advance:
        for chunk in chunks(enumerate(data.rows), 256):
            made = model.complete([question_of(row) for _, row in chunk], decoding, [seeds[i] for i, _ in chunk])
            for name, values in named_scores(*rewards.score(attempts_of(chunk, made))).items():
                scores.setdefault(name, []).extend(values)
            completions += made
            advance(len(chunk), "")
    given = {name: [value for value in values if value is not None] for name, values in scores.items()}
    metrics: Metrics = {name: fmean(values) if values else None for name, values in given.items()}
    metrics["length"] = fmean(len(completion.sample.ids) for completion in completions)
    metrics["ended"] = fmean(completion.sample.ended for completion in completions)
    faults = [-math.inf if score is None else -score for score in scores["reward"]]
    worst = portrait.worst(
        faults,
        lambda i: {
            "prompt": question_of(data.rows[i]),
            "completion": completions[i].text,
            "reward": scores["reward"][i],
        },
    )
    return Evaluation(metrics, [portrait.histogram("Held-out rewards", "reward", given["reward"])], worst), completions


def attempts_of(rows: Iterable[tuple[int, Exchange]], completions: Sequence[Completion]) -> list[Attempt]:
    return [
        Attempt(index + 1, question_of(row), completion.text, completion.sample.ids, row.columns)
        for (index, row), completion in zip(rows, completions, strict=True)
    ]


def named_scores(mixed: Scores, parts: Mapping[str, Scores]) -> dict[str, Scores]:
    return {"reward": mixed, **{f"reward/{name}": scores for name, scores in parts.items()}}
