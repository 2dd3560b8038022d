"""A table model: an encoder for each input column, a combiner, and a decoder for each target; or an ensemble."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from regraft.core.errors import DataError, ModelError, SettingsError, summarize
from regraft.core.progress import log
from regraft.core.tokens import Tokens
from regraft.data.cells import BadRow, columns_named, dataframe_rows
from regraft.data.spelling import DateOrder, DecimalMark, Spelling, Spellings
from regraft.data.store import chunks
from regraft.models.backbone import Backbone
from regraft.models.embedders.embedder import Embedder
from regraft.models.load_plan import Placement
from regraft.models.loading.load_report import damage_message
from regraft.models.loading.source import Source
from regraft.models.model import FilesWriter, Floats, Model, without_truncation_warnings
from regraft.models.settings import AdapterSettings, OpeningSettings
from regraft.tasks.tables.columns.schema import Schema
from regraft.tasks.tables.columns.targets import Extras, Target
from regraft.tasks.tables.columns.types import Category, Features
from regraft.tasks.tables.ensemble.blend import Ensemble
from regraft.tasks.tables.image_encoders import ImageEncoders
from regraft.tasks.tables.network.layers import COMBINERS, ColumnLayer, Vectors
from regraft.tasks.tables.settings import CombinerSettings
from regraft.tasks.tables.text_encoders import EmbedFrozen, TextEncoders
from regraft.training.objective import LazyDataset

WEIGHTS_FILE = "table.safetensors"
ROWS_AT_ONCE = 512
MOST_HELD = 256  # Of a set with more labels, the outputs are made when they are asked for.
NO_EXTRAS = Extras()
CHECK_TEXTS = ("A short text.", "It arrived late, and it did not fit at all.")

Row = Mapping[str, Any]  # By column, the value that its `read` gave.


class Blueprint(NamedTuple):
    schema: Schema
    encoders: TextEncoders
    images: ImageEncoders
    combiner: CombinerSettings | None  # None for an ensemble.
    widths: dict[str, int]  # Of each column's embeddings.


class Prepared(NamedTuple):
    """Rows, with all that training does not change already computed."""

    features: dict[str, Features]
    texts: dict[str, list[str | None]]  # For the columns whose backbone is trained.
    pictures: dict[str, list[Any]]  # Likewise.
    size: int

    def take(self, rows: list[int]) -> "Prepared":
        """Of a model whose backbones are all frozen."""
        return Prepared({name: own.take(rows) for name, own in self.features.items()}, {}, {}, len(rows))


def _embed_directly(reader: Embedder, texts: list[str]) -> Floats:
    vectors: Floats = reader.embed(texts, "document")
    return vectors


class TabularModel(Model):
    """Get one from `regraft.load` or `regraft.train`."""

    kind = "tabular"
    settings_type = OpeningSettings

    def __init__(self, source: Source, settings: Any, placement: Placement, fresh: Blueprint | None = None) -> None:
        super().__init__(source, settings, placement)
        blueprint = fresh or _read_blueprint(source, settings, placement)
        self.schema, self.encoders, self.images, self.combining, self.widths = blueprint
        self._noted: set[str] = set()
        self._far = Counter[str]()
        self.calibrate: Callable[[TabularModel], object] | None = None  # In a run that has held-out rows.
        self.calibrated = False  # For the weights as they are now.
        self.ensemble = None if self.combining else Ensemble(self.schema)
        if fresh is None and source.damaged and not placement.inspecting:
            raise ModelError(damage_message(f"{source.name}/{source.damaged[0]}"))
        if self.combining:
            self._build_network(self.combining, None if fresh else source)
        elif self.ensemble and not fresh:
            self.ensemble.read(source)
        self.card = "A table model", None, f"model.predict([{dict.fromkeys(c.name for c in self.schema.inputs)!r}])"
        self.check_inputs = [
            dict.fromkeys(self.encoders.readers, text) | dict.fromkeys(self.images.readers, text and _drawn(text))
            for text in (*CHECK_TEXTS, None)
        ]
        self.eval()

    def _build_network(self, combining: CombinerSettings, saved: Source | None) -> None:
        self.columns, sizes = nn.ModuleList(), {}
        for column in self.schema.inputs:
            reader = self.encoders.readers.get(column.name) or self.images.readers.get(column.name)
            damped = bool(reader and combining.regularized)
            layer = ColumnLayer(column.features([None]), self.widths[column.name], combining.dropout or 0.0, damped)
            self.columns.append(layer)
            sizes[column.name] = layer.width + (reader.width if reader else 0)
        self.combiner = COMBINERS[combining.type](sizes, combining)
        self.decoders = nn.ModuleList()
        for target in self.schema.targets:
            self.decoders.append(decoder := nn.Linear(self.combiner.width, target.width))
            decoder.bias.data = target.prior_outputs()
        if saved:
            try:
                self._own_layers().load_state_dict(saved.tensors(WEIGHTS_FILE))
            except RuntimeError as error:
                raise ModelError(f"The weights in {saved.name} do not fit its columns: {summarize(error)}") from None
        self._own_layers().to(self.device)

    @property
    def leaderboard(self) -> list[dict[str, Any]]:
        """Of an ensemble: for each target, how each member did on rows that chose nothing."""
        return self.ensemble.leaderboard if self.ensemble else []

    def predict(
        self,
        table: Any,
        *,
        decimal: DecimalMark | None = None,
        dates: DateOrder | None = None,
        probabilities: bool = False,
        interval: float | None = None,
    ) -> Any:
        """The data frame, or a frame of the list of dicts or the Dataset, with the predictions added.

        `decimal` and `dates` settle cells such as 1,234 and 03/04/2025, as the `data.*` keys of those names do.
        `probabilities` adds each class's. `interval`, such as 0.9, adds a low and a high end to each number.
        """
        import pandas

        if isinstance(table, str | Path):
            raise DataError("predict takes a data frame or a list of dicts. For a file, use `regraft predict`.")
        added_columns(self.schema, extras := Extras(probabilities, interval))
        frame = table.to_pandas() if hasattr(table, "to_pandas") else pandas.DataFrame(table)
        with self.truncation_warning():
            rows = self.read(list(dataframe_rows(frame)), Spelling(decimal, dates), Path())
            added = without_truncation_warnings(self.predict_rows, rows, extras)
        return frame.assign(**{name: pandas.Series(values).array for name, values in added.items()})

    def read(self, records: Sequence[Mapping[str, Any]], spelling: Spelling, folder: Path | None = None) -> list[Row]:
        """Pictures' paths begin at `folder`. Without one, no file is opened."""
        present, spellings = {name for record in records for name in record}, Spellings(records, spelling)
        rows: list[dict[str, Any]] = [{} for _ in records]
        for column in self.schema.inputs if records else ():
            names = columns_named(column.name, present)
            if len(names) != 1:
                raise DataError(f"Row 1 has no column {column.name!r}. Its columns are: {list(records[0])!r:.300}.")
            for number, (row, record) in enumerate(zip(rows, records, strict=True), 1):
                try:
                    row[column.name] = column.read(record.get(names[0]), spellings.of(names[0]), folder)
                except BadRow as problem:
                    raise DataError(f"Row {number}: {problem}.") from None
        return list(rows)

    def predict_rows(self, rows: Sequence[Row], extras: Extras = NO_EXTRAS) -> dict[str, list[Any]]:
        """The columns that `predict` adds, by name."""
        return predictions(self.schema.targets, self.outputs(self.prepare(rows)), extras)

    def prepare(self, rows: Sequence[Row], embed: EmbedFrozen = _embed_directly, fit: bool = False) -> Prepared:
        """`fit` is for the training rows, on which frozen vectors are centred."""
        features, texts, pictures = {}, {}, {}
        for column in self.schema.inputs:
            name, values = column.name, [row.get(column.name) for row in rows]
            features[name] = own = column.features(values)
            if isinstance(column, Category) and not fit:
                self._note_unknown(column, values)
            self._far[name] += 0 if fit else column.count_far(values)
            if name in self.encoders.trained:
                texts[name] = values
            elif name in self.images.trained:
                pictures[name] = values
            elif name in self.images.readers:
                vectors = self.images.frozen_vectors(name, values, embed is not _embed_directly, fit)
                features[name] = own._replace(dense=np.hstack([own.dense, vectors]))
            elif name in self.encoders.readers and (not self.ensemble or self.ensemble.reads_text_vectors):
                vectors = self.encoders.frozen_vectors(name, values, embed, fit)
                features[name] = own._replace(dense=np.hstack([own.dense, vectors]))
        self.num_truncated += self.encoders.take_cut()
        return Prepared(features, texts, pictures, len(rows))

    def tokenize(self, prepared: Prepared, rows: Sequence[int]) -> list[dict[str, Tokens | None]]:
        """For each row, its sequence in each column whose backbone is trained."""
        columns = {
            name: self.encoders.tokenize(name, [own[row] for row in rows]) for name, own in prepared.texts.items()
        }
        self.num_truncated += self.encoders.take_cut()
        return [{name: sequences[place] for name, sequences in columns.items()} for place in range(len(rows))]

    def encode(self, prepared: Prepared, rows: Sequence[int], tokens: Sequence[Mapping[str, Tokens | None]]) -> Vectors:
        read = self.encoders({name: [row[name] for row in tokens] for name in prepared.texts}, self.device)
        read |= self.images({name: [own[row] for row in rows] for name, own in prepared.pictures.items()}, self.device)
        vectors = {}
        for layer, (name, features) in zip(self.columns, prepared.features.items(), strict=True):
            own = layer(features.take(rows), self.device)
            vectors[name] = torch.cat([own, read[name]], 1) if name in read else own
        return vectors

    def forward(self, vectors: Vectors) -> list[Tensor]:
        """For each target, [rows, its width]."""
        combined = self.combiner(vectors)
        return [decoder(combined) for decoder in self.decoders]

    def encode_all(self, prepared: Prepared) -> Iterator[Vectors]:
        for start in range(0, prepared.size, ROWS_AT_ONCE):
            rows = list(range(start, min(start + ROWS_AT_ONCE, prepared.size)))
            yield self.encode(prepared, rows, self.tokenize(prepared, rows))

    def outputs(self, prepared: Prepared) -> list[Any]:
        """For each target, what gives [rows, its width] on the CPU for any rows: a tensor, unless that is too large."""
        parts = [[torch.empty(0, target.width) for target in self.schema.targets]]
        if self.ensemble:
            for rows in chunks(range(prepared.size), 8 * ROWS_AT_ONCE):
                parts.append(self.ensemble.outputs(prepared.take(rows).features, len(rows)))
            return [torch.cat(own) for own in zip(*parts, strict=True)]
        with self.inference():
            return self.decoded(self.encode_all(prepared))

    def decoded(self, batches: Iterable[Vectors]) -> list[Any]:
        def decode(decoder: nn.Module, rows: Any) -> Tensor:
            with torch.no_grad():
                return torch.as_tensor(decoder(combined[rows].to(self.device))).cpu()

        combined = torch.cat([torch.empty(0, self.combiner.width), *(self.combiner(own).cpu() for own in batches)])
        each = [LazyDataset(len(combined), partial(decode, decoder)) for decoder in self.decoders]
        return [own if t.width > MOST_HELD else own[:] for t, own in zip(self.schema.targets, each, strict=True)]

    @property
    def backbones(self) -> list[Backbone]:
        return [embedder.backbone for embedder in self.encoders.embedders]

    def prepare_for_training(self, adapter: AdapterSettings | None = None, recompute: bool = False) -> AdapterSettings:
        """Each text encoder gets the adapter that its own settings ask for."""
        self.encoders.prepare_for_training(recompute)
        return adapter or AdapterSettings()

    def check_outputs(self, inputs: Sequence[Any]) -> Floats:
        columns = [column for column in self.schema.inputs if column.type == "image"]
        rows = [{**row, **{own.name: own.read(row.get(own.name)) for own in columns}} for row in inputs]
        outputs: Floats = torch.cat([own[:] for own in self.outputs(self.prepare(rows))], 1).numpy()
        return outputs

    def saved_settings(self) -> dict[str, Any]:
        return {"combiner": self.combining and self.combining.model_dump(), "widths": self.widths}

    def describe(self) -> dict[str, Any]:
        encoders = {name: reader.describe() for name, reader in self.encoders.readers.items()}
        first = next(iter(encoders.values()), {"path": "packed", "reason": "it has no backbone, so nothing is padded"})
        return {
            **{key: first.get(key) for key in ("path", "reason", "pooling", "tokenizer")},
            "columns": {column.name: f"{column.type} ({column.reason})" for column in self.schema.columns},
            **({"combiner": self.combining.type} if self.combining else {"leaderboard": self.leaderboard}),
            "encoders": encoders | {name: {"model": own.plan.source.name} for name, own in self.images.readers.items()},
        }

    def bases(self) -> list[Source]:
        return [*super().bases(), *self.images.bases()]

    def resume(self, checkpoint: Path) -> None:
        if self.ensemble:
            self.ensemble.read(saved := Source(str(checkpoint.resolve())))
            for target, own in zip(self.schema.targets, read_schema(saved).targets, strict=True):
                target.fit = own.fit

    def warn_of_truncation(self, since: int = 0) -> None:
        super().warn_of_truncation(since)
        for name, count in (+self._far).items():
            log.warning(
                "%d values of %r lie far beyond those of training, so their predictions are doubtful.", count, name
            )
        self._far.clear()

    def check_savable(self, final: Path) -> None:
        for plan, embedder in zip(self.encoders.plans, self.encoders.embedders, strict=True):
            if plan.trained:
                embedder.check_savable(final)

    def writer(self) -> Callable[[Path, Path], None]:
        if self.calibrate and not self.calibrated:
            self.calibrate(self)
        return super().writer()

    def _files_writer(self) -> FilesWriter:
        write_encoders = self.encoders.writer()

        def write(draft: Path, final: Path) -> dict[str, Any]:
            saved = {**write_encoders(draft, final), **self.images.write(draft, final), "schema": self.schema.as_json()}
            if self.ensemble:
                return saved | {"ensemble": self.ensemble.write(draft)}
            save_file(self._own_layers().state_dict(), draft / WEIGHTS_FILE)
            return saved

        return write

    def _note_unknown(self, column: Category, values: Sequence[Any]) -> None:
        given = [value for value in values if value is not None]
        unknown = sum(value not in column.places for value in given)
        if unknown > max(len(given) / 2, 10) and column.name not in self._noted:
            self._noted.add(column.name)
            log.warning(
                "%d of %d values of %r are new to the model, so they tell it nothing.", unknown, len(given), column.name
            )

    def _own_layers(self) -> nn.Module:
        return nn.ModuleDict({"columns": self.columns, "combiner": self.combiner, "decoders": self.decoders})


