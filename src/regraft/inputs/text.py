"""Plain text to token ids. Prompts, special tokens and truncation are decided here and nowhere else."""

from collections.abc import Sequence
from typing import Any

from regraft.core.errors import DataError, SettingsError
from regraft.core.tokens import Tokens, common_prefix
from regraft.inputs.tokenizer import end_token, find_special_tokens, plain_ids

PLACEHOLDER = "{text}"
MARGIN = 128  # Tokens near a cut in the text may be others than in the whole. WordPiece's words reach 100 letters.


def split_prompt(prompt: str) -> tuple[str, str]:
    """What a prefix or a `{text}` template puts before a text and after it."""
    prefix, _, suffix = prompt.partition(PLACEHOLDER)
    return prefix, suffix


class TextEncoder:
    def __init__(self, tokenizer: Any, max_length: int, add_eos: bool) -> None:
        self.tokenizer, self.max_length, self.add_eos = tokenizer, max_length, add_eos
        self.special_tokens = find_special_tokens(tokenizer, add_eos)
        self.eos_id = end_token(tokenizer)

    def encode(
        self, texts: Sequence[str], prompt: str = "", pool_prompt: bool = True, limit: int | None = None
    ) -> list[Tokens]:
        """Over-long texts lose their end, unless the tokenizer says otherwise. Special tokens always survive."""
        limit, before = limit or self.max_length, self.special_tokens.before
        prefix, suffix = split_prompt(prompt)
        head, ending = self.measure_template(prefix, suffix)
        start = 0 if pool_prompt or not prefix else head
        encoded = []
        for ids in plain_ids(self.tokenizer, [prefix + self.abridge(text) + suffix for text in texts]):
            whole = self.add_special_tokens(ids)
            cut = len(whole) > limit
            if cut and self.tokenizer.truncation_side == "left":
                whole = before + whole[len(before) - limit :]
            elif cut:
                whole = whole[: limit - len(ending)] + ending
            encoded.append(Tokens(whole, start=min(start, len(whole) - 1), truncated=cut))
        return encoded

    def abridge(self, text: str) -> str:
        """Without a middle that would be cut from either side, so that a long text costs what is kept of it."""
        size = 6 * (self.max_length + MARGIN)
        while 3 * size < len(text):
            ends = [text[:size], text[-size:]]
            if min(map(len, plain_ids(self.tokenizer, ends))) > self.max_length + MARGIN:
                return "".join(ends)
            size *= 2
        return text

    def add_special_tokens(self, ids: Sequence[int]) -> tuple[int, ...]:
        """`ids` between the special tokens, less those that the text brought itself."""
        before, after = self.special_tokens
        ids = tuple(ids)
        if ids[: len(before)] == before:
            ids = ids[len(before) :]
        while self.add_eos and ids[-1:] == (self.eos_id,):
            ids = ids[:-1]
        whole = before + ids + after
        if whole:
            return whole
        if self.eos_id is None:
            raise DataError("An empty text has no tokens, and this tokenizer has no EOS to stand for it.")
        return (self.eos_id,)

    def measure_template(self, prefix: str, suffix: str) -> tuple[int, tuple[int, ...]]:
        """How many tokens come before the text, and the tokens that come after it."""
        opening, without, whole = plain_ids(self.tokenizer, [prefix, prefix + "a", prefix + "a" + suffix])
        head = (
            len(self.add_special_tokens(opening)) - len(self.special_tokens.after)
            if opening
            else len(self.special_tokens.before)
        )
        text_end = (
            len(self.add_special_tokens(without))
            - len(self.special_tokens.after)
            - len(without)
            + common_prefix(without, whole)
        )
        ending = self.add_special_tokens(whole)[text_end:]
        if head + len(ending) >= self.max_length:
            raise SettingsError(
                f"model.max_length={self.max_length} leaves no room for text: the prompt and special tokens "
                f"take {head + len(ending)}."
            )
        return head, ending
