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

from regraft.backbone.backbone import Placement
from regraft.engine.devices import put
from regraft.io.shapes import Examples, read_examples
from regraft.policy.evaluation import PolicyTask, attempts_of, measure_reward, named_scores
from regraft.policy.model import Completion, Policy
from regraft.policy.rewards import Rewards
from regraft.policy.shapes import PromptReadingSettings, policy_shapes, question_of
from regraft.progress import log
from regraft.rl.losses import adapt_kl, clipped_policy_loss, kl_estimate, mean_and_deviation
from regraft.rl.settings import RlRecipe
from regraft.tasks.base import Shown
from regraft.tokens import Tokens, predicting
from regraft.training.task import Metrics, Update

SAMPLES_LOGGED = 4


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

    def __len__(self) -> int:
        return len(self.logprobs)


class RlTask(PolicyTask):
    default_dropout = 0.0
    kl_in_loss = False  # PPO puts its KL term in the reward instead.

    @classmethod
    def read_for_run(cls, source: Any, settings: PromptReadingSettings, split: str) -> Examples:
        return read_examples(source, policy_shapes(settings, answers=False), settings, split)

    @classmethod
    def first_metric(cls, data: Examples) -> str:
        return "reward"

    def __init__(self, recipe: RlRecipe, model: Policy, data: Examples, held_out: Any, placement: Placement) -> None:
        super().__init__(recipe, model, data, held_out, placement)
        self.loss, self.decoding, self.train = recipe.loss, recipe.rollout, recipe.train
        self.samples, self.passes = recipe.rollout.samples or 1, recipe.train.passes or 1
        self.kl = self._next_kl = recipe.loss.kl or 0.0
        if self.decoding.max_new_tokens >= model.max_length:
            log.warning("model.max_length=%d ends completions before rollout.max_new_tokens does.", model.max_length)
        self.rewards = Rewards(recipe.rewards, model, placement)
        self.inputs |= self.rewards.sources
        self.code |= self.rewards.code
        self.engines += [judge.backbone.engine for judge in self.rewards.models]
        self.reference = model.reference() if self.kl else None
        self.engines += [self.reference.backbone.engine] if self.reference else []

    @abstractmethod
    def assign_advantages(self, rollouts: list[Rollout]) -> dict[str, float]:
        """Returns any figures to log."""

    def parts(self, rollouts: list[Rollout], step: int) -> Iterator[dict[str, Tensor]]:
        return self.in_micro_batches(self._policy_loss, rollouts)

    def preview(self) -> list[Shown]:
        [prompt] = self.model.dialogues.prompts([question_of(self.data.rows[0])], self.decoding.max_new_tokens)
        return [("prompt, whose sampled completions are what is trained", prompt, self.model.backbone.tokenizer)]

    def updates(self, examples: list[int], step: int) -> list[Update]:
        self.kl = self._next_kl
        rollouts, figures, samples = self._roll_out(examples, step)
        figures |= self._measure_kl(rollouts)
        figures |= self.assign_advantages(rollouts)
        updates: list[Update] = []
        for number in range(self.passes):
            dealt = np.random.default_rng([self.train.seed, step, number]).permutation(len(examples) * self.samples)
            for minibatch in range(min(self.train.minibatches, len(dealt))):
                own = [rollout for rollout in rollouts if dealt[rollout.number] % self.train.minibatches == minibatch]
                parts = partial(self.parts, own, step)
                updates.append(Update(sum(map(self._count, own)), parts, figures, [] if updates else samples))
        if self.loss.kl_target and self.loss.kl_horizon and math.isfinite(figures["kl"]):
            sequences = len(examples) * self.samples
            self._next_kl = adapt_kl(self.kl, figures["kl"], self.loss.kl_target, sequences, self.loss.kl_horizon)
        return updates

    def evaluate(self) -> Metrics | None:
        if self.held_out is None:
            return None
        metrics, completions = measure_reward(self.model, self.held_out, self.rewards, self.decoding, self.train.seed)
        if self.reference is not None:
            rollouts = [_rollout(0, completion, 0.0) for completion in completions]
            metrics["kl"] = self._measure_kl(rollouts)["kl"]
        metrics["count"] = len(self.held_out)
        return metrics

    def state(self) -> dict[str, Any]:
        return {"kl": self._next_kl}

    def restore(self, state: dict[str, Any]) -> None:
        self.kl = self._next_kl = state["kl"]

    def in_micro_batches(
        self, loss: Callable[[list[Rollout]], dict[str, Tensor]], rollouts: list[Rollout]
    ) -> Iterator[dict[str, Tensor]]:
        batches = self.model.backbone.engine.split([[rollout.sequence] for rollout in rollouts])
        return (loss([rollouts[i] for i in batch]) for batch in batches)

    def stacked(self, rollouts: Sequence[Rollout], name: str) -> Tensor:
        """[rollouts, most tokens] on the device, with zeros past each end."""
        return put(pad_sequence([getattr(r, name) for r in rollouts], batch_first=True), self.model.device)

    def weights(self, rollouts: Sequence[Rollout]) -> Tensor:
        """[rollouts, most tokens]: what each token's loss counts for, and zero past each end."""
        rows = [torch.full([len(r)], 1 / len(r) if self.loss.aggregate == "sequence" else 1.0) for r in rollouts]
        return put(pad_sequence(rows, batch_first=True), self.model.device)

    @staticmethod
    def read_into(rollouts: list[Rollout], name: str, model: Callable[[list[Tokens]], Tensor]) -> None:
        if rollouts:
            with torch.no_grad():
                for rollout, row in zip(rollouts, model([r.sequence for r in rollouts]).cpu(), strict=True):
                    setattr(rollout, name, row[: len(rollout)])

    @staticmethod
    def moments(values: Sequence[Tensor]) -> tuple[float, float]:
        """The mean and deviation of the whole step's values."""
        flat = torch.cat([torch.empty(0), *values]).double()
        return mean_and_deviation(len(flat), float(flat.sum()), float(flat.square().sum()))

    def _roll_out(self, examples: list[int], step: int) -> tuple[list[Rollout], dict[str, float], list[Any]]:
        rows = [self.data.rows[index] for index in examples]
        slots = [(place, sample) for place in range(len(rows)) for sample in range(self.samples)]
        prompts = [question_of(rows[place]) for place, _ in slots]
        completions = self.model.complete(prompts, self.decoding, [(self.train.seed, step, *slot) for slot in slots])
        attempts = attempts_of([(examples[place], rows[place]) for place, _ in slots], completions)
        scores = named_scores(*self.rewards.score(attempts))
        rollouts = [
            _rollout(
                place * self.samples + sample, made, score - self.loss.unfinished_penalty * (not made.sample.ended)
            )
            for (place, sample), made, score in zip(slots, completions, scores["reward"], strict=True)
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

    def _measure_kl(self, rollouts: list[Rollout]) -> dict[str, float]:
        if self.reference is None:
            return {"kl": math.nan}
        self.read_into(rollouts, "reference", partial(self.reference, temperature=self.decoding.temperature))
        return {
            "kl": _mean([float((r.logprobs - r.reference).sum()) for r in rollouts]),
            "kl_coefficient": self.kl,
        }

    def _policy_loss(self, rollouts: list[Rollout]) -> dict[str, Tensor]:
        loss, sequences = self.loss, [rollout.sequence for rollout in rollouts]
        output = self.model.head.log_probabilities(sequences, self.decoding.temperature, entropy=bool(loss.entropy))
        logprobs, weights = output[..., 0], self.weights(rollouts)
        # A single update is made by the very policy that sampled, so its ratio is exactly 1.
        once = self.passes == self.train.minibatches == 1
        log_ratio = logprobs - (logprobs.detach() if once else self.stacked(rollouts, "logprobs"))
        token_ratio = ratio = log_ratio.exp()
        if loss.ratio == "sequence":
            # The sequence's value, with each token's own gradient, so that advantages may differ by token.
            mean = log_ratio.sum(1, keepdim=True) / (weights > 0).sum(1, keepdim=True)
            ratio = (mean.detach() + log_ratio - log_ratio.detach()).exp()
        advantages = self.stacked(rollouts, "advantages")
        losses, clipped = clipped_policy_loss(ratio, advantages, loss.clip, loss.clip_high or loss.clip, loss.dual_clip)
        if self.kl_in_loss and self.kl:
            estimate = kl_estimate(logprobs - self.stacked(rollouts, "reference"), str(loss.kl_estimator))
            losses = losses + self.kl * token_ratio * estimate
        if loss.entropy:
            losses = losses - loss.entropy * output[..., 1]
        return {"loss": (losses * weights).sum(), "clip_fraction": (clipped * weights).sum()}

    def _count(self, rollout: Rollout) -> int:
        return {"token": len(rollout), "sequence": 1, "constant": self.decoding.max_new_tokens}[self.loss.aggregate]


def _rollout(number: int, completion: Completion, score: float) -> Rollout:
    ids = (*completion.prompt.ids, *completion.sample.ids)
    sequence = predicting(ids, range(len(completion.prompt), len(ids)))
    return Rollout(number, sequence, score, torch.tensor(completion.sample.uncut_logprobs))


def _mean(values: Sequence[float | None]) -> float:
    given = [value for value in values if value is not None]
    return sum(given) / len(given) if given else math.nan
