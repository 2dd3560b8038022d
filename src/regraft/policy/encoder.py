"""Prompts and answers to token ids, with the positions that a policy is trained on."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, cast

from regraft.backbone.text.control import Ids
from regraft.backbone.text.dialogues import DialogueEncoder
from regraft.backbone.text.encoder import TextEncoder
from regraft.backbone.text.tokenizer import plain_ids
from regraft.chats import continued, is_trained
from regraft.errors import DataError
from regraft.policy.turns import Turns
from regraft.tokens import Chat, Dialogue, Tokens, common_prefix, joined, predicting

Marked = tuple[Ids, list[int]]  # Ids, and the positions of those that are trained on.


class Turn(NamedTuple):
    context: Chat
    prompt: Ids
    reply: Ids
    is_begun: bool  # Whether the context's last message is the start of this reply.


class PolicyEncoder(DialogueEncoder):
    def __init__(self, encoder: TextEncoder, options: Mapping[str, Any], known_ends: Collection[int]) -> None:
        super().__init__(encoder, options)
        self._known_ends = known_ends

    @cached_property
    def turns(self) -> Turns:
        return Turns(self.template, self._known_ends)

    @property
    def end_tokens(self) -> set[int]:
        """The checkpoint's, and those with which its chat template ends a turn."""
        own: set[int] = set()
        with suppress(DataError):  # A template that takes no ordinary chat says so when it is given one.
            own = {*self.tokenizer.convert_tokens_to_ids(self.turns.ends)} if self.tokenizer.chat_template else own
        return {*self._known_ends, *own}

    def prompts(self, prompts: Sequence[Dialogue], max_new_tokens: int) -> list[Tokens]:
        """A long prompt is cut, to leave room for the completion; but it may keep half of the limit."""
        room = self._room(max_new_tokens)

        def fit(prompt: Dialogue) -> Tokens:
            if len(ids := self._prompt(prompt)) <= room:
                return Tokens(ids)
            if isinstance(prompt, str):
                return Tokens(self._drop_start(ids, len(ids) - room), cut=True)
            kept = self._prompt(self.fitted_chat(prompt, max_new_tokens))
            return Tokens(kept, cut=kept != ids)

        return list(map(fit, map(self.abridged, prompts)))

    def fitted_chat(self, chat: Chat, max_new_tokens: int) -> Chat:
        """What `prompts` leaves of it."""
        chat, room = cast(Chat, self.abridged(chat)), self._room(max_new_tokens)
        if len(self._prompt(chat)) <= room:
            return chat
        return self.shortened(chat, lambda own: len(self._prompt(own)), self.max_length - room)

    def going_on(self, chat: Chat, place: int, sampled: Ids) -> Ids:
        """The prompt for the next reply in `chat`. `sampled` is the prompt and the reply of its message at `place`.

        Those ids stay as they are, unless the template rewrites earlier turns. Then it is what inference builds.
        """
        tokens, whole, context = self.template.tokens, self.turns.opened(chat), chat[:place]
        with suppress(DataError):
            opened = self.turns.opened(context)
            if whole.startswith(written := opened + self.turns.reply(context, chat[place], opened)):
                end = self.tokenizer.convert_tokens_to_ids(self.turns.ends["tool_calls" in chat[place]])
                # Encoded after the token that ends the turn, as it is in the whole text.
                rest = tokens.continuation(self.tokenizer.convert_ids_to_tokens(end) + whole[len(written) :])
                return sampled + rest[sampled[-1] == end :]
        return tokens.encode(whole)

    def answer(self, prompt: Dialogue, completion: Dialogue) -> list[Tokens]:
        """Trained on are the completion's text or replies, and the token that ends each.

        A chat is one sequence, unless the template rewrites earlier turns or they are cut. Then there are several.
        """
        return self.answers(prompt, completion)[0]

    def answers(self, prompt: Dialogue, *sides: Dialogue) -> list[list[Tokens]]:
        """For each side. All lose the same of the prompt. With no prompt, it is the tokens that the texts share."""
        prompt = self.abridged(prompt)
        sides = self.abridged_pair(*sides) if len(sides) == 2 else tuple(map(self.abridged, sides))
        if not isinstance(prompt, str):
            each = [self._turns(prompt, side) for side in sides if not isinstance(side, str)]
            longest = max((len(turns[0].reply) for turns in each if turns), default=0)
            return [
                joined([self._fit_turn(t, len(t.reply) if n else longest) for n, t in enumerate(turns)])
                for turns in each
            ]
        marked = [self._mark(prompt, str(side)) for side in sides]
        if prompt == "" and len(sides) == 2:
            shared = common_prefix(marked[0][0], marked[1][0])
            marked = [(ids, [p for p in positions if p >= min(shared, len(ids) - 1)]) for ids, positions in marked]
        return [[sequence] * bool(sequence.labels) for sequence in self._fit(marked)]

    def _turns(self, prompt: Chat, completion: Chat) -> list[Turn]:
        chat, tokens, turns = continued(prompt, completion), self.template.tokens, []
        for place in range(max(len(chat) - len(completion), 1), len(chat)):
            if is_trained(chat[place]):
                context, is_begun = chat[:place], place < len(prompt)
                opened = self.turns.opened(context)
                whole = opened + self.turns.reply(context, chat[place], opened)
                opened = self.turns.prompt(prompt) if is_begun else opened
                before, ids = tokens.encode(opened), tokens.encode(whole)
                # Sampling will see the prompt's own tokens, even where one would merge across its end.
                merged = ids[: len(before)] != before
                reply = tokens.continuation(whole[common_prefix(opened, whole) :]) if merged else ids[len(before) :]
                turns.append(Turn(prompt if is_begun else context, before, reply, is_begun))
        return turns

    def _fit_turn(self, turn: Turn, answer: int) -> tuple[Ids, Ids, bool]:
        """Its prompt, its reply, and whether either was cut."""
        prompt, render = turn.prompt, self.turns.prompt if turn.is_begun else self.turns.opened
        if len(prompt) + answer > self.max_length:
            encode = self.template.tokens.encode
            prompt = encode(render(self.shortened(turn.context, lambda chat: len(encode(render(chat))), answer)))
        reply = turn.reply[: self.max_length - len(prompt)]
        return prompt, reply, (prompt, reply) != (turn.prompt, turn.reply)

    def _room(self, max_new_tokens: int) -> int:
        return max(self.max_length - max_new_tokens, self.max_length // 2)

    def _prompt(self, prompt: Dialogue) -> Ids:
        if not isinstance(prompt, str):
            return self.template.tokens.encode(self.turns.prompt(prompt))
        return self._opened(self._ids(prompt)) or self._end

    def _mark(self, prompt: str, completion: str) -> Marked:
        opening, whole = self._opened(self._ids(prompt)), self._opened(self._ids(prompt + completion))
        start = common_prefix(opening, whole)
        if start < len(opening):
            # A token merged across the prompt's end. Sampling will see the prompt's own tokens, so keep those.
            apart = opening + self._ids(completion)
            if self.tokenizer.decode(apart) == self.tokenizer.decode(whole):
                whole, start = apart, len(opening)
        whole = whole if len(whole) > start and whole[-1:] == self._end else whole + self._end
        return whole, list(range(max(start, 1), len(whole)))

    def _fit(self, marked: list[Marked]) -> list[Tokens]:
        """A cut answer gets no end token, or the model would learn to stop in mid-sentence."""
        prompt = min((positions[0] for _, positions in marked if positions), default=0)
        dropped = self._prompt_to_drop(marked[0][0], max(len(ids) for ids, _ in marked), prompt)
        fitted = []
        for ids, positions in marked:
            kept = self._drop_start(ids, dropped)[: self.max_length]
            targets = [p - dropped for p in positions if p - dropped < len(kept)]
            fitted.append(predicting(kept, targets, cut=len(kept) < len(ids)))
        return fitted

    def _opened(self, ids: Ids) -> Ids:
        before = self.encoder.frame.before
        return ids if ids[: len(before)] == before else before + ids

    def _ids(self, text: str) -> Ids:
        return tuple(plain_ids(self.tokenizer, [text])[0])

    @property
    def _end(self) -> Ids:
        if self.encoder.end is None:
            raise DataError("The tokenizer has no EOS token, so a policy could not learn to stop.")
        return (self.encoder.end,)
