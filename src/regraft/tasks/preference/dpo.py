"""`task=dpo`: the policy raises the preferred answer's likelihood against the other's."""

from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from regraft.core.settings import with_groups
from regraft.core.tokens import Tokens
from regraft.data.settings import ChatDataSettings
from regraft.data.shapes.preferences import Preference
from regraft.data.shapes.reader import Examples
from regraft.data.store import Store, tracked_chunks
from regraft.engine.devices import to_device
from regraft.evaluation.result import Evaluation, Evaluator
from regraft.generation.policy import Policy
from regraft.tasks.dialogue.pairs import Pair, encode_preferences, evaluate_pairs, preview_pair
from regraft.tasks.dialogue.sample_evaluation import SampleEvaluationRecipe
from regraft.tasks.preference.losses import DpoLoss
from regraft.tasks.preference.task import PreferenceTask
from regraft.training.loss import LossSettings, UserLoss
from regraft.training.objective import Objective, PreviewItem, Stream, Update, summed_update

# What a user's loss is given, and what else it may ask for.
ARGUMENTS = ("chosen", "rejected", "reference_chosen", "reference_rejected")
LENGTHS = ("chosen_lengths", "rejected_lengths")


class DpoTask(PreferenceTask):
    recipe_type = with_groups(SampleEvaluationRecipe, data=ChatDataSettings, loss=DpoLoss)

    def stream(self, data: Examples, loss: DpoLoss) -> Stream:
        # The model card records the reference and the loss, so that `eval` can compute the run's metrics later.
        source = self.reference_of(loss.reference, data).source if loss.reference else self.model.source
        origin = {"name": source.name, "revision": source.revision, "fingerprint": source.fingerprint}
        self.card = self.card or {"reference": origin, "loss": loss.model_dump(exclude={*LossSettings.model_fields})}
        objective = self._objective(data, loss)
        self.dropped += len(data) - len(objective.pairs)
        return Stream(objective.pairs, objective)

    def evaluator(self, data: Examples, loss: DpoLoss) -> Evaluator:
        return self.with_samples(partial(self._objective(data, loss).evaluate, data), self.prompts_of(data))

    def _objective(self, data: Examples, loss: DpoLoss) -> "DpoObjective":
        pairs = policy_pairs(self.model, data, self.recipe.data.bad_rows)
        reference = self.reference_of(loss.reference, data) if loss.has_reference else None
        return DpoObjective(self.model, reference, pairs, loss, self.user_loss(loss, ARGUMENTS, LENGTHS))


def policy_pairs(model: Policy, data: Examples, bad_rows: str) -> Store[Pair]:
    def encode(rows: list[Preference]) -> list[list[list[Tokens]]]:
        return [model.dialogues.answers(row.prompt, row.chosen, row.rejected) for row in rows]

    return encode_preferences(data, encode, bad_rows)


class DpoObjective(Objective):
    def __init__(
        self, model: Policy, reference: Policy | None, pairs: Store[Pair], loss: DpoLoss, function: UserLoss | None
    ) -> None:
        self.model, self.reference, self.pairs, self.loss, self.function = model, reference, pairs, loss, function
        # By row, as [chosen, rejected]. They are checkpointed, since their rounding depends on the batch.
        self._ref_logprobs: dict[str, list[float]] = {}

    def preview(self, example: Pair) -> list[PreviewItem]:
        return preview_pair(example, self.model.backbone.tokenizer)

    def updates(self, batch: list[Pair], step: int) -> list[Update]:
        self._cache_ref_logprobs(batch)
        chosen_length = fmean(pair.lengths[0] for pair in batch)

        def sums(pairs: list[Pair]) -> dict[str, Tensor]:
            return {name: values.sum() for name, values in self._loss_and_metrics(pairs, chosen_length).items()}

        return [summed_update(self.model.engine, batch, [pair.sequences for pair in batch], sums, len(batch))]

    def evaluate(self, data: Examples, model: Policy) -> Evaluation:
        results: dict[int, dict[str, float]] = {}
        chosen_length = fmean(pair.lengths[0] for pair in self.pairs)
        with model.inference():
            for batch in tracked_chunks("Evaluating", self.pairs, len(self.pairs), 32):
                self._cache_ref_logprobs(batch)
                metrics = self._loss_and_metrics(batch, chosen_length)
                columns = {name: metrics[name].tolist() for name in ("loss", "accuracy", "margin")}
                results |= {pair.row: {name: columns[name][i] for name in columns} for i, pair in enumerate(batch)}
        return evaluate_pairs(data, results)

    def state(self) -> dict[str, Any]:
        return {"rows": self._ref_logprobs}

    def restore(self, state: dict[str, Any]) -> None:
        self._ref_logprobs = state.get("rows") or {}
        for key, logprobs in state.get("reference", {}).items():  # Format 1 kept them by the pair's index.
            if key.startswith("train/"):
                self._ref_logprobs[str(self.pairs[int(key.removeprefix("train/"))].row)] = logprobs

    @torch.no_grad()
    def _cache_ref_logprobs(self, pairs: list[Pair]) -> None:
        new = [pair for pair in pairs if str(pair.row) not in self._ref_logprobs]
        if new and self.reference is not None:
            for pair, logprobs in zip(new, _logprobs(self.reference, new).tolist(), strict=True):
                self._ref_logprobs[str(pair.row)] = logprobs

    def _loss_and_metrics(self, pairs: list[Pair], chosen_length: float) -> dict[str, Tensor]:
        """Each pair's loss and metrics. `chosen_length`, the batch's mean, makes the SFT term a mean over tokens."""
        logprobs = _logprobs(self.model, pairs)
        ref_logprobs = to_device([self._ref_logprobs.get(str(pair.row), [0.0, 0.0]) for pair in pairs], logprobs.device)
        lengths = to_device([pair.lengths for pair in pairs], logprobs.device)
        log_ratios = self.loss.log_ratios(logprobs, ref_logprobs, lengths)
        difference = log_ratios[:, 0] - log_ratios[:, 1]
        if self.function:
            columns = (both[:, side].clone() for both in (logprobs, ref_logprobs, lengths) for side in (0, 1))
            arguments = dict(zip((*ARGUMENTS, *LENGTHS), columns, strict=True))
            losses = self.function.call_checked([len(pairs)], "a loss for each pair", **arguments)
        else:
            losses = self.loss.losses(log_ratios)
        chosen_rewards, rejected_rewards = (self.loss.beta * log_ratios).unbind(1)
        return {
            "loss": losses - self.loss.sft_weight * logprobs[:, 0] / chosen_length,
            "accuracy": (difference > 0).long(),
            "margin": self.loss.beta * difference,
            "chosen_reward": chosen_rewards,
            "rejected_reward": rejected_rewards,
        }


def _logprobs(model: Policy, pairs: list[Pair]) -> Tensor:
    """[pairs, 2]: the summed logprobs of the chosen and the rejected answer."""
    # A lone pair of long chats may exceed the token budget, so that its turns share one prefix tree.
    with model.engine.raised_budget(model.dialogues.window if len(pairs) == 1 and len(pairs[0].sequences) > 2 else 0):
        return model.log_likelihoods([model.count_truncated(side) for pair in pairs for side in pair.sides]).view(-1, 2)
