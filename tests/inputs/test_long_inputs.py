"""Cost follows what is kept. It is counted in characters and numbers, and never timed."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import regraft
from regraft.core.tokens import Tokens
from regraft.engine import attention
from regraft.engine import eager_attention as explicit
from regraft.engine.engine import Engine
from regraft.inputs.pairs import encode_pairs
from regraft.inputs.text import TextEncoder

import tiny
from gradients import assert_same_gradients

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

    def counting(self, texts, *more, **options):
        counted.extend(map(len, [texts] if isinstance(texts, str) else texts))
        return call(self, texts, *more, **options)

    monkeypatch.setattr(kind, "__call__", counting)
    return counted


@pytest.mark.parametrize("task", USES)
def test_a_long_text_gives_the_tokens_of_the_whole_for_the_cost_of_those_kept(backbone, characters, monkeypatch, task):
    kind, options, use = USES[task]
    found = use(regraft.load(backbone(kind, **options), task=task, max_length=160))
    assert 0 < max(characters) < len(LONG) / 10
    monkeypatch.setattr(TextEncoder, "abridge", lambda self, text: text)
    expected = use(regraft.load(backbone(kind, **options), task=task, max_length=160))
    if task == "kto":  # A message is shortened by estimates from its characters, so its reply may start elsewhere.
        chats = found.pop(), expected.pop()
        assert (
            len(
                {
                    (tokens.ids[tokens.reads[0] - 30 : tokens.reads[0]], tokens.labels[:90], tokens.truncated)
                    for tokens in chats
                }
            )
            == 1
        )
    assert found == expected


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
        found = encode_pairs(TextEncoder(tokenizer, limit, False), pairs, "")
        assert [list(tokens.ids) for tokens in found] == expected["input_ids"]
        assert [tokens.segments and list(tokens.segments) for tokens in found] == expected.get(
            "token_type_ids", [None] * len(pairs)
        )


def test_dropout_keeps_nothing_of_a_long_texts_square_for_the_backward_pass():
    network, saved = tiny.network("bert", dropout=0.1, max_position_embeddings=2048), []
    engine = Engine(network)
    engine.prepare_for_training()
    network.train()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        assert engine.map([Tokens(tuple(range(4, 304)) * 6)], lambda hidden: hidden.states.sum(0)).requires_grad
    held = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    assert sum(held.values()) < 3 * 4 * 1800**2  # One layer's weights alone are four of these squares.


@pytest.mark.parametrize("causal", [True, False])
def test_attention_in_pieces_has_the_plain_outputs_and_gradients(monkeypatch, causal):
    torch.manual_seed(0)
    parts = {name: torch.randn(2, 2, 12, 4, requires_grad=True) for name in "qkv"}
    bias = None if causal else torch.where(torch.rand(2, 1, 12, 12) < 0.8, 0, -torch.inf)

    def run(options):
        torch.manual_seed(1)
        output = attention.dense_attention(*parts.values(), bias, options)
        return output, dict(zip(parts, torch.autograd.grad(output.square().sum(), list(parts.values())), strict=True))

    expected = run(capped := attention.AttentionOptions(0.5, 0.0, 3.0, False))
    monkeypatch.setattr(explicit, "LONG_SPAN", 4)
    monkeypatch.setattr(explicit, "SCORES_AT_ONCE", 5 * 48)
    torch.testing.assert_close(run(capped)[0], expected[0])
    assert_same_gradients(run(capped)[1], expected[1])


def test_its_backward_pass_drops_what_its_forward_pass_did(monkeypatch):
    monkeypatch.setattr(explicit, "LONG_SPAN", 4)
    monkeypatch.setattr(explicit, "SCORES_AT_ONCE", 20)
    query, key = torch.randn(2, 1, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    # With these values the output is the weights themselves, and the values' gradient is their sum.
    value = torch.eye(6)[None, None].requires_grad_()
    weights = attention.dense_attention(
        query, key, value, torch.zeros(1, 1, 6, 6), attention.AttentionOptions(0.5, 0.3, None, False)
    )
    weights.sum().backward()
    assert (weights == 0).any()
    torch.testing.assert_close(value.grad[..., 0], weights.sum(2))
