"""Evaluates a policy by `metrics`: it writes each row's reply, which is scored against the row's own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field

from regraft.core.media import media_of
from regraft.core.settings import Settings
from regraft.core.tokens import Dialogue
from regraft.data.media.chats import text_of
from regraft.data.shapes.prompts import PromptRow, sampling_prompt
from regraft.data.shapes.reader import Examples
from regraft.data.store import tracked_chunks
from regraft.evaluation.plots import histogram
from regraft.evaluation.result import Evaluation, is_lower_better
from regraft.evaluation.statistics import Counts, Values, divide
from regraft.evaluation.text_metrics import MetricNames, score_text
from regraft.generation.policy import Policy, prompt_seeds
from regraft.generation.settings import Decoding
from regraft.inputs.tokenizer import plain_ids
from regraft.tasks.dialogue.evaluation import SAMPLES_AT_ONCE, evaluate_loss

MIN_REPLY_LIMIT = 256


class WithMetrics(Settings):
    metrics: MetricNames | None = Field(
        None,
        description="Any of `exact_match`, `wer` and `cer`: each held-out row's reply is written, and scored against "
        "its own. The first chooses the best step. Default: `[wer, cer]` for transcripts, else none.",
    )

    def metrics_for(self, data: Examples) -> list[str]:
        if self.metrics is not None:
            return self.metrics
        return ["wer", "cer"] if data.shape.name == "transcripts" and len(data) and _is_spoken(data[0]) else []


def evaluate_replies(
    model: Policy, data: Examples, metrics: Sequence[str], decoding: Decoding | None = None, seed: int = 0
) -> Evaluation:
    """The `metrics`, and then the loss. By default replies are greedy. Rows without a completion count for nothing."""
    losses, decoding = evaluate_loss(model, data), _limited(model, data, decoding or Decoding())
    answered = ((index, row) for index, row in enumerate(data) if row.completion is not None)
    seeds, replies = prompt_seeds(map(sampling_prompt, data), seed), dict[int, str]()
    ratios = np.zeros((len(metrics), 2, len(data)))
    for rows in tracked_chunks("Writing replies", answered, len(data), SAMPLES_AT_ONCE):
        prompts = [sampling_prompt(row) for _, row in rows]
        completions = model.complete(prompts, decoding, [seeds[index] for index, _ in rows])
        for (index, row), prompt, completion in zip(rows, prompts, completions, strict=True):
            text = completion.text
            replies[index] = text if isinstance(prompt, str) else model.reader.message(prompt, text, False)["content"]
            reference = _reference(row.completion)
            ratios[..., index] = [score_text(name, reference, replies[index], _is_spoken(row)) for name in metrics]

    def measure(counts: Counts) -> dict[str, Values]:
        scores = {
            name: divide(counts @ above, counts @ below) for name, (above, below) in zip(metrics, ratios, strict=True)
        }
        return scores | losses.measure(counts)

    def scores(index: int) -> dict[str, float | None]:
        """Against an empty reference, a row's error rate is its count of errors."""
        values = (ratios[:, 0, index] / ratios[:, 1, index].clip(1)).tolist()
        return dict(zip(metrics, values, strict=True)) if index in replies else dict.fromkeys(metrics)

    main, sign = [scores(index)[metrics[0]] for index in range(len(data))], 1 if is_lower_better(metrics[0]) else -1
    return replace(
        losses,
        measure=measure,
        results=lambda i: {"prediction": replies.get(i), **scores(i), **losses.results(i)},
        errors=[None if value is None else sign * value for value in main],
        plots=[histogram(f"Held-out rows by their {metrics[0]}", metrics[0], main), *losses.plots],
    )


def _limited(model: Policy, data: Examples, decoding: Decoding) -> Decoding:
    """A language model that has yet to learn to stop would fill its whole context, for every row."""
    if decoding.max_new_tokens or model.dialogues.has_sources:
        return decoding
    lengths = (len(plain_ids(model.backbone.tokenizer, [_whole_text(row.completion)])[0]) for row in data)
    return decoding.updated({"max_new_tokens": max(MIN_REPLY_LIMIT, 2 * max(lengths))})


def _reference(completion: Dialogue | None) -> str:
    return text_of(completion[-1]) if isinstance(completion, list) else completion or ""


def _whole_text(completion: Dialogue | None) -> str:
    thought = completion[-1].get("reasoning_content", "") if isinstance(completion, list) else ""
    return thought + _reference(completion)


def _is_spoken(row: PromptRow) -> bool:
    return any(media.kind == "audio" for media in media_of(row.prompt))
