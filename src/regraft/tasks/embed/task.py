"""`task=embed`: texts that belong together get vectors that lie together."""

from functools import partial
from typing import Any, cast

from regraft.core.errors import DataError
from regraft.core.settings import flatten
from regraft.data.shapes.reader import Examples
from regraft.data.shapes.retrieval import QUERY_ROWS, SCORED_PAIRS, TEXTS
from regraft.evaluation.result import Evaluator
from regraft.models.embedders.embedder import Embedder
from regraft.models.embedders.settings import EmbedderSettings
from regraft.models.load_plan import Placement
from regraft.retrieval.collection import Collection, read_shapes
from regraft.retrieval.teachers import open_teacher
from regraft.tasks.embed.evaluation import beside_bm25, evaluate_embedder, is_scored
from regraft.tasks.embed.objective import OF_PAIRS, OF_QUERIES, EmbedObjective
from regraft.tasks.embed.settings import EmbedLoss
from regraft.training.objective import Stream
from regraft.training.recipe import Recipe
from regraft.training.task import Companion, OpenedModel, RunData, Task, TrainingSet

# For rows in neighborhoods, each of which is an example with a step's worth of queries.
FOR_NEIGHBORHOODS = {"train.batch_size": 1, "model.dropout": 0.0}
TEMPERATURE = 2  # A made query's own document leads by so much that the others would hardly count.


class EmbedRecipe(Recipe):
    model: EmbedderSettings
    loss: EmbedLoss = EmbedLoss()


class EmbedTask(Task):
    model_type = Embedder
    recipe_type = EmbedRecipe
    learning_rates = (5e-5, 2e-4)

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> Examples | Collection:
        return read_shapes(source, (SCORED_PAIRS, QUERY_ROWS, *[TEXTS] * (split == "train")), settings, split)

    @classmethod
    def main_metric(cls, data: Examples | Collection) -> str:
        return "spearman" if is_scored(data) else "ndcg@10"

    @classmethod
    def companions(cls, recipe: Any) -> dict[str, Companion]:
        return super().companions(recipe) | ({"guide": Companion(recipe.loss.guide)} if recipe.loss.guide else {})

    @classmethod
    def open_model(cls, recipe: Any, data: RunData, placement: Placement) -> OpenedModel:
        usual: dict[str, Any] = {}
        if all(map(_has_neighborhoods, data.train.values())):
            given = flatten(recipe.model_dump(include={"model", "train"}, exclude_unset=True, exclude_none=True))
            usual = {key: value for key, value in FOR_NEIGHBORHOODS.items() if key not in given}
        start = super().open_model(recipe.updated(usual), data, placement)
        model = cast(Embedder, start.model)
        for name, own in data.train.items():
            loss = cast(EmbedLoss, own.loss).for_similarity(model.trained_similarity).for_family(model.family)
            if _has_neighborhoods(own) and loss.teacher_scale is None and "scale" not in own.loss.model_fields_set:
                loss = loss.updated({"scale": loss.scale / TEMPERATURE, "teacher_scale": 1 / TEMPERATURE})
            data.train[name] = own._replace(loss=loss)
        found = {key: value for key, value in usual.items() if key.startswith("train.")} | start.resolved
        return start._replace(resolved=found | ({"loss": data.train[""].loss} if "" in data.train else {}))

    def stream(self, data: Examples, loss: EmbedLoss) -> Stream:
        function = self.user_loss(loss, *(OF_PAIRS if is_scored(data) else OF_QUERIES))
        teacher = open_teacher(self, loss.guide, "loss.guide") if loss.guide else open_teacher(self, loss.teacher)
        objective = EmbedObjective(self.model, data, loss, teacher, function)
        return Stream(objective.examples, objective)

    def evaluator(self, data: Examples | Collection, loss: EmbedLoss) -> Evaluator:
        if isinstance(data, Examples) and data.shape is TEXTS:
            raise DataError("Texts alone cannot be evaluated on. Give data.eval as scored pairs or as queries.")
        # Uncached, since these weights will not be seen again.
        return partial(evaluate_embedder, data=data) if is_scored(data) else beside_bm25(data)


def _has_neighborhoods(own: TrainingSet) -> bool:
    return cast(EmbedLoss, own.loss).reads_scores and own.data[0].neighborhood is not None
