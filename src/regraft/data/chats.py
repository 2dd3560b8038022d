"""The one form of a conversation, and how the layouts that people have are brought into it.

A chat is a list of messages as transformers takes them: `role`, a text as `content`, and optionally
`reasoning_content`, `tool_calls`, and `weight: 0` for a reply that is not trained. Its tools and its template's
options ride on its first message, so that they go wherever it goes.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from regraft.core.errors import DataError, summarize
from regraft.core.tokens import Chat, Dialogue

TEMPLATE_INPUTS = "template_inputs"
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **{name: name for name in ("system", "developer")},
}
REASONING = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "loss_weight", "loss_mask", "train", "training", "loss")
KNOWN_KEYS = {
    "role",
    "content",
    "from",
    "value",
    "tool_calls",
    "function_call",
    "tool_call_id",
    *REASONING,
    *WEIGHT_KEYS,
}
MEDIA = re.compile(r"(input_|output_)?(image|audio|video)s?(_url)?")  # A part's type, or a key.
CALL_TAGS = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class BadChat(DataError):
    pass


def read_chat(messages: Any, tools: Any = None, options: Any = None) -> Chat:
    if not (isinstance(messages, list | tuple) and messages):
        raise BadChat(f"a chat must be a list of messages, not {messages!r:.60}")
    chat: Chat = []
    for message in map(_message, messages):
        if message.pop("is_call", False) and chat and chat[-1]["role"] == "assistant":  # One turn, given in parts.
            calls = [*chat[-1].get("tool_calls", ()), *message["tool_calls"]]
            chat[-1] |= {"content": chat[-1]["content"] + message["content"], "tool_calls": calls}
            chat[-1] |= {} if is_trained(message) else {"weight": 0}
        else:
            chat.append(message)
    return with_template_inputs(chat, tools, options)


def with_template_inputs(chat: Chat, tools: Any = None, options: Any = None) -> Chat:
    tools, options = _parsed(tools, "tools"), _parsed(options, "chat_template_kwargs")
    if not isinstance(options, Mapping | None):
        raise BadChat(f"chat_template_kwargs must be an object, not {options!r:.60}")
    tools = [tools] if isinstance(tools, Mapping) else tools
    if not isinstance(tools, list | tuple | None):
        raise BadChat(f"tools must be a list of functions' schemas, not {tools!r:.60}")
    inputs = {**(options or {}), **({"tools": list(map(tool_schema, tools))} if tools else {})}
    return [chat[0] | {TEMPLATE_INPUTS: template_inputs_of(chat) | inputs}, *chat[1:]] if inputs else chat


def template_inputs_of(chat: Chat) -> dict[str, Any]:
    """The template's `tools` and options."""
    return {key: value for message in chat for key, value in message.get(TEMPLATE_INPUTS, {}).items()}


def without_template_inputs(dialogue: Dialogue) -> Dialogue:
    """For users' code, which knows only messages."""
    if isinstance(dialogue, str):
        return dialogue
    return [{key: value for key, value in message.items() if key != TEMPLATE_INPUTS} for message in dialogue]


def ends_in_prefill(chat: Chat) -> bool:
    """Whether it ends in a reply that the model is to go on with."""
    return len(chat) > 1 and chat[-1]["role"] == "assistant" and "tool_calls" not in chat[-1]


def append_answer(prompt: Chat, answer: Chat) -> Chat:
    """One chat, in which a begun reply and the answer's first one are a single message."""
    if not (ends_in_prefill(prompt) and answer and answer[0]["role"] == "assistant"):
        return prompt + answer
    begun = {key: value for key, value in prompt[-1].items() if key not in WEIGHT_KEYS}
    joined = begun | answer[0] | {"content": begun["content"] + answer[0]["content"]}
    return [*prompt[:-1], joined, *answer[1:]]


def is_trained(message: Mapping[str, Any]) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def looks_like_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and str(first.get("role", first.get("from"))).strip().lower() in ROLES


