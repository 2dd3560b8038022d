"""`task=sft`: the policy learns to write the given completions."""

from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from regraft.core.tokens import Tokens
from regraft.data.shapes.prompts import PromptDataSettings, policy_shapes
from regraft.data.shapes.reader import Examples, read_examples
from regraft.engine.devices import to_device
from regraft.evaluation.result import Evaluator
from regraft.generation.policy import Policy
from regraft.tasks.dialogue.evaluation import evaluate_loss
from regraft.tasks.dialogue.policy_task import PolicyRecipe, PolicyTask, usable_held_out
from regraft.training.loss import LossSettings, UserLoss
from regraft.training.objective import Objective, PreviewItem, Stream, Update, summed_update


class SftRecipe(PolicyRecipe):
    data: PromptDataSettings


class SftTask(PolicyTask):
    recipe_type = SftRecipe
    loss_name = "cross-entropy"

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> Examples:
        return read_examples(source, policy_shapes(settings, answers=True, graded=True), settings, split)

    def stream(self, data: Examples, loss: LossSettings) -> Stream:
        objective = SftObjective(self.model, self.user_loss(loss, ("logprobs", "mask"), ("entropies",)))
        return Stream(self.answers(data), objective)

    def evaluator(self, data: Examples, loss: LossSettings) -> Evaluator:
        return partial(evaluate_loss, data=usable_held_out(self.model, data, self.recipe.data.bad_rows, None, True))


class SftObjective(Objective):
    def __init__(self, model: Policy, function: UserLoss | None) -> None:
        self.model, self.function = model, function

    def preview(self, example: list[Tokens]) -> list[PreviewItem]:
        return [("text", sequence, self.model.backbone.tokenizer) for sequence in example]

    def updates(self, batch: list[list[Tokens]], step: int) -> list[Update]:
        """An example's sequences stay in one micro-batch, where the prefix tree shares what they have in common."""
        batch, tokens = list(filter(None, batch)), sum(len(own.labels) for example in batch for own in example)
        return [summed_update(self.model.engine, batch, batch, self._of_examples, tokens)]

    def _of_examples(self, examples: list[list[Tokens]]) -> dict[str, Tensor]:
        with self.model.engine.raised_budget(self.model.dialogues.window if len(examples) == 1 else 0):
            return self._sums([*chain(*examples)])

    def _sums(self, sequences: list[Tokens]) -> dict[str, Tensor]:
        if self.function is None:
            return {"loss": -self.model(self.model.count_truncated(sequences)).sum()}
        output = self.model.head.logprobs(self.model.count_truncated(sequences), 1.0, self.function.wants("entropies"))
        lengths = to_device([len(sequence.labels) for sequence in sequences], output.device)
        mask = torch.arange(output.shape[1], device=output.device) < lengths[:, None]
        arguments = {"logprobs": output[..., 0], "mask": mask.clone(), "entropies": output[..., -1]}
        return {
            "loss": self.function.call_checked(mask.shape, "a loss for each token", **arguments).where(mask, 0).sum()
        }
