"""The HTTP route of policies."""

import json
import secrets
import time
import uuid
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeFloat, PositiveInt

from regraft.policy.model import Decoding, Policy, own_seeds
from regraft.tasks.routes import Body, Endpoint, Message, Result, as_list


class StreamOptions(BaseModel):
    include_usage: bool = False


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    top_p: float | None = Field(None, gt=0, le=1)
    stop: (
        Annotated[list[Annotated[str, Field(max_length=256)]], BeforeValidator(as_list), Field(max_length=16)] | None
    ) = None
    seed: int | None = None
    n: PositiveInt | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    frequency_penalty: float | None = Field(None, ge=0, le=0)
    presence_penalty: float | None = Field(None, ge=0, le=0)
    logprobs: Literal[False] | None = None


class Chat(Endpoint):
    routes, body, field = ("/v1/chat/completions",), ChatBody, "messages"
    model: Policy

    def count(self, body: ChatBody) -> int:
        return max(body.n or 1, len(body.messages))

    def ask(self, body: ChatBody) -> tuple[Hashable, list[Any]]:
        asked = body.model_dump(include={"temperature", "top_p", "stop"})
        asked["max_new_tokens"] = body.max_completion_tokens or body.max_tokens
        decoding = self.options.rollout.model_dump() | {key: value for key, value in asked.items() if value is not None}
        chats = [[message.as_turn() for message in body.messages]] * (body.n or 1)
        seeds = own_seeds(chats, secrets.randbits(63) if body.seed is None else body.seed % (1 << 64))
        return json.dumps(decoding), list(zip(chats, seeds, strict=True))

    def compute(self, options: str, items: list[Any]) -> list[Result]:
        chats, seeds = zip(*items, strict=True)
        completions = self.model.complete(chats, Decoding.model_validate_json(options), seeds)
        return [Result(completion, len(completion.prompt), completion.prompt.cut) for completion in completions]

    def answer(self, body: ChatBody, results: Sequence[Result]) -> dict[str, Any] | str:
        read, made = results[0].tokens, sum(len(result.value.sample.ids) for result in results)
        usage = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self.name}
        choices = [
            {
                "index": index,
                "delta" if body.stream else "message": {"role": "assistant", "content": result.value.text},
                "finish_reason": "stop" if result.value.sample.ended else "length",
            }
            for index, result in enumerate(results)
        ]
        if not body.stream:
            return head | {"object": "chat.completion", "choices": choices, "usage": usage}
        events: list[dict[str, Any]] = [{"choices": [choice]} for choice in choices]
        events += [{"choices": [], "usage": usage}] * bool(body.stream_options and body.stream_options.include_usage)
        lines = [json.dumps(head | {"object": "chat.completion.chunk"} | event) for event in events]
        return "".join(f"data: {line}\n\n" for line in (*lines, "[DONE]"))
