"""`task=sft`: the policy learns to write the given completions."""

from typing import Any

from torch import Tensor

from regraft.backbone.backbone import Placement
from regraft.errors import DataError
from regraft.io.shapes import Examples, read_examples
from regraft.io.store import Store
from regraft.policy.evaluation import PolicyTask
from regraft.policy.model import Policy
from regraft.policy.shapes import PromptDataSettings, PromptReadingSettings, policy_shapes
from regraft.progress import log
from regraft.tasks.base import Recipe, Shown
from regraft.tokens import Tokens, as_record, from_record
from regraft.training.task import Update


class SftRecipe(Recipe):
    data: PromptDataSettings


class SftTask(PolicyTask):
    recipe_type = SftRecipe
    learning_rates = (2e-5, 2e-4)

    @classmethod
    def read_for_run(cls, source: Any, settings: PromptReadingSettings, split: str) -> Examples:
        return read_examples(source, policy_shapes(settings, answers=True), settings, split)

    @classmethod
    def first_metric(cls, data: Examples) -> str:
        return "loss"

    def __init__(self, recipe: SftRecipe, model: Policy, data: Examples, held_out: Any, placement: Placement) -> None:
        encoded = (model.dialogues.answer(row.prompt, row.completion) for row in data.rows)
        sequences = Store((as_record(sequence) for sequence in encoded if sequence.labels), from_record)
        if not sequences:
            raise DataError("No row has a token to learn from.")
        if len(sequences) < len(data):
            log.warning("Dropped %d rows that have no token to learn from.", len(data) - len(sequences))
        super().__init__(recipe, model, sequences, held_out, placement)
        self.dropped = len(data) - self.size

    def preview(self) -> list[Shown]:
        return [("text", self.data[0], self.model.backbone.tokenizer)]

    def updates(self, examples: list[int], step: int) -> list[Update]:
        batch: list[Tokens] = [self.data[i] for i in examples]
        return [self.summed(batch, [[sequence] for sequence in batch], self._loss, lambda s: len(s.labels))]

    def _loss(self, sequences: list[Tokens]) -> dict[str, Tensor]:
        return {"loss": -self.model(self.model.counted(sequences)).sum()}
