"""The frozen models that embedders and rerankers learn from. Each uses its own tokenizer and prompts."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn

from regraft.core.errors import RunError, SettingsError
from regraft.core.media import Content
from regraft.core.progress import log
from regraft.engine.devices import to_device
from regraft.models.by_name import detect_kind, locate, open_frozen
from regraft.models.embedders.embedder import Embedder
from regraft.models.loading.source import Source
from regraft.models.reranker import Reranker
from regraft.retrieval.candidate_losses import DISTILLATION_LOSSES
from regraft.retrieval.vector_cache import ScoreCache, VectorCache
from regraft.training.task import Task


def is_reranker(source: Source) -> bool:
    return detect_kind(source) in ("rerank", "reward", "classify")


def check_teacher(loss: str, teacher: str | None, has_scores: bool) -> None:
    """A teacher needs a distillation loss, and that loss needs a teacher or its scores in the rows."""
    distills = loss in DISTILLATION_LOSSES
    if (teacher and not distills) or (distills and not teacher and not has_scores):
        raise SettingsError(
            f"loss.name={loss if distills else 'distill'} and loss.teacher go together. If the rows have "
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
        return self  # It stays in eval mode.

    def embed(self, texts: Sequence[Content], role: str) -> Any:
        if isinstance(self._cache, VectorCache):
            return self._cache.embed(texts, role)[1]
        return cast(Embedder, self.model).embed(texts, role)

    def logits(self, pairs: Sequence[tuple[Content, Content]]) -> Tensor:
        """The teacher's logit for each pair."""
        if isinstance(self.model, Reranker):
            scores = (self._cache if isinstance(self._cache, ScoreCache) else self.model).score(pairs)
        else:
            queries, documents = zip(*pairs, strict=True)
            scores = self.model.paired(self.embed(queries, "query"), self.embed(documents, "document"))
            scores = self.model.logit_scale * scores
        return to_device(scores, self.model.device)


def open_teacher(task: Task, name: str | None, key: str = "loss.teacher") -> Teacher | None:
    if name is None:
        return None
    source = locate(name)
    task.sources[f"{key} {len(task.sources) + 1}" if task.sources else key] = source
    model_type: Any = Reranker if is_reranker(source) else Embedder
    if model_type is Reranker and key == "loss.guide":
        raise SettingsError("loss.guide must be an embedder, since it compares all the texts of a step.")
    return Teacher(open_frozen(model_type, source, task.model.placement, key))
