import math

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch.nn import functional

from lightning_recipes.reid.config import ScoringConfig
from lightning_recipes.reid.metrics import reranked_similarity, retrieval_scores


def test_a_case_worked_by_hand():
    # In order of similarity: own camera, junk, stranger, match, stranger, match.
    gallery = [[math.cos(turn / 10), math.sin(turn / 10)] for turn in range(6)]
    cameras = {"query_cameras": [1, 1], "gallery_cameras": [1, 2, 2, 2, 1, 3]}
    scores = retrieval_scores([[1.0, 0], [0, 1]], [7, 9], gallery, [7, -1, 3, 7, 3, 7], **cameras)
    assert scores == {"count": 1, "unmatched": 1, "rank1": 0, "rank5": 1, "rank10": 1, "map": 0.5, "minp": 0.5}


def test_map_equals_scikit_learns():
    torch.manual_seed(0)
    queries, gallery, identities = torch.randn(5, 8), torch.randn(40, 8), np.arange(40) % 5
    cosines = functional.normalize(queries) @ functional.normalize(gallery).T
    expected = np.mean([average_precision_score(identities == query, cosines[query]) for query in range(5)])
    assert retrieval_scores(queries, range(5), gallery, identities)["map"] == pytest.approx(expected)


def test_a_diverged_network_has_no_score():
    scores = retrieval_scores(torch.full((1, 2), torch.nan), [0], torch.ones(2, 2), [0, 1])
    assert math.isnan(scores["rank1"])
    assert math.isnan(scores["map"])


def dense_reranking(features, k1, k2, share):
    """Zhong et al.'s equations on sets and dense arrays."""
    distances = torch.cdist(*[functional.normalize(features).double()] * 2).square().numpy()
    distances /= distances.max(1, keepdims=True)
    order = distances.argsort(1)

    def reciprocal(image, k):
        return {other for other in order[image, : k + 1] if image in order[other, : k + 1]}

    codes = np.zeros_like(distances)
    for image in range(len(codes)):
        first = reciprocal(image, k1)
        closer = [reciprocal(other, round(k1 / 2)) for other in first]
        members = list(first.union(*(group for group in closer if 3 * len(group & first) > 2 * len(group))))
        codes[image, members] = np.exp(-distances[image, members])
    codes = (codes / codes.sum(1, keepdims=True))[order[:, :k2]].mean(1)
    jaccard = 1 - np.minimum(codes[:, None], codes).sum(2) / np.maximum(codes[:, None], codes).sum(2)
    return (1 - share) * jaccard + share * distances


@pytest.mark.parametrize(("count", "k1", "k2"), [(90, 20, 6), (90, 7, 1), (5, 20, 6)])
def test_reranking_equals_the_dense_method(count, k1, k2):
    torch.manual_seed(0)
    features = torch.randn(9, 8)[torch.arange(count) % 9] + 0.7 * torch.randn(count, 8)
    queries, gallery = np.arange(count // 2), np.arange(1, count)
    similarity = reranked_similarity(features, queries, gallery, ScoringConfig(rerank_k1=k1, rerank_k2=k2))
    expected = dense_reranking(features, k1, k2, 0.3)[queries][:, gallery]
    np.testing.assert_allclose(1 - similarity(slice(None)), expected, atol=1e-5)
