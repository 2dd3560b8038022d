"""The settings of `serve`."""

from pydantic import Field, PositiveInt

from regraft.core.settings import Settings


class ServeSettings(Settings):
    name: str | None = Field(None, description="The model's name in answers. Default: MODEL, or its path's last part.")
    public: bool = Field(False, description="With no key, let anyone who can reach `--host` use the model.")
    adapters: str | None = Field(None, description="A policy's clients may load adapters from within this folder.")
    weights: str | None = Field(None, description="They may replace its whole weights with those of a folder in this.")
    max_body_bytes: PositiveInt | None = Field(
        None, description="A larger request gets 413. Default: 8 MB, or 32 MB with pictures or sounds."
    )
    max_media: PositiveInt | None = Field(
        None,
        description="A request with more pictures and sounds gets 413. Default: 32, or one in each cell of a table.",
    )
    max_megapixels: PositiveInt = Field(128, description="So does one whose pictures together have more.")
    max_seconds: PositiveInt = Field(1800, description="So does one whose sounds together last longer.")
    max_inputs: PositiveInt = Field(2048, description="A request with more gets 413. No batch has more.")
    max_queue: PositiveInt = Field(256, description="With so many requests waiting, the next gets 429.")
