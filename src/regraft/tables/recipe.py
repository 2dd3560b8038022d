"""The recipe of `task=tabular`, and how its defaults follow from the table."""

import math
from typing import Any

from pydantic import Field, PrivateAttr, field_validator

from regraft.backbone.settings import AdapterSettings
from regraft.errors import SettingsError
from regraft.io.cells import columns_named
from regraft.io.settings import ReadingSettings
from regraft.progress import log
from regraft.settings import merge
from regraft.tables.columns.schema import Schema
from regraft.tables.columns.types import TypeName
from regraft.tables.settings import CombinerSettings, EncoderSettings, InputFeature, OutputFeature, TableModelSettings
from regraft.tasks.base import DataOptions, Recipe

MOST_EPOCHS = 200
FEWEST_STEPS_BETWEEN_EVALUATIONS = 25
EMBEDDING_WIDTH = 8


class TabularRecipe(Recipe):
    holds_out_rows = True

    model: TableModelSettings = TableModelSettings()
    input_features: list[InputFeature] | None = Field(
        None,
        min_length=1,
        description="Column names, or `{name, type, encoder, width, separator, true_label}`. Default: all the others.",
    )
    output_features: list[OutputFeature] = Field(
        min_length=1, description="Column names, or `{name, type, weight, loss, class_weights, separator, true_label}`."
    )
    types: dict[str, TypeName] = Field({}, description="Column to type, to override some while the rest are inferred.")
    encoder: EncoderSettings = EncoderSettings()
    combiner: CombinerSettings = CombinerSettings()

    @field_validator("input_features", "output_features", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | int | dict) else given

    def resolve_inputs(self, inputs: list[InputFeature]) -> None:
        self.input_features = inputs
        for feature in inputs:
            if feature.type in ("category", "set", "text"):
                feature.width = feature.width or EMBEDDING_WIDTH
            if feature.type == "text":
                feature.encoder = self._resolve_encoder(feature)
        if not self.backbone_inputs:
            if self.adapter.rank or self.encoder.adapter or self.encoder.trainable or self.model.quantize:
                raise SettingsError("No input is a text with a backbone, so there is none to train, adapt or quantize.")
            if self.model.name != TableModelSettings().name:
                log.warning("No input is a text with a backbone, so %s is not used.", self.model.name)
        combiner, has_text = self.combiner, any(feature.type == "text" for feature in inputs)
        # A text brings thousands of features, and so overfits sooner.
        combiner.layers = (1 if has_text else 2) if combiner.layers is None else combiner.layers
        if combiner.dropout is None:
            combiner.dropout = (0.4 if has_text else 0.2) if self.model.dropout is None else self.model.dropout
        if combiner.groups:
            names = [feature.name for feature in inputs]
            combiner.groups = [
                [(columns_named(name, names) or [name])[0] for name in group] for group in combiner.groups
            ]
            if odd := {*combiner.groups[0], *combiner.groups[1]} ^ {*names}:
                raise SettingsError(f"combiner.groups must hold all the inputs and nothing else, unlike {min(odd)!r}.")

    def resolve_training(self, rows: int, held_out: bool) -> None:
        """Given no length, it trains until it stops improving. That has no end to decay towards."""
        train, given = self.train, self.train.model_fields_set.copy()
        self.check_held_out(held_out)
        train.learning_rate = 1e-3 if train.learning_rate is None else train.learning_rate
        if "epochs" in given or train.max_steps:
            return
        steps = math.ceil(rows / train.batch_size)
        train.epochs = MOST_EPOCHS
        train.schedule = train.schedule if "schedule" in given else "constant"
        train.warmup = train.warmup if "warmup" in given else float(math.ceil(steps / 10))
        if held_out:
            slow = any(encoder.trainable for encoder in self.backbone_inputs.values())
            train.early_stop = train.early_stop or (2 if slow else 5)
            train.eval_every = train.eval_every or steps * math.ceil(FEWEST_STEPS_BETWEEN_EVALUATIONS / steps)

    @property
    def backbone_inputs(self) -> dict[str, EncoderSettings]:
        return {f.name: f.encoder for f in self.input_features or () if f.encoder and f.encoder.backbone}

    def _resolve_encoder(self, feature: InputFeature) -> EncoderSettings:
        own = feature.encoder.model_dump(exclude_none=True) if feature.encoder else {}
        asked = merge(self.encoder.model_dump(exclude_none=True), own)
        if asked.get("backbone") is False:
            if stray := own.keys() - {"backbone", "ngrams"}:
                raise SettingsError(f"{feature.name!r} has no backbone, so encoder.{min(stray)} has no effect.")
            if asked.get("ngrams") == 0:
                raise SettingsError(f"{feature.name!r} has neither a backbone nor n-grams, so nothing would read it.")
            return EncoderSettings(backbone=False, ngrams=asked.get("ngrams", 2))
        shared = self.model.model_dump(include={"quantize", "pooling", "max_length"})
        defaults = {"model": self.model.name, "backbone": True, "ngrams": 2, **shared}
        if own.get("trainable") is False and "adapter" not in own:
            asked["adapter"] = {}
        else:
            defaults["adapter"] = self.adapter.model_dump(exclude_none=True)
        encoder = EncoderSettings.parse(merge(defaults, asked))
        adapted = (encoder.adapter or AdapterSettings()) != AdapterSettings()
        if encoder.trainable is False and adapted:
            raise SettingsError(f"{feature.name!r} has an adapter, which would not be trained with trainable=false.")
        encoder.trainable = encoder.trainable or adapted
        if not encoder.trainable:
            if "learning_rate" in own or (encoder.learning_rate is not None and "trainable" not in own):
                raise SettingsError(
                    f"The backbone of {feature.name!r} is frozen. To train it, set encoder.trainable=true."
                )
            encoder.learning_rate = None
        elif encoder.learning_rate is None:
            encoder.learning_rate = 3e-4 if adapted else 1e-4
        return encoder


class TableReadingSettings(ReadingSettings):
    _schema: Schema = PrivateAttr()  # The model's, since its columns say how a table is read.


class TabularPredictOptions(DataOptions):
    data: TableReadingSettings = TableReadingSettings()


class TabularEvalOptions(TabularPredictOptions):
    importance: bool = Field(False, description="Add how much the loss rises when each input is shuffled.")
