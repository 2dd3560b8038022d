"""The backbones that read a table's image columns. Columns that ask for the same one share it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import peft
import torch
import transformers
import xxhash
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from regraft.core.errors import ModelError, SettingsError, summarize
from regraft.core.progress import track
from regraft.data.store import chunks
from regraft.engine.patching import replace_layer
from regraft.models.adapters import lora as adapters
from regraft.models.load_plan import Placement
from regraft.models.loading.network import load_config, load_network, quiet_transformers, refuse_missing
from regraft.models.loading.source import Source
from regraft.models.model import Floats
from regraft.models.settings import AdapterSettings, ModelSettings
from regraft.retrieval.vector_cache import DiskCache
from regraft.tasks.tables.columns.images import Picture
from regraft.tasks.tables.text_encoders import TRAINED_NORM, Reading

PICTURES_AT_ONCE = 8


class VisionPlan(NamedTuple):
    source: Source
    trained: bool
    adapter: AdapterSettings = AdapterSettings()


class VisionEncoder(nn.Module):
    """A picture to a vector of length 1. It has no dropout, and batch norms keep their statistics."""

    @quiet_transformers()
    def __init__(self, plan: VisionPlan, placement: Placement, trust: bool) -> None:
        super().__init__()
        self.plan, self.world, source = plan, placement.world, plan.source
        self.in_bf16 = placement.precision == "bf16" and placement.device.type == "cuda"
        config = load_config(source, ModelSettings(name=source.name, trust_remote_code=trust))
        config = getattr(config, "vision_config", config)
        if hasattr(config, "mask_ratio"):  # A masked autoencoder would hide most of the picture.
            config.mask_ratio = 0.0
        try:
            options = {"revision": source.revision, "trust_remote_code": trust, "backend": "pil"}
            self.processor = transformers.AutoImageProcessor.from_pretrained(source.name, **options)
        except Exception as error:  # The hub's client and each processor have errors of their own.
            raise ModelError(f"{source.name} has no image processor that loads: {summarize(error)}") from error
        self.network, missing, _ = load_network(
            source, transformers.AutoModel, config, torch.float32, trust, placement.device, False
        )
        if any(name.startswith("pooler.") for name in missing):  # A classifier's checkpoint has none.
            self.network.pooler = None
        refuse_missing(source, {name for name in missing if not name.startswith("pooler.")})
        self.network.requires_grad_(plan.trained and not plan.adapter.rank)
        if plan.adapter.rank:
            self._adapt(adapters.resolve(plan.adapter))
        self.to(placement.device)
        try:
            with torch.no_grad():
                self.width = self._vectors([Image.new("RGB", size) for size in ((64, 48), (40, 90))]).shape[1]
        except Exception as error:  # Whatever a model raises that needs more than a picture.
            raise ModelError(f"{source.name} does not make one vector of a picture: {summarize(error)}") from error

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, pictures: Sequence[Picture]) -> Tensor:
        return torch.cat([self._vectors([own.open() for own in part]) for part in chunks(pictures, PICTURES_AT_ONCE)])

    @torch.no_grad()
    def embed(self, pictures: list[Picture]) -> Floats:
        vectors: Floats = self(pictures).cpu().numpy()
        return vectors

    def embed_cached(self, pictures: list[Picture]) -> Floats:
        found = []
        with track("Encoding pictures", len(pictures)) as advance:
            for part in chunks(pictures, 8 * PICTURES_AT_ONCE):
                keyed = {picture.cache_key: picture for picture in part}
                stored = self._cache.get_or_compute(keyed, lambda new: [own.tobytes() for own in self.embed(new)])
                found += [np.frombuffer(stored[key], np.float32) for key in keyed]
                advance(len(part), "")
        return np.stack(found)

    def adapter_weights(self) -> dict[str, Tensor]:
        return {name: own.detach() for name, own in self.network.named_parameters() if "lora_" in name}

    def merge(self) -> None:
        for name, layer in list(self.network.named_modules()):
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.merge()
                replace_layer(self.network, layer.get_base_layer(), name)
        vars(self.network).pop("peft_config", None)
        self.plan = self.plan._replace(adapter=AdapterSettings())

    @cached_property
    def _cache(self) -> DiskCache:
        facts = self.network.config.to_diff_dict() | {"_name_or_path": None}, self.processor.to_dict(), self.in_bf16
        digest = xxhash.xxh3_128(repr(facts).encode())
        for tensor in self.network.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return DiskCache(self.world, digest.hexdigest())

    def _vectors(self, images: list[Image.Image]) -> Tensor:
        inputs = self.processor(images=images, return_tensors="pt").to(self.world.device)
        with torch.autocast(self.world.device.type, torch.bfloat16, self.in_bf16):
            outputs = self.network(**inputs)
        if (pooled := getattr(outputs, "pooler_output", None)) is None:
            states = outputs.last_hidden_state  # [pictures, channels, height, width], or [pictures, tokens, width].
            has_cls = hasattr(getattr(self.network, "embeddings", None), "cls_token")
            pooled = states.mean((2, 3)) if states.ndim == 4 else states[:, 0] if has_cls else states.mean(1)
        return nn.functional.normalize(pooled.flatten(1).float(), dim=1)

    def _adapt(self, adapter: AdapterSettings) -> None:
        """The linear layers, or in a network that has none the convolutions."""
        if adapter.dropout or adapter.modules_to_save:
            raise SettingsError("An image's backbone takes neither adapter.dropout nor adapter.modules_to_save.")
        modules = dict(self.network.named_modules())
        linear = [name for name, own in modules.items() if type(own) is nn.Linear]
        layers = linear or [name for name, own in modules.items() if isinstance(own, nn.Conv2d) and own.groups == 1]
        kinds = {"use_dora": adapter.kind == "dora", "use_rslora": adapter.kind == "rslora"}
        named = layers if adapter.targets in (None, [adapters.ALL_LINEAR]) else adapter.targets
        try:
            config = peft.LoraConfig(r=adapter.rank, lora_alpha=adapter.alpha, target_modules=named, **kinds)
            peft.inject_adapter_in_model(config, self.network)
        except ValueError as error:
            raise SettingsError(f"adapter.targets: PEFT cannot adapt this model so: {summarize(error)}") from error
        self.network.eval()


class ImageEncoders(nn.Module):
    def __init__(
        self, plans: Sequence[VisionPlan], readings: dict[str, Reading], placement: Placement, trust: bool
    ) -> None:
        super().__init__()
        self.readings, self.stands_alone = readings, placement.merged
        self.encoders = [VisionEncoder(plan, placement, trust) for plan in plans]
        for number, encoder in enumerate(self.encoders):
            self.add_module(str(number), encoder)
        self.readers = {name: self.encoders[reading.encoder] for name, reading in readings.items()}
        self.trained = [name for name, reader in self.readers.items() if reader.plan.trained]

    @classmethod
    def open(cls, source: Source, placement: Placement, trust: bool) -> "ImageEncoders":
        saved, plans = source.manifest.get("images", {"encoders": [], "readings": {}}), []
        for own in saved["encoders"]:
            found = source.submodel(own["folder"]) if "folder" in own else source.follow(own["base"])
            plans.append(VisionPlan(found, own["trained"], AdapterSettings(**own["adapter"])))
        made = cls(plans, {name: Reading(**own) for name, own in saved["readings"].items()}, placement, trust)
        for number, encoder in enumerate(made.encoders):
            if encoder.plan.adapter.rank:
                stored = source.tensors(f"vision-{number}.safetensors")
                if stored.keys() != (weights := encoder.adapter_weights()).keys():
                    raise ModelError(f"The adapter in {source.name} does not fit {encoder.plan.source.name}.")
                for name, weight in weights.items():
                    weight.copy_(stored[name])
                if placement.merged:
                    encoder.merge()
        return made

    def bases(self) -> list[Source]:
        return [own.plan.source for own in self.encoders if own.plan.adapter.rank or not own.plan.trained]

    @quiet_transformers()
    def write(self, folder: Path, final: Path) -> dict[str, Any]:
        """Only what was trained is written. A base is named, unless the model is to stand alone."""
        saved = []
        for number, encoder in enumerate(self.encoders):
            (source, trained, adapter), name = encoder.plan, f"vision-{number}"
            if adapter.rank:
                save_file(encoder.adapter_weights(), folder / f"{name}.safetensors")
            if not adapter.rank and (trained or self.stands_alone or Path(source.name).is_relative_to(final)):
                encoder.network.save_pretrained(folder / name)
                encoder.processor.save_pretrained(folder / name)
                place: dict[str, Any] = {"folder": name}
            else:
                place = {"base": source.reference(final)}
            saved.append({"trained": trained, "adapter": adapter.model_dump(exclude_none=True), **place})
        readings = {name: reading.model_dump() for name, reading in self.readings.items()}
        return {"images": {"encoders": saved, "readings": readings}} if saved else {}

    def frozen_vectors(self, name: str, pictures: Sequence[Picture | None], cached: bool, fit: bool) -> Floats:
        reader = self.readers[name]
        return self.readings[name].vectors(pictures, reader.embed_cached if cached else reader.embed, reader.width, fit)

    def forward(self, columns: Mapping[str, Sequence[Picture | None]], device: torch.device) -> dict[str, Tensor]:
        """For each trained column, [rows, width], with zeros where there is no picture."""
        vectors = {}
        for name, pictures in columns.items():
            reader, rows = self.readers[name], [row for row, picture in enumerate(pictures) if picture]
            vectors[name] = torch.zeros(len(pictures), reader.width, device=device)
            if rows:
                vectors[name][rows] = TRAINED_NORM * reader([pictures[row] for row in rows])
        return vectors
