"""The recipe of `task=tabular`, and how its defaults follow from the table."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, field_validator

from regraft.core.errors import SettingsError
from regraft.core.progress import log
from regraft.core.settings import flatten, merge
from regraft.data.cells import columns_named
from regraft.models.settings import AdapterSettings
from regraft.tasks.tables.columns.types import Column, TypeName
from regraft.tasks.tables.ensemble.blend import MEMBERS
from regraft.tasks.tables.settings import (
    DEFAULT_IMAGE_ENCODER,
    CombinerSettings,
    EncoderSettings,
    InputFeature,
    OutputFeature,
    TableDataSettings,
    TableModelSettings,
)
from regraft.training.recipe import Recipe
from regraft.training.task import ResolvedSettings

MOST_EPOCHS = 200
FEWEST_STEPS_BETWEEN_EVALUATIONS = 25
EMBEDDED, EMBEDDING_WIDTH = ("category", "set", "text"), 8
FOR_IMAGES = {"model", "trainable", "adapter", "learning_rate"}  # Of an encoder's settings.
MOST_RAMPS = 6
# A regularized network's weight decay forgets over so many epochs. So the more rows there are, the weaker it is.
EPOCHS_REMEMBERED, MOST_DECAY = 50, 1.0
TIME_LIMIT = 1800.0
FEWEST_ROWS, MOST_OUTPUTS = 20, 100  # For an ensemble.
# A step fits one member.
FOR_AN_ENSEMBLE = {"train.max_steps": len(MEMBERS), "train.eval_every": 1, "train.save_every": 1, "train.keep": "last"}
FOR_EITHER = ("seed", "trackers", "tensorboard", "keep_checkpoints", "max_tokens", "precision", "best_metric")


class TabularRecipe(Recipe):
    model: TableModelSettings = TableModelSettings()
    data: TableDataSettings
    quality: Literal["fast", "best"] | None = Field(
        None, description="One network, or an ensemble. Default: `best`, unless a setting is of one network's training."
    )
    time_limit: PositiveFloat | None = Field(None, description="Seconds for `quality=best`. Default: 1,800.")
    input_features: list[InputFeature] | None = Field(
        None,
        min_length=1,
        description="Column names, or `{name, type, encoder, width, missing, ...}`. Default: all the others.",
    )
    output_features: list[OutputFeature] = Field(
        min_length=1, description="Column names, or `{name, type, weight, loss, class_weights, threshold, ...}`."
    )
    types: dict[str, TypeName] = Field({}, description="Column to type, to override some while the rest are inferred.")
    encoder: EncoderSettings = EncoderSettings()
    combiner: CombinerSettings = CombinerSettings()

    @field_validator("input_features", "output_features", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | int | dict) else given

    def quality_for(self, rows: Sequence[Mapping[str, Any]], targets: Sequence[Column]) -> str:
        if self.quality == "fast" and self.time_limit:
            raise SettingsError("time_limit is for quality=best. To bound one network, set train.epochs.")
        is_asked = self.quality == "best" or bool(self.time_limit)
        if self.quality == "fast" or (not is_asked and any(self._of_a_network(as_asked=True))):
            return "fast"
        is_recorded = self.train.max_steps == len(MEMBERS)  # A run's own recipe.yaml spells out every default.
        if key := next(self._of_a_network(as_asked=not is_recorded), None):
            raise SettingsError(f"{key} is for one network, and has no effect on quality=best. Set quality=fast.")
        obstacle = f"at least {FEWEST_ROWS} rows" if len(rows) < FEWEST_ROWS else None
        for column in targets:
            if _outputs(column, [row[column.name] for row in rows if row[column.name] is not None]) > MOST_OUTPUTS:
                obstacle = f"at most {MOST_OUTPUTS} classes, labels or numbers in a target, unlike {column.name!r}"
        if obstacle and is_asked:
            raise SettingsError(f"quality=best needs {obstacle}. Set quality=fast.")
        if obstacle:
            log.info("Training one network, since an ensemble needs %s.", obstacle)
        return "fast" if obstacle else "best"

    def with_encoders(self, inputs: list[InputFeature]) -> list[InputFeature]:
        inputs = [f.updated({"encoder": self._resolve_encoder(f)}) if f.type == "text" else f for f in inputs]
        alone = not any(f.type == "text" and f.encoder and f.encoder.backbone for f in inputs)
        inputs = [f.updated({"encoder": self._resolve_vision(f, alone)}) if f.type == "image" else f for f in inputs]
        for_texts = self.encoder.model_dump(exclude_none=True).keys() - FOR_IMAGES
        if for_texts and backbones_of(inputs) and not any(f.type == "text" for f in inputs):
            raise SettingsError(f"No input is a text, so encoder.{min(for_texts)} has no effect.")
        trains = self.adapter.rank or self.encoder.adapter or self.encoder.trainable
        if (trains and not backbones_of(inputs)) or (self.model.quantize and alone):
            raise SettingsError("No input is a text with a backbone, so there is none to train, adapt or quantize.")
        if not backbones_of(inputs) and self.model.name != TableModelSettings().name:
            log.warning("No input is a text with a backbone, so %s is not used.", self.model.name)
        return inputs

    def for_ensemble(self, inputs: list[InputFeature]) -> ResolvedSettings:
        limit = self.time_limit or TIME_LIMIT
        return {"quality": "best", "time_limit": limit, "input_features": inputs, **FOR_AN_ENSEMBLE}

    def for_network(self, inputs: list[InputFeature], rows: int, held_out: bool) -> ResolvedSettings:
        trained, regularized = any(own.trainable for _, own in backbones_of(inputs)), self.combiner.regularized
        if regularized and trained:
            raise SettingsError("combiner.regularized is for frozen backbones. Set it to false, or train none.")
        if regularized is None:  # It learns more slowly, which a run of a given length may not have the steps for.
            regularized = held_out and not (trained or self._has_length)
        training = self._for_rows(rows, held_out, trained, regularized)
        return {"quality": "fast"} | self._for_inputs(inputs, rows, regularized) | training

    @property
    def _has_length(self) -> bool:
        return "epochs" in self.train.model_fields_set or bool(self.train.max_steps)

    def _for_inputs(self, inputs: list[InputFeature], rows: int, regularized: bool) -> ResolvedSettings:
        inputs = [f.updated({"width": f.width or EMBEDDING_WIDTH}) if f.type in EMBEDDED else f for f in inputs]
        # A text or a picture brings hundreds of features, and so overfits sooner.
        layers, dropout = (1, 0.4) if any(feature.type in ("text", "image") for feature in inputs) else (2, 0.2)
        combiner = {"layers": layers, "dropout": dropout if self.model.dropout is None else self.model.dropout}
        numbers = sum(feature.type == "number" for feature in inputs)
        if self.combiner.ramps and not numbers:
            raise SettingsError("No input is a number, so combiner.ramps has no effect. Set it to 0.")
        ramps = min(MOST_RAMPS, rows // numbers) if regularized and numbers else 0  # In all, no more than the rows.
        combiner |= {"regularized": regularized, "ramps": ramps}
        combiner |= self.combiner.model_dump(exclude_none=True)
        names = [feature.name for feature in inputs]
        groups = [[(columns_named(name, names) or [name])[0] for name in own] for own in self.combiner.groups or ()]
        if groups and (odd := {*groups[0], *groups[1]} ^ {*names}):
            raise SettingsError(f"combiner.groups must hold all the inputs and nothing else, unlike {min(odd)!r}.")
        return {"input_features": inputs, "combiner": self.combiner.updated(combiner | {"groups": groups or None})}

    def _for_rows(self, rows: int, held_out: bool, trained: bool, regularized: bool) -> ResolvedSettings:
        """Given no length, it trains until it stops improving. That has no end to decay towards."""
        train, steps = self.train, math.ceil(rows / self.train.batch_size)
        defaults: ResolvedSettings = {"learning_rate": 1e-3}
        if regularized:
            rate = train.learning_rate or 2e-3
            decay = min(round(1 / (rate * steps * EPOCHS_REMEMBERED), 6), MOST_DECAY)
            defaults = {"learning_rate": rate, "weight_decay": decay}
        if not self._has_length:
            defaults |= {"epochs": MOST_EPOCHS, "schedule": "constant", "warmup": float(math.ceil(steps / 10))}
            if held_out:
                defaults["early_stop"] = 2 if trained else 5
                defaults["eval_every"] = steps * math.ceil(FEWEST_STEPS_BETWEEN_EVALUATIONS / steps)
        given = train.model_dump(exclude_unset=True, exclude_none=True)
        return {f"train.{key}": value for key, value in defaults.items() if key not in given}

    def _of_a_network(self, as_asked: bool) -> Iterator[str]:
        """The settings that only one network has a use for: all that are given, or those unlike an ensemble's."""
        groups: Any = {"train": True, "combiner": True, "adapter": True, "model": {"dropout"}, "parallel": {"workers"}}
        given = flatten(self.model_dump(include=groups, exclude_unset=as_asked, exclude_defaults=not as_asked))
        # Any other key of the combiner brings its type along, which the user may never have written.
        for key, value in sorted(given.items(), key=lambda item: item[0] == "combiner.type"):
            is_ours = value is None or (not as_asked and value == FOR_AN_ENSEMBLE.get(key))
            if not (is_ours or key.removeprefix("train.") in FOR_EITHER or (key, value) == ("parallel.workers", 1)):
                yield key
        features = list(map(InputFeature.model_validate, self.input_features or ()))
        encoders = [self.encoder, *(feature.encoder for feature in features if feature.encoder)]
        yield from ["encoder.trainable"] * any(own.trainable for own in encoders)
        yield from ["encoder.adapter"] * any(own.adapter not in (None, AdapterSettings()) for own in encoders)
        yield from ["A column's width"] * any(feature.width for feature in features)
        targets = map(OutputFeature.model_validate, self.output_features)
        yield from ["class_weights beside a threshold"] * any(own.class_weights and own.threshold for own in targets)
        yield from ["loss.function"] * bool(self.loss.function)
        yield from ["More than one process"] * (
            torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        )

    def _resolve_vision(self, feature: InputFeature, alone: bool) -> EncoderSettings:
        """With no text to read, `model` is the pictures' backbone."""
        own = feature.encoder.model_dump(exclude_none=True) if feature.encoder else {}
        if stray := own.keys() - FOR_IMAGES:
            raise SettingsError(f"{feature.name!r} is an image, so encoder.{min(stray)} has no effect.")
        named = self.encoder.model or (self.model.name if self.model.name != TableModelSettings().name else None)
        shared = self.encoder.model_dump(include={"trainable", "adapter", "learning_rate"}, exclude_none=True)
        return self._with_training(
            feature, {"model": (alone and named) or DEFAULT_IMAGE_ENCODER}, merge(shared, own), own
        )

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
        return self._with_training(feature, defaults, asked, own)

    def _with_training(
        self, feature: InputFeature, defaults: ResolvedSettings, asked: ResolvedSettings, own: ResolvedSettings
    ) -> EncoderSettings:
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


def backbones_of(inputs: list[InputFeature]) -> list[tuple[InputFeature, EncoderSettings]]:
    return [(feature, feature.encoder) for feature in inputs if feature.encoder and feature.encoder.model]


def _outputs(target: Column, values: list[Any]) -> int:
    if target.type == "vector":
        return len(values[0]) if values else 0
    return 1 if target.type == "number" else len(set().union(*values) if target.type == "set" else set(values))
