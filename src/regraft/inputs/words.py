"""Tokenizes texts for tagging: finds each word's tokens, and cuts a long text into overlapping windows."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import regex

from regraft.core.errors import ModelError
from regraft.core.tokens import Tokens
from regraft.data.shapes.entities import TaggedText
from regraft.inputs.text import TextEncoder

# A letter or a digit of a script that puts spaces between its words.
LETTER = r"[[\p{L}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]]"
WITHIN_WORD = regex.compile(rf"(?V1)(?<={LETTER}\p{{M}}*){LETTER}|\p{{M}}")
SURROGATE = regex.compile("[\ud800-\udfff]")


class Word(NamedTuple):
    """What gets one tag. Its characters are `start` to `end`, and its tokens `first` to `stop`."""

    start: int
    end: int
    first: int
    stop: int


class TokenizedText(NamedTuple):
    ids: list[int]  # Without special tokens.
    words: list[Word]  # Those that have a token.


class WordEncoder(TextEncoder):
    def __init__(self, tokenizer: Any, max_length: int, repeats: bool) -> None:
        """With `repeats`, a window holds its text twice and the second is read, so a causal model sees all of it."""
        if not tokenizer.is_fast:
            raise ModelError(
                f"A {type(tokenizer).__name__} does not say where its tokens lie in a text, so it cannot tag."
            )
        super().__init__(tokenizer, max_length, add_eos=False)
        self.measure_template("", "")  # Refuses a limit that leaves no room for text.
        self.repeats = repeats
        self.subword_prefix: str | None = getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)

    def tokenize(self, texts: Sequence[TaggedText], subwords: bool) -> list[TokenizedText]:
        """A text's words are its row's own. Without any they are found here, or with `subwords` are its tokens."""
        if not texts:
            return []
        # A lone surrogate (half an emoji) is valid in JSON, but tokenizers refuse it.
        strings = [SURROGATE.sub("\ufffd", row.text) for row in texts]
        encodings = self.tokenizer(strings, add_special_tokens=False, verbose=False).encodings
        tokenized = []
        for row, encoding in zip(texts, encodings, strict=True):
            pieces = _pieces(row.text, encoding.offsets)
            if row.words is not None:
                pieces = _given_words(row.words, pieces)
            elif not subwords:
                pieces = self._join_subwords(row.text, encoding.tokens, pieces)
            tokenized.append(TokenizedText(encoding.ids, pieces))
        return tokenized

    def windows(self, ids: Sequence[int]) -> list[Tokens]:
        """Windows that overlap by a quarter. Each token is in the `reads` of one: that which has more around it."""
        before, after = self.special_tokens
        size = max(1, (self.max_length - len(before) - len(after)) // (1 + self.repeats))
        last_start = max(0, len(ids) - size)
        starts = [*range(0, last_start, size - size // 4), last_start] if ids else []
        windows, done = [], 0
        for start, following in zip(starts, [*starts[1:], None], strict=False):
            part = tuple(ids[start : start + size])
            stop = len(ids) if following is None else (following + start + size) // 2
            context = before + part if self.repeats else before
            reads = range(len(context) + done - start, len(context) + stop - start)
            windows.append(Tokens(context + part + after, reads=tuple(reads)))
            done = stop
        return windows

    def _join_subwords(self, text: str, tokens: Sequence[str], pieces: list[Word]) -> list[Word]:
        words: list[Word] = []
        for piece in pieces:
            if self.subword_prefix:
                is_later = tokens[piece.first].startswith(self.subword_prefix)
            else:
                is_later = bool(WITHIN_WORD.match(text, piece.start))
            words.append(words.pop()._replace(end=piece.end, stop=piece.stop) if words and is_later else piece)
        return words


def _pieces(text: str, offsets: Sequence[tuple[int, int]]) -> list[Word]:
    """The tokens without their white space. Those that share a character, as its bytes do, are one piece."""
    pieces: list[Word] = []
    for index, (start, end) in enumerate(offsets):
        if characters := text[start:end].strip():
            start = text.index(characters, start)
            piece = Word(start, start + len(characters), index, index + 1)
            if pieces and start < pieces[-1].end:
                piece = pieces.pop()._replace(end=piece.end, stop=piece.stop)
            pieces.append(piece)
    return pieces


def _given_words(ranges: Sequence[Sequence[int]], pieces: list[Word]) -> list[Word]:
    found = ((start, end, overlapping(pieces, start, end)) for start, end in ranges if start < end)
    return [Word(start, end, pieces[own[0]].first, pieces[own[-1]].stop) for start, end, own in found if own]


def overlapping(words: Sequence[Word], start: int, end: int) -> range:
    """The indices of the words that have a character from `start` to `end`."""
    first = bisect_right(words, start, key=lambda word: word.end)
    return range(first, bisect_right(words, end - 1, key=lambda word: word.start))
