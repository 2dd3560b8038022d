"""What the tasks of PPO and GRPO share: prompts to sample from, and rewards."""

from collections.abc import Callable
from functools import partial
from typing import Any

from regraft.io.shapes import Examples, read_examples
from regraft.policy.evaluation import evaluate_samples
from regraft.policy.model import Completion, Policy
from regraft.policy.rewards import Rewards
from regraft.policy.shapes import policy_shapes, question_of
from regraft.policy.task import PolicyTask
from regraft.progress import log
from regraft.rl.objective import ARGUMENTS, RlObjective, Rollout, sequence_kls
from regraft.rl.settings import RlLoss, RlRecipe
from regraft.tasks import Evaluator, Lazy, Stream


class RlTask(PolicyTask):
    make_objective: Callable[..., RlObjective]

    def __init__(self, model: Policy, recipe: RlRecipe) -> None:
        super().__init__(model, recipe)
        if recipe.rollout.max_new_tokens >= model.max_length:
            log.warning("model.max_length=%d ends completions before rollout.max_new_tokens does.", model.max_length)
        self.rewards = Rewards(recipe.rewards, model)
        self.sources |= self.rewards.sources
        self.code |= self.rewards.code
        self.whole_code |= self.rewards.whole_code

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> Examples:
        return read_examples(source, policy_shapes(settings, answers=False), settings, split)

    @classmethod
    def main_metric(cls, data: Examples) -> str:
        return "reward"

    def stream(self, data: Examples, loss: RlLoss) -> Stream:
        usable = self.usable_rows(data, lambda row: self.model.dialogues.prompts([question_of(row)], 1))
        function = self.user_loss(loss, *ARGUMENTS)
        compared = loss.kl or (function and "reference_logprobs" in function.parameters)
        reference = self.reference if compared else None
        objective = self.make_objective(self.model, reference, self.rewards, self.recipe, loss)
        objective.function = function
        return Stream(Lazy(len(usable), lambda place: (usable[place], data[usable[place]])), objective)

    def evaluator(self, data: Examples, loss: RlLoss) -> Evaluator:
        decoding, seed = self.recipe.rollout, self.recipe.train.seed

        def kl(completions: list[Completion]) -> list[float]:
            return sequence_kls(self.reference, decoding.temperature, list(map(Rollout.of, completions)))

        return partial(
            evaluate_samples, data=data, rewards=self.rewards, decoding=decoding, seed=seed, kl=kl if loss.kl else None
        )
