"""What PPO and GRPO share: sample, score, assign advantages, and make clipped updates."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from regraft.core.progress import log
from regraft.engine.devices import to_device
from regraft.generation.policy import Completion, Policy
from regraft.rollouts.agent import Agent, Prompt
from regraft.rollouts.rewards import Rewards, by_source
from regraft.rollouts.trajectories import SAMPLES_LOGGED, Trajectory, trajectory_metrics
from regraft.tasks.dialogue.evaluation import mean_of
from regraft.tasks.rl.batch import Rollout, at_sampled, drift, probe_of, read_into, sequence_kls
from regraft.tasks.rl.losses import (
    adapt_kl,
    clipped_policy_loss,
    importance_ratio,
    importance_weights,
    kl_estimate,
    overlong_penalty,
)
from regraft.tasks.rl.settings import RlLoss, RlRecipe
from regraft.training.loss import UserLoss
from regraft.training.objective import LazyDataset, Objective, PreviewItem, Update, micro_batch_losses

# What a user's loss is given, and what else it may ask for.
ARGUMENTS = ("logprobs", "old_logprobs", "advantages", "mask"), ("reference_logprobs", "entropies")
STEPS_BETWEEN_DRIFTS = 10


class Judged(NamedTuple):
    trajectory: Trajectory
    numbers: dict[str, float | None]  # Its `reward`, that of each part, and whatever those logged.
    notes: dict[str, Any]


class RlObjective(Objective):
    kl_in_loss = False  # PPO puts its KL term in the reward instead.
    function: UserLoss | None = None  # In place of the clipped term.
    prompts: LazyDataset  # All that batches are drawn from.

    def __init__(
        self, agent: Agent, reference: Policy | None, rewards: Rewards, recipe: RlRecipe, loss: RlLoss
    ) -> None:
        self.model, self.agent, self.reference, self.rewards = agent.policy, agent, reference, rewards
        self.reward_models = list(rewards.models.values())
        self.loss, self.decoding, self.train = loss, recipe.rollout, recipe.train
        self.samples, self.passes = recipe.rollout.samples or 1, recipe.train.passes or 1
        self.kl = self._next_kl = loss.kl or 0.0
        self.looks_ahead = recipe.rollout.ahead
        self._probe: list[Any] | None = None
        self._told_of_masks = False
        self._gaps: dict[int, Tensor] = {}  # Between the trainer and the sampler, at each token of a rollout.

    @abstractmethod
    def assign_advantages(self, rollouts: list[Rollout]) -> dict[str, float]:
        """Returns any figures to log."""

    def collect(self, batch: list[Prompt], step: int) -> tuple[list[Judged], list[Judged]]:
        """All that was sampled, and what of it is trained on."""
        judged = self.judged(batch, step)
        return judged, judged

    def parts(self, rollouts: list[Rollout], step: int) -> Iterator[Mapping[str, Tensor]]:
        return micro_batch_losses(self.model.engine, rollouts, [own.sequences for own in rollouts], self._policy_loss)

    def preview(self, example: Prompt) -> list[PreviewItem]:
        return self.agent.preview(example)

    def note_progress(self, done: int, steps: int, epoch: float) -> None:
        state = self.rewards.state
        state.global_step, state.max_steps, state.epoch = done, steps, epoch

    def updates(self, batch: list[Prompt], step: int) -> list[Update]:
        self.kl, self._gaps = self._next_kl, {}
        sampled, kept = self.collect(batch, step)
        rollouts = self._rollouts(kept)
        figures = self.figures(sampled) | {"kl": math.nan} | self._drift(rollouts, step)
        if self.reference is not None:
            kl = _mean(sequence_kls(self.reference, self.decoding.temperature, rollouts))
            figures |= {"kl": kl, "kl_coefficient": self.kl}
        figures |= self.assign_advantages(rollouts)
        samples = [
            made.as_record() | {"reward": numbers["reward"], **notes}
            for made, numbers, notes in sampled[:: self.samples][:SAMPLES_LOGGED]
        ]

        def first_parts(own: list[Rollout]) -> Iterator[Mapping[str, Tensor]]:
            yield from self.parts(own, step)
            gaps = list(self._gaps.values())  # Only until the first update are the weights those that sampled.
            figures["sampler_gap"] = float(torch.cat(gaps).mean()) if gaps else math.nan

        updates: list[Update] = []
        for number in range(self.passes):
            order = np.random.default_rng([self.train.seed, step, number]).permutation(len(kept))
            for minibatch in range(min(self.train.minibatches, len(kept)) or 1):
                own = [rollout for rollout in rollouts if order[rollout.number] % self.train.minibatches == minibatch]
                trained = [rollout for rollout in own if not rollout.is_masked]
                parts = partial(self.parts, trained, step) if updates else partial(first_parts, trained)
                updates.append(Update(sum(map(self._count, own)), parts, figures, [] if updates else samples))
        if self.loss.kl_target and self.loss.kl_horizon and math.isfinite(figures["kl"]):
            self._next_kl = adapt_kl(self.kl, figures["kl"], self.loss.kl_target, len(kept), self.loss.kl_horizon)
        return updates

    def prepare(self, batch: list[Prompt], step: int) -> None:
        self.agent.start_early(*self._repeated(batch, step, 0))

    def close(self) -> None:
        self.agent.close()

    def state(self) -> dict[str, Any]:
        return {"kl": self._next_kl, "probe": self._probe}

    def restore(self, state: dict[str, Any]) -> None:
        self.kl = self._next_kl = state["kl"]
        self._probe = state.get("probe", [])  # A run that began without one has no start to measure from.

    def judged(self, batch: Sequence[Prompt], step: int, first: int = 0) -> list[Judged]:
        """Each prompt's samples. `first` is how many prompts the step has sampled already."""
        made = self.agent.sample(*self._repeated(batch, step, first))
        scored = self.rewards.score(made)
        return [
            Judged(own, *({name: values[place] for name, values in part.items()} for part in scored))
            for place, own in enumerate(made)
        ]

    def stacked(self, rollouts: Sequence[Rollout], name: str) -> Tensor:
        """[rollouts, most tokens] on the device, with zeros past each end."""
        return to_device(pad_sequence([getattr(r, name) for r in rollouts], batch_first=True), self.model.device)

    def weights(self, rollouts: Sequence[Rollout]) -> Tensor:
        """[rollouts, most tokens]: what each token's loss counts for, and zero past each end."""
        rows = [torch.full([len(r)], 1 / len(r) if self.loss.aggregate == "sequence" else 1.0) for r in rollouts]
        return to_device(pad_sequence(rows, batch_first=True), self.model.device)

    @property
    def _updates_once(self) -> bool:
        return self.passes == self.train.minibatches == 1

    def _repeated(self, batch: Sequence[Prompt], step: int, first: int) -> tuple[list[Prompt], list[tuple[int, ...]]]:
        """Each prompt for each of its samples, and their seeds."""
        repeated = [prompt for prompt in batch for _ in range(self.samples)]
        numbers = range(first * self.samples, first * self.samples + len(repeated))
        return repeated, [(self.train.seed, step, *divmod(own, self.samples)) for own in numbers]

    def _rollouts(self, judged: list[Judged]) -> list[Rollout]:
        loss, rollouts = self.loss, []
        for number, (made, numbers, _) in enumerate(judged):
            if (score := numbers["reward"]) is not None:
                score -= max(map(self._overlong_penalty, made.turns))
                score -= loss.unfinished_penalty * (not made.ended)
                rollouts.append(Rollout.of(made, number, score, self._is_masked(made)))
        if rollouts and all(rollout.is_masked for rollout in rollouts) and not self._told_of_masks:
            self._told_of_masks = True
            log.warning(
                "No sample of this step reached its end, so none is trained. "
                "To train on replies of a fixed length, give rollout.max_new_tokens, without loss.mask_unfinished."
            )
        reads_logprobs = not self._updates_once or loss.kl_target or (self.kl and not self.kl_in_loss)
        # With slow tools, the sampler's rounding depends on which rows were ready together.
        if (reads_logprobs and (loss.importance_cap or self.agent.is_multi_turn)) or (
            self.agent.remote and self.reference
        ):
            with self.model.inference():
                read_into(rollouts, "logprobs", partial(self.model, temperature=self.decoding.temperature))
        return rollouts

    def _overlong_penalty(self, turn: Completion) -> float:
        most = self.decoding.max_new_tokens or self.model.max_length - len(turn.prompt)
        return overlong_penalty(len(turn.sample.ids), most, self.loss.overlong_buffer)

    def _is_masked(self, made: Trajectory) -> bool:
        """A reply that ran into the context's end was scored as if it were whole, so it must not be reinforced.

        That is left to the user where they chose the cut, with a limit or a penalty.
        """
        if self.loss.mask_unfinished:
            return not made.ended
        has_limit = self.decoding.max_new_tokens or self.model.settings.max_length
        has_penalty = self.loss.unfinished_penalty or self.loss.overlong_buffer
        return not (made.turns[-1].sample.ended or has_limit or has_penalty)

    def figures(self, judged: list[Judged]) -> dict[str, float]:
        made = [own.trajectory for own in judged]
        names = dict.fromkeys(name for own in judged for name in own.numbers)
        scores = {name: [own.numbers.get(name) for own in judged] for name in names}
        series: dict[str, Sequence[float | None]] = {
            **scores,
            "entropy": [entropy for own in made for entropy in own.sampled("entropies")],
            **trajectory_metrics(made),
            "unscored": [score is None for score in scores["reward"]],
            **by_source(scores, [own.columns.get("data_source") for own in made]),
        }
        return {name: _mean(values) for name, values in series.items()}

    def _drift(self, rollouts: list[Rollout], step: int) -> dict[str, float]:
        if self._probe is None:
            self._probe = probe_of(self.model, self.decoding.temperature, rollouts) or None
        elif self._probe and (step % STEPS_BETWEEN_DRIFTS == 0 or step == self.rewards.state.max_steps):
            return {"drift": drift(self.model, self.decoding.temperature, self._probe)}
        return {}

    def _policy_loss(self, rollouts: list[Rollout]) -> dict[str, Tensor]:
        loss, temperature = self.loss, self.decoding.temperature
        entropy = bool(loss.entropy or (self.function and self.function.wants("entropies")))
        output = at_sampled(partial(self.model.head.logprobs, temperature=temperature, entropy=entropy), rollouts)
        logprobs, weights, advantages = output[..., 0], self.weights(rollouts), self.stacked(rollouts, "advantages")
        # A single update is made by the very policy that sampled, so its ratio is exactly 1.
        old = logprobs.detach() if self._updates_once else self.stacked(rollouts, "logprobs")
        sampled = self.stacked(rollouts, "sampled")
        gaps = zip(rollouts, (logprobs.detach() - sampled).abs(), strict=True)
        self._gaps |= {rollout.number: row[: len(rollout)] for rollout, row in gaps}
        ratio = importance_ratio(logprobs - old, weights > 0, loss.ratio)
        losses, clipped = clipped_policy_loss(ratio, advantages, loss.clip, loss.clip_high or loss.clip, loss.dual_clip)
        if self.function:
            reference = None if self.reference is None else self.stacked(rollouts, "reference")
            given = logprobs.clone(), old.clone(), advantages, weights > 0, reference, output[..., -1].clone()
            arguments = dict(zip(sum(ARGUMENTS, ()), given, strict=True))
            losses = self.function.call_checked(logprobs.shape, "a loss for each token", **arguments).where(
                weights > 0, 0
            )
        if cap := loss.importance_cap:
            losses = losses * importance_weights(old - sampled, loss.importance_level, cap, loss.importance_mask)
        if self.kl_in_loss and self.kl:
            estimate = kl_estimate(logprobs - self.stacked(rollouts, "reference"), str(loss.kl_estimator))
            losses = losses + self.kl * (logprobs - old).exp() * estimate
        if loss.entropy:
            losses = losses - loss.entropy * output[..., 1]
        return {"loss": (losses * weights).sum()} | (
            {} if self.function else {"clip_fraction": (clipped * weights).sum()}
        )

    def _count(self, rollout: Rollout) -> int:
        tokens = 0 if rollout.is_masked else len(rollout)
        most = self.decoding.max_new_tokens or self.model.max_length
        return {"token": tokens, "sequence": 1, "constant": most}[self.loss.aggregate]


def _mean(values: Sequence[float | None]) -> float:
    return math.nan if (mean := mean_of(values)) is None else mean
