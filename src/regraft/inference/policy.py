"""`eval` for policies, whichever task made them."""

from collections.abc import Callable, Container, Mapping
from contextlib import closing
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from regraft.core.errors import ModelError, SettingsError
from regraft.core.files import read_json
from regraft.core.progress import log
from regraft.core.run_files import RECORD
from regraft.data.shapes.preferences import preference_shape
from regraft.data.shapes.prompts import PromptReadingSettings, policy_shapes, sampling_prompt
from regraft.data.shapes.reader import Examples, read_examples
from regraft.evaluation.result import Evaluation, Evaluator
from regraft.generation.policy import Policy
from regraft.generation.settings import Decoding, SeededDecoding
from regraft.inference.kind import Kind
from regraft.inference.policy_options import PolicyOptions
from regraft.inference.policy_predict import policy_predictor
from regraft.models.by_name import locate, open_frozen
from regraft.models.loading.source import Source
from regraft.models.options import LoadOptions
from regraft.rollouts.agent import Agent
from regraft.rollouts.reward_functions import requested_columns
from regraft.rollouts.rewards import Rewards, WithRewards
from regraft.rollouts.settings import AgentSettings, WithTools
from regraft.tasks.dialogue.evaluation import evaluate_loss, evaluate_samples
from regraft.tasks.dialogue.policy_task import open_companion, same_inputs, usable_held_out
from regraft.tasks.dialogue.reply_metrics import WithMetrics, evaluate_replies
from regraft.tasks.distill.evaluation import evaluate_divergence
from regraft.tasks.preference.dpo import DpoObjective, policy_pairs
from regraft.tasks.preference.losses import DpoLoss


class EvalRollout(AgentSettings, SeededDecoding):
    seed: NonNegativeInt = Field(0, description="The seed for sampling.")
    samples: PositiveInt | None = Field(
        None,
        description="Samples per prompt. Adds `pass@1` and `pass@K`. With several, the temperature is by default 1.",
    )


class PolicyEvalOptions(WithMetrics, WithTools, WithRewards, PolicyOptions):
    rollout: EvalRollout = EvalRollout()
    teacher: str | None = Field(None, description="Adds `kl` and `reverse_kl` from this model, as `task=distill` does.")


class ServeRollout(Decoding):
    temperature: NonNegativeFloat = Field(
        1.0, description="Where a request gives none, as in OpenAI's API. 0 is greedy."
    )


class PolicyServeOptions(LoadOptions):
    rollout: ServeRollout = ServeRollout()


