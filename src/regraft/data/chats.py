"""Converts the chat layouts that users have (OpenAI, ShareGPT and others) to one form.

A chat is a list of messages as transformers takes them: `role`, a text as `content`, and optionally
`reasoning_content`, `tool_calls`, and `weight: 0` for a reply that is not trained. Its tools and its chat template's
options are stored in its first message, under `TEMPLATE_INPUTS`, so that they go wherever the chat goes.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from regraft.core.errors import DataError, summarize
from regraft.core.tokens import Chat, Dialogue
from regraft.data.cells import ensure_list

TEMPLATE_INPUTS = "template_inputs"
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **{name: name for name in ("system", "developer")},
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "loss_weight", "loss_mask", "train", "training", "loss")
KEY_ALIASES = {"from": "role", "value": "content", **dict.fromkeys(REASONING_KEYS, "reasoning_content")}
KNOWN_KEYS = {"role", "content", "tool_calls", "function_call", "tool_call_id", *KEY_ALIASES, *WEIGHT_KEYS}
MEDIA = re.compile(r"(input_|output_)?(image|audio|video)s?(_url)?")  # Matches a content part's type, or a key.
CALL_TAGS = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class BadChat(DataError):
    """A chat, a tool or a tool call is malformed."""


def read_chat(messages: Any, tools: Any = None, options: Any = None) -> Chat:
    if not (isinstance(messages, list | tuple) and messages):
        raise BadChat(f"a chat must be a list of messages, not {messages!r:.60}")
    chat: Chat = []
    for message in map(_read_message, messages):
        # ShareGPT gives a reply's tool calls as messages of their own.
        if message.pop("is_call", False) and chat and chat[-1]["role"] == "assistant":
            chat[-1]["content"] += message["content"]
            chat[-1]["tool_calls"] = [*chat[-1].get("tool_calls", ()), *message["tool_calls"]]
            if not is_trained(message):
                chat[-1]["weight"] = 0
        else:
            chat.append(message)
    return with_template_inputs(chat, tools, options)


def with_template_inputs(chat: Chat, tools: Any = None, options: Any = None) -> Chat:
    tools, options = _parse_json(tools, "tools"), _parse_json(options, "chat_template_kwargs")
    if not isinstance(options, Mapping | None):
        raise BadChat(f"chat_template_kwargs must be an object, not {options!r:.60}")
    tools = [tools] if isinstance(tools, Mapping) else tools
    if not isinstance(tools, list | tuple | None):
        raise BadChat(f"tools must be a list of functions' schemas, not {tools!r:.60}")
    inputs = dict(options or {})
    if tools:
        inputs["tools"] = list(map(tool_schema, tools))
    return [chat[0] | {TEMPLATE_INPUTS: template_inputs_of(chat) | inputs}, *chat[1:]] if inputs else chat


def template_inputs_of(chat: Chat) -> dict[str, Any]:
    """The `tools` and options for the chat template."""
    return {key: value for message in chat for key, value in message.get(TEMPLATE_INPUTS, {}).items()}


def without_template_inputs(dialogue: Dialogue) -> Dialogue:
    """The dialogue without its template inputs: ordinary messages, as users' code expects them."""
    if isinstance(dialogue, str):
        return dialogue
    return [{key: value for key, value in message.items() if key != TEMPLATE_INPUTS} for message in dialogue]


def ends_in_prefill(chat: Chat) -> bool:
    """Whether the last message is the start of a reply, for the model to continue."""
    return len(chat) > 1 and chat[-1]["role"] == "assistant" and "tool_calls" not in chat[-1]


def append_answer(prompt: Chat, answer: Chat) -> Chat:
    """`prompt + answer`, where a prefill and the answer's first message become one message."""
    if not (ends_in_prefill(prompt) and answer and answer[0]["role"] == "assistant"):
        return prompt + answer
    prefill = {key: value for key, value in prompt[-1].items() if key not in WEIGHT_KEYS}
    reply = prefill | answer[0] | {"content": prefill["content"] + answer[0]["content"]}
    return [*prompt[:-1], reply, *answer[1:]]


def is_trained(message: Mapping[str, Any]) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def looks_like_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and str(first.get("role", first.get("from"))).strip().lower() in ROLES