def predictions(targets: Sequence[Target], outputs: Sequence[Any], extras: Extras) -> dict[str, list[Any]]:
    added: dict[str, list[Any]] = {}
    for target, own in zip(targets, outputs, strict=True):
        for rows in in_slices(len(own)):
            for ending, values in target.predict(own[rows], extras).items():
                added.setdefault(f"{target.name}_{ending}", []).extend(values)
    return added


def added_columns(schema: Schema, extras: Extras) -> list[str]:
    """Refuses extras that the model cannot give."""
    types = {target.column.type for target in schema.targets}
    if extras.interval is not None and not ("number" in types and 0 < extras.interval < 1):
        raise SettingsError("interval is a share between 0 and 1, such as 0.9, for a target that is a number.")
    if extras.probabilities and types <= {"number", "vector"}:
        raise SettingsError("probabilities is for a target that has classes. For a number, set interval=0.9.")
    return list(predictions(schema.targets, [torch.empty(0, target.width) for target in schema.targets], extras))


def in_slices(size: int) -> list[slice]:
    return [slice(start, start + ROWS_AT_ONCE) for start in range(0, size or 1, ROWS_AT_ONCE)]


def read_schema(source: Source) -> Schema:
    if source.manifest.get("kind") != TabularModel.kind:
        raise ModelError(f"{source.name} is not a table model. Make one with `regraft train task=tabular`.")
    return Schema.from_json(source.manifest["schema"])


def _read_blueprint(source: Source, settings: OpeningSettings, placement: Placement) -> Blueprint:
    schema, saved = read_schema(source), source.manifest["settings"]
    encoders = TextEncoders.open(source, settings, placement)
    images = ImageEncoders.open(source, placement, settings.trust_remote_code)
    return Blueprint(
        schema, encoders, images, saved["combiner"] and CombinerSettings(**saved["combiner"]), saved["widths"]
    )


def _drawn(text: str) -> str:
    """A small picture that follows from the text, in base64."""
    Image.frombytes("RGB", (4, 4), text.encode().ljust(48)[:48]).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
