"""The settings that PPO and GRPO share."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from regraft.core.errors import SettingsError
from regraft.data.shapes.prompts import PromptDataSettings
from regraft.generation.remote import ServerSettings
from regraft.rollouts.rewards import REQUIRED, WithRewards
from regraft.rollouts.settings import AgentSettings, WithTools
from regraft.tasks.dialogue.policy_task import PolicyRecipe
from regraft.tasks.dialogue.reply_metrics import WithMetrics
from regraft.training.loss import LossSettings
from regraft.training.settings import TrainSettings


class RolloutSettings(ServerSettings, AgentSettings):
    samples: PositiveInt | None = Field(None, description="Completions of each prompt. Default: 8, and 1 in PPO.")
    temperature: PositiveFloat = Field(1.0, description="Used for sampling, and for the logprobs in the loss.")
    eval_samples: PositiveInt | None = Field(None, description="Samples per held-out prompt. Adds `pass@1`, `pass@K`.")


class RlTrainSettings(TrainSettings):
    schedule: Literal["linear", "cosine", "constant"] = Field("constant", description="The rate after warm-up.")
    passes: PositiveInt | None = Field(None, description="Epochs over a step's rollouts. Default: 1, PPO 2.")
    minibatches: PositiveInt = Field(1, description="Updates in each pass.")


class RlLoss(LossSettings):
    kl: NonNegativeFloat | None = Field(None, description="The KL coefficient. Default: 0.05 in PPO, 0 in GRPO.")
    kl_estimator: Literal["k1", "k2", "k3"] | None = Field(None, description="Default: `k1` in PPO, `k3` in GRPO.")
    kl_target: PositiveFloat | None = Field(None, description="Adapt the coefficient to hold this KL, in nats.")
    kl_horizon: PositiveInt | None = Field(None, description="Sequences over which it adapts. Default: 10,000.")
    clip: PositiveFloat = Field(0.2, description="How far a probability ratio may go from 1.")
    clip_high: PositiveFloat | None = Field(None, description="The upper clip, as in DAPO. Default: `loss.clip`.")
    dual_clip: float | None = Field(None, gt=1, description="The largest ratio that counts on a negative advantage.")
    entropy: NonNegativeFloat = Field(0.0, description="Weight of a bonus for entropy.")
    unfinished_penalty: NonNegativeFloat = Field(0.0, description="Subtracted from a truncated sample's reward.")
    mask_unfinished: bool = Field(False, description="Do not train on truncated samples, as in DAPO.")
    overlong_buffer: PositiveInt | None = Field(
        None, description="DAPO's soft penalty, which grows to 1 over so many of the last tokens that a reply may take."
    )
    importance_cap: float | None = Field(
        None, ge=1, description="Cap on the trainer-to-sampler importance weight. Default: 2 with a server."
    )
    importance_level: Literal["token", "sequence"] = Field("token", description="What each weight is computed for.")
    importance_mask: bool = Field(False, description="A weight over the cap becomes 0, instead of the cap.")
    aggregate: Literal["token", "sequence", "constant"] = Field(
        "token",
        description="Mean over the step's tokens (DAPO); of sequence means (GRPO); or over a fixed length (Dr. GRPO).",
    )
    ratio: Literal["token", "sequence"] = Field("token", description="`sequence` is GSPO: one ratio for a completion.")

    def replaced_by_function(self) -> list[str]:
        return ["clip", "clip_high", "dual_clip", "ratio"]

    def with_kl_defaults(self, kl: float, estimator: str) -> Self:
        kl = kl if self.kl is None else self.kl
        if not kl and (self.kl_target or self.kl_estimator):
            raise SettingsError("loss.kl_target and loss.kl_estimator have no effect unless loss.kl is above 0.")
        if self.kl_horizon and not self.kl_target:
            raise SettingsError("loss.kl_horizon has no effect without loss.kl_target.")
        horizon = self.kl_horizon or (10_000 if self.kl_target else None)
        estimator = self.kl_estimator or estimator
        return self.updated({"kl": kl, "kl_estimator": estimator if kl else None, "kl_horizon": horizon})

    def resolve(self, data: Any, recipe: Any) -> Self:
        if not (recipe.rewards or recipe.runs_episodes):
            raise SettingsError(REQUIRED)
        cap = self.importance_cap or (2.0 if recipe.rollout.server else None)
        if not cap and (self.importance_mask or self.importance_level != "token"):
            raise SettingsError("loss.importance_level and loss.importance_mask need loss.importance_cap.")
        if (budget := recipe.rollout.max_new_tokens) and (self.overlong_buffer or 0) > budget:
            raise SettingsError("loss.overlong_buffer is part of rollout.max_new_tokens, so it cannot be more.")
        if recipe.rollout.eval_samples and recipe.data.eval is None:
            raise SettingsError("rollout.eval_samples needs held-out data. Give it as data.eval.")
        if recipe.metrics and recipe.data.eval is None:
            raise SettingsError("metrics needs held-out data. Give it as data.eval.")
        if recipe.train.minibatches > recipe.train.batch_size * recipe.rollout.samples:
            raise SettingsError("train.minibatches is more than a step has samples.")
        return self.updated({"importance_cap": cap})


class RlRecipe(WithMetrics, WithTools, WithRewards, PolicyRecipe):
    data: PromptDataSettings
    loss: RlLoss = RlLoss()
    train: RlTrainSettings = RlTrainSettings()
    rollout: RolloutSettings = RolloutSettings()
