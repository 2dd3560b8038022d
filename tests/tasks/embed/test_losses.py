"""Each formula against a case worked by hand, and against sentence-transformers where it has one."""

from math import e, exp, log

import pytest
import torch
from sentence_transformers import util
from sentence_transformers.sentence_transformer import losses as peer
from torch.nn.functional import cosine_similarity

from regraft.tasks.embed.losses import (
    angle_similarity,
    cosent,
    infonce,
    matryoshka,
    paired_contrast,
    query_loss,
    scored_pair_loss,
)
from regraft.tasks.embed.settings import EmbedLoss

X, Y = [1.0, 0.0], [0.0, 1.0]


def random_vectors(count):
    return torch.randn(count, 6, 8, generator=torch.Generator().manual_seed(0)).unbind()


def test_infonce_by_hand():
    queries, candidates = torch.tensor([X, Y]), torch.tensor([X, Y, X]) * 3
    nothing = torch.zeros(2, 3, dtype=torch.bool)
    forward = (log(2 * e + 1) - 1 + log(e + 2) - 1) / 2
    assert infonce(queries, candidates, nothing, 1.0) == pytest.approx(forward)
    assert infonce(queries, candidates, nothing, 1.0, True) == pytest.approx((forward + log(e + 1) - 1) / 2)
    nothing[0, 2] = True
    assert infonce(queries, candidates, nothing, 1.0) == pytest.approx((log(e + 1) + log(e + 2) - 2) / 2)


def test_cosent_by_hand():
    found = cosent(torch.tensor([0.5, 0.2, 0.3]), torch.tensor([0, 1, 1]), 10.0)
    assert found == pytest.approx(log(1 + exp(3) + exp(2)))


def test_cosent_of_equal_labels_is_zero_with_a_finite_gradient():
    similarities = torch.tensor([0.5, 0.2], requires_grad=True)
    loss = cosent(similarities, torch.ones(2), 20.0)
    assert loss == 0
    assert torch.autograd.grad(loss, similarities)[0].tolist() == [0, 0]


def test_angle_similarity_by_hand():
    # |3 x 5 + 4 x 12 + 4 x 5 - 3 x 12| / (5 x 13)
    assert angle_similarity(torch.tensor([[3.0, 4.0]]), torch.tensor([[5.0, 12.0]])) == pytest.approx(47 / 65)


def test_paired_contrast_by_hand():
    found = paired_contrast(torch.tensor([X, Y]), torch.tensor([X, Y]), torch.tensor([True, False]), 1.0)
    assert found == pytest.approx(2 * (log(e + 2) - 1) / 4)


def test_losses_equal_sentence_transformers():
    queries, positives, negatives = random_vectors(3)
    labels = torch.tensor([0.0, 1, 2, 2, 5, 3])
    expected = peer.MultipleNegativesRankingLoss(None).compute_loss_from_embeddings(
        [queries, positives, negatives], None
    )
    found = infonce(queries, torch.cat([positives, negatives]), torch.zeros(6, 12, dtype=torch.bool), 20.0)
    torch.testing.assert_close(found, expected)
    expected = peer.CoSENTLoss(None).compute_loss_from_embeddings([queries, positives], labels)
    torch.testing.assert_close(cosent(cosine_similarity(queries, positives), labels, 20.0), expected)
    torch.testing.assert_close(angle_similarity(queries, positives), util.pairwise_angle_sim(queries, positives))


WEIGHTS = {"cosine_weight": 0.3, "contrastive_weight": 2.5, "angle_weight": 0.7}


@pytest.mark.parametrize(
    ("settings", "weights"), [({}, (1, 1, 0.02)), (WEIGHTS, (0.3, 2.5, 0.7)), ({"contrastive_weight": 0}, (1, 0, 0.02))]
)
def test_angle_on_scored_pairs_is_the_weighted_sum_of_its_terms(settings, weights):
    first, second = random_vectors(2)
    labels = torch.tensor([0.0, 1, 5, 2, 5, 3])
    settings = EmbedLoss(name="angle", **settings).choose_loss(scored=True, has_negatives=False)
    expected = weights[0] * cosent(cosine_similarity(first, second), labels, 20)
    expected += weights[1] * paired_contrast(first, second, labels == 5, 20)
    expected += weights[2] * cosent(angle_similarity(first, second), labels, 20)
    torch.testing.assert_close(scored_pair_loss(settings, labels, 5, "cosine", torch.cat([first, second])), expected)


@pytest.mark.parametrize(("settings", "weights"), [({}, (0, 1, 0.02)), (WEIGHTS, (0.3, 2.5, 0.7))])
def test_angle_on_triplets_is_the_weighted_sum_of_its_terms(settings, weights):
    queries, positives, negatives = random_vectors(3)
    documents, nothing = torch.cat([positives, negatives]), torch.zeros(6, 12, dtype=torch.bool)
    labels = torch.tensor([1] * 6 + [0] * 6)
    settings = EmbedLoss(name="angle", **settings).choose_loss(scored=False, has_negatives=True)
    in_batch = (infonce(queries, documents, nothing, 20) + infonce(queries, positives, nothing[:, :6], 20)) / 2
    expected = weights[0] * cosent(cosine_similarity(queries.repeat(2, 1), documents), labels, 20)
    expected += weights[1] * in_batch
    expected += weights[2] * cosent(angle_similarity(queries.repeat(2, 1), documents), labels, 20)
    loss = query_loss(settings, torch.arange(6).repeat(2), nothing)
    torch.testing.assert_close(loss(torch.cat([queries, documents])), expected)


def test_without_in_batch_a_query_sees_only_its_own_row():
    settings = EmbedLoss(in_batch=False, scale=1)
    settings = settings.choose_loss(scored=False, has_negatives=True)
    loss = query_loss(settings, torch.tensor([0, 1, 0]), torch.zeros(2, 3, dtype=torch.bool))
    assert loss(torch.tensor([X, Y, X, Y, Y])) == pytest.approx((log(e + 1) - 1 + 0) / 2)


def test_matryoshka_and_espresso_weights():
    vectors = torch.tensor([[[1.0, 2.0], [10.0, 20.0], [100.0, 200.0]]])
    found = matryoshka(torch.sum, vectors, [1, 2], [1, 3])
    assert found == pytest.approx(200 + (2 / (1 + log(1)) + 20 / (1 + log(3))) / 2)