def _read_message(raw: Any) -> dict[str, Any]:
    raw = raw.model_dump() if hasattr(raw, "model_dump") else raw  # OpenAI's client returns pydantic objects.
    fields = raw if isinstance(raw, Mapping) else {}  # Anything else is refused below, for having no role.
    message: dict[str, Any] = {
        KEY_ALIASES.get(str(key), str(key)): value
        for key, value in fields.items()
        if value is not None and (value != "" or key not in REASONING_KEYS)  # Tables fill in other rows' keys.
    }
    _refuse_media(message)
    if refusal := message.pop("refusal", None):  # OpenAI's name for a reply that declines.
        message["content"] = message.get("content") or refusal
    if not isinstance(message.get(TEMPLATE_INPUTS, {}), Mapping):
        raise BadChat(f"a message cannot have the key {TEMPLATE_INPUTS}")
    calls = _parse_json(message.pop("tool_calls", None) or message.pop("function_call", None), "tool_calls")
    if not (isinstance(message.get("role"), str) and (calls or message.keys() & {"content", "reasoning_content"})):
        raise BadChat(f"each message needs a role and a content, unlike {raw!r:.60}")
    role = ROLES.get(message["role"].strip().lower(), message["role"])
    message |= {"role": role, **_read_content(message.get("content", ""), role)}
    if role == "call":  # The content holds the calls: in <tool_call> tags, or as JSON after any reasoning.
        tagged_calls = CALL_TAGS.findall(message["content"])
        reasoning, end_tag, rest = message["content"].rpartition("</think>")
        calls = [_parse_json(call, "a call") for call in tagged_calls] or _parse_json(rest, "a function_call") or calls
        if not calls:
            raise BadChat(f"a function_call message needs a call, unlike {raw!r:.60}")
        content = CALL_TAGS.sub("", message["content"]).strip() if tagged_calls else reasoning + end_tag
        message |= {"role": "assistant", "content": content, "is_call": True}
    if calls:
        message["tool_calls"] = list(map(_read_tool_call, ensure_list(calls)))
    if not isinstance(message.get("reasoning_content", ""), str):
        raise BadChat(f"reasoning must be text, not {message['reasoning_content']!r:.60}")
    if message["role"] != "assistant" and (calls or message.get("reasoning_content")):
        raise BadChat(f"only the assistant can reason or call tools, and this is a {role} message")
    for key in message.keys() & WEIGHT_KEYS:
        if message[key] not in (0, 1):
            raise BadChat(f"a message's {key} must be 0 or 1, not {message[key]!r:.20}")
        if not message[key]:
            message["weight"] = 0
    return message


def _refuse_media(message: Mapping[str, Any]) -> None:
    """Raise on images, audio and video, which would be dropped or written as JSON text."""
    content = message.get("content")
    # A tool's result is arbitrary data, so only a typed content part counts as media there.
    is_tool_result = ROLES.get(str(message.get("role")).strip().lower()) == "tool"
    parts = [part for part in ensure_list(content) if isinstance(part, Mapping)]
    if isinstance(content, list | tuple) or not is_tool_result:
        for kind in filter(MEDIA.fullmatch, (str(part.get("type")) for part in parts)):
            raise BadChat(f"a message's content must be text or parts that are text, and not a part of type {kind!r}")
    for mapping in [message] if is_tool_result else [message, *parts]:
        for key, value in mapping.items():
            is_empty = value is None or (isinstance(value, str | list | tuple | Mapping) and not value)
            if not is_empty and MEDIA.fullmatch(str(key)):
                raise BadChat(f"only text is read, and a message has {key!r}")


def _read_content(content: Any, role: str) -> dict[str, str]:
    """Join a message's content parts into `content` and, if any are reasoning, `reasoning_content`."""
    if isinstance(content, str):
        return {"content": content}
    parts = ensure_list(content)
    are_text = bool(parts) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts)
    if role in ("tool", "call") and not are_text:
        return {"content": json.dumps(content, ensure_ascii=False, default=str)}
    fields = {"content": ""}
    for part in parts:
        part = part if isinstance(part, Mapping) else {"text": part}
        kind, text = part.get("type"), part.get("text")
        if kind in REASONING_KEYS and part.get(kind):
            text = part[kind]
        if text is None and kind in ("text", *REASONING_KEYS):
            text = part.get("value")
        if not isinstance(text, str):
            description = f"a part of type {kind!r}" if kind else f"{content!r:.60}"
            raise BadChat(f"a message's content must be text or parts that are text, and not {description}")
        key = "reasoning_content" if kind in REASONING_KEYS else "content"
        fields[key] = fields.get(key, "") + text
    return fields


