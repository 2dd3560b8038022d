"""The backbones that read a table's image or audio columns. Columns that ask for the same one share it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from regraft.core.errors import ModelError
from regraft.core.media import NOUNS, Media, MediaKind
from regraft.data.store import chunks, tracked_chunks
from regraft.engine.devices import to_device
from regraft.models.load_plan import Placement
from regraft.models.loading.source import Source
from regraft.models.media_encoder import MEDIA_ENCODERS
from regraft.models.model import Floats
from regraft.tasks.tables.text_encoders import EncoderPlan, EncoderUse

# By kind: its key in the manifest, which also begins its weights' names in a checkpoint; and its files' prefix.
SAVED_KEYS, FILE_PREFIXES = {"image": "images", "audio": "sounds"}, {"image": "vision", "audio": "audio"}
CHUNK_SIZE = 64  # So many vectors at a time reach the cache.


class MediaEncoders(nn.Module):
    """The backbones for one kind of media."""

    def __init__(
        self, kind: MediaKind, plans: Sequence[EncoderPlan], readings: dict[str, EncoderUse], placement: Placement
    ) -> None:
        super().__init__()
        self.kind, self.readings, self.is_export = kind, readings, placement.merged
        self.encoders = [
            MEDIA_ENCODERS[kind](source, placement, trained, adapter, settings.trust_remote_code)
            for source, settings, trained, adapter in plans
        ]
        for index, encoder in enumerate(self.encoders):
            self.add_module(str(index), encoder)
        self.by_column = {name: self.encoders[reading.encoder] for name, reading in readings.items()}

    def forward(self, columns: Mapping[str, Sequence[Media | None]]) -> dict[str, Tensor]:
        """[rows, width] for each of `columns` that is of this kind, with zeros for a missing cell."""
        vectors = {}
        for encoder in self.encoders:
            names = [name for name in columns if self.by_column.get(name) is encoder]
            present = [media for name in names for media in columns[name] if media]
            zeros = torch.zeros(1, encoder.width, device=encoder.world.device)
            table = torch.cat([zeros, encoder(present)]) if present else zeros
            rows = {media: row for row, media in enumerate(present, 1)}
            for name in names:
                indices = [rows[media] if media else 0 for media in columns[name]]
                vectors[name] = table.index_select(0, to_device(indices, table.device))
        return vectors

    def frozen_vectors(self, name: str, cells: Sequence[Media | None], cached: bool, fit: bool) -> Floats:
        """`cached` is for a run's or an evaluation's rows. Of other rows, only files' vectors are cached on disk."""
        encoder, label = self.by_column[name], f"Encoding {NOUNS[self.kind]}s"

        def embed(distinct: list[Media]) -> Floats:
            parts = (
                tracked_chunks(label, distinct, len(distinct), CHUNK_SIZE) if cached else chunks(distinct, CHUNK_SIZE)
            )
            vectors: Floats = torch.cat([encoder(part, keep_bytes=cached).cpu() for part in parts]).numpy()
            return vectors

        return self.readings[name].vectors(cells, embed, encoder.width, fit)

    def load_adapters(self, source: Source) -> None:
        for index, encoder in enumerate(self.encoders):
            if encoder.adapter.rank:
                stored = source.tensors(f"{FILE_PREFIXES[self.kind]}-{index}.safetensors")
                if stored.keys() != (weights := encoder.adapter_weights()).keys():
                    raise ModelError(f"The adapter in {source.name} does not fit {encoder.source.name}.")
                for name, weight in weights.items():
                    weight.copy_(stored[name])
                if self.is_export:
                    encoder.merge_adapter()

    def bases(self) -> list[Source]:
        return [encoder.source for encoder in self.encoders if encoder.adapter.rank or not encoder.trained]

    def write(self, folder: Path, final: Path) -> dict[str, Any]:
        """Write the backbones. A frozen one is saved as a reference, unless the model is an export."""
        saved = []
        for index, encoder in enumerate(self.encoders):
            source, adapter, name = encoder.source, encoder.adapter, f"{FILE_PREFIXES[self.kind]}-{index}"
            if adapter.rank:
                save_file(encoder.adapter_weights(), folder / f"{name}.safetensors")
            if not adapter.rank and (encoder.trained or self.is_export or Path(source.name).is_relative_to(final)):
                encoder.save_backbone(folder / name)
                location: dict[str, Any] = {"folder": name}
            else:
                location = {"base": source.reference(final)}
            saved.append({"trained": encoder.trained, "adapter": adapter.model_dump(exclude_none=True), **location})
        readings = {name: reading.model_dump() for name, reading in self.readings.items()}
        return {SAVED_KEYS[self.kind]: {"encoders": saved, "readings": readings}} if saved else {}
