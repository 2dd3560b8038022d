"""`task=rerank`: a cross-encoder scores a query's better documents above its worse ones."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from regraft.core.errors import SettingsError
from regraft.core.progress import log
from regraft.core.tokens import Tokens
from regraft.data.shapes.reader import Examples
from regraft.data.shapes.retrieval import LABELLED_PAIRS, QUERY_ROWS, SCORED_PAIRS, has_teacher_scores
from regraft.data.store import Store
from regraft.engine.devices import to_device
from regraft.evaluation.result import Evaluator
from regraft.models.by_name import locate
from regraft.models.embedders.settings import RerankerSettings
from regraft.models.reranker import Reranker
from regraft.retrieval.candidate_losses import by_query, listwise, taught
from regraft.retrieval.collection import Collection, read_shapes
from regraft.retrieval.teachers import TAUGHT, Teacher, check_teacher, open_teacher
from regraft.tasks.rerank.evaluation import Slate, evaluate_slates, slates
from regraft.training.loss import LossSettings, UserLoss
from regraft.training.objective import LastPart, Objective, PreviewItem, Stream, Update, summed_update
from regraft.training.recipe import Recipe
from regraft.training.task import Task

SHAPES = QUERY_ROWS, LABELLED_PAIRS, SCORED_PAIRS


class RerankLoss(LossSettings):
    name: Literal["listwise", "binary", "distill", "margin_mse"] | None = Field(
        None,
        description="Default: `distill` with a teacher or its scores, `binary` for labelled pairs, else `listwise`.",
    )
    scale: PositiveFloat = Field(1.0, description="Multiplies the scores: 0.5 is a temperature of 2.")
    negatives: PositiveInt | None = Field(None, description="The most used for a query. Default: all.")
    teacher: str | None = Field(None, description="`distill`, `margin_mse`: a reranker or an embedder.")

    def replaced_by_function(self) -> list[str]:
        return ["name", "scale", "teacher"]

    def resolve(self, data: Examples, recipe: Recipe) -> Self:
        labelled = data.shape is not QUERY_ROWS
        has_scores = has_teacher_scores(data)
        name = self.name or ("distill" if self.teacher or has_scores else "binary" if labelled else "listwise")
        check_teacher(name, self.teacher, has_scores)
        if has_scores and (self.teacher or self.function or name not in TAUGHT):
            log.warning("With this loss, the rows' teacher's scores are not used.")
        if name == "binary" and labelled and self.negatives:
            raise SettingsError("loss.negatives has no effect on labelled pairs that are taken one by one.")
        if not (labelled or any(row.negatives for row in data)):
            raise SettingsError("A reranker learns from negatives, and here are none. Add them with `regraft mine`.")
        if self.teacher:
            locate(self.teacher)
        return self if self.function else self.updated({"name": name})


class RerankRecipe(Recipe):
    model: RerankerSettings
    loss: RerankLoss = RerankLoss()


class RerankTask(Task):
    model_type = Reranker
    recipe_type = RerankRecipe

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> Examples:
        data = read_shapes(source, SHAPES, settings, split)
        if isinstance(data, Collection):
            raise SettingsError("A reranker's data.eval must list its candidates. Make them with `regraft mine`.")
        if split != "train":
            slates(data, quiet=True)  # Refuses rows with nothing to put in order.
        return data

    @classmethod
    def main_metric(cls, data: Examples) -> str:
        return "ndcg@10"

    def stream(self, data: Examples, loss: RerankLoss) -> Stream:
        examples = Store(_examples(data, loss), Slate)
        if data.shape is QUERY_ROWS:
            self.dropped += len(data) - len(slates(data, loss.negatives, quiet=True))
        function, by_pair = self.user_loss(loss, ("scores", "labels")), data.shape is not QUERY_ROWS
        return Stream(examples, RerankObjective(self.model, loss, open_teacher(self, loss.teacher), function, by_pair))

    def evaluator(self, data: Examples, loss: RerankLoss) -> Evaluator:
        return partial(evaluate_slates, queries=slates(data))


class Item(NamedTuple):
    slate: Slate
    sequences: list[Tokens]


class RerankObjective(Objective):
    def __init__(
        self, model: Reranker, loss: RerankLoss, teacher: Teacher | None, function: UserLoss | None, by_pair: bool
    ) -> None:
        self.model, self.loss, self.teacher, self.function, self.by_pair = model, loss, teacher, function, by_pair

    def preview(self, example: Slate) -> list[PreviewItem]:
        pairs = zip(example.gains, self._item(example).sequences, strict=True)
        return [(f"pair of relevance {gain:g}", sequence, self.model.backbone.tokenizer) for gain, sequence in pairs]

    def updates(self, batch: list[Slate], step: int) -> list[Update]:
        items = list(map(self._item, batch))
        if self.function:
            return [self._by_function(self.function, items)]
        sequences = [item.sequences for item in items]
        divisor = sum(map(len, sequences)) if self.loss.name == "binary" else len(items)
        return [summed_update(self.model.engine, items, sequences, lambda part: {"loss": self._loss(part)}, divisor)]

    def _item(self, slate: Slate) -> Item:
        return Item(slate, self.model.tokenize([(slate.query, text) for text in slate.documents]))

    def _by_function(self, function: UserLoss, items: list[Item]) -> Update:
        """It is given one query's candidates at a time, or all of the step's labelled pairs."""

        def loss(own: list[Item]) -> dict[str, Tensor]:
            scores = self.model([sequence for item in own for sequence in item.sequences])
            labels = to_device([gain for item in own for gain in item.slate.gains], scores.device)
            sizes = [len(scores)] if self.by_pair else [len(item.sequences) for item in own]
            groups = zip(scores.split(sizes), labels.split(sizes), strict=True)
            return {
                "loss": torch.stack(
                    [function.call_checked([], "one number", scores=s.clone(), labels=y) for s, y in groups]
                ).sum()
            }

        if self.by_pair:
            return Update(1, lambda: [LastPart(loss(items), self.model.engine)])
        return summed_update(self.model.engine, items, [item.sequences for item in items], loss, len(items))

    def _loss(self, items: list[Item]) -> Tensor:
        logits = self.loss.scale * self.model([sequence for item in items for sequence in item.sequences])
        sizes = [len(item.sequences) for item in items]
        if self.loss.name == "listwise":
            return listwise(by_query(logits, sizes))
        labels = to_device([gain for item in items for gain in item.slate.gains], logits.device)
        if self.teacher is not None:
            labels = self.teacher.logits([(s.query, text) for s, _ in items for text in s.documents])
        if self.loss.name in TAUGHT:
            return taught(self.loss.name, logits, self.loss.scale * labels, sizes)
        return binary_cross_entropy_with_logits(logits, labels, reduction="sum")


def _examples(data: Examples, loss: RerankLoss) -> Iterator[Slate]:
    if loss.function and data.shape is not QUERY_ROWS:
        yield from (Slate(pair.text1, [pair.text2], [pair.score]) for pair in data)
        return
    if loss.name == "binary" and data.shape is not QUERY_ROWS:
        # Labels are probabilities. Any other range is stretched to that one.
        low, high = min(0.0, *(pair.score for pair in data)), max(1.0, *(pair.score for pair in data))
        yield from (Slate(pair.text1, [pair.text2], [(pair.score - low) / (high - low)]) for pair in data)
        return
    if loss.name in TAUGHT and not loss.teacher:  # The teacher's scores stand for the gains.
        for row in (own for own in data if own.negatives):
            documents = row.positives + row.negatives[: loss.negatives]
            yield Slate(row.query, documents, row.teacher_scores[: len(documents)])
        return
    for slate in slates(data, loss.negatives):
        if loss.name != "listwise":
            yield slate
            continue
        # Each relevant document is an example, set against those that are worse than it.
        for document, gain in zip(slate.documents, slate.gains, strict=True):
            if worse := [text for text, other in zip(slate.documents, slate.gains, strict=True) if other < gain]:
                yield Slate(slate.query, [document, *worse], [1.0] + [0.0] * len(worse))
