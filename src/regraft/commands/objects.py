"""A model that is given to `train` as a Python object. It is saved, and the run then starts from those files.

So the object is left as it is, other processes can load it, and an adapter has a base that it can name.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from regraft.core.errors import ModelError, RegraftError, summarize
from regraft.core.files import draft_path, provisional_folder, scratch_folder, write_json
from regraft.core.settings import merge
from regraft.models.classifiers.media import MediaClassifier
from regraft.models.loading.network import quiet_transformers
from regraft.models.loading.source import Source
from regraft.models.loading.tokenizer import load_tokenizer
from regraft.models.model import Model
from regraft.models.saving.folders import COPIED_FROM
from regraft.models.scorer import CLASSIFIER_CLASSES
from regraft.tasks.registry import find_task
from regraft.training.recipe import Recipe
from regraft.training.runs.ownership import digest_of_copy
from regraft.training.runs.run import Run

LIBRARIES = ("transformers", "transformers_modules", "peft", "sentence_transformers")
PLACEHOLDER = "<Python object>"


def without_objects(settings: dict[str, Any]) -> tuple[dict[str, Any], Any, Any]:
    """Split `settings` into those that a recipe can hold, the model object and the tokenizer object, if any."""
    settings = merge({}, settings)
    model_settings = dict(settings.get("model") or {})
    model, tokenizer = model_settings.get("name"), model_settings.get("tokenizer")
    if isinstance(model, str | None):
        return settings, None, None
    library = type(model).__module__.partition(".")[0]
    if not (isinstance(model, Model) or (library in LIBRARIES and hasattr(model, "save_pretrained"))):
        raise ModelError(
            f"model must be a name, a regraft model or a transformers model, not a {type(model).__name__}, whose own "
            "code could not be saved. To train modules of your own beside a model, see regraft.fit."
        )
    model_settings["name"] = PLACEHOLDER
    if isinstance(model, Model):
        model_settings = {"trust_remote_code": model.trusts_code} | model_settings
        if quantized := [b.quantize for b in model.backbones if b.quantize != "none" and b.peft_model is None]:
            # Its weights cannot have changed, and cannot be saved.
            saved = {**model.saved_settings(), "revision": model.source.revision, "quantize": quantized[0]}
            return settings | {"model": saved | model_settings | {"name": model.source.name}}, None, None
    elif library == "peft":
        _refuse_changed_base(model)
    tokenizer = None if isinstance(tokenizer, str | None) else model_settings.pop("tokenizer")
    return settings | {"model": model_settings}, model, tokenizer


def _refuse_changed_base(adapted: Any) -> None:
    """Refuse a PEFT model whose base has changed, since only the adapter is copied and the base is reloaded."""
    # Initialisations such as PiSSA change the base, and do so again when they are loaded.
    if getattr(adapted.active_peft_config, "init_lora_weights", None) not in (True, False, "gaussian"):
        return
    network = adapted.get_base_model()
    if not network.name_or_path:
        return
    weights = {name.replace(".base_layer.", "."): weight for name, weight in network.named_parameters()}
    source = Source.find(network.name_or_path, adapted.active_peft_config.revision).lineage[-1]
    for path in (path for path in source.weight_files() if path.suffix == ".safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 - it is no dict.
                weight = weights.get(name, weights.get(name.removeprefix(f"{network.base_model_prefix}.")))
                if weight is not None and _has_changed(weight, file.get_tensor(name)):
                    raise ModelError(
                        f"The adapter's base is no longer as in {source.name}: {name} was changed in memory. "
                        "Give model.merge_and_unload() instead."
                    )


def _has_changed(weight: torch.Tensor, stored: torch.Tensor) -> bool:
    """Whether a weight differs by more than rounding. Quantized, resized and offloaded ones cannot be compared."""
    if weight.is_meta or weight.shape != stored.shape or not weight.is_floating_point() or weight.itemsize < 2:
        return False
    rounded = (stored.to(dtype).to(weight) for dtype in (weight.dtype, torch.bfloat16, torch.float16))
    return not any(torch.allclose(weight, values, atol=1e-6) for values in rounded)


@contextmanager
def starting_from(recipe: Recipe, model: Any, tokenizer: Any, dry_run: bool) -> Iterator[Recipe]:
    """The recipe, with the name of a copy of `model` in the run's folder. The run removes it unless it needs it."""
    if model is None:
        yield recipe
        return
    run = Run(str(recipe.output))
    run.check_ownership()
    if recipe.adapter.rank is None and (frozen := _frozen_names(model, recipe)):  # An adapter freezes all of its base.
        recipe = recipe.updated({"train.freeze": [*recipe.train.freeze, *frozen]})
    with scratch_folder() if dry_run else provisional_folder(run.folder) as home:
        try:
            with draft_path(home.resolve() / "base") as draft:
                _save(model, tokenizer, draft, recipe)
                copy = home.resolve() / f"base-{digest_of_copy(draft)}"
                with suppress(OSError):  # It is there already, if the run is resumed.
                    draft.rename(copy)
            yield recipe.updated({"model.name": str(copy)})
        finally:
            if not (dry_run or run.is_in_use):
                run.prune_bases()


def _frozen_names(model: Any, recipe: Recipe) -> list[str]:
    """The weights with `requires_grad=False`, for `train.freeze`. A model with no others was frozen for inference."""
    is_adapted = any("lora_" in name for name, _ in model.named_parameters())
    if isinstance(model, Model) or is_adapted or not any(weight.requires_grad for weight in model.parameters()):
        return []
    network = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if network is None:
        return []
    kind = find_task(recipe.task).model_type.kind
    is_scorer = kind in ("rerank", "reward", "classify") and type(network).__name__.endswith(CLASSIFIER_CLASSES)
    is_scorer |= kind == "tag" and type(network).__name__.endswith("ForTokenClassification")
    weights = dict((network if is_scorer or kind == "policy" else network.base_model).named_parameters())
    return [name for name, weight in weights.items() if not weight.requires_grad]


def _record_source(model: Any, folder: Path) -> None:
    """Record where the model was loaded from, so that the trained one gets that model's files and licence."""
    if (folder / "config.json").exists() and (name := getattr(model, "name_or_path", None)):
        with suppress(ModelError):
            source = Source.find(name)
            write_json(folder / COPIED_FROM, {"name": source.name, "revision": source.revision})


@quiet_transformers()
def _save(model: Any, tokenizer: Any, folder: Path, recipe: Recipe) -> None:
    try:
        if isinstance(model, Model):
            model.writer()(folder, folder.parent)
        else:
            model.save_pretrained(str(folder))
            _record_source(model, folder)
    except RegraftError:
        raise
    except Exception as error:  # Each library has errors of its own.
        raise ModelError(f"Cannot save the {type(model).__name__} that was given: {summarize(error)}") from error
    is_media_classifier = isinstance(model, MediaClassifier)
    if tokenizer is None and not (recipe.model.tokenizer or any(folder.glob("tokenizer*")) or is_media_classifier):
        try:
            tokenizer = load_tokenizer(model.name_or_path or PLACEHOLDER, None, recipe.model.trust_remote_code)
        except ModelError:
            hint = "Give model={'name': model, 'tokenizer': ...}."
            raise ModelError(f"Found no tokenizer for the model. {hint}") from None
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
