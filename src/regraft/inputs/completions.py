"""Prompts and answers to token ids, with the positions that a policy is trained on."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

from regraft.core.errors import DataError
from regraft.core.tokens import Chat, Dialogue, Tokens, common_prefix, merge_turns, sequence_for_targets
from regraft.data.chats import append_answer, is_trained, template_inputs_of
from regraft.inputs.control_tokens import Ids
from regraft.inputs.dialogues import DialogueEncoder, system_messages
from regraft.inputs.limits import LENGTH_CAP
from regraft.inputs.text import TextEncoder
from regraft.inputs.tokenizer import plain_ids
from regraft.inputs.turn_tokens import EncodedTurn, encode_turns, without_earlier
from regraft.inputs.turns import TurnRenderer

Marked = tuple[Ids, list[int]]  # Ids, and the positions of those that are trained on.


class PolicyEncoder(DialogueEncoder):
    def __init__(
        self, encoder: TextEncoder, options: Mapping[str, Any], known_ends: Collection[int], truncates: bool = False
    ) -> None:
        super().__init__(encoder, options, truncates)
        self._known_ends = known_ends

    @property
    def window(self) -> int:
        """The tokens of a document that are trained at once. The longest contexts would not fit in memory."""
        return self.max_length if self.truncates else min(self.max_length, LENGTH_CAP)

    @cached_property
    def turns(self) -> TurnRenderer:
        return TurnRenderer(self.template, self._known_ends)

    @property
    def end_tokens(self) -> set[int]:
        """The checkpoint's, and those with which its chat template ends a turn."""
        own: set[int] = set()
        with suppress(DataError):  # A template that takes no ordinary chat says so when it is given one.
            own = {*self.tokenizer.convert_tokens_to_ids(self.turns.ends)} if self.tokenizer.chat_template else own
        return {*self._known_ends, *own}

    def prompts(
        self, prompts: Sequence[Dialogue], max_new_tokens: int | None = None, may_cut: bool = False
    ) -> list[Tokens]:
        """Each is whole if it leaves room for a token, or else refused.

        Training `may_cut` it instead, under a given limit. That leaves room for the reply, up to half.
        """
        room = self._room(max_new_tokens)

        def fit(prompt: Dialogue) -> Tokens:
            if len(ids := self._prompt(prompt)) < self.max_length:
                return Tokens(ids)
            if not (self.truncates and may_cut):
                raise self.too_long("The prompt with a reply", prompt, may_cut)
            if isinstance(prompt, str):
                return Tokens(self._drop_start(ids, len(ids) - room), truncated=True)
            kept = self._prompt(self.fit_chat(prompt, max_new_tokens, may_cut))
            return Tokens(kept, truncated=kept != ids)

        return list(map(fit, map(self.abridge, prompts)))

    def fit_chat(self, chat: Chat, max_new_tokens: int | None, may_cut: bool) -> Chat:
        """What `prompts` leaves of it."""
        chat, room = cast(Chat, self.abridge(chat)), self._room(max_new_tokens)
        if not (self.truncates and may_cut) or len(self._prompt(chat)) < self.max_length:
            return chat
        return self.shortened(chat, lambda own: len(self._prompt(own)), self.max_length - room)

    def next_turn_prompt(self, chat: Chat, place: int, sampled: Ids) -> Ids:
        """The prompt for the next reply in `chat`. `sampled` is the prompt and the reply of its message at `place`.

        Those ids stay as they are, unless the template rewrites earlier turns. Then it is what inference builds.
        """
        tokens, whole, context = self.template.tokens, self.turns.generation_prompt(chat), chat[:place]
        with suppress(DataError):
            opened = self.turns.generation_prompt(context)
            if whole.startswith(written := opened + self.turns.reply(context, chat[place], opened)):
                end = self.tokenizer.convert_tokens_to_ids(self.turns.ends["tool_calls" in chat[place]])
                # Encoded after the token that ends the turn, as it is in the whole text.
                rest = tokens.continuation(self.tokenizer.convert_ids_to_tokens(end) + whole[len(written) :])
                return sampled + rest[sampled[-1] == end :]
        return tokens.encode(whole)

    def answer(self, prompt: Dialogue, completion: Dialogue) -> list[Tokens]:
        """Trained on are the completion's text or replies, and the token that ends each.

        That is one sequence, unless it takes several windows, or the template rewrites earlier turns.
        """
        prompt = self.abridge(prompt)
        if isinstance(prompt, str):
            return self._text_windows(prompt, str(completion))
        return self._chat_windows(prompt, cast(Chat, completion))

    def answers(self, prompt: Dialogue, *sides: Dialogue) -> list[list[Tokens]]:
        """For each side, where its likelihood is needed whole. If they are cut, all lose the same of the prompt.

        With no prompt, it is the tokens that the texts share.
        """
        prompt = self.abridge(prompt)
        sides = self.abridge_pair(*sides) if len(sides) == 2 else tuple(map(self.abridge, sides))
        if not isinstance(prompt, str):
            each = [encode_turns(self.turns, *_trained(prompt, side)) for side in sides if not isinstance(side, str)]
            if not self.truncates and any(turn.length > self.max_length for turns in each for turn in turns):
                raise self.too_long("The prompt with its answer", prompt)
            longest = max((len(turns[0].reply) for turns in each if turns), default=0)
            return [
                merge_turns([self._fit_turn(t, len(t.reply) if n else longest) for n, t in enumerate(turns)])
                for turns in each
            ]
        marked = [self._mark(prompt, str(side)) for side in sides]
        if not self.truncates and any(len(ids) > self.max_length for ids, _ in marked):
            raise self.too_long("The prompt with its answer", prompt or sides[0])
        if prompt == "" and len(sides) == 2:
            shared = common_prefix(marked[0][0], marked[1][0])
            marked = [(ids, [p for p in positions if p >= min(shared, len(ids) - 1)]) for ids, positions in marked]
        return [[sequence] * bool(sequence.labels) for sequence in self._fit(marked)]

    def _text_windows(self, prompt: str, completion: str) -> list[Tokens]:
        ids, positions = self._mark(prompt, completion)
        if not positions:
            return []
        if not prompt:
            return self._windows(ids, positions[0], self.window, overlap=1)
        dropped = 0
        if positions[0] >= self.max_length:
            if not self.truncates:
                raise self.too_long("The prompt", prompt)
            dropped = self._prompt_to_drop(ids, len(ids), positions[0])
        ids, start = self._drop_start(ids, dropped), positions[0] - dropped
        return self._windows(ids, start, self.max_length, self.max_length // 2, cut=dropped > 0)

    def _chat_windows(self, prompt: Chat, completion: Chat) -> list[Tokens]:
        """A window takes turns while they fit. The next one begins with the system prompt and the latest exchanges."""
        (chat, places, begun), sequences = _trained(prompt, completion), []
        while places:
            turns = encode_turns(self.turns, chat, places, begun, self.max_length)
            fitting = [turn for turn in turns if turn.length <= self.max_length]
            if fitting:
                sequences += merge_turns((turn.prompt, turn.reply, False) for turn in fitting)
            else:
                sequences += self._turn_windows(turns[0])
            done = max(len(fitting), 1)
            if done == len(places):
                break
            later = self._next_window(chat, places[done - 1], places[done])
            chat, places, begun = later, [place - len(chat) + len(later) for place in places[done:]], None
        return sequences

    def _next_window(self, chat: Chat, previous: int, place: int) -> Chat:
        """The chat without as many old exchanges, or calls and results, as leave half the context for what is new.

        `place` is the next turn to train, and `previous` the last that was. No message after that one is left out.
        """
        head, inputs = system_messages(chat), template_inputs_of(chat)
        starts = [head]
        for start in range(head + 1, min(previous + 2, place)):
            if chat[start]["role"] == "user" or (chat[start]["role"], chat[start - 1]["role"]) == ("assistant", "tool"):
                starts.append(start)

        def is_short(start: int) -> bool:
            context = without_earlier(chat, start, place, inputs)
            return len(self.template.tokens.encode(self.turns.generation_prompt(context))) <= self.max_length // 2

        start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=is_short)]
        return without_earlier(chat, start, len(chat), inputs)

    def _turn_windows(self, turn: EncodedTurn) -> list[Tokens]:
        prompt = turn.prompt
        if len(prompt) >= self.max_length:
            if not self.truncates:
                raise self.too_long("The prompt", turn.context)
            prompt = self._cut_prompt(turn, len(turn.reply))
        cut = prompt != turn.prompt
        return self._windows(prompt + turn.reply, len(prompt), self.max_length, self.max_length // 2, cut)

    def _windows(self, ids: Ids, start: int, size: int, overlap: int, cut: bool = False) -> list[Tokens]:
        """Sequences that together score each token from `start` on, once. Each begins with the BOS, if there is one.

        A window reads at least `overlap` tokens of the one before. The last reads as many as fit.
        """
        opening = self._opening(ids)
        body = size - len(opening)
        windows: list[Tokens] = []
        for end in (*range(size, len(ids), max(body - overlap, 1)), len(ids)):
            window = opening + ids[max(end - body, len(opening)) : end]
            windows.append(
                sequence_for_targets(window, range(len(window) - (end - start), len(window)), cut and not windows)
            )
            start = end
        return windows

    def _fit_turn(self, turn: EncodedTurn, answer: int) -> tuple[Ids, Ids, bool]:
        """Its prompt, its reply, and whether either was cut."""
        prompt = turn.prompt if len(turn.prompt) + answer <= self.max_length else self._cut_prompt(turn, answer)
        reply = turn.reply[: self.max_length - len(prompt)]
        return prompt, reply, (prompt, reply) != (turn.prompt, turn.reply)

    def _cut_prompt(self, turn: EncodedTurn, answer: int) -> Ids:
        encode, render = (
            self.template.tokens.encode,
            self.turns.prompt if turn.is_begun else self.turns.generation_prompt,
        )
        return encode(render(self.shortened(turn.context, lambda chat: len(encode(render(chat))), answer)))

    def _room(self, max_new_tokens: int | None) -> int:
        """For a prompt that is cut."""
        return max(self.max_length - (max_new_tokens or self.max_length), self.max_length // 2)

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
            fitted.append(sequence_for_targets(kept, targets, truncated=len(kept) < len(ids)))
        return fitted

    def _opened(self, ids: Ids) -> Ids:
        before = self.encoder.special_tokens.before
        return ids if ids[: len(before)] == before else before + ids

    def _ids(self, text: str) -> Ids:
        return tuple(plain_ids(self.tokenizer, [text])[0])

    @property
    def _end(self) -> Ids:
        if self.encoder.eos_id is None:
            raise DataError("The tokenizer has no EOS token, so a policy could not learn to stop.")
        return (self.encoder.eos_id,)


def _trained(prompt: Chat, completion: Chat) -> tuple[Chat, list[int], Chat | None]:
    """The whole chat, the places of the replies to train, and the prompt if it has begun the first of them."""
    chat = append_answer(prompt, completion)
    places = [place for place in range(max(len(chat) - len(completion), 1), len(chat)) if is_trained(chat[place])]
    return chat, places, prompt if places and places[0] < len(prompt) else None
