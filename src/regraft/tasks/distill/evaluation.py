"""Evaluates a student by its divergence from a teacher."""

from functools import partial

import torch
from torch import Tensor

from regraft.core.tokens import Tokens
from regraft.data.shapes.prompts import sampling_prompt
from regraft.data.shapes.reader import Examples
from regraft.evaluation.result import Evaluation
from regraft.generation.policy import Policy, prompt_seeds
from regraft.rollouts.agent import Agent, Prompt
from regraft.tasks.dialogue.evaluation import encode_answers, evaluate_tokens
from regraft.tasks.distill.losses import Divergence, divergences, kl_divergence


def evaluate_divergence(
    model: Policy, data: Examples, agent: Agent, teacher: Policy, seed: int, loss: Divergence | None = None
) -> Evaluation:
    """Average the divergence over the tokens of each row's completion, or of a sample if the row has none."""
    seeds = prompt_seeds(map(sampling_prompt, data), seed)

    def encode(rows: list[Prompt]) -> dict[int, list[Tokens]]:
        prompts = [(index, row) for index, row in rows if row.completion is None]
        trajectories = agent.sample(prompts, [seeds[index] for index, _ in prompts]) if prompts else []
        return encode_answers(model, rows) | {trajectory.row - 1: trajectory.sequences for trajectory in trajectories}

    def loss_and_kls(student: Tensor, teacher: Tensor) -> Tensor:
        kls = torch.stack([kl_divergence(teacher, student), kl_divergence(student, teacher)], 1)
        return torch.cat([loss(student, teacher), kls], 1) if loss else kls

    names = ["loss", "kl", "reverse_kl"] if loss else ["kl", "reverse_kl"]
    score = partial(divergences, model, teacher, divergence=loss_and_kls)
    return evaluate_tokens(model, data, names, 32, encode, score, ranked_by="KL")[0]
