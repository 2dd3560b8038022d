"""OpenAI's Responses API, without stored state: a request is read as a chat, and the reply is sent as items."""

import json
import uuid
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from regraft.core.errors import DataError
from regraft.data.cells import ensure_list
from regraft.serve.routes.base import Refusal
from regraft.serve.routes.completion_requests import ChatBody, ResponseFormat
from regraft.serve.routes.completion_responses import ChatResponse

STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "background", "context_management")
NO_STATE = "This server stores nothing between requests. Send the whole conversation as `input`."
LOGPROBS = "message.output_text.logprobs"
TEXT_PARTS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}  # By type, the key of the text.
PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}  # By the type of their item.


class TextOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    effort: str | None = None
    summary: Literal["auto"] | None = None  # The whole thought is sent.


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(ChatBody):
    routes, inputs_field = ("/v1/responses",), "input"
    neutral_values = ChatBody.neutral_values | {"background": (False,), "truncation": ("disabled",)}

    messages: Annotated[list[dict[str, Any]], BeforeValidator(_as_items)] = Field(min_length=1, alias="input")
    max_tokens: PositiveInt | None = Field(None, alias="max_output_tokens")
    instructions: str | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field([])
    n: Literal[1] = 1
    return_token_ids: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and (name := next(filter(fields.get, STATEFUL_FIELDS), None)):
            raise Refusal(400, f"{name}: {NO_STATE}", name)
        return fields

    @model_validator(mode="after")
    def _as_chat_fields(self) -> Self:
        self.response_format = self.text.format or self.response_format
        self.reasoning_effort = self.reasoning.effort or self.reasoning_effort
        self.logprobs = self.logprobs or LOGPROBS in self.include or self.top_logprobs > 0
        if other := next((tool for tool in self.tools if tool.get("type") != "function"), None):
            raise Refusal(400, f"tools: Only functions can be tools here, and not {other.get('type')!r:.40}.", "tools")
        self.tools = [{key: value for key, value in tool.items() if value is not None} for tool in self.tools]
        return self

    def read_media(self) -> None:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        self.messages = system + _as_messages(self.messages)
        super().read_media()


def _as_messages(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A reply's reasoning, text and calls are items of their own, and become one message."""
    messages: list[dict[str, Any]] = []
    for message in map(_as_message, items):
        last = messages[-1] if messages else {}
        if not message["role"] == last.get("role") == "assistant":
            messages.append(message)
        elif "tool_calls" in message:
            last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]
        else:
            last["content"] += message["content"]
    return messages


def _as_message(item: Mapping[str, Any]) -> dict[str, Any]:
    match item.get("type") or ("message" if "role" in item else "item_reference"):
        case "message":
            return {"role": item.get("role"), "content": _as_parts(item.get("content"))}
        case "reasoning":
            parts = ensure_list(item.get("content") or item.get("summary") or [])
            texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
            return {"role": "assistant", "content": [{"type": "reasoning", "text": text} for text in texts]}
        case "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            return {"role": "assistant", "content": [], "tool_calls": [call]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": _as_parts(item.get("output")) or ""}
        case "item_reference":
            raise DataError(f"An item has no role or refers to an earlier one. {NO_STATE}")
        case kind:
            raise DataError(
                f"An item of type {kind!r:.40} is not taken: only messages, reasoning and functions' calls."
            )


def _as_parts(content: Any) -> list[Any]:
    def as_part(part: Any) -> Any:
        if isinstance(part, dict) and (key := TEXT_PARTS.get(str(part.get("type")))):
            return {"type": "text", "text": part.get(key)}
        return {"type": "text", "text": part} if isinstance(part, str) else part

    return list(map(as_part, content if isinstance(content, list) else [content]))


