"""`task=rerank`: a cross-encoder scores a query's better documents above its worse ones."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from regraft.backbone.backbone import Placement
from regraft.backbone.opening import locate, open_frozen
from regraft.engine.devices import put
from regraft.errors import SettingsError
from regraft.io.settings import ReadingSettings
from regraft.io.shapes import Examples, Shape, read_examples
from regraft.io.store import Store
from regraft.retrieval.collection import Collection, is_beir, read_beir
from regraft.retrieval.embedder import Embedder
from regraft.retrieval.listwise import by_query, divergence, listwise
from regraft.retrieval.rerank_evaluation import Slate, measure_pipeline, measure_slates, slates
from regraft.retrieval.reranker import Reranker
from regraft.retrieval.settings import RerankerSettings
from regraft.retrieval.shapes import LABELLED_PAIRS, PAIRS, QUERY_ROWS, SCORED_PAIRS
from regraft.retrieval.teacher import open_teacher, teacher_logits
from regraft.settings import Settings
from regraft.tasks.base import BaseTask, DataOptions, LoadOptions, Recipe, Shown
from regraft.tokens import Tokens
from regraft.training.task import Metrics, Update


class RerankLoss(Settings):
    name: Literal["listwise", "binary", "distill"] | None = Field(
        None, description="Default: `distill` with a teacher, `binary` for labelled pairs, else `listwise`."
    )
    scale: PositiveFloat = Field(1.0, description="Multiplies the scores: 0.5 is a temperature of 2.")
    negatives: PositiveInt | None = Field(None, description="The most used for a query. Default: all.")
    teacher: str | None = Field(None, description="`distill`: a reranker or an embedder.")


class RerankRecipe(Recipe):
    model: RerankerSettings
    loss: RerankLoss = RerankLoss()


class RerankLoadOptions(LoadOptions):
    model: RerankerSettings


class RerankPredictOptions(DataOptions):
    model: RerankerSettings


class RerankEvalOptions(RerankPredictOptions):
    retriever: str | None = Field(None, description="For a BEIR folder: the embedder whose results are reranked.")
    top_k: PositiveInt | None = Field(None, description="How many of its results are reranked. Default: 100.")


class Item(NamedTuple):
    slate: Slate
    sequences: list[Tokens]


class RerankTask(BaseTask):
    model_type = Reranker
    recipe_type = RerankRecipe
    load_options = RerankLoadOptions
    eval_options = RerankEvalOptions
    predict_options = RerankPredictOptions
    learning_rates = (2e-5, 2e-4)

    model: Reranker

    @classmethod
    def read(cls, source: Any, settings: ReadingSettings, split: str) -> Examples | Collection:
        if not is_beir(source):
            return read_examples(source, (QUERY_ROWS, LABELLED_PAIRS, SCORED_PAIRS), settings, split)
        collection = read_beir(source, settings, split)
        return collection.as_rows() if split == "train" else collection

    @classmethod
    def resolve(cls, recipe: RerankRecipe, data: Examples) -> None:
        loss, labelled = recipe.loss, data.shape is not QUERY_ROWS
        loss.name = loss.name or ("distill" if loss.teacher else "binary" if labelled else "listwise")
        if (loss.name == "distill") != bool(loss.teacher):
            raise SettingsError("loss.name=distill and loss.teacher go together.")
        if loss.name == "binary" and labelled and loss.negatives:
            raise SettingsError("loss.negatives has no effect with loss.name=binary on labelled pairs.")
        if not (labelled or any(row.negatives for row in data.rows)):
            raise SettingsError(
                "A reranker learns from negatives, and this data has none. Add them with `regraft mine`."
            )
        if loss.teacher:
            locate(loss.teacher)

    @classmethod
    def check_held_out(cls, data: Examples | Collection) -> None:
        if isinstance(data, Collection):
            raise SettingsError("A reranker's data.eval must list its candidates. Make them with `regraft mine`.")
        slates(data, quiet=True)

    @classmethod
    def check(cls, data: Examples | Collection, options: RerankEvalOptions) -> None:
        if isinstance(data, Collection) and not options.retriever:
            raise SettingsError("On a BEIR folder a reranker needs documents to rerank. Add retriever=MODEL.")
        if not isinstance(data, Collection) and (options.retriever or options.top_k):
            raise SettingsError("retriever and top_k are for a BEIR folder. These rows list their own candidates.")
        if options.retriever:
            locate(options.retriever)
        else:
            cls.check_held_out(data)

    @classmethod
    def first_metric(cls, data: Examples) -> str:
        return "ndcg@10"

    @classmethod
    def measure(cls, model: Reranker, data: Examples | Collection, options: RerankEvalOptions) -> Metrics:
        if not isinstance(data, Collection):
            return measure_slates(model, data)
        retriever = open_frozen(Embedder, locate(str(options.retriever)), model.backbone.placement, "retriever")
        return measure_pipeline(model, retriever, data, options.top_k or 100)

    @classmethod
    def predict_shapes(cls, options: RerankPredictOptions) -> tuple[Shape, ...]:
        return (PAIRS,)

    @classmethod
    def predict_columns(cls, options: Any) -> list[str]:
        return ["score"]

    @classmethod
    def predict(
        cls, model: Reranker, examples: list[tuple[str, str]], options: RerankPredictOptions
    ) -> list[list[Any]]:
        return [model.score(examples).tolist()]

    def __init__(
        self, recipe: RerankRecipe, model: Reranker, data: Examples, held_out: Any, placement: Placement
    ) -> None:
        self.loss = recipe.loss
        super().__init__(recipe, model, Store(self._examples(data), Slate), held_out, placement)
        if data.shape is QUERY_ROWS:
            self.dropped = len(data) - len(slates(data, self.loss.negatives, quiet=True))
        self.teacher = (
            open_teacher(self.note_input("loss.teacher", locate(self.loss.teacher)), placement)
            if self.loss.teacher
            else None
        )

    def preview(self) -> list[Shown]:
        slate: Slate = self.data[0]
        sequences = self.model.tokenize([(slate.query, text) for text in slate.documents])
        return [
            (f"pair of relevance {g:g}", s, self.model.backbone.tokenizer)
            for g, s in zip(slate.gains, sequences, strict=True)
        ]

    def updates(self, examples: list[int], step: int) -> list[Update]:
        batch: list[Slate] = [self.data[i] for i in examples]
        items = [Item(slate, self.model.tokenize([(slate.query, text) for text in slate.documents])) for slate in batch]
        by_pair = self.loss.name == "binary"
        return [
            self.summed(
                items,
                [item.sequences for item in items],
                self._loss,
                lambda item: len(item.sequences) if by_pair else 1,
            )
        ]

    def _examples(self, data: Examples) -> Iterator[Slate]:
        if self.loss.name == "binary" and data.shape is not QUERY_ROWS:
            # Labels are probabilities. Any other range is stretched to that one.
            low, high = min(0.0, *(pair.score for pair in data.rows)), max(1.0, *(pair.score for pair in data.rows))
            yield from (Slate(pair.text1, [pair.text2], [(pair.score - low) / (high - low)]) for pair in data.rows)
            return
        for slate in slates(data, self.loss.negatives):
            if self.loss.name != "listwise":
                yield slate
                continue
            # Each relevant document is an example, set against those that are worse than it.
            for document, gain in zip(slate.documents, slate.gains, strict=True):
                if worse := [text for text, other in zip(slate.documents, slate.gains, strict=True) if other < gain]:
                    yield Slate(slate.query, [document, *worse], [1.0] + [0.0] * len(worse))

    def _loss(self, items: list[Item]) -> dict[str, Tensor]:
        logits = self.loss.scale * self.model([sequence for item in items for sequence in item.sequences])
        sizes = [len(item.sequences) for item in items]
        if self.teacher is not None:
            taught = teacher_logits(
                self.teacher, [(slate.query, text) for slate, _ in items for text in slate.documents]
            )
            return {"loss": divergence(by_query(logits, sizes), by_query(self.loss.scale * taught, sizes))}
        if self.loss.name == "listwise":
            return {"loss": listwise(by_query(logits, sizes))}
        labels = put([gain for item in items for gain in item.slate.gains], logits.device)
        return {"loss": binary_cross_entropy_with_logits(logits, labels, reduction="sum")}
