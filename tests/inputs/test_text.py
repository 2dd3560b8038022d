import pytest

from regraft import SettingsError
from regraft.inputs.text import TextEncoder

import tiny

BOS, EOS = 2, 0


def encode(style, text, prompt="", max_length=64, add_eos=False):
    return TextEncoder(tiny.tokenizer(style), max_length, add_eos).encode([text], prompt)[0]


@pytest.mark.parametrize("style", ["bert", "bos", "bare"])
@pytest.mark.parametrize("text", ["the cat", "the dog is in the barn . " * 40])
def test_ids_equal_the_tokenizers_own(style, text):
    assert list(encode(style, text).ids) == tiny.tokenizer(style)(text, truncation=True, max_length=64).input_ids


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one():
    assert encode("bos", "cat", "<s>query: {text}").ids.count(BOS) == 1


@pytest.mark.parametrize("style", ["bert", "bos", "bare"])
@pytest.mark.parametrize(("text", "prompt"), [("cat", ""), ("cat</s>", ""), ("cat", "{text}</s>"), ("cat " * 99, "")])
def test_add_eos_ends_an_input_with_exactly_one(style, text, prompt):
    ids = encode(style, text, prompt, add_eos=True).ids
    assert ids[-1] == EOS
    assert ids.count(EOS) == 1


@pytest.mark.parametrize("style", ["bert", "bos", "bare"])
def test_a_long_text_is_truncated_but_the_templates_ending_and_eos_survive(style):
    tokens = encode(style, "cat " * 500, 'Text: "{text}" in one word:', max_length=128, add_eos=True)
    decoded = tiny.tokenizer(style).decode(tokens.ids).removeprefix("<s>")
    assert (len(tokens), tokens.truncated) == (128, True)
    assert decoded.startswith('Text: "cat cat')
    assert decoded.endswith('" in one word:</s>')


def test_braces_in_a_prompt_or_text_are_text():
    assert tiny.tokenizer().decode(encode("bare", "{text} {0}", "{a} {text}!").ids) == "{a} {text} {0}!"


def test_an_empty_text_and_half_an_emoji_still_have_tokens():
    assert encode("bare", "").ids == (EOS,)
    assert encode("bare", "cat \ud83d").ids == encode("bare", "cat \ufffd").ids


def test_a_prompt_that_fills_the_limit_is_refused():
    with pytest.raises(SettingsError, match="leaves no room"):
        encode("bert", "cat", "a long prompt: ", max_length=6)
