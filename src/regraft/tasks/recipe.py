"""The settings of `train`."""

from typing import Any, Self

from pydantic import Field

from regraft.backbone.settings import AdapterSettings, ModelSettings, Runtime
from regraft.io.settings import DataSettings
from regraft.settings import Settings
from regraft.training.parallel.settings import ParallelSettings
from regraft.training.settings import TrainSettings


class LossSettings(Settings):
    """The `loss.*` settings of one task."""

    def resolve(self, data: Any, recipe: Any) -> Self:
        """With the defaults that follow from one training set. Refuses what does not fit it."""
        return self


class Recipe(Runtime):
    """A task narrows `model`, `data` and `loss`, and may add groups."""

    task: str = Field(description="What to train.")
    output: str | None = Field(None, min_length=1, description="The run's folder. Default: `runs/<task>`.")
    model: ModelSettings
    adapter: AdapterSettings = AdapterSettings()
    data: DataSettings
    loss: LossSettings = LossSettings()
    train: TrainSettings = TrainSettings()
    parallel: ParallelSettings = ParallelSettings()
