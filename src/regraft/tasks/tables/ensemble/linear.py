"""Ridge and logistic regression. All folds are solved at once, down a path of penalties."""

import math

import numpy as np
import torch
from torch import Tensor

from regraft.tasks.tables.ensemble.design import Design, Tensors
from regraft.tasks.tables.ensemble.member import Job, Member

PENALTIES = [10 ** (power / 2) for power in range(4, -4, -1)]
ROUNDS, ITERATIONS = 4, 12  # For each penalty.
# Beside a text's n-grams, which are 1 long. The smaller a part, the more the one penalty holds it back.
NUMBERS, PIECES, VECTORS = 0.5, 0.4, 0.7


class PlainLinear(Member):
    """On the columns as they are, and on TF-IDF."""

    effort = 1.0

    @staticmethod
    def dense(design: Design) -> list[Tensor]:
        return [NUMBERS * design.numbers]

    @classmethod
    def _with_ones(cls, design: Design) -> Tensor:
        return torch.cat([torch.ones(len(design.numbers), 1), *cls.dense(design)], 1)

    @classmethod
    def fit(cls, design: Design, base: Tensor, job: Job) -> Tensors:
        dense, width = cls._with_ones(design), job.target.width
        weights = torch.zeros(dense.shape[1] + design.counts.shape[1], job.count * width)
        weights[0] = job.target.start().repeat(job.count)
        best, least = weights, math.inf
        for penalty in PENALTIES:
            weights = _solve(dense, design, weights, penalty, job)
            each = _product(dense, design, weights).view(-1, job.count, width)
            loss = job.loss(each[torch.arange(len(each)), job.folds.clamp(min=0)])
            is_level = penalty <= 1 and loss > 0.9995 * least
            if loss > least * (1 + 0.002 * (penalty > 1)):
                break
            best, least = (weights, loss) if loss < least else (best, least)
            if is_level or job.is_overdue:
                break
        return {"weights": best.view(-1, job.count, width).transpose(0, 1).contiguous()}

    def outputs(self, fold: int, design: Design, base: Tensor) -> Tensor:
        return _product(self._with_ones(design), design, self.tensors["weights"][fold])


class Linear(PlainLinear):
    """Also on the backbones' vectors, and with a bent line for each number."""

    effort = 1.5

    @staticmethod
    def dense(design: Design) -> list[Tensor]:
        return [NUMBERS * design.numbers, PIECES * design.pieces, VECTORS * design.vectors]


def _product(dense: Tensor, design: Design, weights: Tensor) -> Tensor:
    size = dense.shape[1]
    return dense @ weights[:size] + torch.from_numpy(design.counts @ weights[size:].numpy())


def _solve(dense: Tensor, design: Design, start: Tensor, penalty: float, job: Job) -> Tensor:
    """[features, folds x width]. The first feature is the intercept, and has no penalty."""
    squares = torch.cat([dense.square().sum(0), torch.from_numpy(np.asarray(design.counts.power(2).sum(0)))])
    scale = (squares / 2 + penalty).rsqrt()[:, None]  # A number and a rare word differ a thousandfold in curvature.
    free = (start / scale).requires_grad_()
    solver = torch.optim.LBFGS([free], max_iter=ITERATIONS, history_size=6, line_search_fn="strong_wolfe")
    times = job.gold[0].numel()  # The loss of several labels or numbers is their mean.

    def objective() -> float:
        weights = free.detach() * scale
        outputs = _product(dense, design, weights).requires_grad_()
        losses = job.losses(outputs.view(len(dense), job.count, -1).transpose(0, 1))
        [slopes] = torch.autograd.grad(loss := times * (losses * job.trained).sum(dtype=torch.float64), outputs)
        weights[0] = 0
        gradient = torch.cat([dense.T @ slopes, torch.from_numpy(design.counts.T @ slopes.numpy())])
        free.grad = gradient.add_(weights, alpha=penalty).mul_(scale)
        return float(loss.detach()) + penalty / 2 * float(weights.square().sum())

    before = math.inf
    for _ in range(ROUNDS):
        at_its_start = solver.step(objective)
        if job.is_overdue or at_its_start > before * (1 - 1e-3):
            break
        before = at_its_start
    return free.detach() * scale
