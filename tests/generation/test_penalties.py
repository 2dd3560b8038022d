"""Penalties and biases on the logits."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft
from regraft.core.errors import SettingsError


@pytest.fixture
def folder(backbone):
    return backbone("llama", auto=AutoModelForCausalLM)


def test_the_repetition_penalty_is_that_of_transformers(folder):
    [(_, completion)] = regraft.load(folder, task="sft").completions(
        ["the cat"], repetition_penalty=3, max_new_tokens=30
    )
    plain, prompt = AutoModelForCausalLM.from_pretrained(folder), torch.tensor([completion.prompt.ids])
    expected, free = (
        plain.generate(prompt, repetition_penalty=p, max_new_tokens=30, do_sample=False) for p in (3.0, 1.0)
    )
    assert completion.sample.ids == expected[0, prompt.shape[1] :].tolist() != free[0, prompt.shape[1] :].tolist()


def test_presence_frequency_and_bias_follow_openais_formula(folder):
    model, options = regraft.load(folder, task="sft"), {"presence_penalty": -1.5, "frequency_penalty": 0.4}
    [(_, completion)] = model.completions(
        ["a"], **options, logit_bias={7: 6}, temperature=0.8, seed=0, max_new_tokens=20
    )
    prompt, sample = completion.prompt.ids, completion.sample
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[*prompt, *sample.ids]])).logits[0].detach()
    counts = torch.zeros(logits.shape[1])
    for position, token in enumerate(sample.ids):
        row = logits[len(prompt) - 1 + position]
        assert sample.full_logprobs[position] == pytest.approx((row / 0.8).log_softmax(0)[token].item(), abs=1e-4)
        row = row + 1.5 * (counts > 0) - 0.4 * counts + 6 * (torch.arange(len(row)) == 7)
        assert sample.logprobs[position] == pytest.approx((row / 0.8).log_softmax(0)[token].item(), abs=1e-4)
        counts[token] += 1
    assert counts[7] > 1
    with pytest.raises(SettingsError, match="from 0 to 319"):
        model.generate(["a"], logit_bias={320: 1})
