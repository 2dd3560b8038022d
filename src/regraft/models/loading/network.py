"""Builds the transformers model of a checkpoint, strictly: no weight that is used is left random."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.activations import NewGELUActivation
from transformers.utils import logging as transformers_logging

from regraft.core.errors import ModelError, RegraftError, summarize
from regraft.core.progress import is_verbose
from regraft.engine.patching import replace_layer
from regraft.models.loading.source import Source
from regraft.models.settings import ModelSettings


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without transformers' load reports and bars. We judge the same facts ourselves."""
    if is_verbose():
        yield
        return
    # On import, on some processors, it warns of a missing kernel that we never use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


@contextmanager
def needing_only_text(source: Source, network: Any, has_peers: bool) -> Iterator[None]:
    """Around a network's first runs, in which any architecture may fail in any way."""
    try:
        yield
    except (RegraftError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if has_peers and isinstance(error, RuntimeError):  # It may as well be the loss of one.
            raise
        raise ModelError(
            f"{source.name} is a {type(network).__name__}, which gives no states for token ids alone "
            f"({type(error).__name__}: {summarize(error)})."
        ) from error


@quiet_transformers()
def load_config(source: Source, settings: ModelSettings) -> Any:
    whole = source.lineage[-1]
    raw = whole.json("config.json")
    if raw is None:
        raise ModelError(f"{whole.name} is a table model, which has no backbone to lend. Open it with task=tabular.")
    if (
        "auto_map" in raw
        and raw.get("model_type") not in transformers.CONFIG_MAPPING
        and not settings.trust_remote_code
    ):
        raise ModelError(f"{whole.name} comes with its own Python code. To run it, set model.trust_remote_code=true.")
    try:
        config = transformers.AutoConfig.from_pretrained(
            whole.name, revision=whole.revision, trust_remote_code=settings.trust_remote_code
        )
    except Exception as error:  # A config is validated by the model's own class.
        raise ModelError(f"Cannot load the config of {whole.name}: {summarize(error)}") from error
    if settings.dropout is not None:
        text = config.get_text_config()
        for name, value in text.to_dict().items():
            is_rate = isinstance(value, int | float) and not isinstance(value, bool)
            if is_rate and ("dropout" in name or "pdrop" in name or ("layerdrop" in name and not settings.dropout)):
                setattr(text, name, settings.dropout)
    return config


def trunk_class(config: Any) -> Any:
    """The class that gives hidden states: the model without a head, or an encoder-decoder's encoder."""
    encoder = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING.get(type(config), None)
    is_alone = encoder and "Encoder" in encoder.__name__ and encoder.__name__ in (config.architectures or ())
    if encoder and (is_alone or hasattr(config, "num_decoder_layers")):
        return transformers.AutoModelForTextEncoding
    if config.is_encoder_decoder:
        raise ModelError(f"Of encoder-decoder models only T5's family is supported, and this is {config.model_type}.")
    return transformers.AutoModel


def language_class(config: Any, text_only: bool) -> Any | None:
    """The class that gives a language model's logits. That of a vision-language checkpoint keeps its towers."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if config.is_encoder_decoder:
        return None
    if causal and (text_only or causal.__name__ in (config.architectures or ())):
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return causal and transformers.AutoModelForCausalLM


def load_network(
    source: Source, auto: Any, config: Any, dtype: torch.dtype | str, trust: bool, device: torch.device, kernels: bool
) -> tuple[Any, set[str], set[str]]:
    """The network in evaluation mode, the weights that the checkpoint lacks, and those that it has besides."""
    source.fetch_weights()
    try:
        network, report = auto.from_pretrained(
            source.name,
            revision=source.revision,
            config=config,
            dtype=dtype,
            trust_remote_code=trust,
            weights_only=True,
            use_kernels=kernels,  # By default it fetches code from the hub at the first `train()` on a GPU.
            output_loading_info=True,
            **({"device_map": {"": device}} if getattr(config, "quantization_config", None) else {}),
        )
    except Exception as error:  # Safetensors, pickle, the hub and the model's own code each have theirs.
        offline = " HF_HUB_OFFLINE is set, and they are not in the cache." * ("pytorch_model.bin" in source.not_cached)
        raise ModelError(f"Cannot load the weights of {source.name}: {summarize(error)}{offline}") from error
    for name, module in list(network.named_modules()):
        if type(module) is NewGELUActivation:  # GPT-2's formula, in one pass over memory and not eight.
            replace_layer(network, torch.nn.GELU("tanh"), name)
    return network.eval(), set(report["missing_keys"]), set(report["unexpected_keys"])


def refuse_missing(source: Source, missing: set[str]) -> None:
    if missing:
        names = ", ".join(sorted(missing)[:3]) + (f" and {len(missing) - 3} more" if len(missing) > 3 else "")
        raise ModelError(f"{source.name} lacks the weights {names}. They would be random, so it is not loaded.")


def trunk_of(network: Any) -> Any:
    """The part that the engine runs."""
    whole = network.base_model
    if whole is network and network.can_generate():  # Llama 4's classes do not name their trunk.
        return getattr(getattr(network, "language_model", network), "model", network)
    return whole.get_encoder() if whole is not network and network.config.is_encoder_decoder else whole


def text_part(trunk: Any) -> Any:
    """Without any towers for images and sound."""
    is_composite = trunk.config.get_text_config() is not trunk.config
    return next(
        (getattr(trunk, n) for n in ("language_model", "text_model") if is_composite and hasattr(trunk, n)), trunk
    )


def tower_weights(network: Any) -> set[torch.nn.Parameter]:
    """Those that text never reaches."""
    trunk = trunk_of(network)
    if text_part(trunk) is not trunk:
        return {*trunk.parameters()} - {*text_part(trunk).parameters()}
    return {*network.parameters()} - {*getattr(network, "language_model", network).parameters()}


@torch.no_grad()
def remove_layers(trunk: Any, count: int) -> None:
    """Those after the first `count`. A last norm, which earlier states never went through, is made to do the least."""
    config = trunk.config.get_text_config()
    depth, config.num_hidden_layers = config.num_hidden_layers, count
    for module in text_part(trunk).modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth:
            del module[count:]
            break
    for key, value in vars(config).items():
        if isinstance(value, list) and len(value) == depth and "layer" in key:
            setattr(config, key, value[:count])
    if (norm := getattr(text_part(trunk), "norm", None)) is not None:
        norm.weight.fill_(0)
        norm.weight.fill_(0 if norm(torch.ones_like(norm.weight)).any() else 1)  # Gemma's adds one to its weights.


def head_names(network: Any) -> list[str]:
    """The modules with weights that lie between a classifier's hidden states and its logits."""
    if network.base_model is network:
        return []
    names = [n for n, child in network.named_children() if child is not network.base_model and list(child.parameters())]
    has_pooler = getattr(network.base_model, "pooler", None) is not None
    return names + [f"{network.base_model_prefix}.pooler"] * has_pooler
