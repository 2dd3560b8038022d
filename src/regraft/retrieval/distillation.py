"""Teachers, which read text with their own tokenizers and prompts, and the distillation of embedders from them."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from regraft.backbone.opening import detect_kind, locate, open_frozen
from regraft.backbone.source import Source
from regraft.engine.devices import put
from regraft.errors import RunError, SettingsError
from regraft.progress import log
from regraft.retrieval.cache import ScoreCache, VectorCache
from regraft.retrieval.embedder import Embedder, Role
from regraft.retrieval.losses import Loss, cosine
from regraft.retrieval.reranker import Reranker
from regraft.tasks import Task

EXAMPLES_TO_FIT, RIDGE = 512, 1e-2
TAUGHT = ("distill", "margin_mse")

Texts = list[tuple[str, Role]]


def is_reranker(source: Source) -> bool:
    return detect_kind(source) in ("rerank", "reward")


def check_teacher(loss: str, teacher: str | None, has_scores: bool) -> None:
    if (loss not in TAUGHT) if teacher else (loss in TAUGHT and not has_scores):
        raise SettingsError(
            f"loss.name={loss if loss in TAUGHT else 'distill'} and loss.teacher go together. If the rows have "
            "the scores, name their column, as in data.columns.teacher_scores=scores or '[pos_scores, neg_scores]'."
        )


class Teacher(nn.Module):
    """A frozen model, whose outputs are kept in the vector cache. Each is computed once, for all epochs and runs."""

    def __init__(self, model: Embedder | Reranker) -> None:
        super().__init__()
        self.model, self._cache = model, None
        try:
            self._cache = ScoreCache(model) if isinstance(model, Reranker) else VectorCache(model)
        except RunError as error:
            log.warning("%s Until then the teacher is run at each step.", error)

    def train(self, mode: bool = True) -> "Teacher":
        return self

    def embed(self, texts: Sequence[str], role: str) -> Any:
        assert isinstance(self.model, Embedder)
        return (
            self._cache.embed(texts, role)[1] if isinstance(self._cache, VectorCache) else self.model.embed(texts, role)
        )

    def logits(self, pairs: Sequence[tuple[str, str]]) -> Tensor:
        """[pairs]"""
        if isinstance(self.model, Reranker):
            scores = (self._cache if isinstance(self._cache, ScoreCache) else self.model).score(pairs)
        else:
            queries, documents = zip(*pairs, strict=True)
            scores = self.model.paired(self.embed(queries, "query"), self.embed(documents, "document"))
            scores = self.model.logit_scale * scores
        return put(scores, self.model.device)


def open_teacher(task: Task, name: str | None, key: str = "loss.teacher") -> Teacher | None:
    if name is None:
        return None
    source = locate(name)
    task.sources[key + f" {len(task.sources) + 1}" * bool(task.sources)] = source
    if is_reranker(source) and key == "loss.guide":
        raise SettingsError("loss.guide must be an embedder, since it compares all the texts of a step.")
    kind: Any = Reranker if is_reranker(source) else Embedder
    return Teacher(open_frozen(kind, source, task.model.backbone.placement, key))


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
        targets = put(_directions(self._teacher[0], texts), self._teacher[0].model.device)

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
