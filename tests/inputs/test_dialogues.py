import re

import pytest

from regraft.inputs.dialogues import DialogueEncoder
from regraft.inputs.pairs import DECODER_TEMPLATE, encode_pairs
from regraft.inputs.text import TextEncoder

import tiny

BOS, EOS = 2, 0
LONG = " ".join(f"the {animal} is in the {place}" for animal in tiny.ANIMALS for place in tiny.PLACES)


def dialogues(template=tiny.CHAT_TEMPLATE, add_eos=False):
    return DialogueEncoder(TextEncoder(tiny.tokenizer("bos", chat_template=template), 32, add_eos), truncates=True)


def decode(tokens):
    return tiny.tokenizer().decode(tokens.ids)


def test_a_template_that_writes_bos_gets_no_second_one():
    assert dialogues("{{ bos_token }}" + tiny.CHAT_TEMPLATE).encode([tiny.chat("cat", "dog")])[0].ids.count(BOS) == 1


def test_a_long_text_keeps_its_bos_and_its_end():
    [tokens] = dialogues(add_eos=True).encode([LONG])
    assert (len(tokens), tokens.ids[0], tokens.truncated) == (32, BOS, True)
    assert decode(tokens).endswith("the elk is in the farm</s>")


def test_a_pair_that_differs_past_the_limit_loses_the_same_start_on_both_sides():
    [(chosen, rejected)] = dialogues(add_eos=True).encode_pairs([(LONG + " good", LONG + " bad . . .")])
    assert len(rejected) == 32
    assert chosen.ids[: chosen.start] == rejected.ids[: rejected.start]
    assert decode(chosen).endswith("farm good</s>")
    assert decode(rejected).endswith("farm bad . . .</s>")


def test_answers_too_long_by_themselves_keep_some_prompt_their_difference_and_the_ending():
    pair = tiny.chat(LONG, "good " + LONG), tiny.chat(LONG, "bad " + LONG)
    [(chosen, rejected)] = dialogues().encode_pairs([pair])
    assert (len(chosen), len(rejected)) == (32, 32)
    assert re.match(r"<turn>user\n.*farm</s>\n<turn>assistant\n", decode(chosen))
    assert "good" in decode(chosen)
    assert "bad" in decode(rejected)
    assert decode(chosen).endswith("</s>\n")


@pytest.mark.parametrize(("query", "document"), [("cat", LONG), (LONG, "cat"), (LONG, LONG)])
def test_a_long_pair_keeps_some_of_each_side_and_the_templates_ending(query, document):
    [tokens] = encode_pairs(TextEncoder(tiny.tokenizer("bos"), 64, True), [(query, document)], DECODER_TEMPLATE)
    assert (len(tokens) <= 64, tokens.truncated) == (True, True)
    assert decode(tokens).startswith(f"<s>Query: {query[:7]}")
    assert f"\nDocument: {document[:7]}" in decode(tokens)
    assert decode(tokens).endswith("\nRelevance:</s>")
