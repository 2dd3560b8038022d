"""The Python API. Settings are keyword arguments: nested as `train={"epochs": 2}`, or dotted in a dict."""

from pathlib import Path
from typing import Any

from regraft.app import export as exporting
from regraft.app import infer
from regraft.app import mine as mining
from regraft.app import train as training
from regraft.app.loading import ModelLike, Request
from regraft.engine.cpu.allocator import tune_process as tune_process
from regraft.engine.cpu.allocator import tuned_for_training
from regraft.policy.model import Policy as Policy
from regraft.preference.reward_model import RewardModel as RewardModel
from regraft.retrieval.embedder import Embedder as Embedder
from regraft.retrieval.reranker import Reranker as Reranker
from regraft.tables.model import TabularModel as TabularModel
from regraft.tasks import LoadOptions


def train(recipe: str | Path | None = None, *, overwrite: bool = False, **settings: Any) -> Any:
    """Start, resume or extend a run, and return the model that it kept. `settings` override the recipe file."""
    resolved = training.make_recipe(recipe, settings)
    with tuned_for_training():
        training.train(resolved, overwrite)
    carried = resolved.model.model_dump(include={"precision", "trust_remote_code"})
    return load(str(resolved.output), device=resolved.device, engine=resolved.engine, **carried)


def load(name: str | Path, **settings: Any) -> Any:
    """Open a run, a checkpoint, a model folder or a hub model.

    `settings` are the `model.*` keys, and `task`, `device`, `engine` and `max_tokens`.
    """
    return Request(name, _with_model_prefix(settings)).open()


def evaluate(model: ModelLike, data: Any, /, **settings: Any) -> dict[str, Any]:
    """Metrics of a model, or of the model so named, on a path, a list of dicts, a data frame or a Dataset."""
    return infer.evaluate(model, data, settings)


def mine(model: ModelLike, data: Any, /, output: str | Path | None = None, **settings: Any) -> Any:
    """Add hard negatives to queries with positives. Writes the rows to `output`, or else returns them as a list."""
    return mining.mine(model, data, Path(output) if output else None, settings)


def export(model: ModelLike, folder: str | Path, format: str = "hf", **settings: Any) -> None:
    """Write a stand-alone copy with any adapter merged. `settings` are those of `load`."""
    exporting.export(model, folder, format, _with_model_prefix(settings), [])


def _with_model_prefix(settings: dict[str, Any]) -> dict[str, Any]:
    own = LoadOptions.model_fields
    return {key if key.partition(".")[0] in own else f"model.{key}": value for key, value in settings.items()}
