"""Whitening within identities, which shrinks the directions in which one identity's images differ: pose and light."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_recipes.reid.retrieval import Labels, cosine_similarity, has_match, score

_RIDGES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
"""What is added to each direction's variance, as a multiple of their mean. A smaller one whitens more strongly."""
_FOLDS, _MOST_SCORED = 5, 2_000


class Whitening:
    """The spread of some images round their identities' means. `layer` gives the linear map that evens it out."""

    def __init__(self, features: Tensor, identities: Tensor) -> None:
        _, members, sizes = identities.unique(return_inverse=True, return_counts=True)
        means = features.new_zeros(len(sizes), features.shape[1]).index_add_(0, members, features) / sizes[:, None]
        residuals = features - means[members]
        variances, self.directions = torch.linalg.eigh((residuals.T @ residuals).double())
        self.variances, self.centre = variances.clamp(min=0) / variances.mean().clamp(min=1e-12), features.mean(0)

    def layer(self, ridge: float | None) -> tuple[Tensor, Tensor]:
        """Returns the weight and the bias. With None they change nothing."""
        if ridge is None:
            return torch.eye(len(self.centre)), torch.zeros_like(self.centre)
        weight = (self.directions * (self.variances + ridge).rsqrt() @ self.directions.T).float()
        return weight, -weight @ self.centre


def held_out_scores(features: Tensor, identities: Tensor, cameras: Tensor) -> dict[float | None, float]:
    """Returns the mAP of each ridge, and first of no whitening, on identities that the fit has not seen.

    It is empty if there are too few identities to tell.
    """
    ridges, totals, count = (None, *_RIDGES), np.zeros(1 + len(_RIDGES)), 0.0
    for fitted, scored in _folds(identities):
        labels = Labels(identities[scored].numpy(), cameras[scored].numpy())
        if not (queries := int(has_match(labels, labels).sum())):
            continue
        whitening, count = Whitening(features[fitted], identities[fitted]), count + queries
        for position, ridge in enumerate(ridges):
            embeddings = functional.linear(features[scored], *whitening.layer(ridge))
            totals[position] += queries * score(cosine_similarity(embeddings, embeddings), labels, labels)["map"]
    return dict(zip(ridges, (totals / count).tolist(), strict=True)) if count else {}


def _folds(identities: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the images to fit on and those to score. A fold has two identities or more, or any ranking were right."""
    numbers = identities.unique(return_inverse=True)[1]
    order, folds = numbers.argsort(stable=True), min(_FOLDS, (int(numbers.max()) + 1) // 2)
    for fold in range(folds if folds > 1 else 0):
        is_held = numbers[order] % folds == fold
        yield order[~is_held], order[is_held][:_MOST_SCORED]
