from math import log2

import pytest
from sklearn.metrics import ndcg_score

from regraft.retrieval.metrics import ndcg, ranking_metrics


def test_ranking_metrics_by_hand_and_against_scikit_learn():
    found = ranking_metrics([7, 1, 2], {1: 1, 9: 1, 7: 0})
    ideal = 1 + 1 / log2(3)
    assert found == pytest.approx({"ndcg@10": 1 / log2(3) / ideal, "mrr@10": 0.5, "recall@10": 0.5, "recall@100": 0.5})
    gains = [0, 2, 0, 1, 0, 0, 3, 0, 0, 0, 0, 2]
    expected = ndcg_score([gains], [[-rank for rank in range(12)]], k=10)
    assert ndcg(list(range(12)), dict(enumerate(gains)), 10) == pytest.approx(expected)
