"""`eval` and `predict` for policies, whichever task made them."""

from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft.backbone.opening import open_frozen
from regraft.backbone.source import Source
from regraft.errors import ModelError, SettingsError
from regraft.evaluation.result import Evaluation
from regraft.files import read_json
from regraft.io.shapes import Examples, Reader, read_examples
from regraft.policy.dpo import DpoObjective, policy_pairs
from regraft.policy.evaluation import evaluate_loss, evaluate_samples
from regraft.policy.model import Decoding, Policy, SeededDecoding
from regraft.policy.preference_losses import DpoLoss
from regraft.policy.rewards import Rewards, WithRewards
from regraft.policy.routes import Completions
from regraft.policy.shapes import BETWEEN_SHOTS, Exchange, PromptReadingSettings, policy_shapes, question_of
from regraft.preference.shapes import preferences
from regraft.progress import log
from regraft.run_files import RECORD
from regraft.tasks import DataOptions, Evaluator, Kind, LoadOptions, Predictor


class PolicyOptions(DataOptions):
    data: PromptReadingSettings = PromptReadingSettings()
    rollout: SeededDecoding = SeededDecoding()

    def reading(self, saved: Source) -> PromptReadingSettings:
        """With the template that the model was trained on, unless another is given."""
        trained = saved.manifest.get("prompting", {}) if self.data.template is None else {}
        return self.data.updated({key: trained[key] for key in trained.keys() - self.data.model_fields_set})


class PolicyEvalOptions(WithRewards, PolicyOptions):
    pass


class PolicyServeOptions(LoadOptions):
    rollout: Decoding = Decoding()


def _evaluator(source: Any, options: PolicyEvalOptions, saved: Source) -> tuple[Evaluator, int]:
    settings = options.reading(saved)
    data = read_examples(source, policy_shapes(settings, answers=None), settings, "test")
    answered = any(row.completion is not None for row in data)
    if not (options.rewards or answered):
        raise SettingsError("These rows have no completions to give a loss. To score samples, add rewards=[...].")
    if not options.rewards and options.rollout.model_fields_set:
        raise SettingsError("rollout.* has no effect on the loss. To score samples, add rewards=[...].")
    if options.rewards and not all(map(question_of, data)):
        raise SettingsError("To score samples, each row needs a prompt. Name it with data.columns.prompt=COLUMN.")
    compared = None if options.rewards else _against_reference(data, settings, saved)

    def evaluate(model: Policy) -> Evaluation:
        if not options.rewards:
            found = evaluate_loss(model, data)
            return _both(found, compared(model), ("accuracy", "margin")) if compared else found
        sampled = evaluate_samples(model, data, Rewards(options.rewards, model), options.rollout, options.rollout.seed)
        return _both(evaluate_loss(model, data), sampled) if answered else sampled

    return evaluate, data.skipped


def _both(first: Evaluation, second: Evaluation, only: Container[str] | None = None) -> Evaluation:
    def of_second(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: own for name, own in values.items() if only is None or name in only}

    return replace(
        first,
        measure=lambda counts: first.measure(counts) | of_second(second.measure(counts)),
        results=lambda i: {**first.results(i), **of_second(second.results(i))},
    )


def _against_reference(data: Examples, settings: PromptReadingSettings, saved: Source) -> Evaluator | None:
    """For a model that DPO made: its run's own figures, against the model that it began as."""
    training, record = saved.manifest.get("training") or {}, Path(saved.name).parent / RECORD
    if training.get("task") != "dpo" or data.shape.name != "preferences":
        return None
    # The first release left these to the run's record.
    loss = training.get("loss") or (
        read_json(record)["recipe"]["loss"] if not saved.revision and record.is_file() else {}
    )
    try:
        start = saved.follow(training.get("reference") or {"name": training["bases"][0], "revision": None})
    except ModelError as error:
        log.warning("There is no accuracy or margin without the model that DPO began with. %s", error)
        return None
    rows = read_examples([row.columns for row in data], [preferences(settings.chat)], settings, "test")

    def evaluate(model: Policy) -> Evaluation:
        own, backbone = DpoLoss.parse(loss), model.backbone
        alike = {} if own.reference else {"quantize": backbone.quantize, "experts": backbone.experts, "unused": "*"}
        reference = (
            open_frozen(Policy, start, backbone.placement, "The reference", **alike) if own.has_reference else None
        )
        return DpoObjective(model, reference, policy_pairs(model, rows), own, None).evaluate(rows, model)

    return evaluate


def _predictor(options: PolicyOptions, saved: Source) -> Predictor:
    settings, decoding = options.reading(saved), options.rollout.model_dump()
    if settings.examples is not None and not settings.chat:
        decoding["stop"] = decoding["stop"] or [BETWEEN_SHOTS]  # Or it would go on to invent the next row.

    def predict(model: Policy, examples: list[Exchange]) -> list[list[Any]]:
        texts = model.generate(map(question_of, examples), **decoding)
        return [[text.strip() for text in texts] if settings.template else texts]

    return Predictor(Reader(policy_shapes(settings, answers=False), settings), ["completion"], predict)


POLICY = Kind(Policy, _evaluator, _predictor, Completions, PolicyEvalOptions, PolicyOptions, PolicyServeOptions)
