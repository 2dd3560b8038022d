"""Keeps text that spells a control token, such as "<|im_end|>", from being tokenized as that token.

`escape` puts a character inside each such spelling. `ControlTokens.encode` splits the text there and drops it.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Any

from regraft.inputs.tokenizer import Ids, plain_ids

ESCAPE = "\u2e3f"  # Printable, since templates write some values through Python's repr.


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def escape(value: Any, tokens: re.Pattern[str]) -> Any:
    """Escape `tokens` in a string, or in every string of a JSON value."""
    if isinstance(value, str):
        return tokens.sub(lambda token: token[0][0] + ESCAPE + token[0][1:], value)
    if isinstance(value, dict):
        return {escape(key, tokens): escape(child, tokens) for key, child in value.items()}
    return [escape(child, tokens) for child in value] if isinstance(value, list | tuple) else value


class ControlTokens:
    """The tokenizer's special tokens, and the added tokens that the chat template writes."""

    def __init__(self, tokenizer: Any, template: str, as_target: bool = False) -> None:
        self.tokenizer, self._as_target, added = tokenizer, as_target, tokenizer.added_tokens_decoder
        self.ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in added.items()
            if (token.special or token.content in template) and len(token.content.strip()) > 1
        }
        self.pattern = pattern_of(self.ids)
        # No merge crosses one of these tokens, so the pieces between them are tokenized apart, and cached.
        self._boundary = pattern_of(t for t, i in self.ids.items() if not (added[i].lstrip or added[i].single_word))
        self._encode_cached = lru_cache(4096)(self._encode_piece)

    def encode(self, text: str) -> Ids:
        starts = [0, *(token.start() for token in self._boundary.finditer(text)), len(text)]
        return tuple(i for start, end in pairwise(starts) if start < end for i in self._encode_cached(text[start:end]))

    def encode_continuation(self, text: str) -> Ids:
        """Like `encode`, for a text that follows other text."""
        boundary = self._boundary.search(text)
        end = boundary.start() if boundary else len(text)
        return self._encode_mid_text(self._split_at_escapes(text[:end])) + self.encode(text[end:])

    def _encode_piece(self, text: str) -> Ids:
        first, *rest = self._split_at_escapes(text)
        return (*plain_ids(self.tokenizer, [first], self._as_target)[0], *self._encode_mid_text(rest))

    def _encode_mid_text(self, fragments: list[str]) -> Ids:
        """The fragments' ids, concatenated, without the space that SentencePiece adds at the start of a text."""
        ids: list[int] = []
        for text in fragments:
            newline, after_newline, alone = plain_ids(self.tokenizer, ["\n", "\n" + text, text], self._as_target)
            ids += after_newline[len(newline) :] if after_newline[: len(newline)] == newline else alone
        return tuple(ids)

    def _split_at_escapes(self, text: str) -> list[str]:
        """Split at each ESCAPE inside a control token. Any other was written by the user, and stays."""
        first, *rest = text.split(ESCAPE)
        fragments = [first]
        for fragment in rest:
            if self.pattern.match(fragments[-1][-1:] + fragment[:200]):
                fragments.append(fragment)
            else:
                fragments[-1] += ESCAPE + fragment
        return fragments
