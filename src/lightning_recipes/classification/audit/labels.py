"""Judging each label by a classifier that has not seen its image.

The score is the self-confidence of Northcutt et al., "Confident Learning" (2021).
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_recipes.base.console import progress, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.classification.probe import choose_penalty, fit_linear
from lightning_recipes.classification.samples import class_positions
from lightning_recipes.data.listing import spread
from lightning_recipes.data.splits.holdout import deal_folds
from lightning_recipes.data.table import SampleTable, joined

FOLDS = 5
_MOST_FOR_PENALTY = 4000


def judge_labels(
    found: SampleTable, features: Tensor, groups: np.ndarray, distinct: np.ndarray, folds: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each image, the suggested label and a score from 0 to 1 of how likely its own is wrong.

    Images with one number in `groups` share a fold, or a wrong label would vouch for itself through a copy.
    `distinct` lists images of which no two are near-duplicates.
    """
    names = np.array(found.in_order(), object)
    positions = class_positions(found, names.tolist())
    targets = torch.from_numpy(positions.toarray() if found.multi_label else positions).long()
    if (folds := min(folds, len(np.unique(groups)))) < 2:
        raise RecipeError("All the images are in one group, or are copies of one, so none can be judged by others.")
    fold = deal_folds(groups, found.strata(), folds, seed)
    _warn_of_lone_classes(names, targets, fold)
    sample = distinct[spread(len(distinct), _MOST_FOR_PENALTY)]
    penalty = choose_penalty(features[sample], targets[sample], len(names), True, torch.ones(len(names)))

    suggested, scores = np.full(len(found), "", object), np.zeros(len(found))
    for number in progress(np.unique(fold), desc="Judging labels", unit="fold", leave=False, delay=2):
        held = fold == number
        head = fit_linear(features[~held], targets[~held], len(names), True, penalty)
        logits, given = functional.linear(features[held], *head).double(), targets[held]
        if found.multi_label:
            scores[held] = (logits.sigmoid() - given).abs().amax(1).numpy()
            suggested[held] = [joined(names[row]) for row in (logits > 0).numpy()]
        else:
            scores[held] = 1 - logits.softmax(1).gather(1, given[:, None])[:, 0].numpy()
            suggested[held] = names[logits.argmax(1).numpy()]
    return suggested, scores


def _warn_of_lone_classes(names: np.ndarray, targets: Tensor, fold: np.ndarray) -> None:
    images, classes = np.nonzero(targets.numpy()) if targets.ndim == 2 else (np.arange(len(fold)), targets.numpy())
    folds_with_class = np.bincount(np.unique(np.stack([classes, fold[images]]), axis=1)[0])
    if lone := names[folds_with_class == 1].tolist():
        warn(
            f"The images of {format_truncated(lone)} all fall in one fold, "
            "so nothing confirms them and they rank as wrong."
        )
