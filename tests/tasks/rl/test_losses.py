from math import e

import pytest
import torch

from regraft.tasks.rl import losses as policy

from runs import close


def test_kl_estimators_and_the_adaptive_coefficient():
    assert [policy.kl_estimate(torch.tensor(-1.0), k).item() for k in ("k1", "k2", "k3")] == pytest.approx(
        [-1, 0.5, e - 2]
    )
    assert [policy.adapt_kl(0.1, kl, 6, 50, 100) for kl in (60, 6.6, 0)] == pytest.approx([0.11, 0.105, 0.09])


def test_gae():
    rewards, values = torch.tensor([[0.0, 0, 1], [2, 0, 0]]), torch.tensor([[0.5, 0.2, 0.4], [1, 0, 0]])
    # The first row's deltas are -0.32, 0.16 and 0.6, and gamma x lambda is 0.45.
    close(policy.generalized_advantages(rewards, values, 0.9, 0.5), [[-0.1265, 0.43, 0.6], [1, 0, 0]])


def test_clipping():
    ratio, advantages = torch.tensor([1.5, 0.5, 1.5, 0.5, 9]), torch.tensor([1.0, 1, -1, -1, -1])
    loss, clipped = policy.clipped_policy_loss(ratio, advantages, 0.2, 0.3, 3)
    close(loss, [-1.3, -0.5, 1.5, 0.8, 3])
    assert clipped.tolist() == [True, False, False, True, True]
    close(policy.clipped_value_loss(torch.tensor([1.0, -1]), torch.zeros(2), torch.ones(2), 0.2), [0.32, 2])


def test_group_advantages():
    assert policy.group_advantages([1, 3, 2], "normalized") == pytest.approx([-1 / 1.0001, 1 / 1.0001, 0])
    assert policy.group_advantages([1, 5], "centered") == [-2, 2]
    assert policy.group_advantages([1, 3, 2], "rloo") == pytest.approx([-1.5, 1.5, 0])
    assert policy.group_advantages([0.1] * 4, "normalized") == [0] * 4
    assert policy.mean_and_std([torch.tensor([1.0, 2]), torch.tensor([3.0])]) == (2, 1)
