"""Queries that are cut from a document itself."""

import re

import numpy as np

# Before a small letter, a full stop after a short word is taken for an abbreviation's.
SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^a-z])|(?<=\w{3}[\w ][.!?])\s+|(?<=[。！？])|\n\s*\n|\n(?=\s*[-*#|\d])")  # noqa: RUF001
MARKUP = re.compile(r"^[\s#>*|-]+|[`*|]|\]\([^)]*\)|\[")
SHORTEST, LONGEST = 20, 240  # In bytes, which count about alike in any script.


def spans(text: str, count: int, random: np.random.Generator) -> list[str]:
    """Up to `count` of its headings and sentences."""
    sentences = (" ".join(MARKUP.sub(" ", own).split()) for own in SENTENCE_END.split(text))
    found = list(dict.fromkeys(map(shortened, filter(_is_prose, sentences))))
    if len(found) == 1 and len(words := found[0].split()) > 3:  # The whole text would be no query for itself.
        start = int(random.integers(len(words) // 2 + 1))
        return [" ".join(words[start : start + (len(words) + 1) // 2])]
    return [found[i] for i in random.permutation(len(found))[:count]]


def shortened(text: str) -> str:
    start = text.encode(errors="replace")[:LONGEST].decode(errors="ignore")
    return text if len(start) == len(text) else start.rpartition(" ")[0] or start


def _is_prose(text: str) -> bool:
    return len(text.encode(errors="replace")) >= SHORTEST and 2 * sum(map(str.isalpha, text)) > len(text)
