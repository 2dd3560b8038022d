"""Parses generated text into a message: its reasoning, its content and its tool calls.

The tokenizer's `response_template` does that if there is one. Otherwise the format is learned from how the chat
template writes a few dummy turns, so that whatever can be trained can be parsed. The same format gives the grammar
that holds a reply to a JSON schema, or to calls.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from regraft.core.errors import DataError, SettingsError
from regraft.core.tokens import Chat, Dialogue, common_prefix
from regraft.data.chats import ends_in_prefill, template_inputs_of, with_template_inputs
from regraft.inputs.call_grammars import CallGrammar, first_tag
from regraft.inputs.chat_template import DUMMY_CALL_TURN, DUMMY_QUESTION, DUMMY_RESULT, SENTINEL, SENTINEL_2
from regraft.inputs.completions import PolicyEncoder
from regraft.inputs.control_tokens import ESCAPE
from regraft.inputs.lark import ANY_TEXT, Lark, SpecialTokens
from regraft.inputs.tool_calls import CallFormat, ToolCall, loose_pattern, strip_partial_marker
from regraft.inputs.turns import TurnRenderer

GAP = r"/[ \n]{1,2}/?"  # Around a thought, and before a reply.


class ToolChoice(NamedTuple):
    """What a request asks of a reply's calls."""

    required: bool = False
    name: str | None = None  # The only tool that may be called.
    parallel: bool = True


class ReplyReader:
    def __init__(self, dialogues: PolicyEncoder, has_original_template: bool) -> None:
        self._dialogues, self._formats = dialogues, dict[str, ReplyFormat]()
        if not has_original_template:  # The response template belongs to the chat template that was replaced.
            dialogues.tokenizer.response_template = None

    def message(self, chat: Chat, text: str, may_call: bool = True, is_done: bool = True) -> dict[str, Any]:
        """Parse the `text` that was generated for `chat`. Until it `is_done`, give only what can no longer change.

        Tool calls that do not parse stay in the content. Unless the model `may_call`, all of them do.
        """
        if not self._dialogues.has_template:
            return _message(text)
        inputs, tokenizer, renderer = template_inputs_of(chat), self._dialogues.tokenizer, self._dialogues.turns
        tools, context = inputs.pop("tools", []), chat[:-1] if ends_in_prefill(chat) else chat
        reply_format = self._format(inputs, context)
        parse = reply_format.parse if is_done else reply_format.parse_partial
        if ends_in_prefill(chat):  # Parse the prefill and the text together, and then remove the prefill.
            prefill = renderer.prompt(chat).removeprefix(renderer.generation_prompt(context)).replace(ESCAPE, "")
            start, message = reply_format.parse(prefill, None), parse(prefill + text, tools if may_call else None)
            for field in message.keys() & start.keys() - {"role"}:
                message[field] = message[field][common_prefix(message[field], start[field]) :]
            return message
        if is_done and may_call and getattr(tokenizer, "response_template", None):
            with suppress(ValueError, KeyError, TypeError):
                prompt = renderer.generation_prompt(chat)
                parsed = tokenizer.parse_response(text + renderer.reply_end, prefix=prompt, tools=tools or None)
                functions = [call["function"] for call in parsed.get("tool_calls", ())]
                tool_calls = [(function["name"], function.get("arguments") or {}) for function in functions]
                thought = parsed.get("reasoning_content") or parsed.get("thinking")
                return _message(parsed.get("content") or "", thought, tool_calls)
        return parse(text, tools if may_call else None)

    def grammar(self, prompt: Dialogue, schema: str | None, choice: ToolChoice | None = None) -> str | None:
        """The grammar of a reply to `prompt`, or None if anything goes. `schema` is the text of a JSON schema.

        The reply may think first, and may call the chat's tools instead. With a `choice`, strict tools count too.
        """
        if not (schema or choice):
            return None
        lark = Lark(self._special_tokens)
        if isinstance(prompt, str) or not self._dialogues.has_template:
            return schema and lark.source(rf"/[ \n]/? {lark.json(json.loads(schema))}")
        inputs, choice = template_inputs_of(prompt), choice or ToolChoice()
        functions = [tool["function"] for tool in inputs.pop("tools", [])]
        functions = [function for function in functions if choice.name in (None, function["name"])]
        if choice.required and not functions:
            raise SettingsError("tool_choice asks for a call to a tool that is not among `tools`.")
        is_strict = any(function.get("strict") for function in functions)
        if not (schema or is_strict or (functions and choice != ToolChoice())):
            return None
        if ends_in_prefill(prompt):
            raise DataError("The chat ends in the start of a reply, and a schema can be enforced only on a whole one.")
        return lark.source(self._format(inputs, prompt).grammar(lark, schema, functions, choice))

    @cached_property
    def _special_tokens(self) -> SpecialTokens:
        return SpecialTokens(self._dialogues.tokenizer)

    def _format(self, options: Mapping[str, Any], context: Chat) -> "ReplyFormat":
        after_result = context[-1]["role"] == "tool"
        key = repr((options, after_result))
        if key not in self._formats:  # The latest 64 are cached.
            reply_format = ReplyFormat(self._dialogues.turns, options, after_result)
            self._formats = dict(list(self._formats.items())[-63:]) | {key: reply_format}
        return self._formats[key]


