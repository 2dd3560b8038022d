"""The settings of a table model: its columns, their encoders, and the combiner."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from regraft.core.settings import Settings
from regraft.data.settings import DataSettings, ReadingSettings
from regraft.models.embedders.settings import EmbedderSettings
from regraft.models.settings import AdapterSettings, Pooling
from regraft.tasks.tables.columns.targets import ThresholdMetric
from regraft.tasks.tables.columns.types import TypeName

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_MEDIA_ENCODERS = {"image": "facebook/dinov2-small", "audio": "openai/whisper-tiny"}
Share = Annotated[float, Field(gt=0, lt=1)]
Name = Annotated[str, Field(coerce_numbers_to_str=True)]  # YAML reads a column called 2024 as a number.


class TableModelSettings(EmbedderSettings):
    name: str = Field(DEFAULT_ENCODER, min_length=1, description="The text columns' backbone. `model=NAME` is short.")


class TableReadingSettings(ReadingSettings):
    weight: Name | None = Field(None, description="A column of row weights, for the loss and the metrics.")
    split: Name | None = Field(None, description="A column of `train`, `validation` and `test`. Default: `split`.")


class TableDataSettings(TableReadingSettings, DataSettings):
    group: Name | None = Field(None, description="A column whose rows stay on one side of every split.")
    time: Name | None = Field(None, description="A column of dates or numbers. The latest rows are held out.")
    stratify: Name | None = Field(None, description="The column that splits follow. Default: the first target.")
    test: Share | None = Field(None, description="A fraction of the rows that is only reported on, as `test/...`.")


class EncoderSettings(Settings):
    """The encoder settings of one text, image or audio column, or as `encoder.*` of all of them."""

    model: str | None = Field(None, description="Its backbone. Default: `model.name`.")
    backbone: bool | None = Field(None, description="False leaves only the n-grams. Default: true.")
    trainable: bool | None = Field(None, description="Train the backbone. Default: only if it has an adapter.")
    adapter: AdapterSettings | None = None
    quantize: Literal["none", "nf4", "int8"] | None = Field(None, description="Default: `model.quantize`.")
    pooling: Pooling | None = Field(None, description="Default: `model.pooling`.")
    max_length: PositiveInt | None = Field(None, description="Default: `model.max_length`.")
    learning_rate: NonNegativeFloat | None = Field(None, description="The backbone's. Default: 1e-4; adapter 3e-4.")
    ngrams: int | None = Field(None, ge=0, le=5, description="TF-IDF over runs of up to so many words. Default: 2.")

    @field_validator("model", mode="before")
    @classmethod
    def _from_long_form(cls, value: Any) -> Any:
        return value["name"] if isinstance(value, dict) and value.keys() == {"name"} else value


class Feature(Settings):
    name: Name
    type: TypeName | None = None
    true_label: Name | None = None
    separator: str | None = Field(None, min_length=1)
    fill: Any = None  # The value to impute for a missing cell.

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | int) else value


class InputFeature(Feature):
    encoder: EncoderSettings | None = None
    width: PositiveInt | None = None  # The embedding size for a category, a set or n-grams.
    missing: Literal["mean", "mode", "drop"] | None = None


class OutputFeature(Feature):
    weight: PositiveFloat = 1.0
    loss: Literal["squared", "huber"] | None = None
    class_weights: Literal["balanced"] | dict[Name, PositiveFloat] | None = None
    threshold: Share | ThresholdMetric | None = None

    @field_validator("class_weights", mode="before")
    @classmethod
    def _keys_as_text(cls, value: Any) -> Any:
        return {str(name): weight for name, weight in value.items()} if isinstance(value, dict) else value


class CombinerSettings(Settings):
    type: Literal["concat", "transformer", "comparator"] = Field("concat", description="`combiner=TYPE` is short.")
    width: PositiveInt = Field(128, description="Of its layers.")
    layers: int | None = Field(None, ge=0, description="Dense layers or blocks. Default: 2, or 1 with text.")
    dropout: float | None = Field(None, ge=0, lt=1, description="Default: `model.dropout`, else 0.2, or 0.4 with text.")
    ramps: int | None = Field(
        None, ge=0, le=64, description="Linear pieces for each number. Default: up to 6 if `regularized`, else 0."
    )
    regularized: bool | None = Field(
        None,
        description="For few rows: damps frozen backbones, and changes the defaults of `ramps`, the rate and the "
        "weight decay. Default: on, with held-out rows, no given length and no trained backbone.",
    )
    heads: PositiveInt | None = Field(None, description="`transformer`: attention heads. Default: 4.")
    groups: list[list[Name]] | None = Field(None, description="`comparator`: the two lists of columns to compare.")

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.heads and self.type != "transformer":
            raise ValueError("combiner.heads is only for combiner=transformer.")
        if self.type == "transformer" and self.width % (self.heads or 4):
            raise ValueError("combiner.width must be a multiple of combiner.heads.")
        has_two_groups = self.groups is not None and len(self.groups) == 2 and all(self.groups)
        if not (has_two_groups if self.type == "comparator" else self.groups is None):
            raise ValueError("combiner=comparator goes with two lists of columns: combiner.groups='[[a], [b, c]]'.")
        return self
