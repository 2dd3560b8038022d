"""The adapters that clients have loaded into a server. Each is on a shared-weight copy of the served model."""

from contextlib import suppress
from pathlib import Path

from regraft.core.errors import ModelError, SettingsError
from regraft.generation.policy import Policy
from regraft.models.adapters.sharing import shared_weight_copy
from regraft.models.loading.processor import saved_options
from regraft.models.loading.source import Source
from regraft.serve.routes.base import Refusal

MAX_ADAPTERS = 64
FILES = ("adapter_config.json", "adapter_model.safetensors")


class LoadedAdapters:
    def __init__(self, models: dict[str, Policy], name: str, folder: str) -> None:
        """`models` holds the base under its `name`, and gets the adapters under theirs."""
        model = models[name]
        if model.backbone.peft_model is not None or model.precision == "int8":
            raise SettingsError("serve.adapters needs a base model, with no adapter of its own and not in int8.")
        self.models, self._name, self.folder = models, name, Path(folder).expanduser().resolve()
        # Adapters get copies of this, since a model cannot be copied while it samples.
        self._idle_copy = shared_weight_copy(model.requires_grad_(False), model.backbone)

    def load(self, name: str, path: str, replace: bool) -> None:
        if name == self._name or (name in self.models and not replace):
            raise SettingsError(f"lora_name {name!r:.80} has already been loaded.")
        if len(self.models) > MAX_ADAPTERS:
            raise SettingsError(f"lora_name would be one more than the {MAX_ADAPTERS} that may be loaded.")
        source = Source(str(self._resolve(path)))
        try:
            if source.adapter.get("init_lora_weights", True) not in (True, False, "gaussian"):
                raise ModelError("Its kind of initialisation would change the base.")
            options = saved_options(source)
            if not options.items() <= self._idle_copy.backbone.processor_options.items():
                raise ModelError(f"It was trained with model.processor={options}, so the server needs that too.")
            model = shared_weight_copy(self._idle_copy, self._idle_copy.backbone)
            model.backbone.attach(source)
        except ModelError as error:
            raise SettingsError(f"lora_path cannot be loaded. {error}") from None
        self.models[name] = model.eval()

    def unload(self, name: str) -> None:
        if name == self._name or self.models.pop(name, None) is None:
            raise Refusal(404, f"lora_name {name!r:.80} is not loaded.", "lora_name")

    def _resolve(self, path: str) -> Path:
        """Resolve an adapter's folder. All refusals read the same, so a client learns nothing of other folders."""
        with suppress(OSError, ValueError, RuntimeError):  # Too long, a null, or a loop of links.
            folder = (self.folder / path).resolve()
            files = [(folder / name).resolve() for name in FILES]
            if all(file.is_relative_to(self.folder) and file.is_file() for file in (*files, folder / FILES[0])):
                return folder
        message = f"lora_path must be a folder within serve.adapters that holds {' and '.join(FILES)}."
        raise Refusal(404, message, "lora_path")
