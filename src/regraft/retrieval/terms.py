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

VERSION = 2  # Indexes store terms. Raise this whenever a text's terms change, and migrate those that are stored.

# Snowball's stemmers, by the detector's codes.
LANGUAGES = {
    "ar": "arabic", "ca": "catalan", "cs": "czech", "da": "danish", "de": "german", "el": "greek", "en": "english",
    "eo": "esperanto", "es": "spanish", "et": "estonian", "eu": "basque", "fa": "persian", "fi": "finnish",
    "fr": "french", "ga": "irish", "hi": "hindi", "hu": "hungarian", "hy": "armenian", "id": "indonesian",
    "it": "italian", "lt": "lithuanian", "ne": "nepali", "nl": "dutch", "nn": "norwegian", "no": "norwegian",
    "pl": "polish", "pt": "portuguese", "ro": "romanian", "ru": "russian", "sr": "serbian", "sv": "swedish",
    "ta": "tamil", "tr": "turkish",
}  # fmt: skip
# The stemmers of each script. The first takes the script's words in a passage of any other language.
SCRIPTS = {
    "ARABIC": ["arabic", "persian"], "ARMENIAN": ["armenian"], "CYRILLIC": ["russian", "serbian"],
    "DEVANAGARI": ["hindi", "nepali"], "GREEK": ["greek"], "TAMIL": ["tamil"], "HEBREW": ["trigrams", "yiddish"],
}  # fmt: skip
NOT_LATIN = {language for languages in SCRIPTS.values() for language in languages} - {"serbian"}
MIN_CONFIDENCE = 0.3  # Below it the detector guesses, and a passage is taken for English.
DETECTED_CHARACTERS = 600
STOP_WORD_SHARE = 0.9  # A query loses a word that is a stop word in the languages of this share of the passages.
RARE_SHARE = 0.02  # Of the passages.
RULED_OUT = 0.01  # A language's probability for a query, over that of the corpus's likeliest language.

LETTER = r"[\p{L}\p{M}\p{N}]"
# Scripts without spaces between words (`SA` is Thai, Lao, Khmer, Burmese and their kin), and Korean, for its particles.
UNSPACED = rf"[[\p{{scx=Han}}\p{{scx=Hiragana}}\p{{scx=Katakana}}\p{{Hangul}}\p{{Line_Break=SA}}]&&{LETTER}]"
# A run of those, or else a word and any label that follows it, as in "type 1" and "vitamin A".
WORD = regex.compile(
    rf"({UNSPACED}+)|([{LETTER}--{UNSPACED}]+(?:(?<=\d)\.\d+)*)(?=\s([A-Za-z0-9])(?![\w'\u2019-]|\.\d)|)", regex.V1
)
CHARACTER = regex.compile(r".\p{M}*")
# Soft hyphens, joiners and the like; the Arabic tatweel; and the vowel points that Arabic and Hebrew mostly leave out.
IGNORED = regex.compile(r"[\p{Default_Ignorable_Code_Point}\u0640[\p{Mn}&&[\u0590-\u06ff]]]", regex.V1)
DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
OTHER_DIGIT = regex.compile(r"[^\D0-9]")


def check_language(language: str | None) -> None:
    if language is not None and language not in (known := ["none", *import_cleanly("Stemmer").algorithms()]):
        raise SettingsError(f"language must be one of: {', '.join(known)}.")


def document_terms(text: str, language: str | None) -> tuple[str, list[str]]:
    """A passage's language and its terms. Unless it is given, that is detected, and is `other` if it has no stemmer."""
    text = _normalize(text)
    language = language or _detect(text)
    terms: list[str] = []
    for unspaced, word, label in WORD.findall(text):
        # A small "a" is the article. In a query it may also be a label, typed in haste.
        terms += _ngrams(unspaced) if unspaced else _word_terms(word, label.replace("a", ""), language)
    return language, terms


def query_terms(text: str, languages: Mapping[str, int]) -> list[str]:
    """A query's terms, for a corpus with this many passages in each language."""
    text = _normalize(text)
    plausible = _plausible_languages(text, languages)
    words = WORD.findall(text)
    content_words = [match for match in words if not _is_stop_word(match[1], languages)]
    terms: list[str] = []
    for unspaced, word, label in content_words or words:  # A query such as "IT" has nothing else.
        if unspaced:
            terms += _ngrams(unspaced)
        else:
            # A word with an accent may be quoted from another language than the query's.
            candidates = plausible if word.isascii() else languages
            terms += sorted({term for language in candidates for term in _word_terms(word, label, language)})
    return terms


def _normalize(text: str) -> str:
    if text.isascii():
        return text
    text = unicodedata.normalize("NFKC", text.replace("™", " "))  # That sign would become two letters of its word.
    return str(OTHER_DIGIT.sub(lambda digit: str(unicodedata.digit(digit[0], 0)), IGNORED.sub("", text)))


def _detect(text: str) -> str:
    code, confidence = _detector().classify(text[:DETECTED_CHARACTERS])
    return LANGUAGES.get(code, "other") if confidence >= MIN_CONFIDENCE else "english"


def _plausible_languages(query: str, languages: Mapping[str, int]) -> list[str]:
    """The corpus's languages, less the rare ones that the query is clearly not in.

    Their stems would match other words of the common languages, and favour the few passages that have them.
    """
    fewest = RARE_SHARE * sum(languages.values())
    rare = {language for language, count in languages.items() if count < fewest} - {"english", "other"}
    if not rare:
        return list(languages)
    ranked = _detector().rank(query[:DETECTED_CHARACTERS])
    odds = {LANGUAGES.get(code, "other"): probability for code, probability in reversed(ranked)}
    least = RULED_OUT * max(odds.get(language, 0) for language in languages)
    return [language for language in languages if language not in rare or odds.get(language, 1) >= least]


def _ngrams(run: str) -> list[str]:
    characters = CHARACTER.findall(run)
    return [*characters, *map("".join, pairwise(characters))]


@lru_cache(1 << 16)
def _word_terms(word: str, label: str, language: str) -> tuple[str, ...]:
    algorithm = _algorithm(word, language)
    if algorithm == "turkish":
        word = word.replace("I", DOTLESS_I)
    word = word.casefold().replace("i\N{COMBINING DOT ABOVE}", "i")
    if algorithm == "trigrams":
        return tuple(f"_{word}_"[start : start + 3] for start in range(len(word)))
    stem = word if algorithm == "none" else _stemmer(algorithm).stemWord(word) or word
    stem = stem.replace(DOTLESS_I, "i")  # So that capitals match in Turkish that was not detected.
    return (stem, f"{stem}_{label.lower()}") if label else (stem,)


@lru_cache(1 << 16)
def _algorithm(word: str, language: str) -> str:
    """The stemmer for this word in a passage of this language, or `trigrams` if its script has none."""
    if language == "none":
        return language
    script = unicodedata.name(next(filter(str.isalpha, word), "a"), "").partition(" ")[0]
    if script == "LATIN":
        return "english" if language == "other" or language in NOT_LATIN else language
    algorithms = SCRIPTS.get(script, ["trigrams"])
    return language if language in algorithms else algorithms[0]


def _is_stop_word(word: str, languages: Mapping[str, int]) -> bool:
    folded = word.casefold()
    passages = sum(count for language, count in languages.items() if folded in _stop_words(_algorithm(word, language)))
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
