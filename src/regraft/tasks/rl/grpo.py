"""`task=grpo`: a completion's advantage is how it scored against the others of its prompt."""

import math
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from regraft.core.errors import SettingsError
from regraft.data.shapes.reader import Examples
from regraft.data.store import chunks
from regraft.rollouts.agent import Prompt
from regraft.tasks.rl.batch import Rollout
from regraft.tasks.rl.losses import group_advantages, mean_and_deviation
from regraft.tasks.rl.objective import Judged, RlObjective
from regraft.tasks.rl.settings import RlLoss, RlRecipe
from regraft.tasks.rl.task import RlTask
from regraft.training.task import NO_DROPOUT


class GrpoLoss(RlLoss):
    advantage: Literal["normalized", "centered", "rloo", "reinforce++"] = Field(
        "normalized",
        description="The score less its group's mean: over the group's deviation (GRPO); as it is (Dr. GRPO); with "
        "the mean of the others (RLOO); or whitened over the step (REINFORCE++).",
    )
    dynamic_sampling: bool = Field(
        False, description="DAPO's: a prompt whose samples all score alike gives its place to another."
    )
    max_batches: PositiveInt = Field(4, description="The most prompts that a step then samples, in batches.")

    def resolve(self, data: Examples, recipe: RlRecipe) -> Self:
        if recipe.rollout.samples == 1:
            raise SettingsError("GRPO compares the samples of one prompt, so rollout.samples must be 2 or more.")
        if self.max_batches != GrpoLoss().max_batches and not self.dynamic_sampling:
            raise SettingsError("loss.max_batches has no effect without loss.dynamic_sampling.")
        return super().resolve(data, recipe).with_defaults(0.0, "k3")


class GrpoRecipe(RlRecipe):
    loss: GrpoLoss = GrpoLoss()


class GrpoObjective(RlObjective):
    kl_in_loss = True
    loss: GrpoLoss

    def collect(self, batch: list[Prompt], step: int) -> tuple[list[Judged], list[Judged]]:
        sampled = self.judged(batch, step)
        if not self.loss.dynamic_sampling:
            return sampled, sampled
        # Drawn by the step alone, so that resuming needs no state.
        size, most = len(self.prompts), len(batch) * (self.loss.max_batches - 1)
        spare = np.random.default_rng([self.train.seed, step]).choice(size, most, replace=most > size).tolist()
        while (missing := len(batch) - len(kept := self._mixed(sampled))) > 0 and spare:
            tried = len(sampled) // self.samples
            count = min(math.ceil(missing * tried / max(len(kept), 1)), len(batch))  # As many as are likely to do.
            sampled += self.judged([self.prompts[place] for place in spare[:count]], step, tried)
            del spare[:count]
        return sampled, [own for group in kept[: len(batch)] for own in group]

    def figures(self, judged: list[Judged]) -> dict[str, float]:
        prompts = len(judged) // self.samples
        own = {"equal_groups": 1 - len(self._mixed(judged)) / prompts}
        return super().figures(judged) | own | ({"prompts": prompts} if self.loss.dynamic_sampling else {})

    def _mixed(self, judged: list[Judged]) -> list[list[Judged]]:
        """The groups whose samples do not all score alike."""
        groups = chunks(judged, self.samples)
        return [group for group in groups if len({own.numbers["reward"] for own in group} - {None}) > 1]

    def assign_advantages(self, rollouts: list[Rollout]) -> dict[str, float]:
        groups = (list(group) for _, group in groupby(rollouts, key=lambda rollout: rollout.number // self.samples))
        advantages = [a for group in groups for a in group_advantages([r.score for r in group], self.loss.advantage)]
        if self.loss.advantage == "reinforce++":
            _, deviation = mean_and_deviation([torch.tensor(advantages)])  # Each group is centred already.
            advantages = [advantage / (deviation + 1e-4) for advantage in advantages]
        for rollout, advantage in zip(rollouts, advantages, strict=True):
            rollout.advantages = torch.full([len(rollout)], advantage)
        return {}

    def parts(self, rollouts: list[Rollout], step: int) -> Iterator[Mapping[str, Tensor]]:
        if not (self.kl or self.loss.entropy or self.function):
            # With no advantage and no other term, a completion has no gradient and need not be computed.
            rollouts = [rollout for rollout in rollouts if rollout.advantages[0]]
            yield {"loss": torch.zeros(()), "clip_fraction": torch.zeros(())}
        yield from super().parts(rollouts, step)


class GrpoTask(RlTask):
    recipe_type = GrpoRecipe
    make_objective = GrpoObjective
    loss_name = "GRPO's clipped loss"
    defaults = NO_DROPOUT | {"rollout.samples": 8, "train.passes": 1}
