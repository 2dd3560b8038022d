"""`task=distill`: the policy learns a teacher's whole distribution, on its own samples or on the data's replies."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from regraft.core.errors import SettingsError
from regraft.core.progress import track
from regraft.core.tokens import Tokens
from regraft.data.shapes.prompts import PromptDataSettings, policy_shapes, sampling_prompt
from regraft.data.shapes.reader import Examples, read_examples
from regraft.data.store import chunks
from regraft.engine.logits.logprobs import map_reads, vocab_logprobs
from regraft.evaluation import plots as pictures
from regraft.evaluation.result import Evaluation, Evaluator
from regraft.evaluation.statistics import divide
from regraft.generation.policy import Policy, prompt_seeds
from regraft.generation.remote import ServerSettings
from regraft.rollouts.agent import Agent, AgentSettings, Prompt, Seed
from regraft.rollouts.tools import WithTools
from regraft.rollouts.trajectories import SAMPLES_LOGGED, trajectory_metrics
from regraft.tasks.dialogue.evaluation import mean_of
from regraft.tasks.dialogue.policy_task import AgentTask, PolicyRecipe, usable_held_out
from regraft.training.loss import LossSettings, UserLoss
from regraft.training.objective import Objective, PreviewItem, Stream, Update, summed_update
from regraft.training.task import NO_DROPOUT

Divergence = Callable[[Tensor, Tensor], Tensor]  # Of the student's and the teacher's log-probabilities, to [tokens, n].


class DistillLoss(LossSettings):
    teacher: str | None = Field(None, description="A language model that has the student's tokens. Required.")
    on_policy: float = Field(1.0, ge=0, le=1, description="The share of rows on which the student writes the reply.")
    beta: float = Field(
        1.0, ge=0, le=1, description="0 is the forward KL and 1 the reverse. Between is Jensen-Shannon."
    )
    temperature: PositiveFloat = Field(1.0, description="Of both distributions, in the loss.")

    def replaced_by_function(self) -> list[str]:
        return ["beta"]

    def resolve(self, data: Examples, recipe: Any) -> Self:
        if self.teacher is None:
            raise SettingsError("loss.teacher is required: the model whose distribution is learned.")
        if self.on_policy and not (recipe.environment or all(map(sampling_prompt, data))):
            raise SettingsError(
                "These rows have no prompt to sample from. To learn on their text, set loss.on_policy=0."
            )
        if self.on_policy < 1 and any(row.completion is None for row in data):
            raise SettingsError("loss.on_policy below 1 needs a reply in every row. Give them, or leave it at 1.")
        return self


class DistillRollout(ServerSettings, AgentSettings):
    samples: PositiveInt = Field(1, description="Completions of each prompt.")
    temperature: PositiveFloat = Field(1.0, description="In sampling.")


class DistillRecipe(WithTools, PolicyRecipe):
    data: PromptDataSettings
    loss: DistillLoss = DistillLoss()
    rollout: DistillRollout = DistillRollout()


class DistillTask(AgentTask):
    recipe_type = DistillRecipe
    loss_name = "the divergence from the teacher"
    defaults = NO_DROPOUT

    @classmethod
    def read(cls, source: Any, settings: Any, split: str, bare: bool = False, taken: Sequence[str] = ()) -> Examples:
        return read_examples(source, policy_shapes(settings, None, bare, taken if bare else None), settings, split)

    def stream(self, data: Examples, loss: DistillLoss) -> Stream:
        if not loss.on_policy and (self.agent.is_multi_turn or self.recipe.rollout != DistillRollout()):
            raise SettingsError("rollout.*, tools and environment have no effect with loss.on_policy=0.")
        teacher, function = (
            self.reference_of(loss.teacher, "loss.teacher"),
            self.user_loss(loss, ("student", "teacher")),
        )
        objective = DistillObjective(self.agent, teacher, loss, function, self.recipe)
        return Stream(self.prompts(data, loss.on_policy < 1) if loss.on_policy else self.answers(data), objective)

    def evaluator(self, data: Examples, loss: DistillLoss) -> Evaluator:
        self.agent.check(data, self.recipe.data.unused)
        teacher, seed = self.reference_of(loss.teacher, "loss.teacher"), self.recipe.train.seed
        sampling = self.agent if any(row.completion is None for row in data) else None
        data = usable_held_out(self.model, data, self.recipe.data.bad_rows, sampling, answers=True)
        trained = loss_of(loss, self.user_loss(loss, ("student", "teacher")))
        return partial(evaluate_divergence, data=data, agent=self.agent, teacher=teacher, seed=seed, trained=trained)


class DistillObjective(Objective):
    def __init__(
        self, agent: Agent, teacher: Policy, loss: DistillLoss, function: UserLoss | None, recipe: Any
    ) -> None:
        self.agent, self.model, self.teacher, self.loss, self.function = agent, agent.policy, teacher, loss, function
        self.seed, self.samples = recipe.train.seed, recipe.rollout.samples
        self.looks_ahead = recipe.rollout.ahead

    def preview(self, example: Any) -> list[PreviewItem]:
        if self.loss.on_policy:
            return self.agent.preview(example)
        return [("text", sequence, self.model.backbone.tokenizer) for sequence in example]

    def updates(self, batch: list[Any], step: int) -> list[Update]:
        """An example is a `Prompt`, or where nothing is sampled, the sequences of an answer."""
        if self.loss.on_policy:
            prompts, seeds, answered = self._divided(batch, step)
            made = self.agent.sample(prompts, seeds) if prompts else []
            given = [_answer(self.model, example) for example in answered]
        else:
            made, given = [], list(map(self.model.count_truncated, batch))
        examples = [own for own in (*(own.sequences for own in made), *given) if own]
        tokens = sum(len(sequence.labels) for example in examples for sequence in example)
        figures = {name: mean_of(values) or 0.0 for name, values in trajectory_metrics(made).items()} if made else {}
        samples = [own.as_record() for own in made[:: self.samples][:SAMPLES_LOGGED]]
        return [
            summed_update(self.model.engine, examples, examples, self._sums, tokens)._replace(
                figures=figures, samples=samples
            )
        ]

    def prepare(self, batch: list[Prompt], step: int) -> None:
        self.agent.start_early(*self._divided(batch, step)[:2])

    def close(self) -> None:
        self.agent.close()

    def _divided(self, batch: list[Prompt], step: int) -> tuple[list[Prompt], list[Seed], list[Prompt]]:
        """The prompts to sample and their seeds, and the rows whose own replies are used."""
        is_own = np.random.default_rng([self.seed, step]).random(len(batch)) < self.loss.on_policy
        seeds: list[Seed] = [
            (self.seed, step, i, n) for i in np.flatnonzero(is_own).tolist() for n in range(self.samples)
        ]
        return [batch[seed[2]] for seed in seeds], seeds, [batch[place] for place in np.flatnonzero(~is_own)]

    def _sums(self, examples: list[list[Tokens]]) -> dict[str, Tensor]:
        divergence = loss_of(self.loss, self.function)
        return {"loss": divergences(self.model, self.teacher, [*chain(*examples)], divergence).sum()}


def loss_of(loss: DistillLoss, function: UserLoss | None) -> Divergence:
    def divergence(*both: Tensor) -> Tensor:
        student, teacher = both if loss.temperature == 1 else (vocab_logprobs(own, loss.temperature) for own in both)
        if function is None:
            return jensen_shannon(student, teacher, loss.beta)[:, None]
        return function.call_checked([len(student)], "a loss for each token", student=student, teacher=teacher)[:, None]

    return divergence


def jensen_shannon(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """GKD's generalized one (Agarwal et al., 2024), of log-probabilities: [tokens, vocabulary], to [tokens]."""
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(student + math.log(1 - beta), teacher + math.log(beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def divergences(student: Policy, teacher: Policy, sequences: Sequence[Tokens], divergence: Divergence) -> Tensor:
    """[sequences, most reads, n]. The teacher's states are kept, and both models' logits are made a chunk at a time."""
    with torch.no_grad():
        read = map_reads(teacher.engine, sequences, lambda states, _: states)
    # Models of one family pad their output layers to different sizes, with rows that are no tokens.
    size = min(student.engine.trunk.vocab_size, teacher.engine.trunk.vocab_size)

    def map_logits(logits: Tensor, states: Tensor) -> Tensor:
        with torch.no_grad():
            taught = teacher.head.logits(states)[:, :size].log_softmax(-1)
        return divergence(logits[:, :size].log_softmax(-1), taught)

    states = {own: row[: len(own.reads)] for own, row in zip(sequences, read, strict=True)}
    return student.head.map_logits(sequences, map_logits, states)


def evaluate_divergence(
    model: Policy, data: Examples, agent: Agent, teacher: Policy, seed: int, trained: Divergence | None = None
) -> Evaluation:
    """Means over tokens: of each row's reply, or of a sample where it has none."""
    names = [*["loss"] * bool(trained), "kl", "reverse_kl"]

    def each(student: Tensor, taught: Tensor) -> Tensor:
        kls = torch.stack([_kl(taught, student), _kl(student, taught)], 1)
        return torch.cat([trained(student, taught), kls], 1) if trained else kls

    seeds, sums, tokens = (
        prompt_seeds(map(sampling_prompt, data), seed),
        np.zeros((len(data), len(names))),
        np.zeros(len(data)),
    )
    with model.inference(), track("Evaluating", len(data)) as advance:
        for rows in chunks(enumerate(data), 32):
            asked = [row for row in rows if row[1].completion is None]
            made = agent.sample(asked, [seeds[place] for place, _ in asked]) if asked else []
            encoded = {row[0]: _answer(model, row) for row in rows if row[1].completion is not None}
            encoded |= {own.row - 1: own.sequences for own in made}
            if sequences := [*chain(*encoded.values())]:
                owners = [place for place, own in encoded.items() for _ in own]
                np.add.at(sums, owners, divergences(model, teacher, sequences, each).sum(1).tolist())
                np.add.at(tokens, owners, [len(sequence.labels) for sequence in sequences])
            advance(len(rows), "")
    results = [
        {n: float(s / count) if count else None for n, s in zip(names, own, strict=True)}
        for own, count in zip(sums, tokens, strict=True)
    ]
    return Evaluation(
        len(data),
        lambda counts: {name: divide(counts @ sums[:, i], counts @ tokens) for i, name in enumerate(names)},
        lambda i: {"prompt": data[i].prompt, "completion": data[i].completion},
        results.__getitem__,
        [own["kl"] for own in results],
        [pictures.histogram("Held-out rows by their KL", "mean KL for a token", (own["kl"] for own in results))],
    )


def _kl(first: Tensor, second: Tensor) -> Tensor:
    # A model may rule a token out with minus infinity.
    return (first.exp() * (first.clamp(min=-1e4) - second.clamp(min=-1e4))).sum(-1)


def _answer(model: Policy, example: Prompt) -> list[Tokens]:
    return model.count_truncated(model.dialogues.answer(example[1].prompt, example[1].completion or ""))
