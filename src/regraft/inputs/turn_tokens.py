"""The token ids of a chat's turns, at a cost in proportion to the chat's length.

Each turn's prompt is the template's rendering of all that came before it, so rendering each anew costs the square of
the length. In a long chat we render only the last exchanges, see what they add to the previous prompt, and check that
against the whole rendering at intervals. A template that fails the check is rendered whole for every turn.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from regraft.core.errors import DataError
from regraft.core.tokens import Chat, common_prefix
from regraft.data.chats import template_inputs_of, with_template_inputs
from regraft.inputs.control_tokens import Ids
from regraft.inputs.dialogues import system_messages
from regraft.inputs.turns import TurnRenderer

SHORT_CHAT = 16  # Messages. Up to here, rendering the whole is as cheap.


class EncodedTurn(NamedTuple):
    context: Chat
    prompt: Ids
    reply: Ids
    is_begun: bool  # Whether the context's last message is the start of this reply.

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply)


def encode_turns(
    turns: TurnRenderer,
    chat: Chat,
    places: Sequence[int],
    begun: Chat | None,
    limit: float = math.inf,
    splices: bool = True,
) -> list[EncodedTurn]:
    """The replies at `places`, up to and with the first that does not fit the `limit`.

    `begun` is the prompt, if it holds the start of the first reply.
    """
    encoded: list[EncodedTurn] = []
    inputs, checked_kinds, checked_at = template_inputs_of(chat), set(), 0
    for place in places:
        if not encoded or encoded[-1].is_begun or place <= SHORT_CHAT or not splices:
            turn = _rendered(turns, chat[:place], chat[place], None if encoded else begun)
        else:
            spliced, kind = _spliced(turns, chat, inputs, encoded[-1], place), _kind_of_turn(chat, place)
            if spliced is None:
                return encode_turns(turns, chat, places, begun, limit, splices=False)
            turn = spliced
            if kind not in checked_kinds or place >= 2 * checked_at or place == places[-1] or turn.length > limit:
                if turn != _rendered(turns, chat[:place], chat[place]):
                    return encode_turns(turns, chat, places, begun, limit, splices=False)
                checked_kinds.add(kind)
                checked_at = place
        encoded.append(turn)
        if turn.length > limit:
            break
    return encoded


def without_earlier(chat: Chat, start: int, end: int, inputs: Mapping[str, Any]) -> Chat:
    """The messages from `start` to `end`, after the system prompt and the user's message that they answer."""
    head = system_messages(chat)
    asked = _last(chat, "user", start)
    question = [chat[asked]] if asked is not None and asked < start else []
    return with_template_inputs(chat[:head] + question + chat[max(start, head) : end], None, inputs)


def _rendered(turns: TurnRenderer, context: Chat, message: Mapping[str, Any], begun: Chat | None = None) -> EncodedTurn:
    tokens, opened = turns.template.tokens, turns.generation_prompt(context)
    whole = opened + turns.reply(context, message, opened)
    opened = turns.prompt(begun) if begun else opened
    prompt, ids = tokens.encode(opened), tokens.encode(whole)
    # Sampling will see the prompt's own tokens, even where one would merge across its end.
    merged = ids[: len(prompt)] != prompt
    reply = tokens.continuation(whole[common_prefix(opened, whole) :]) if merged else ids[len(prompt) :]
    return EncodedTurn(begun or context, prompt, reply, bool(begun))


def _spliced(
    turns: TurnRenderer, chat: Chat, inputs: Mapping[str, Any], previous: EncodedTurn, place: int
) -> EncodedTurn | None:
    """The previous prompt, with the change that the two turns' prompts show in a chat of only the latest messages."""
    previous_place = len(previous.context)
    start = _last(chat, "user", previous_place) or 0
    # A new question may make a template rewrite the whole exchange before it. Within an exchange, one call is enough.
    if _last(chat, "user", place) == start:
        start = max(start, _last(chat, "assistant", previous_place - 1) or 0)
    with suppress(DataError):  # The whole rendering will say what is wrong, and with which message.
        before = turns.template.tokens.encode(
            turns.generation_prompt(without_earlier(chat, start, previous_place, inputs))
        )
        short = _rendered(turns, without_earlier(chat, start, place, inputs), chat[place])
        shared = common_prefix(before, short.prompt)
        kept = len(previous.prompt) - (len(before) - shared)
        if kept >= 0 and previous.prompt[kept:] == before[shared:]:
            return EncodedTurn(chat[:place], previous.prompt[:kept] + short.prompt[shared:], short.reply, False)
    return None


def _last(chat: Chat, role: str, place: int) -> int | None:
    """The place of the last message of this role, up to and with `place`."""
    return next((earlier for earlier in range(place, -1, -1) if chat[earlier]["role"] == role), None)


def _kind_of_turn(chat: Chat, place: int) -> tuple[Any, ...]:
    """What a template is likely to branch on. The first turn of each kind is checked."""
    return tuple((message["role"], *message) for message in chat[max(place - 2, 0) : place + 1])
