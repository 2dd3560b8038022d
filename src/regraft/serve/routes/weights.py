"""Replaces a served policy's whole weights with those of a folder, by vLLM's routes."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from safetensors.torch import load_file
from torch import Tensor

from regraft.core.errors import SettingsError, summarize
from regraft.generation.policy import Policy
from regraft.models.loading.network import quiet_transformers
from regraft.serve.routes.base import Body, Refusal

FIRST_VERSION = "default"  # vLLM's label for the weights that it started with.


class ControlBody(Body):
    """The scheduler takes one only between batches, and in its turn. So no sample is made of mixed weights.

    That is all that pausing is for, and no cache outlasts a batch. So these routes hold nothing back, and a client
    that dies leaves no server paused.
    """

    routes: ClassVar[tuple[str, ...]] = ("/pause", "/resume", "/reset_prefix_cache")
    inputs_field = "method"
    stream: ClassVar[bool] = False

    def count_inputs(self) -> int:
        return 1


class ReloadArguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    weights_path: str = Field(min_length=1)


class ReloadBody(ControlBody):
    routes = ("/collective_rpc",)
    neutral_values: ClassVar = {"args": ([],), "timeout": Any}

    method: Literal["reload_weights"]
    kwargs: ReloadArguments


class VersionBody(ControlBody):
    routes = ("/update_weight_version",)

    new_version: str = Field(min_length=1, max_length=256)


class WholeWeights:
    def __init__(self, model: Policy, folder: str) -> None:
        backbone = model.backbone
        is_quantized = backbone.quantize != "none" or getattr(backbone.network, "is_quantized", False)
        if backbone.peft_model is not None or is_quantized or model.precision == "int8":
            raise SettingsError("serve.weights needs a model with no adapter of its own, and that is not quantized.")
        self._network, self._folder = backbone.network, Path(folder).expanduser().resolve()

    @torch.no_grad()
    def reload(self, path: str) -> str:
        """Replace all of the weights or none. Returns a label for them, which is their folder's name."""
        files, current = self._resolve(path), self._network.state_dict(keep_vars=True)
        try:
            tensors = self._read(files)
            by_weight = {tensor: tensors[name] for name, tensor in current.items()}
            for name, tensor in current.items():
                if tensors[name].shape != tensor.shape or tensors[name].isnan().any():
                    raise ValueError(f"{name} has another shape, or is not a number")
                if not torch.equal(tensors[name], by_weight[tensor]):
                    raise ValueError(f"{name} is tied to another weight here, and differs from it there")
        except Exception as error:  # A damaged file may raise anything.
            raise Refusal(400, f"weights_path cannot be loaded: {summarize(error)}.", "kwargs") from None
        for tensor, replacement in by_weight.items():
            tensor.copy_(replacement)
        return files[0].parent.name

    @quiet_transformers()
    def _read(self, files: list[Path]) -> dict[str, Tensor]:
        """The tensors under the network's names, on the host. Only they are read: no config, index or code."""
        stored = {name: tensor for file in files for name, tensor in load_file(file).items()}
        config, options = copy.deepcopy(self._network.config), {"output_loading_info": True, "use_kernels": False}
        options |= {"ignore_mismatched_sizes": True}  # So that they are reported, and can be named.
        # transformers renames and fuses a checkpoint's tensors.
        network, report = type(self._network).from_pretrained(
            None, config=config, state_dict=stored, dtype=self._network.dtype, **options
        )
        problems = {
            "it lacks": report["missing_keys"],
            "this model has no place for": report["unexpected_keys"],
            "this model has another shape for": [name for name, *_ in report["mismatched_keys"]],
        }
        for problem, names in problems.items():
            if names:
                raise ValueError(f"{problem} {min(names)}")
        tensors = dict(network.state_dict())
        # It has tied these, whether or not they were stored equal.
        tied = {name for pair in network.all_tied_weights_keys.items() for name in pair}
        return tensors | {name: stored[name].to(tensors[name].dtype) for name in tied & stored.keys()}

    def _resolve(self, path: str) -> list[Path]:
        """A folder's weight files. All refusals read the same, so a client learns nothing of other folders."""
        with suppress(OSError, ValueError, RuntimeError):  # Too long, a null, or a loop of links.
            folder = (self._folder / path).resolve()
            files = sorted(folder.glob("model*.safetensors")) if folder.is_relative_to(self._folder) else []
            if files and all(file.resolve().is_relative_to(self._folder) and file.is_file() for file in files):
                return files
        raise Refusal(
            404, "weights_path must be a folder within serve.weights that holds model*.safetensors.", "kwargs"
        )
