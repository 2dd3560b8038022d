"""`task=dpo`: the policy raises the preferred answer's likelihood against its own starting point."""

from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from regraft.backbone.backbone import Placement
from regraft.engine.devices import put
from regraft.io.settings import ChatDataSettings, ChatReadingSettings
from regraft.io.shapes import Examples, read_examples
from regraft.io.store import Store, chunks
from regraft.policy.evaluation import PolicyTask
from regraft.policy.model import Policy
from regraft.preference.pairs import Pair, encode_preferences, portray, preview_pair
from regraft.preference.shapes import Preference, preferences
from regraft.progress import log, track
from regraft.rl.losses import preference_loss
from regraft.settings import Settings
from regraft.tasks.base import Recipe, Shown
from regraft.tokens import Tokens
from regraft.training.task import Metrics, Update

Item = tuple[Pair, list[float]]  # With the reference's log-probabilities of its two sides.


class DpoLoss(Settings):
    name: Literal["sigmoid", "hinge", "ipo"] = Field("sigmoid", description="The function of the preference margin.")
    beta: PositiveFloat = Field(0.1, description="The larger, the closer the policy stays to where it began.")


class DpoRecipe(Recipe):
    data: ChatDataSettings
    loss: DpoLoss = DpoLoss()


class DpoTask(PolicyTask):
    recipe_type = DpoRecipe
    learning_rates = (1e-6, 2e-5)
    default_dropout = 0.0

    @classmethod
    def read_for_run(cls, source: Any, settings: ChatReadingSettings, split: str) -> Examples:
        return read_examples(source, [preferences(settings.chat)], settings, split)

    @classmethod
    def resolve(cls, recipe: DpoRecipe, data: Examples) -> None:
        if any(row.margin for row in data.rows):
            log.warning("DPO does not use the data's margins.")

    @classmethod
    def first_metric(cls, data: Examples) -> str:
        return "loss"

    def __init__(self, recipe: DpoRecipe, model: Policy, data: Examples, held_out: Any, placement: Placement) -> None:
        def encode(rows: list[Preference]) -> list[tuple[Tokens, Tokens]]:
            return [model.dialogues.answers(row.prompt, row.chosen, row.rejected) for row in rows]

        pairs, held_out = (part and encode_preferences(part, encode) for part in (data, held_out))
        super().__init__(recipe, model, pairs, held_out, placement)
        self.dropped = len(data) - self.size
        self.loss, self.reference = recipe.loss, model.reference()
        self.engines.append(self.reference.backbone.engine)
        # Each pair's are computed when it is first met. They are checkpointed, as their rounding depends on the batch.
        self._known: dict[str, list[float]] = {}

    def preview(self) -> list[Shown]:
        return preview_pair(self.data[0], self.model.backbone.tokenizer)

    def updates(self, examples: list[int], step: int) -> list[Update]:
        items = self._items(self.data, examples, "train")
        return [self.summed(items, [pair.sides for pair, _ in items], self._loss)]

    def evaluate(self) -> Metrics | None:
        if self.held_out is None:
            return None
        parts = []
        with self.model.inference(), track("Evaluating", len(self.held_out)) as advance:
            for places in chunks(range(len(self.held_out)), 32):
                parts.append(self._differences(self._items(self.held_out, places, "eval")))
                advance(len(places), "")
        differences = torch.cat(parts)
        metrics = {name: float(total) / len(differences) for name, total in self._sums(differences).items()}
        margins = (self.loss.beta * differences).tolist()
        return portray(metrics | {"count": len(margins)}, margins, self.held_out, self.model.backbone.tokenizer)

    def state(self) -> dict[str, Any]:
        return {"reference": self._known}

    def restore(self, state: dict[str, Any]) -> None:
        self._known = state["reference"]

    def _items(self, pairs: Store[Pair], places: list[int], split: str) -> list[Item]:
        batch = {f"{split}/{place}": pairs[place] for place in places}
        if new := {key: pair for key, pair in batch.items() if key not in self._known}:
            with torch.no_grad():
                sums = _summed(self.reference, list(new.values()))
            self._known |= zip(new, sums.tolist(), strict=True)
        return [(pair, self._known[key]) for key, pair in batch.items()]

    def _loss(self, items: list[Item]) -> dict[str, Tensor]:
        return self._sums(self._differences(items))

    def _differences(self, items: list[Item]) -> Tensor:
        pairs = [pair for pair, _ in items]
        sums = _summed(self.model, pairs)
        ratios = sums - put([reference for _, reference in items], sums.device)
        if self.loss.name == "ipo":
            ratios = ratios / put([[len(side.labels) for side in pair.sides] for pair in pairs], sums.device)
        return ratios[:, 0] - ratios[:, 1]

    def _sums(self, difference: Tensor) -> dict[str, Tensor]:
        loss = preference_loss(difference, self.loss.beta, self.loss.name)
        return {"loss": loss, "accuracy": (difference > 0).sum(), "margin": self.loss.beta * difference.sum()}


def _summed(model: Policy, pairs: list[Pair]) -> Tensor:
    """[pairs, 2]: each side's log-probability."""
    sums: Tensor = model(model.counted([side for pair in pairs for side in pair.sides])).sum(1)
    return sums.view(-1, 2)
