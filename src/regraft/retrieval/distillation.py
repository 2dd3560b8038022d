"""Teachers, which read text with their own tokenizers and prompts, and the distillation of embedders from them."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from regraft.backbone.opening import detect_kind, locate, open_frozen
from regraft.backbone.source import Source
from regraft.retrieval.embedder import Embedder, Role
from regraft.retrieval.losses import Loss, by_query, cosine, divergence
from regraft.retrieval.reranker import Reranker
from regraft.retrieval.similarity import paired
from regraft.tasks import Task

COSINE_SCALE = 20.0  # Turns an embedder's cosines into logits, as InfoNCE trained them.
EXAMPLES_TO_FIT, RIDGE = 512, 1e-2

Teacher = Embedder | Reranker
Texts = list[tuple[str, Role]]


def is_reranker(source: Source) -> bool:
    return detect_kind(source) in ("rerank", "reward")


def open_teacher(task: Task, name: str | None) -> Teacher | None:
    if name is None:
        return None
    source = locate(name)
    task.sources["loss.teacher" + f" {len(task.sources) + 1}" * bool(task.sources)] = source
    if is_reranker(source):
        return open_frozen(Reranker, source, task.model.backbone.placement, "loss.teacher")
    return open_frozen(Embedder, source, task.model.backbone.placement, "loss.teacher")


def teacher_logits(teacher: Teacher, pairs: Sequence[tuple[str, str]]) -> Tensor:
    """[pairs]"""
    if isinstance(teacher, Reranker):
        scores = teacher.score(pairs)
    else:
        queries, documents = zip(*pairs, strict=True)
        scale = COSINE_SCALE if teacher.trained_similarity == "cosine" else 1
        scores = scale * teacher.paired(teacher.embed(queries, "query"), teacher.embed(documents, "document"))
    return torch.from_numpy(scores).to(teacher.backbone.device)


class Distillation(nn.Module):
    """Holds the projection from the student's width to the teacher's, which is trained but not saved."""

    def __init__(self, student: Embedder, teacher: Teacher, sample: Texts | None) -> None:
        """`sample` is some of the training texts, if it is vectors that are taught."""
        super().__init__()
        self._teacher = [teacher]  # In a list, so that it is never put in training mode.
        self.projection: nn.Parameter | None = None
        if sample and isinstance(teacher, Embedder) and teacher.width != student.width:
            # Begun at the best linear fit: from a random start, its errors would be pushed into the student.
            ours, theirs = _vectors(student, sample).cpu(), _vectors(teacher, sample).cpu()
            fit = torch.linalg.solve(ours.T @ ours + RIDGE * torch.eye(student.width), ours.T @ theirs)
            self.projection = nn.Parameter(fit.contiguous().to(student.backbone.device))

    def on_vectors(self, texts: Texts) -> Loss:
        teacher = self._teacher[0]
        assert isinstance(teacher, Embedder)
        targets = _vectors(teacher, texts)

        def loss(vectors: Tensor) -> Tensor:
            width = vectors.shape[1]
            if self.projection is None:
                return (1 - cosine(vectors, targets[:, :width])).mean()
            return (1 - cosine(vectors @ self.projection[:width], targets)).mean()

        return loss

    def on_scores(
        self, queries: list[str], documents: list[str], owners: Tensor, scale: float, similarity: str = "cosine"
    ) -> Loss:
        """For vectors that are the queries and then the documents. owners: [documents], each one's query."""
        order, sizes = owners.argsort(stable=True), owners.bincount().tolist()
        pairs = [(queries[owner], text) for owner, text in zip(owners.tolist(), documents, strict=True)]
        taught = teacher_logits(self._teacher[0], pairs)

        def loss(vectors: Tensor) -> Tensor:
            logits = scale * paired(vectors.index_select(0, owners), vectors[len(queries) :], similarity)
            return divergence(by_query(logits[order], sizes), by_query(taught[order], sizes)) / len(queries)

        return loss


def _vectors(model: Embedder, texts: Texts) -> Tensor:
    runs = groupby(texts, key=lambda item: item[1])
    sequences = [s for role, items in runs for s in model.tokenize([text for text, _ in items], role)]
    return torch.from_numpy(model.embed_tokens(sequences, unit=True)).to(model.backbone.device)
