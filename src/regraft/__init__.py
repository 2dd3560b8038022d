"""Fine-tune any Hugging Face backbone on one engine that packs sequences and shares their prompts.

`__all__` is the whole public surface. Its names load on first use, so importing this does not import torch.
"""

from typing import TYPE_CHECKING, Any

from regraft.core.errors import DataError, ModelError, RegraftError, RunError, SettingsError, import_cleanly

if TYPE_CHECKING:
    from regraft.commands.api import *  # noqa: F403

# ruff: noqa: F405
__all__ = [
    "Classifier",
    "DataError",
    "Embedder",
    "Index",
    "ModelError",
    "Objective",
    "Policy",
    "RegraftError",
    "Reranker",
    "RewardModel",
    "RunError",
    "SettingsError",
    "Stream",
    "TabularModel",
    "Tagger",
    "Task",
    "Update",
    "evaluate",
    "export",
    "fit",
    "index",
    "load",
    "mine",
    "predict",
    "search",
    "train",
    "tune",
    "tune_process",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'regraft' has no attribute {name!r}")
    return getattr(import_cleanly("regraft.commands.api"), name)


def __dir__() -> list[str]:
    return __all__
