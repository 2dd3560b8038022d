"""Whole texts and chats to token ids, for a model that judges how they end."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.core.tokens import Chat, Dialogue, Tokens, common_prefix
from regraft.data.chats import template_inputs_of, with_template_inputs
from regraft.inputs.chat_template import ChatTemplate, plain_template
from regraft.inputs.control_tokens import Ids
from regraft.inputs.text import TextEncoder
from regraft.inputs.tokenizer import plain_ids

INSTRUCTING = ("system", "developer")


def system_messages(chat: Chat) -> int:
    """How many the chat begins with."""
    return next((place for place, message in enumerate(chat) if message["role"] not in INSTRUCTING), len(chat))


class DialogueEncoder:
    def __init__(self, encoder: TextEncoder, options: Mapping[str, Any] | None = None, truncates: bool = False) -> None:
        """`options` are the chat template's. What cannot fit is cut if it `cuts`, and is otherwise refused."""
        self.encoder, self.tokenizer, self.truncates = encoder, encoder.tokenizer, truncates
        self._options, self._told_of_thoughts = options or {}, False

    @property
    def max_length(self) -> int:
        return self.encoder.max_length

    def too_long(self, what: str, dialogue: Dialogue, may_cut: bool = True) -> DataError:
        text = dialogue if isinstance(dialogue, str) else dialogue[-1]["content"]
        start = text[:40] + "..." if len(text) > 40 else text
        mend = f"Shorten it, or give model.max_length={self.max_length} to have it cut." if may_cut else "Shorten it."
        return DataError(f"{what} ({start!r}) does not fit the context of {self.max_length:,} tokens. {mend}")

    @cached_property
    def template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            log.warning("The tokenizer has no chat template, so chats are written as 'User: ...' and 'Assistant: ...'.")
            self.tokenizer.chat_template = plain_template(self.tokenizer)
        return ChatTemplate(self.tokenizer, self._options)

    def encode(self, dialogues: Sequence[Dialogue]) -> list[Tokens]:
        """One that is cut loses its start, since the answer is at its end."""

        def fit(item: Dialogue, ids: Ids) -> Ids:
            if len(ids) <= self.max_length:
                return ids
            if not self.truncates:
                raise self.too_long("The text" if isinstance(item, str) else "The chat", item)
            if isinstance(item, str):
                return self._drop_start(ids, len(ids) - self.max_length)
            return self.whole([self.shortened(item, lambda chat: len(self.whole([chat])[0]), 0)])[0]

        dialogues = list(map(self.abridge, dialogues))
        pairs = zip(dialogues, self.whole(dialogues), strict=True)
        return [Tokens(fit(item, ids), truncated=len(ids) > self.max_length) for item, ids in pairs]

    def windows(self, dialogue: Dialogue) -> list[Tokens]:
        """As few equal parts as fit, each between the special tokens that the whole has."""
        [ids] = self.whole([dialogue])
        if len(ids) <= self.max_length:
            return [Tokens(ids)]
        opening, ending = self._opening(ids), self.ending(dialogue)
        body = ids[len(opening) : len(ids) - len(ending)]
        count = math.ceil(len(body) / (self.max_length - len(opening) - len(ending)))
        bounds = [len(body) * number // count for number in range(count + 1)]
        return [Tokens(opening + body[start:end] + ending) for start, end in pairwise(bounds)]

    def abridge(self, dialogue: Dialogue) -> Dialogue:
        """The same if it could fit. Else without middles that no cut would keep, so that it costs little to tell."""
        if isinstance(dialogue, str):
            return self.encoder.abridge(dialogue)

        def shorter(text: str) -> str:  # Templates act on a thought's end, wherever it is.
            return "".join(map(self.encoder.abridge, text.partition("</think>")))

        return [
            own | {key: shorter(own[key]) for key in own.keys() & {"content", "reasoning_content"}} for own in dialogue
        ]

    def abridge_pair(self, first: Dialogue, second: Dialogue) -> tuple[Dialogue, Dialogue]:
        """What two texts share stays shared."""
        if not (isinstance(first, str) and isinstance(second, str)):
            return self.abridge(first), self.abridge(second)
        shared, short = common_prefix(first, second), self.encoder.abridge
        return (start := short(first[:shared])) + short(first[shared:]), start + short(second[shared:])

    def shortened(self, chat: Chat, size: Callable[[Chat], int], answer: int) -> Chat:
        """So that its `size` in tokens leaves room for an `answer`, as far as it can.

        Whole old exchanges go first, then old calls with their results, then old thoughts. Then the longest messages
        lose their starts, down to a quarter of the limit for all of them; past that, it is the answer that must be
        cut. The system prompt goes last, and the frame never.
        """
        room = self.max_length - answer

        def without_oldest(whole: Chat, head: int, role: str) -> Chat:
            """It keeps what is before `head`, and goes on at the first message of `role` with which it fits."""
            starts = [head] + [place for place in range(head + 1, len(whole)) if whole[place]["role"] == role]

            def after(start: int) -> Chat:
                return with_template_inputs(whole[:head] + whole[start:], None, template_inputs_of(chat))

            return after(starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: size(after(at)) <= room)])

        head = system_messages(chat)
        kept = without_oldest(chat, head, "user")
        kept = without_oldest(
            kept, next((i for i, own in enumerate(kept) if "tool_calls" in own), len(kept)), "assistant"
        )
        for place, message in enumerate(kept):
            if "reasoning_content" in message and size(kept) > room:
                kept[place] = {key: value for key, value in message.items() if key != "reasoning_content"}
        for first in (head, 0):
            frame = size(kept[:first] + [message | {"content": message["content"][-1:]} for message in kept[first:]])
            if frame < self.max_length - self.max_length // 8 * bool(first):
                break
        else:
            raise DataError(f"A chat's frame, tools and calls take {frame} tokens. Raise model.max_length above that.")
        room = max(room, frame + min(self.max_length // 4, (self.max_length - frame) // 2))
        while (excess := size(kept) - room) > 0:
            place = max(range(first, len(kept)), key=lambda own: len(kept[own]["content"]))
            text = kept[place]["content"]
            dropped = -(-excess * len(text) // len(plain_ids(self.tokenizer, [text])[0]))
            kept[place] = kept[place] | {"content": text[min(dropped, len(text) // 2) :]}
        return kept

    def encode_pairs(self, pairs: Sequence[tuple[Dialogue, Dialogue]]) -> list[tuple[Tokens, Tokens]]:
        """Both sides lose the same start of what they share, so the place where they differ is always kept."""
        pairs = [self.abridge_pair(*pair) for pair in pairs]
        whole = self.whole([side for pair in pairs for side in pair])
        return [self._fit_pair(pair, *ids) for pair, *ids in zip(pairs, whole[::2], whole[1::2], strict=True)]

    def whole(self, dialogues: Sequence[Dialogue]) -> list[Ids]:
        texts = iter(plain_ids(self.tokenizer, [item for item in dialogues if isinstance(item, str)]))
        return [
            self.encoder.add_special_tokens(next(texts)) if isinstance(item, str) else self._of_chat(item)
            for item in dialogues
        ]

    def _of_chat(self, chat: Chat) -> Ids:
        self.template.check(chat, for_reply=False)
        text = self.template.render(chat)
        if chat[-1].get("reasoning_content", "").strip()[:20] not in text and not self._told_of_thoughts:
            self._told_of_thoughts = True
            log.warning("The chat template leaves out a last reply's reasoning, so that is not scored.")
        return self._ended(self.template.tokens.encode(text))

    def _fit_pair(self, pair: tuple[Dialogue, Dialogue], *whole: Ids) -> tuple[Tokens, Tokens]:
        """Each side's `start` is where what they share ends, once cut."""
        sides, prompt, longest, ending = list(whole), common_prefix(*whole), max(map(len, whole)), self.ending(pair[0])
        if longest > self.max_length and not self.truncates:
            raise self.too_long("The pair", pair[0])
        if isinstance(pair[0], str) or isinstance(pair[1], str):
            sides = [self._drop_start(ids, self._prompt_to_drop(whole[0], longest, prompt)) for ids in whole]
        elif longest > self.max_length and (shared := common_prefix(pair[0][:-1], pair[1][:-1])):
            rests = pair[0][shared:], pair[1][shared:]

            def size(chat: Chat) -> int:
                return len(self._of_chat(chat + rests[0])) - len(whole[0]) + prompt

            kept = self.shortened(pair[0][:shared], size, longest - prompt)
            sides = [self._of_chat(kept + rest) for rest in rests]
        start = prompt - len(whole[0]) + len(sides[0])
        sides = [ids if len(ids) <= self.max_length else ids[: self.max_length - len(ending)] + ending for ids in sides]
        first, second = (
            Tokens(kept, start=start, truncated=len(kept) < len(ids)) for kept, ids in zip(sides, whole, strict=True)
        )
        return first, second

    def ending(self, like: Dialogue) -> Ids:
        """The tokens that follow the last word of such a dialogue."""
        return self.encoder.special_tokens.after if isinstance(like, str) else self._chat_ending

    @cached_property
    def _chat_ending(self) -> Ids:
        first, second = self.whole(
            [[{"role": "user", "content": "a"}, {"role": "assistant", "content": c}] for c in "ab"]
        )
        return first[len(first) - common_prefix(first[::-1], second[::-1]) :]

    def _ended(self, ids: Ids) -> Ids:
        """A template writes the special tokens itself, so only an EOS that was asked for is added."""
        end = self.encoder.eos_id
        return (*ids, end) if self.encoder.add_eos and end is not None and ids[-1:] != (end,) else ids

    def _prompt_to_drop(self, ids: Ids, length: int, prompt: int) -> int:
        """A quarter of the room stays with the prompt. Past that, it is the answer that is cut."""
        excess, droppable = length - self.max_length, prompt - len(self._opening(ids))
        return max(0, min(excess, droppable - max(1, self.max_length // 4)))

    def _opening(self, ids: Ids) -> Ids:
        return ids[: common_prefix(ids, self.encoder.special_tokens.before)]

    def _drop_start(self, ids: Ids, count: int) -> Ids:
        opening = self._opening(ids)
        return opening + ids[len(opening) + max(count, 0) :]
