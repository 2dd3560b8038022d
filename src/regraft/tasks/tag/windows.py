"""Turns texts with spans into windows with a label for each token."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from regraft.core.progress import log
from regraft.core.tokens import Tokens, as_record, from_record
from regraft.data.shapes.entities import Span, TaggedText
from regraft.data.store import Store, chunks
from regraft.data.tags import OUTSIDE
from regraft.inputs.words import TokenizedText, Word, overlapping
from regraft.models.tagger import CHUNK_SIZE, Tagger


def tokenized(model: Tagger, rows: Iterable[TaggedText]) -> Iterator[tuple[TaggedText, TokenizedText]]:
    for chunk in chunks(rows, CHUNK_SIZE):
        yield from zip(chunk, model.tokenize(chunk), strict=True)


def fits_words(span: Span, words: Sequence[Word]) -> bool:
    """Whether it begins and ends where words do."""
    own = overlapping(words, span.start, span.end)
    return bool(own) and words[own[0]].start >= span.start and words[own[-1]].end <= span.end


def without_overlaps(spans: Sequence[Span]) -> list[Span]:
    """A word can have only one tag, so of spans that overlap the longest stays."""
    kept, taken = [], set[int]()
    for span in sorted(spans, key=lambda span: span.start - span.end):
        if taken.isdisjoint(characters := range(span.start, span.end)):
            kept.append(span)
            taken.update(characters)
    return sorted(kept)


def labelled_windows(model: Tagger, rows: Iterable[TaggedText]) -> tuple[Store[Tokens], int]:
    """The windows, and how many rows have none."""
    indices = {name: index for index, name in enumerate(model.labels)}
    misfits, overlaps = list[str](), list[str]()
    empty_rows = 0
    # Other tokenizers do not tell transformers' pipeline where words begin, so it reads all their tokens.
    trains_every_token = model.subwords or not model.encoder.subword_prefix

    def windows() -> Iterator[Tokens]:
        nonlocal empty_rows
        for row, text in tokenized(model, rows):
            spans = without_overlaps(row.spans)
            overlaps.extend(f"{row.text[s.start : s.end]!r:.40} as {s.label}" for s in sorted({*row.spans} - {*spans}))
            misfits.extend(row.text[s.start : s.end] for s in spans if not fits_words(s, text.words))
            firsts = {word.first for word in text.words}
            labelled = enumerate(_token_labels(spans, text, model.scheme.is_plain))
            names = (name if trains_every_token or index in firsts else None for index, name in labelled)
            has_labels = False
            for window in model.encoder.windows(text.ids):
                if pairs := [(p, indices[n]) for p, n in zip(window.reads, names, strict=False) if n in indices]:
                    reads, labels = zip(*pairs, strict=True)
                    has_labels = True
                    yield replace(window, reads=reads, labels=labels)
            empty_rows += not has_labels

    store = Store(map(as_record, windows()), from_record)
    if overlaps:
        message = "%d spans overlap another, such as %s. A word has one tag, so only the longest is trained on."
        log.warning(message, len(overlaps), overlaps[0])
    if misfits:
        unit = "token" if model.subwords else "word"
        log.warning(
            "%d spans do not begin and end with a %s, such as %.40r. Training takes in the whole of any %s they cut.",
            *(len(misfits), unit, misfits[0], unit),
        )
    return store, empty_rows


def _token_labels(spans: Sequence[Span], text: TokenizedText, is_plain: bool) -> list[str]:
    names, done = [OUTSIDE] * len(text.ids), 0
    for start, end, label in spans:
        if own := overlapping(text.words, start, end):
            first, stop = max(done, text.words[own[0]].first), text.words[own[-1]].stop  # A shared word is the first's.
            for index in range(first, stop):
                names[index] = label if is_plain else f"{'B' if index == first else 'I'}-{label}"
            done = stop
    return names