def _message(given: Any) -> dict[str, Any]:
    given = given.model_dump() if hasattr(given, "model_dump") else given  # As OpenAI's client gives one.
    if not isinstance(given, Mapping):
        raise BadChat(f"each message needs a role and a content, unlike {given!r:.60}")
    names = {"from": "role", "value": "content", **dict.fromkeys(REASONING, "reasoning_content")}
    message: dict[str, Any] = {
        names.get(str(key), str(key)): value
        for key, value in given.items()
        if value is not None and (value != "" or key not in REASONING)  # Tables fill in what other rows have.
    }
    _refuse_media(message)
    if refusal := message.pop("refusal", None):  # OpenAI's name for a reply that declines.
        message["content"] = message.get("content") or refusal
    if not isinstance(message.get(TEMPLATE_INPUTS, {}), Mapping):
        raise BadChat(f"a message cannot have the key {TEMPLATE_INPUTS}")
    calls = _parsed(message.pop("tool_calls", None) or message.pop("function_call", None), "tool_calls")
    if not (isinstance(message.get("role"), str) and (calls or message.keys() & {"content", "reasoning_content"})):
        raise BadChat(f"each message needs a role and a content, unlike {given!r:.60}")
    role = ROLES.get(message["role"].strip().lower(), message["role"])
    message |= {"role": role, **_content(message.get("content", ""), role)}
    if role == "call":
        text = message["content"]
        tagged = CALL_TAGS.findall(text)
        thought, end, rest = text.rpartition("</think>")
        calls = [_parsed(own, "a call") for own in tagged] or _parsed(rest, "a function_call")
        said = CALL_TAGS.sub("", text).strip() if tagged else thought + end
        message |= {"role": "assistant", "content": said, "is_call": True}
    if calls:
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list | tuple) else [calls]))
    if not isinstance(message.get("reasoning_content", ""), str):
        raise BadChat(f"reasoning must be text, not {message['reasoning_content']!r:.60}")
    if message["role"] != "assistant" and (calls or message.get("reasoning_content")):
        raise BadChat(f"only the assistant can reason or call tools, and this is a {role} message")
    for key in message.keys() & WEIGHT_KEYS:
        if message[key] not in (0, 1):
            raise BadChat(f"a message's {key} must be 0 or 1, not {message[key]!r:.20}")
        message |= {} if message[key] else {"weight": 0}
    return message


def _refuse_media(message: Mapping[str, Any]) -> None:
    """A picture or a sound would be left out, or written as JSON text. A tool's result may hold any other data."""
    content, is_result = message.get("content"), ROLES.get(str(message.get("role")).strip().lower()) == "tool"
    listed = content if isinstance(content, list | tuple) else [] if is_result else [content]
    parts = [part for part in listed if isinstance(part, Mapping)]
    for kind in filter(MEDIA.fullmatch, (str(part.get("type")) for part in parts)):
        raise BadChat(f"a message's content must be text or parts that are text, and not a part of type {kind!r}")
    for holder in [message] if is_result else [message, *parts]:
        for key, value in holder.items():
            if MEDIA.fullmatch(str(key)) and not _is_empty(value):
                raise BadChat(f"only text is read, and a message has {key!r}")


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | Mapping) and not value)


def _content(content: Any, role: str) -> dict[str, str]:
    if isinstance(content, str):
        return {"content": content}
    parts = [content] if isinstance(content, Mapping) else content if isinstance(content, list | tuple) else [None]
    kinds = ["text" if isinstance(p, str) else p.get("type") if isinstance(p, Mapping) else None for p in parts]
    if role in ("tool", "call") and not (
        kinds and all(isinstance(p, Mapping) for p in parts) and {*map(str, kinds)} == {"text"}
    ):
        return {"content": json.dumps(content, ensure_ascii=False, default=str)}
    found = {"content": ""}
    for part, kind in zip(parts, kinds, strict=True):
        own = part if isinstance(part, Mapping) else {"text": part}
        text = own.get(str(kind)) if kind in REASONING and own.get(str(kind)) else own.get("text")
        text = own.get("value") if text is None and kind in ("text", *REASONING) else text
        if not isinstance(text, str):
            what = f"a part of type {kind!r}" if kind else f"{content!r:.60}"
            raise BadChat(f"a message's content must be text or parts that are text, and not {what}")
        key = "reasoning_content" if kind in REASONING else "content"
        found[key] = found.get(key, "") + text
    return found


