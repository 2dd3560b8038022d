"""`task=kto`: the policy learns from single answers that are labelled good or bad (Ethayarajh et al., 2024)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from regraft.core.settings import with_groups
from regraft.core.tokens import Tokens
from regraft.data.settings import ChatDataSettings
from regraft.data.shapes.prompts import PromptRow, prompt_row, sampling_prompt
from regraft.data.shapes.reader import Examples, Shape
from regraft.data.shapes.references import REFERENCES
from regraft.data.store import Store, indices_by_key, text_hash, tracked_chunks
from regraft.engine.devices import to_device
from regraft.evaluation.plots import histogram
from regraft.evaluation.result import Evaluation, Evaluator, evaluation_of_means
from regraft.generation.policy import Policy
from regraft.tasks.dialogue.examples import usable_rows
from regraft.tasks.dialogue.sample_evaluation import SampleEvaluationRecipe
from regraft.tasks.preference.kto_rows import KtoRow, kto_rows, kto_shapes
from regraft.tasks.preference.losses import KtoLoss
from regraft.tasks.preference.task import PreferenceTask, WithPrompts
from regraft.training.loss import UserLoss
from regraft.training.objective import Objective, PreviewItem, Stream, Update, summed_update


class KtoTask(PreferenceTask):
    recipe_type = with_groups(SampleEvaluationRecipe, data=ChatDataSettings, loss=KtoLoss)
    loss_name = "kto"

    @classmethod
    def shapes(cls, chat: bool) -> list[Shape]:
        return kto_shapes(chat)

    def stream(self, data: Examples, loss: KtoLoss) -> Stream:
        objective, _ = self._objective(data, loss)
        self.dropped += sum(1 for _ in kto_rows(data)) - len(objective.rows)
        return Stream(objective.rows, objective)

    def evaluator(self, data: Examples, loss: KtoLoss) -> Evaluator:
        objective, usable = self._objective(data, loss)
        if not isinstance(data, WithPrompts):
            return objective.evaluate
        # Each prompt is answered once, and all of its good answers are its references.
        origins = [index for index, row in enumerate(data) for _ in kto_rows([row])]
        prompts = data.prompts.take(origins[index] for index in usable)
        groups = list(indices_by_key(text_hash(repr(sampling_prompt(row))) for row in prompts).values())

        def merged(group: list[int]) -> PromptRow:
            rows = [prompts[index] for index in group]
            row = next((row for row in rows if row.columns[REFERENCES]), rows[0])
            references = dict.fromkeys(text for row in rows for text in row.columns[REFERENCES])
            return row._replace(columns=row.columns | {REFERENCES: list(references)})

        distinct = replace(self.prompts_of(data), rows=Store(map(merged, groups), PromptRow))
        return self.with_samples(objective.evaluate, distinct, [group[0] for group in groups])

    def _objective(self, data: Examples, loss: KtoLoss) -> tuple["KtoObjective", Sequence[int]]:
        """Also returns which of the data's answers it has."""
        function = self.user_loss(loss, ("logprobs", "reference", "labels"), ("kl",))
        rows = Store(kto_rows(data), KtoRow)
        usable = usable_rows(self.model.dialogues, rows, partial(_encode, self.model), self.recipe.data.bad_rows)
        reference = self.reference_of(loss.reference, data)
        return KtoObjective(self.model, reference, rows.take(usable), loss, function), usable


