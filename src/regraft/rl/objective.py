"""What PPO and GRPO share: sample, score, assign advantages, and make clipped updates."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from regraft.engine.devices import put
from regraft.policy.model import Completion, Policy
from regraft.policy.rewards import Rewards, attempts_of
from regraft.policy.shapes import Exchange, question_of
from regraft.rl.losses import adapt_kl, clipped_policy_loss, importance_ratio, kl_estimate
from regraft.rl.settings import RlLoss, RlRecipe
from regraft.tasks import Objective, Shown, Update, UserLoss
from regraft.tokens import Tokens, predicting

SAMPLES_LOGGED = 4
# What a user's loss is given, and what else it may ask for.
ARGUMENTS = ("logprobs", "old_logprobs", "advantages", "mask"), ("reference_logprobs", "entropies")
Prompt = tuple[int, Exchange]  # With its row in the data.


@dataclass
class Rollout:
    """One scored completion. Its tensors are [completion tokens], on the CPU."""

    number: int  # Among the whole step's. A prompt's samples are neighbours.
    sequence: Tokens
    score: float  # Less the penalty, if no end token came.
    logprobs: Tensor
    reference: Tensor = field(init=False)
    advantages: Tensor = field(init=False)
    values: Tensor = field(init=False)
    returns: Tensor = field(init=False)

    @classmethod
    def of(cls, completion: Completion, number: int = 0, score: float = 0.0) -> "Rollout":
        ids = (*completion.prompt.ids, *completion.sample.ids)
        sequence = predicting(ids, range(len(completion.prompt), len(ids)))
        return cls(number, sequence, score, torch.tensor(completion.sample.uncut_logprobs))

    def __len__(self) -> int:
        return len(self.logprobs)


class RlObjective(Objective):
    kl_in_loss = False  # PPO puts its KL term in the reward instead.
    function: UserLoss | None = None  # In place of the clipped term.

    def __init__(
        self, model: Policy, reference: Policy | None, rewards: Rewards, recipe: RlRecipe, loss: RlLoss
    ) -> None:
        self.model, self.reference, self.rewards, self.reward_models = model, reference, rewards, rewards.models
        self.loss, self.decoding, self.train = loss, recipe.rollout, recipe.train
        self.samples, self.passes = recipe.rollout.samples or 1, recipe.train.passes or 1
        self.kl = self._next_kl = loss.kl or 0.0

    @abstractmethod
    def assign_advantages(self, rollouts: list[Rollout]) -> dict[str, float]:
        """Returns any figures to log."""

    def parts(self, rollouts: list[Rollout], step: int) -> Iterator[dict[str, Tensor]]:
        return self.in_micro_batches(self._policy_loss, rollouts)

    def preview(self, example: Prompt) -> list[Shown]:
        [prompt] = self.model.dialogues.prompts([question_of(example[1])], self.decoding.max_new_tokens)
        return [("prompt, whose sampled completions are what is trained", prompt, self.model.backbone.tokenizer)]

    def updates(self, batch: list[Prompt], step: int) -> list[Update]:
        self.kl, sequences = self._next_kl, len(batch) * self.samples
        rollouts, figures, samples = self._roll_out(batch, step)
        figures["kl"] = math.nan
        if self.reference is not None:
            figures |= {
                "kl": _mean(sequence_kls(self.reference, self.decoding.temperature, rollouts)),
                "kl_coefficient": self.kl,
            }
        figures |= self.assign_advantages(rollouts)
        updates: list[Update] = []
        for number in range(self.passes):
            order = np.random.default_rng([self.train.seed, step, number]).permutation(sequences)
            for minibatch in range(min(self.train.minibatches, sequences)):
                own = [rollout for rollout in rollouts if order[rollout.number] % self.train.minibatches == minibatch]
                parts = partial(self.parts, own, step)
                updates.append(Update(sum(map(self._count, own)), parts, figures, [] if updates else samples))
        if self.loss.kl_target and self.loss.kl_horizon and math.isfinite(figures["kl"]):
            self._next_kl = adapt_kl(self.kl, figures["kl"], self.loss.kl_target, sequences, self.loss.kl_horizon)
        return updates

    def state(self) -> dict[str, Any]:
        return {"kl": self._next_kl}

    def restore(self, state: dict[str, Any]) -> None:
        self.kl = self._next_kl = state["kl"]

    def in_micro_batches(
        self, loss: Callable[[list[Rollout]], dict[str, Tensor]], rollouts: list[Rollout]
    ) -> Iterator[dict[str, Tensor]]:
        batches = self.model.engine.split([[rollout.sequence] for rollout in rollouts])
        return (loss([rollouts[i] for i in batch]) for batch in batches)

    def stacked(self, rollouts: Sequence[Rollout], name: str) -> Tensor:
        """[rollouts, most tokens] on the device, with zeros past each end."""
        return put(pad_sequence([getattr(r, name) for r in rollouts], batch_first=True), self.model.device)

    def weights(self, rollouts: Sequence[Rollout]) -> Tensor:
        """[rollouts, most tokens]: what each token's loss counts for, and zero past each end."""
        rows = [torch.full([len(r)], 1 / len(r) if self.loss.aggregate == "sequence" else 1.0) for r in rollouts]
        return put(pad_sequence(rows, batch_first=True), self.model.device)

    def _roll_out(self, batch: list[Prompt], step: int) -> tuple[list[Rollout], dict[str, float], list[Any]]:
        repeated = [prompt for prompt in batch for _ in range(self.samples)]
        seeds = [(self.train.seed, step, *divmod(number, self.samples)) for number in range(len(repeated))]
        completions = self.model.complete([question_of(row) for _, row in repeated], self.decoding, seeds)
        attempts = attempts_of(repeated, completions)
        scores = self.rewards.score(attempts)
        rollouts = [
            Rollout.of(made, number, score - self.loss.unfinished_penalty * (not made.sample.ended))
            for number, (made, score) in enumerate(zip(completions, scores["reward"], strict=True))
            if score is not None
        ]
        series: dict[str, Sequence[float | None]] = {
            **scores,
            "entropy": [entropy for made in completions for entropy in made.sample.entropies],
            "length": [len(made.sample.ids) for made in completions],
            "ended": [made.sample.ended for made in completions],
            "unscored": [score is None for score in scores["reward"]],
        }
        samples = [
            {"row": attempt.row, "prompt": attempt.prompt, "completion": attempt.completion, "reward": score}
            for attempt, score in list(zip(attempts, scores["reward"], strict=True))[:: self.samples][:SAMPLES_LOGGED]
        ]
        return rollouts, {name: _mean(values) for name, values in series.items()}, samples

    def _policy_loss(self, rollouts: list[Rollout]) -> dict[str, Tensor]:
        loss, sequences = self.loss, [rollout.sequence for rollout in rollouts]
        entropy = bool(loss.entropy or (self.function and self.function.wants("entropies")))
        output = self.model.head.log_probabilities(sequences, self.decoding.temperature, entropy)
        logprobs, weights, advantages = output[..., 0], self.weights(rollouts), self.stacked(rollouts, "advantages")
        # A single update is made by the very policy that sampled, so its ratio is exactly 1.
        old = logprobs.detach() if self.passes == self.train.minibatches == 1 else self.stacked(rollouts, "logprobs")
        ratio = importance_ratio(logprobs - old, weights > 0, loss.ratio)
        losses, clipped = clipped_policy_loss(ratio, advantages, loss.clip, loss.clip_high or loss.clip, loss.dual_clip)
        if self.function:
            reference = None if self.reference is None else self.stacked(rollouts, "reference")
            given = logprobs.clone(), old.clone(), advantages, weights > 0, reference, output[..., -1].clone()
            arguments = dict(zip(sum(ARGUMENTS, ()), given, strict=True))
            losses = self.function.giving(logprobs.shape, "a loss for each token", **arguments).where(weights > 0, 0)
        if self.kl_in_loss and self.kl:
            estimate = kl_estimate(logprobs - self.stacked(rollouts, "reference"), str(loss.kl_estimator))
            losses = losses + self.kl * (logprobs - old).exp() * estimate
        if loss.entropy:
            losses = losses - loss.entropy * output[..., 1]
        return {"loss": (losses * weights).sum()} | (
            {} if self.function else {"clip_fraction": (clipped * weights).sum()}
        )

    def _count(self, rollout: Rollout) -> int:
        return {"token": len(rollout), "sequence": 1, "constant": self.decoding.max_new_tokens}[self.loss.aggregate]


@torch.no_grad()
def read_into(rollouts: list[Rollout], name: str, model: Callable[[list[Tokens]], Tensor]) -> None:
    for rollout, row in zip(rollouts, model([r.sequence for r in rollouts]).cpu() if rollouts else (), strict=True):
        setattr(rollout, name, row[: len(rollout)])


def sequence_kls(reference: Policy, temperature: float, rollouts: list[Rollout]) -> list[float]:
    """Each rollout's summed k1. It is left with the reference's log-probabilities."""
    read_into(rollouts, "reference", partial(reference, temperature=temperature))
    return [float((rollout.logprobs - rollout.reference).sum()) for rollout in rollouts]


def _mean(values: Sequence[float | None]) -> float:
    given = [value for value in values if value is not None]
    return sum(given) / len(given) if given else math.nan
