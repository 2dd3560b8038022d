"""What the tasks of PPO and GRPO share: prompts to sample from, and rewards."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from regraft.core.errors import SettingsError
from regraft.core.run_files import is_run
from regraft.data.shapes.reader import Examples
from regraft.evaluation.result import Evaluator
from regraft.generation.policy import Policy
from regraft.rollouts.rewards import Rewards, reward_companions
from regraft.rollouts.trajectories import Trajectory
from regraft.tasks.dialogue.policy_task import AgentTask, usable_held_out
from regraft.tasks.dialogue.reply_metrics import NO_REFERENCES, evaluate_replies, references_of
from regraft.tasks.rl.objective import RlObjective
from regraft.tasks.rl.rollout import Rollout, compute_ref_logprobs, recompute_old_logprobs
from regraft.tasks.rl.settings import RlLoss, RlRecipe
from regraft.training.objective import Stream
from regraft.training.task import Companion

SWEPT_WIDTH = 768  # The widest model in the sweep of learning rates, benchmarks/rates.py.


class RlTask(AgentTask):
    learning_rates = (5e-5, 5e-4)
    best_metric = "reward"
    make_objective: Callable[..., RlObjective]

    def __init__(self, model: Policy, recipe: RlRecipe) -> None:
        super().__init__(model, recipe)
        self.rewards = Rewards(recipe.rewards, model, self.agent.reward_names)
        if not is_run(Path(str(recipe.output)).expanduser()):  # A stored run goes on with the choice that it made.
            self.rewards.check_best_metric(recipe.train.best_metric)
        self.sources |= self.rewards.sources
        self.code |= self.rewards.code

    @classmethod
    def companions(cls, recipe: RlRecipe) -> dict[str, Companion]:
        return reward_companions(recipe) | ({"reference": Companion(None, has_lm_head=True)} if recipe.loss.kl else {})

    @classmethod
    def default_learning_rate(cls, model: Policy, adapted: bool) -> float:
        """A rate that falls with the square of the width, and is the customary one at a width of 4,096."""
        rate = super().default_learning_rate(model, adapted) * min(SWEPT_WIDTH / model.engine.width, 1) ** 2
        return float(f"{rate:.2g}")

    def stream(self, data: Examples, loss: RlLoss) -> Stream:
        prompts, optional = self.prompts(data), ("reference_logprobs", "entropies")
        self.rewards.check_media(data.rows.media_kinds)
        function = self.user_loss(loss, ("logprobs", "old_logprobs", "advantages", "mask"), optional)
        needs_reference = loss.kl or (function and "reference_logprobs" in function.parameters)
        reference = self.reference if needs_reference else None
        objective = self.make_objective(self.agent, reference, self.rewards, self.recipe, loss)
        objective.function, objective.prompts = function, prompts
        return Stream(prompts, objective)

    def evaluator(self, data: Examples, loss: RlLoss) -> Evaluator:
        settings, seed = self.recipe.rollout, self.recipe.train.seed
        self.agent.check(data, self.recipe.data.unused)
        data = usable_held_out(self.model, data, self.recipe.data.bad_rows, self.agent, answers=False)
        self.rewards.check_media(data.rows.media_kinds)
        if (metrics := self.recipe.metrics or []) and not any(map(references_of, data)):
            raise SettingsError(NO_REFERENCES)

        def kl(trajectories: list[Trajectory]) -> list[float]:
            rollouts = list(map(Rollout, trajectories))
            if self.agent.remote:
                recompute_old_logprobs(self.model, settings.temperature, rollouts)
            return compute_ref_logprobs(self.reference, settings.temperature, rollouts)

        arguments = {"agent": self.agent, "rewards": self.rewards, "seed": seed, "samples": settings.eval_samples}
        return partial(evaluate_replies, data=data, metrics=metrics, **arguments, kl=kl if loss.kl else None)
