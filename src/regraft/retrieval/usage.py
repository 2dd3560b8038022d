"""`eval` and `predict` for embedders and rerankers."""

from functools import partial
from typing import Any

from pydantic import Field, PositiveInt

from regraft.backbone.opening import locate
from regraft.backbone.source import Source
from regraft.errors import SettingsError
from regraft.io.shapes import Reader
from regraft.retrieval.collection import Collection, read_shapes
from regraft.retrieval.embed_evaluation import evaluate_embedder
from regraft.retrieval.embed_task import EmbedTask
from regraft.retrieval.embedder import Embedder
from regraft.retrieval.rerank_evaluation import evaluate_pipeline, evaluate_slates, slates
from regraft.retrieval.rerank_task import SHAPES
from regraft.retrieval.reranker import Reranker
from regraft.retrieval.routes import Embeddings, Reranking
from regraft.retrieval.shapes import PAIRS, TEXTS, Text
from regraft.tasks import DataOptions, Evaluator, Kind, Predictor


class EmbedOptions(DataOptions):
    dimensions: PositiveInt | None = Field(None, description="Keep only a vector's first N numbers.")
    layers: PositiveInt | None = Field(None, description="Run only the first N layers.")


class EmbedPredictOptions(EmbedOptions):
    role: str | None = Field(
        None, description="Picks the prompt: `query`, `document`, or one that the checkpoint names."
    )


class RerankEvalOptions(DataOptions):
    retriever: str | None = Field(None, description="For a BEIR folder: the embedder whose results are reranked.")
    top_k: PositiveInt | None = Field(None, description="How many of its results are reranked. Default: 100.")


def _embed_evaluator(source: Any, options: EmbedOptions, saved: Source) -> tuple[Evaluator, int]:
    data, cut = EmbedTask.read(source, options.data, "test"), options.model_dump(include={"dimensions", "layers"})
    return partial(evaluate_embedder, data=data, cache=True, **cut), data.skipped


def _embed_predictor(options: EmbedPredictOptions, saved: Source) -> Predictor:
    def predict(model: Embedder, examples: list[Text]) -> list[list[Any]]:
        texts = [example.text for example in examples]
        return [model.embed(texts, options.role, dimensions=options.dimensions, layers=options.layers).tolist()]

    return Predictor(Reader([TEXTS], options.data), ["embedding"], predict)


def _rerank_evaluator(source: Any, options: RerankEvalOptions, saved: Source) -> tuple[Evaluator, int]:
    data = read_shapes(source, SHAPES, options.data, "test")
    if not isinstance(data, Collection):
        if options.retriever or options.top_k:
            raise SettingsError("retriever and top_k are for a BEIR folder. These rows list their own candidates.")
        return partial(evaluate_slates, queries=slates(data)), data.skipped
    if not options.retriever:
        raise SettingsError("On a BEIR folder a reranker needs documents to rerank. Add retriever=MODEL.")
    return partial(evaluate_pipeline, locate(options.retriever), data, options.top_k or 100), data.skipped


def _rerank_predictor(options: DataOptions, saved: Source) -> Predictor:
    return Predictor(Reader([PAIRS], options.data), ["score"], lambda model, pairs: [model.score(pairs).tolist()])


EMBEDDER = Kind(Embedder, _embed_evaluator, _embed_predictor, Embeddings, EmbedOptions, EmbedPredictOptions)
RERANKER = Kind(Reranker, _rerank_evaluator, _rerank_predictor, Reranking, RerankEvalOptions)
