"""The step that PPO and GRPO share: sample, score, assign advantages, and make clipped updates."""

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
from regraft.core.tokens import as_record, from_record
from regraft.engine.devices import to_device
from regraft.generation.policy import Completion, Policy
from regraft.rollouts.agent import Agent, Prompt, Seed
from regraft.rollouts.rewards import Rewards, by_source
from regraft.rollouts.trajectories import SAMPLES_LOGGED, Trajectory, trajectory_metrics
from regraft.tasks.dialogue.evaluation import mean_of
from regraft.tasks.rl import losses
from regraft.tasks.rl.rollout import Rollout, compute_ref_logprobs, forward_rollouts, recompute_old_logprobs
from regraft.tasks.rl.settings import RlLoss, RlRecipe
from regraft.training.loss import UserLoss
from regraft.training.objective import LazyDataset, Objective, PreviewItem, Update, micro_batch_losses

DRIFT_EVERY = 10  # The steps between two measurements of drift.
DRIFT_SAMPLES = 4


class ScoredTrajectory(NamedTuple):
    trajectory: Trajectory
    scores: dict[str, float | None]  # The total `reward`, each reward's score, and the numbers that rewards logged.
    notes: dict[str, Any]  # The other values that rewards logged, for samples.jsonl.


class RlObjective(Objective):
    kl_in_loss = False  # GRPO adds the KL term to the loss, and PPO subtracts it from the reward.
    function: UserLoss | None = None  # A user's loss, in place of the clipped policy loss.
    prompts: LazyDataset  # All training prompts.

    def __init__(
        self, agent: Agent, reference: Policy | None, rewards: Rewards, recipe: RlRecipe, loss: RlLoss
    ) -> None:
        self.model, self.agent, self.reference, self.rewards = agent.policy, agent, reference, rewards
        self.reward_models = list(rewards.loaded_models.values())
        self.loss, self.train = loss, recipe.train
        self.temperature, self.max_new_tokens = recipe.rollout.temperature, recipe.rollout.max_new_tokens
        self.group_size, self.passes = recipe.rollout.samples or 1, recipe.train.passes or 1
        self.kl_coefficient = self._next_kl_coefficient = loss.kl or 0.0
        self.looks_ahead = recipe.rollout.ahead
        self._single_update = self.passes == self.train.minibatches == 1
        self._drift_baseline: list[Any] | None = None  # A few first samples and their logprobs, as JSON values.
        self._agent_sets_limits = recipe.agent is not None
        self._warned_all_masked = False
        self.step_metrics: dict[str, float] = {}  # They are logged after the first update, which may add to them.
        self._sampler_gaps: dict[int, Tensor] = {}  # |logprobs - sampler_logprobs|, by a rollout's index.

    @abstractmethod
    def assign_advantages(self, rollouts: list[Rollout]) -> dict[str, float]:
        """Set each rollout's `advantages`, and return any metrics to log."""

    def collect(self, batch: list[Prompt], step: int) -> tuple[list[ScoredTrajectory], list[ScoredTrajectory]]:
        """All of the step's samples, and those that are trained on."""
        sampled = self.sample_and_score(batch, step)
        return sampled, sampled

    def minibatch_losses(self, rollouts: list[Rollout], step: int) -> Iterator[Mapping[str, Tensor]]:
        return micro_batch_losses(self.model.engine, rollouts, [r.sequences for r in rollouts], self._policy_loss)

    def preview(self, example: Prompt) -> list[PreviewItem]:
        return self.agent.preview(example)

    def note_progress(self, done: int, steps: int, epoch: float) -> None:
        state = self.rewards.state
        state.global_step, state.max_steps, state.epoch = done, steps, epoch

    def updates(self, batch: list[Prompt], step: int) -> list[Update]:
        self.kl_coefficient, self._sampler_gaps = self._next_kl_coefficient, {}
        sampled, selected = self.collect(batch, step)
        rollouts = self._make_rollouts(selected)
        metrics = self.sample_metrics(sampled) | {"kl": math.nan} | self._drift_metrics(rollouts, step)
        if self.reference is not None:
            kl = mean_of(compute_ref_logprobs(self.reference, self.temperature, rollouts), math.nan)
            metrics |= {"kl": kl, "kl_coefficient": self.kl_coefficient}
            if self.loss.kl_target and self.loss.kl_horizon and math.isfinite(kl):
                target, horizon = self.loss.kl_target, self.loss.kl_horizon
                self._next_kl_coefficient = losses.adapt_kl(self.kl_coefficient, kl, target, len(selected), horizon)
        metrics |= self.assign_advantages(rollouts)
        self.step_metrics = metrics
        to_log = sampled[:: self.group_size][:SAMPLES_LOGGED]
        samples = [
            trajectory.as_record() | {"reward": scores["reward"], **notes} for trajectory, scores, notes in to_log
        ]

        def first_losses(minibatch: list[Rollout], step: int) -> Iterator[Mapping[str, Tensor]]:
            """The first update's losses. It logs `sampler_gap`, since only it sees the weights that sampled."""
            yield from self.minibatch_losses(minibatch, step)
            gaps = list(self._sampler_gaps.values())
            metrics["sampler_gap"] = float(torch.cat(gaps).mean()) if gaps else math.nan

        updates: list[Update] = []
        for epoch in range(self.passes):
            order = np.random.default_rng([self.train.seed, step, epoch]).permutation(len(selected))
            for index in range(min(self.train.minibatches, len(selected)) or 1):
                minibatch = [rollout for rollout in rollouts if order[rollout.index] % self.train.minibatches == index]
                unmasked = [rollout for rollout in minibatch if not rollout.is_masked]
                compute = partial(self.minibatch_losses if updates else first_losses, unmasked, step)
                updates.append(Update(self._loss_divisor(minibatch), compute, metrics, [] if updates else samples))
        return updates

    def prepare(self, batch: list[Prompt], step: int) -> None:
        self.agent.start_early(*self._repeat_prompts(batch, step, 0))

    def close(self) -> None:
        self.agent.close()

    def state(self) -> dict[str, Any]:
        return {"kl": self._next_kl_coefficient, "probe": self._drift_baseline}

    def restore(self, state: dict[str, Any]) -> None:
        self.kl_coefficient = self._next_kl_coefficient = state["kl"]
        self._drift_baseline = state.get("probe", [])  # A run that began without one logs no drift.

    def sample_and_score(self, batch: Sequence[Prompt], step: int, offset: int = 0) -> list[ScoredTrajectory]:
        """A group of samples for each prompt. `offset` is how many prompts this step has sampled already."""
        reference_is_base = self.reference is not None and self.reference.backbone.peft_model is None
        trajectories = self.agent.sample(*self._repeat_prompts(batch, step, offset), with_reference=reference_is_base)
        scores, notes = self.rewards.score(trajectories)
        self.agent.release()
        return [
            ScoredTrajectory(trajectory, {key: scores[key][i] for key in scores}, {key: notes[key][i] for key in notes})
            for i, trajectory in enumerate(trajectories)
        ]

    def sample_metrics(self, sampled: list[ScoredTrajectory]) -> dict[str, float]:
        trajectories = [sample.trajectory for sample in sampled]
        names = dict.fromkeys(name for sample in sampled for name in sample.scores)
        scores = {name: [sample.scores.get(name) for sample in sampled] for name in names}
        series: dict[str, Sequence[float | None]] = {
            **scores,
            "entropy": [entropy for trajectory in trajectories for entropy in trajectory.sampled("entropies")],
            **trajectory_metrics(trajectories),
            "unscored": [score is None for score in scores["reward"]],
            **by_source(scores, [trajectory.columns.get("data_source") for trajectory in trajectories]),
        }
        return {name: mean_of(values, math.nan) for name, values in series.items()}

    def pad(self, rows: list[Tensor]) -> Tensor:
        """[rollouts, most tokens] on the device, padded with zeros."""
        return to_device(pad_sequence(rows, batch_first=True), self.model.device)

    def token_weights(self, rollouts: Sequence[Rollout]) -> Tensor:
        """[rollouts, most tokens]: each token's weight in the summed loss, and zero for padding."""
        by_sequence = self.loss.aggregate == "sequence"
        return self.pad([torch.full([len(rollout)], 1 / len(rollout) if by_sequence else 1.0) for rollout in rollouts])

    def _loss_divisor(self, rollouts: Sequence[Rollout]) -> int:
        if self.loss.aggregate == "token":
            return sum(len(rollout) for rollout in rollouts if not rollout.is_masked)
        if self.loss.aggregate == "sequence":
            return len(rollouts)
        return len(rollouts) * (self.max_new_tokens or self.model.dialogues.max_decoder_length)

    def _repeat_prompts(self, batch: Sequence[Prompt], step: int, offset: int) -> tuple[list[Prompt], list[Seed]]:
        """Each prompt once for each of its samples, and a seed for each sample."""
        group = range(self.group_size)
        seeds: list[Seed] = [(self.train.seed, step, offset + i, sample) for i in range(len(batch)) for sample in group]
        return [prompt for prompt in batch for _ in group], seeds

    def _make_rollouts(self, selected: list[ScoredTrajectory]) -> list[Rollout]:
        """Turn the samples into rollouts, leaving out those without a reward."""
        loss, rollouts = self.loss, []
        for index, (trajectory, scores, _) in enumerate(selected):
            if (reward := scores["reward"]) is not None:
                reward -= max(map(self._overlong_penalty, trajectory.turns))
                reward -= 0.0 if trajectory.ended else loss.unfinished_penalty
                rollouts.append(Rollout(trajectory, index, reward, self._is_masked(trajectory)))
        if rollouts and all(rollout.is_masked for rollout in rollouts) and not self._warned_all_masked:
            self._warned_all_masked = True
            log.warning(
                "No sample of this step reached its end, so none is trained. "
                "To train on replies of a fixed length, give rollout.max_new_tokens, without loss.mask_unfinished."
            )
        # `old_logprobs` default to the sampler's. Recompute them for importance weights, which compare the two; for
        # multi-turn rollouts, whose rounding depends on tool timing; and for a remote sampler, which would bias the KL.
        uses_old_logprobs = not self._single_update or loss.kl_target or (self.kl_coefficient and not self.kl_in_loss)
        must_recompute = uses_old_logprobs and (loss.importance_cap or self.agent.is_multi_turn)
        if must_recompute or (self.agent.remote and self.reference):
            recompute_old_logprobs(self.model, self.temperature, rollouts)
        return rollouts

    def _overlong_penalty(self, turn: Completion) -> float:
        """DAPO's soft penalty: it rises from 0 to 1 over the last `loss.overlong_buffer` tokens."""
        max_tokens = self.max_new_tokens or self.model.dialogues.max_decoder_length - len(turn.prompt)
        buffer = self.loss.overlong_buffer
        return max(len(turn.sample.ids) - max_tokens + buffer, 0) / buffer if buffer else 0.0

    def _is_masked(self, trajectory: Trajectory) -> bool:
        """Mask a reply that hit the context limit out of the loss, since it was scored as if it were complete.

        If the user set a length limit or a length penalty, truncated replies are expected, and are trained on.
        """
        if self.loss.mask_unfinished:
            return not trajectory.ended
        has_limit = self.max_new_tokens or self.model.settings.max_length or self._agent_sets_limits
        has_penalty = self.loss.unfinished_penalty or self.loss.overlong_buffer
        return not (trajectory.turns[-1].sample.ended or has_limit or has_penalty)

    def _drift_metrics(self, rollouts: list[Rollout], step: int) -> dict[str, float]:
        """The mean absolute change in the logprobs of the run's first samples. It needs no reference model."""
        if self._drift_baseline is None and rollouts:
            sequences = [rollout.sequences[0] for rollout in rollouts[:: math.ceil(len(rollouts) / DRIFT_SAMPLES)]]
            logprobs = self.model.label_logprobs(sequences, self.temperature)
            self._drift_baseline = [[as_record(s, inline_media=True) for s in sequences], logprobs.tolist()]
        elif self._drift_baseline and (step % DRIFT_EVERY == 0 or step == self.rewards.state.max_steps):
            records, first_logprobs = self._drift_baseline
            logprobs = self.model.label_logprobs([from_record(*record) for record in records], self.temperature)
            return {"drift": float((logprobs - torch.tensor(first_logprobs)).abs().mean())}
        return {}

    def _policy_loss(self, rollouts: list[Rollout]) -> dict[str, Tensor]:
        """The sums over one micro-batch. All tensors are [rollouts, most tokens]."""
        loss, function = self.loss, self.function
        needs_entropy = bool(loss.entropy or (function and function.wants("entropies")))
        forward = partial(self.model.head.logprobs, temperature=self.temperature, entropy=needs_entropy)
        output = forward_rollouts(forward, rollouts)
        logprobs, entropies, weights = output[..., 0], output[..., -1], self.token_weights(rollouts)
        mask, advantages = weights > 0, self.pad([r.advantages for r in rollouts])
        # A single update is made by the very policy that sampled, so its ratio is exactly 1.
        old_logprobs = logprobs.detach() if self._single_update else self.pad([r.old_logprobs for r in rollouts])
        sampler_logprobs = self.pad([r.sampler_logprobs for r in rollouts])
        needs_ref = self.reference is not None and (function or self.kl_in_loss)
        ref_logprobs = self.pad([r.ref_logprobs for r in rollouts]) if needs_ref else None
        for rollout, gaps in zip(rollouts, (logprobs.detach() - sampler_logprobs).abs(), strict=True):
            self._sampler_gaps[rollout.index] = gaps[: len(rollout)]

        if function:
            arguments: dict[str, Tensor | None] = {"logprobs": logprobs.clone(), "old_logprobs": old_logprobs.clone()}
            arguments |= {"advantages": advantages, "mask": mask.clone(), "entropies": entropies.clone()}
            arguments["reference_logprobs"] = None if ref_logprobs is None else ref_logprobs.clone()
            token_losses = function.call_checked(logprobs.shape, "a loss for each token", **arguments).where(mask, 0)
            metrics = {}
        else:
            ratio = losses.policy_ratio(logprobs - old_logprobs, mask, loss.ratio)
            clip_high = loss.clip_high or loss.clip
            token_losses, clipped = losses.clipped_policy_loss(ratio, advantages, loss.clip, clip_high, loss.dual_clip)
            metrics = {"clip_fraction": (clipped * weights).sum()}
        if loss.importance_cap:
            token_losses = token_losses * losses.importance_weights(
                old_logprobs - sampler_logprobs, loss.importance_level, loss.importance_cap, loss.importance_mask
            )
        if self.kl_in_loss and self.kl_coefficient and ref_logprobs is not None:
            kl = losses.kl_estimate(logprobs - ref_logprobs, str(loss.kl_estimator))
            token_losses = token_losses + self.kl_coefficient * (logprobs - old_logprobs).exp() * kl
        if loss.entropy:
            token_losses = token_losses - loss.entropy * entropies
        return {"loss": (token_losses * weights).sum(), **metrics}
