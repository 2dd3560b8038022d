"""The requests that a policy takes, as OpenAI and vLLM define them."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    StrictInt,
    model_validator,
)

from regraft.data.chats import read_chat
from regraft.generation.settings import LogitBias, Penalty, RepetitionPenalty
from regraft.inputs.replies import ToolChoice
from regraft.serve.routes.base import Body, as_list

StopText = Annotated[str, Field(max_length=256)]
TokenIds = Annotated[list[StrictInt], Field(min_length=1)]
MAX_TOP_LOGPROBS = 20
NEUTRAL_VALUES = {  # Unsupported fields, with the no-op values that are accepted. `Any` accepts every value.
    **dict.fromkeys(("length_penalty", "best_of"), (1,)),
    **dict.fromkeys(("echo", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("store", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"), Any),
    **dict.fromkeys(("prompt_cache_retention", "prompt_cache_options"), Any),
    "min_tokens": (0,),
    "top_k": (0, -1),
    "verbosity": ("medium",),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ResponseFormat(BaseModel):
    """A chat has the schema under `json_schema`. The Responses API has it beside the type."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # A schema is always enforced.

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and isinstance(inner := fields.get("json_schema"), dict):
            return {key: value for key, value in fields.items() if key != "json_schema"} | inner
        return fields

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") == (self.json_schema is None):
            raise ValueError("the type json_schema needs a `schema`, and no other takes one")
        return self

    @property
    def schema_text(self) -> str | None:
        schema = {"type": "object"} if self.type == "json_object" else self.json_schema
        return None if schema is None else json.dumps(schema)


class StructuredOutputs(BaseModel):
    """vLLM's field, by which a trainer sends its rollouts' grammar."""

    model_config = ConfigDict(extra="forbid")

    grammar: str = Field(min_length=1)


class NamedTool(BaseModel):
    type: Literal["function"]
    name: str

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, fields: Any) -> Any:
        is_nested = isinstance(fields, dict) and isinstance(fields.get("function"), dict)
        return fields | fields["function"] if is_nested else fields


class SamplingBody(Body):
    max_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: PositiveInt | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: LogitBias | None = None
    response_format: ResponseFormat = ResponseFormat()
    stop: Annotated[list[StopText], BeforeValidator(as_list), Field(max_length=16)] | None = None
    stop_token_ids: list[int] = Field([], max_length=256)
    seed: int | None = None
    n: PositiveInt = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_weight_versions: bool = False

    @property
    def constraining_field(self) -> str:
        """The field that its grammar comes from, for an error."""
        if not self.response_format.schema_text:
            return "structured_outputs" if isinstance(self, TextBody) else "tools"
        return "text" if "text" in self.model_fields_set else "response_format"


class ChatBody(SamplingBody):
    routes, inputs_field, may_hold_media = ("/v1/chat/completions",), "messages", True
    neutral_values = NEUTRAL_VALUES | {"modalities": (["text"],)}

    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: PositiveInt | None = None
    tools: list[dict[str, Any]] = Field([])
    parallel_tool_calls: bool = True
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def calls(self) -> ToolChoice:
        if isinstance(self.tool_choice, NamedTool):
            return ToolChoice(required=True, name=self.tool_choice.name, parallel=False)
        return ToolChoice(required=self.tool_choice == "required", parallel=self.parallel_tool_calls)

    def count_inputs(self) -> int:
        return max(self.n, len(self.messages))

    def read_media(self) -> None:
        self.messages = read_chat(self.messages)


class UnloadBody(Body):
    routes, inputs_field = ("/v1/unload_lora_adapter",), "lora_name"
    neutral_values: ClassVar = {"lora_int_id": Any}
    stream: ClassVar[bool] = False

    lora_name: str = Field(min_length=1, max_length=256)


class LoadBody(UnloadBody):
    routes = ("/v1/load_lora_adapter",)
    neutral_values: ClassVar = {"is_3d_lora_weight": Any}  # Read from the adapter's files instead.

    lora_path: str = Field(min_length=1)
    load_inplace: bool = False


def _as_prompts(value: Any) -> Any:
    is_token_ids = isinstance(value, list) and bool(value) and type(value[0]) is int
    return [value] if isinstance(value, str) or is_token_ids else value


class TextBody(SamplingBody):
    routes, inputs_field = ("/v1/completions",), "prompt"
    neutral_values = NEUTRAL_VALUES | {"suffix": ("",)}

    prompt: Annotated[list[str | TokenIds], BeforeValidator(_as_prompts)] = Field(min_length=1)
    max_tokens: NonNegativeInt | None = None
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    structured_outputs: StructuredOutputs | None = None

    def count_inputs(self) -> int:
        return self.n * len(self.prompt)
