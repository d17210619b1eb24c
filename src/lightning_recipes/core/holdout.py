"""Choosing what is held out of data that comes without a validation or a test set."""

from collections.abc import Mapping

import numpy as np

from lightning_recipes.core.listing import ImageList
from lightning_recipes.core.provenance import READ_LIMIT
from lightning_recipes.core.scanning import content_marks, digest, name_marks

Masks = dict[str, np.ndarray]
"""By split, which members it takes."""


def choose(marks: np.ndarray, counts: Mapping[str, np.ndarray], seed: int, classes: np.ndarray | None = None) -> Masks:
    """For `val` and `test`, so many of each class's distinct `marks`. Without `classes` there is one.

    They are ranked by a hash and not by a generator, so the choice does not move with their order or with NumPy's
    version, and hardly when some are added.
    """
    classes = np.zeros(len(marks), np.int64) if classes is None else classes
    hashes = np.fromiter((digest(b"%d:%d" % (seed, mark)) for mark in marks), np.uint64)
    sizes = np.bincount(classes)
    ranks = np.lexsort((hashes, classes)).argsort() - (sizes.cumsum() - sizes)[classes]
    # From opposite ends, so that the size of one does not move the other.
    places = {"val": ranks, "test": sizes[classes] - 1 - ranks}
    return {split: places[split] < count[classes] for split, count in counts.items()}


def cut_images(images: ImageList, shares: Mapping[str, float], seed: int, labels: np.ndarray | None = None) -> Masks:
    """Each split takes its share of each class, and leaves some to train on. Copies of a file stay together."""
    marks = content_marks(images) if len(images) <= READ_LIMIT else name_marks(images)
    distinct, first, copy_of = np.unique(marks, return_index=True, return_inverse=True)
    classes = np.zeros(len(distinct), np.int64) if labels is None else labels[first]
    sizes = np.bincount(classes)
    counts, room = {}, sizes - 1
    for split, share in shares.items():
        counts[split] = np.minimum(np.maximum(1, np.floor(sizes * share + 0.5)), room)
        room = room - counts[split]
    return {split: mask[copy_of] for split, mask in choose(distinct, counts, seed, classes).items()}
