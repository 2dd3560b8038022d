"""Each formula against a case worked by hand, and against sentence-transformers where it has one."""

from math import e, exp, log, log2

import pytest
import torch
from sentence_transformers import util
from sentence_transformers.sentence_transformer import losses as peer
from sklearn.metrics import ndcg_score

from regraft.retrieval.metrics import ndcg, ranking_metrics
from regraft.tasks.embed.losses import angle_similarity, cosine, infonce, nested, paired_contrast, rank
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


def test_rank_by_hand():
    found = rank(torch.tensor([0.5, 0.2, 0.3]), torch.tensor([0, 1, 1]), 10.0)
    assert found == pytest.approx(log(1 + exp(3) + exp(2)))


def test_rank_of_equal_labels_is_zero_with_a_finite_gradient():
    similarities = torch.tensor([0.5, 0.2], requires_grad=True)
    loss = rank(similarities, torch.ones(2), 20.0)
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
    torch.testing.assert_close(rank(cosine(queries, positives), labels, 20.0), expected)
    torch.testing.assert_close(angle_similarity(queries, positives), util.pairwise_angle_sim(queries, positives))


def test_angle_on_scored_pairs_is_the_weighted_sum_of_its_terms():
    first, second = random_vectors(2)
    labels = torch.tensor([0.0, 1, 5, 2, 5, 3])
    settings = EmbedLoss(name="angle")
    settings = settings.with_defaults(scored=True, has_negatives=False)
    expected = rank(cosine(first, second), labels, 20) + paired_contrast(first, second, labels == 5, 20)
    expected += 0.02 * rank(angle_similarity(first, second), labels, 20)
    torch.testing.assert_close(settings.on_pairs(labels, 5)(torch.cat([first, second])), expected)


def test_angle_on_triplets_is_the_weighted_sum_of_its_terms():
    queries, positives, negatives = random_vectors(3)
    documents, nothing = torch.cat([positives, negatives]), torch.zeros(6, 12, dtype=torch.bool)
    settings = EmbedLoss(name="angle")
    settings = settings.with_defaults(scored=False, has_negatives=True)
    expected = (infonce(queries, documents, nothing, 20) + infonce(queries, positives, nothing[:, :6], 20)) / 2
    expected += 0.02 * rank(angle_similarity(queries.repeat(2, 1), documents), torch.tensor([1] * 6 + [0] * 6), 20)
    loss = settings.on_queries(torch.arange(6).repeat(2), nothing)
    torch.testing.assert_close(loss(torch.cat([queries, documents])), expected)


def test_without_in_batch_a_query_sees_only_its_own_row():
    settings = EmbedLoss(in_batch=False, scale=1)
    settings = settings.with_defaults(scored=False, has_negatives=True)
    loss = settings.on_queries(torch.tensor([0, 1, 0]), torch.zeros(2, 3, dtype=torch.bool))
    assert loss(torch.tensor([X, Y, X, Y, Y])) == pytest.approx((log(e + 1) - 1 + 0) / 2)


def test_matryoshka_and_espresso_weights():
    vectors = torch.tensor([[[1.0, 2.0], [10.0, 20.0], [100.0, 200.0]]])
    found = nested(torch.sum, vectors, [1, 2], [1, 3])
    assert found == pytest.approx(200 + (2 / (1 + log(1)) + 20 / (1 + log(3))) / 2)


def test_ranking_metrics_by_hand_and_against_scikit_learn():
    found = ranking_metrics([7, 1, 2], {1: 1, 9: 1, 7: 0})
    ideal = 1 + 1 / log2(3)
    assert found == pytest.approx({"ndcg@10": 1 / log2(3) / ideal, "mrr@10": 0.5, "recall@10": 0.5, "recall@100": 0.5})
    gains = [0, 2, 0, 1, 0, 0, 3, 0, 0, 0, 0, 2]
    expected = ndcg_score([gains], [[-place for place in range(12)]], k=10)
    assert ndcg(list(range(12)), dict(enumerate(gains)), 10) == pytest.approx(expected)
