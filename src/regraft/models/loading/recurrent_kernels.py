"""The packages of fused kernels for recurrent layers. transformers uses each one on a GPU, if it is installed."""

import inspect
import logging
import re
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from torch import nn
from transformers.integrations import hub_kernels

from regraft.core.progress import is_verbose, log

# In a model's source: a function's package, and its name.
WITH_FALLBACK = re.compile(r'@use_kernel_func_from_hub_with_fallback\(\s*"\w+",\s*"(\w+)"[^)]*\)\s*def (\w+)')

# transformers warns of each function that runs without its package, even on a CPU, where none can be used.
logging.getLogger(hub_kernels.__name__).addFilter(
    lambda record: is_verbose() or "falling back to its reference" not in record.getMessage()
)


def missing_packages(network: nn.Module) -> tuple[str, ...]:
    """The pip packages that have kernels for this network's layers, and that transformers could not import."""
    packages = {package for cls in {*map(type, network.modules())} for package in _packages_for(cls)}
    pip_names = getattr(hub_kernels, "_PACKAGE_TO_DISTRIBUTION", {})
    return tuple(sorted(pip_names.get(name, name).replace("_", "-") for name in packages if name not in sys.modules))


@cache  # A run may load several such models.
def suggest(packages: tuple[str, ...]) -> None:
    if packages:
        log.warning("The recurrent layers would be faster with fused kernels: pip install %s", " ".join(packages))


def keep_projections_in_use(network: nn.Module) -> None:
    """Keep Mamba mixers from the kernel that does a whole layer, if that would skip an adapter or a quantized layer.

    A mixer takes it only in training mode. It reads the projections' weights, and never calls those layers.
    """
    for module in network.modules():
        layer_class: type = type(module)
        if "mamba_ssm" in _packages_for(layer_class):
            module.register_forward_pre_hook(_leave_training_mode)


def _leave_training_mode(mixer: Any, inputs: Any) -> None:
    if any(type(getattr(mixer, name)) is not nn.Linear for name in ("x_proj", "out_proj") if hasattr(mixer, name)):
        mixer.training = False  # Its layers keep their mode, and so an adapter's dropout.


@cache
def _packages_for(layer_class: type) -> frozenset[str]:
    """The import names of the packages that can replace the functions which this class names."""
    with suppress(OSError, TypeError):  # It has no source.
        if functions := _functions_in(layer_class.__module__):
            names = {*re.findall(r"\w+", inspect.getsource(layer_class))}
            return frozenset(package for package, function in functions if function in names)
    return frozenset()


@cache
def _functions_in(module: str) -> list[tuple[str, str]]:
    return WITH_FALLBACK.findall(inspect.getsource(sys.modules[module])) if "transformers" in module else []
