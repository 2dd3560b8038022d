"""Tokenizes each assistant turn of a chat, in time that is linear in the chat's length.

Each turn's prompt is the template's rendering of all that came before it, so rendering each anew takes quadratic time.
In a long chat we render only the last exchanges, splice what they add onto the previous prompt, and check that against
the full rendering at intervals. With a template that fails the check, every turn is rendered in full.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from regraft.core.errors import DataError
from regraft.core.media import media_of
from regraft.core.tokens import Chat, common_prefix
from regraft.data.chats import template_inputs_of, with_template_inputs
from regraft.inputs.dialogues import system_prompt_end
from regraft.inputs.tokenizer import Ids
from regraft.inputs.turns import Message, TurnRenderer

SHORT_CHAT = 16  # Up to this many messages, rendering in full is as cheap as splicing.


class EncodedTurn(NamedTuple):
    context: Chat
    prompt: Ids
    reply: Ids
    is_prefilled: bool  # Whether the context's last message is the start of this reply.

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply)


def encode_turns(
    renderer: TurnRenderer, chat: Chat, indices: Sequence[int], prefilled: Chat | None, limit: float = math.inf
) -> list[EncodedTurn]:
    """Encode the replies at `indices`, and stop after the first that is longer than `limit` with its prompt.

    `prefilled` is the prompt, if that ends with the start of the first reply.
    """

    def encode(splices: bool) -> list[EncodedTurn]:
        turns: list[EncodedTurn] = []
        inputs, checked_outlines, last_checked = template_inputs_of(chat), set(), 0
        for index in indices:
            if not turns or turns[-1].is_prefilled or index <= SHORT_CHAT or not splices:
                turns.append(_encode_turn(renderer, chat[:index], chat[index], None if turns else prefilled))
            else:
                turn = _splice_turn(renderer, chat, inputs, turns[-1], index)
                if turn is None:
                    return encode(splices=False)
                # Templates branch on the last messages' roles and keys, so each new combination is checked.
                outline = tuple((message["role"], *message) for message in chat[max(index - 2, 0) : index + 1])
                is_last = index == indices[-1] or turn.length > limit
                if outline not in checked_outlines or index >= 2 * last_checked or is_last:
                    if turn != _encode_turn(renderer, chat[:index], chat[index]):
                        return encode(splices=False)
                    checked_outlines.add(outline)
                    last_checked = index
                turns.append(turn)
            if turns[-1].length > limit:
                break
        return turns

    return encode(splices=not media_of(chat))


def slice_chat(chat: Chat, start: int, end: int, inputs: Mapping[str, Any]) -> Chat:
    """The messages from `start` to `end`, after the system prompt and the user's message that they answer."""
    system_end, last_user = system_prompt_end(chat), _last_index(chat, "user", start)
    question = [chat[last_user]] if last_user is not None and last_user < start else []
    return with_template_inputs(chat[:system_end] + question + chat[max(start, system_end) : end], None, inputs)


def _encode_turn(renderer: TurnRenderer, context: Chat, message: Message, prefilled: Chat | None = None) -> EncodedTurn:
    tokens, prompt = renderer.template.tokens, renderer.generation_prompt(context)
    text = prompt + renderer.reply(context, message, prompt)
    if prefilled:
        prompt = renderer.prompt(prefilled)
    prompt_ids, ids = (renderer.template.encode(rendered, context) for rendered in (prompt, text))
    if ids[: len(prompt_ids)] == prompt_ids:
        reply_ids = ids[len(prompt_ids) :]
    else:  # A token merged across the prompt's end. Sampling will see the prompt tokenized alone, so keep that.
        reply_ids = tokens.encode_continuation(text[common_prefix(prompt, text) :])
    return EncodedTurn(prefilled or context, prompt_ids, reply_ids, bool(prefilled))


def _splice_turn(
    renderer: TurnRenderer, chat: Chat, inputs: Mapping[str, Any], previous: EncodedTurn, index: int
) -> EncodedTurn | None:
    """Render this turn and the previous one in a short slice of the chat, and apply the difference to `previous`."""
    previous_index = len(previous.context)
    start = _last_index(chat, "user", previous_index) or 0
    # A new question may make a template rewrite the whole exchange before it. Within an exchange, one call is enough.
    if _last_index(chat, "user", index) == start:
        start = max(start, _last_index(chat, "assistant", previous_index - 1) or 0)
    with suppress(DataError):  # The full rendering will say what is wrong, and with which message.
        previous_context = slice_chat(chat, start, previous_index, inputs)
        before = renderer.template.tokens.encode(renderer.generation_prompt(previous_context))
        after = _encode_turn(renderer, slice_chat(chat, start, index, inputs), chat[index])
        shared = common_prefix(before, after.prompt)
        unchanged = len(previous.prompt) - (len(before) - shared)
        if unchanged >= 0 and previous.prompt[unchanged:] == before[shared:]:
            return EncodedTurn(chat[:index], previous.prompt[:unchanged] + after.prompt[shared:], after.reply, False)
    return None


def _last_index(chat: Chat, role: str, end: int) -> int | None:
    """The index of the last message of this role, up to and including `end`."""
    return next((i for i in range(end, -1, -1) if chat[i]["role"] == role), None)
