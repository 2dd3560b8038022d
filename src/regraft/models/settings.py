"""The `model.*` and `adapter.*` settings, and where a model runs."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from regraft.core.settings import Names, Settings
from regraft.models.pooling import check_pooling

Pooling = Annotated[str, AfterValidator(check_pooling)]


class Runtime(Settings):
    engine: Literal["auto", "padded"] = Field("auto", description="`padded` forces the plain path.")
    device: Literal["auto", "cpu", "cuda", "mps"] = Field("auto", description="`auto` prefers CUDA, then MPS.")


class OpeningSettings(Settings):
    """Where a model is and how it is run."""

    name: str = Field(min_length=1, description="Hub id, folder or earlier run. `model=NAME` is short for it.")
    revision: str | None = Field(None, description="Branch, tag or commit on the hub.")
    precision: Literal["fp32", "bf16", "fp16", "int8"] | None = Field(
        None,
        description="For inference; `int8` is for the CPU. Default: bf16 or else fp16 on CUDA, and fp32 elsewhere.",
    )
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")


class ModelSettings(OpeningSettings):
    """The settings of every backbone. None takes the checkpoint's value, or else the architecture's default."""

    tokenizer: str | None = Field(None, description="Default: the model's own, else its adapter's base model's.")
    max_length: PositiveInt | None = Field(
        None,
        description="In tokens. Default: the checkpoint's, else the model's limit, "
        "at most 32,768. For a policy or a reward model, its whole context.",
    )
    dropout: float | None = Field(None, ge=0, lt=1, description="Every dropout in the backbone.")
    quantize: Literal["none", "nf4", "int8"] | None = Field(
        None,
        description="For a frozen base; training it needs an adapter. "
        "Default: as the adapter was trained, or as the base is published.",
    )
    new_tokens: list[Annotated[str, Field(min_length=1)]] = Field([], description="Tokens to add and train.")
    experts: bool | None = Field(
        None,
        description="LoRA and quantization reach a mixture's experts. Default: as an adapter was trained, else true.",
    )
    hub_kernels: bool = Field(
        False, description="Let transformers fetch and run the hub's kernels on a GPU. No probe of ours checks them."
    )
    processor: dict[str, Any] = Field(
        {}, description="Options for pictures and sounds, such as `{do_image_splitting: false}`. Saved with the model."
    )
    train_towers: bool | None = Field(
        None,
        description="Train or adapt the vision and audio towers, with their connectors. "
        "Default: false where a language model reads their features, and true for Whisper, CLIP and their kin.",
    )
    unused: Names = Field([], description="Tensors and config keys of the checkpoint to go on without.")


class PooledSettings(ModelSettings):
    """The settings of models that pool a text into one vector."""

    pooling: Pooling | None = Field(
        None,
        description="`mean`, `cls`, `last`, `max`, `weighted_mean` or `cls_mean`. "
        "Default: the checkpoint's, else `mean` for encoders and `last` for decoders.",
    )
    add_eos: bool | None = Field(
        None,
        description="End each input with exactly one EOS. Default: the checkpoint's, else true with `last` pooling.",
    )
    bidirectional: bool | None = Field(None, description="Let a decoder attend both ways. Default: the checkpoint's.")


class ScorerSettings(PooledSettings):
    label: str | int | None = Field(None, description="The class of an existing classifier whose logit is the score.")


class ChatSettings(ModelSettings):
    """The settings of models that read chats."""

    chat_template: str | None = Field(
        None, description="A template's file, a model to take it from, or `plain` for ours. Default: the tokenizer's."
    )
    chat_template_kwargs: dict[str, Any] = Field({}, description="Its options, such as `{enable_thinking: false}`.")


class AdapterSettings(Settings):
    kind: Literal["lora", "dora", "rslora"] | None = Field(None, description="Default: `lora`.")
    rank: PositiveInt | None = Field(None, description="Train a LoRA adapter of this rank, on a frozen base.")
    alpha: PositiveFloat | None = Field(None, description="Default: 2 x rank.")
    dropout: float | None = Field(None, ge=0, lt=1, description="On the adapter's input. Default: 0.")
    targets: Names | None = Field(
        None,
        description="Names of layers to adapt, which may be the embeddings or the output layer. "
        "Default: `all-linear`, which stands for the trunk's linear ones and its experts.",
    )
    modules_to_save: Names | None = Field(None, description="Names of modules to train whole beside it.")