class ReplyFormat:
    def __init__(self, renderer: TurnRenderer, options: Mapping[str, Any], after_result: bool) -> None:
        messages = [DUMMY_QUESTION, DUMMY_CALL_TURN, DUMMY_RESULT] if after_result else [DUMMY_QUESTION]
        context = with_template_inputs(messages, None, options)

        def render(**fields: Any) -> str:
            with suppress(DataError):
                message = {"role": "assistant", "content": "", **fields}
                text = renderer.reply(context, message, renderer.generation_prompt(context))
                return text.removesuffix(renderer.end_of(message))
            return ""

        # What the template writes around a reply's content, and around its thought.
        self._prefix, _, self._suffix = render(content=SENTINEL).removeprefix(" ").partition(SENTINEL)
        self._thought_tags: tuple[str, str] | None = None
        if SENTINEL_2 in (with_thought := render(content=SENTINEL, reasoning_content=SENTINEL_2)):
            opening, closing = with_thought.partition(SENTINEL)[0].split(SENTINEL_2, 1)
            if re.fullmatch(loose_pattern(opening + closing), self._prefix):  # The prefix is only an empty thought.
                self._prefix = ""
            self._thought_tags = opening, closing.removesuffix(self._prefix)
        self._calls: CallFormat | None = None
        with suppress(ValueError):  # The template writes no calls, or in no form that has keys and values.
            self._calls = CallFormat(lambda calls: self._split_thought(render(tool_calls=calls))[1])

    def parse(self, text: str, tools: Sequence[Any] | None) -> dict[str, Any]:
        """Parse a finished reply. If `tools` is None, tool calls are not parsed."""
        (thought, content), calls = self._split_thought(text), list[ToolCall]()
        if self._calls and tools is not None:
            functions = [tool["function"] for tool in tools]
            schemas = {f["name"]: (f.get("parameters") or {}).get("properties") or {} for f in functions}
            content, calls = self._calls.split(content, schemas)
        content = self._strip_markup(content.rstrip() if calls else content)
        return _message(content, None, calls) if thought is None else _message(content.lstrip(), thought.strip(), calls)

    def parse_partial(self, text: str, tools: Sequence[Any] | None) -> dict[str, Any]:
        """For streaming: the reasoning and the content that no further token can change."""
        opening, closing = self._thought_tags or ("", "")
        if any(marker.strip().startswith(text.strip()) for marker in (opening, self._prefix)):
            return _message("")
        thought, content = self._split_thought(text)
        if thought is not None and not re.search(loose_pattern(closing), text):
            return _message("", strip_partial_marker(thought.strip(), [closing.strip()]).rstrip())
        if self._prefix.strip().startswith(content.strip()):
            content = ""
        if self._calls and tools is not None:
            content = self._calls.text_before_calls(content) if content.startswith(self._prefix) else ""
        content = strip_partial_marker(self._strip_markup(content), [self._suffix.strip()]).rstrip()
        return _message(content) if thought is None else _message(content.lstrip(), thought.strip())

    def grammar(self, lark: Lark, schema: str | None, functions: Sequence[Any], choice: ToolChoice) -> str:
        """Any thought, and then calls or an answer: JSON if there is a `schema`, or else any text."""
        calls = CallGrammar(lark, self._calls, functions, choice.parallel) if self._calls and functions else None
        prefix, suffix = lark.literal(self._prefix.lstrip()), lark.literal(self._suffix)
        if choice.required:
            if calls is None:
                raise SettingsError("tool_choice cannot be enforced: the chat template writes no calls that parse.")
            reply = calls.calls()
        elif calls and not (schema or prefix):
            reply = calls.text_or_calls()
        else:
            is_one_line = bool(calls and calls.is_bare_json)  # The lexer must read a call and an answer alike.
            answer = lark.json(json.loads(schema), is_one_line=is_one_line) if schema else ANY_TEXT
            reply = lark.rule(f"{prefix} {answer} {suffix}", *([calls.calls()] if calls else []))
        if not self._thought_tags:
            return f"{GAP} {reply}"
        opening, closing = (tag.strip() for tag in self._thought_tags)
        thought = f"{lark.until(first_tag(closing))} {lark.literal(closing.removeprefix(first_tag(closing)))}"
        if not opening:  # The prompt has opened it.
            return f"{thought} {GAP} {reply}"
        return f"{GAP} ({lark.literal(opening)} {thought} {GAP})? {reply}"

    def _split_thought(self, text: str) -> tuple[str | None, str]:
        if self._thought_tags:
            opening, closing = map(loose_pattern, self._thought_tags)
            if match := re.match(rf"{opening}(.*?)(?:{closing}|\Z)", text, re.DOTALL):
                return match[1], text[match.end() :]
        return None, text

    def _strip_markup(self, text: str) -> str:
        prefix = re.match(loose_pattern(self._prefix), text) if self._prefix.strip() else None
        return (text[prefix.end() :] if prefix else text.removeprefix(self._prefix)).removesuffix(self._suffix)


def _message(content: str, thought: str | None = None, calls: Sequence[ToolCall] = ()) -> dict[str, Any]:
    # An id has nine letters and digits, since Mistral's template takes no other.
    tool_calls = [
        {"id": secrets.token_hex(5)[:9], "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in calls
    ]
    optional = {"reasoning_content": thought, "tool_calls": tool_calls}
    return {"role": "assistant", "content": content, **{key: value for key, value in optional.items() if value}}