def _read_tool_call(call: Any) -> dict[str, Any]:
    call = _parse_json(call, "a call")
    call = dict(call) if isinstance(call, Mapping) else {}
    function = call.get("function")
    if not function:
        function = {key: call.pop(key) for key in ("name", "arguments", "parameters") if key in call}
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise BadChat(f"a tool call needs a function's name, unlike {call or function!r:.60}")
    arguments = function.get("arguments", function.get("parameters"))
    if not isinstance(_parse_json(arguments, f"the arguments of {function['name']}"), Mapping | None):
        raise BadChat(f"the arguments of {function['name']} must be an object, not {arguments!r:.60}")
    function = {key: value for key, value in function.items() if key != "parameters"}
    return {**call, "type": "function", "function": function | {"arguments": arguments or {}}}


def tool_schema(tool: Any) -> dict[str, Any]:
    """OpenAI's form of a tool that is given as a Python function, a JSON schema or its text."""
    if callable(tool):
        from transformers.utils import get_json_schema

        try:
            return dict(get_json_schema(tool))
        except Exception as error:  # transformers' errors here have no common base class.
            raise BadChat(f"a tool needs type hints and a docstring: {summarize(error)}") from error
    tool = _parse_json(tool, "a tool")
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise BadChat(f"a tool needs a function's name, unlike {tool!r:.60}")
    if isinstance(function.get("parameters"), str):
        function = {**function, "parameters": _parse_json(function["parameters"], "a tool's parameters")}
    parameters = function.get("parameters") or {}
    if not (isinstance(parameters, Mapping) and isinstance(parameters.get("properties") or {}, Mapping)):
        raise BadChat(f"the parameters of {function['name']} must be a JSON schema, not {parameters!r:.60}")
    function = {key: value for key, value in function.items() if key != "type" or "function" in tool}
    return {"type": "function", "function": function}


def _parse_json(value: Any, description: str) -> Any:
    """Parse `value` if it is text. Files often hold tools and calls as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise BadChat(f"{description} must be valid JSON, unlike {value!r:.60}") from None


def arguments_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    return _parse_json(call["function"]["arguments"], "arguments") or {}


def read_dialogues(inputs: Any, tools: Any = None, options: Any = None) -> list[Dialogue]:
    """Read the inputs of a Python call: texts, chats, or `{messages, tools, chat_template_kwargs}`."""
    dialogues: list[Dialogue] = []
    for index, entry in enumerate(inputs):
        row = entry if isinstance(entry, Mapping) and "messages" in entry else {"messages": entry}
        row_tools, row_options = row.get("tools") or tools, row.get("chat_template_kwargs") or options
        try:
            if isinstance(entry, str) and (tools or options):
                raise BadChat("tools and template options are for chats, and this is a text")
            dialogues.append(entry if isinstance(entry, str) else read_chat(row["messages"], row_tools, row_options))
        except BadChat as error:
            expected = "neither a string nor a list of {role, content} messages"
            raise DataError(f"Item {index} is {expected}: {error}.") from None
    return dialogues


def format_message(message: Mapping[str, Any]) -> str:
    """A message's reasoning, text and tool calls, for people to read."""
    lines = [f"<think>{message['reasoning_content']}</think>"] if message.get("reasoning_content") else []
    lines.append(str(message.get("content") or ""))
    for call in message.get("tool_calls", ()):
        lines.append(f"{call['function']['name']}({json.dumps(arguments_of(call), ensure_ascii=False, default=str)})")
    return "\n".join(filter(None, lines))


def transcript(chat: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(f"{message['role']}: {format_message(message)}" for message in chat)


def roles_of(chat: Sequence[Mapping[str, Any]]) -> str:
    return f"{', '.join(str(message['role']) for message in chat):.100}"
