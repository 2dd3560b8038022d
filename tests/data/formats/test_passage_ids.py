import pytest

from regraft.data.formats.passage_ids import PassageId, parse_passage_id, passage_digest


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("owls.md#1", ("owls.md", None, 1, None)),
        ("guide/owls.md#12-9f3a1c", ("guide/owls.md", None, 12, "9f3a1c")),
        ("C# notes#2.pdf#p3.1", ("C# notes#2.pdf", 3, 1, None)),
        ("deck.pptx#p10.2-000000", ("deck.pptx", 10, 2, "000000")),
    ],
)
def test_an_id_is_parsed_and_written_back(text, parts):
    assert parse_passage_id(text) == parts and str(PassageId(*parts)) == text


@pytest.mark.parametrize("text", ["owls.md", "#1", "owls.md#intro", "owls.md#0", "owls.md#1-9f", "a.pdf#p3"])
def test_other_texts_are_no_ids(text):
    assert parse_passage_id(text) is None


def test_a_digest_depends_on_the_words_alone():
    assert passage_digest(" abc\n") == "ba7816"  # The start of SHA-256's published test vector.
    assert passage_digest("a\n\nb") == passage_digest("a b") != passage_digest("ab")
