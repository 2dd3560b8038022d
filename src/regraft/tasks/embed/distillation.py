"""Distills a teacher's vectors into an embedder."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from regraft.engine.devices import to_device
from regraft.models.embedders.embedder import Embedder
from regraft.models.embedders.similarity import paired
from regraft.retrieval.teachers import Teacher
from regraft.tasks.embed.losses import Loss

EXAMPLES_TO_FIT, RIDGE = 512, 1e-2
Texts = list[tuple[str, str]]  # Each text with its role.


class VectorDistillation(nn.Module):
    """Holds the projection from the student's width to the teacher's, which is trained but not saved."""

    def __init__(self, student: Embedder, teacher: Teacher, sample: Texts) -> None:
        super().__init__()
        self._teacher = [teacher]  # In a list, so that torch does not register its weights a second time.
        self.projection: nn.Parameter | None = None
        if teacher.model.width != student.width:
            # Start at the ridge fit on `sample`. A random projection's errors would be pushed into the student.
            inputs, targets = _unit_vectors(student, sample), _unit_vectors(teacher, sample)
            fit = torch.linalg.solve(inputs.T @ inputs + RIDGE * torch.eye(student.width), inputs.T @ targets)
            self.projection = nn.Parameter(fit.contiguous().to(student.backbone.device))

    def loss_for(self, texts: Texts) -> Loss:
        targets = to_device(_unit_vectors(self._teacher[0], texts), self._teacher[0].model.device)

        def loss(vectors: Tensor) -> Tensor:
            width = vectors.shape[1]
            if self.projection is None:
                return (1 - paired(vectors, targets[:, :width], "cosine")).mean()
            return (1 - paired(vectors @ self.projection[:width], targets, "cosine")).mean()

        return loss


def _unit_vectors(model: Embedder | Teacher, texts: Texts) -> Tensor:
    """[texts, width]"""
    order = sorted(range(len(texts)), key=lambda i: texts[i][1])
    by_role = groupby(order, key=lambda i: texts[i][1])
    vectors = np.concatenate([model.embed([texts[i][0] for i in indices], role) for role, indices in by_role])
    return normalize(torch.from_numpy(vectors[np.argsort(order)]), dim=-1)
