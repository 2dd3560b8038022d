"""Teachers, which read text with their own tokenizers and prompts, and the distillation of embedders from them."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from regraft.engine.devices import to_device
from regraft.models.embedders.embedder import Embedder
from regraft.retrieval.teachers import Teacher, Texts
from regraft.tasks.embed.losses import Loss, cosine

EXAMPLES_TO_FIT, RIDGE = 512, 1e-2


class Distillation(nn.Module):
    """Of vectors. Holds the projection from the student's width to the teacher's, which is trained but not saved."""

    def __init__(self, student: Embedder, teacher: Teacher, sample: Texts) -> None:
        """`sample` is some of the training texts."""
        super().__init__()
        self._teacher = [teacher]  # In a list, or it would be a second parent of the same weights.
        self.projection: nn.Parameter | None = None
        if teacher.model.width != student.width:
            # Begun at the best linear fit: from a random start, its errors would be pushed into the student.
            ours, theirs = _directions(student, sample), _directions(teacher, sample)
            fit = torch.linalg.solve(ours.T @ ours + RIDGE * torch.eye(student.width), ours.T @ theirs)
            self.projection = nn.Parameter(fit.contiguous().to(student.backbone.device))

    def on_vectors(self, texts: Texts) -> Loss:
        targets = to_device(_directions(self._teacher[0], texts), self._teacher[0].model.device)

        def loss(vectors: Tensor) -> Tensor:
            width = vectors.shape[1]
            if self.projection is None:
                return (1 - cosine(vectors, targets[:, :width])).mean()
            return (1 - cosine(vectors @ self.projection[:width], targets)).mean()

        return loss


def _directions(model: Embedder | Teacher, texts: Texts) -> Tensor:
    """[texts, width], of unit length."""
    by_role = sorted(range(len(texts)), key=lambda i: texts[i][1])
    runs = groupby((texts[i] for i in by_role), key=lambda item: item[1])
    vectors = np.concatenate([model.embed([text for text, _ in items], role) for role, items in runs])
    return normalize(torch.from_numpy(vectors[np.argsort(by_role)]), dim=-1)