class KtoObjective(Objective):
    def __init__(
        self, model: Policy, reference: Policy, rows: Store[KtoRow], loss: KtoLoss, function: UserLoss | None
    ) -> None:
        self.model, self.reference, self.rows, self.loss, self.function = model, reference, rows, loss, function
        self._prompt_hashes = np.array([text_hash(repr(row.prompt)) for row in rows], np.uint64)

    def preview(self, example: KtoRow) -> list[PreviewItem]:
        name = "desirable" if example.label else "undesirable"
        return [(name, sequence, self.model.backbone.tokenizer) for sequence in _encode(self.model, example)]

    def updates(self, batch: list[KtoRow], step: int) -> list[Update]:
        answers = [self.model.count_truncated(_encode(self.model, row)) for row in batch]
        ref_logprobs, kl_estimates = self._ref_logprobs_and_kl(batch, answers)
        kl, labels = max(0.0, float(kl_estimates.mean())), to_device([row.label for row in batch], ref_logprobs.device)
        # [2, answers]. The loop divides sums by the batch size; with these weights, that gives each label's mean.
        by_label = torch.stack([labels, ~labels])
        label_weights = by_label / by_label.float().mean(1, keepdim=True)

        def sums(indices: list[int]) -> dict[str, Tensor]:
            logprobs = self.model.log_likelihoods([answers[i] for i in indices])
            rewards = self.loss.beta * (logprobs.detach() - ref_logprobs[indices])
            chosen, rejected = label_weights[:, indices] @ rewards
            totals = {"loss": self._losses(logprobs, ref_logprobs[indices], labels[indices], kl).sum()}
            if labels.any():
                totals["chosen_reward"] = chosen
            if not labels.all():
                totals["rejected_reward"] = rejected
            return totals

        update = summed_update(self.model.engine, range(len(batch)), answers, sums, len(batch))
        return [update._replace(figures={"kl": kl})]

    def evaluate(self, model: Policy) -> Evaluation:
        rows, outputs = self.rows, []
        with model.inference():
            for batch in tracked_chunks("Evaluating", rows, len(rows), 32):
                answers = [_encode(self.model, row) for row in batch]
                logprobs = model.log_likelihoods(answers)
                outputs.append(torch.stack([logprobs, *self._ref_logprobs_and_kl(batch, answers)]))
            logprobs, ref_logprobs, kl_estimates = torch.cat(outputs, 1)
            labels, kl = to_device([row.label for row in rows], logprobs.device), max(0.0, float(kl_estimates.mean()))
            losses = self._losses(logprobs, ref_logprobs, labels, kl).tolist()
        margins = self.loss.margins(logprobs, ref_logprobs, labels, kl).tolist()
        scores = [
            {"loss": loss, "accuracy": float(margin > 0), "margin": margin}
            for loss, margin in zip(losses, margins, strict=True)
        ]
        plot = histogram("Margins of the held-out answers", "towards the label", margins)
        return evaluation_of_means(scores, lambda i: rows[i]._asdict(), losses, plot)

    @torch.no_grad()
    def _ref_logprobs_and_kl(self, batch: list[KtoRow], answers: list[list[Tokens]]) -> tuple[Tensor, Tensor]:
        """Reference logprobs and the KL, both [answers]. The KL is estimated with other prompts' answers."""
        mismatched = []
        for index, row in enumerate(batch):
            if (other := self._row_with_another_prompt(batch, index)) is None:  # The data has only one prompt.
                ref_logprobs = self.reference.log_likelihoods(answers)
                return ref_logprobs, torch.zeros_like(ref_logprobs)
            prompt, completion, _ = prompt_row(row.prompt, other.completion, {"*": {}})
            mismatched.append(self.model.dialogues.answer(prompt, completion or ""))
        ref_logprobs, ref_mismatched = self.reference.log_likelihoods(answers + mismatched).chunk(2)
        return ref_logprobs, self.model.log_likelihoods(mismatched) - ref_mismatched

    def _row_with_another_prompt(self, batch: list[KtoRow], index: int) -> KtoRow | None:
        """The nearest row before `index` with another prompt: from the batch if it has one, else from all rows."""
        row = batch[index]
        for distance in range(1, len(batch)):
            if batch[index - distance].prompt != row.prompt:
                return batch[index - distance]
        others = np.flatnonzero(self._prompt_hashes != np.uint64(text_hash(repr(row.prompt))))
        # The draw is by a hash of this exact text, so that stored runs resume with the same rows.
        key = f"Judged(prompt={row.prompt!r}, completion={row.completion!r}, label={row.label!r})"
        return self.rows[int(others[text_hash(key) % len(others)])] if len(others) else None

    def _losses(self, logprobs: Tensor, ref_logprobs: Tensor, labels: Tensor, kl: float) -> Tensor:
        if self.function is None:
            return self.loss.losses(logprobs, ref_logprobs, labels, kl)
        arguments = {"logprobs": logprobs.clone(), "reference": ref_logprobs.clone(), "labels": labels.clone()}
        return self.function.call_checked([len(logprobs)], "a loss for each answer", **arguments, kl=kl)


def _encode(model: Policy, row: KtoRow) -> list[Tokens]:
    prompt, completion, _ = prompt_row(row.prompt, row.completion, {"*": {}})
    return model.dialogues.answers(prompt, completion or "")[0]
