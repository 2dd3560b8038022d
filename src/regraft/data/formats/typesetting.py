"""Undoes what typesetting does to words, so that they are found by their ordinary spelling."""

import re
import unicodedata
from collections import Counter
from itertools import pairwise

# Ligatures, the positional forms of Arabic letters, and the radicals that some PDFs give for Chinese characters.
GLYPH_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefc\u2f00-\u2fd5]+")
SOFT_HYPHEN = re.compile("\xad(?: *\n)?")
WORD = re.compile(r"\w+(?:-\w+)*")
BROKEN_WORD = re.compile(r"(?<![\w-])(\w[\w-]*)- *\n *(\w[\w-]*)")
NO_EXPONENT = re.compile(r"st|nd|rd|th|e|er|re|ème|TM|[®™*†‡]*|\[.*\]")  # As in 1st, and the marks of notes.


def ordinary_spelling(text: str) -> str:
    text = GLYPH_FORMS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    return re.sub("[\u2010\u2011]", "-", SOFT_HYPHEN.sub("", text))


def exponent_mark(raised_text: str) -> str:
    """What to write before a superscript, so that 10 to the 6th does not become 106."""
    return "" if NO_EXPONENT.fullmatch(raised_text.strip()) else "^"


def mend_broken_words(pages: list[str]) -> list[str]:
    """Join the words that are broken at a line's end. The document's other words tell which keep a hyphen."""
    whole = "\n".join(pages).lower()
    words = Counter(WORD.findall(BROKEN_WORD.sub(" ", whole)))
    parts = {part for word in words for part in word.split("-")}
    compounds = Counter(pair for word in words.elements() for pair in pairwise(word.split("-")))
    breaks = [(start.split("-")[-1], end.split("-")[0]) for start, end in BROKEN_WORD.findall(whole)]
    # Many programs never break a word, and end a line with a hyphen only within a compound.
    joined, hyphenated = sum(start + end in parts for start, end in breaks), sum(pair in compounds for pair in breaks)
    breaks_words = joined > hyphenated / 4 or not hyphenated

    def has_hyphen(before: str, after: str) -> bool:
        start, end = before.split("-")[-1], after.split("-")[0]
        pair = start.lower(), end.lower()
        if compounds[pair] or "".join(pair) in parts:
            return compounds[pair] > words["".join(pair)]
        if not (breaks_words and len(start) > 1 and (start + end).isalpha()) or end[0].isupper() != start.isupper():
            return True
        is_word = [part in parts for part in pair]
        return "-" in before + after or (len(start) > 2 and is_word[1] and (is_word[0] or len(end) > 4))

    def mend(match: re.Match[str]) -> str:
        return ("-" if has_hyphen(match[1], match[2]) else "").join(match.groups())

    return [BROKEN_WORD.sub(mend, page) for page in pages]
