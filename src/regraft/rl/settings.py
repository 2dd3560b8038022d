"""The settings that PPO and GRPO share."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from regraft.policy.evaluation import WithRewards
from regraft.policy.model import Decoding
from regraft.policy.shapes import PromptDataSettings
from regraft.settings import Settings
from regraft.tasks.base import Recipe
from regraft.training.settings import TrainSettings


class RolloutSettings(Decoding):
    samples: PositiveInt | None = Field(None, description="Completions of each prompt. Default: 8, and 1 in PPO.")
    temperature: PositiveFloat = Field(1.0, description="In sampling and in training alike.")


class RlTrainSettings(TrainSettings):
    passes: PositiveInt | None = Field(
        None, description="Times that a batch of rollouts is used. Default: 1, and 2 in PPO."
    )
    minibatches: PositiveInt = Field(1, description="Updates in each pass.")


class RlLoss(Settings):
    kl: NonNegativeFloat | None = Field(None, description="The KL coefficient. Default: 0.05 in PPO, 0 in GRPO.")
    kl_estimator: Literal["k1", "k2", "k3"] | None = Field(None, description="Default: `k1` in PPO, `k3` in GRPO.")
    kl_target: PositiveFloat | None = Field(None, description="Adapt the coefficient to hold this KL, in nats.")
    kl_horizon: PositiveInt | None = Field(None, description="Sequences over which it adapts. Default: 10,000.")
    clip: PositiveFloat = Field(0.2, description="How far a probability ratio may go from 1.")
    clip_high: PositiveFloat | None = Field(None, description="The same, upwards. Default: `loss.clip`.")
    dual_clip: float | None = Field(None, gt=1, description="The largest ratio that counts on a negative advantage.")
    entropy: NonNegativeFloat = Field(0.0, description="Weight of a bonus for entropy.")
    unfinished_penalty: NonNegativeFloat = Field(0.0, description="Taken from the score if no end token came.")
    aggregate: Literal["token", "sequence", "constant"] = Field(
        "token",
        description="Mean over the step's tokens; mean of sequence means; or sum over samples x max_new_tokens.",
    )
    ratio: Literal["token", "sequence"] = Field("token", description="`sequence` uses one mean ratio for a completion.")


class RlRecipe(WithRewards, Recipe):
    data: PromptDataSettings
    loss: RlLoss = RlLoss()
    train: RlTrainSettings = RlTrainSettings()
    rollout: RolloutSettings = RolloutSettings()

    @model_validator(mode="after")
    def _with_defaults(self) -> Self:
        loss, ppo = self.loss, self.task == "ppo"
        self.rollout.samples = self.rollout.samples or (1 if ppo else 8)
        self.train.passes = self.train.passes or (2 if ppo else 1)
        loss.kl = (0.05 if ppo else 0.0) if loss.kl is None else loss.kl
        if not self.rewards:
            raise ValueError("rewards is required, as in rewards='[{model: NAME}]' or '[{function: file.py:name}]'.")
        if not loss.kl and (loss.kl_target or loss.kl_estimator):
            raise ValueError("loss.kl_target and loss.kl_estimator have no effect unless loss.kl is above 0.")
        if loss.kl_horizon and not loss.kl_target:
            raise ValueError("loss.kl_horizon has no effect without loss.kl_target.")
        if self.train.minibatches > self.train.batch_size * self.rollout.samples:
            raise ValueError("train.minibatches is more than a step has samples.")
        loss.kl_estimator = loss.kl_estimator or (("k1" if ppo else "k3") if loss.kl else None)
        loss.kl_horizon = loss.kl_horizon or (10_000 if loss.kl_target else None)
        return self
