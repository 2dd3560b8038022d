"""Keeps text from becoming control tokens. A mark is put inside each spelling of one, and tokenizing breaks there."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Any

from regraft.inputs.tokenizer import plain_ids

MARK = "\u2e3f"  # Printable, since templates write some values through Python's repr.
Ids = tuple[int, ...]


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def shield(value: Any, tokens: re.Pattern[str]) -> Any:
    """A text, or all the texts in JSON values."""
    if isinstance(value, str):
        return tokens.sub(lambda token: token[0][0] + MARK + token[0][1:], value)
    if isinstance(value, dict):
        return {shield(key, tokens): shield(own, tokens) for key, own in value.items()}
    return [shield(own, tokens) for own in value] if isinstance(value, list | tuple) else value


class ControlTokens:
    def __init__(self, tokenizer: Any, template: str) -> None:
        """They are the special tokens, and the added ones that the template writes."""
        self.tokenizer, added = tokenizer, tokenizer.added_tokens_decoder
        self.ids: dict[str, int] = {
            token.content: number
            for number, token in added.items()
            if (token.special or token.content in template) and len(token.content.strip()) > 1
        }
        self.pattern = pattern_of(self.ids)
        # No token reaches across one of these, so a text may be tokenized piece by piece, and turns only once.
        self._piece = pattern_of(text for text, i in self.ids.items() if not (added[i].lstrip or added[i].single_word))
        self._encode_piece = lru_cache(4096)(self._encode_piece_anew)

    def encode(self, text: str) -> Ids:
        starts = [0, *(token.start() for token in self._piece.finditer(text)), len(text)]
        return tuple(i for start, end in pairwise(starts) if start < end for i in self._encode_piece(text[start:end]))

    def encode_after(self, text: str) -> Ids:
        """As what follows other text: without the space that SentencePiece puts at a start."""
        [line, whole, alone] = plain_ids(self.tokenizer, ["\n", "\n" + text, text])
        return tuple(whole[len(line) :] if whole[: len(line)] == line else alone)

    def continuation(self, text: str) -> Ids:
        """`encode`, for what follows other text."""
        first = self._piece.search(text)
        head, rest = (text[: first.start()], text[first.start() :]) if first else (text, "")
        return tuple(i for part in self._parts(head) for i in self.encode_after(part)) + self.encode(rest)

    def _encode_piece_anew(self, text: str) -> Ids:
        first, *others = self._parts(text)
        return (*plain_ids(self.tokenizer, [first])[0], *(i for part in others for i in self.encode_after(part)))

    def _parts(self, text: str) -> list[str]:
        """Split at our marks. A mark that is the user's own, in no token's spelling, stays."""
        parts = text.split(MARK)
        kept = parts[:1]
        for part in parts[1:]:
            ours = self.pattern.match(kept[-1][-1:] + part[:200])
            kept[-1:] = [kept[-1], part] if ours else [kept[-1] + MARK + part]
        return kept
