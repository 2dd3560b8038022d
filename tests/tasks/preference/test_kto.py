"""KTO's reference point z is taken on prompts with the answers of other prompts."""

import pytest
from transformers import AutoModelForCausalLM

from regraft.inputs.completions import PolicyEncoder

import tiny
from runs import assert_same_curve, train

PAIRS = [{"prompt": f"the {a}", "chosen": f" good {a}", "rejected": f" bad {a}"} for a in tiny.ANIMALS[:3]]
WHOLE_TEXTS = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in PAIRS]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_no_batch_sets_a_prompt_beside_its_own_answer(backbone, monkeypatch, size):
    answer, seen = PolicyEncoder.answer, []
    monkeypatch.setattr(PolicyEncoder, "answer", lambda self, *texts: seen.append(texts) or answer(self, *texts))
    folder = backbone("llama", auto=AutoModelForCausalLM)
    train(folder, PAIRS, task="kto", train__batch_size=size, train__shuffle=False)
    pairs = [(prompt, reply) for prompt, reply in seen if reply.startswith((" good ", " bad "))]
    assert len(pairs) >= 6 and all(prompt.split()[1] != reply.split()[1] for prompt, reply in pairs)


def test_two_whole_texts_are_their_shared_prompt_and_two_answers(backbone):
    folder = backbone("llama", auto=AutoModelForCausalLM)
    options = {"task": "kto", "train__batch_size": 2, "train__learning_rate": 1e-2}
    assert_same_curve(train(folder, WHOLE_TEXTS, "whole", **options)[1], train(folder, PAIRS, **options)[1])


def test_with_one_prompt_in_all_the_data_z_is_zero(backbone):
    folder = backbone("llama", auto=AutoModelForCausalLM)
    steps = train(folder, PAIRS[:1], task="kto", train__max_steps=3, train__learning_rate=1e-2)[1]
    assert [step["kl"] for step in steps] == [0, 0, 0] and steps[-1]["loss"] < steps[0]["loss"]
