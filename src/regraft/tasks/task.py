"""A task turns a recipe into what the loop takes: a model, streams and evaluators."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from regraft.backbone import adapters
from regraft.backbone.backbone import Placement
from regraft.backbone.model import Model
from regraft.backbone.opening import locate
from regraft.backbone.source import Source
from regraft.evaluation.result import Evaluator
from regraft.tasks.recipe import LossSettings, Recipe
from regraft.training.objective import Stream

Found = dict[str, Any]  # Settings that the recipe left open, by dotted key, with the values that a stage found.


class TrainingSet(NamedTuple):
    data: Any  # It has a length, a `fingerprint`, and a count of the rows `skipped`.
    loss: LossSettings
    weight: float = 1.0


class RunData(NamedTuple):
    """Sets by their names. A lone set has the empty name."""

    train: dict[str, TrainingSet]
    held_out: dict[str, Any]
    found: Found


class Start(NamedTuple):
    model: Model  # At step 0, ready for training.
    sources: dict[str, Source]  # The checkpoints that it is made from, by their settings.
    found: Found


class Task(ABC):
    """The class reads the data and opens the model. An instance holds what one run's streams have in common."""

    model_type: ClassVar[type[Model]]
    recipe_type: ClassVar[type[Recipe]] = Recipe
    learning_rates: ClassVar[tuple[float, float]] = (2e-5, 2e-4)  # For a whole model, and for an adapter.
    defaults: ClassVar[Mapping[str, Any]] = {}  # For settings that are not given, by dotted key.

    def __init__(self, model: Any, recipe: Any) -> None:
        """`recipe` is resolved."""
        self.model, self.recipe = model, recipe
        self.sources: dict[str, Source] = {}  # The other models that the run reads, by their settings.
        self.code: dict[str, str] = {}  # Fingerprints of the users' functions that it calls.
        self.dropped = 0  # Rows that were read, and have nothing to teach.

    @classmethod
    @abstractmethod
    def read(cls, source: Any, settings: Any, split: str) -> Any:
        """Read and check all of a data set. `split` is `train` for training data, else `test`."""

    @abstractmethod
    def stream(self, data: Any, loss: Any) -> Stream:
        """For one training set."""

    @abstractmethod
    def evaluator(self, data: Any, loss: Any) -> Evaluator:
        """For one held-out set."""

    @classmethod
    def main_metric(cls, data: Any) -> str:
        """What the best step is judged by, unless the recipe says."""
        return "loss"

    @classmethod
    def read_data(cls, recipe: Any) -> RunData:
        data = cls.read(recipe.data.train, recipe.data, "train")
        loss = recipe.loss.resolve(data, recipe)
        held_out = {} if recipe.data.eval is None else {"": cls.read(recipe.data.eval, recipe.data, "test")}
        return RunData({"": TrainingSet(data, loss)}, held_out, {"loss": loss})

    @classmethod
    def open_model(cls, recipe: Any, data: RunData, placement: Placement) -> Start:
        source, adapter = locate(recipe.model.name, recipe.model.revision), recipe.adapter
        if not source.adapter:
            adapters.resolve(adapter, None, None)  # So that a mistake shows before the weights are loaded.
        model: Any = cls.model_type(source, recipe.model, placement)
        if model.backbone.adapted is not None and adapter.dropout is None:
            adapter = adapter.updated({"dropout": cls.defaults.get("model.dropout")})
        adapter, rate = model.prepare_for_training(adapter, recipe.train.recompute), recipe.train.learning_rate
        found = {"model": model.settings, "adapter": adapter, "train.max_tokens": model.engine.max_tokens}
        found["train.learning_rate"] = cls.learning_rates[adapter.rank is not None] if rate is None else rate
        return Start(model, {"model": source}, found)


# For two passes over the same tokens that are compared: noise would differ between them, and rule out shared prefixes.
NO_DROPOUT = {"model.dropout": 0.0}
