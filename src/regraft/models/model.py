"""The base class of every kind of model: preparing for training, saving, and checking a saved model's outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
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
from regraft.models.backbone import Backbone
from regraft.models.load_plan import Placement
from regraft.models.loading.source import Source
from regraft.models.saving.card import HUB_NAME, LOADING_CODE, origin_of, publishable, write_card
from regraft.models.saving.folders import check_replaceable, replacing, write_manifest
from regraft.models.settings import AdapterSettings, OpeningSettings

_caller_warns_of_truncation = ContextVar("_caller_warns_of_truncation", default=False)
LIBRARIES = {"embed": "sentence-transformers", "tabular": "regraft"}  # For the card. The default is transformers.
# The largest error that rounding explains, relative to the largest output.
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1, "int8": 1e-1}
Floats = NDArray[np.float32]
T = TypeVar("T")
FilesWriter = Callable[[Path, Path], dict[str, Any]]


class Model(nn.Module, ABC):
    kind: ClassVar[str]
    settings_type: ClassVar[type[OpeningSettings]]

    card: tuple[str, str | None, str]  # For the model card: a title, the hub's pipeline tag and a line of code.
    check_inputs: Sequence[Any]  # Their outputs are saved with the model, for `doctor` to replay.
    trains_by_gradient = True  # A table's ensemble does not.

    @abstractmethod
    def __init__(self, source: Source, settings: Any, placement: Placement) -> None:
        super().__init__()
        # The models that this one uses, such as a teacher or a reward model, inherit these two from its placement.
        precision = placement.precision or settings.precision
        trust = placement.trust_remote_code or settings.trust_remote_code
        self.placement = replace(placement, precision=precision, trust_remote_code=trust)
        self.source, self.trusts_code = source, settings.trust_remote_code
        self.world, self.device = placement.world, placement.device
        self.precision = precision or default_precision(placement.device)
        self.history: dict[str, Any] = source.manifest.get("training", {})  # How it was trained, for its card.
        self.fitted: tuple[Path, str, str] | None = None  # `fit`'s run, and the weights' hashes before and after.
        self.num_truncated = 0  # How many inputs have been truncated to `max_length` so far.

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
        """Outputs [inputs, ...] that depend on every part of the model, for inputs like `check_inputs`."""

    @abstractmethod
    def saved_settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The choices that were made at loading, for `doctor`."""

    @abstractmethod
    def _files_writer(self) -> FilesWriter:
        """Like `writer`, for all files but the manifest and the card. The function returns its manifest entries."""

    def inputs_to_check(self) -> Sequence[Any]:
        """`check_inputs`, and any more that are needed to reach what training has changed."""
        return self.check_inputs

    def bases(self) -> list[Source]:
        """The other checkpoints that this model needs once it is saved."""
        frozen = (b for b in self.backbones if b.peft_model is not None or not b.placement.training)
        return [source for backbone in frozen for source in backbone.base.lineage]

    def compatibility_warnings(self) -> list[str]:
        """Where the saved model would give other results in other libraries."""
        return []

    def export_checks(self) -> list[Callable[[Path], None]]:
        """Checks of an exported folder in other libraries, besides transformers."""
        return []

    def resume(self, checkpoint: Path) -> None:
        """Restore any learned state besides the trainable parameters."""

    def check_savable(self, final: Path) -> None:
        """Try saving everything but the weights, so that a failure shows before training."""

    def save(self, folder: str | Path) -> None:
        """Write a folder that `regraft.load` opens: a Hugging Face folder, or with an adapter a PEFT folder.

        The folder must be new, empty, or hold an earlier saved model, unchanged, which is then replaced.
        """
        final = Path(folder).expanduser().resolve()
        check_replaceable(final)
        self.save_with(self.writer(), final)
        for warning in self.compatibility_warnings():
            log.warning(warning)

    def save_with(self, write: Callable[[Path, Path], None], final: Path) -> None:
        """The part of `save` that only one process does. `write` is from `writer`."""
        self.keep_bases(final, self.history)
        with replacing(final) as draft:
            write(draft, final)

    def writer(self) -> Callable[[Path, Path], None]:
        """A function that writes the current model into `draft`, a folder that will be renamed `final`.

        Every worker must call this, since it gathers sharded weights. Only one then calls the function.
        """
        outputs = self._uncounted_outputs(inputs := self.inputs_to_check())
        if not np.isfinite(outputs).all():
            raise Diverged("The model's outputs are not finite, so it is not saved. Lower train.learning_rate.")
        check = {"inputs": inputs, "outputs": outputs[:, :16].tolist(), "precision": self.precision}
        write_files = self._files_writer()

        def write(draft: Path, final: Path) -> None:
            draft.mkdir(parents=True, exist_ok=True)
            manifest = {"kind": self.kind, "settings": self.saved_settings(), **write_files(draft, final)}
            manifest |= {"origin": self.origin(), "training": self._history_for(final), "check": check}
            title, pipeline, usage = self.card
            library = "peft" if (draft / "adapter_config.json").exists() else LIBRARIES.get(self.kind, "transformers")
            write_card(draft, manifest, library, title, pipeline, LOADING_CODE + usage)
            write_manifest(draft, manifest)

        return write

    def origin(self) -> dict[str, Any]:
        """The hub's `name` of the model that this one goes back to, its licence, and any `others` of a table model."""
        origins = [origin_of(backbone.source) for backbone in self.backbones]
        origins += [self.source.manifest.get("origin", {}), *map(origin_of, self.bases())]
        names = [name for origin in origins for name in (origin.get("name"), *origin.get("others", ())) if name]
        if self.kind == "tabular":
            names += filter(HUB_NAME.fullmatch, self.history.get("bases", ()))
        licensed: dict[str, Any] = next((origin for origin in origins if origin.get("license")), {})
        name, *others = dict.fromkeys(names) or [None]
        return licensed | {"name": name, "others": others if self.kind == "tabular" else []}

    def keep_bases(self, final: Path, history: Mapping[str, Any]) -> None:
        """Copy the bases and the DPO reference for the model that will be saved as `final`, where they need it."""
        reference = self._dpo_reference(history, final)
        for base in (*self.bases(), *(reference.lineage if reference else ())):
            if not Path(base.name).is_relative_to(final):
                base.keep_for(final)

    def _dpo_reference(self, history: Mapping[str, Any], final: Path) -> Source | None:
        """The model that `eval` measures a DPO run's margins against, if it is still there."""
        if history.get("reference"):
            for dependent in (Source(str(final)), self.source):
                with suppress(ModelError):
                    return dependent.follow(history["reference"])
        return None

    def _history_for(self, final: Path) -> dict[str, Any]:
        history = publishable(self.history)
        if reference := None if self.placement.merged else self._dpo_reference(self.history, final):
            with suppress(ModelError):  # It is being saved over its reference.
                history["reference"] = reference.reference(final)
        elif "reference" in history:
            history["reference"] = {key: history["reference"][key] for key in ("name", "revision")}
        return history

    def check_bases(self) -> Self:
        """Detect a changed base by the saved outputs, since formats 1 and 2 record too little about it."""
        manifest = self.source.manifest
        if manifest.get("kind") != self.kind or manifest["format"] >= 3 or not self.runs_as_saved():
            return self
        if any(not base.revision for base in self.bases()):
            check = manifest["check"]
            if (drift := self.drift(check)) > self.allowed_drift(check):
                raise ModelError(
                    f"The outputs of {self.source.name} differ by {drift:.1e} from those that it was saved with, so "
                    f"its base {self.bases()[0].name} has changed. Put back the files that it was trained on."
                )
        return self

    def runs_as_saved(self) -> bool:
        """Whether it has the settings that it was saved with. Only then should it give the saved outputs."""
        return self.has_settings(self.source.manifest["settings"])

    def has_settings(self, saved: Mapping[str, Any]) -> bool:
        settings = self.saved_settings()  # A later release may have more.
        return all(settings.get(key) == value for key, value in saved.items())

    def tolerance(self, check: Mapping[str, Any]) -> float:
        """How far rounding can move the outputs from those in a manifest's `check`, relative to their size."""
        if any(backbone.quantize == "int8" for backbone in self.backbones):  # Its activations are rounded too.
            return max(TOLERANCES.values())
        return max(TOLERANCES[self.precision], TOLERANCES[check.get("precision", "fp32")])

    def allowed_drift(self, check: Mapping[str, Any]) -> float:
        return self.tolerance(check) * max(1.0, float(np.abs(check["outputs"]).max()))

    def drift(self, check: dict[str, Any]) -> float:
        """How far the outputs are from those in a manifest's `check`."""
        expected = np.array(check["outputs"])
        return float(np.abs(self._uncounted_outputs(check["inputs"])[:, : expected.shape[1]] - expected).max())

    def _uncounted_outputs(self, inputs: Sequence[Any]) -> Floats:
        """`check_outputs` as [inputs, numbers]. These are not the user's inputs, so truncation is not reported."""
        num_truncated = self.num_truncated
        outputs = without_truncation_warnings(self.check_outputs, inputs)
        self.num_truncated = num_truncated
        return outputs.reshape(len(outputs), -1)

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
        """Warn of the inputs that this block truncates, unless a command does so once for all its calls."""
        before = self.num_truncated
        yield
        if not _caller_warns_of_truncation.get():
            self.warn_of_truncation(before)

    def warn_of_truncation(self, since: int = 0) -> None:
        if self.num_truncated > since:
            limit = f"={self.max_length} tokens" if hasattr(self, "max_length") else ""
            log.warning("%d inputs were cut to model.max_length%s.", self.num_truncated - since, limit)


def without_truncation_warnings(work: Callable[..., T], *arguments: Any) -> T:
    token = _caller_warns_of_truncation.set(True)
    try:
        return work(*arguments)
    finally:
        _caller_warns_of_truncation.reset(token)


def as_list(inputs: Any, method: str) -> list[Any]:
    """Convert to a list. A string, a DataFrame or a dict is refused: it would give characters or column names."""
    if isinstance(inputs, str):
        raise DataError(f"{method} takes a list, not a string. For one input, use {method}([...]).")
    if isinstance(inputs, Mapping) or hasattr(inputs, "itertuples"):
        raise DataError(f"{method} takes a list, not a {type(inputs).__name__}. Give one column, as in frame['text'].")
    return list(inputs)


def recorded_settings(source: Source, kind: str) -> dict[str, Any]:
    """The settings that `source` was saved with, if it is of this kind. Another kind supplies only its weights."""
    settings: dict[str, Any] = source.manifest.get("settings", {})
    return settings if source.manifest.get("kind") == kind else {}
