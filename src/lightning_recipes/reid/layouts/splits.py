"""Re-identification holds out whole identities, since a network is to tell apart people whom it has never seen."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.data.findings import Findings
from lightning_recipes.data.formats.datasets import Datasets
from lightning_recipes.data.labels.sheets import TABLE_SUFFIXES
from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.scanning import digest
from lightning_recipes.data.splits.holdout import Masks, choose, cut_groups, linked
from lightning_recipes.data.splits.reader import Splits
from lightning_recipes.data.table import SampleTable, Sets
from lightning_recipes.reid.config import ReidDataConfig
from lightning_recipes.reid.layouts.folders import DISTRACTOR, IdentityWalker, is_distractor
from lightning_recipes.reid.layouts.pairs import ListedPairs, holds_pickled_images, is_pair_list, read_pairs


class ReidSplits(Splits):
    val_share, unit = 0.1, "identities"
    walker_type = IdentityWalker
    file_suffixes = (*TABLE_SUFFIXES, ".bin")
    config: ReidDataConfig

    def find(self, root: Path | Datasets, key: str, findings: Findings) -> Sets:
        """A query and a gallery are the test set, and the validation set too unless identities are to be held out."""
        if isinstance(root, Path) and is_pair_list(root):
            return dict.fromkeys(("val", "test"), cache(partial(read_pairs, root)))
        parts = IdentityWalker(self.config, findings, key).find(root)
        if "query" in parts:
            queries, gallery = parts.pop("query"), parts.pop("gallery")

            def benchmark() -> SampleTable:
                return replace(gallery(), queries=queries())

            holds_out = key == "data.root" and "train" in parts and self._holds_out_val(parts["train"])
            parts = dict.fromkeys(["test"] if holds_out else ["val", "test"], benchmark) | parts
        return parts

    @cached_property
    def _own_lists(self) -> list[Path]:
        """The lists of pairs that a face set ships with, LFW's first. They validate it if nothing else is to."""
        root, held_out = self.config.root, self.saved and "val" in self.saved.held_names
        if not (root and Path(root).is_dir()) or self._asks_for("val") or "val" in self._readers:
            return []
        if held_out and self.saved and self.saved.root == root:  # A run keeps to the split that it started with.
            return []
        lists = filter(holds_pickled_images, Path(root).glob("[!.]*.bin"))
        return sorted(lists, key=lambda path: (path.stem != "lfw", path.name))

    def _has(self, split: str) -> bool:
        return super()._has(split) or (split == "val" and bool(self._own_lists))

    def _given(self, split: str, findings: Findings | None = None) -> dict[str, SampleTable]:
        if split == "val" and self._own_lists:
            return {f"val/{path.stem}": read_pairs(path) for path in self._own_lists}
        return super()._given(split, findings)

    def _with_groups(self, name: str, found: SampleTable) -> SampleTable:
        return found if isinstance(found, ListedPairs) else super()._with_groups(name, found)

    def readable(self, name: str, found: SampleTable) -> SampleTable:
        """A list of pairs is scored whole, or its folds would not be the published ones."""
        return found if isinstance(found, ListedPairs) else super().readable(name, found)

    def validates_on_benchmark(self) -> bool:
        """Whether the data's own queries and gallery, which are its test set, are the validation set too."""
        if self.config.val_root:
            return self.config.val_root in (self.config.root, self.config.test_root)
        return "test" in self._readers and self._readers["test"] is self._readers.get("val")

    def _holds_out_val(self, train: Callable[[], SampleTable]) -> bool:
        """A saved run does so on its own data only."""
        asked = bool(self.config.val_fraction or self.fold)
        if not (self.saved and asked):
            return asked
        return "val" in self.saved.recall(train().images, self.names(train()), self.config.root)

    def names(self, found: SampleTable) -> np.ndarray:
        return _hashes(found.classes)[found.labels]

    def leaks(self, found: SampleTable, held: np.ndarray) -> Iterator[str]:
        """None are sought: an identity is the group that shots, clips and folders belong to."""
        return iter(())

    def cut(self, found: SampleTable, shares: dict[str, float], groups: np.ndarray | None) -> Masks:
        """Identities that have a group in common are held out together."""
        fold, seed, total = self.fold, self.config.split_seed, len(found.classes)
        usable = self._matchable(found, needed=2 * len(shares))
        counts, room = {}, min(len(usable), total - 2) - 2 * len(shares)
        for split, share in shares.items():
            # Each split takes 2 identities, and more while there is room.
            more = min(room, max(0, min(self.config.max_held_out, round(share * total)) - 2))
            counts[split], room = np.array([2 + more]), room - more
        units, alike = _hashes(found.classes), np.zeros(len(usable), np.int64)
        if groups is None:
            chosen = choose(units[usable], counts, seed)
            chosen = fold.take(chosen, units[usable], alike, seed, "identities") if fold else chosen
        else:
            people = ~is_distractor(found)
            units[found.labels[people]] = linked(units[found.labels[people]], groups[people])
            chosen = cut_groups(units[usable], alike, {s: n[0] / len(usable) for s, n in counts.items()}, seed, fold)
        taken = {split: np.isin(units, units[usable[mask]]) for split, mask in chosen.items()}
        for split, mask in taken.items():
            if chosen[split].sum() < 2:
                cause = f"Its {len(np.unique(units)):,} group(s) leave" if groups is not None else "data.folds leaves"
                raise RecipeError(
                    f"{found.images.folder} has {total:,} identities. {cause} fewer than the 2 that a {split} set "
                    "needs. Use fewer folds, a larger fraction or smaller groups."
                )
            held = f"{mask.sum():,} of {total:,} identities are held out as {split}"
            say(f"Note     {held}; each image queries the others.")
        return {split: mask[found.labels] for split, mask in taken.items()}

    def _matchable(self, found: SampleTable, needed: int) -> np.ndarray:
        """The labels of the identities whose images can find one another."""
        views = found.cameras if self.config.cameras and found.cameras is not None else np.arange(len(found.labels))
        # Whichever view an identity keeps here, it has a match if another of its images differs from that.
        one_view = np.zeros(len(found.classes), np.int64)
        one_view[found.labels] = views
        usable = np.unique(found.labels[(views != one_view[found.labels]) & ~is_distractor(found)])
        if needed > min(len(usable), len(found.classes) - 2):
            how = "two cameras (data.cameras=false asks for two images)" if views is found.cameras else "two images"
            raise RecipeError(
                f"{found.images.folder} has {len(found.classes):,} identities, {len(usable):,} of them with at "
                f"least {how}. Holding some out takes {needed} of those, and 2 more to train on. Add data, name "
                "data.val_root, or train without scores with trainer.limit_val_batches=0."
            )
        return usable

    def train_set(self, validates: bool) -> SampleTable:
        found = super().train_set(validates)
        if DISTRACTOR in found.classes:
            say("Note     Identity 0000 marks distractors, so its images are not trained on.")
            found = found.subset(~is_distractor(found))
        if len(found.classes) < 2:
            raise RecipeError(
                f"{found.images.folder} leaves {len(found.classes)} identity to train on, and it takes at least 2. "
                "Is data.root the folder that holds one folder per identity?"
            )
        return found


