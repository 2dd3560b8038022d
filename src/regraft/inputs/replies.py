"""What the model wrote, as a message again: its thought, its text and its calls.

A tokenizer's own `response_template` does that where there is one. Otherwise the format is learned from how the chat
template writes a few made-up turns, so that whatever can be trained can be read.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from regraft.core.errors import DataError
from regraft.core.tokens import Chat, common_prefix
from regraft.data.chats import ends_in_prefill, template_inputs_of, with_template_inputs
from regraft.inputs.chat_template import (
    DUMMY_CALL_TURN,
    DUMMY_QUESTION,
    DUMMY_RESULT,
    SENTINEL,
    SENTINEL_2,
    SENTINEL_3,
    dummy_call,
)
from regraft.inputs.completions import PolicyEncoder
from regraft.inputs.control_tokens import MARK
from regraft.inputs.tool_calls import KEY, NEXT_KEY, NUMBER, Call, CallFormat, Schemas, loose, strip_partial_marker
from regraft.inputs.turns import TurnRenderer


class ReplyReader:
    def __init__(self, dialogues: PolicyEncoder, has_own_template: bool) -> None:
        self._dialogues, self._formats = dialogues, dict[str, ReplyFormat]()
        if not has_own_template:  # It would be another template's.
            dialogues.tokenizer.response_template = None

    def message(self, chat: Chat, text: str, calls: bool = True, whole: bool = True) -> dict[str, Any]:
        """`text` is what followed the prompt of `chat`. Unless it is `whole`, only what can no longer change is given.

        Calls that cannot be read stay in the text, as all do without `calls`.
        """
        inputs, tokenizer, turns = template_inputs_of(chat), self._dialogues.tokenizer, self._dialogues.turns
        tools, context = inputs.pop("tools", []), chat[:-1] if ends_in_prefill(chat) else chat
        key = repr((inputs, after_result := context[-1]["role"] == "tool"))
        if key not in self._formats:
            self._formats = dict(list(self._formats.items())[-63:]) | {key: ReplyFormat(turns, inputs, after_result)}
        own = self._formats[key]
        if ends_in_prefill(chat):  # It is read with what was given of it, which is then taken off again.
            given = turns.prompt(chat).removeprefix(turns.generation_prompt(context)).replace(MARK, "")
            before = own.message(given, None)
            found = (own.message if whole else own.so_far)(given + text, tools if calls else None)
            rest = {k: found[k][common_prefix(found[k], before[k]) :] for k in found.keys() & before.keys() - {"role"}}
            return found | rest
        if whole and calls and getattr(tokenizer, "response_template", None):
            with suppress(ValueError, KeyError, TypeError):
                found = tokenizer.parse_response(
                    text + turns.ends[0], prefix=turns.generation_prompt(chat), tools=tools or None
                )
                made = [
                    (c["function"]["name"], c["function"].get("arguments") or {}) for c in found.get("tool_calls", ())
                ]
                return as_message(
                    found.get("content") or "", found.get("reasoning_content") or found.get("thinking") or "", made
                )
        return (own.message if whole else own.so_far)(text, tools if calls else None)


class ReplyFormat:
    def __init__(self, turns: TurnRenderer, options: Mapping[str, Any], after_result: bool) -> None:
        context = with_template_inputs([DUMMY_QUESTION, *[DUMMY_CALL_TURN, DUMMY_RESULT] * after_result], None, options)

        def written(**message: Any) -> str:
            with suppress(DataError):
                text = turns.reply(
                    context, {"role": "assistant", "content": "", **message}, turns.generation_prompt(context)
                )
                return text.removesuffix(turns.ends["tool_calls" in message])
            return ""

        self._before, _, self._after = written(content=SENTINEL).removeprefix(" ").partition(SENTINEL)
        self._thought: tuple[str, str] | None = None
        if SENTINEL_2 in (thinking := written(content=SENTINEL, reasoning_content=SENTINEL_2)):
            opening, closing = thinking.partition(SENTINEL)[0].split(SENTINEL_2, 1)
            if re.fullmatch(loose(opening + closing), self._before):  # A reply with no thought has an empty one.
                self._before = ""
            self._thought = opening, closing.removesuffix(self._before)
        first, second = (
            dummy_call(**{KEY: SENTINEL_2, NEXT_KEY: SENTINEL_3}),
            dummy_call(**{KEY: NUMBER, NEXT_KEY: NUMBER}),
        )
        trials = [first], [second], [second, second], [dummy_call()], [dummy_call(**{KEY: "a\\b"})]
        texts = [written(tool_calls=own) for own in trials]
        self._calls: CallFormat | None = None
        with suppress(ValueError):  # The template writes no calls, or in no form that has keys and values.
            self._calls = CallFormat(*(self._split_thought(text)[1] for text in texts))

    def message(self, text: str, tools: Sequence[Any] | None) -> dict[str, Any]:
        thought, text = self._split_thought(text)
        said, calls = self._calls.split(text, _schemas(tools)) if self._calls and tools is not None else (text, [])
        said = self._without_frame(said.rstrip() if calls else said)
        return as_message(said.lstrip() if thought is not None else said, (thought or "").strip(), calls)

    def so_far(self, text: str, tools: Sequence[Any] | None) -> dict[str, Any]:
        """Of an unfinished text, the thought and the text that no further token can change."""
        opening, closing = self._thought or ("", "")
        if any(marker.strip().startswith(text.strip()) for marker in (opening, self._before)):
            return as_message("", "", [])
        thought, rest = self._split_thought(text)
        if thought is not None and not re.search(loose(closing), text):
            return as_message("", strip_partial_marker(thought.strip(), [closing.strip()]).rstrip(), [])
        if self._before.strip().startswith(rest.strip()):
            rest = ""
        if self._calls and tools is not None:
            rest = self._calls.before(rest) if not self._before or rest.startswith(self._before) else ""
        said = strip_partial_marker(self._without_frame(rest), [self._after.strip()]).rstrip()
        return as_message(said.lstrip() if thought is not None else said, (thought or "").strip(), [])

    def _split_thought(self, text: str) -> tuple[str | None, str]:
        opening, closing = map(loose, self._thought or ("", ""))
        found = self._thought and re.match(rf"{opening}(.*?)(?:{closing}|\Z)", text, re.DOTALL)
        return (found[1], text[found.end() :]) if found else (None, text)

    def _without_frame(self, text: str) -> str:
        before = self._before.strip() and re.match(loose(self._before), text)
        return (text[before.end() :] if before else text.removeprefix(self._before)).removesuffix(self._after)


def as_message(content: str, thought: str, calls: Sequence[Call]) -> dict[str, Any]:
    # Nine letters and digits, since Mistral's template takes no other id.
    made = [
        {"id": secrets.token_hex(5)[:9], "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls
    ]
    optional = {"reasoning_content": thought, "tool_calls": made}
    return {"role": "assistant", "content": content, **{key: value for key, value in optional.items() if value}}


def _schemas(tools: Sequence[Any]) -> Schemas:
    return {t["function"]["name"]: (t["function"].get("parameters") or {}).get("properties") or {} for t in tools}
