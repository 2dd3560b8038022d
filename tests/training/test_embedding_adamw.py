"""AdamW on the rows of a table that have had a gradient, against torch's on the whole table."""

import pytest
import torch

import regraft
from regraft.training.embedding_adamw import MOMENTS, EmbeddingAdamW

from recipes import recipe


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize("dense_steps", [(), (0,), (3, 4)])
def test_it_gives_the_weights_and_moments_of_dense_adamw(weight_decay, dense_steps):
    torch.manual_seed(0)
    found = torch.randn(50, 12)
    expected, settings = found.clone(), {"lr": 0.1, "weight_decay": weight_decay, "fused": True}
    ours, theirs = EmbeddingAdamW([found], **settings), torch.optim.AdamW([expected], **settings)
    seen = set()
    for step in range(8):
        rows = torch.randint(50, (1, 0 if step == 6 else 5))
        seen.update(rows[0].tolist())
        gradient = torch.sparse_coo_tensor(rows, torch.randn(rows.numel(), 12), found.shape, check_invariants=True)
        found.grad, expected.grad = gradient.to_dense() if step in dense_steps else gradient, gradient.to_dense()
        ours.step()
        theirs.step()
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    for key in MOMENTS:
        moment = ours.state[found][key]
        assert moment.indices()[0].tolist() == sorted(seen)
        torch.testing.assert_close(moment.to_dense(), theirs.state[expected][key])


def test_a_clipped_run_in_several_micro_batches_equals_the_plain_one(backbone, monkeypatch):
    settings = recipe("embed", backbone) | {"data.eval": None, "model.dropout": 0, "train.max_tokens": 32}
    settings |= {"train.max_grad_norm": 0.01, "train.weight_decay": 0.1, "train.epsilon": 1e-4}
    steps, step = [], EmbeddingAdamW._update
    monkeypatch.setattr(EmbeddingAdamW, "_update", lambda *given: (steps.append(given[2].is_sparse), step(*given)))
    found = regraft.train(output="sparse", **settings)
    assert steps and all(steps)
    monkeypatch.setenv("REGRAFT_PLAIN", "1")
    expected = regraft.train(output="dense", **settings)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=1e-6, rtol=0)
