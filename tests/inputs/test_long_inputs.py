"""Cost follows what is kept. It is counted in characters and numbers, and never timed."""

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import regraft
from regraft.inputs.pairs import encode_pairs
from regraft.inputs.text import TextEncoder

import tiny

LONG = " ".join(f"the {a} is in the {p} {n} ." for n in range(150) for a in tiny.ANIMALS for p in tiny.PLACES)
SCORER = {"auto": AutoModelForSequenceClassification, "num_labels": 1}
USES = {
    "embed": ("bert", {}, lambda model: model.tokenize([LONG], None)),
    "rerank": ("bert", SCORER, lambda model: model.tokenize([("cat", LONG), (LONG, "cat")])),
    "reward": ("llama", SCORER, lambda model: model.dialogues.encode_pairs([(LONG + " good", LONG + " bad . .")])),
    "kto": (  # SFT trains all of a long answer, in windows.
        "llama",
        {"auto": AutoModelForCausalLM},
        lambda model: [
            *model.dialogues.answers(LONG, LONG)[0],
            *model.dialogues.answers(tiny.chat(LONG), tiny.chat("", LONG)[1:])[0],
        ],
    ),
}


@pytest.fixture
def characters(monkeypatch):
    """The length of each text that is tokenized."""
    counted, kind = [], type(tiny.tokenizer())
    call = kind.__call__

    def counting(self, text, *more, **options):
        counted.extend(map(len, [text] if isinstance(text, str) else text))
        return call(self, text, *more, **options)

    monkeypatch.setattr(kind, "__call__", counting)
    return counted


@pytest.mark.parametrize("task", USES)
def test_a_long_text_gives_the_tokens_of_the_whole_for_the_cost_of_those_kept(backbone, characters, monkeypatch, task):
    kind, options, use = USES[task]
    encoded = use(regraft.load(backbone(kind, **options), task=task, max_length=160))
    assert 0 < max(characters) < len(LONG) / 10
    monkeypatch.setattr(TextEncoder, "abridge", lambda self, text: text)
    expected = use(regraft.load(backbone(kind, **options), task=task, max_length=160))
    if task == "kto":  # A message is shortened by estimates from its characters, so its reply may start elsewhere.
        chats = encoded.pop(), expected.pop()
        abridged, full = ((c.ids[c.reads[0] - 30 : c.reads[0]], c.labels[:90], c.truncated) for c in chats)
        assert abridged == full
    assert encoded == expected


@pytest.mark.parametrize(("template", "most"), [("", 20), ("{query}:{document}", 2000)])
def test_a_query_is_tokenized_once(characters, template, most):
    encode_pairs(
        TextEncoder(tiny.tokenizer("bert"), 160, False), [(LONG[:32_000], f"cat {n}") for n in range(2000)], template
    )
    assert sum(characters) < 2000 * most


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("style", ["bert", "bos", "bare"])
def test_pairs_are_put_together_as_the_tokenizer_does(style, side):
    tokenizer = tiny.tokenizer(style, truncation_side=side)
    pairs = [(LONG[:first], LONG[99 : 99 + second]) for first in range(1, 60, 7) for second in range(0, 60, 7)]
    for limit in (14, 15):
        expected = tokenizer(*map(list, zip(*pairs, strict=True)), truncation=True, max_length=limit)
        encoded = encode_pairs(TextEncoder(tokenizer, limit, False), pairs, "")
        assert [list(tokens.ids) for tokens in encoded] == expected["input_ids"]
        assert [tokens.segments and list(tokens.segments) for tokens in encoded] == expected.get(
            "token_type_ids", [None] * len(pairs)
        )
