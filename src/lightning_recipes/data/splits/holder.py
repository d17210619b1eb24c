"""Holding out validation and test images from data that comes without them, and keeping to that choice."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.data.findings import Findings
from lightning_recipes.data.scanning import HASH_VERSION, name_hashes
from lightning_recipes.data.splits.groups import group_hashes, read_groups
from lightning_recipes.data.splits.holdout import Fold, Masks, cut_images
from lightning_recipes.data.splits.leaks import likely_groups, near_copies
from lightning_recipes.data.splits.saved import SavedSplit, TrainedOn
from lightning_recipes.data.table import SampleTable
from lightning_recipes.schema.data import SPLIT_KEYS, DataConfig
from lightning_recipes.schema.spec import as_range


class HoldsOut(ABC):
    """The part of `Splits` that cuts a set anew, or recalls how a saved run cut it."""

    val_share: ClassVar[float]
    """What is held out for validation unless `data.val_fraction` says otherwise."""
    most_val_images: ClassVar[float] = np.inf
    """The size above which that share is lowered."""
    unit: ClassVar[str] = "images"
    """What is held out, for messages."""

    def __init__(self, config: DataConfig, saved: SavedSplit | None) -> None:
        self.config, self.findings = config, Findings()
        self.saved = None if saved is None else SavedSplit.model_validate(saved)
        self.held: dict[str, SampleTable] = {}
        """What was cut from the training images."""
        self.trained_before: TrainedOn | None = None
        """The images that the starting weights were trained on, which a new cut avoids."""
        self.fold = Fold(config.fold or 0, config.folds) if config.folds else None

    @abstractmethod
    def _has(self, split: str) -> bool:
        """Whether the data comes with this split."""

    def cut(self, found: SampleTable, shares: dict[str, float], groups: np.ndarray | None) -> Masks:
        """Choose the images to hold out. Those with the same hash in `groups` stay together."""
        return cut_images(found.images, shares, self.config.split_seed, found.strata(), groups, self.fold)

    def leaks(self, found: SampleTable, held: np.ndarray) -> Iterator[str]:
        """Signs that a new cut has parted images which belong together."""
        by = self.config.group_by
        if named := list(likely_groups(found, held) if by is None and found.groups is None else ()):
            yield from named
        elif by is not False:
            yield from near_copies(
                found.images, held, as_range(getattr(self.config, "pixel_range", None)), found.groups is not None
            )

    def names(self, found: SampleTable) -> np.ndarray:
        """For each image, the hash of the name under which a run remembers that it was held out."""
        return name_hashes(found.images)

    def _with_groups(self, name: str, found: SampleTable) -> SampleTable:
        """Fills a set's group column by `data.group_by`, which wins over a pattern's."""
        if (by := self.config.group_by) is None or by is False:
            return found if by is None else replace(found, groups=None)
        split, _, part = name.partition("/")
        roots: Any = getattr(self.config, f"{split}_root", None) or self.config.root
        groups = read_groups(by, found, Path((roots[part] if part else roots) or found.images.folder), split)
        if len(loose := np.flatnonzero(groups == "")):
            self.findings.doubts.append(
                f"data.group_by={by} gives no group for {len(loose):,} {name} image(s), so each counts as a group of "
                f"its own. One is {found.images.where(loose[0])}."
            )
        return replace(found, groups=groups)

    def _hold_out(self, found: SampleTable, validates: bool) -> SampleTable:
        """Put the sets that the data lacks into `held`, and return the rest."""
        masks = (recalled := self._recall(found)) or self._cut_anew(found, validates)
        self.held = {split: found.subset(mask) for split, mask in masks.items() if mask.any()}
        if not masks:
            return found
        if (held := np.any(list(masks.values()), axis=0)).all():
            raise RecipeError(f"{found.images.folder} has no images left but those that the run held out.")
        if self.held and not recalled:
            self.findings.doubts += self.leaks(found, held)
        return found.subset(~held)

    def _shares(self, found: SampleTable, validates: bool) -> dict[str, float]:
        """What each split takes of the training data."""
        config, default = self.config, min(self.val_share, self.most_val_images / len(found.images)) * validates
        asked = {"val": config.val_fraction or default, "test": config.test_fraction}
        shares = {split: share for split, share in asked.items() if share and not self._has(split)}
        for split in asked:
            if getattr(config, f"{split}_fraction") and split not in shares:
                say(f"Note     data.{split}_fraction is not used, since the data has a {split} set.")
        if self.fold:
            if config.val_fraction:
                warn("data.val_fraction has no effect with data.folds, since a fold is the validation set.")
            shares = {"val": (1 - shares.get("test", 0)) / self.fold.count} | {
                split: share for split, share in shares.items() if split != "val"
            }
        if sum(shares.values()) >= 1:
            both = " and ".join(f"data.{split}_fraction={share:g}" for split, share in shares.items())
            raise RecipeError(f"{both} leave nothing to train on.")
        return shares

    def _cut_anew(self, found: SampleTable, validates: bool) -> Masks:
        shares, groups = self._shares(found, validates), found.groups
        hashes = None if groups is None else group_hashes(groups, found.images)
        masks = self._unseen(found, self.cut(found, shares, hashes), hashes) if shares else {}
        for split in (split for split, mask in masks.items() if not mask.any()):
            without = "trainer.limit_val_batches=0" if split == "val" else "data.test_fraction=0"
            few = "different images" if groups is None else f"groups ({format_truncated(sorted(set(groups) - {''}))})"
            self.findings.errors.append(
                f"{found.images.folder} has too few {few} to hold out a {split} set. Name one with "
                f"data.{split}_root=DIR, or train without one with {without}."
            )
        return masks

    def _unseen(self, found: SampleTable, masks: Masks, groups: np.ndarray | None) -> Masks:
        """The cut, with images that the starting weights know, and their groups, replaced by others of their class."""
        if not self.trained_before:
            return masks
        units = np.arange(len(found.images)) if groups is None else groups
        seen = np.isin(units, units[self.trained_before.among(found.images)])
        held = np.any(list(masks.values()), axis=0)
        # Folds cannot give way, or they would overlap.
        if seen.all() or self.trained_before.sampled or (self.fold and (held & seen).any()):
            warn("The starting weights were trained on images that are now held out, so the scores are too high.")
            return masks
        labels, free, order = found.strata(), ~seen & ~held, units.argsort(kind="stable")
        for mask in masks.values():
            wanted, lost = np.bincount(labels[mask]), np.unique(labels[mask & seen])
            mask &= ~seen
            for label in lost:
                count = max(0, wanted[label] - (labels[mask] == label).sum())
                others = np.isin(units, units[order[(free & (labels == label))[order]][:count]])
                mask[others], free[others] = True, False
        return masks

    def _recall(self, whole: SampleTable) -> Masks:
        """What the saved run held out, if this is the data that it was cut from."""
        if not (self.saved and self.saved.held_names):
            return {}
        names = self.names(whole)
        masks = self.saved.recall(whole.images, names, self.config.root)
        for key, value in self.config.model_dump(include={*SPLIT_KEYS}, exclude_defaults=True).items():
            if masks and value != (saved := self.saved.keys.get(key)):
                raise RecipeError(f"data.{key} cannot change: the run's split is saved, with {saved}.")
        for split, mask in masks.items():
            if (count := len(np.unique(names[mask]))) < (then := self.saved.held_count(split)):
                warn(f"{then - count:,} of the {then:,} {split} {self.unit} that the run held out are gone or renamed.")
        return masks

    def _saved_as(self, train: SampleTable, **more: Any) -> SavedSplit:
        held = {split: (found.images, self.names(found)) for split, found in self.held.items()}
        keys, groups = self.config.model_dump(include={*SPLIT_KEYS}), () if train.groups is None else train.groups
        trained = TrainedOn.of(train.images, self.saved.trained.hash_version if self.saved else HASH_VERSION)
        return SavedSplit.of(trained, held, groups, root=self.config.root, keys=keys, **more)
