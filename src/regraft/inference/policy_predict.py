"""`predict` for policies."""

from typing import Any

from regraft.data.shapes.prompts import BETWEEN_SHOTS, PromptRow, policy_shapes, sampling_prompt
from regraft.data.shapes.reader import Reader
from regraft.generation.policy import Policy
from regraft.generation.transcripts import check_prompt
from regraft.inference.kind import Predictor
from regraft.inference.policy_options import PolicyOptions
from regraft.models.loading.source import Source


def policy_predictor(options: PolicyOptions, saved: Source) -> Predictor:
    settings, decoding = options.reading(saved), options.rollout.model_dump()
    if settings.examples is not None and not settings.chat:
        decoding["stop"] = decoding["stop"] or [BETWEEN_SHOTS]  # Otherwise the model would go on to invent another row.

    def predict(model: Policy, examples: list[PromptRow]) -> list[list[Any]]:
        completions = [completion for _, completion in model.completions(map(sampling_prompt, examples), **decoding)]
        texts = [completion.text.strip() if settings.template else completion.text for completion in completions]
        return [texts, [completion.sample.finish_reason for completion in completions]]

    def check(model: Policy, example: PromptRow) -> None:
        check_prompt(model.dialogues, sampling_prompt(example))

    reader = Reader(policy_shapes(settings, answers=False), settings)
    return Predictor(reader, ["completion", "finish_reason"], predict, check=check)
