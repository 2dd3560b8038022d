"""The settings of `serve`."""

from pydantic import Field, PositiveInt

from regraft.core.settings import Settings, with_groups
from regraft.inference.kind import Kind
from regraft.models.options import LoadOptions


class ServeSettings(Settings):
    name: str | None = Field(None, description="The model's name in answers. Default: MODEL, or its path's last part.")
    public: bool = Field(False, description="With no key, let anyone who can reach `--host` use the model.")
    adapters: str | None = Field(None, description="A policy's clients may load adapters from within this folder.")
    max_body_bytes: PositiveInt = Field(8 << 20, description="A larger request gets 413.")
    max_inputs: PositiveInt = Field(2048, description="A request with more gets 413. No batch has more.")
    max_queue: PositiveInt = Field(256, description="With so many requests waiting, the next gets 429.")


def serve_options(kind: Kind) -> type[LoadOptions]:
    options: type[LoadOptions] = with_groups(kind.serve_options, serve=ServeSettings)
    return options
