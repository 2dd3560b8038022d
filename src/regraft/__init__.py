"""Fine-tune any Hugging Face backbone on one padding-free engine.

`__all__` is the whole public surface. Its names load on first use, so importing this does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from regraft.errors import DataError, ModelError, RegraftError, RunError, SettingsError

if TYPE_CHECKING:
    from regraft.api import evaluate, export, load, mine, train
    from regraft.models.embedder import Embedder
    from regraft.models.policy import Policy
    from regraft.models.reranker import Reranker
    from regraft.models.reward_model import RewardModel
    from regraft.tables.model import TabularModel

__all__ = [
    "DataError",
    "Embedder",
    "ModelError",
    "Policy",
    "RegraftError",
    "Reranker",
    "RewardModel",
    "RunError",
    "SettingsError",
    "TabularModel",
    "evaluate",
    "export",
    "load",
    "mine",
    "train",
]

_MODEL_MODULES = {
    "Embedder": "regraft.models.embedder",
    "Policy": "regraft.models.policy",
    "Reranker": "regraft.models.reranker",
    "RewardModel": "regraft.models.reward_model",
    "TabularModel": "regraft.tables.model",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'regraft' has no attribute {name!r}")
    return getattr(import_module(_MODEL_MODULES.get(name, "regraft.api")), name)


def __dir__() -> list[str]:
    return __all__
