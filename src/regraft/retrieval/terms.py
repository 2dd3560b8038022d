"""The terms that BM25 counts, in any script, and in a corpus of several languages.

A passage's words are stemmed in its own language, and a query's in each language of the corpus. Passages keep their
stop words, so that one which slips into a query is as common in the index as it is in the text, and weighs little.
"""

import unicodedata
from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import regex

from regraft.core.errors import SettingsError, import_cleanly

VERSION = 1  # Indexes store terms. Raise this whenever a text's terms change.

# Snowball's stemmers, by the detector's codes.
LANGUAGES = {
    "ar": "arabic", "ca": "catalan", "cs": "czech", "da": "danish", "de": "german", "el": "greek", "en": "english",
    "eo": "esperanto", "es": "spanish", "et": "estonian", "eu": "basque", "fa": "persian", "fi": "finnish",
    "fr": "french", "ga": "irish", "hi": "hindi", "hu": "hungarian", "hy": "armenian", "id": "indonesian",
    "it": "italian", "lt": "lithuanian", "ne": "nepali", "nl": "dutch", "nn": "norwegian", "no": "norwegian",
    "pl": "polish", "pt": "portuguese", "ro": "romanian", "ru": "russian", "sr": "serbian", "sv": "swedish",
    "ta": "tamil", "tr": "turkish",
}  # fmt: skip
MIN_CONFIDENCE = 0.5
DETECTED_CHARACTERS = 600
STOP_WORD_SHARE = 0.9

UNSPACED = r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Line_Break=SA}]&&\w]"
WORD = regex.compile(rf"({UNSPACED}+)|([\w--{UNSPACED}]+)", regex.V1)
CHARACTER = regex.compile(r".\p{M}*")
IGNORED = regex.compile(r"\p{Default_Ignorable_Code_Point}")


def check_language(language: str | None) -> None:
    if language is not None and language not in (known := ["none", *import_cleanly("Stemmer").algorithms()]):
        raise SettingsError(f"language must be one of: {', '.join(known)}.")


def document_terms(text: str, language: str | None) -> tuple[str, list[str]]:
    """A passage's language, which is detected unless it is given, and its terms."""
    text = _normalize(text)
    language = language or _detect(text)
    terms = []
    for unspaced, word in WORD.findall(text):
        terms += _ngrams(unspaced) if unspaced else [_term(word, language)]
    return language, terms


def query_terms(text: str, languages: Mapping[str, int]) -> list[str]:
    """A query's terms, for a corpus with this many passages in each language."""
    terms = []
    for unspaced, word in WORD.findall(_normalize(text)):
        if unspaced:
            terms += _ngrams(unspaced)
        elif not _is_stop_word(word, languages):
            terms += sorted({_term(word, language) for language, count in languages.items() if count})
    return terms


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", IGNORED.sub("", text))


def _detect(text: str) -> str:
    code, confidence = _detector().classify(text[:DETECTED_CHARACTERS])
    return LANGUAGES.get(code, "english") if confidence >= MIN_CONFIDENCE else "english"


def _ngrams(run: str) -> list[str]:
    characters = CHARACTER.findall(run)
    return [*characters, *map("".join, pairwise(characters))]


@lru_cache(1 << 16)
def _term(word: str, language: str) -> str:
    word = word.casefold()
    return word if language == "none" else _stemmer(language).stemWord(word) or word


def _is_stop_word(word: str, languages: Mapping[str, int]) -> bool:
    word = word.casefold()
    passages = sum(count for language, count in languages.items() if word in _stop_words(language))
    return passages > STOP_WORD_SHARE * sum(languages.values())


@cache
def _detector() -> Any:
    langid = import_cleanly("py3langid.langid")
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)


@cache
def _stemmer(language: str) -> Any:
    return import_cleanly("Stemmer").Stemmer(language, 0)  # Its own cache is not safe among threads.


@cache
def _stop_words(language: str) -> frozenset[str]:
    name = "EN" if language == "english" else language.upper()
    return frozenset(getattr(import_cleanly("bm25s.stopwords"), f"STOPWORDS_{name}", ()))
