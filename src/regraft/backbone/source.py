"""A checkpoint's files, in a folder or on the hub, and what they say before any weight is loaded."""

import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from regraft.backbone import hub
from regraft.backbone.folders import FORMAT, MANIFEST, damaged_weights
from regraft.errors import ModelError, SettingsError, summarize
from regraft.files import read_json, read_versioned
from regraft.progress import log

PEFT_PREFIX = "base_model.model."
WEIGHT_FILES = [own + ending for own in ("model.safetensors", "pytorch_model.bin") for ending in ("", ".index.json")]


@dataclass(frozen=True)
class Source:
    name: str  # A hub id, or an absolute path.
    revision: str | None = None  # On the hub, always a commit.
    _fetched: dict[str, Path | None] = field(default_factory=dict, compare=False, repr=False)
    not_cached: list[str] = field(default_factory=list, compare=False, repr=False)  # Offline, these may yet exist.

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Source":
        folder = Path(name).expanduser()
        if folder.is_dir():
            if revision is not None:
                raise SettingsError(f"model.revision is for hub models, and {name} is a folder.")
            source = cls(str(folder.resolve()))
        elif folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise ModelError(f"There is no model folder {name}.")
        else:
            source = cls(name, revision)
            config = next(filter(None, map(source.file, ("config.json", "adapter_config.json", MANIFEST))), None)
            if config is None and source.not_cached:
                raise ModelError(
                    f"{name} is neither a folder nor a model in the hub's cache, and HF_HUB_OFFLINE is set."
                )
            if config is None:
                raise ModelError(f"{name} is neither a folder nor a model that the hub gives.")
            source = cls(name, config.parent.name)
        if not (source.file("config.json") or source.adapter or source.manifest.get("kind") == "tabular"):
            raise ModelError(f"{name} is not a model: it has neither config.json nor adapter_config.json.")
        return source

    def file(self, path: str) -> Path | None:
        if Path(self.name).is_absolute():
            local = Path(self.name, path)
            return local if local.is_file() else None
        if path not in self._fetched:
            try:
                self._fetched[path] = hub.fetch(self.name, path, self.revision)
            except hub.NotCached:  # An embedder refuses to guess its pooling from that.
                if path == "modules.json":
                    log.warning("HF_HUB_OFFLINE is set, so any pooling or prompts of %s may be missed.", self.name)
                self._fetched[path] = None
                self.not_cached.append(path)
        return self._fetched[path]

    @property
    def has_weights(self) -> bool:
        """On this machine. Nothing is fetched."""
        if self.revision:
            return any(hub.is_cached(self.name, name, self.revision) for name in WEIGHT_FILES)
        return any(map(self.file, WEIGHT_FILES))

    def fetch_weights(self) -> None:
        """Before transformers looks for them, since it takes some failures for an absence."""
        self.file("generation_config.json")
        self._weight_files()

    @cached_property
    def draft_names(self) -> re.Pattern[str]:
        """Of the tensors that predict further tokens, for servers. transformers has no use for them."""
        config = self.json("config.json")
        text = config.get("text_config") or config
        extra = range(text.get("num_nextn_predict_layers") or 0)
        return re.compile(
            "|".join([r"(^|\.)mtp[._]", *(rf"layers\.{text.get('num_hidden_layers', 1 << 20) + n}\." for n in extra)])
        )

    @cached_property
    def draft_tensors(self) -> dict[str, Path]:
        """The file of each."""
        found: dict[str, Path] = {}
        for path in (own for own in self._weight_files() if own.suffix == ".safetensors"):
            with safe_open(path, "pt") as file:
                found |= dict.fromkeys(filter(self.draft_names.search, file.keys()), path)
        return found

    def _weight_files(self) -> list[Path]:
        found = next(filter(self.file, WEIGHT_FILES), "")
        shards = {*self.json(found).get("weight_map", {}).values()} if found.endswith(".json") else {found} - {""}
        with ThreadPoolExecutor(8) as pool:
            return list(filter(None, pool.map(self.file, sorted(shards))))

    @cached_property
    def damaged(self) -> list[str]:
        """The files of weights that are not as regraft saved them."""
        return [] if self.revision else damaged_weights(Path(self.name))

    def part(self, folder: str) -> "Source":
        """The model in one of this model's own folders."""
        for path in self.manifest["files"]:
            if path.startswith(f"{folder}/"):
                self.file(path)  # On the hub, this fetches it.
        return Source.find(str(Path(self.file(MANIFEST) or "").parent / folder))

    def json(self, path: str) -> Any:
        found = self.file(path)
        return read_json(found) if found else None

    def tensors(self, *names: str) -> dict[str, torch.Tensor]:
        """The weights in the first of these files that exists."""
        path = next(filter(None, map(self.file, names)), None)
        if path is None:
            raise ModelError(f"{self.name} has no {names[0]}, so its trained weights are missing.")
        try:
            if path.suffix == ".safetensors":
                return load_file(path)
            return dict(torch.load(path, map_location="cpu", weights_only=True))
        except (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
            raise ModelError(f"Cannot read {path}: {summarize(error)}") from error

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """What regraft recorded when it saved this model; empty for anyone else's."""
        path = self.file(MANIFEST)
        found = read_versioned(path, FORMAT) if path else {}
        if found.get("incomplete"):
            raise ModelError(f"Saving {self.name} was cut short. Run the command that wrote it again.")
        return found

    @cached_property
    def adapter(self) -> dict[str, Any]:
        """PEFT's configuration, if this is an adapter."""
        return self.json("adapter_config.json") or {}

    @cached_property
    def adapter_tensors(self) -> dict[str, torch.Tensor]:
        """An adapter's weights, by their names in the network."""
        tensors = self.tensors("adapter_model.safetensors", "adapter_model.bin")
        return {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in tensors.items()}

    @cached_property
    def base(self) -> "Source | None":
        """The model that this adapter was trained on."""
        if not self.adapter:
            return None
        recorded = self.manifest.get("base") or {}
        name = recorded.get("name") or self.adapter.get("base_model_name_or_path")
        if not name:
            raise ModelError(f"The adapter {self.name} does not name its base model in adapter_config.json.")
        return self.follow(
            {**recorded, "name": name, "revision": recorded.get("revision") or self.adapter.get("revision")}
        )

    def reference(self, holder: Path) -> dict[str, Any]:
        """What a model in the folder `holder` records, so as to `follow` it to these weights."""
        if any(Path(place.name).is_relative_to(holder) for place in self.lineage):
            raise ModelError(f"{holder} holds the base model that this one needs. Save it in another folder.")
        if self.revision:
            return {"name": self.name, "revision": self.revision}
        relative = os.path.relpath(self.name, holder)
        return {"name": self.name, "revision": None, "relative": relative, "fingerprint": self.fingerprint}

    def follow(self, reference: dict[str, Any]) -> "Source":
        name = reference["name"]
        if "relative" in reference and not Path(name).exists():
            # Both folders were moved together. A checkpoint's path counts from the model that it was to become.
            holder = re.sub(r"checkpoints[/\\]step-\d+(?=([/\\]encoder-\d+)?$)", "model", self.name)
            name = os.path.normpath(Path(holder, reference["relative"]))
        try:
            base = Source.find(name, reference["revision"])
        except ModelError as error:
            raise ModelError(f"{self.name} needs its base model. {error}") from None
        if base == self or reference.get("fingerprint", base.fingerprint) != base.fingerprint:
            raise ModelError(f"The weights in {base.name} are no longer those that {self.name} was trained on.")
        return base

    @property
    def published_dtype(self) -> str:
        """Of the checkpoint that this one goes back to. Whole weights are trained and saved in fp32."""
        whole = self.lineage[-1]
        config = whole.json("config.json") or {}
        return str(whole.manifest.get("published_dtype") or config.get("dtype") or config.get("torch_dtype"))

    @property
    def lineage(self) -> list["Source"]:
        """This model, then each base under it. The last one has whole weights."""
        return [self, *(self.base.lineage if self.base else [])]

    @cached_property
    def fingerprint(self) -> str:
        """Tells these weights from others, by the commit or by samples of each file."""
        if self.revision:
            return self.revision
        digest = xxhash.xxh3_128()
        for path in sorted(Path(self.name).glob("*model*")):
            if path.suffix in (".safetensors", ".bin"):
                with path.open("rb") as file:
                    for offset in range(0, path.stat().st_size, max(path.stat().st_size // 512, 4096)):
                        file.seek(offset)
                        digest.update(file.read(4096))
        return digest.hexdigest()
