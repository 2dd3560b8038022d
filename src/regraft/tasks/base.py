"""What a task gives the commands, and the parts of the loop's `Task` protocol that most tasks share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, TypeVar, cast

from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from regraft.backbone import adapters
from regraft.backbone.backbone import Placement
from regraft.backbone.model import Model
from regraft.backbone.opening import locate
from regraft.backbone.settings import AdapterSettings, ModelSettings, OpeningSettings, Runtime
from regraft.backbone.source import Source
from regraft.errors import SettingsError
from regraft.io.settings import DataSettings, ReadingSettings
from regraft.io.shapes import Shape
from regraft.settings import Settings
from regraft.tokens import Tokens
from regraft.training.parallel.settings import ParallelSettings
from regraft.training.settings import TrainSettings
from regraft.training.task import Metrics, ParameterGroup, Update

T = TypeVar("T")
SMALLEST_BUDGET = 16
Shown = tuple[str, Any, Any]  # A label, with tokens and their tokenizer, or with any other value.


class Recipe(Runtime):
    """The settings of `train`. A task narrows `model` and `loss`."""

    holds_out_rows: ClassVar[bool] = False  # Whether the task makes held-out data of its own, if none is given.

    task: str = Field(description="What to train.")
    output: str | None = Field(None, min_length=1, description="The run's folder. Default: `runs/<task>`.")
    model: ModelSettings
    adapter: AdapterSettings = AdapterSettings()
    data: DataSettings
    loss: Settings = Settings()
    train: TrainSettings = TrainSettings()
    parallel: ParallelSettings = ParallelSettings()

    @model_validator(mode="after")
    def _fits_held_out_data(self) -> Self:
        self.output = self.output or f"runs/{self.task}"
        if not self.holds_out_rows:
            self.check_held_out(self.data.eval is not None)
        return self

    def check_held_out(self, held_out: bool) -> None:
        train = self.train
        needs = {key: getattr(train, key) for key in ("eval_every", "early_stop", "best_metric")}
        for key, value in (needs | {"keep": train.keep == "best"}).items():
            if value and not held_out:
                raise SettingsError(f"train.{key}={getattr(train, key)} needs held-out data. Give it as data.eval.")
        train.keep = train.keep or ("best" if held_out else "last")


class LoadOptions(Runtime):
    """The settings of every command that opens a model. A task narrows `model`."""

    task: str | None = Field(None, description="Needed only where the model's files do not tell it.")
    model: OpeningSettings
    max_tokens: PositiveInt | None = Field(None, description="Tokens in one forward pass. Default: by device.")


class DataOptions(LoadOptions):
    data: ReadingSettings = ReadingSettings()
    parallel: ParallelSettings = ParallelSettings()


class Data(Protocol):
    def __len__(self) -> int: ...

    @property
    def skipped(self) -> int: ...

    @property
    def fingerprint(self) -> str: ...


class BaseTask(ABC):
    """The class answers `eval` and `predict`; an instance is one training run's task."""

    model_type: ClassVar[type[Model]]
    recipe_type: ClassVar[type[Recipe]]
    load_options: ClassVar[type[LoadOptions]]
    eval_options: ClassVar[type[DataOptions]]
    predict_options: ClassVar[type[DataOptions]]
    learning_rates: ClassVar[tuple[float, float]]  # For a whole model, and for an adapter.
    # 0 where two passes over the same tokens are compared: noise would differ between them, and rule out sharing.
    default_dropout: ClassVar[float | None] = None

    @classmethod
    @abstractmethod
    def read(cls, source: Any, settings: Any, split: str) -> Data:
        """Read and check all of a data set. `split` is `train` for training data, else `test`."""

    @classmethod
    def read_for_run(cls, source: Any, settings: Any, split: str) -> Data:
        """`read`, for `data.train` and `data.eval`, where a task may take fewer shapes than `eval` does."""
        return cls.read(source, settings, split)

    @classmethod
    def read_recipe_data(cls, recipe: Any) -> tuple[Data, Data | None]:
        """The training data and the held-out data. Settings that follow from them are filled in."""
        data = cls.read_for_run(recipe.data.train, recipe.data, "train")
        cls.resolve(recipe, data)
        if recipe.data.eval is None:
            return data, None
        held_out = cls.read_for_run(recipe.data.eval, recipe.data, "test")
        cls.check_held_out(held_out)
        return data, held_out

    @classmethod
    def locate_models(cls, recipe: Any) -> dict[str, Source]:
        """The checkpoints that the trained model is made from, by their settings."""
        source = locate(recipe.model.name, recipe.model.revision)
        if not source.adapter:
            adapters.resolve(recipe.adapter, None, None)
        return {"model": source}

    @classmethod
    def start_model(cls, recipe: Any, sources: dict[str, Source], data: Any, placement: Placement) -> Model:
        """The model at step 0, ready for training. `recipe` is resolved in place."""
        if recipe.model.dropout is None:
            recipe.model.dropout = cls.default_dropout
        model: Any = cls.model_type(sources["model"], recipe.model, placement)
        if model.backbone.adapted is not None and recipe.adapter.dropout is None:
            recipe.adapter.dropout = cls.default_dropout
        recipe.adapter = model.prepare_for_training(recipe.adapter, recipe.train.recompute)
        recipe.model, recipe.train.max_tokens = model.settings, model.backbone.engine.max_tokens
        if recipe.train.learning_rate is None:
            recipe.train.learning_rate = cls.learning_rates[recipe.adapter.rank is not None]
        return cast(Model, model)

    @classmethod
    def adopt(cls, options: Any, source: Source) -> None:
        """Fill in a command's options from what the model was saved with."""

    @classmethod
    def resolve(cls, recipe: Any, data: Any) -> None:
        """Fill in the settings that follow from the training data, and refuse those that do not fit it."""

    @classmethod
    def check(cls, data: Any, options: Any) -> None:
        """Refuse options of `eval` that do not fit the data."""

    @classmethod
    def check_held_out(cls, data: Any) -> None:
        """Refuse a `data.eval` that the run could not be evaluated on."""

    @classmethod
    def has_chats(cls, data: Any) -> bool:
        return False

    @classmethod
    @abstractmethod
    def predict_shapes(cls, options: Any) -> tuple[Shape, ...]: ...

    @classmethod
    @abstractmethod
    def predict_columns(cls, options: Any) -> list[str]:
        """The names of the columns that `predict` adds."""

    @classmethod
    @abstractmethod
    def first_metric(cls, data: Any) -> str: ...

    @classmethod
    @abstractmethod
    def measure(cls, model: Any, data: Any, options: Any) -> Metrics: ...

    @classmethod
    @abstractmethod
    def predict(cls, model: Any, examples: list[Any], options: Any) -> list[list[Any]]:
        """For each of those columns, a JSON value for each example."""

    def __init__(self, recipe: Recipe, model: Model, data: Any, held_out: Any, placement: Placement) -> None:
        self.recipe, self.model, self.data, self.held_out = recipe, model, data, held_out
        self.inputs: dict[str, Source] = {}  # The other models that the run reads, by their settings.
        self.dropped = 0  # Rows that were read, and have nothing to teach.
        self.code: dict[str, str] = {}  # Fingerprints of the users' functions that it calls.
        self.engines = [backbone.engine for backbone in model.backbones]  # Those whose tokens are counted.

    def note_input(self, key: str, source: Source) -> Source:
        self.inputs[key] = source
        return source

    def summed(
        self,
        items: Sequence[T],
        sequences: Sequence[Sequence[Tokens]],
        loss: Callable[[list[T]], Mapping[str, Tensor]],
        count: Callable[[T], float] = lambda item: 1,
    ) -> Update:
        """The update for a loss that is a sum over items, each of which has its own `sequences`."""

        def parts() -> Iterator[Mapping[str, Tensor]]:
            batches = self.engines[0].split(sequences) if any(sequences) else [list(range(len(items)))]
            return (loss([items[i] for i in batch]) for batch in batches)

        return Update(sum(map(count, items)), parts)

    @property
    def size(self) -> int:
        return len(self.data)

    @abstractmethod
    def updates(self, examples: list[int], step: int) -> list[Update]: ...

    @abstractmethod
    def preview(self) -> list[Shown]:
        """The first example, for `--dry-run`."""

    def modules(self) -> list[nn.Module]:
        return [self.model]

    def parameter_groups(self) -> list[ParameterGroup]:
        assert self.recipe.train.learning_rate is not None
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        return [ParameterGroup(trained, self.recipe.train.learning_rate)]

    def evaluate(self) -> Metrics | None:
        if self.held_out is None:
            return None
        return self.measure(self.model, self.held_out, self.eval_options(model=self.recipe.model))

    def counters(self) -> dict[str, int]:
        return {
            "tokens": sum(self.model.world.all_gather_dp(sum(engine.tokens for engine in self.engines))),
            "padded_tokens": sum(engine.padded_tokens for engine in self.engines),
            "texts_cut": self.model.texts_cut,
        }

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass

    def shrink(self) -> int | None:
        budgets = [engine.max_tokens // 2 for engine in self.engines]
        if max(budgets, default=0) < SMALLEST_BUDGET:
            return None
        for engine, budget in zip(self.engines, budgets, strict=True):
            engine.max_tokens = max(budget, 1)
        return budgets[0]

    def model_writer(self, training: dict[str, Any]) -> Callable[[Path, Path], None]:
        self.model.history = training
        return self.model.writer()
