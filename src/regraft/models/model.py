"""What every kind of model shares: one step to prepare it for training, and one way to be saved."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from regraft.core.errors import DataError, Diverged, ModelError
from regraft.core.progress import log
from regraft.engine.devices import default_precision
from regraft.engine.engine import Engine
from regraft.models.backbone import Backbone, Placement
from regraft.models.loading.source import Source
from regraft.models.saving.ancestry import is_hub_name, origin_of
from regraft.models.saving.card import OPENING, model_card, publishable
from regraft.models.saving.folders import check_replaceable, replacing, write_manifest
from regraft.models.settings import AdapterSettings, OpeningSettings

cuts_are_reported = ContextVar("cuts_are_reported", default=False)
LIBRARIES = {"embed": "sentence-transformers", "tabular": "regraft"}  # That open each kind, besides transformers.
# What rounding can explain, relative to the outputs' size.
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1, "int8": 1e-1}
Floats = NDArray[np.float32]
T = TypeVar("T")
FilesWriter = Callable[[Path, Path], dict[str, Any]]


class Model(nn.Module, ABC):
    kind: ClassVar[str]
    settings_type: ClassVar[type[OpeningSettings]]

    card: tuple[str, str | None, str]  # What it is, its pipeline on the hub, and a line that uses it.
    check_inputs: Sequence[Any]  # Their outputs are saved with the model, for `doctor` to replay.

    @abstractmethod
    def __init__(self, source: Source, settings: Any, placement: Placement) -> None:
        super().__init__()
        self.source, self.device, self.trusts_code = source, placement.device, settings.trust_remote_code
        self.precision = placement.precision or settings.precision or default_precision(placement.device)
        self.world, self.is_export = placement.world, placement.merged
        self.history: dict[str, Any] = source.manifest.get("training", {})  # For its card.
        self.fitted: tuple[Path, str, str] | None = None  # By `fit`: the run, and the weights before and after it.
        self.num_truncated = 0  # How many inputs have been cut to `max_length` so far.

    @property
    @abstractmethod
    def backbones(self) -> list[Backbone]: ...

    @property
    def engines(self) -> list[Engine]:
        return [backbone.engine for backbone in self.backbones]

    @abstractmethod
    def prepare_for_training(self, adapter: AdapterSettings | None = None, recompute: bool = False) -> AdapterSettings:
        """Attach adapters and make what is trained fp32. Calling it again changes nothing."""

    @abstractmethod
    def check_outputs(self, inputs: Sequence[Any]) -> Floats:
        """[inputs, ...]: numbers that depend on all of the model, for inputs like `check_inputs`."""

    @abstractmethod
    def saved_settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What was chosen for it, for `doctor`."""

    @abstractmethod
    def _files_writer(self) -> FilesWriter:
        """As `writer`, for all but the manifest. That returns what the manifest needs to read it back."""

    def bases(self) -> list[Source]:
        """The checkpoints that this model, once saved, is of no use without."""
        frozen = (b for b in self.backbones if b.peft_model is not None or not b.placement.training)
        return [place for backbone in frozen for place in backbone.base.lineage]

    def compatibility_warnings(self) -> list[str]:
        """Where the saved model would give other results in other libraries."""
        return []

    def export_checks(self) -> list[Callable[[Path], None]]:
        """Checks of an exported folder in other libraries, besides transformers."""
        return []

    def resume(self, checkpoint: Path) -> None:
        """Read what it has learned besides the weights that an optimizer holds."""

    def check_savable(self, final: Path) -> None:
        """Try all of saving but the weights, so that a failure comes before the training."""

    def save(self, folder: str | Path) -> None:
        """Write a folder that `regraft.load` opens: a Hugging Face folder, or with an adapter a PEFT folder.

        The folder must be new, empty, or hold an earlier saved model, unchanged, which is then replaced.
        """
        final = Path(folder).expanduser().resolve()
        check_replaceable(final)
        write = self.writer()
        self.keep_bases(final, self.history)
        with replacing(final) as draft:
            write(draft, final)
        for caveat in self.compatibility_warnings():
            log.warning(caveat)

    def writer(self) -> Callable[[Path, Path], None]:
        """What writes the model as it is now, into a draft of a folder. All processes call this, and one the result."""
        cut = self.num_truncated
        outputs = without_truncation_warnings(self.check_outputs, self.check_inputs)
        self.num_truncated = cut
        if not np.isfinite(outputs).all():
            raise Diverged("The model's outputs are not finite, so it is not saved. Lower train.learning_rate.")
        shown = outputs.reshape(len(outputs), -1)[:, :16].tolist()
        check = {"inputs": self.check_inputs, "outputs": shown, "precision": self.precision}
        write_files = self._files_writer()

        def write(draft: Path, final: Path) -> None:
            draft.mkdir(parents=True, exist_ok=True)
            manifest = {"kind": self.kind, "settings": self.saved_settings(), **write_files(draft, final)}
            manifest |= {"origin": self.origin(), "training": self._history_for(final), "check": check}
            what, pipeline, use = self.card
            library = "peft" if (draft / "adapter_config.json").exists() else LIBRARIES.get(self.kind, "transformers")
            card = model_card(manifest, library, what, pipeline, OPENING + use)
            (draft / "README.md").write_text(card, "utf-8", "replace")
            write_manifest(draft, manifest)

        return write

    def origin(self) -> dict[str, Any]:
        """The hub's `name` of the model that this one goes back to, its licence, and any `others` of a table model."""
        found = [origin_of(backbone.source) for backbone in self.backbones] + [self.source.manifest.get("origin", {})]
        found += [origin_of(base) for base in self.bases()]
        names = [name for origin in found for name in (origin.get("name"), *origin.get("others", ())) if name]
        if self.kind == "tabular":
            names += [name for name in self.history.get("bases", ()) if is_hub_name(name)]
        first: dict[str, Any] = next((origin for origin in found if origin.get("license")), {})
        name, *others = dict.fromkeys(names) or [None]
        return first | {"name": name, "others": others if self.kind == "tabular" else []}

    def keep_bases(self, final: Path, history: Mapping[str, Any]) -> None:
        """Give the model that is to be saved as `final` copies of what it stands on."""
        reference = self._dpo_reference(history, final)
        for base in (*self.bases(), *(reference.lineage if reference else ())):
            if not Path(base.name).is_relative_to(final):
                base.keep_for(final)

    def _dpo_reference(self, history: Mapping[str, Any], final: Path) -> Source | None:
        """The model that `eval` measures a DPO run's margins against, if it is still there."""
        for holder in (Source(str(final)), self.source) if history.get("reference") else ():
            with suppress(ModelError):
                return holder.follow(history["reference"])
        return None

    def _history_for(self, final: Path) -> dict[str, Any]:
        history = publishable(self.history)
        if reference := None if self.is_export else self._dpo_reference(self.history, final):
            with suppress(ModelError):  # It is being saved over its reference.
                history["reference"] = reference.reference(final)
        elif "reference" in history:
            history["reference"] = {key: history["reference"][key] for key in ("name", "revision")}
        return history

    def check_bases(self) -> Self:
        """Earlier releases recorded too little of a base to tell every change, so their outputs are replayed."""
        manifest = self.source.manifest
        if manifest.get("kind") != self.kind or manifest["format"] >= 3 or not self.runs_as_saved():
            return self
        if any(not base.revision for base in self.bases()):
            cut, check = self.num_truncated, manifest["check"]
            drift, self.num_truncated = self.drift(check), cut
            if drift > self.tolerance(check) * max(1.0, float(np.abs(check["outputs"]).max())):
                raise ModelError(
                    f"The outputs of {self.source.name} differ by {drift:.1e} from those that it was saved with, so "
                    f"its base {self.bases()[0].name} has changed. Put back the files that it was trained on."
                )
        return self

    def runs_as_saved(self) -> bool:
        """With other settings than it was saved with, a model is meant to give other outputs."""
        settings = self.saved_settings()  # A later release may have more.
        return all(settings.get(key) == value for key, value in self.source.manifest["settings"].items())

    def tolerance(self, check: Mapping[str, Any]) -> float:
        """How far rounding can move the outputs from those in a manifest's `check`, relative to their size."""
        if any(backbone.quantize == "int8" for backbone in self.backbones):  # Its activations are rounded too.
            return max(TOLERANCES.values())
        return max(TOLERANCES[self.precision], TOLERANCES[check.get("precision", "fp32")])

    def drift(self, check: dict[str, Any]) -> float:
        """How far the outputs are from those in a manifest's `check`."""
        expected = np.array(check["outputs"])
        replayed = without_truncation_warnings(self.check_outputs, check["inputs"]).reshape(len(expected), -1)[
            :, : expected.shape[1]
        ]
        return float(np.abs(replayed - expected).max())

    @contextmanager
    def inference(self) -> Iterator[None]:
        was_training = self.training
        if was_training:
            self.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            if was_training:
                self.train()

    @contextmanager
    def truncation_warning(self) -> Iterator[None]:
        """For a call from Python. Within a command, that reports them once for all its calls."""
        before = self.num_truncated
        yield
        if not cuts_are_reported.get():
            self.warn_of_truncation(before)

    def warn_of_truncation(self, since: int = 0) -> None:
        if self.num_truncated > since:
            limit = f"={self.max_length} tokens" if hasattr(self, "max_length") else ""
            log.warning("%d inputs were cut to model.max_length%s.", self.num_truncated - since, limit)


def without_truncation_warnings(work: Callable[..., T], *arguments: Any) -> T:
    token = cuts_are_reported.set(True)
    try:
        return work(*arguments)
    finally:
        cuts_are_reported.reset(token)


def as_list(given: Any, call: str) -> list[Any]:
    """Iterating over a frame or a dict would give the names of its columns."""
    if isinstance(given, Mapping) or hasattr(given, "itertuples"):
        raise DataError(f"{call} takes a list, not a {type(given).__name__}. Give one column, as in frame['text'].")
    return list(given)


def recorded_settings(source: Source, kind: str) -> dict[str, Any]:
    """The settings that a model of this kind was saved with. One of another kind lends only its weights."""
    settings: dict[str, Any] = source.manifest.get("settings", {})
    return settings if source.manifest.get("kind") == kind else {}
