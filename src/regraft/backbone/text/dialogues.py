"""Whole texts and chats to token ids, for a model that judges how they end."""

from collections.abc import Sequence
from functools import cached_property

from regraft.backbone.text.chat import render
from regraft.backbone.text.encoder import TextEncoder
from regraft.backbone.text.tokenizer import plain_ids
from regraft.tokens import Dialogue, Tokens, common_prefix

Ids = tuple[int, ...]


class DialogueEncoder:
    def __init__(self, encoder: TextEncoder) -> None:
        self.encoder, self.tokenizer, self.max_length = encoder, encoder.tokenizer, encoder.max_length

    def encode(self, dialogues: Sequence[Dialogue]) -> list[Tokens]:
        """An over-long one loses its start, since the answer is at its end."""
        return [
            Tokens(self._drop_start(ids, len(ids) - self.max_length), cut=len(ids) > self.max_length)
            for ids in self.whole(dialogues)
        ]

    def encode_pairs(self, pairs: Sequence[tuple[Dialogue, Dialogue]]) -> list[tuple[Tokens, Tokens]]:
        """Both sides lose the same start of what they share, so the place where they differ is always kept."""
        whole = self.whole([side for pair in pairs for side in pair])
        return [
            self.fit_pair(first, second, common_prefix(first, second), self.ending(pair[0]))
            for pair, first, second in zip(pairs, whole[::2], whole[1::2], strict=True)
        ]

    def fit_pair(self, first: Ids, second: Ids, prompt: int, ending: Ids) -> tuple[Tokens, Tokens]:
        """Each side's `start` is where its `prompt` tokens end, once cut."""
        dropped = self._prompt_to_drop(first, max(len(first), len(second)), prompt)

        def fit(ids: Ids) -> Tokens:
            kept = self._drop_start(ids, dropped)
            if len(kept) > self.max_length:
                kept = kept[: self.max_length - len(ending)] + ending
            return Tokens(kept, start=prompt - dropped, cut=len(kept) < len(ids))

        return fit(first), fit(second)

    def whole(self, dialogues: Sequence[Dialogue]) -> list[Ids]:
        texts = [item if isinstance(item, str) else render(self.tokenizer, item) for item in dialogues]
        return [
            self.encoder.framed(ids) if isinstance(item, str) else self._ended(tuple(ids))
            for item, ids in zip(dialogues, plain_ids(self.tokenizer, texts), strict=True)
        ]

    def ending(self, like: Dialogue) -> Ids:
        """The tokens that follow the last word of such a dialogue."""
        return self.encoder.frame.after if isinstance(like, str) else self._chat_ending

    @cached_property
    def _chat_ending(self) -> Ids:
        first, second = self.whole(
            [[{"role": "user", "content": "a"}, {"role": "assistant", "content": c}] for c in "ab"]
        )
        return first[len(first) - common_prefix(first[::-1], second[::-1]) :]

    def _ended(self, ids: Ids) -> Ids:
        """A template writes the special tokens itself, so only an EOS that was asked for is added."""
        end = self.encoder.end
        return (*ids, end) if self.encoder.add_eos and end is not None and ids[-1:] != (end,) else ids

    def _prompt_to_drop(self, ids: Ids, length: int, prompt: int) -> int:
        """A quarter of the room stays with the prompt. Past that, it is the answer that is cut."""
        excess, droppable = length - self.max_length, prompt - len(self._opening(ids))
        return max(0, min(excess, droppable - max(1, self.max_length // 4)))

    def _opening(self, ids: Ids) -> Ids:
        return ids[: common_prefix(ids, self.encoder.frame.before)]

    def _drop_start(self, ids: Ids, count: int) -> Ids:
        opening = self._opening(ids)
        return opening + ids[len(opening) + max(count, 0) :]
