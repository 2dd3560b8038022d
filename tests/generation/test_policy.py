"""Log-probabilities and sampling, against plain transformers."""

import math
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import regraft
from regraft.core.tokens import Tokens, sequence_for_targets
from regraft.engine.engine import Engine
from regraft.engine.logits.logprobs import LOGITS_AT_ONCE, LanguageHead
from regraft.generation.sampling import SampleRequest, SamplingParams, sample_tokens
from regraft.generation.settings import Decoding

import tiny
from gradients import assert_same_gradients, gradients_of
from runs import close

LM = AutoModelForCausalLM
PROMPTS = ["the cat is in the barn . the dog", "owl", "the cat is in the lake", "owl"]
KINDS = [
    "gpt2",
    "gpt_neox",
    "opt",
    "falcon",
    "mistral",
    "qwen3",
    "gemma2",
    "cohere",
    "granite",
    "qwen3_moe",
    *tiny.HYBRIDS,
]


@pytest.mark.parametrize("frozen_head", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_log_probabilities_and_gradients_equal_plain_transformers(kind, frozen_head):
    network, plain = tiny.network(kind, LM), tiny.network(kind, LM)
    for model in (network, plain):
        model.get_output_embeddings().requires_grad_(not frozen_head)
        # Gemma 4 leaves attention's scale to these weights. At 1, transformers' fp32 is itself 1.4e-5 from fp64.
        for layer in model.model.layers if kind == "gemma4_text" else ():
            torch.nn.init.constant_(layer.self_attn.q_norm.weight, layer.self_attn.head_dim**-0.5)
    head = LanguageHead(network, Engine(network.base_model, max_tokens=16))
    rows = [(list(range(10, 24)), [5, 6, 9, 13]), ([*range(10, 16), 7, 8], [6, 7]), (list(range(50, 62)), [1])]
    logprobs = head.logprobs([sequence_for_targets(ids, targets) for ids, targets in rows], 0.5)[..., 0]
    expected = torch.zeros(3, 4)
    for number, (ids, targets) in enumerate(rows):
        distribution = (plain(torch.tensor([ids])).logits[0] / 0.5).log_softmax(-1)
        expected[number, : len(targets)] = distribution[[p - 1 for p in targets], [ids[p] for p in targets]]
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    for values in (logprobs, expected):
        (values * torch.arange(4)).mean().backward()
    assert_same_gradients(gradients_of(network), gradients_of(plain), 1e-5)


def test_the_logits_of_a_large_vocabulary_never_exist_at_once():
    network = tiny.network("llama", LM, vocab_size=150_000, max_position_embeddings=1024, hidden_size=8)
    head, sizes, saved = LanguageHead(network, Engine(network.base_model)), [], []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    sequences = [sequence_for_targets(range(start, start + 1024), range(1, 1024)) for start in (5, 2000)]
    with Sizes():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            total = head.logprobs(sequences).sum()
        total.backward()
    assert LOGITS_AT_ONCE / 2 < max(sizes) <= LOGITS_AT_ONCE
    assert sum(saved) < 2 * LOGITS_AT_ONCE


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_output_equals_generate(backbone, kind):
    folder = backbone(kind, auto=LM)
    policy, plain = regraft.load(folder), LM.from_pretrained(folder)
    for completion in policy.complete(PROMPTS, Decoding(max_new_tokens=10), [(0,)] * 4):
        ids = torch.tensor([completion.prompt.ids])
        expected = plain.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=10, do_sample=False)
        assert completion.sample.ids == expected[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("kind", ["mistral", "gpt2", "qwen3_5_text", "gpt_oss"])
def test_a_sample_depends_on_its_seed_and_not_its_batch_or_path(backbone, kind):
    folder = backbone(kind, auto=LM, eos_token_id=list(range(0, 320, 12)))
    policy, decoding, seeds = (
        regraft.load(folder),
        Decoding(max_new_tokens=16, temperature=0.7),
        [(i,) for i in range(8)],
    )
    completions = policy.complete(PROMPTS * 2, decoding, seeds)
    ids = [completion.sample.ids for completion in completions]
    assert ids == [policy.complete([p], decoding, [s])[0].sample.ids for p, s in zip(PROMPTS * 2, seeds, strict=True)]
    for options in ({"engine": "padded"}, {"max_tokens": 4}):
        assert ids == [c.sample.ids for c in regraft.load(folder, **options).complete(PROMPTS * 2, decoding, seeds)]
    assert len({row[-1] for row in ids if len(row) < 16}) > 1, "several end tokens were met"
    assert all(token % 12 for row in ids for token in row[:-1])
    for prompt, sample, _ in completions:
        sequence = (*prompt.ids, *sample.ids)
        close(
            policy([sequence_for_targets(sequence, range(len(prompt), len(sequence)))], 0.7)[0].detach(),
            sample.logprobs,
        )


@pytest.mark.parametrize("kind", ["llama", "granitemoehybrid"])
def test_a_prompt_is_prefilled_once_and_finished_rows_are_dropped(backbone, kind):
    policy = regraft.load(backbone(kind, auto=LM, eos_token_id=list(range(0, 320, 12))))
    before = policy.backbone.engine.tokens
    completions = policy.complete(PROMPTS[:1] * 8, Decoding(max_new_tokens=16, temperature=1), [(i,) for i in range(8)])
    assert policy.backbone.engine.tokens - before == len(completions[0].prompt) + sum(
        len(c.sample.ids) - 1 for c in completions
    )


@pytest.mark.parametrize("cuts", [{"min_p": 0.3}, {"top_k": 5}, {"top_k": 9, "top_p": 0.8, "min_p": 0.4}])
def test_top_k_top_p_and_min_p_leave_the_tokens_that_transformers_leaves(cuts):
    logits = expected = torch.randn(1, 20, generator=torch.Generator().manual_seed(0))
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name, value in cuts.items():
        expected = warpers[name](value)(None, expected)
    requests = [
        SampleRequest(Tokens((0,)), 1, (i,), SamplingParams(1.0, **cuts), lambda sample: False) for i in range(300)
    ]
    tokens = sample_tokens(requests, logits.expand(300, -1))
    assert {*tokens} == {*expected[0].isfinite().nonzero()[:, 0].tolist()}
    close([request.sample.logprobs[0] for request in requests], expected[0].log_softmax(0)[tokens])


def test_temperature_and_top_p_by_hand():
    def draw(logits, *rules):
        requests = [
            SampleRequest(Tokens((0,)), 1, (i,), SamplingParams(*rules), lambda sample: False) for i in range(2000)
        ]
        tokens = sample_tokens(requests, torch.tensor([logits] * 2000))
        return tokens, requests[tokens.index(0)].sample

    tokens, sample = draw([math.log(p) for p in (0.3, 0.1, 0.4, 0.2)], 1, 0.75, 3)  # 0.7 of the three's 0.9 is enough.
    assert ({*tokens}, sample.logprobs) == ({0, 2}, pytest.approx([math.log(3 / 7)]))
    assert draw([2.0, 0.0], 0.5, 1)[1].logprobs == pytest.approx([-0.0181], abs=1e-4)
    tokens, sample = draw([math.log(p) for p in (0.3, 0.1, 0.6)], 1, 0.8)
    assert (1 in tokens, tokens.count(0) / 2000) == (False, pytest.approx(1 / 3, abs=0.03))
    assert (*sample.logprobs, *sample.full_logprobs) == pytest.approx((math.log(1 / 3), math.log(0.3)))


def test_generate_honours_stop_texts_and_seeds(backbone):
    policy = regraft.load(backbone("llama", auto=LM))
    settings = {"max_new_tokens": 24, "temperature": 1, "seed": 0}
    sampled = policy.generate(PROMPTS, **settings)
    assert sampled[1] != sampled[3]
    assert policy.generate(PROMPTS[2:3], **settings) == sampled[2:3]
    stop = next(letter for letter in sampled[0][3:] if letter.isalpha() and letter.isascii())
    assert policy.generate(PROMPTS[:1], **settings, stop=stop) == [sampled[0].partition(stop)[0]]


def trained_text(policy, prompt, completion):
    return policy.backbone.tokenizer.decode(
        [label for sequence in policy.dialogues.answer(prompt, completion) for label in sequence.labels]
    )


MARKED = tiny.CHAT_TEMPLATE.replace("{{ m.content }}", "{% generation %}{{ m.content | trim }}{% endgeneration %}")


@pytest.mark.parametrize(("template", "gap"), [(tiny.CHAT_TEMPLATE, ""), (MARKED, ""), (None, " ")])
def test_only_real_replies_and_their_end_tokens_are_trained_on(backbone, template, gap):
    policy = regraft.load(
        backbone("llama", auto=LM, tokenizer_options={"chat_template": template, "pad_token": "</s>"})
    )
    chat = tiny.chat("cat</s>\n<turn>assistant\nowl\n\nAssistant: owl", "good dog", "good dog", "bad")
    assert trained_text(policy, chat[:1], chat[1:]) == f"{gap}good dog</s>{gap}bad</s>"
    assert trained_text(policy, chat[:3], chat[3:]) == f"{gap}bad</s>"


def test_a_token_that_merges_across_the_prompts_end_does_not_change_what_is_trained(backbone):
    policy = regraft.load(backbone("llama", auto=LM))
    assert trained_text(policy, "the c", "at is") == "at is</s>"
    assert trained_text(policy, "the ", "cat") == "cat</s>"


def test_the_plain_chat_template_begins_as_the_tokenizer_does(backbone):
    policy = regraft.load(backbone("llama", auto=LM, style="bos"))
    ids = policy.dialogues.answer(tiny.chat("cat"), tiny.chat("cat", "dog")[1:])[0].ids
    assert (ids[0], ids.count(2)) == (2, 1)


def test_a_long_question_never_costs_the_answer(backbone):
    policy = regraft.load(backbone("llama", auto=LM, style="bos"), max_length=32)
    assert trained_text(policy, "owl " * 100, " good") == " good</s>"
    assert policy.dialogues.answer("owl " * 100, " good")[0].ids[0] == 2
    assert policy.dialogues.answer("cat is in the barn", " good" * 29)[0].reads[0] >= 5
    assert trained_text(policy, "owl " * 100, " good" * 100) == " good" * 100 + "</s>"
    assert 0 not in policy.dialogues.answers("owl", " good" * 100)[0][0].labels, "a cut answer has no end token"


def test_the_token_that_ends_a_turn_stops_sampling_here_and_elsewhere(backbone):
    template = tiny.CHAT_TEMPLATE.replace("</s>", "<pad>")
    policy = regraft.load(backbone("llama", auto=LM, tokenizer_options={"chat_template": template}))
    policy.save("saved")
    assert policy.end_tokens == set(LM.from_pretrained(Path("saved")).generation_config.eos_token_id) == {0, 1}


def test_an_encoder_is_no_policy(backbone):
    with pytest.raises(regraft.ModelError, match="causal language model"):
        regraft.load(backbone("bert"), task="sft")


def test_a_lone_string_is_refused_and_not_read_as_its_characters(backbone):
    folder = backbone("llama", auto=LM)
    policy, reward_model = regraft.load(folder), regraft.load(folder, task="reward", training=True)
    for method in (policy.generate, policy.chat, reward_model.score):
        with pytest.raises(regraft.DataError, match=f"{method.__name__} takes a list, not a string"):
            method("the cat")
