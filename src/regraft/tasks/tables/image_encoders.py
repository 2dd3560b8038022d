"""The backbones that read a table's image columns. Columns that name the same backbone share it."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import peft
import torch
import transformers
import xxhash
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from regraft.core.errors import ModelError, SettingsError, summarize
from regraft.data.store import chunks, tracked_chunks
from regraft.engine.patching import replace_layer
from regraft.models.adapters import lora as adapters
from regraft.models.load_plan import Placement
from regraft.models.loading.network import load_config, load_network, quiet_transformers, refuse_missing
from regraft.models.loading.source import Source
from regraft.models.model import Floats
from regraft.models.settings import AdapterSettings, ModelSettings
from regraft.retrieval.vector_cache import DiskCache
from regraft.tasks.tables.columns.images import ImageRef
from regraft.tasks.tables.text_encoders import EncoderPlan, EncoderUse

IMAGE_BATCH_SIZE = 8


class ImageEncoder(nn.Module):
    """Maps an image to a unit vector. It stays in eval mode: no dropout, and batch norms keep their statistics."""

    @quiet_transformers()
    def __init__(self, plan: EncoderPlan, placement: Placement) -> None:
        super().__init__()
        self.plan, self.world = plan, placement.world
        source, trust = plan.source, plan.settings.trust_remote_code
        self.in_bf16 = placement.precision == "bf16" and placement.device.type == "cuda"
        config = load_config(source, ModelSettings(name=source.name, trust_remote_code=trust))
        config = getattr(config, "vision_config", config)
        if hasattr(config, "mask_ratio"):  # A masked autoencoder would hide most of the image.
            config.mask_ratio = 0.0
        try:
            options = {"revision": source.revision, "trust_remote_code": trust, "backend": "pil"}
            self.processor = transformers.AutoImageProcessor.from_pretrained(source.name, **options)
        except Exception as error:  # The hub's client and each processor raise different errors.
            raise ModelError(f"{source.name} has no image processor that loads: {summarize(error)}") from error
        self.network, missing, _ = load_network(
            source, transformers.AutoModel, config, torch.float32, trust, placement.device, False
        )
        if any(name.startswith("pooler.") for name in missing):  # A classifier's checkpoint has no pooler.
            self.network.pooler = None
        refuse_missing(source, {name for name in missing if not name.startswith("pooler.")})
        self.network.requires_grad_(plan.trained and not plan.adapter.rank)
        if plan.adapter.rank:
            self._adapt(adapters.resolve(plan.adapter))
        self.to(placement.device)
        try:
            with torch.no_grad():
                self.width = self._vectors([Image.new("RGB", size) for size in ((64, 48), (40, 90))]).shape[1]
        except Exception as error:  # A model that needs more than an image may raise anything.
            raise ModelError(f"{source.name} does not make one vector of a picture: {summarize(error)}") from error

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, refs: Sequence[ImageRef]) -> Tensor:
        return torch.cat([self._vectors([ref.open() for ref in batch]) for batch in chunks(refs, IMAGE_BATCH_SIZE)])

    @torch.no_grad()
    def embed(self, refs: list[ImageRef]) -> Floats:
        vectors: Floats = self(refs).cpu().numpy()
        return vectors

    def embed_cached(self, refs: list[ImageRef]) -> Floats:
        vectors = []
        for batch in tracked_chunks("Encoding pictures", refs, len(refs), 8 * IMAGE_BATCH_SIZE):
            keys = [ref.cache_key for ref in batch]
            stored = self._cache.get_or_compute(keys, batch, lambda new: [row.tobytes() for row in self.embed(new)])
            vectors += [np.frombuffer(vector, np.float32) for vector in stored]
        return np.stack(vectors)

    def adapter_weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self.network.named_parameters() if "lora_" in name}

    def merge(self) -> None:
        for name, layer in list(self.network.named_modules()):
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.merge()
                replace_layer(self.network, layer.get_base_layer(), name)
        vars(self.network).pop("peft_config", None)
        self.plan = self.plan._replace(adapter=AdapterSettings())

    @cached_property
    def _cache(self) -> DiskCache:
        identity = self.network.config.to_diff_dict() | {"_name_or_path": None}, self.processor.to_dict(), self.in_bf16
        digest = xxhash.xxh3_128(repr(identity).encode())
        for tensor in self.network.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return DiskCache(self.world, digest.hexdigest())

    def _vectors(self, images: list[Image.Image]) -> Tensor:
        inputs = self.processor(images=images, return_tensors="pt").to(self.world.device)
        with torch.autocast(self.world.device.type, torch.bfloat16, self.in_bf16):
            outputs = self.network(**inputs)
        if (pooled := getattr(outputs, "pooler_output", None)) is None:
            hidden = outputs.last_hidden_state  # [batch, channels, height, width], or [batch, tokens, width].
            has_cls = hasattr(getattr(self.network, "embeddings", None), "cls_token")
            pooled = hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, 0] if has_cls else hidden.mean(1)
        return nn.functional.normalize(pooled.flatten(1).float(), dim=1)

    def _adapt(self, adapter: AdapterSettings) -> None:
        """Adds LoRA to the linear layers, or to the convolutions if there are no linear layers."""
        if adapter.dropout or adapter.modules_to_save:
            raise SettingsError("An image's backbone takes neither adapter.dropout nor adapter.modules_to_save.")
        modules = list(self.network.named_modules())
        linear = [name for name, layer in modules if type(layer) is nn.Linear]
        layers = linear or [name for name, layer in modules if isinstance(layer, nn.Conv2d) and layer.groups == 1]
        variants = {"use_dora": adapter.kind == "dora", "use_rslora": adapter.kind == "rslora"}
        targets = layers if adapter.targets in (None, [adapters.ALL_LINEAR]) else adapter.targets
        try:
            config = peft.LoraConfig(r=adapter.rank, lora_alpha=adapter.alpha, target_modules=targets, **variants)
            peft.inject_adapter_in_model(config, self.network)
        except ValueError as error:
            raise SettingsError(f"adapter.targets: PEFT cannot adapt these layers: {summarize(error)}") from error
        self.network.eval()


class ImageEncoders(nn.Module):
    def __init__(self, plans: Sequence[EncoderPlan], readings: dict[str, EncoderUse], placement: Placement) -> None:
        super().__init__()
        self.readings, self.is_export = readings, placement.merged
        self.encoders = [ImageEncoder(plan, placement) for plan in plans]
        for index, encoder in enumerate(self.encoders):
            self.add_module(str(index), encoder)
        self.by_column = {name: self.encoders[reading.encoder] for name, reading in readings.items()}
        self.trained = [name for name, encoder in self.by_column.items() if encoder.plan.trained]

    def load_adapters(self, source: Source) -> None:
        for index, encoder in enumerate(self.encoders):
            if encoder.plan.adapter.rank:
                stored = source.tensors(f"vision-{index}.safetensors")
                if stored.keys() != (weights := encoder.adapter_weights()).keys():
                    raise ModelError(f"The adapter in {source.name} does not fit {encoder.plan.source.name}.")
                for name, weight in weights.items():
                    weight.copy_(stored[name])
                if self.is_export:
                    encoder.merge()

    def bases(self) -> list[Source]:
        plans = (encoder.plan for encoder in self.encoders)
        return [plan.source for plan in plans if plan.adapter.rank or not plan.trained]

    @quiet_transformers()
    def write(self, folder: Path, final: Path) -> dict[str, Any]:
        """Write the backbones. A frozen one is saved as a reference, unless the model is an export."""
        saved = []
        for index, encoder in enumerate(self.encoders):
            (source, _, trained, adapter), name = encoder.plan, f"vision-{index}"
            if adapter.rank:
                save_file(encoder.adapter_weights(), folder / f"{name}.safetensors")
            if not adapter.rank and (trained or self.is_export or Path(source.name).is_relative_to(final)):
                encoder.network.save_pretrained(folder / name)
                encoder.processor.save_pretrained(folder / name)
                location: dict[str, Any] = {"folder": name}
            else:
                location = {"base": source.reference(final)}
            saved.append({"trained": trained, "adapter": adapter.model_dump(exclude_none=True), **location})
        readings = {name: reading.model_dump() for name, reading in self.readings.items()}
        return {"images": {"encoders": saved, "readings": readings}} if saved else {}

    def frozen_vectors(self, name: str, refs: Sequence[ImageRef | None], cached: bool, fit: bool) -> Floats:
        encoder = self.by_column[name]
        return self.readings[name].vectors(refs, encoder.embed_cached if cached else encoder.embed, encoder.width, fit)
