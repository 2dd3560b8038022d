"""Dense layers, made an ensemble as in TabM (Gorishniy et al., 2025).

Within a fold, several heads share the layers, and each scales the inputs in its own way. Folds share nothing, and are
trained side by side.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from regraft.tasks.tables.ensemble.design import Design, Tensors
from regraft.tasks.tables.ensemble.member import Job, Member

HEADS, WIDTH, PROJECTED = 4, 96, 32
DROPOUT, VECTORS_DROPOUT = 0.1, 0.3
LEARNING_RATE, WEIGHT_DECAY, AVERAGING = 1e-2, 0.05, 0.05
STEPS_IN_AN_EPOCH, MOST_EPOCHS, PATIENCE = 20, 150, 10


class Network(Member):
    effort = 4

    @classmethod
    def fit(cls, design: Design, base: Tensor, job: Job) -> Tensors:
        inputs, vectors = _inputs(design), design.vectors
        weights = _fresh(job.count, inputs.shape[1], vectors.shape[1], job.target.start())
        optimizer = torch.optim.AdamW(weights.values(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
        mean = cls({name: own.detach().clone() for name, own in weights.items()})  # Over the last steps.
        best, least, stale = {name: own.clone() for name, own in mean.tensors.items()}, math.inf, 0
        for _ in range(MOST_EPOCHS):
            for rows in torch.randperm(len(inputs)).split(min(max(len(inputs) // STEPS_IN_AN_EPOCH, 16), 256)):
                outputs = _forward(weights, inputs[rows], vectors[rows], training=True)
                (job.losses(outputs, rows).mean(1) * job.trained[:, rows]).mean(1).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                for name, own in weights.items():
                    mean.tensors[name].lerp_(own.detach(), AVERAGING)
                if job.is_overdue:
                    break
            loss = job.loss(job.out_of_fold(lambda fold, rows: mean._of(fold, inputs[rows], vectors[rows])))
            stale = 0 if loss < least * (1 - 1e-3) else stale + 1
            if loss < least:
                best, least = {name: own.clone() for name, own in mean.tensors.items()}, loss
            if stale >= (3 if loss > 1.03 * least else PATIENCE) or job.is_overdue:
                break
        return best

    def outputs(self, fold: int, design: Design, base: Tensor) -> Tensor:
        return self._of(fold, _inputs(design), design.vectors)

    def _of(self, fold: int, inputs: Tensor, vectors: Tensor) -> Tensor:
        own = {name: weight[fold : fold + 1] for name, weight in self.tensors.items()}
        return _forward(own, inputs, vectors, training=False)[0].mean(0)


def _inputs(design: Design) -> Tensor:
    return torch.cat([3 * torch.tanh(design.numbers / 3), design.pieces, design.frequent], 1)


def _fresh(folds: int, inputs: int, vectors: int, start: Tensor) -> Tensors:
    def matrix(rows: int, columns: int) -> Tensor:
        return (2 * torch.rand(folds, rows, columns) - 1) / math.sqrt(rows)

    projected = PROJECTED * bool(vectors)
    weights = {
        "projection": 0.3 * torch.randn(folds, vectors, projected),
        "scales": torch.randn(folds, inputs + projected, HEADS, 1),
        "first": matrix(inputs + projected, WIDTH),
        "first_bias": 0.1 * torch.randn(folds, 1, HEADS * WIDTH),
        "second": matrix(WIDTH, WIDTH),
        "second_bias": torch.zeros(folds, 1, WIDTH),
        "heads": torch.zeros(folds, HEADS, WIDTH, start.numel()),
        "bias": start.flatten().repeat(folds, 1, 1, 1),
    }
    return {name: own.requires_grad_() for name, own in weights.items()}


def _forward(weights: Tensors, inputs: Tensor, vectors: Tensor, training: bool) -> Tensor:
    """[folds, heads, rows, width]."""

    def active(hidden: Tensor) -> Tensor:
        if not training:
            return hidden.relu_()
        return hidden.relu_() * functional.dropout(torch.ones_like(hidden[0]), DROPOUT)  # One mask serves all folds.

    folds, rows = len(weights["first"]), len(inputs)
    projected = functional.dropout(vectors, VECTORS_DROPOUT, training) @ weights["projection"]
    joined = torch.cat([inputs.expand(folds, -1, -1), projected], 2)
    first = (weights["scales"] * weights["first"][:, :, None]).flatten(2)
    hidden = active(torch.baddbmm(weights["first_bias"], joined, first)).view(folds, rows * HEADS, WIDTH)
    hidden = active(torch.baddbmm(weights["second_bias"], hidden, weights["second"])).view(folds, rows, HEADS, WIDTH)
    return torch.einsum("frhw,fhwo->fhro", hidden, weights["heads"]) + weights["bias"]
