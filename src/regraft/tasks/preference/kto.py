"""`task=kto`: the policy learns from single answers that are marked good or bad (Ethayarajh et al., 2024)."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from regraft.core.progress import log, track
from regraft.core.tokens import Dialogue, Tokens, common_prefix
from regraft.data.cells import BadRow, label_of
from regraft.data.chats import is_trained
from regraft.data.settings import ChatDataSettings
from regraft.data.shapes.preferences import Preference, preference_shape
from regraft.data.shapes.prompts import PromptReadingSettings, policy_shapes, prompt_row, sampling_prompt
from regraft.data.shapes.reader import Examples, Shape, read_examples
from regraft.data.store import Store, chunks, text_hash
from regraft.engine.devices import to_device
from regraft.evaluation.plots import histogram
from regraft.evaluation.result import Evaluation, Evaluator
from regraft.evaluation.statistics import means
from regraft.generation.policy import Policy
from regraft.tasks.dialogue.examples import usable_rows
from regraft.tasks.dialogue.policy_task import PolicyRecipe, PolicyTask
from regraft.training.loss import LossSettings, UserLoss
from regraft.training.objective import Objective, PreviewItem, Stream, Update, summed_update
from regraft.training.recipe import Recipe
from regraft.training.task import NO_DROPOUT

LABELS = {"true": True, "1": True, "false": False, "0": False}
EVALUATED_AT_ONCE = 32


class Judged(NamedTuple):
    prompt: Dialogue
    completion: Dialogue
    label: bool


class KtoLoss(LossSettings):
    beta: PositiveFloat = Field(0.1, description="The larger, the closer the policy stays to the reference.")
    desirable_weight: PositiveFloat = Field(1.0, description="Of the answers whose label is true.")
    undesirable_weight: PositiveFloat = Field(1.0, description="Of the others.")
    reference: str | None = Field(
        None, description="A model with the same tokenizer. Default: the policy as it starts."
    )

    def replaced_by_function(self) -> list[str]:
        return [key for key in super().replaced_by_function() if key != "reference"]

    def resolve(self, data: Examples, recipe: Recipe) -> Self:
        good, bad = (sum(row.label == label for row in answers_in(data)) for label in (True, False))
        if not (
            self.function
            or bad * self.undesirable_weight / 2 <= good * self.desirable_weight <= 2 * bad * self.undesirable_weight
        ):
            log.warning("%d answers are good and %d bad. Even them out with loss.desirable_weight.", good, bad)
        return self


class KtoRecipe(PolicyRecipe):
    data: ChatDataSettings
    loss: KtoLoss = KtoLoss()


class KtoTask(PolicyTask):
    recipe_type = KtoRecipe
    learning_rates = (1e-6, 2e-5)
    loss_name = "kto"
    defaults = NO_DROPOUT

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> Examples:
        pairs, answered = (
            preference_shape(settings.chat),
            policy_shapes(PromptReadingSettings(chat=settings.chat), True),
        )
        judged = [_with_label(own) for own in answered if "label" in own.optional and own.name != pairs.name]
        return read_examples(source, [*judged, pairs], settings, split)

    def stream(self, data: Examples, loss: KtoLoss) -> Stream:
        objective = self._objective(data, loss)
        self.dropped += sum(1 for _ in answers_in(data)) - len(objective.rows)
        return Stream(objective.rows, objective)

    def evaluator(self, data: Examples, loss: KtoLoss) -> Evaluator:
        return self._objective(data, loss).evaluate

    def _objective(self, data: Examples, loss: KtoLoss) -> "KtoObjective":
        function = self.user_loss(loss, ("logprobs", "reference", "labels"), ("kl",))
        rows = Store(answers_in(data), Judged)
        rows = rows.take(
            usable_rows(self.model.dialogues, rows, partial(_encode, self.model), self.recipe.data.bad_rows)
        )
        return KtoObjective(self.model, self.reference_of(loss.reference), rows, loss, function)


def answers_in(data: Examples) -> Iterator[Judged]:
    """A pair is a good answer and a bad one."""
    for row in data:
        if not isinstance(row, Preference):
            yield row
            continue
        prompt, chosen, rejected, _ = row
        if not prompt and isinstance(chosen, str) and isinstance(rejected, str):
            # The prompt is the words that both texts begin with.
            prompt = re.sub(r"\s+\S*\Z", "", chosen[: common_prefix(chosen, rejected)])
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        yield from (Judged(prompt, chosen, True), Judged(prompt, rejected, False))


def _encode(model: Policy, row: Judged) -> list[Tokens]:
    prompt, completion, _ = prompt_row(row.prompt, row.completion, {"*": {}})
    return model.dialogues.answers(prompt, completion or "")[0]


def _with_label(shape: Shape) -> Shape:
    def parse(row: Mapping[str, Any]) -> Judged:
        example, label = shape.parse({**row, "label": None}), LABELS.get(label_of(row["label"]))
        if label is None:
            raise BadRow(f"label must be true or false, not {row['label']!r:.40}")
        if isinstance(example.completion, str):
            return Judged(example.prompt, example.completion, label)
        if not is_trained(example.completion[-1]):
            raise BadRow("the last message, which the label is of, must be a reply that is to be trained")
        return Judged(sampling_prompt(example), example.completion[-1:], label)

    optional = {role: names for role, names in shape.optional.items() if role != "label"}
    required = {**shape.required, "label": shape.optional["label"]}
    return replace(
        shape, name=f"labelled {shape.name}", example=Judged, parse=parse, required=required, optional=optional
    )


class KtoObjective(Objective):
    def __init__(
        self, model: Policy, reference: Policy, rows: Store[Judged], loss: KtoLoss, function: UserLoss | None
    ) -> None:
        self.model, self.reference, self.rows, self.loss, self.function = model, reference, rows, loss, function
        self.encode = partial(_encode, model)
        self._prompts = np.array([text_hash(repr(row.prompt)) for row in rows], np.uint64)

    def preview(self, example: Judged) -> list[PreviewItem]:
        name = "desirable" if example.label else "undesirable"
        return [(name, own, self.model.backbone.tokenizer) for own in self.encode(example)]

    def updates(self, batch: list[Judged], step: int) -> list[Update]:
        answers = [self.model.count_truncated(self.encode(row)) for row in batch]
        reference, drifts = self._baselines(batch, answers)
        kl, labels = max(0.0, float(drifts.mean())), to_device([row.label for row in batch], reference.device)
        shares = torch.stack([labels, ~labels]) / torch.stack([labels, ~labels]).float().mean(1, keepdim=True)

        def sums(places: list[int]) -> dict[str, Tensor]:
            own = self.model.log_likelihoods([answers[i] for i in places])
            rewards = shares[:, places] @ (self.loss.beta * (own.detach() - reference[places]))
            named = zip(("chosen_reward", "rejected_reward"), rewards, (labels.any(), not labels.all()), strict=True)
            loss = self._losses(own, reference[places], labels[places], kl).sum()
            return {"loss": loss} | {name: total for name, total, is_there in named if is_there}

        return [
            summed_update(self.model.engine, range(len(batch)), answers, sums, len(batch))._replace(figures={"kl": kl})
        ]

    def evaluate(self, model: Policy) -> Evaluation:
        rows, parts = self.rows, []
        with model.inference(), track("Evaluating", len(rows)) as advance:
            for chunk in chunks(rows, EVALUATED_AT_ONCE):
                answers = list(map(self.encode, chunk))
                parts.append(torch.stack([model.log_likelihoods(answers), *self._baselines(chunk, answers)]))
                advance(len(chunk), "")
            own, reference, drifts = torch.cat(parts, 1)
            labels, kl = to_device([row.label for row in rows], own.device), max(0.0, float(drifts.mean()))
            losses = self._losses(own, reference, labels, kl).tolist()
        margins = (self.loss.beta * (own - reference - kl) * (2 * labels - 1)).tolist()
        columns = {"loss": losses, "accuracy": [float(margin > 0) for margin in margins], "margin": margins}
        return Evaluation(
            len(rows),
            means(columns),
            lambda i: rows[i]._asdict(),
            lambda i: {name: values[i] for name, values in columns.items()},
            losses,
            [histogram("Margins of the held-out answers", "towards the label", margins)],
        )

    @torch.no_grad()
    def _baselines(self, batch: list[Judged], answers: list[list[Tokens]]) -> tuple[Tensor, Tensor]:
        """The reference's log-probabilities; and the log-ratio of each prompt with another prompt's answer.

        The mean of those estimates the KL from the reference, which is what gains and losses are counted from.
        """
        others = [self._of_another_prompt(batch, index) for index in range(len(batch))]
        if None in others:  # The data has only one prompt.
            reference = self.reference.log_likelihoods(answers)
            return reference, torch.zeros_like(reference)
        mismatched = []
        for row, other in zip(batch, filter(None, others), strict=True):
            prompt, completion, _ = prompt_row(row.prompt, other.completion, {"*": {}})
            mismatched.append(self.model.dialogues.answer(prompt, completion or ""))
        reference, of_mismatched = self.reference.log_likelihoods(answers + mismatched).chunk(2)
        return reference, self.model.log_likelihoods(mismatched) - of_mismatched

    def _of_another_prompt(self, batch: list[Judged], index: int) -> Judged | None:
        """The nearest such row before it in the batch. If the batch has only one prompt, one from all the rows."""
        row = batch[index]
        earlier = (batch[index - distance] for distance in range(1, len(batch)))
        if neighbor := next((other for other in earlier if other.prompt != row.prompt), None):
            return neighbor
        others = np.flatnonzero(self._prompts != np.uint64(text_hash(repr(row.prompt))))
        return self.rows[int(others[text_hash(repr(row)) % len(others)])] if len(others) else None

    def _losses(self, own: Tensor, reference: Tensor, labels: Tensor, kl: float) -> Tensor:
        """All are [answers]."""
        if self.function:
            arguments = {"logprobs": own.clone(), "reference": reference.clone(), "labels": labels.clone(), "kl": kl}
            return self.function.call_checked([len(own)], "a loss for each answer", **arguments)
        weights = torch.where(labels, self.loss.desirable_weight, self.loss.undesirable_weight)
        return weights * (1 - torch.sigmoid(self.loss.beta * (own - reference - kl) * (2 * labels - 1)))
