"""Finds the rows that are twins: copies, and rows that share a prompt, a text or a pair of texts.

An example's first field is its prompt or query, and its second is its answer, its positives or its pair's other text.
Texts are compared without regard to case, spacing and the punctuation around words.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.core.tokens import common_prefix
from regraft.data.chats import looks_like_chat
from regraft.data.store import text_hash

PROMPT_COLUMNS = ("prompt", "query", "question", "instruction", "messages", "text", "text1")  # In a user's own task.
ID_COLUMN = re.compile(r"(.*_)?(id|idx|index|uid|uuid)", re.IGNORECASE)
# A text that more prompts than this share is a label or a stock reply. New rows will have it too, so it links nothing.
MOST_PROMPTS_FOR_A_PHRASE, MOST_PROMPTS_FOR_A_PASSAGE = 4, 32
PASSAGE_CHARACTERS = 60
PUNCTUATION = ".,;:!?\"'\u2018\u2019\u201c\u201d\u3002"

Groups = NDArray[np.int64]  # For each row, a number that it shares with its twins.


def prompt_keys(row: Any) -> list[int]:
    """Equal for copies, for rows with the same prompt, and for a pair and its reverse."""
    prompt, answers = _fields(row)
    if prompt:
        pair = [" \0 ".join(sorted([prompt, answers[0]]))] if answers else []
        return [text_hash(text) for text in (prompt, *pair)]
    # Whole texts. The two sides of a preference begin with their prompt.
    return [text_hash(text) for text in (*answers, _shared_opening(row)) if text] or [_copy_key(row)]


def groupings(rows: Callable[[], Iterable[Any]]) -> Iterator[Groups]:
    """From the strictest to the loosest: by any shared text, by the prompt, and by being a copy."""
    by_prompt = [prompt_keys(row) for row in rows()]
    texts = [_linking_texts(row) for row in rows()]
    uses = {(keys[0], text) for keys, row_texts in zip(by_prompt, texts, strict=True) for text, _ in row_texts}
    prompt_counts = Counter(text for _, text in uses)
    yield connected(
        [*keys, *(text for text, most in row_texts if prompt_counts[text] <= most)]
        for keys, row_texts in zip(by_prompt, texts, strict=True)
    )
    yield connected(by_prompt)
    yield connected([_copy_key(row)] for row in rows())


def connected(keys_of_rows: Iterable[Iterable[Hashable]]) -> Groups:
    """Rows are in one group if a chain of shared keys joins them. Groups are numbered from 0."""
    parents: list[int] = []
    first_row: dict[Hashable, int] = {}

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for row, keys in enumerate(keys_of_rows):
        parents.append(row)
        for key in keys:
            low, high = sorted((root(first_row.setdefault(key, row)), root(row)))
            parents[high] = low
    return np.unique([root(row) for row in range(len(parents))], return_inverse=True)[1]


def normalize_text(text: str) -> str:
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return " ".join(filter(None, (word.strip(PUNCTUATION) for word in words))) or " ".join(words)


def _fields(row: Any) -> tuple[str, list[str]]:
    """The prompt and the answers, as normalized texts."""
    if isinstance(row, Mapping):
        names = {str(name).lower(): name for name in row}
        return next((_text(row[names[name]]) for name in PROMPT_COLUMNS if name in names), ""), []
    if not (isinstance(row, tuple) and row):
        return "", []
    second: Any = row[1] if len(row) > 1 else None
    if looks_like_chat(row[0]) and looks_like_chat(second):  # A whole chat, which may open with a stock greeting.
        return _text(row[0] + second[:-1]), [_text(second[-1:])]
    answers = second if isinstance(second, list) and not looks_like_chat(second) else [second]
    prompt = _text(row[0])
    if not prompt:
        answers = [*answers, *row[2:3]]
    return prompt, [text for text in map(_text, answers) if text]


def _linking_texts(row: Any) -> list[tuple[int, int]]:
    """The hash of each text that may link this row to another, and the most prompts that may share it."""
    _, texts = _fields(row)
    if isinstance(row, tuple) and row and looks_like_chat(row[0]):  # Cuts of one conversation open alike.
        texts += [_text([message]) for message in row[0] if message["role"] == "user"][:1]
    # A prompt may be made of several columns, such as a question and the passage that it is about.
    cells = (
        [cell for field in row if isinstance(field, Mapping) for cell in field.values()]
        if isinstance(row, tuple)
        else []
    )
    texts += [normalize_text(cell) for cell in cells if isinstance(cell, str) and len(cell) >= PASSAGE_CHARACTERS]
    return [
        (text_hash(text), MOST_PROMPTS_FOR_A_PASSAGE if len(text) >= PASSAGE_CHARACTERS else MOST_PROMPTS_FOR_A_PHRASE)
        for text in texts
    ]


def _shared_opening(row: Any) -> str:
    """What two texts have in common, up to the end of a line or a sentence, after which replies may open alike."""
    if not (isinstance(row, tuple) and len(row) > 2 and isinstance(row[1], str) and isinstance(row[2], str)):
        return ""
    shared = row[1][: common_prefix(row[1], row[2])].strip()
    lines = shared.rpartition("\n")[0]
    sentences = re.match(r"(?s).*[.?!:]", shared)
    return _text(lines or (sentences[0] if sentences else shared))


def _copy_key(row: Any) -> int:
    """The columns that an example carries along count only where it has nothing else, and ids never do."""
    fields = list(row) if isinstance(row, tuple) else [row]
    content = [_text(field) for field in fields if not isinstance(field, Mapping)]
    if not any(content):
        tables = [field for field in fields if isinstance(field, Mapping)]
        cells = [(str(name), cell) for table in tables for name, cell in table.items()]
        content = sorted(repr(cell) for cell in cells if not ID_COLUMN.fullmatch(cell[0])) or [repr(row)]
    return text_hash(" \0 ".join(content))


def _text(value: Any) -> str:
    """A chat is what is said in it, so it equals the same prompt given as a string."""
    if looks_like_chat(value):
        said = [message for message in value if message.get("role") not in ("system", "developer")] or value
        value = " ".join(str(message.get("content") or message.get("tool_calls") or message) for message in said)
    elif isinstance(value, list):
        value = " ".join(map(str, value))
    return normalize_text(value) if isinstance(value, str) else ""
