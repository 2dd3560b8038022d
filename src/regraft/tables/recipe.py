"""The recipe of `task=tabular`, and how its defaults follow from the table."""

import math
from typing import Any

from pydantic import Field, field_validator

from regraft.backbone.settings import AdapterSettings
from regraft.errors import SettingsError
from regraft.io.cells import columns_named
from regraft.progress import log
from regraft.settings import merge
from regraft.tables.columns.types import TypeName
from regraft.tables.settings import CombinerSettings, EncoderSettings, InputFeature, OutputFeature, TableModelSettings
from regraft.tasks import Found, Recipe

MOST_EPOCHS = 200
FEWEST_STEPS_BETWEEN_EVALUATIONS = 25
EMBEDDED, EMBEDDING_WIDTH = ("category", "set", "text"), 8


class TabularRecipe(Recipe):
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

    def for_inputs(self, inputs: list[InputFeature]) -> Found:
        """The settings that follow from the inputs' types."""
        inputs = [f.updated({"width": f.width or EMBEDDING_WIDTH}) if f.type in EMBEDDED else f for f in inputs]
        inputs = [f.updated({"encoder": self._resolve_encoder(f)}) if f.type == "text" else f for f in inputs]
        if not backbones_of(inputs):
            if self.adapter.rank or self.encoder.adapter or self.encoder.trainable or self.model.quantize:
                raise SettingsError("No input is a text with a backbone, so there is none to train, adapt or quantize.")
            if self.model.name != TableModelSettings().name:
                log.warning("No input is a text with a backbone, so %s is not used.", self.model.name)
        # A text brings thousands of features, and so overfits sooner.
        layers, dropout = (1, 0.4) if any(feature.type == "text" for feature in inputs) else (2, 0.2)
        combiner = {"layers": layers, "dropout": dropout if self.model.dropout is None else self.model.dropout}
        combiner |= self.combiner.model_dump(exclude_none=True)
        names = [feature.name for feature in inputs]
        groups = [[(columns_named(name, names) or [name])[0] for name in own] for own in self.combiner.groups or ()]
        if groups and (odd := {*groups[0], *groups[1]} ^ {*names}):
            raise SettingsError(f"combiner.groups must hold all the inputs and nothing else, unlike {min(odd)!r}.")
        return {"input_features": inputs, "combiner": self.combiner.updated(combiner | {"groups": groups or None})}

    def for_rows(self, rows: int, held_out: bool, inputs: list[InputFeature]) -> Found:
        """Given no length, it trains until it stops improving. That has no end to decay towards."""
        train, steps = self.train, math.ceil(rows / self.train.batch_size)
        defaults: Found = {"learning_rate": 1e-3}
        if not ("epochs" in train.model_fields_set or train.max_steps):
            defaults |= {"epochs": MOST_EPOCHS, "schedule": "constant", "warmup": float(math.ceil(steps / 10))}
            if held_out:
                defaults["early_stop"] = 2 if any(own.trainable for own in backbones_of(inputs).values()) else 5
                defaults["eval_every"] = steps * math.ceil(FEWEST_STEPS_BETWEEN_EVALUATIONS / steps)
        given = train.model_dump(exclude_unset=True, exclude_none=True)
        return {f"train.{key}": value for key, value in defaults.items() if key not in given}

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
        if encoder.trainable or adapted:
            rate = (3e-4 if adapted else 1e-4) if encoder.learning_rate is None else encoder.learning_rate
            return encoder.updated({"trainable": True, "learning_rate": rate})
        if "learning_rate" in own or (encoder.learning_rate is not None and "trainable" not in own):
            raise SettingsError(f"The backbone of {feature.name!r} is frozen. To train it, set encoder.trainable=true.")
        return encoder.updated({"trainable": False, "learning_rate": None})


def backbones_of(inputs: list[InputFeature]) -> dict[str, EncoderSettings]:
    return {feature.name: feature.encoder for feature in inputs if feature.encoder and feature.encoder.backbone}
