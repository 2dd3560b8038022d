"""Cuts a text into passages: at Markdown headings, or else at paragraphs, lines, sentences or words."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from regraft.data.settings import FileSettings

PASSAGE_BYTES = 1000  # About 220 tokens, in any script.
SHORT = 8  # A piece of under an eighth of a passage, as a heading is, joins the next.
MAX_CHARACTERS_PER_TOKEN = 12  # A longer text is taken not to fit, which saves tokenizing it.
WINDOW_PASSAGES = 64


def cut_passages(text: str, is_markdown: bool, settings: FileSettings) -> list[str]:
    """The passages of `text`, none of which is over any of the `token_limits` of `settings`."""
    limits = [load_limit() for load_limit in settings.token_limits]
    if limits and limits[0].preferred and not settings.passage_length:
        passages = _by_tokens(text, is_markdown, limits[0].count, limits[0].preferred)
        del limits[0]
    else:
        passages = _by_bytes(text, is_markdown, settings.passage_length or PASSAGE_BYTES)
    for count, most, _ in limits:
        passages = [piece for passage in passages for piece in _by_tokens(passage, is_markdown, count, most)]
    return passages


def _by_bytes(text: str, is_markdown: bool, size: int) -> list[str]:
    characters = max(size * len(text) // max(len(text.encode()), 1), 1)
    chunks = _chunks(_splitter_type(is_markdown)(characters), text, characters)
    return _join_short(chunks, len, characters // SHORT, 2 * characters + 2)


def _by_tokens(text: str, is_markdown: bool, count: Callable[[str], int], most: int) -> list[str]:
    longest = most * MAX_CHARACTERS_PER_TOKEN

    @lru_cache
    def size(piece: str) -> int:
        return len(piece) if len(piece) > longest else count(piece)

    if size(whole := text.strip()) <= most:
        return [whole] if whole else []
    short = most // (SHORT + 1)  # The splitter leaves room for a short piece.
    splitter = _splitter_type(is_markdown).from_callback(size, most - short)
    return _join_short(_chunks(splitter, text, longest // 3), size, short, most)


def _splitter_type(is_markdown: bool) -> Any:
    from semantic_text_splitter import MarkdownSplitter, TextSplitter

    return MarkdownSplitter if is_markdown else TextSplitter


def _chunks(splitter: Any, text: str, passage_characters: int) -> Iterator[str]:
    """The splitter's chunks. It sees a window at a time, since its time grows with the square of a paragraph."""
    start, window = 0, WINDOW_PASSAGES * max(passage_characters, 100)
    while start < len(text):
        chunks, step = splitter.chunk_indices(text[start : start + window]), window
        if start + window < len(text) and chunks and chunks[-1][0]:
            step = chunks.pop()[0]  # The window may have cut it, so the next one starts with it.
        yield from (chunk for _, chunk in chunks)
        start += step


def _join_short(chunks: Iterator[str], size: Callable[[str], int], short: int, most: int) -> list[str]:
    passages: list[str] = []
    for chunk in chunks:
        if passages and size(passages[-1]) < short and size(joined := f"{passages[-1]}\n\n{chunk}") <= most:
            passages[-1] = joined
        else:
            passages.append(chunk)
    return passages
