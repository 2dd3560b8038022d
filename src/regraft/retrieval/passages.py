"""Has a folder's documents cut into passages that the models at hand embed whole."""

from functools import cache
from pathlib import Path
from typing import TypeVar, cast

from regraft.data.settings import ReadingSettings, TokenLimit
from regraft.models.by_name import locate
from regraft.models.embedders.embedder import Embedder
from regraft.models.embedders.input_limit import input_limit
from regraft.models.embedders.settings import EmbedderSettings
from regraft.models.loading.processor import with_media_of
from regraft.models.loading.source import Source
from regraft.models.settings import OpeningSettings
from regraft.retrieval.bm25 import BM25_SOURCE, Bm25Model, is_bm25_name

S = TypeVar("S", bound=ReadingSettings)
PASSAGE_TOKENS = 256  # One vector blurs the facts of a longer passage, however long the model's context is.


def reading_for_model(
    model: Source | Embedder | Bm25Model, settings: S, model_settings: OpeningSettings | None = None
) -> S:
    """`settings`, for reading the queries and documents of this model. Give `model_settings` unless it is loaded."""
    if isinstance(model, Bm25Model) or model == BM25_SOURCE:
        return settings
    source = model.source if isinstance(model, Embedder) else model
    return passages_for(model, with_media_of(source, settings), model_settings)


def passages_for(
    model: Source | Embedder | str | Path | None,
    settings: S,
    model_settings: OpeningSettings | None = None,
    *,
    role: str | None = "document",
    sets_size: bool = True,
    trust_remote_code: bool = False,
) -> S:
    """`settings`, with passages that fit this model. Unless it `sets_size`, only those that do not fit are changed."""
    if model is None or model == BM25_SOURCE or is_bm25_name(model):
        return settings

    @cache
    def load_limit() -> TokenLimit:
        if isinstance(model, Embedder):
            count, most = input_limit(model.source, model.settings, role)
        else:
            source = model if isinstance(model, Source) else locate(model)
            defaults = EmbedderSettings.parse({"name": source.name, "trust_remote_code": trust_remote_code})
            count, most = input_limit(source, cast(EmbedderSettings, model_settings or defaults), role)
        return TokenLimit(count, most, min(most, PASSAGE_TOKENS) if sets_size else None)

    return settings.with_token_limit(load_limit)