def _evaluator(source: Any, options: PolicyEvalOptions, saved: Source) -> tuple[Evaluator, int]:
    settings, rollout = options.reading(saved), options.rollout
    is_scored = bool(options.rewards or options.runs_episodes)
    taken = requested_columns(options.rewards, options) if is_scored else None
    shapes = policy_shapes(settings, None, options.runs_episodes, taken, graded=not (is_scored or options.teacher))
    data = read_examples(source, shapes, settings, "test")
    answered = [row.completion is not None for row in data]
    is_sampled = is_scored or (options.teacher and not all(answered))
    if not (is_sampled or any(answered)):
        raise SettingsError("These rows have no completions to give a loss. To score samples, add rewards=[...].")
    metrics = options.metrics_for(data)
    if metrics and not any(answered):
        raise SettingsError("These rows have no completions for `metrics` to compare with.")
    for_rewards = rollout.model_fields_set - (SeededDecoding.model_fields.keys() if metrics else set())
    if (not is_sampled and (for_rewards or options.tools)) or (rollout.samples and not is_scored):
        raise SettingsError("rollout.* and tools have no effect on the loss. To score samples, add rewards=[...].")
    if (is_sampled or metrics) and not (options.runs_episodes or all(map(sampling_prompt, data))):
        raise SettingsError("To score samples, each row needs a prompt. Name it with data.columns.prompt=COLUMN.")
    if (rollout.samples or 1) > 1 and not rollout.temperature:
        if rollout.is_given("temperature"):
            raise SettingsError("At rollout.temperature=0 all of a prompt's samples would be the same.")
        rollout = rollout.updated({"temperature": 1.0})
    teacher = locate(options.teacher) if options.teacher else None
    evaluate_dpo = None if is_scored else _dpo_evaluator(data, settings, saved)
    rows: Examples | None = None  # The rows that the first model can take. A baseline gets the same.

    def evaluate(model: Policy) -> Evaluation:
        with closing(Agent(model, options, rollout)) as agent:
            return evaluate_with(model, agent)

    def evaluate_with(model: Policy, agent: Agent) -> Evaluation:
        nonlocal rows
        evaluations = []
        agent.check(data if is_sampled else (), settings.unused)
        sampler = agent if is_sampled else None
        rows = rows or usable_held_out(model, data, settings.bad_rows, sampler, answers=True, replies=bool(metrics))
        if metrics:
            evaluations.append(evaluate_replies(model, rows, metrics, rollout, rollout.seed))
        elif any(answered):
            evaluations.append(evaluate_loss(model, rows))
        if is_scored:
            rewards = Rewards(options.rewards, model, agent.reward_names)
            rewards.check_media(rows.rows.media_kinds)
            evaluations.append(evaluate_samples(model, rows, agent, rewards, rollout.seed, rollout.samples))
        if teacher:
            teacher_model = open_companion(model, teacher, "teacher")
            evaluations.append(evaluate_divergence(model, rows, agent, teacher_model, rollout.seed))
        merged = reduce(_merge, evaluations)
        if len(rows) < len(data):
            merged = replace(merged, extra_metrics={**merged.extra_metrics, "dropped": len(data) - len(rows)})
        return _merge(merged, evaluate_dpo(model, rows), ("accuracy", "margin")) if evaluate_dpo else merged

    return evaluate, data.skipped


def _merge(first: Evaluation, second: Evaluation, only: Container[str] | None = None) -> Evaluation:
    def select(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if only is None or name in only}

    return replace(
        first,
        measure=lambda counts: first.measure(counts) | select(second.measure(counts)),
        results=lambda i: {**first.results(i), **select(second.results(i))},
    )


def _dpo_evaluator(
    data: Examples, settings: PromptReadingSettings, saved: Source
) -> Callable[[Policy, Examples], Evaluation] | None:
    """Evaluate a DPO model's accuracy and margin against its run's reference."""
    training, record = saved.manifest.get("training") or {}, Path(saved.name).parent / RECORD
    if training.get("task") != "dpo" or data.shape.name != "preferences":
        return None
    # The first release left these to the run's record.
    loss = training.get("loss") or (
        read_json(record)["recipe"]["loss"] if not saved.revision and record.is_file() else {}
    )
    try:
        origin = saved.follow(training.get("reference") or {"name": training["bases"][0], "revision": None})
    except ModelError as error:
        log.warning("There is no accuracy or margin without the model that DPO began with. %s", error)
        return None

    def evaluate(model: Policy, answers: Examples) -> Evaluation:
        rows = read_examples([row.columns for row in answers], [preference_shape(settings.chat)], settings, "test")
        dpo_loss, backbone = DpoLoss.parse(loss), model.backbone
        # If the reference was the initial policy, it is loaded as the policy is.
        like_policy = {"quantize": backbone.quantize, "experts": backbone.experts, "unused": "*"}
        options, reference = {} if dpo_loss.reference else like_policy, None
        if dpo_loss.has_reference:
            options |= same_inputs(model, origin)
            reference = open_frozen(Policy, origin, model.placement, "The reference", **options)
        pairs = policy_pairs(model, rows, settings.bad_rows)
        return DpoObjective(model, reference, pairs, dpo_loss, None).evaluate(rows, model)

    return evaluate


POLICY = Kind(Policy, _evaluator, policy_predictor, PolicyEvalOptions, PolicyOptions, PolicyServeOptions)
