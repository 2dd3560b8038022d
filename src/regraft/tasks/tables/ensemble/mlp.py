"""The `network` member: an MLP that is itself an ensemble, as in TabM (Gorishniy et al., 2025).

Within a fold, several heads share the layers, and each scales the inputs in its own way. Folds share nothing, and are
trained side by side in batched matmuls.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from regraft.tasks.tables.ensemble.inputs import MemberInputs, Tensors
from regraft.tasks.tables.ensemble.member import CrossValidation, Member

HEADS, WIDTH, PROJECTED_WIDTH = 4, 96, 32
DROPOUT, VECTORS_DROPOUT = 0.1, 0.3
LEARNING_RATE, WEIGHT_DECAY, EMA_RATE = 1e-2, 0.05, 0.05
STEPS_PER_EPOCH, MAX_EPOCHS, PATIENCE = 20, 150, 10


class Mlp(Member):
    time_share = 4

    @classmethod
    def fit(cls, inputs: MemberInputs, cv: CrossValidation) -> Tensors:
        dense, vectors = _dense(inputs), inputs.vectors
        weights = _initial_weights(cv.num_folds, dense.shape[1], vectors.shape[1], cv.target.prior_outputs())
        optimizer = torch.optim.AdamW(weights.values(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
        ema, best, best_loss, stale_epochs = _clone(weights), _clone(weights), math.inf, 0
        batch_size = min(max(len(dense) // STEPS_PER_EPOCH, 16), 256)
        for _ in range(MAX_EPOCHS):
            for rows in torch.randperm(len(dense)).split(batch_size):
                outputs = _forward(weights, dense[rows], vectors[rows], training=True)
                (cv.losses(outputs, rows).mean(1) * cv.train_weights[:, rows]).mean(1).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                for name, weight in weights.items():
                    ema[name].lerp_(weight.detach(), EMA_RATE)
                if cv.is_overdue:
                    break
            loss = cv.loss(cv.out_of_fold(lambda fold, rows: _predict(ema, fold, dense[rows], vectors[rows])))
            stale_epochs = 0 if loss < best_loss * (1 - 1e-3) else stale_epochs + 1
            if loss < best_loss:
                best, best_loss = _clone(ema), loss
            if stale_epochs >= (3 if loss > 1.03 * best_loss else PATIENCE) or cv.is_overdue:
                break
        return best

    def outputs(self, fold: int, inputs: MemberInputs) -> Tensor:
        return _predict(self.tensors, fold, _dense(inputs), inputs.vectors)


def _dense(inputs: MemberInputs) -> Tensor:
    return torch.cat([3 * torch.tanh(inputs.numbers / 3), inputs.ramps, inputs.frequent], 1)


def _clone(weights: Tensors) -> Tensors:
    return {name: weight.detach().clone() for name, weight in weights.items()}


def _initial_weights(folds: int, dense_width: int, vectors_width: int, bias: Tensor) -> Tensors:
    def matrix(rows: int, columns: int) -> Tensor:
        return (2 * torch.rand(folds, rows, columns) - 1) / math.sqrt(rows)

    projected_width = PROJECTED_WIDTH if vectors_width else 0
    weights = {
        "projection": 0.3 * torch.randn(folds, vectors_width, projected_width),
        "scales": torch.randn(folds, dense_width + projected_width, HEADS, 1),
        "first": matrix(dense_width + projected_width, WIDTH),
        "first_bias": 0.1 * torch.randn(folds, 1, HEADS * WIDTH),
        "second": matrix(WIDTH, WIDTH),
        "second_bias": torch.zeros(folds, 1, WIDTH),
        "heads": torch.zeros(folds, HEADS, WIDTH, bias.numel()),
        "bias": bias.flatten().repeat(folds, 1, 1, 1),
    }
    return {name: weight.requires_grad_() for name, weight in weights.items()}


def _predict(weights: Tensors, fold: int, dense: Tensor, vectors: Tensor) -> Tensor:
    """[rows, width]: the mean of one fold's heads."""
    fold_weights = {name: weight[fold : fold + 1] for name, weight in weights.items()}
    return _forward(fold_weights, dense, vectors, training=False)[0].mean(0)


def _forward(weights: Tensors, dense: Tensor, vectors: Tensor, training: bool) -> Tensor:
    """Every fold's and head's outputs, [folds, heads, rows, width]."""

    def activate(hidden: Tensor) -> Tensor:
        if not training:
            return hidden.relu_()
        return hidden.relu_() * functional.dropout(torch.ones_like(hidden[0]), DROPOUT)  # One mask serves all folds.

    folds, rows = len(weights["first"]), len(dense)
    projected = functional.dropout(vectors, VECTORS_DROPOUT, training) @ weights["projection"]
    hidden = torch.cat([dense.expand(folds, -1, -1), projected], 2)
    first = (weights["scales"] * weights["first"][:, :, None]).flatten(2)
    hidden = activate(torch.baddbmm(weights["first_bias"], hidden, first)).view(folds, rows * HEADS, WIDTH)
    hidden = activate(torch.baddbmm(weights["second_bias"], hidden, weights["second"])).view(folds, rows, HEADS, WIDTH)
    return torch.einsum("frhw,fhwo->fhro", hidden, weights["heads"]) + weights["bias"]
