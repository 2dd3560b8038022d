"""`task=sft`: the policy learns to write the given completions."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from regraft.engine.devices import put
from regraft.errors import DataError
from regraft.io.shapes import Examples, read_examples
from regraft.io.store import Store
from regraft.policy.evaluation import evaluate_loss
from regraft.policy.model import Policy
from regraft.policy.shapes import PromptDataSettings, policy_shapes
from regraft.policy.task import PolicyTask
from regraft.progress import log
from regraft.tasks import Evaluator, LossSettings, Objective, Recipe, Shown, Stream, Update, UserLoss, summed
from regraft.tokens import Tokens, as_record, from_record


class SftRecipe(Recipe):
    data: PromptDataSettings


class SftTask(PolicyTask):
    recipe_type = SftRecipe

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> Examples:
        return read_examples(source, policy_shapes(settings, answers=True), settings, split)

    def stream(self, data: Examples, loss: LossSettings) -> Stream:
        encoded = (self.model.dialogues.answer(row.prompt, row.completion) for row in data)
        sequences = Store((as_record(sequence) for sequence in encoded if sequence.labels), from_record)
        if not sequences:
            raise DataError("No row has a token to learn from.")
        if dropped := len(data) - len(sequences):
            log.warning("Dropped %d rows that have no token to learn from.", dropped)
        self.dropped += dropped
        return Stream(sequences, SftObjective(self.model, self.user_loss(loss, ("logprobs", "mask"), ("entropies",))))

    def evaluator(self, data: Examples, loss: LossSettings) -> Evaluator:
        return partial(evaluate_loss, data=data)


class SftObjective(Objective):
    def __init__(self, model: Policy, function: UserLoss | None) -> None:
        self.model, self.function = model, function

    def preview(self, example: Tokens) -> list[Shown]:
        return [("text", example, self.model.backbone.tokenizer)]

    def updates(self, batch: list[Tokens], step: int) -> list[Update]:
        tokens = sum(len(sequence.labels) for sequence in batch)
        return [summed(self.model.engine, batch, [[sequence] for sequence in batch], self._sums, tokens)]

    def _sums(self, sequences: list[Tokens]) -> dict[str, Tensor]:
        if self.function is None:
            return {"loss": -self.model(self.model.counted(sequences)).sum()}
        output = self.model.head.log_probabilities(self.model.counted(sequences), 1.0, self.function.wants("entropies"))
        lengths = put([len(sequence.labels) for sequence in sequences], output.device)
        mask = torch.arange(output.shape[1], device=output.device) < lengths[:, None]
        arguments = {"logprobs": output[..., 0], "mask": mask.clone(), "entropies": output[..., -1]}
        return {"loss": self.function.giving(mask.shape, "a loss for each token", **arguments).where(mask, 0).sum()}
