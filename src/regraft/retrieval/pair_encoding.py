"""A query and a document, as one sequence for a cross-encoder."""

import re
from collections.abc import Sequence

from regraft.backbone.text.encoder import TextEncoder
from regraft.backbone.text.tokenizer import plain_ids, well_formed
from regraft.tokens import Tokens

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


def _by_tokenizer(encoder: TextEncoder, pairs: Sequence[tuple[str, str]]) -> list[Tokens]:
    if not pairs:
        return []
    tokenizer = encoder.tokenizer
    queries, documents = ([well_formed(text) for text in side] for side in zip(*pairs, strict=True))
    ends = tokenizer("a", "a")["input_ids"][-1] == encoder.end
    ending = (encoder.end,) if encoder.add_eos and encoder.end is not None and not ends else ()
    room = encoder.max_length - len(ending)
    whole = tokenizer(queries, documents, verbose=False)
    encoded = []
    for number, (query, document) in enumerate(zip(queries, documents, strict=True)):
        row = {key: values[number] for key, values in whole.items()}
        cut = len(row["input_ids"]) > room
        if cut:
            row = tokenizer(query, document, truncation="longest_first", max_length=room)
        ids, segments = (*row["input_ids"], *ending) or encoder.framed(()), row.get("token_type_ids")
        encoded.append(Tokens(ids, (*segments, *segments[-1:] * len(ending)) if segments else None, cut=cut))
    return encoded


def _by_template(encoder: TextEncoder, pairs: Sequence[tuple[str, str]], template: str) -> list[Tokens]:
    tokenizer = encoder.tokenizer
    before, between, after = split_template(template)
    head, ending = encoder.measure(before + between, after)
    room = encoder.max_length - head - len(ending)

    def fill(query: str, document: str) -> str:
        return before + query + between + document + after

    encoded = []
    for (query, document), ids in zip(pairs, plain_ids(tokenizer, [fill(*pair) for pair in pairs]), strict=True):
        whole = encoder.framed(ids)
        cut = len(whole) > encoder.max_length
        if cut:
            query_ids, document_ids = plain_ids(tokenizer, [query, document])
            if len(query_ids) > (kept := max(room // 2, room - len(document_ids))):
                whole = encoder.framed(plain_ids(tokenizer, [fill(tokenizer.decode(query_ids[:kept]), document)])[0])
            whole = whole[: min(len(whole), encoder.max_length) - len(ending)] + ending
        encoded.append(Tokens(whole, cut=cut))
    return encoded
