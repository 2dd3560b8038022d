"""Chats to text, through the tokenizer's own template. What a template does is found by trying it."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import resources
from typing import Any

from regraft.core.errors import DataError, summarize
from regraft.core.progress import log
from regraft.core.tokens import Chat
from regraft.data.chats import TEMPLATE_INPUTS, WEIGHT_KEYS, arguments_of, roles_of, template_inputs_of
from regraft.inputs.control_tokens import MARK, ControlTokens, pattern_of, shield
from regraft.inputs.tokenizer import find_special_tokens

TEMPLATE_HINT = "Give another with model.chat_template=FILE or MODEL, or ours, which writes everything, as `plain`."
THOUGHT_TAG = re.compile(r"[<\[]/?(think|THINK)\w*[>\]]")
TAGGED_THOUGHT = re.compile(r"\s*<think>\s*(.*?)\s*</think>\s*(.*)", re.DOTALL)
# For trials. No template writes these, and each has a call id's form.
SENTINEL, SENTINEL_2, SENTINEL_3, CALL_ID = "Qzxqzxqz1", "Qzxqzxqz2", "Qzxqzxqz3", "Qzxqzxqz4"
DUMMY_QUESTION: dict[str, Any] = {"role": "user", "content": "Qzxqzxqz0"}


def dummy_call(**arguments: Any) -> dict[str, Any]:
    return {"id": CALL_ID, "type": "function", "function": {"name": SENTINEL, "arguments": arguments}}


DUMMY_CALL_TURN: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": [dummy_call(key=SENTINEL_2)]}
DUMMY_RESULT: dict[str, Any] = {"role": "tool", "content": SENTINEL_3, "name": SENTINEL, "tool_call_id": CALL_ID}


def template_source(tokenizer: Any) -> str:
    template = tokenizer.chat_template or ""
    return "\n".join(template.values()) if isinstance(template, dict) else str(template)


def reserved_options(tokenizer: Any) -> set[str]:
    """Names that would steer transformers, and not reach the template."""
    own = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations", "self"}
    return own - {"documents"}


class ChatTemplate:
    """In the texts that it gives, what users wrote is shielded. `tokens.encode` makes ids of them."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self.tokenizer, self.options, self.source = tokenizer, options, template_source(tokenizer)
        self.tokens = ControlTokens(tokenizer, self.source)
        self.framing = pattern_of(())  # The tokens that frame turns, which not even the assistant's text may spell.
        self._reserved = reserved_options(tokenizer) - {"tools"}
        self._checked: set[Any] = set()
        self._unread: set[str] = set()
        self._wants_parts = self._wants_text = False
        # Those of vision-language models write only a content that is a list of parts.
        self._wants_parts = DUMMY_QUESTION["content"] not in (self.try_render([DUMMY_QUESTION]) or "")
        self._wants_parts &= DUMMY_QUESTION["content"] in (self.try_render([DUMMY_QUESTION]) or "")
        # Most want a call's arguments as an object. Others fail on one, or write Python's form of it.
        called = [DUMMY_QUESTION, DUMMY_CALL_TURN, DUMMY_RESULT]
        text = self.try_render(called) or ""
        self._wants_text = SENTINEL_2 not in text or f"'key': '{SENTINEL_2}'" in text
        self._wants_text &= json.dumps({"key": SENTINEL_2}) in (self.try_render(called) or "")
        frame = (
            self.try_render(
                [DUMMY_QUESTION, {"role": "assistant", "content": SENTINEL}, DUMMY_QUESTION], for_reply=True
            )
            or ""
        )
        written = {*self.tokens.pattern.findall(frame), *self.tokens.pattern.findall(str(tokenizer.eos_token))}
        self.framing = pattern_of(token for token in written if not THOUGHT_TAG.fullmatch(token))

    def render(self, chat: Chat, for_reply: bool = False) -> str:
        """With whatever special tokens the template writes. `for_reply` opens the next turn."""
        inputs = template_inputs_of(chat)
        if odd := inputs.keys() & self._reserved:
            raise DataError(f"chat_template_kwargs cannot hold {min(odd)!r}.")
        if unread := {name for name in inputs.keys() - {"tools", *self._unread} if name not in self.source}:
            self._unread |= unread if len(self._unread) < 100 else set()
            log.warning("The chat template does not read the option %.60s.", min(unread))
        options = {**self.options, **shield(inputs, self.tokens.pattern)}
        messages = list(map(self._prepared, chat))
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=for_reply, **options
            )
        except Exception as error:  # A template is a program, and raises what it likes.
            reason = summarize(error).rstrip(".")
            raise DataError(
                f"The chat template refuses a chat of {roles_of(chat)}: {reason}. {TEMPLATE_HINT}"
            ) from error
        return str(text).replace(json.dumps(MARK)[1:-1], MARK)

    def try_render(self, chat: Chat, for_reply: bool = False) -> str | None:
        with suppress(DataError):
            return self.render(chat, for_reply)
        return None

    def check(self, chat: Chat, for_reply: bool) -> None:
        """Refuse a chat of which some part would not reach the text. Old thoughts are the template's to drop.

        A chat of the same outline, with a word of its own in each part, shows that.
        """
        outline = (for_reply, outline_of(chat))
        if outline in self._checked:
            return
        parts: dict[str, str] = {}

        def word(part: str) -> str:
            parts[made := f"Qzx{len(parts):06}"] = part
            return made

        inputs, twin = template_inputs_of(chat), []
        tools = [t | {"function": t["function"] | {"name": word("the tools")}} for t in inputs.get("tools", ())]
        for number, message in enumerate(chat, 1):
            own, place = dict(message), f"message {number} ({message['role']})"
            if "tool_calls" in own:  # What it says beside them counts as a thought.
                own["tool_calls"] = [
                    call | {"function": {"name": word(f"a tool call of {place}"), "arguments": arguments_of(call)}}
                    for call in own["tool_calls"]
                ]
            elif own["content"].strip():
                own["content"] = word(place)
            twin.append(own | {TEMPLATE_INPUTS: inputs | ({"tools": tools} if tools else {})})
        written = set(re.findall(r"Qzx\d{6}", self.render(twin, for_reply)))
        if lost := next((part for made, part in parts.items() if made not in written), None):
            raise DataError(f"The chat template leaves out {lost}, in a chat of {roles_of(chat)}. {TEMPLATE_HINT}")
        self._checked = self._checked | {outline} if len(self._checked) < 4096 else {outline}

    def _prepared(self, given: Mapping[str, Any]) -> dict[str, Any]:
        message = {key: value for key, value in given.items() if key != TEMPLATE_INPUTS and key not in WEIGHT_KEYS}
        if message["role"] == "developer" and "developer" not in self.source:
            message["role"] = "system"
        calls = message.pop("tool_calls", ())
        tagged = message["role"] == "assistant" and TAGGED_THOUGHT.fullmatch(message["content"])
        if tagged and "</think>" not in self.source and re.search(r"reasoning_content|\.thinking", self.source):
            message |= {"reasoning_content": message.get("reasoning_content", "") + tagged[1], "content": tagged[2]}
        # The tags of thoughts and answers are the assistant's to write, and a system prompt's to name.
        trusted = message["role"] in ("assistant", "system", "developer")
        message = dict(shield(message, self.framing if trusted else self.tokens.pattern))
        if self._wants_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message | ({"tool_calls": shield(list(self._calls(calls)), self.tokens.pattern)} if calls else {})

    def _calls(self, calls: Any) -> Iterator[dict[str, Any]]:
        for call in calls:
            given, arguments = call["function"]["arguments"], arguments_of(call)
            text = given if isinstance(given, str) and arguments else json.dumps(arguments, ensure_ascii=False)
            yield call | {"function": call["function"] | {"arguments": text if self._wants_text else arguments}}


def outline_of(chat: Chat) -> tuple[Any, ...]:
    """All of a chat that a template is likely to branch on."""
    inputs = template_inputs_of(chat)
    options = repr({key: value for key, value in inputs.items() if key != "tools"})
    return (
        options,
        bool(inputs.get("tools")),
        *((m["role"], *m, bool(m["content"].strip()), len(m.get("tool_calls", ())), m.get("weight")) for m in chat),
    )


def plain_template(tokenizer: Any) -> str:
    """For a base model. It begins as the tokenizer begins a text."""
    opening = "".join(tokenizer.convert_ids_to_tokens(list(find_special_tokens(tokenizer, False).before)))
    return opening + resources.files(__package__).joinpath("plain.jinja").read_text("utf-8")
