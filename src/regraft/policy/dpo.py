"""`task=dpo`: the policy raises the preferred answer's likelihood against its own starting point."""

from functools import partial
from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence

from regraft.engine.devices import put
from regraft.evaluation.result import Evaluation
from regraft.io.settings import ChatDataSettings
from regraft.io.shapes import Examples, read_examples
from regraft.io.store import Store, chunks
from regraft.policy.model import Policy
from regraft.policy.task import PolicyRecipe, PolicyTask
from regraft.preference.pairs import Pair, encode_preferences, evaluate_pairs, preview_pair
from regraft.preference.shapes import preferences
from regraft.progress import log, track
from regraft.tasks import (
    NO_DROPOUT,
    Evaluator,
    LossSettings,
    Objective,
    Recipe,
    Shown,
    Stream,
    Update,
    UserLoss,
    summed,
)

ARGUMENTS = ("chosen", "rejected", "reference_chosen", "reference_rejected")
LENGTHS = ("chosen_lengths", "rejected_lengths")


class DpoLoss(LossSettings):
    name: Literal["sigmoid", "hinge", "ipo"] = Field("sigmoid", description="DPO's loss, SLiC's or IPO's.")
    beta: PositiveFloat = Field(0.1, description="The larger, the closer the policy stays to where it began.")

    def resolve(self, data: Examples, recipe: Recipe) -> Self:
        if any(row.margin for row in data):
            log.warning("DPO does not use the data's margins.")
        return self


def preference_loss(difference: Tensor, beta: float, name: str) -> Tensor:
    """[pairs], from the chosen answer's log(pi / pi_ref) less the rejected one's: [pairs]."""
    if name == "ipo":
        return (difference - 1 / (2 * beta)) ** 2
    return (1 - beta * difference).relu() if name == "hinge" else -logsigmoid(beta * difference)


class DpoRecipe(PolicyRecipe):
    data: ChatDataSettings
    loss: DpoLoss = DpoLoss()


class DpoTask(PolicyTask):
    recipe_type = DpoRecipe
    learning_rates = (1e-6, 2e-5)
    defaults = NO_DROPOUT

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> Examples:
        return read_examples(source, [preferences(settings.chat)], settings, split)

    def stream(self, data: Examples, loss: DpoLoss) -> Stream:
        # So that `eval` can give the run's own figures later.
        source = self.model.source
        start = {"name": source.name, "revision": source.revision, "fingerprint": source.fingerprint}
        self.card = self.card or {"reference": start, "loss": {"name": loss.name, "beta": loss.beta}}
        pairs = policy_pairs(self.model, data)
        self.dropped += len(data) - len(pairs)
        return Stream(pairs, self._objective(pairs, loss))

    def evaluator(self, data: Examples, loss: DpoLoss) -> Evaluator:
        return partial(self._objective(policy_pairs(self.model, data), loss).evaluate, data)

    def _objective(self, pairs: Store[Pair], loss: DpoLoss) -> "DpoObjective":
        return DpoObjective(self.model, self.reference, pairs, loss, self.user_loss(loss, ARGUMENTS, LENGTHS))


def policy_pairs(model: Policy, data: Examples) -> Store[Pair]:
    answers = model.dialogues.answers
    return encode_preferences(data, lambda rows: [answers(row.prompt, row.chosen, row.rejected) for row in rows])


class DpoObjective(Objective):
    def __init__(
        self, model: Policy, reference: Policy, pairs: Store[Pair], loss: DpoLoss, function: UserLoss | None
    ) -> None:
        self.model, self.reference, self.pairs, self.loss, self.function = model, reference, pairs, loss, function
        # The reference's log-probabilities by row. They are checkpointed, as their rounding depends on the batch.
        self._known: dict[str, list[float]] = {}

    def preview(self, example: Pair) -> list[Shown]:
        return preview_pair(example, self.model.backbone.tokenizer)

    def updates(self, batch: list[Pair], step: int) -> list[Update]:
        def sums(pairs: list[Pair]) -> dict[str, Tensor]:
            return {name: values.sum() for name, values in self._figures(pairs).items()}

        self._ask_reference(batch)
        return [summed(self.model.engine, batch, [pair.sequences for pair in batch], sums, len(batch))]

    def evaluate(self, data: Examples, model: Policy) -> Evaluation:
        results: dict[int, dict[str, float]] = {}
        with model.inference(), track("Evaluating", len(self.pairs)) as advance:
            for chunk in chunks(self.pairs, 32):
                self._ask_reference(chunk)
                figures = {name: values.tolist() for name, values in self._figures(chunk).items()}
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
        if new := [pair for pair in pairs if str(pair.row) not in self._known]:
            self._known |= zip((str(pair.row) for pair in new), _logprobs(self.reference, new).tolist(), strict=True)

    def _figures(self, pairs: list[Pair]) -> dict[str, Tensor]:
        """Each is [pairs]."""
        own = _logprobs(self.model, pairs)
        reference = put([self._known[str(pair.row)] for pair in pairs], own.device)
        lengths = put([[sum(len(own.labels) for own in side) for side in pair.sides] for pair in pairs], own.device)
        ratios = (own - reference) / (lengths if self.loss.name == "ipo" else 1)
        difference = ratios[:, 0] - ratios[:, 1]
        if self.function:
            columns = (both[:, side].clone() for both in (own, reference, lengths) for side in (0, 1))
            arguments = dict(zip((*ARGUMENTS, *LENGTHS), columns, strict=True))
            losses = self.function.giving([len(pairs)], "a loss for each pair", **arguments)
        else:
            losses = preference_loss(difference, self.loss.beta, self.loss.name)
        return {"loss": losses, "accuracy": (difference > 0).long(), "margin": self.loss.beta * difference}


def _logprobs(model: Policy, pairs: list[Pair]) -> Tensor:
    """[pairs, 2]: each side's log-probability."""
    with model.engine.stretched(model.max_length if len(pairs) == 1 and len(pairs[0].sequences) > 2 else 0):
        sums = model(model.counted([own for pair in pairs for own in pair.sequences])).sum(1)
    sizes = [len(side) for pair in pairs for side in pair.sides]
    return pad_sequence(list(sums.split(sizes)), batch_first=True).sum(1).view(-1, 2)
