"""Synthetic queries that are spans of a document: its headings and sentences."""

import re

import numpy as np

# A full stop between a short word and a lowercase letter is an abbreviation, and does not end the sentence.
SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^a-z])|(?<=\w{3}[\w ][.!?])\s+|(?<=[。！？])|\n\s*\n|\n(?=\s*[-*#|\d])")  # noqa: RUF001
MARKUP = re.compile(r"^[\s#>*|-]+|[`*|]|\]\([^)]*\)|\[")
MIN_BYTES, MAX_BYTES = 20, 240  # Unlike a character, a byte says about as much in every script.


def spans(text: str, count: int, rng: np.random.Generator) -> list[str]:
    """Up to `count` of the text's headings and sentences, in random order."""
    sentences = (" ".join(MARKUP.sub(" ", sentence).split()) for sentence in SENTENCE_END.split(text))
    queries = list(dict.fromkeys(map(truncate_query, filter(_is_prose, sentences))))
    if len(queries) == 1 and len(words := queries[0].split()) > 3:  # Take half, or the query would be the document.
        start = int(rng.integers(len(words) // 2 + 1))
        return [" ".join(words[start : start + (len(words) + 1) // 2])]
    return [queries[i] for i in rng.permutation(len(queries))[:count]]


def truncate_query(text: str) -> str:
    start = text.encode(errors="replace")[:MAX_BYTES].decode(errors="ignore")
    return text if len(start) == len(text) else start.rpartition(" ")[0] or start


def _is_prose(text: str) -> bool:
    return len(text.encode(errors="replace")) >= MIN_BYTES and 2 * sum(map(str.isalpha, text)) > len(text)