def _call(call: Any) -> dict[str, Any]:
    call = dict(_parsed(call, "a call")) if isinstance(call, Mapping | str) else {}
    function = call.get("function") or {
        key: call.pop(key) for key in ("name", "arguments", "parameters") if key in call
    }
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise BadChat(f"a tool call needs a function's name, unlike {call or function!r:.60}")
    arguments = function.get("arguments", function.get("parameters"))
    if not isinstance(_parsed(arguments, f"the arguments of {function['name']}"), Mapping | None):
        raise BadChat(f"the arguments of {function['name']} must be an object, not {arguments!r:.60}")
    kept = {key: value for key, value in function.items() if key != "parameters"}
    return {**call, "type": "function", "function": kept | {"arguments": arguments or {}}}


def tool_schema(tool: Any) -> dict[str, Any]:
    if callable(tool):
        from transformers.utils import get_json_schema

        try:
            return dict(get_json_schema(tool))
        except Exception as error:  # It has one for each thing that a function may lack.
            raise BadChat(f"a tool needs type hints and a docstring: {summarize(error)}") from error
    tool = _parsed(tool, "a tool")
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise BadChat(f"a tool needs a function's name, unlike {tool!r:.60}")
    if isinstance(function.get("parameters"), str):
        function = {**function, "parameters": _parsed(function["parameters"], "a tool's parameters")}
    parameters = function.get("parameters") or {}
    if not (isinstance(parameters, Mapping) and isinstance(parameters.get("properties") or {}, Mapping)):
        raise BadChat(f"the parameters of {function['name']} must be a JSON schema, not {parameters!r:.60}")
    own = {key: value for key, value in function.items() if key != "type" or "function" in tool}
    return {"type": "function", "function": own}


def _parsed(value: Any, what: str) -> Any:
    """Files often hold these as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise BadChat(f"{what} must be valid JSON, unlike {value!r:.60}") from None


def arguments_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    return _parsed(call["function"]["arguments"], "arguments") or {}


def read_dialogues(items: Any, tools: Any = None, options: Any = None) -> list[Dialogue]:
    """What a Python call was given: texts, chats, or `{messages, tools, chat_template_kwargs}`."""
    read: list[Dialogue] = []
    for number, item in enumerate(items):
        own = item if isinstance(item, Mapping) and "messages" in item else {"messages": item}
        try:
            if isinstance(item, str) and (tools or options):
                raise BadChat("tools and template options are for chats, and this is a text")
            given = own.get("tools") or tools, own.get("chat_template_kwargs") or options
            read.append(item if isinstance(item, str) else read_chat(own["messages"], *given))
        except BadChat as error:
            raise DataError(
                f"Item {number} is neither a string nor a list of {{role, content}} messages: {error}."
            ) from None
    return read


def format_message(message: Mapping[str, Any]) -> str:
    """For people: its thought, its text and its calls."""
    thought = [f"<think>{message['reasoning_content']}</think>"] if message.get("reasoning_content") else []
    calls = [
        f"{call['function']['name']}({json.dumps(arguments_of(call), ensure_ascii=False, default=str)})"
        for call in message.get("tool_calls", ())
    ]
    return "\n".join(filter(None, [*thought, str(message.get("content") or ""), *calls]))


def transcript(chat: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(f"{message['role']}: {format_message(message)}" for message in chat)


def roles_of(chat: Sequence[Mapping[str, Any]]) -> str:
    return f"{', '.join(str(message['role']) for message in chat):.100}"
