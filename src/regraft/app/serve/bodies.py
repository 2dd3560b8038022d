"""What clients may send. A field that would change the answer, and that we do not implement, is refused."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeFloat, PositiveInt


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _text_of(given: Any) -> Any:
    """A document may be `{text}`, and a message's content a list of those."""
    if isinstance(given, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in given):
        return "".join(part["text"] for part in given)
    return given["text"] if isinstance(given, dict) and "text" in given else given


Text = Annotated[str, BeforeValidator(_text_of)]
Texts = Annotated[list[str], BeforeValidator(_listed)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = None  # There is only one, whatever a client calls it.
    user: str | None = None


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text

    def as_turn(self) -> dict[str, str]:
        return {"role": self.role.replace("developer", "system"), "content": self.content}


class EmbeddingsBody(Body):
    input: Texts = Field(min_length=1)
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = None
    role: Literal["query", "document"] | None = Field(None, validation_alias=AliasChoices("role", "input_type"))


class RerankBody(Body):
    query: str
    documents: list[Text] = Field(min_length=1)
    top_n: PositiveInt | None = None
    return_documents: bool = False


class ScoreBody(Body):
    input: Annotated[list[str | Annotated[list[Message], Field(min_length=1)]], BeforeValidator(_listed)] = Field(
        min_length=1, validation_alias=AliasChoices("input", "inputs")
    )


class PredictBody(Body):
    rows: list[dict[str, Any]] = Field(min_length=1)
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day_first", "month_first"] | None = None


class StreamOptions(BaseModel):
    include_usage: bool = False


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    top_p: float | None = Field(None, gt=0, le=1)
    stop: (
        Annotated[list[Annotated[str, Field(max_length=256)]], BeforeValidator(_listed), Field(max_length=16)] | None
    ) = None
    seed: int | None = None
    n: PositiveInt | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    frequency_penalty: float | None = Field(None, ge=0, le=0)
    presence_penalty: float | None = Field(None, ge=0, le=0)
    logprobs: Literal[False] | None = None
