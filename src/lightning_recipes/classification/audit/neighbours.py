"""Images that are unusually close to another, or unusually far from all."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_recipes.base.console import progress
from lightning_recipes.data.splits.copies import NEAR_COPY, Pairs, find_copies
from lightning_recipes.data.splits.holdout import components

_NEIGHBOURS, _CLOSENESS, _LEAST_COSINE = 20, 0.15, 0.9
"""A near-duplicate lies at this share of the distance to the twentieth neighbour, or closer."""
_SMALL_CLUSTER = 10
_OUTLIER_NEIGHBOUR = 5
_CELLS = 2**24


def find_duplicates(features: Tensor, signatures: np.ndarray, strata: np.ndarray) -> Pairs:
    """Most similar first. Signatures find copies whatever the network; features add crops and further shots."""
    count = len(features)
    cosines, others = _nearest(functional.normalize(features - features.mean(0)), min(_NEIGHBOURS, count - 1))
    # Networks differ in how close they put images, so the yardstick is a neighbour that is likely of the same class.
    ranks = np.minimum(np.maximum(np.bincount(strata)[strata] // 2, 2), cosines.shape[1])
    usual = 1 - cosines[np.arange(count), ranks - 1]
    close = (cosines >= _LEAST_COSINE) & (1 - cosines < _CLOSENESS * np.minimum(usual[:, None], usual[others]))
    by_features = np.nonzero(close)[0], others[close], cosines[close].clip(max=1)

    one, other, similarity = map(np.concatenate, zip(find_copies(signatures, NEAR_COPY), by_features, strict=True))
    first, second = np.minimum(one, other), np.maximum(one, other)
    order = np.argsort(-similarity, kind="stable")
    kept = order[np.sort(np.unique((first * count + second)[order], return_index=True)[1])]
    return Pairs(first[kept], second[kept], similarity[kept])


def cluster(duplicates: Pairs, strata: np.ndarray) -> np.ndarray:
    """A number from 0 for each image, which it shares with its near-duplicates and with theirs."""
    count = len(strata)
    clusters = components(count, duplicates.first, duplicates.second)
    # A long chain that takes in most of a class shows that its images are alike, and not that they are one picture.
    (numbers, classes), sizes = np.unique(np.stack([clusters, strata]), axis=1, return_counts=True)
    chains = numbers[(sizes > _SMALL_CLUSTER) & (2 * sizes > np.bincount(strata)[classes])]
    return np.unique(np.where(np.isin(clusters, chains), count + np.arange(count), clusters), return_inverse=True)[1]


def find_outliers(features: Tensor, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outliers' positions and distances, farthest first. Near-duplicates count as one, and keep no company.

    The distance is 1 − the cosine to the fifth neighbour, and an outlier's lies beyond Tukey's upper fence.
    """
    distinct = np.unique(clusters, return_index=True)[1]
    cosines, _ = _nearest(functional.normalize(features[distinct]), min(_OUTLIER_NEIGHBOUR, len(distinct) - 1))
    low, high = np.percentile(1 - cosines[:, -1], [25, 75])
    distances = 1 - cosines[clusters, -1]
    order = np.argsort(-distances, kind="stable")
    far = order[distances[order] > high + 1.5 * (high - low)]
    return far, distances[far]


def _nearest(directions: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and positions of each row's nearest others."""
    step, found = max(1, _CELLS // len(directions)), []
    for start in progress(range(0, len(directions), step), desc="Finding neighbours", leave=False, delay=2):
        cosines = directions[start : start + step] @ directions.T
        cosines.diagonal(start).fill_(-torch.inf)
        found.append(cosines.topk(count))
    values, positions = (torch.cat(parts).cpu().numpy() for parts in zip(*found, strict=True))
    return values, positions
