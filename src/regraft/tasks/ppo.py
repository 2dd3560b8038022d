"""`task=ppo`: a critic learns each token's expected return, and advantages are measured against it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from regraft.backbone.backbone import Placement
from regraft.backbone.opening import detect_kind, locate
from regraft.backbone.settings import AdapterSettings, ScorerSettings
from regraft.backbone.sharing import share_equal_weights
from regraft.errors import SettingsError
from regraft.io.shapes import Examples
from regraft.policy.model import Policy
from regraft.policy.rewards import borrowed_tokenizer
from regraft.preference.reward_model import RewardModel
from regraft.rl.critic import Critic
from regraft.rl.losses import clipped_value_loss, generalized_advantages, kl_estimate
from regraft.rl.objective import RlTask, Rollout
from regraft.rl.settings import RlLoss, RlRecipe
from regraft.settings import Settings
from regraft.training.task import ParameterGroup


class PpoLoss(RlLoss):
    value_clip: PositiveFloat = Field(0.2, description="How far a value may move from that of the rollout.")
    gamma: float = Field(1.0, gt=0, le=1, description="The discount for each token.")
    lambda_: float = Field(0.95, ge=0, le=1, alias="lambda", description="GAE: 1 trusts rewards, and 0 the critic.")


class CriticSettings(Settings):
    name: str | None = Field(
        None, description="A reward model, or any decoder of the same vocabulary. Default: the policy's backbone."
    )
    tokenizer: str | None = Field(None, description="For a critic whose folder has none.")
    learning_rate: NonNegativeFloat | None = Field(None, description="Default: 1e-5, or 3e-4 with an adapter.")
    warmup: NonNegativeInt = Field(0, description="Steps in which only the critic learns.")


class PpoRecipe(RlRecipe):
    loss: PpoLoss = PpoLoss()
    critic: CriticSettings = CriticSettings()


class PpoTask(RlTask):
    recipe_type = PpoRecipe
    learning_rates = (3e-6, 5e-5)

    loss: PpoLoss

    @classmethod
    def resolve(cls, recipe: PpoRecipe, data: Examples) -> None:
        if recipe.critic.name:
            locate(recipe.critic.name)
        elif recipe.critic.tokenizer:
            raise SettingsError("critic.tokenizer has no effect without critic.name.")

    def __init__(self, recipe: PpoRecipe, model: Policy, data: Examples, held_out: Any, placement: Placement) -> None:
        super().__init__(recipe, model, data, held_out, placement)
        self.critic_settings = settings = recipe.critic
        scorer = self._open_critic(settings.name, recipe, placement) if settings.name else None
        self.critic = Critic(model, scorer)
        self.engines.append(self.critic.engine)
        if settings.learning_rate is None:
            settings.learning_rate = 3e-4 if (scorer or model).backbone.adapted else 1e-5

    def modules(self) -> list[nn.Module]:
        return [self.model, self.critic]

    def parameter_groups(self) -> list[ParameterGroup]:
        trained = {name: weight for name, weight in self.critic.named_parameters("critic") if weight.requires_grad}
        return [*super().parameter_groups(), ParameterGroup(trained, self.critic_settings.learning_rate or 0.0)]

    def assign_advantages(self, rollouts: list[Rollout]) -> dict[str, float]:
        self.critic.eval()
        self.read_into(rollouts, "values", self.critic)
        self.critic.train()
        if rollouts:
            rewards = pad_sequence(list(map(self._token_rewards, rollouts)), batch_first=True)
            values = self.stacked(rollouts, "values").cpu()
            estimates = generalized_advantages(rewards, values, self.loss.gamma, self.loss.lambda_)
            for rollout, row in zip(rollouts, estimates, strict=True):
                rollout.advantages = row[: len(rollout)]
                rollout.returns = rollout.advantages + rollout.values
        mean, deviation = self.moments([rollout.advantages for rollout in rollouts])
        _, spread = self.moments([rollout.returns for rollout in rollouts])
        for rollout in rollouts:
            rollout.advantages = (rollout.advantages - mean) / math.sqrt(deviation**2 + 1e-8)
        return {"explained_variance": 1 - (deviation / spread) ** 2 if spread else math.nan}

    def parts(self, rollouts: list[Rollout], step: int) -> Iterator[dict[str, Tensor]]:
        if step > self.critic_settings.warmup:
            yield from super().parts(rollouts, step)
        yield from self.in_micro_batches(self._value_loss, rollouts)

    def _token_rewards(self, rollout: Rollout) -> Tensor:
        difference = rollout.logprobs - (rollout.reference if self.kl else rollout.logprobs)
        rewards = -self.kl * kl_estimate(difference, str(self.loss.kl_estimator))
        rewards[-1] += rollout.score
        return rewards

    def _value_loss(self, rollouts: list[Rollout]) -> dict[str, Tensor]:
        values = self.critic([rollout.sequence for rollout in rollouts])
        old, returns = self.stacked(rollouts, "values"), self.stacked(rollouts, "returns")
        loss = (clipped_value_loss(values, old, returns, self.loss.value_clip) * self.weights(rollouts)).sum()
        return {"loss": loss, "value_loss": loss}

    def _open_critic(self, name: str, recipe: PpoRecipe, placement: Placement) -> RewardModel:
        """It goes on with an adapter of its own; else it gets one like the policy's, or is wholly trained too."""
        source = self.note_input("critic", locate(name))
        tokenizer = recipe.critic.tokenizer or borrowed_tokenizer(source, self.model, "critic.tokenizer")
        continued = source.adapter and detect_kind(source) == "reward"
        adapter = AdapterSettings(dropout=0) if continued else recipe.adapter.model_copy(update={"targets": None})
        settings = ScorerSettings(
            name=name, tokenizer=tokenizer, dropout=recipe.model.dropout, trust_remote_code=placement.trust_remote_code
        )
        scorer = RewardModel(source, settings, replace(placement, new_adapter=adapter.rank is not None))
        scorer.prepare_for_training(adapter, recipe.train.recompute)
        for donor in (*self.rewards.models, self.model):
            share_equal_weights(scorer, donor)
        return scorer
