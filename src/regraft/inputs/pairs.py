"""Tokenizes a query and a document as one sequence, for a cross-encoder."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain

from regraft.core.media import Content
from regraft.core.tokens import Tokens
from regraft.inputs.contents import fill_template
from regraft.inputs.text import TextEncoder
from regraft.inputs.tokenizer import find_ids, plain_ids

DECODER_TEMPLATE = "Query: {query}\nDocument: {document}\nRelevance:"


def split_template(template: str) -> list[str]:
    """What comes before the query, between the two, and after the document."""
    parts = re.split(r"(\{query\}|\{document\})", template)
    if parts[1::2] != ["{query}", "{document}"]:
        raise ValueError("a template holds {query} once, and then {document} once.")
    return parts[::2]


def _ids_by_text(encoder: TextEncoder, texts: Iterable[str]) -> dict[str, list[int]]:
    """Map each distinct text to its ids, so that a query with many documents is tokenized once."""
    distinct = list(dict.fromkeys(texts))
    return dict(zip(distinct, plain_ids(encoder.tokenizer, list(map(encoder.abridge, distinct))), strict=True))


def encode_pairs(encoder: TextEncoder, pairs: Sequence[tuple[Content, Content]], template: str) -> list[Tokens]:
    """Tokenize pairs by the template, or else as the tokenizer does. The longer text is truncated first."""
    text_pairs = [
        (query, document) for query, document in pairs if isinstance(query, str) and isinstance(document, str)
    ]
    texts, parts = iter(_encode_texts(encoder, text_pairs, template)), split_template(template or "{query}{document}")
    return [
        next(texts)
        if all(isinstance(side, str) for side in pair)
        else fill_template(encoder, parts, pair, encoder.max_length)
        for pair in pairs
    ]


def _encode_texts(encoder: TextEncoder, pairs: Sequence[tuple[str, str]], template: str) -> list[Tokens]:
    if template:
        return _encode_with_template(encoder, pairs, template)
    tokenizer, ids_of = encoder.tokenizer, _ids_by_text(encoder, chain(("a", "b"), *pairs))
    # The dummy pair ("a", "b") shows the special tokens and the token types. Real texts are spliced into it.
    dummy = tokenizer("a", "b")
    dummy_ids, dummy_types = list(dummy["input_ids"]), list(dummy.get("token_type_ids") or ())
    if encoder.add_eos and encoder.eos_id is not None and dummy_ids[-1] != encoder.eos_id:
        dummy_ids, dummy_types = [*dummy_ids, encoder.eos_id], dummy_types + dummy_types[-1:]
    a_start = find_ids(ids_of["a"], dummy_ids)
    a_end = a_start + len(ids_of["a"])
    b_start = find_ids(ids_of["b"], dummy_ids, a_end)
    b_end = b_start + len(ids_of["b"])
    budget = max(encoder.max_length - len(dummy_ids) + len(ids_of["a"]) + len(ids_of["b"]), 0)

    def splice(values: list[int], query: list[int], document: list[int]) -> tuple[int, ...]:
        return *values[:a_start], *query, *values[a_end:b_start], *document, *values[b_end:]

    def truncate(ids: list[int], length: int) -> list[int]:
        return ids[len(ids) - length :] if tokenizer.truncation_side == "left" else ids[:length]

    def encode(query: list[int], document: list[int]) -> Tokens:
        lengths = len(query), len(document)
        shorter = min(*lengths, budget // 2)
        longer = min(max(lengths), budget - shorter)
        query_length, document_length = (longer, shorter) if len(query) > len(document) else (shorter, longer)
        ids = splice(dummy_ids, truncate(query, query_length), truncate(document, document_length))
        types = None
        if dummy_types:
            types = splice(dummy_types, [dummy_types[a_start]] * query_length, [dummy_types[b_start]] * document_length)
        return Tokens(ids or encoder.add_special_tokens(()), types or None, truncated=sum(lengths) > budget)

    return [encode(ids_of[query], ids_of[document]) for query, document in pairs]


def _encode_with_template(encoder: TextEncoder, pairs: Sequence[tuple[str, str]], template: str) -> list[Tokens]:
    tokenizer, query_ids = encoder.tokenizer, _ids_by_text(encoder, (query for query, _ in pairs))
    before, between, after = split_template(template)
    prefix_length, ending = encoder.measure_template(before + between, after)
    budget = encoder.max_length - prefix_length - len(ending)

    @cache
    def truncate_query(query: str, length: int) -> str:
        return query if len(query_ids[query]) <= length else str(tokenizer.decode(query_ids[query][:length]))

    # Tokens can merge across the template's words, so each pair is tokenized as one text.
    abridged = [(truncate_query(query, encoder.max_length + 1), encoder.abridge(document)) for query, document in pairs]
    filled = plain_ids(tokenizer, [before + query + between + document + after for query, document in abridged])
    sequences = []
    for (query, _), (_, document), text_ids in zip(pairs, abridged, filled, strict=True):
        ids = encoder.add_special_tokens(text_ids)
        truncated = len(ids) > encoder.max_length
        if truncated and len(query_ids[query]) > budget // 2:
            query = truncate_query(query, max(budget // 2, budget - len(plain_ids(tokenizer, [document])[0])))
            ids = encoder.add_special_tokens(plain_ids(tokenizer, [before + query + between + document + after])[0])
        if truncated:
            ids = ids[: min(len(ids), encoder.max_length) - len(ending)] + ending
        sequences.append(Tokens(ids, truncated=truncated))
    return sequences
