"""A turn as inference sees it: the prompt that the template builds, and the text that the model must write after it."""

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
    DUMMY_RESULT,
    SENTINEL,
    SENTINEL_2,
    TEMPLATE_HINT,
    THOUGHT_TAG,
    ChatTemplate,
    dummy_call,
)
from regraft.inputs.control_tokens import MARK, shield

OPEN_THOUGHT = re.compile(r"([<\[])((?:think|THINK)\w*[>\]])(\s*)\Z")
OPENING = 16  # Characters, enough to know a reply's opening by.
Message = Mapping[str, Any]


class TurnRenderer:
    def __init__(self, template: ChatTemplate, known_ends: Collection[int]) -> None:
        """`known_ends` are the tokens at which the checkpoint says that it stops."""
        self.template, self._tokens = template, template.tokens
        self._known = {token for token, number in self._tokens.ids.items() if number in known_ends}

    @cached_property
    def ends(self) -> list[str]:
        """The token that ends a reply, and the one that ends a turn with calls."""
        reply = self._end_of_reply()
        return [reply, self._end_of_calls(reply)]

    def generation_prompt(self, context: Chat) -> str:
        """The prompt for a new reply."""
        self.template.check(context, for_reply=True)
        return self.template.render(context, for_reply=True)

    def prompt(self, chat: Chat) -> str:
        """A begun reply is as the model would have written it so far."""
        if not ends_in_prefill(chat):
            return self.generation_prompt(chat)
        prompt = self.generation_prompt(context := chat[:-1])
        begun, tags = chat[-1], list(THOUGHT_TAG.finditer(chat[-1]["content"]))
        if len(tags) == 1 and "/" not in tags[0][0]:  # In mid-thought.
            opened = OPEN_THOUGHT.search(prompt)
            text = chat[-1]["content"][tags[0].end() :].lstrip() if opened else chat[-1]["content"]
            return prompt + str(shield(text, self.template.framing))
        return (
            prompt
            + self.reply(context, begun | {"content": begun["content"] + SENTINEL}, prompt).partition(SENTINEL)[0]
        )

    def reply(self, context: Chat, message: Message, prompt: str) -> str:
        """What follows `prompt`, which is that of `context`, up to and with the token that ends the turn."""
        end, content = self.ends["tool_calls" in message], message["content"]
        message = {
            **message,
            "content": content.rstrip().removesuffix(end) if content.rstrip().endswith(end) else content,
        }
        text = self._written(context, message, prompt)
        if self._lost(message, text) or (OPEN_THOUGHT.search(prompt) and not THOUGHT_TAG.search(text)):
            text = self._with_own_thought(context, message, prompt) or text
        if lost := self._lost(message, text):
            switch = "enable_thinking" in self.template.source and "reasoning" in lost
            switch &= not {**self.template.options, **template_inputs_of(context)}.get("enable_thinking")
            mend = "Try model.chat_template_kwargs.enable_thinking=true. " * switch + TEMPLATE_HINT
            raise DataError(f"The chat template leaves out {lost} of message {len(context) + 1}. {mend}")
        text = text[: text.rindex(end)] if end in text else self._without_closing(message, text)
        if early := next((token for token in (*self.ends, *self._known) if token in text), None):
            raise DataError(
                f"The chat template writes {early} inside a turn, where sampling would stop. {TEMPLATE_HINT}"
            )
        return text + end

    def _written(self, context: Chat, message: Message, prompt: str) -> str:
        whole = self.template.render([*context, dict(message)])
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template writes a finished turn's opening, or what comes before it, otherwise than for inference.
        opening = self.template.render([*context, {"role": "assistant", "content": SENTINEL}]).partition(SENTINEL)[0]
        shared, opened, tail = common_prefix(prompt, whole), OPEN_THOUGHT.search(prompt), prompt[-OPENING:]
        in_opening = len(prompt) - shared <= 4 * OPENING
        if opened and in_opening and (closed := THOUGHT_TAG.match(whole, shared - (whole[shared - 1] in "<["))):
            return whole[closed.start() :]
        thinks = message.get("reasoning_content") or THOUGHT_TAG.search(message["content"])
        if thinks and in_opening and not opened and prompt[shared:].strip():
            return ""  # The prompt has closed the thought already, so the model could not write one.
        start = opening.rfind(tail) + len(tail) if tail in opening[-5 * OPENING :] else len(opening)
        start = min(start, common_prefix(opening, whole))
        inside = (
            token.start() for token in self._tokens.pattern.finditer(whole) if token.start() < start < token.end()
        )
        return whole[next(inside, start) :]

    def _with_own_thought(self, context: Chat, message: Message, prompt: str) -> str | None:
        """Some templates take a thought out of every turn, the last one too, though the model writes one."""
        opened = OPEN_THOUGHT.search(prompt)
        opening, closing = (opened[1] + opened[2], f"{opened[1]}/{opened[2]}") if opened else ("<think>", "</think>")
        if not opened and (closing not in self.template.source or prompt.rstrip().endswith(closing)):
            return None
        thought, found, answer = message["content"].partition(closing)
        if found:
            gap = answer[: len(answer) - len(answer.lstrip())]
            thought = thought.lstrip().removeprefix(opening).lstrip() if opened else thought
        else:
            line = "\n" * (not opened or "\n" in opened[3])
            thought, answer, gap = message.get("reasoning_content", "") + line, message["content"], line * 2
            thought = thought if opened else opening + line + thought
        rest = self._written(context, {**message, "content": answer.lstrip(), "reasoning_content": ""}, prompt)
        return str(shield(thought, self.template.framing) + closing + gap + rest.rpartition(closing)[2].lstrip())

    def _lost(self, message: Message, text: str) -> str | None:
        text = text.replace(MARK, "")
        *thoughts, said = THOUGHT_TAG.split(message["content"].replace(MARK, ""))[::2]
        if any(own.strip() not in text for own in (*thoughts, message.get("reasoning_content", "").replace(MARK, ""))):
            return "the reasoning"
        if said.strip() not in text:
            return "the text"
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if any(text.count(name) < names.count(name) for name in names):
            return "a tool call"
        keys = (key for call in message.get("tool_calls", ()) for key in arguments_of(call) if key.isidentifier())
        return "a call's arguments" if any(key.isascii() and key not in text for key in keys) else None

    def _without_closing(self, message: Message, text: str) -> str:
        """For a template that ends a turn with no token, or only with the next turn's."""
        return text.rstrip() if "tool_calls" in message else text.removesuffix(self._closings[0])

    @cached_property
    def _closings(self) -> list[str]:
        """What follows a reply when it is the last, and when the user speaks again."""
        chat = [DUMMY_QUESTION, {"role": "assistant", "content": SENTINEL}]
        last, going_on = self.template.render(chat), self.template.try_render([*chat, DUMMY_QUESTION]) or ""
        return [text.partition(SENTINEL)[2].partition(DUMMY_QUESTION["content"])[0] for text in (last, going_on)]

    def _end_of_reply(self) -> str:
        last, going_on = self._closings
        find, shared = self._tokens.pattern.findall, last[: common_prefix(last, going_on)]
        run = re.match(rf"\s*(?:{self._tokens.pattern.pattern})+", shared)  # Cohere closes the text, and then the turn.
        # Some templates open the next turn unasked, with the token that opens the first.
        opening = re.match(rf"(?:{self._tokens.pattern.pattern})*", self.template.render([DUMMY_QUESTION]))
        closing = [token for token in find(run[0]) if opening and token not in opening[0]] if run else []
        own = [token for token in closing if token in self._known] + closing[-1:] + find(last) + find(going_on)
        if not (own or self.template.tokenizer.eos_token):
            raise DataError("Neither the chat template nor the tokenizer has a token that could end a turn.")
        return str(own[0] if own else self.template.tokenizer.eos_token)

    def _end_of_calls(self, usual: str) -> str:
        twice = DUMMY_CALL_TURN | {"tool_calls": [dummy_call(key=SENTINEL_2)] * 2}
        chat = [DUMMY_QUESTION, twice if self.template.try_render([DUMMY_QUESTION, twice]) else DUMMY_CALL_TURN]
        last, going_on = (self.template.try_render(own) or "" for own in (chat, [*chat, DUMMY_RESULT]))
        word = SENTINEL_2 if SENTINEL_2 in last else SENTINEL
        if word not in last or usual in last.rpartition(word)[2]:
            return usual
        # A token that closes each call cannot end the turn.
        calls, after = last.partition(word)[2], last.rpartition(word)[2]
        between = calls.rpartition(word)[0]
        closing = [token for token in self._tokens.pattern.findall(after) if token not in between][-1:]
        following = self._tokens.pattern.findall(going_on[common_prefix(last.rstrip(), going_on) :])[:1]
        return str((closing if last.rstrip().endswith(tuple(closing)) else following or [usual])[0])
