from math import e, log

import pytest
import torch

from regraft.retrieval.candidate_losses import kl_divergence, listwise, margin_mse, pad_by_query

from runs import close


def test_listwise_and_kl_divergence_by_hand():
    scores = torch.tensor([1.0, 0, 0, 2, 2], requires_grad=True)
    logits = pad_by_query(scores, [3, 2])
    assert listwise(logits).item() == pytest.approx(log(e + 2) - 1 + log(2))
    loss = kl_divergence(logits, pad_by_query(torch.tensor([1.0, 0, 0, log(3), 0]), [3, 2]))
    assert loss.item() == pytest.approx(0.75 * log(1.5) + 0.25 * log(0.5))
    close(torch.autograd.grad(loss, scores)[0], [0, 0, 0, -0.25, 0.25])


def test_margin_mse_averages_over_each_querys_real_candidates():
    logits = pad_by_query(torch.tensor([3.0, 1, 0, 2, 2]), [3, 2])
    teacher_logits = pad_by_query(torch.tensor([1.0, 0, 0, 5, 2]), [3, 2])
    assert margin_mse(logits, teacher_logits) == ((2 - 1) ** 2 + (3 - 1) ** 2) / 2 + (0 - 3) ** 2
