"""`eval` and `predict` for policies, whichever task made them."""

from dataclasses import replace
from typing import Any

from regraft.backbone.source import Source
from regraft.errors import SettingsError
from regraft.evaluation.result import Evaluation
from regraft.io.shapes import Reader, read_examples
from regraft.policy.evaluation import evaluate_loss, evaluate_samples
from regraft.policy.model import Decoding, Policy, SeededDecoding
from regraft.policy.rewards import Rewards, WithRewards
from regraft.policy.routes import Chat
from regraft.policy.shapes import BETWEEN_SHOTS, Exchange, PromptReadingSettings, policy_shapes, question_of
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

    def evaluate(model: Policy) -> Evaluation:
        if not options.rewards:
            return evaluate_loss(model, data)
        sampled = evaluate_samples(model, data, Rewards(options.rewards, model), options.rollout, options.rollout.seed)
        if not answered:
            return sampled
        given = evaluate_loss(model, data)
        return replace(
            given,
            measure=lambda counts: given.measure(counts) | sampled.measure(counts),
            results=lambda i: {**given.results(i), **sampled.results(i)},
        )

    return evaluate, data.skipped


def _predictor(options: PolicyOptions, saved: Source) -> Predictor:
    settings, decoding = options.reading(saved), options.rollout.model_dump()
    if settings.examples is not None and not settings.chat:
        decoding["stop"] = decoding["stop"] or [BETWEEN_SHOTS]  # Or it would go on to invent the next row.

    def predict(model: Policy, examples: list[Exchange]) -> list[list[Any]]:
        texts = model.generate(map(question_of, examples), **decoding)
        return [[text.strip() for text in texts] if settings.template else texts]

    return Predictor(Reader(policy_shapes(settings, answers=False), settings), ["completion"], predict)


POLICY = Kind(Policy, _evaluator, _predictor, Chat, PolicyEvalOptions, PolicyOptions, PolicyServeOptions)
