"""`task=sft`: the policy learns to write the given completions."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from regraft.core.settings import with_groups
from regraft.core.tokens import Tokens
from regraft.data.shapes.prompts import PromptDataSettings, policy_shapes
from regraft.data.shapes.reader import Examples, read_examples
from regraft.engine.devices import to_device
from regraft.evaluation.result import Evaluator
from regraft.generation.policy import Policy
from regraft.tasks.dialogue.evaluation import evaluate_loss
from regraft.tasks.dialogue.policy_task import usable_held_out
from regraft.tasks.dialogue.sample_evaluation import SampleEvaluationRecipe, SampleEvaluationTask
from regraft.training.loss import LossSettings, UserLoss
from regraft.training.objective import Objective, PreviewItem, Stream, Update, summed_update


class SftTask(SampleEvaluationTask):
    recipe_type = with_groups(SampleEvaluationRecipe, data=PromptDataSettings)
    loss_name = "cross-entropy"

    @classmethod
    def read(cls, source: Any, settings: Any, split: str, references: bool = False) -> Examples:
        shapes = policy_shapes(settings, answers=True, graded=True, references=references)
        return read_examples(source, shapes, settings, split)

    @classmethod
    def reader(cls, recipe: Any) -> Callable[[Any, Any, str], Any]:
        return partial(cls.read, references=True) if recipe.metrics or recipe.rewards else cls.read

    @classmethod
    def metrics_of(cls, recipe: Any, data: Examples) -> list[str]:
        return list(recipe.metrics_for(data))

    def stream(self, data: Examples, loss: LossSettings) -> Stream:
        objective = SftObjective(self.model, self.user_loss(loss, ("logprobs", "mask"), ("entropies",)))
        return Stream(self.answers(data), objective)

    def evaluator(self, data: Examples, loss: LossSettings) -> Evaluator:
        replies = bool(self.metrics_of(self.recipe, data) or self.recipe.rewards)
        data = usable_held_out(self.model, data, self.recipe.data.bad_rows, agent=None, answers=True, replies=replies)
        return self.with_samples(partial(evaluate_loss, data=data), data)


class SftObjective(Objective):
    def __init__(self, model: Policy, function: UserLoss | None) -> None:
        self.model, self.function = model, function

    def preview(self, example: list[Tokens]) -> list[PreviewItem]:
        return [("text", sequence, self.model.backbone.tokenizer) for sequence in example]

    def updates(self, batch: list[list[Tokens]], step: int) -> list[Update]:
        """Make one update. An example's sequences stay in one micro-batch, where they share a prefix tree."""
        batch, tokens = list(filter(None, batch)), sum(len(sequence.labels) for sequence in chain(*batch))
        return [summed_update(self.model.engine, batch, batch, self._sums, tokens)]

    def _sums(self, examples: list[list[Tokens]]) -> dict[str, Tensor]:
        # A lone long chat may exceed the token budget, so that its turns share one prefix tree.
        with self.model.engine.raised_budget(self.model.dialogues.window if len(examples) == 1 else 0):
            sequences = self.model.count_truncated([*chain(*examples)])
            if self.function is None:
                return {"loss": -self.model(sequences).sum()}
            output = self.model.head.logprobs(sequences, 1.0, self.function.wants("entropies"))
            lengths = to_device([len(sequence.labels) for sequence in sequences], output.device)
            mask = torch.arange(output.shape[1], device=output.device) < lengths[:, None]
            arguments = {"logprobs": output[..., 0], "mask": mask.clone(), "entropies": output[..., -1]}
            token_losses = self.function.call_checked(mask.shape, "a loss for each token", **arguments)
            return {"loss": token_losses.where(mask, 0).sum()}
