"""A checkpoint's files, in a folder or on the hub, and what they say before any weight is loaded."""

import os
import pickle
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from regraft.core.errors import ModelError, SettingsError, summarize
from regraft.core.files import read_json, read_versioned
from regraft.models.loading import hub
from regraft.models.saving import digests
from regraft.models.saving.copies import KEPT, base_locations, home_of, is_copy, make_copy
from regraft.models.saving.folders import FORMAT, MANIFEST, damaged_weights

PEFT_PREFIX, CLIP_FOLDER = "base_model.model.", "0_CLIPModel"
WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json"]
WEIGHT_FILES += ["pytorch_model.bin", "pytorch_model.bin.index.json"]
ADAPTER_FILES = ["adapter_model.safetensors", "adapter_model.bin"]
# Side files: small ones that other tools read, and that a saved model takes over from its source.
SLOW_TOKENIZER_FILES = ["tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", "vocab.txt"]
SLOW_TOKENIZER_FILES += ["vocab.json", "merges.txt", "bpe.codes", "*.model", "*.spm", "*.tiktoken"]
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
PROCESSOR_FILES += ["chat_template.json"]
LICENCE_FILES = ["LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "*[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*"]
LICENCE_FILES += ["N[Oo][Tt][Ii][Cc][Ee]*", "COPYING*", "*USE_POLICY*"]
SIDE_FILES = ("README.md", *SLOW_TOKENIZER_FILES, *PROCESSOR_FILES, *LICENCE_FILES, "*.py")


@dataclass(frozen=True)
class Source:
    """A full model or an adapter. Files on the hub are fetched when they are first asked for."""

    name: str  # A hub id, or an absolute path.
    revision: str | None = None  # On the hub, always a commit.
    _fetched: dict[str, Path | None] = field(default_factory=dict, compare=False, repr=False)
    not_cached: list[str] = field(default_factory=list, compare=False, repr=False)  # Offline: files that may exist.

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
            config = config or (source.file("modules.json") if not source.not_cached else None)
            if config is None:
                where = "in the hub's cache, and HF_HUB_OFFLINE is set" if source.not_cached else "that the hub gives"
                raise ModelError(f"{name} is neither a folder nor a model {where}.")
            source = cls(name, config.parent.name)
        if not (source.file("config.json") or source.adapter or source.manifest.get("kind") == "tabular"):
            if nested := source._only_module():
                return nested
            raise ModelError(f"{name} is not a model: it has neither config.json nor adapter_config.json.")
        return source

    def _only_module(self) -> "Source | None":
        """The model in `0_CLIPModel`, where sentence-transformers used to put a CLIP."""
        modules = self.json("modules.json") or []
        if [module.get("path") for module in modules] != [CLIP_FOLDER]:
            return None
        for name in (hub.list_files(self.name, self.revision) if self.revision else None) or ():
            if name.startswith(f"{CLIP_FOLDER}/") and name.endswith((".json", ".txt")):
                self.file(name)
        weights = next(filter(None, (self.file(f"{CLIP_FOLDER}/{name}") for name in WEIGHT_FILES)), None)
        return Source.find(str(weights.parent)) if weights else None

    def file(self, path: str) -> Path | None:
        if Path(self.name).is_absolute():
            local = Path(self.name, path)
            return local if local.is_file() else None
        if path not in self._fetched:
            try:
                self._fetched[path] = hub.fetch(self.name, path, self.revision)
            except hub.NotCached:  # `refuse_unknown` names those that matter, all at once.
                self._fetched[path] = None
                self.not_cached.append(path)
        return self._fetched[path]

    def refuse_unknown(self, names: Iterable[str]) -> None:
        """Offline, raise if the cache cannot tell whether one of these files exists."""
        if unknown := [name for name in dict.fromkeys(names) if not self.file(name) and name in self.not_cached]:
            cached = next(filter(None, self._fetched.values()), None)
            raise ModelError(
                f"HF_HUB_OFFLINE is set, and the cache cannot tell whether {self.name} has {', '.join(unknown)}, "
                "on which its outputs depend. Load it once online"
                + (f", or if {cached.parent} is complete, give that folder as the model." if cached else ".")
            )

    @cached_property
    def side_files(self) -> dict[str, Path]:
        if not self.revision:
            names = [path.name for path in Path(self.name).glob("*")]
        else:
            names = hub.list_files(self.name, self.revision) or [name for name in SIDE_FILES if "*" not in name]
        names = [name for name in names if "/" not in name and any(map(Path(name).match, SIDE_FILES))]
        return {name: path for name in names if (path := self.file(name))}

    @property
    def has_weights(self) -> bool:
        """Whether the weights are on this machine. Nothing is fetched."""
        if self.revision:
            return any(hub.is_cached(self.name, name, self.revision) for name in WEIGHT_FILES)
        return any(map(self.file, WEIGHT_FILES))

    def fetch_weights(self) -> None:
        """Fetch the weights before transformers does, since it mistakes some failed downloads for missing files."""
        self.file("generation_config.json")
        self.weight_files()
        with suppress(hub.HubError):  # Fetch now, so that saving works offline. Saving reports a failure.
            _ = self.side_files

    @cached_property
    def mtp_pattern(self) -> re.Pattern[str]:
        """Matches the multi-token-prediction tensors, which servers use and transformers does not load."""
        config = self.json("config.json")
        text = config.get("text_config") or config
        first = text.get("num_hidden_layers", 1 << 20)
        layers = [rf"layers\.{first + index}\." for index in range(text.get("num_nextn_predict_layers") or 0)]
        return re.compile("|".join([r"(^|\.)mtp[._]", *layers]))

    @cached_property
    def mtp_tensors(self) -> dict[str, Path]:
        """The file that holds each multi-token-prediction tensor."""
        files: dict[str, Path] = {}
        for path in self.weight_files():
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    files |= dict.fromkeys(filter(self.mtp_pattern.search, file.keys()), path)
        return files

    def weight_files(self) -> list[Path]:
        name = next(filter(self.file, WEIGHT_FILES), "")
        shards = {*self.json(name).get("weight_map", {}).values()} if name.endswith(".json") else {name} - {""}
        with ThreadPoolExecutor(8) as pool:
            return list(filter(None, pool.map(self.file, sorted(shards))))

    @cached_property
    def damaged(self) -> list[str]:
        """The weight files that have changed since regraft saved them."""
        return [] if self.revision else damaged_weights(Path(self.name))

    def submodel(self, folder: str) -> "Source":
        """The model in a subfolder, such as a table model's encoder."""
        # On the hub, this fetches its files.
        self.refuse_unknown(path for path in self.manifest["files"] if path.startswith(f"{folder}/"))
        return Source.find(str(Path(self.file(MANIFEST) or "").parent / folder))

    def json(self, name: str) -> Any:
        return read_json(path) if (path := self.file(name)) else None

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
        manifest = read_versioned(path, FORMAT) if path else {}
        if manifest.get("incomplete"):
            raise ModelError(f"Saving {self.name} was cut short. Run the command that wrote it again.")
        return manifest

    @cached_property
    def adapter(self) -> dict[str, Any]:
        """PEFT's configuration, if this is an adapter."""
        return self.json("adapter_config.json") or {}

    @cached_property
    def adapter_tensors(self) -> dict[str, torch.Tensor]:
        """An adapter's weights, by their names in the network."""
        tensors = self.tensors(*ADAPTER_FILES)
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
        revision = recorded.get("revision") or self.adapter.get("revision")
        return self.follow({**recorded, "name": name, "revision": revision}, network_only=True)

    @property
    def lineage(self) -> list["Source"]:
        """This model, then each base under it."""
        return [self, *(self.base.lineage if self.base else [])]

    @property
    def root(self) -> "Source":
        """The full model under any adapters."""
        return self.lineage[-1]

    def keep_for(self, dependent: Path) -> None:
        """Give the model in `dependent` a copy of this one, if a later command could replace or prune it."""
        copy = self._copy_path(dependent)
        if copy and not copy.exists() and Source(self.name).identity == self.identity:  # Unchanged since loading.
            make_copy(Path(self.name), copy)

    def reference(self, dependent: Path) -> dict[str, Any]:
        """What the model in `dependent` records in its manifest, so that `follow` finds this model again."""
        if Path(self.name).is_relative_to(dependent):
            raise ModelError(f"{dependent} holds the base model that this one needs. Save it in another folder.")
        reference: dict[str, Any] = {"name": self.name, "revision": self.revision}
        if not self.revision:
            reference |= {"relative": os.path.relpath(self.name, dependent), "fingerprint": self.fingerprint}
            reference["digests"] = {"network": self.network_digests, "others": self.other_digests}
        if (copy := self._copy_path(dependent)) and copy.exists():
            reference["copy"] = str(copy)
        return reference | ({"base": self.base.reference(dependent)} if self.base else {})

    def follow(self, reference: dict[str, Any], network_only: bool = False) -> "Source":
        """Find the referenced model, which must be unchanged: with `network_only`, in its weights and config."""
        problems = []
        for name in base_locations(self.name, reference):
            try:
                base = Source.find(name, reference["revision"])
                changed = ["weights"] if base == self else base._changes_since(reference, network_only)
            except ModelError as error:
                problems.append(f"{self.name} needs its base model. {error}")
                continue
            if not changed:
                if "base" in reference:  # Pin the base's own base too, by filling its cached property.
                    vars(base)["base"] = self.follow(reference["base"], network_only)
                return base
            problems.append(
                f"The files in {base.name} are no longer those that {self.name} was trained on, so its outputs would "
                f"differ. Changed: {', '.join(changed)}."
            )
        raise ModelError(problems[0])

    def _changes_since(self, reference: dict[str, Any], network_only: bool) -> list[str]:
        if "digests" not in reference:  # Earlier releases recorded only samples of the weights.
            return [] if reference.get("fingerprint", self.fingerprint) == self.fingerprint else ["weights"]
        changed = reference["digests"]["network"].items() ^ self.network_digests.items()
        if not network_only:
            changed |= reference["digests"]["others"].items() ^ self.other_digests.items()
        return sorted({name for name, _ in changed})

    def _copy_path(self, dependent: Path) -> Path | None:
        """Where to keep a copy, or None if none is needed: a hub model, another program's, or already a copy."""
        folder, home = Path(self.name), home_of(dependent)
        if self.revision or not self.manifest or (is_copy(folder) and folder.parent == home):
            return None
        return home / f"{KEPT}{self.identity}"

    @cached_property
    def network_digests(self) -> dict[str, str]:
        """Digests of a folder's weights and config."""
        adapter_files = filter(None, map(self.file, ADAPTER_FILES))
        weights = list(adapter_files)[:1] if self.adapter else self.weight_files()
        weights_digest = digests.json_digest(list(map(digests.cached_file_hash, weights)))
        return {"weights": weights_digest} | digests.file_digests(Path(self.name), digests.NETWORK_FILES)

    @cached_property
    def other_digests(self) -> dict[str, str]:
        """Digests of a folder's tokenizer, pooling and prompts."""
        settings_digest = digests.json_digest([self.manifest.get(key) for key in ("kind", "settings", "embedder")])
        return digests.file_digests(Path(self.name), digests.OTHER_FILES) | {MANIFEST: settings_digest}

    @cached_property
    def identity(self) -> str:
        """The commit, or a digest of all that this model's outputs depend on, apart from its base."""
        return self.revision or digests.json_digest([self.network_digests, self.other_digests])

    @property
    def files_identity(self) -> list[Any]:
        """All that its outputs depend on in its files, and in those of its bases. Chat templates are among them."""
        templates = [] if self.revision else digests.file_digests(Path(self.name), digests.TEMPLATE_FILES)
        configs = [self.manifest, self.json("generation_config.json"), self.json("tokenizer_config.json")]
        return [self.identity, templates, *configs, *(self.base.files_identity if self.base else [])]

    @cached_property
    def fingerprint(self) -> str:
        """The commit, or a quick hash of the weights. Runs record this."""
        return self.revision or digests.sampled_weights_hash(Path(self.name))

    @property
    def published_dtype(self) -> str:
        """The dtype of the original checkpoint, which a full fine-tune does not keep: that is saved in fp32."""
        config = self.root.json("config.json") or {}
        return str(self.root.manifest.get("published_dtype") or config.get("dtype") or config.get("torch_dtype"))
