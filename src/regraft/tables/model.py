"""A table model: an encoder for each input column, a combiner, and a decoder for each target."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from regraft.backbone.backbone import Backbone, Placement
from regraft.backbone.ledger import damage_of
from regraft.backbone.model import FilesWriter, Floats, Model, without_notices_of_cuts
from regraft.backbone.settings import AdapterSettings, OpeningSettings
from regraft.backbone.source import Source
from regraft.errors import DataError, ModelError, summarize
from regraft.io.cells import BadRow, columns_named, frame_rows
from regraft.io.spelling import DateOrder, Decimal, Spelling, Spellings
from regraft.progress import log
from regraft.retrieval.embedder import Embedder
from regraft.tables.columns.schema import Schema
from regraft.tables.columns.types import Category, Features
from regraft.tables.encoders import EmbedFrozen, TextEncoders
from regraft.tables.layers import COMBINERS, ColumnLayer, Vectors
from regraft.tables.settings import CombinerSettings
from regraft.tokens import Tokens

WEIGHTS_FILE = "table.safetensors"
ROWS_AT_ONCE = 512
CHECK_TEXTS = ("A short text.", "It arrived late, and it did not fit at all.")

Row = Mapping[str, Any]  # By column, the value that its `read` gave.


class Blueprint(NamedTuple):
    schema: Schema
    encoders: TextEncoders
    combiner: CombinerSettings
    widths: dict[str, int]  # Of each column's embeddings.


class Prepared(NamedTuple):
    """Rows, with all that training does not change already computed."""

    features: dict[str, Features]
    texts: dict[str, list[str | None]]  # For the columns whose backbone is trained.
    size: int


def _embed_directly(reader: Embedder, texts: list[str]) -> Floats:
    vectors: Floats = reader.embed(texts, "document")
    return vectors


class TabularModel(Model):
    """Get one from `regraft.load` or `regraft.train`."""

    kind = "tabular"
    settings_type = OpeningSettings

    def __init__(self, source: Source, settings: Any, placement: Placement, fresh: Blueprint | None = None) -> None:
        super().__init__(source, settings, placement)
        self.schema, self.encoders, self.combining, self.widths = fresh or _read_blueprint(source, settings, placement)
        dropout, sizes = self.combining.dropout or 0.0, {}
        self._noted: set[str] = set()
        self.calibrate: Callable[[TabularModel], object] | None = None  # In a run that has held-out rows.
        self.calibrated = False  # For the weights as they are now.
        self.columns = nn.ModuleList()
        for column in self.schema.inputs:
            self.columns.append(layer := ColumnLayer(column.features([None]), self.widths[column.name], dropout))
            reader = self.encoders.readers.get(column.name)
            sizes[column.name] = layer.width + (reader.width if reader else 0)
        self.combiner = COMBINERS[self.combining.type](sizes, self.combining)
        self.decoders = nn.ModuleList()
        for target in self.schema.targets:
            self.decoders.append(decoder := nn.Linear(self.combiner.width, target.width))
            decoder.bias.data = target.start()
        if fresh is None:
            if source.damaged and not placement.inspecting:
                raise ModelError(damage_of(f"{source.name}/{source.damaged[0]}"))
            try:
                self._own_layers().load_state_dict(source.tensors(WEIGHTS_FILE))
            except RuntimeError as error:
                raise ModelError(f"The weights in {source.name} do not fit its columns: {summarize(error)}") from None
        self._own_layers().to(self.device)
        self.card = "A table model", None, f"model.predict([{dict.fromkeys(sizes)!r}])"
        self.check_inputs = [dict.fromkeys(self.encoders.readers, text) for text in (*CHECK_TEXTS, None)]
        self.eval()

    def predict(self, table: Any, *, decimal: Decimal | None = None, dates: DateOrder | None = None) -> Any:
        """The data frame, or a frame of the list of dicts or the Dataset, with the predictions added.

        `decimal` and `dates` settle cells such as 1,234 and 03/04/2025, as the `data.*` keys of those names do.
        """
        import pandas

        if isinstance(table, str | Path):
            raise DataError("predict takes a data frame or a list of dicts. For a file, use `regraft predict`.")
        frame = table.to_pandas() if hasattr(table, "to_pandas") else pandas.DataFrame(table)
        with self.reporting_cuts():
            rows = self.read(list(frame_rows(frame)), Spelling(decimal, dates))
            added = without_notices_of_cuts(self.predict_rows, rows)
        return frame.assign(**{name: pandas.Series(values).array for name, values in added.items()})

    def read(self, records: Sequence[Mapping[str, Any]], spelling: Spelling) -> list[Row]:
        present, spellings = {name for record in records for name in record}, Spellings(records, spelling)
        rows: list[dict[str, Any]] = [{} for _ in records]
        for column in self.schema.inputs if records else ():
            names = columns_named(column.name, present)
            if len(names) != 1:
                raise DataError(f"Row 1 has no column {column.name!r}. Its columns are: {list(records[0])!r:.300}.")
            for number, (row, record) in enumerate(zip(rows, records, strict=True), 1):
                try:
                    row[column.name] = column.read(record.get(names[0]), spellings.of(names[0]))
                except BadRow as problem:
                    raise DataError(f"Row {number}: {problem}.") from None
        return list(rows)

    def predict_rows(self, rows: Sequence[Row]) -> dict[str, list[Any]]:
        """The columns that `predict` adds, by name."""
        outputs = self.outputs(self.prepare(rows))
        pairs = zip(self.schema.targets, outputs, strict=True)
        return {f"{t.name}_{ending}": values for t, own in pairs for ending, values in t.predict(own).items()}

    def prepare(self, rows: Sequence[Row], embed: EmbedFrozen = _embed_directly, fit: bool = False) -> Prepared:
        """`fit` is for the training rows, on which frozen vectors are centred."""
        features, texts = {}, {}
        for column in self.schema.inputs:
            name, values = column.name, [row.get(column.name) for row in rows]
            features[name] = own = column.features(values)
            if isinstance(column, Category) and not fit:
                self._note_unknown(column, values)
            if name in self.encoders.trained:
                texts[name] = values
            elif name in self.encoders.readers:
                vectors = self.encoders.frozen_vectors(name, values, embed, fit)
                features[name] = own._replace(dense=np.hstack([own.dense, vectors]))
        self.texts_cut += self.encoders.take_cut()
        return Prepared(features, texts, len(rows))

    def tokenize(self, prepared: Prepared, rows: Sequence[int]) -> list[dict[str, Tokens | None]]:
        """For each row, its sequence in each column whose backbone is trained."""
        columns = {
            name: self.encoders.tokenize(name, [own[row] for row in rows]) for name, own in prepared.texts.items()
        }
        self.texts_cut += self.encoders.take_cut()
        return [{name: sequences[place] for name, sequences in columns.items()} for place in range(len(rows))]

    def encode(self, prepared: Prepared, rows: Sequence[int], tokens: Sequence[Mapping[str, Tokens | None]]) -> Vectors:
        read = self.encoders({name: [row[name] for row in tokens] for name in prepared.texts}, self.device)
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

    def outputs(self, prepared: Prepared) -> list[Tensor]:
        """`forward` of all the rows, on the CPU."""
        with self.inference():
            parts = [[torch.empty(0, target.width) for target in self.schema.targets]]
            parts += [[own.cpu() for own in self(vectors)] for vectors in self.encode_all(prepared)]
        return [torch.cat(own) for own in zip(*parts, strict=True)]

    @property
    def backbones(self) -> list[Backbone]:
        return [embedder.backbone for embedder in self.encoders.embedders]

    def prepare_for_training(self, adapter: AdapterSettings | None = None, recompute: bool = False) -> AdapterSettings:
        """Each text encoder gets the adapter that its own settings ask for."""
        self.encoders.prepare_for_training(recompute)
        return adapter or AdapterSettings()

    def check_outputs(self, inputs: Sequence[Any]) -> Floats:
        outputs: Floats = torch.cat(self.outputs(self.prepare(inputs)), 1).numpy()
        return outputs

    def saved_settings(self) -> dict[str, Any]:
        return {"combiner": self.combining.model_dump(), "widths": self.widths}

    def describe(self) -> dict[str, Any]:
        encoders = {name: reader.describe() for name, reader in self.encoders.readers.items()}
        first = next(iter(encoders.values()), {"path": "packed", "reason": "it has no backbone, so nothing is padded"})
        return {
            **{key: first.get(key) for key in ("path", "reason", "pooling", "tokenizer")},
            "columns": {column.name: f"{column.type} ({column.reason})" for column in self.schema.columns},
            "combiner": self.combining.type,
            "encoders": encoders,
        }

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
            save_file(self._own_layers().state_dict(), draft / WEIGHTS_FILE)
            return {**write_encoders(draft, final), "schema": self.schema.as_json()}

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


def read_schema(source: Source) -> Schema:
    if source.manifest.get("kind") != TabularModel.kind:
        raise ModelError(f"{source.name} is not a table model. Make one with `regraft train task=tabular`.")
    return Schema.from_json(source.manifest["schema"])


def _read_blueprint(source: Source, settings: OpeningSettings, placement: Placement) -> Blueprint:
    schema, saved = read_schema(source), source.manifest["settings"]
    encoders = TextEncoders.open(source, settings, placement)
    return Blueprint(schema, encoders, CombinerSettings(**saved["combiner"]), saved["widths"])
