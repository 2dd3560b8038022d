"""A checkpoint's files, in a folder or on the hub, and what they say before any weight is loaded."""

import os
import pickle
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from regraft.core.errors import ModelError, SettingsError, summarize
from regraft.core.files import read_json, read_versioned
from regraft.models.loading import hub
from regraft.models.saving import digests
from regraft.models.saving.copies import EARLIER, KEPT, copies_in, home_of, is_copy, make_copy
from regraft.models.saving.folders import FORMAT, MANIFEST, damaged_weights

PEFT_PREFIX = "base_model.model."
WEIGHT_FILES = [own + ending for own in ("model.safetensors", "pytorch_model.bin") for ending in ("", ".index.json")]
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
            except hub.NotCached:  # `refuse_unknown` names those that matter, all at once.
                self._fetched[path] = None
                self.not_cached.append(path)
        return self._fetched[path]

    def refuse_unknown(self, names: Iterable[str]) -> None:
        """Offline, a file that the cache knows nothing of may yet exist."""
        if unknown := [name for name in dict.fromkeys(names) if not self.file(name) and name in self.not_cached]:
            known = next(filter(None, self._fetched.values()), None)
            raise ModelError(
                f"HF_HUB_OFFLINE is set, and the cache cannot tell whether {self.name} has {', '.join(unknown)}, "
                "on which its outputs depend. Load it once online"
                + (f", or if {known.parent} is complete, give that folder as the model." if known else ".")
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
        """On this machine. Nothing is fetched."""
        if self.revision:
            return any(hub.is_cached(self.name, name, self.revision) for name in WEIGHT_FILES)
        return any(map(self.file, WEIGHT_FILES))

    def fetch_weights(self) -> None:
        """Before transformers looks for them, since it takes some failures for an absence."""
        self.file("generation_config.json")
        self.weight_files()
        with suppress(hub.HubError):  # So that the model can be saved offline. Saving reports a failure.
            _ = self.side_files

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
        for path in (own for own in self.weight_files() if own.suffix == ".safetensors"):
            with safe_open(path, "pt") as file:
                found |= dict.fromkeys(filter(self.draft_names.search, file.keys()), path)
        return found

    def weight_files(self) -> list[Path]:
        found = next(filter(self.file, WEIGHT_FILES), "")
        shards = {*self.json(found).get("weight_map", {}).values()} if found.endswith(".json") else {found} - {""}
        with ThreadPoolExecutor(8) as pool:
            return list(filter(None, pool.map(self.file, sorted(shards))))

    @cached_property
    def damaged(self) -> list[str]:
        """The files of weights that are not as regraft saved them."""
        return [] if self.revision else damaged_weights(Path(self.name))

    def submodel(self, folder: str) -> "Source":
        """The model in one of this model's own folders."""
        # On the hub, this fetches its files.
        self.refuse_unknown(path for path in self.manifest["files"] if path.startswith(f"{folder}/"))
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

    def keep_for(self, holder: Path) -> None:
        """Give the model in `holder` a copy of this one, if a later command could replace or prune it."""
        copy = self._copy_for(holder)
        if copy and not copy.exists() and Source(self.name).identity == self.identity:  # It is still as it was loaded.
            make_copy(Path(self.name), copy)

    def reference(self, holder: Path) -> dict[str, Any]:
        """What a model in the folder `holder` records, so as to `follow` it to these weights."""
        if Path(self.name).is_relative_to(holder):
            raise ModelError(f"{holder} holds the base model that this one needs. Save it in another folder.")
        reference: dict[str, Any] = {"name": self.name, "revision": self.revision}
        if not self.revision:
            reference |= {"relative": os.path.relpath(self.name, holder), "fingerprint": self.fingerprint}
            reference["digests"] = {"network": self.network_digests, "others": self.other_digests}
        if (copy := self._copy_for(holder)) and copy.exists():
            reference["copy"] = str(copy)
        return reference | ({"base": self.base.reference(holder)} if self.base else {})

    def follow(self, reference: dict[str, Any], network_only: bool = False) -> "Source":
        """The model that this one recorded, unchanged. With `network_only`, its tokenizer and pooling may differ."""
        problems = []
        for name in self._places_of(reference):
            try:
                base = Source.find(name, reference["revision"])
                changed = ["weights"] if base == self else base._changes_since(reference, network_only)
            except ModelError as error:
                problems.append(f"{self.name} needs its base model. {error}")
                continue
            if not changed:
                if "base" in reference:  # As it was then, wherever the base itself would look now.
                    vars(base)["base"] = self.follow(reference["base"], network_only)
                return base
            problems.append(
                f"The files in {base.name} are no longer those that {self.name} was trained on, so its outputs would "
                f"differ. Changed: {', '.join(changed)}."
            )
        raise ModelError(problems[0])

    def _places_of(self, reference: dict[str, Any]) -> Iterator[str]:
        """Its copy, where it was, where it is if both folders were moved together, and then where it was set aside."""
        if reference["revision"] or not Path(reference["name"]).is_absolute():
            yield reference["name"]
            return
        holder, places = Path(self.name), [Path(reference["name"])]
        if "copy" in reference:
            places = [home_of(holder) / Path(reference["copy"]).name, Path(reference["copy"]), *places]
        if "relative" in reference:  # A checkpoint's path counts from the model that it was to become.
            final = re.sub(r"checkpoints[/\\]step-\d+(?=([/\\]encoder-\d+)?$)", "model", self.name)
            places.append(Path(os.path.normpath(Path(final, reference["relative"]))))
        yield from [str(place) for place in dict.fromkeys(places) if place.exists()] or [reference["name"]]
        if "fingerprint" in reference:
            for home in dict.fromkeys(map(home_of, (*places, holder))):
                for copy in (*copies_in(home, EARLIER), *copies_in(home, KEPT)):
                    yield from map(str, (copy, *copy.glob("encoder-*")))

    def _changes_since(self, reference: dict[str, Any], network_only: bool) -> list[str]:
        if "digests" not in reference:  # Earlier releases recorded only samples of the weights.
            return [] if reference.get("fingerprint", self.fingerprint) == self.fingerprint else ["weights"]
        changed = reference["digests"]["network"].items() ^ self.network_digests.items()
        if not network_only:
            changed |= reference["digests"]["others"].items() ^ self.other_digests.items()
        return sorted({name for name, _ in changed})

    def _copy_for(self, holder: Path) -> Path | None:
        """None for a model that no command replaces: one on the hub, another program's, or a copy that is at hand."""
        folder, home = Path(self.name), home_of(holder)
        if self.revision or not self.manifest or (is_copy(folder) and folder.parent == home):
            return None
        return home / f"{KEPT}{self.identity}"

    @cached_property
    def network_digests(self) -> dict[str, str]:
        """Of a folder's weights and config."""
        adapter = filter(None, map(self.file, ADAPTER_FILES))
        weights = list(adapter)[:1] if self.adapter else self.weight_files()
        found = {"weights": digests.digest_of(list(map(digests.hash_once, weights)))}
        return found | digests.digests_of(Path(self.name), digests.NETWORK_FILES)

    @cached_property
    def other_digests(self) -> dict[str, str]:
        """Of a folder's tokenizer, and of what it says of pooling and prompts."""
        patterns = (*digests.TOKENIZER_FILES, *digests.MODULE_FILES, *digests.OTHER_FILES)
        described = digests.digest_of([self.manifest.get(key) for key in ("kind", "settings", "embedder")])
        return digests.digests_of(Path(self.name), patterns) | {MANIFEST: described}

    @cached_property
    def identity(self) -> str:
        """Tells this model's own files from any that would give other outputs."""
        return self.revision or digests.digest_of([self.network_digests, self.other_digests])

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
        """Tells these weights from others, by the commit or by samples of each file. Stored runs go by this."""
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
