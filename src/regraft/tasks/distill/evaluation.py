"""Evaluates a student by its divergence from a teacher."""

from functools import partial

import torch
from torch import Tensor

from regraft.core.tokens import Tokens
from regraft.data.shapes.prompts import sampling_prompt
from regraft.data.shapes.reader import Examples
from regraft.evaluation.plots import histogram
from regraft.evaluation.result import Evaluation
from regraft.generation.policy import Policy, prompt_seeds
from regraft.rollouts.agent import Agent, Prompt
from regraft.tasks.dialogue.evaluation import encode_answers, token_means
from regraft.tasks.distill.losses import Divergence, divergences, kl_divergence


def evaluate_divergence(
    model: Policy, data: Examples, agent: Agent, teacher: Policy, seed: int, loss: Divergence | None = None
) -> Evaluation:
    """Means over the tokens of each row's completion, or of a sample where the row has none."""
    seeds = prompt_seeds(map(sampling_prompt, data), seed)

    def encode(rows: list[Prompt]) -> dict[int, list[Tokens]]:
        prompts = [(index, row) for index, row in rows if row.completion is None]
        trajectories = agent.sample(prompts, [seeds[index] for index, _ in prompts]) if prompts else []
        return encode_answers(model, rows) | {trajectory.row - 1: trajectory.sequences for trajectory in trajectories}

    def of_logprobs(student: Tensor, teacher: Tensor) -> Tensor:
        kls = torch.stack([kl_divergence(teacher, student), kl_divergence(student, teacher)], 1)
        return torch.cat([loss(student, teacher), kls], 1) if loss else kls

    names = ["loss", "kl", "reverse_kl"] if loss else ["kl", "reverse_kl"]
    score = partial(divergences, model, teacher, divergence=of_logprobs)
    measure, results, _ = token_means(model, data, names, 32, encode, score)
    kls = [result["kl"] for result in results]
    return Evaluation(
        len(data),
        measure,
        lambda i: {"prompt": data[i].prompt, "completion": data[i].completion},
        results.__getitem__,
        kls,
        [histogram("Held-out rows by their KL", "mean KL for a token", kls)],
    )
