"""The settings of a policy, and of how it decodes."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from regraft.core.settings import Settings
from regraft.models.settings import ChatSettings


class Decoding(Settings):
    max_new_tokens: PositiveInt | None = Field(
        None, description="The longest completion. Default: until the model stops, or its context is full."
    )
    temperature: NonNegativeFloat = Field(0.0, description="0 is greedy.")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample among the likeliest tokens that hold this share.")
    top_k: PositiveInt | None = Field(None, description="Sample among so many of the likeliest tokens.")
    min_p: float = Field(0.0, ge=0, le=1, description="Sample among the tokens at least this likely, beside the best.")
    stop: list[str] | str = Field([], description="Texts that end a completion, besides the model's end tokens.")

    @field_validator("stop")
    @classmethod
    def _as_list(cls, stop: list[str] | str) -> list[str]:
        return [text for text in ([stop] if isinstance(stop, str) else stop) if text]


class SeededDecoding(Decoding):
    seed: NonNegativeInt | None = Field(None, description="For sampling. Default: a new one at each call.")


class PolicySettings(ChatSettings):
    train_chat_tokens: bool = Field(
        True, description="An adapter also trains the rows of the template's tokens that the base never trained."
    )
    text_only: bool = Field(
        False, description="Leave out a vision-language checkpoint's towers, where its class allows."
    )
    source_language: str | None = Field(
        None, description="For a translator such as NLLB, the prompts' language code. Default: the tokenizer's."
    )
    target_language: str | None = Field(None, description="The completions' language code. Default: the tokenizer's.")
