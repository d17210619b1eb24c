"""Re-identification holds out whole identities, since a network is to tell apart people whom it has never seen."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.data.findings import Findings
from lightning_recipes.data.formats.datasets import Datasets
from lightning_recipes.data.formats.source import Columns
from lightning_recipes.data.labels.doubts import Labelling
from lightning_recipes.data.labels.tables import TABLE_SUFFIXES
from lightning_recipes.data.scanning import digest
from lightning_recipes.data.splits.dealing import linked
from lightning_recipes.data.splits.holdout import Masks, choose, cut_groups
from lightning_recipes.data.splits.reader import Splits
from lightning_recipes.reid.config import ReidDataConfig
from lightning_recipes.reid.layouts.pairs import ListedPairs, is_pair_list, read_pairs
from lightning_recipes.reid.layouts.parts import DISTRACTOR, IdentityImages, find_parts
from lightning_recipes.reid.layouts.pickled_pairs import holds_pickled_images


class ReidSplits(Splits[IdentityImages]):
    val_share, unit = 0.1, "identities"
    file_suffixes = (*TABLE_SUFFIXES, ".bin")
    config: ReidDataConfig

    def find(self, root: Path | Datasets, key: str, findings: Findings) -> dict[str, Callable[[], IdentityImages]]:
        """A query and a gallery are the test set, and the validation set too unless identities are to be held out."""
        if isinstance(root, Path) and is_pair_list(root):
            return dict.fromkeys(("val", "test"), cache(partial(read_pairs, root)))
        parts = find_parts(
            root, key, findings.errors.append, Columns(self.config.image_column, self.config.label_column)
        )
        if self.config.leave_out:
            parts = {part: cache(partial(self._kept, part, read)) for part, read in parts.items()}
        if "query" in parts:
            queries, gallery = parts.pop("query"), parts.pop("gallery")

            def benchmark() -> IdentityImages:
                return replace(gallery(), queries=queries())

            holds_out = key == "data.root" and "train" in parts and self._holds_out_val(parts["train"])
            parts = dict.fromkeys(["test"] if holds_out else ["val", "test"], benchmark) | parts
        return parts

    def _kept(self, part: str, read: Callable[[], IdentityImages]) -> IdentityImages:
        if part == "train":
            self.check_left_out(self.config.leave_out, read().identities)
        return read().without(self.config.leave_out)

    def labelling(self, found: IdentityImages) -> Labelling | None:
        return None if isinstance(found, ListedPairs) else found.labelling()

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

    def _given(self, split: str, findings: Findings | None = None) -> dict[str, IdentityImages]:
        if split == "val" and self._own_lists:
            return {f"val/{path.stem}": read_pairs(path) for path in self._own_lists}
        return super()._given(split, findings)

    def _read_groups(self, name: str, found: IdentityImages) -> None:
        if not isinstance(found, ListedPairs):
            super()._read_groups(name, found)

    def validates_on_benchmark(self) -> bool:
        """Whether the data's own queries and gallery, which are its test set, are the validation set too."""
        if self.config.val_root:
            return self.config.val_root in (self.config.root, self.config.test_root)
        return "test" in self._readers and self._readers["test"] is self._readers.get("val")

    def _holds_out_val(self, train: Callable[[], IdentityImages]) -> bool:
        """A saved run does so on its own data only."""
        asked = bool(self.config.val_fraction or self.fold)
        if not (self.saved and asked):
            return asked
        return "val" in self.saved.recall(train().images, self.names(train()), self.config.root)

    def names(self, found: IdentityImages) -> np.ndarray:
        return _hashes(found.identities)[found.labels]

    def strata(self, found: IdentityImages) -> np.ndarray:
        return found.labels

    def leaks(self, found: IdentityImages, held: np.ndarray) -> Iterator[str]:
        """None are sought: an identity is the group that shots, clips and folders belong to."""
        return iter(())

    def cut(self, found: IdentityImages, shares: dict[str, float], groups: np.ndarray | None) -> Masks:
        """Identities that have a group in common are held out together."""
        fold, seed, total = self.fold, self.config.split_seed, len(found.identities)
        usable = self._matchable(found, needed=2 * len(shares))
        counts, room = {}, min(len(usable), total - 2) - 2 * len(shares)
        for split, share in shares.items():
            # Each split takes 2 identities, and more while there is room.
            more = min(room, max(0, min(self.config.max_held_out, round(share * total)) - 2))
            counts[split], room = np.array([2 + more]), room - more
        units, alike = _hashes(found.identities), np.zeros(len(usable), np.int64)
        if groups is None:
            chosen = choose(units[usable], counts, seed)
            chosen = fold.take(chosen, units[usable], alike, seed, "identities") if fold else chosen
        else:
            people = ~found.is_distractor()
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

    def _matchable(self, found: IdentityImages, needed: int) -> np.ndarray:
        """The labels of the identities whose images can find one another."""
        views = found.cameras if self.config.cameras and found.cameras is not None else np.arange(len(found.labels))
        # Whichever view an identity keeps here, it has a match if another of its images differs from that.
        one_view = np.zeros(len(found.identities), np.int64)
        one_view[found.labels] = views
        usable = np.unique(found.labels[(views != one_view[found.labels]) & ~found.is_distractor()])
        if needed > min(len(usable), len(found.identities) - 2):
            how = "two cameras (data.cameras=false asks for two images)" if views is found.cameras else "two images"
            raise RecipeError(
                f"{found.images.folder} has {len(found.identities):,} identities, {len(usable):,} of them with at "
                f"least {how}. Holding some out takes {needed} of those, and 2 more to train on. Add data, name "
                "data.val_root, or train without scores with trainer.limit_val_batches=0."
            )
        return usable

    def train_set(self, validates: bool) -> IdentityImages:
        found = super().train_set(validates)
        if DISTRACTOR in found.identities:
            say("Note     Identity 0000 marks distractors, so its images are not trained on.")
            found = found.subset(~found.is_distractor())
        if len(found.identities) < 2:
            raise RecipeError(
                f"{found.images.folder} leaves {len(found.identities)} identity to train on, and it takes at least 2. "
                "Is data.root the folder that holds one folder per identity?"
            )
        return found


def _hashes(identities: list[str]) -> np.ndarray:
    return np.array([digest(os.fsencode(name)) for name in identities], np.uint64)
