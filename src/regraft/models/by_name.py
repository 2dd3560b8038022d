"""Finds a model by name, detects its kind, and opens the frozen models that tasks use, such as a teacher."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

from regraft.core.errors import ModelError, SettingsError
from regraft.core.files import read_versioned
from regraft.core.progress import log
from regraft.core.run_files import FORMAT, RECORD, checkpoint_path, checkpoint_steps, is_run
from regraft.engine.media.encoders import SOURCE_KINDS
from regraft.models.adapters.saved import HEAD_WEIGHTS
from regraft.models.classifiers.classifier import media_kind_of
from regraft.models.embedders.sentence_format import angle_config, is_cross_encoder, is_dual_encoder
from regraft.models.embedders.token_formats import is_original_colbert
from regraft.models.load_plan import Placement
from regraft.models.loading.source import Source
from regraft.models.scorer import is_classifier
from regraft.models.tagger import is_token_classifier
from regraft.models.text_model import TextModel

M = TypeVar("M", bound=TextModel)


def locate(name: str | Path, revision: str | None = None) -> Source:
    """Find the model that `name` means: a run's folder, a checkpoint, a model folder or a hub id."""
    folder = Path(name).expanduser()
    return Source.find(str(_model_of_run(folder) if is_run(folder) else name), revision)


def _model_of_run(folder: Path) -> Path:
    """The final model, or the newest checkpoint of a run that has not finished."""
    steps = checkpoint_steps(folder / "checkpoints")
    if (read_versioned(folder / RECORD, FORMAT).get("result") or not steps) and (folder / "model").exists():
        return folder / "model"
    if not steps:
        raise ModelError(f"The run in {folder} has no model or checkpoint yet.")
    log.warning("The run in %s has not finished. Using its checkpoint of step %d.", folder, steps[0])
    return checkpoint_path(folder / "checkpoints", steps[0])


def detect_kind(source: Source, default: str | None = None) -> str | None:
    """The kind of model that the files describe. A sequence classifier with one output is taken as a reward model.

    An encoder-decoder is a policy unless there is a `default`, since its encoder also serves the other kinds.
    """
    if source.manifest:
        return str(source.manifest["kind"])
    if is_token_classifier(source):
        return "tag"
    if is_classifier(source) or is_cross_encoder(source):
        if any(map(is_cross_encoder, source.lineage)):
            return "rerank"
        return "classify" if media_kind_of(source) or _num_classes(source) > 1 else "reward"
    if any(model.file("modules.json") or angle_config(model) or is_original_colbert(model) for model in source.lineage):
        return "embed"
    if (source.root.json("config.json") or {}).get("model_type") in SOURCE_KINDS:
        return default or "policy"
    if is_dual_encoder(source):
        return "embed"
    if source.adapter:
        kinds = {"CAUSAL_LM": "policy", "SEQ_2_SEQ_LM": default or "policy", "FEATURE_EXTRACTION": "embed"}
        return kinds.get(str(source.adapter.get("task_type")), default)
    config = source.json("config.json")
    classes = config.get("architectures") or ()
    endings: tuple[str, ...] = ("ForCausalLM", "LMHeadModel")
    if "text_config" in config:  # A vision-language model.
        endings += ("ForConditionalGeneration",)
    if any(name.endswith(endings) for name in classes) or "thinker_config" in config:
        return "policy"
    is_encoder_decoder = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.get(config.get("model_type")) in classes
    return default or ("policy" if is_encoder_decoder else None)


def _num_classes(source: Source) -> int:
    tensors = (pair for adapter in source.lineage[:-1] for pair in adapter.adapter_tensors.items())
    config = source.root.json("config.json")
    in_config = len(config.get("id2label") or ()) or config.get("num_labels", 2)  # transformers omits its default.
    return int(next((len(tensor) for name, tensor in tensors if name in HEAD_WEIGHTS), in_config))


def open_frozen(model_type: type[M], source: Source, beside: Placement, key: str, **settings: Any) -> M:
    """Open a frozen model on the device of the one that uses it. `key` is the setting that names it, for errors."""
    kind = source.manifest.get("kind", model_type.kind)
    if kind != model_type.kind and (kind, model_type.kind) != ("classify", "reward"):
        raise SettingsError(f"{key} must be a model of task={model_type.kind}; {source.name} is of {kind}.")
    placement = replace(beside, training=False, new_adapter=False, chats=False)
    settings = {"name": source.name, "trust_remote_code": beside.trust_remote_code, **settings}
    return model_type(source, model_type.settings_type.parse(settings), placement).check_bases().requires_grad_(False)
