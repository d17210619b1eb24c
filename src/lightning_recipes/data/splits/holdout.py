"""Choosing what is held out of data that comes without a validation or a test set."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.scanning import name_hashes, split_keys
from lightning_recipes.data.splits.dealing import deal_folds, deal_share, linked, seeded
from lightning_recipes.data.splits.saved import READ_LIMIT

Masks = dict[str, np.ndarray]
"""By split, which members it takes."""


@dataclass(frozen=True)
class Fold:
    """The validation set of a cross-validation."""

    index: int
    count: int

    def take(self, masks: Masks, units: np.ndarray, labels: np.ndarray, seed: int, noun: str) -> Masks:
        """`masks` with this fold of all that the test set leaves, so that every fold has the same test set."""
        rest = ~masks.get("test", np.zeros(len(units), bool))
        if (there := len(np.unique(units[rest]))) < self.count:
            raise RecipeError(f"data.folds={self.count} is more than the {there:,} {noun} that there are to divide.")
        val = rest.copy()
        val[rest] = deal_folds(units[rest], labels[rest], self.count, seed) == self.index
        return masks | {"val": val}


def choose(hashes: np.ndarray, counts: Mapping[str, np.ndarray], seed: int, classes: np.ndarray | None = None) -> Masks:
    """For `val` and `test`, so many of each class's distinct `hashes`. Without `classes` there is one.

    They are ranked by a seeded hash, not by a generator, so the choice depends neither on their order nor on NumPy's
    version, and changes little when some are added.
    """
    classes = np.zeros(len(hashes), np.int64) if classes is None else classes
    sizes = np.bincount(classes)
    ranks = np.lexsort((seeded(hashes, seed), classes)).argsort() - (sizes.cumsum() - sizes)[classes]
    # From opposite ends, so that the size of one does not move the other.
    places = {"val": ranks, "test": sizes[classes] - 1 - ranks}
    return {split: places[split] < count[classes] for split, count in counts.items()}


def cut_groups(
    groups: np.ndarray, labels: np.ndarray, shares: Mapping[str, float], seed: int, fold: Fold | None = None
) -> Masks:
    """Each split takes whole groups, and as near to its share of each class as they allow."""
    masks, rest, left = {}, np.ones(len(groups), bool), 1.0
    for split in (split for split in ("test", "val") if split in shares and not (fold and split == "val")):
        masks[split] = rest.copy()
        masks[split][rest] = deal_share(groups[rest], labels[rest], shares[split] / left, seed)
        rest, left = rest & ~masks[split], left - shares[split]
    masks = fold.take(masks, groups, labels, seed, "groups") if fold else masks
    return {split: masks[split] for split in shares}


def cut_images(
    images: ImageList,
    shares: Mapping[str, float],
    seed: int,
    labels: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    fold: Fold | None = None,
) -> Masks:
    """Each split takes its share of each class, and leaves some to train on.

    Copies of a file stay together, and so do images with the same hash in `groups`.
    """
    hashes = split_keys(images) if len(images) <= READ_LIMIT else name_hashes(images)
    labels = np.zeros(len(images), np.int64) if labels is None else labels
    if groups is not None:
        return cut_groups(linked(groups, hashes), labels, shares, seed, fold)
    distinct, first, copy_of = np.unique(hashes, return_index=True, return_inverse=True)
    classes = labels[first]
    sizes = np.bincount(classes)
    counts, room = {}, sizes - 1
    for split, share in shares.items():
        counts[split] = np.minimum(np.maximum(1, np.floor(sizes * share + 0.5)), room)
        room = room - counts[split]
    masks = choose(distinct, counts, seed, classes)
    masks = fold.take(masks, distinct, classes, seed, "different images") if fold else masks
    return {split: mask[copy_of] for split, mask in masks.items()}