class ItemsResponse(ChatResponse):
    """Builds the items from the chat's deltas, so a stream's events always add up to the whole response."""

    id_prefix = "resp"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._items: list[dict[str, Any]] = []  # All but the last are done.
        self._logprobs_to_send: list[Any] = []
        self._events_sent = 0

    def send_delta(self, choice: dict[str, Any]) -> None:
        if not self._events_sent:
            self._send("created", response=self._response("in_progress"))
            self._send("in_progress", response=self._response("in_progress"))
        self._add(choice["delta"], choice["logprobs"])

    def finish(self, choices: list[dict[str, Any]], n_prompt: int, n_sampled: int) -> None:
        if not self.body.stream:
            self._add(choices[0]["message"], choices[0]["logprobs"])
        status = "completed" if self.rows[0].sample.ended else "incomplete"
        if not self._items:
            self._add_text("message", "")
        self._close_item(status)
        thoughts = [item["content"][0]["text"] for item in self._items if item["type"] == "reasoning"]
        n_thought = (
            min(len(self.model.dialogues.template.tokens.encode("".join(thoughts))), n_sampled) if thoughts else 0
        )
        response = self._response(status) | {
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": n_prompt,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": n_sampled,
                "output_tokens_details": {"reasoning_tokens": n_thought},
                "total_tokens": n_prompt + n_sampled,
            },
        }
        self._send(status, response=response)
        self.ticket.send(None if self.body.stream else response)

    def _response(self, status: str) -> dict[str, Any]:
        echoed = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning", "max_tokens"}
        params = self.rows[0].params
        return {
            **self.body.model_dump(include=echoed, by_alias=True, exclude_none=True),
            "id": self.header["id"],
            "object": "response",
            "created_at": self.header["created"],
            "model": self.header["model"],
            "status": status,
            "error": None,
            "output": self._items,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": False,
        }

    def _add(self, message: Mapping[str, Any], logprobs: Mapping[str, Any] | None) -> None:
        self._logprobs_to_send += logprobs["content"] if logprobs else []
        for kind, key in (("reasoning", "reasoning_content"), ("message", "content")):
            if message.get(key):
                self._add_text(kind, message[key])
        for call in message.get("tool_calls", ()):
            item = self._open_item("function_call", call_id=call["id"], name=call["function"]["name"], arguments="")
            item["arguments"] = call["function"]["arguments"]
            self._send_of_item("function_call_arguments.delta", delta=item["arguments"])

    def _add_text(self, kind: str, text: str) -> None:
        is_message = kind == "message"
        if not self._items or self._items[-1]["type"] != kind:
            fields: dict[str, Any] = {"role": "assistant"} if is_message else {"summary": []}
            item = self._open_item(kind, content=[], **fields)
            part: dict[str, Any] = {"type": PART_TYPES[kind], "text": ""}
            item["content"].append(part | {"annotations": [], "logprobs": []} if is_message else part)
            self._send_of_item("content_part.added", content_index=0, part=item["content"][0])
        part, more = self._items[-1]["content"][0], {}
        part["text"] += text
        if is_message:
            more, self._logprobs_to_send = {"logprobs": self._logprobs_to_send}, []
            part["logprobs"] += more["logprobs"]
        self._send_of_item(f"{part['type']}.delta", content_index=0, delta=text, **more)

    def _open_item(self, kind: str, **fields: Any) -> dict[str, Any]:
        if self._items:
            self._close_item("completed")
        prefix = {"reasoning": "rs", "message": "msg", "function_call": "fc"}[kind]
        self._items.append({"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields})
        self._send("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])
        return self._items[-1]

    def _close_item(self, status: str) -> None:
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "function_call":
            self._send_of_item("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        for part in item.get("content", ()):
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._send_of_item(f"{part['type']}.done", content_index=0, **fields)
            self._send_of_item("content_part.done", content_index=0, part=part)
        self._send("output_item.done", output_index=len(self._items) - 1, item=item)

    def _send_of_item(self, name: str, /, **fields: Any) -> None:
        self._send(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _send(self, name: str, /, **fields: Any) -> None:
        if self.body.stream:
            event = {"type": f"response.{name}", "sequence_number": self._events_sent, **fields}
            self.ticket.send(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n")
            self._events_sent += 1
