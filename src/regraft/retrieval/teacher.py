"""The model that a student is distilled from. It reads text, with its own tokenizer and prompts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from regraft.backbone.backbone import Placement
from regraft.backbone.opening import detect_kind, open_frozen
from regraft.backbone.source import Source
from regraft.retrieval.embedder import Embedder
from regraft.retrieval.reranker import Reranker

COSINE_SCALE = 20.0  # Turns an embedder's cosines into logits, as InfoNCE trained them.


def is_reranker(source: Source) -> bool:
    return detect_kind(source) in ("rerank", "reward")


def open_teacher(source: Source, like: Placement) -> Embedder | Reranker:
    if is_reranker(source):
        return open_frozen(Reranker, source, like, "loss.teacher")
    return open_frozen(Embedder, source, like, "loss.teacher")


def teacher_logits(teacher: Embedder | Reranker, pairs: Sequence[tuple[str, str]]) -> Tensor:
    """[pairs]"""
    if isinstance(teacher, Reranker):
        scores = teacher.score(pairs)
    else:
        queries, documents = zip(*pairs, strict=True)
        scores = COSINE_SCALE * np.sum(teacher.embed(queries, "query") * teacher.embed(documents, "document"), 1)
    return torch.from_numpy(scores).to(teacher.backbone.device)
