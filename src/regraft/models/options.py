"""The settings of every command that opens a model."""

from pydantic import Field, PositiveInt

from regraft.data.settings import ReadingSettings
from regraft.engine.parallel.settings import ParallelSettings
from regraft.models.settings import OpeningSettings, Runtime


class LoadOptions(Runtime):
    """Each kind of model narrows `model` to its own settings."""

    task: str | None = Field(None, description="Needed only where the model's files do not tell it.")
    model: OpeningSettings
    max_tokens: PositiveInt | None = Field(None, description="Tokens in one forward pass. Default: by device.")


class DataOptions(LoadOptions):
    data: ReadingSettings = ReadingSettings()
    parallel: ParallelSettings = ParallelSettings()
