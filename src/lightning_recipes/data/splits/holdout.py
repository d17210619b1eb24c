"""Choosing what to hold out, so that each split or fold gets its share of every class, and how a run remembers it."""

import base64
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.scanning import content_hashes, digest, name_hashes, split_keys

Masks = dict[str, np.ndarray]
"""A mask of the members that each split takes."""
_MOST_SWAPPED = 400
"""The groups among which swaps are tried. With more than this, dealing in turn is already even."""
_SIZE_WEIGHT = 0.1
"""The weight of a bin's size beside one class. It only has to break ties."""
_DECIMALS = 10
"""Costs are rounded, so that machines that add in another order break ties alike."""
READ_LIMIT = 50_000
"""A training set up to this size is known image by image. Reading a larger one would hold up the start."""
_SAMPLE = 5_000
_REPAIRS = 0.01
"""The share of the training images that may be overwritten before a resume is refused."""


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


def _pack(hashes: np.ndarray) -> str:
    return base64.b64encode(np.unique(hashes).astype("<u8").tobytes()).decode()


def _unpack(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")


def _name_hashes(names: Iterable[str]) -> np.ndarray:
    return np.array([digest(os.fsencode(name)) for name in names], np.uint64)


class TrainedOn(BaseModel):
    """The images that a run trained on, known by their content so that moved and copied files are found too."""

    marks: str = ""
    """The hashes of the images' contents. Checkpoints store them under this name."""
    sampled: bool = False
    hash_version: int = 1

    @classmethod
    def of(cls, images: ImageList, hash_version: int) -> "TrainedOn":
        if sampled := len(images) > READ_LIMIT:
            images = images.subset(np.linspace(0, len(images) - 1, _SAMPLE, dtype=np.int64))
        return cls(marks=_pack(content_hashes(images, hash_version)), sampled=sampled, hash_version=hash_version)

    def among(self, images: ImageList) -> np.ndarray:
        """Which of these images the run trained on."""
        return np.isin(content_hashes(images, self.hash_version), _unpack(self.marks))

    def warn_of(self, name: str, images: ImageList) -> None:
        """Say so if the run trained on some of a set that is about to be scored."""
        if self.marks and (count := self.among(images).sum()):
            warn(
                f"The run trained on {'at least ' * self.sampled}{count:,} of the {len(images):,} {name} images "
                f"in {images.folder}, so their scores are too high."
            )


class SavedSplit(BaseModel):
    """How a run's data was divided. It is part of the checkpoint's facts."""

    root: str | None = None
    keys: dict[str, bool | int | float | str | None] = {}
    trained: TrainedOn = TrainedOn()
    trained_groups: str = ""
    """The hashes of the names of the groups that were trained on, or of as many as `READ_LIMIT`."""
    held_names: dict[str, str] = {}
    """The hashes of the names that each split held out: of files, or in re-ID of identities."""
    held_contents: str = ""
    """The hashes of those images' contents, by which the same data is known in another place."""
    test_as_val: bool = False
    scored: dict[str, str] = {}
    """The fingerprint of the names in each validation set that the data came with."""

    @classmethod
    def of(
        cls, trained: TrainedOn, held: Mapping[str, tuple[ImageList, np.ndarray]], groups: Iterable[str], **more: Any
    ) -> "SavedSplit":
        """`held` has each split's images, and the hashes of their names. `groups` are those trained on."""
        contents = [content_hashes(images, trained.hash_version) for images, _ in held.values()]
        return cls(
            trained=trained,
            trained_groups=_pack(_name_hashes(sorted(set(groups) - {""})[:READ_LIMIT])),
            held_names={split: _pack(names) for split, (_, names) in held.items()},
            held_contents=_pack(np.concatenate(contents)) if contents else "",
            **more,
        )

    def warn_of_groups(self, name: str, groups: Iterable[str]) -> None:
        """Say so if the run trained on some groups of a set that is about to be scored."""
        names = np.array(sorted(set(groups) - {""}), object)
        if known := names[np.isin(_name_hashes(names), _unpack(self.trained_groups))].tolist():
            warn(
                f"The run trained on {len(known):,} of the {len(names):,} groups in the {name} set "
                f"({format_truncated(known)}), so their scores are too high."
            )

    def held_count(self, split: str) -> int:
        return len(_unpack(self.held_names[split]))

    def recall(self, images: ImageList, names: np.ndarray, root: str | None) -> dict[str, np.ndarray]:
        """Returns a mask of the images that each split held out, or nothing if they are other data."""
        masks = {split: np.isin(names, _unpack(hashes)) for split, hashes in self.held_names.items()}
        if not any(mask.any() for mask in masks.values()):
            return {}
        then = _unpack(self.held_contents)
        held = images.subset(np.flatnonzero(np.any(list(masks.values()), axis=0)))
        now = content_hashes(held, self.trained.hash_version)
        comparable, same = min(len(then), len(now)), len(np.intersect1d(then, now))
        # In the run's own folder they may be resized copies, which must not bring training images into the score.
        if root != self.root and same < comparable / 2:
            return {}
        if same < comparable:
            warn(f"{comparable - same:,} of the {len(then):,} images that the run held out have changed.")
        return masks

    def fingerprint(self, train: ImageList, labels: np.ndarray, then: "SavedSplit | None") -> str:
        """Digests the training images that this split was made of. `then` is the split of the run that is resumed."""
        return train.fingerprint(labels, self._overwritten(then))

    def _overwritten(self, then: "SavedSplit | None") -> np.ndarray:
        """The hashes of changed training images, unless they are few: a run must resume once a bad file is repaired."""
        hashes = _unpack(self.trained.marks)
        before = _unpack(then.trained.marks) if then and then.trained.marks else hashes
        # Many images may have become one placeholder, or the reverse.
        changed = max(np.setdiff1d(hashes, before), np.setdiff1d(before, hashes), key=len)
        if not 0 < len(changed) <= _REPAIRS * max(len(hashes), len(before)):
            return changed
        warn(f"{len(changed):,} training image(s) have changed since the run started.")
        return hashes[:0]