def _hashes(identities: list[str]) -> np.ndarray:
    return np.array([digest(os.fsencode(name)) for name in identities], np.uint64)


def image_numbers(query: SampleTable, gallery: SampleTable) -> tuple[np.ndarray, np.ndarray]:
    """A number for each query and gallery image, which they share where the query is in the gallery too.

    It may be there as a copy, as in VeRi-776, so files of one identity and size are compared.
    """
    numbers = np.arange(len(gallery.images))
    if query is gallery:
        return numbers, numbers

    def key(found: SampleTable, index: int) -> tuple[str, int]:
        return found.classes[found.labels[index]], _size(found.images, index)

    alike = defaultdict(list)
    for index in range(len(numbers)):
        alike[key(gallery, index)].append(index)
    own = len(numbers) + np.arange(len(query.images))
    digests: dict[int, str] = {}
    for index in range(len(own)):
        if candidates := alike.get(key(query, index)):
            wanted = _digest(query.images, index)
            digests |= {other: _digest(gallery.images, other) for other in candidates if other not in digests}
            if copies := [other for other in candidates if digests[other] == wanted]:
                own[index] = numbers[copies] = copies[0]
    return own, numbers


def _digest(images: ImageList, index: int) -> str:
    """Of an image's bytes. An unreadable file is reported when it is decoded."""
    source = images.source(index)
    with suppress(OSError):
        return hashlib.sha256(source.read_bytes() if isinstance(source, Path) else bytes(source)).hexdigest()[:16]
    return images.where(index)


def _size(images: ImageList, index: int) -> int:
    source = images.source(index)
    with suppress(OSError):
        return source.stat().st_size if isinstance(source, Path) else len(source)
    return 0
