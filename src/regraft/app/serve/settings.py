"""The settings of `serve`."""

from typing import Any

from pydantic import Field, PositiveInt, create_model

from regraft.policy.model import Decoding
from regraft.settings import Settings
from regraft.tasks.base import BaseTask, LoadOptions


class ServeSettings(Settings):
    name: str | None = Field(None, description="What the model is called in answers. Default: MODEL.")
    max_body_bytes: PositiveInt = Field(8 << 20, description="A larger request gets 413.")
    max_inputs: PositiveInt = Field(2048, description="A request with more gets 413. No batch has more.")
    max_queue: PositiveInt = Field(256, description="With so many requests waiting, the next gets 429.")


def serve_options(task: type[BaseTask]) -> type[LoadOptions]:
    fields: dict[str, Any] = {"serve": (ServeSettings, ServeSettings())}
    if task.model_type.kind == "policy":
        fields["rollout"] = Decoding, Decoding()
    return create_model("ServeOptions", __base__=task.load_options, **fields)
