"""Renders a turn as inference sees it: the generation prompt, and the text that the model must write after it."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from regraft.core.errors import DataError
from regraft.core.tokens import Chat, common_prefix
from regraft.data.chats import arguments_of, ends_in_prefill, template_inputs_of
from regraft.inputs.chat_template import (
    DUMMY_CALL_TURN,
    DUMMY_QUESTION,
    DUMMY_REPLY,
    DUMMY_RESULT,
    SENTINEL,
    SENTINEL_2,
    TEMPLATE_HINT,
    THOUGHT_TAG,
    ChatTemplate,
)
from regraft.inputs.control_tokens import ESCAPE, escape

OPEN_THOUGHT = re.compile(r"([<\[])((?:think|THINK)\w*[>\]])(\s*)\Z")  # Its bracket, the rest of the tag, whitespace.
HEADER_CHARACTERS = 16  # Enough of a prompt's end to recognize the assistant's header by.
Message = Mapping[str, Any]


class TurnRenderer:
    def __init__(self, template: ChatTemplate, eos_ids: Collection[int]) -> None:
        """`eos_ids` are the tokens at which the checkpoint says that it stops."""
        self.template, self._control = template, template.tokens.pattern
        self._eos_tokens = {token for token, token_id in template.tokens.ids.items() if token_id in eos_ids}

    @property
    def ends(self) -> list[str]:
        return [self.reply_end, self.calls_end]

    def end_of(self, message: Message) -> str:
        return self.calls_end if "tool_calls" in message else self.reply_end

    def generation_prompt(self, context: Chat) -> str:
        """The prompt for a new reply."""
        self.template.check(context, add_generation_prompt=True)
        return self.template.render(context, add_generation_prompt=True)

    def prompt(self, chat: Chat) -> str:
        """The generation prompt, followed by the prefill if the chat ends in a message of the assistant."""
        if not ends_in_prefill(chat):
            return self.generation_prompt(chat)
        context, prefill = chat[:-1], chat[-1]["content"]
        prompt, tags = self.generation_prompt(context), list(THOUGHT_TAG.finditer(prefill))
        if len(tags) == 1 and "/" not in tags[0][0]:  # The prefill ends inside a thought.
            text = prefill[tags[0].end() :].lstrip() if OPEN_THOUGHT.search(prompt) else prefill
            return prompt + str(escape(text, self.template.turn_delimiters))
        return prompt + self.reply(context, chat[-1] | {"content": prefill + SENTINEL}, prompt).partition(SENTINEL)[0]

    def reply(self, context: Chat, message: Message, prompt: str) -> str:
        """The text of `message` after `prompt`, the generation prompt of `context`. It includes the end token."""
        end = self.end_of(message)
        if message["content"].rstrip().endswith(end):
            message = {**message, "content": message["content"].rstrip().removesuffix(end)}
        text = self._text_after_prompt(context, message, prompt)
        if _missing_from(text, message) or (OPEN_THOUGHT.search(prompt) and not THOUGHT_TAG.search(text)):
            text = self._write_thought(context, message, prompt) or text
        if missing := _missing_from(text, message):
            hint, options = TEMPLATE_HINT, {**self.template.options, **template_inputs_of(context)}
            thinking_is_off = "enable_thinking" in self.template.source and not options.get("enable_thinking")
            if "reasoning" in missing and thinking_is_off:
                hint = f"Try model.chat_template_kwargs.enable_thinking=true. {hint}"
            raise DataError(f"The chat template leaves out {missing} of message {len(context) + 1}. {hint}")
        if end in text:
            text = text[: text.rindex(end)]
        else:  # The template ends a turn with no token, or only with the next turn's header.
            text = text.rstrip() if "tool_calls" in message else text.removesuffix(self._after_reply[0])
        if early := [token for token in (*self.ends, *self._eos_tokens) if token in text]:
            raise DataError(
                f"The chat template writes {early[0]} inside a turn, where sampling would stop. {TEMPLATE_HINT}"
            )
        return text + end

    def _text_after_prompt(self, context: Chat, message: Message, prompt: str) -> str:
        text = self.template.render([*context, dict(message)])
        if text.startswith(prompt):
            return text[len(prompt) :]
        # The template writes a finished turn's header, or the turns before it, differently than for generation.
        before_reply = self.template.render([*context, DUMMY_REPLY]).partition(SENTINEL)[0]
        shared, open_thought = common_prefix(prompt, text), OPEN_THOUGHT.search(prompt)
        differs_in_header = len(prompt) - shared <= 4 * HEADER_CHARACTERS
        if open_thought and differs_in_header:
            tag_start = shared - 1 if text[shared - 1] in "<[" else shared  # <think> and </think> share their bracket.
            if tag := THOUGHT_TAG.match(text, tag_start):
                return text[tag.start() :]
        has_thought = message.get("reasoning_content") or THOUGHT_TAG.search(message["content"])
        if has_thought and differs_in_header and not open_thought and prompt[shared:].strip():
            return ""  # The prompt has closed the thought already, so the model could not write one.
        header, start = prompt[-HEADER_CHARACTERS:], len(before_reply)
        if header in before_reply[-5 * HEADER_CHARACTERS :]:
            start = before_reply.rfind(header) + len(header)
        start = min(start, common_prefix(before_reply, text))
        split_tokens = (token.start() for token in self._control.finditer(text) if token.start() < start < token.end())
        return text[next(split_tokens, start) :]

    def _write_thought(self, context: Chat, message: Message, prompt: str) -> str | None:
        """The reply with its thought, for a template that strips thoughts even from the last turn."""
        tag = OPEN_THOUGHT.search(prompt)  # The prompt may have opened the thought.
        opening, closing = (tag[1] + tag[2], f"{tag[1]}/{tag[2]}") if tag else ("<think>", "</think>")
        if not tag and (closing not in self.template.source or prompt.rstrip().endswith(closing)):
            return None
        if closing in message["content"]:
            thought, _, answer = message["content"].partition(closing)
            gap = answer.removesuffix(answer.lstrip())
            thought = thought.lstrip().removeprefix(opening).lstrip() if tag else thought
        else:
            newline = "\n" if not tag or "\n" in tag[3] else ""
            thought, answer, gap = message.get("reasoning_content", "") + newline, message["content"], newline * 2
            thought = thought if tag else opening + newline + thought
        without_thought = {**message, "content": answer.lstrip(), "reasoning_content": ""}
        answer = self._text_after_prompt(context, without_thought, prompt).rpartition(closing)[2].lstrip()
        return str(escape(thought, self.template.turn_delimiters) + closing + gap + answer)

    @cached_property
    def _after_reply(self) -> list[str]:
        """What the template writes after a reply that is the last, and after one that the user answers."""
        chat = [DUMMY_QUESTION, DUMMY_REPLY]
        texts = self.template.render(chat), self.template.try_render([*chat, DUMMY_QUESTION])
        return [text.partition(SENTINEL)[2].partition(DUMMY_QUESTION["content"])[0] for text in texts]

    @cached_property
    def reply_end(self) -> str:
        """The token that ends a reply."""
        after_last, before_next = self._after_reply
        find_tokens, shared = self._control.findall, after_last[: common_prefix(after_last, before_next)]
        # There may be several closing tokens: Cohere closes the text, and then the turn.
        closing = re.match(rf"\s*(?:{self._control.pattern})+", shared)
        # Some templates open the next turn unasked, with the token that opens the first. That one ends nothing.
        opening = re.match(rf"(?:{self._control.pattern})*", self.template.render([DUMMY_QUESTION]))
        closers = [token for token in find_tokens(closing[0]) if token not in opening[0]] if closing and opening else []
        candidates = [token for token in closers if token in self._eos_tokens] + closers[-1:]
        candidates += [*find_tokens(after_last), *find_tokens(before_next), self.template.tokenizer.eos_token]
        if not candidates[0]:
            raise DataError("Neither the chat template nor the tokenizer has a token that could end a turn.")
        return str(candidates[0])

    @cached_property
    def calls_end(self) -> str:
        """The token that ends a turn with tool calls."""
        render, two_calls = self.template.try_render, {"tool_calls": DUMMY_CALL_TURN["tool_calls"] * 2}
        chat = [DUMMY_QUESTION, DUMMY_CALL_TURN | two_calls]
        if not render(chat):
            chat = [DUMMY_QUESTION, DUMMY_CALL_TURN]
        text, with_result = render(chat), render([*chat, DUMMY_RESULT])
        sentinel = SENTINEL_2 if SENTINEL_2 in text else SENTINEL
        after_calls = text.rpartition(sentinel)[2]
        if sentinel not in text or self.reply_end in after_calls:
            return self.reply_end
        # A token that also stands between two calls closes a call, and so cannot end the turn.
        between_calls = text.partition(sentinel)[2].rpartition(sentinel)[0]
        closers = [token for token in self._control.findall(after_calls) if token not in between_calls]
        if closers and text.rstrip().endswith(closers[-1]):
            return str(closers[-1])
        next_token = self._control.search(with_result[common_prefix(text.rstrip(), with_result) :])
        return next_token[0] if next_token else self.reply_end


def _missing_from(text: str, message: Message) -> str | None:
    """The first part of `message` that the rendered `text` lacks, in words for an error."""
    text, reasoning = text.replace(ESCAPE, ""), message.get("reasoning_content", "").replace(ESCAPE, "")
    *thoughts, answer = THOUGHT_TAG.split(message["content"].replace(ESCAPE, ""))[::2]
    if any(thought.strip() not in text for thought in (*thoughts, reasoning)):
        return "the reasoning"
    if answer.strip() not in text:
        return "the text"
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    if any(text.count(name) < names.count(name) for name in names):
        return "a tool call"
    keys = (key for call in message.get("tool_calls", ()) for key in arguments_of(call) if key.isidentifier())
    return "a call's arguments" if any(key.isascii() and key not in text for key in keys) else None
