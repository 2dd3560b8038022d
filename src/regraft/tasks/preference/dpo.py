"""`task=dpo`: the policy raises the preferred answer's likelihood against the other's."""

from collections.abc import Iterable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from regraft.core.progress import track
from regraft.data.settings import ChatDataSettings
from regraft.data.shapes.preferences import preference_shape
from regraft.data.shapes.reader import Examples, read_examples
from regraft.data.store import Store, chunks
from regraft.engine.devices import to_device
from regraft.evaluation.result import Evaluation, Evaluator
from regraft.generation.policy import Policy
from regraft.tasks.dialogue.pairs import Pair, encode_preferences, evaluate_pairs, preview_pair
from regraft.tasks.dialogue.policy_task import PolicyRecipe, PolicyTask
from regraft.tasks.preference.losses import DpoLoss
from regraft.training.loss import LossSettings, UserLoss
from regraft.training.objective import Objective, PreviewItem, Stream, Update, summed_update
from regraft.training.task import NO_DROPOUT

ARGUMENTS = ("chosen", "rejected", "reference_chosen", "reference_rejected")
LENGTHS = ("chosen_lengths", "rejected_lengths")


class DpoRecipe(PolicyRecipe):
    data: ChatDataSettings
    loss: DpoLoss = DpoLoss()


class DpoTask(PolicyTask):
    recipe_type = DpoRecipe
    learning_rates = (1e-6, 2e-5)
    defaults = NO_DROPOUT

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> Examples:
        return read_examples(source, [preference_shape(settings.chat)], settings, split)

    def stream(self, data: Examples, loss: DpoLoss) -> Stream:
        # So that `eval` can give the run's own figures later.
        source = self.reference_of(loss.reference).source if loss.reference else self.model.source
        start = {"name": source.name, "revision": source.revision, "fingerprint": source.fingerprint}
        self.card = self.card or {"reference": start, "loss": loss.model_dump(exclude={*LossSettings.model_fields})}
        pairs = policy_pairs(self.model, data, self.recipe.data.bad_rows)
        self.dropped += len(data) - len(pairs)
        return Stream(pairs, self._objective(pairs, loss))

    def evaluator(self, data: Examples, loss: DpoLoss) -> Evaluator:
        pairs = policy_pairs(self.model, data, self.recipe.data.bad_rows)
        return partial(self._objective(pairs, loss).evaluate, data)

    def _objective(self, pairs: Store[Pair], loss: DpoLoss) -> "DpoObjective":
        reference = self.reference_of(loss.reference) if loss.has_reference else None
        return DpoObjective(self.model, reference, pairs, loss, self.user_loss(loss, ARGUMENTS, LENGTHS))


def policy_pairs(model: Policy, data: Examples, bad_rows: str) -> Store[Pair]:
    answers = model.dialogues.answers
    return encode_preferences(
        data, lambda rows: [answers(row.prompt, row.chosen, row.rejected) for row in rows], bad_rows
    )


class DpoObjective(Objective):
    def __init__(
        self, model: Policy, reference: Policy | None, pairs: Store[Pair], loss: DpoLoss, function: UserLoss | None
    ) -> None:
        self.model, self.reference, self.pairs, self.loss, self.function = model, reference, pairs, loss, function
        # The reference's log-probabilities by row. They are checkpointed, as their rounding depends on the batch.
        self._known: dict[str, list[float]] = {}

    def preview(self, example: Pair) -> list[PreviewItem]:
        return preview_pair(example, self.model.backbone.tokenizer)

    def updates(self, batch: list[Pair], step: int) -> list[Update]:
        def sums(pairs: list[Pair]) -> dict[str, Tensor]:
            return {name: values.sum() for name, values in self._figures(pairs, length).items()}

        self._ask_reference(batch)
        length = _mean_chosen_length(batch)
        return [summed_update(self.model.engine, batch, [pair.sequences for pair in batch], sums, len(batch))]

    def evaluate(self, data: Examples, model: Policy) -> Evaluation:
        results: dict[int, dict[str, float]] = {}
        length = _mean_chosen_length(self.pairs)
        with model.inference(), track("Evaluating", len(self.pairs)) as advance:
            for chunk in chunks(self.pairs, 32):
                self._ask_reference(chunk)
                figures = {
                    name: values.tolist()
                    for name, values in self._figures(chunk, length).items()
                    if "reward" not in name
                }
                results |= {pair.row: {name: own[i] for name, own in figures.items()} for i, pair in enumerate(chunk)}
                advance(len(chunk), "")
        return evaluate_pairs(data, results)

    def state(self) -> dict[str, Any]:
        return {"rows": self._known}

    def restore(self, state: dict[str, Any]) -> None:
        by_pair = {key[6:]: own for key, own in state.get("reference", {}).items() if key.startswith("train/")}
        self._known = state.get("rows") or {str(self.pairs[int(n)].row): own for n, own in by_pair.items()}  # Format 1.

    @torch.no_grad()
    def _ask_reference(self, pairs: list[Pair]) -> None:
        if self.reference is not None and (new := [pair for pair in pairs if str(pair.row) not in self._known]):
            self._known |= zip((str(pair.row) for pair in new), _logprobs(self.reference, new).tolist(), strict=True)

    def _figures(self, pairs: list[Pair], chosen_length: float) -> dict[str, Tensor]:
        """Each is [pairs]. `chosen_length` is the batch's mean, which makes the SFT term a mean over its tokens."""
        own = _logprobs(self.model, pairs)
        reference = to_device([self._known.get(str(pair.row), [0.0, 0.0]) for pair in pairs], own.device)
        lengths = to_device(
            [[sum(len(own.labels) for own in side) for side in pair.sides] for pair in pairs], own.device
        )
        ratios = self.loss.ratios(own, reference, lengths)
        difference = ratios[:, 0] - ratios[:, 1]
        if self.function:
            columns = (both[:, side].clone() for both in (own, reference, lengths) for side in (0, 1))
            arguments = dict(zip((*ARGUMENTS, *LENGTHS), columns, strict=True))
            losses = self.function.call_checked([len(pairs)], "a loss for each pair", **arguments)
        else:
            losses = self.loss.of(ratios)
        chosen, rejected = (self.loss.beta * ratios).unbind(1)
        return {
            "loss": losses - self.loss.sft_weight * own[:, 0] / chosen_length,
            "accuracy": (difference > 0).long(),
            "margin": self.loss.beta * difference,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }


def _mean_chosen_length(pairs: Iterable[Pair]) -> float:
    return fmean(sum(len(own.labels) for own in pair.sides[0]) for pair in pairs)


def _logprobs(model: Policy, pairs: list[Pair]) -> Tensor:
    """[pairs, 2]: each side's log-probability."""
    with model.engine.raised_budget(model.dialogues.window if len(pairs) == 1 and len(pairs[0].sequences) > 2 else 0):
        return model.log_likelihoods([model.count_truncated(side) for pair in pairs for side in pair.sides]).view(-1, 2)
