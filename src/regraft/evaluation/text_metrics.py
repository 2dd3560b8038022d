"""Metrics of a written text against its reference. Each is a ratio of sums over the rows, so it can be bootstrapped."""

import re
import unicodedata
from collections.abc import Callable
from typing import Annotated, Any

import jiwer
from pydantic import AfterValidator, BeforeValidator

from regraft.core.settings import comma_separated
from regraft.data.media.pieces import UNSPACED

Ratio = tuple[float, float]  # What one row adds to the numerator, and to the denominator.
# Punctuation that is part of a word or a number: don't, 3.5, 10:30, -4, 50%.
MEANINGFUL = re.compile(r"(?<=\w)'(?=\w)|(?<=\d)[.,:/](?=\d)|(?<!\w)-(?=\d)|[%&@#]")


def as_spoken(text: str) -> str:
    """A text without what cannot be heard: its case, its punctuation, and the forms of its characters."""
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    kept = {match.start() for match in MEANINGFUL.finditer(text)}
    return "".join(" " if unicodedata.category(c)[0] == "P" and i not in kept else c for i, c in enumerate(text))


def word_errors(reference: str, text: str) -> Ratio:
    """In a script without spaces, each character counts as a word."""
    reference, text = (" ".join(re.sub(f"[{UNSPACED}]", r" \g<0> ", side).split()) for side in (reference, text))
    return _edits(jiwer.process_words(reference, text))


def character_errors(reference: str, text: str) -> Ratio:
    return _edits(jiwer.process_characters(reference, text))


TEXT_METRICS: dict[str, Callable[[str, str], Ratio]] = {
    "exact_match": lambda reference, text: (reference == text, 1),
    "wer": word_errors,
    "cer": character_errors,
}


def score_text(metric: str, reference: str, text: str, is_spoken: bool) -> Ratio:
    """Any run of white space counts as one space."""
    reference, text = (" ".join((as_spoken(side) if is_spoken else side).split()) for side in (reference, text))
    return TEXT_METRICS[metric](reference, text)


def _edits(alignment: Any) -> Ratio:
    errors = alignment.substitutions + alignment.deletions
    return errors + alignment.insertions, errors + alignment.hits


def _check_names(names: list[str]) -> list[str]:
    if unknown := [name for name in names if name not in TEXT_METRICS]:
        raise ValueError(f"{unknown[0]!r} is not one of {', '.join(TEXT_METRICS)}.")
    return list(dict.fromkeys(names))


MetricNames = Annotated[list[str], BeforeValidator(comma_separated), AfterValidator(_check_names)]
