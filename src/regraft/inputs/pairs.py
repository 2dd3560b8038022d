"""A query and a document, as one sequence for a cross-encoder."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain

from regraft.core.tokens import Tokens
from regraft.inputs.text import TextEncoder
from regraft.inputs.tokenizer import plain_ids

DECODER_TEMPLATE = "Query: {query}\nDocument: {document}\nRelevance:"


def split_template(template: str) -> list[str]:
    """What comes before the query, between the two, and after the document."""
    parts = re.split(r"(\{query\}|\{document\})", template)
    if parts[1::2] != ["{query}", "{document}"]:
        raise ValueError("a template holds {query} once, and then {document} once.")
    return parts[::2]


def encode_pairs(encoder: TextEncoder, pairs: Sequence[tuple[str, str]], template: str) -> list[Tokens]:
    """With no template, the tokenizer's own pair encoding. Either way, the longer side is cut first."""
    return _by_template(encoder, pairs, template) if template else _by_tokenizer(encoder, pairs)


def _ids_of(encoder: TextEncoder, texts: Iterable[str]) -> dict[str, list[int]]:
    """Each distinct text is tokenized once, so a query costs the same however many documents it has."""
    distinct = list(dict.fromkeys(texts))
    return dict(zip(distinct, plain_ids(encoder.tokenizer, list(map(encoder.abridge, distinct))), strict=True))


def _by_tokenizer(encoder: TextEncoder, pairs: Sequence[tuple[str, str]]) -> list[Tokens]:
    tokenizer, ids = encoder.tokenizer, _ids_of(encoder, chain(("a", "b"), *pairs))
    # What the tokenizer puts around the two texts, and the segment of each part.
    trial = tokenizer("a", "b")
    frame, kinds = list(trial["input_ids"]), list(trial.get("token_type_ids") or ())
    if encoder.add_eos and encoder.eos_id is not None and frame[-1] != encoder.eos_id:
        frame, kinds = [*frame, encoder.eos_id], kinds + kinds[-1:]
    first = next(at for at in range(len(frame)) if frame[at:][: len(ids["a"])] == ids["a"])
    between = first + len(ids["a"])
    second = next(at for at in range(between, len(frame)) if frame[at:][: len(ids["b"])] == ids["b"])
    after = second + len(ids["b"])
    room = max(encoder.max_length - len(frame) + len(ids["a"]) + len(ids["b"]), 0)

    def kept(text: str, count: int) -> list[int]:
        return ids[text][len(ids[text]) - count :] if tokenizer.truncation_side == "left" else ids[text][:count]

    def encode(query: str, document: str) -> Tokens:
        sizes = len(ids[query]), len(ids[document])
        shorter = min(*sizes, room // 2)
        longer = min(max(sizes), room - shorter)
        asked, found = (longer, shorter) if sizes[0] > sizes[1] else (shorter, longer)
        whole = (*frame[:first], *kept(query, asked), *frame[between:second], *kept(document, found), *frame[after:])
        segments = kinds and (
            *kinds[:first],
            *[kinds[first]] * asked,
            *kinds[between:second],
            *[kinds[second]] * found,
            *kinds[after:],
        )
        return Tokens(whole or encoder.add_special_tokens(()), tuple(segments) or None, truncated=sum(sizes) > room)

    return [encode(*pair) for pair in pairs]


def _by_template(encoder: TextEncoder, pairs: Sequence[tuple[str, str]], template: str) -> list[Tokens]:
    tokenizer, queries = encoder.tokenizer, _ids_of(encoder, (query for query, _ in pairs))
    before, between, after = split_template(template)
    head, ending = encoder.measure_template(before + between, after)
    room = encoder.max_length - head - len(ending)

    @cache
    def shortened(query: str, count: int) -> str:
        return query if len(queries[query]) <= count else str(tokenizer.decode(queries[query][:count]))

    # Tokens can merge across the template's words, so each pair is tokenized as one text, of what can be kept.
    texts = [(shortened(query, encoder.max_length + 1), encoder.abridge(document)) for query, document in pairs]
    filled = plain_ids(tokenizer, [before + query + between + document + after for query, document in texts])
    encoded = []
    for (query, _), (_, document), ids in zip(pairs, texts, filled, strict=True):
        whole = encoder.add_special_tokens(ids)
        cut = len(whole) > encoder.max_length
        if cut and len(queries[query]) > room // 2:
            query = shortened(query, max(room // 2, room - len(plain_ids(tokenizer, [document])[0])))
            whole = encoder.add_special_tokens(plain_ids(tokenizer, [before + query + between + document + after])[0])
        if cut:
            whole = whole[: min(len(whole), encoder.max_length) - len(ending)] + ending
        encoded.append(Tokens(whole, truncated=cut))
    return encoded
