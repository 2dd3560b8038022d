"""The requests that a policy takes, as OpenAI and vLLM define them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeFloat, PositiveInt, StrictInt

from regraft.data.chats import read_chat
from regraft.serve.routes.base import Body, as_list

StopText = Annotated[str, Field(max_length=256)]
TokenIds = Annotated[list[StrictInt], Field(min_length=1)]
MAX_TOP_LOGPROBS = 20
NEUTRAL_VALUES = {  # Unsupported fields, with the no-op values that are accepted. `Any` accepts every value.
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_tokens"), (0,)),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "best_of"), (1,)),
    **dict.fromkeys(("echo", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("store", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"), Any),
    **dict.fromkeys(("prompt_cache_retention", "prompt_cache_options"), Any),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "top_k": (0, -1),
    "verbosity": ("medium",),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class SamplingBody(Body):
    max_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: PositiveInt | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    stop: Annotated[list[StopText], BeforeValidator(as_list), Field(max_length=16)] | None = None
    stop_token_ids: list[int] = Field([], max_length=256)
    seed: int | None = None
    n: PositiveInt = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


class ChatBody(SamplingBody):
    routes, inputs_field, may_hold_media = ("/v1/chat/completions",), "messages", True
    neutral_values = NEUTRAL_VALUES | {"modalities": (["text"],)}

    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: PositiveInt | None = None
    tools: list[dict[str, Any]] = Field([])
    parallel_tool_calls: bool = True
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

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
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    def count_inputs(self) -> int:
        return self.n * len(self.prompt)
