"""The `train.*` settings."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from regraft.core.errors import SettingsError
from regraft.core.settings import Names, Settings, comma_separated

Decay = Annotated[float, Field(ge=0, lt=1)]


class TrainSettings(Settings):
    batch_size: PositiveInt = Field(32, description="Examples in one step, over all processes.")
    max_tokens: PositiveInt | None = Field(
        None,
        description="Tokens in one forward pass. It changes memory and speed, never the mathematics. "
        "Default: by device and model size.",
    )
    router_loss: NonNegativeFloat | None = Field(
        None, description="The weight of a mixture's load-balancing loss. Default: its config's, if that asks for it."
    )
    recompute: bool = Field(False, description="Recompute each layer's activations in the backward pass.")
    epochs: PositiveInt = Field(1, description="Passes over the data. For an embedder with few labels, 2 to 4.")
    max_steps: PositiveInt | None = Field(None, description="Wins over `epochs`, and runs as many as it needs.")
    optimizer: Literal["adamw", "adamw8bit", "muon"] = Field(
        "adamw", description="The last two are for the layers' matrices, and leave embeddings and norms to AdamW."
    )
    learning_rate: NonNegativeFloat | None = Field(None, description="The peak. Default: by task and adapter.")
    min_learning_rate: NonNegativeFloat = Field(0.0, description="What the schedule falls towards.")
    betas: tuple[Decay, Decay] = Field((0.9, 0.999), description="AdamW's, for its two moments.")
    epsilon: PositiveFloat = Field(1e-8, description="AdamW's.")
    freeze: Names = Field([], description="Patterns of weights' names, such as `embeddings` or `layers.[0-3]`.")
    weight_decay: NonNegativeFloat = Field(0.0, description="On matrices, not on biases and norms.")
    max_grad_norm: NonNegativeFloat = Field(1.0, description="Clip gradients to this norm; 0 for never.")
    warmup: NonNegativeFloat = Field(0.1, description="Below 1 a fraction of the steps, otherwise a count.")
    schedule: Literal["linear", "cosine", "constant"] = Field("linear", description="The rate after warm-up.")
    blend: Decay = Field(
        0.0,
        description="After the last step, the weights go this share of the way back to where they began (WiSE-FT). "
        "For an embedder with few labels, 0.5.",
    )
    seed: NonNegativeInt = Field(0, lt=1 << 63, description="For the order, dropout and fresh weights.")
    shuffle: bool = Field(True, description="Take the examples in a new order each epoch.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="For autocast and frozen weights. `auto` is bf16 or else fp16 on CUDA, and fp32 elsewhere."
    )
    save_every: PositiveInt | None = Field(None, description="Steps between checkpoints. Default: ten minutes.")
    keep_checkpoints: PositiveInt | Literal["all"] | None = Field(
        None, description="How many of the newest stay, beside the best; or `all`. Default: 2, and 1 at the end."
    )
    eval_every: PositiveInt | None = Field(None, description="Steps between evaluations. Default: each epoch.")
    early_stop: PositiveInt | None = Field(None, description="Stop after this many evaluations without a new best.")
    keep: Literal["best", "last"] | None = Field(
        None, description="The step that becomes the model. Default: `best` with held-out data, else `last`."
    )
    best_metric: str | None = Field(None, description="What `best` is judged by. Default: the task's first metric.")
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(
        [], description="Any of `tensorboard`, `wandb` and `mlflow`. Each needs the extra of its name."
    )
    tensorboard: bool = Field(False, description="The same as `tensorboard` among `train.trackers`.")

    _as_list = field_validator("trackers", "betas", mode="before")(comma_separated)

    @field_validator("warmup")
    @classmethod
    def _fraction_or_count(cls, warmup: float) -> float:
        if warmup > 1 and not float(warmup).is_integer():
            raise ValueError("give a fraction below 1, or a whole number of steps.")
        return warmup

    @property
    def all_trackers(self) -> list[str]:
        return [*self.trackers, "tensorboard"] if self.tensorboard else [*self.trackers]

    def step_to_keep(self, held_out: bool) -> str:
        """Returns `best` or `last`. Without held-out data, refuses the settings that need it."""
        for key in ("eval_every", "early_stop", "best_metric", "keep"):
            if getattr(self, key) not in (None, "last") and not held_out:
                raise SettingsError(f"train.{key}={getattr(self, key)} needs held-out data. Give it as data.eval.")
        return self.keep or ("best" if held_out else "last")
