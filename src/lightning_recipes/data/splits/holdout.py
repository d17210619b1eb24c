"""Choosing what to hold out, so that each split or fold gets its share of every class."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.scanning import digest, name_hashes, split_keys
from lightning_recipes.data.splits.saved import READ_LIMIT

Masks = dict[str, np.ndarray]
"""A mask of the members that each split takes."""
_MOST_SWAPPED = 400
"""The groups among which swaps are tried. With more than this, dealing in turn is already even."""
_SIZE_WEIGHT = 0.1
"""The weight of a bin's size beside one class. It only has to break ties."""
_DECIMALS = 10
"""Costs are rounded, so that machines that add in another order break ties alike."""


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
    """Picks so many of each class's distinct `hashes` for `val` and `test`. Without `classes` there is one class.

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


def seeded(hashes: np.ndarray, seed: int) -> np.ndarray:
    """A key to shuffle by that depends neither on the order of the hashes nor on NumPy's version."""
    return np.fromiter((digest(b"%d:%d" % (seed, value)) for value in hashes), np.uint64)


def components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the cluster of each of `count` items, where the pairs (`first`, `second`) join them."""
    return connected_components(sparse.coo_array((np.ones(len(first)), (first, second)), (count, count)), False)[1]


def linked(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A hash for each item, which it shares with all that a chain of equal `first` or equal `second` hashes reaches."""
    values, nodes = np.unique(np.concatenate([first, second]), return_inverse=True)
    clusters = components(len(values), nodes[: len(first)], nodes[len(first) :])[nodes[: len(first)]]
    lowest = np.full(len(values), first.max())
    np.minimum.at(lowest, clusters, first)
    return lowest[clusters]


def deal_folds(groups: np.ndarray, labels: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """The fold of each item. `groups` holds a hash or a number for each, and `labels` its class."""
    distinct, first, members = np.unique(groups, return_index=True, return_inverse=True)
    if len(distinct) == len(groups):
        turn = np.lexsort((seeded(distinct, seed), labels[first])).argsort()
        return (turn % folds)[members]
    parts, shares = _parts(members, labels), np.full(folds, 1 / folds)
    return _deal(parts, np.outer(shares, parts.sum(0)), shares, seeded(distinct, seed))[members]


def deal_share(groups: np.ndarray, labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Which items make up about `share` of each class. A class of several groups gives one, and keeps one."""
    distinct, members = np.unique(groups, return_inverse=True)
    parts = _parts(members, labels)
    one_group = 1 / np.bincount(parts.indices)
    taken = np.minimum(np.maximum(share, one_group), 1 - one_group)
    targets = np.stack([1 - taken, taken]) * parts.sum(0)
    return _deal(parts, targets, np.array([1 - share, share]), seeded(distinct, seed))[members] == 1


def _parts(members: np.ndarray, labels: np.ndarray) -> sparse.csr_array:
    """Groups × classes: the share of each class that a group holds. A last column has its share of everything."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    values = np.concatenate([1 / sizes[classes], np.full(len(labels), _SIZE_WEIGHT / len(labels))])
    columns = np.concatenate([classes, np.full(len(labels), len(sizes))])
    return sparse.csr_array((values, (np.tile(members, 2), columns)))


def _deal(parts: sparse.csr_array, targets: np.ndarray, shares: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The bin of each group. The cost is the squared excess of each class in each bin, over the bin's share."""
    # Large groups go first, since small ones can make up for them. Among those of about one size the seed decides.
    turns = np.lexsort((order, -np.floor(np.log2(parts.sum(1)).round(_DECIMALS))))
    bins, excess = np.zeros(len(turns), np.int64), -targets
    for group in turns:
        row = slice(*parts.indptr[group : group + 2])
        classes, held = parts.indices[row], parts.data[row]
        costs = (2 * excess[:, classes] + held) @ held / (shares * held.sum())
        bins[group] = costs.round(_DECIMALS).argmin()
        excess[bins[group], classes] += held
    some = turns[:: -(-len(turns) // _MOST_SWAPPED)]
    bins[some] = _swapped(parts[some].toarray(), bins[some], excess, shares)
    return bins


def _swapped(parts: np.ndarray, bins: np.ndarray, excess: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The bins once no swap of two groups lowers the cost. Each bin has an empty group, so a move is a swap too."""
    count, homes = len(bins), np.arange(len(shares))
    parts, bins = np.vstack([parts, np.zeros_like(excess)]), np.concatenate([bins, homes])
    products = parts @ parts.T
    distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    while True:
        pull = (parts @ excess.T / shares)[:, bins].T
        one_side = 2 * (pull - pull.diagonal()[:, None]) + distances / shares[bins, None]
        changes = (one_side + one_side.T).round(_DECIMALS)
        first, second = np.unravel_index(changes.argmin(), changes.shape)
        if changes[first, second] >= 0:
            return bins[:count]
        excess[bins[first]] += parts[second] - parts[first]
        excess[bins[second]] += parts[first] - parts[second]
        bins[[first, second]] = bins[[second, first]]
        bins[count:] = homes
