"""Whole weights from a model that goes on training."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from regraft.core.tokens import sequence_for_targets
from regraft.models.saving.merged import save_merged, why_not_mergeable

from remote_runs import LM
from runs import close, train

ROWS = [{"prompt": "the cat <new>", "completion": " is <new>"}]


def trained(backbone, is_tied, **settings):
    folder = backbone("llama", **LM, tie_word_embeddings=is_tied)
    return train(folder, ROWS, task="sft", adapter__rank=4, train__learning_rate=0.05, train__max_steps=2, **settings)[
        0
    ]


@pytest.mark.parametrize("is_tied", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_trained_token_rows_are_merged_and_the_model_keeps_its_adapter(backbone, is_tied):
    policy = trained(backbone, is_tied, model__new_tokens=["<new>"])
    ids = policy.backbone.tokenizer.encode("the cat <new> is <new>")
    sequences = [sequence_for_targets(ids, range(1, len(ids)))]
    before = policy.label_logprobs(sequences, 1)
    assert why_not_mergeable(policy.backbone) is None
    for name in ("first", "second"):
        save_merged(policy.backbone, Path(name))
    logprobs = AutoModelForCausalLM.from_pretrained("second")(torch.tensor([ids])).logits[0].log_softmax(-1)
    close(logprobs[range(len(ids) - 1), ids[1:]].detach(), before)
    assert torch.equal(policy.label_logprobs(sequences, 1), before)


def test_an_adapter_that_trains_one_of_two_tied_tables_is_not_mergeable(backbone):
    assert "untie" in why_not_mergeable(trained(backbone, True, adapter__modules_to_save=["lm_head"]).backbone)
