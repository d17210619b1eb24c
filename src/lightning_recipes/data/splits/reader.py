"""Reading the train, val and test sets that a command asks for, whether or not the data comes with them."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.data.checks import examine, predicted_labels
from lightning_recipes.data.findings import Findings, first_few, ignore
from lightning_recipes.data.formats.finding import names_shards
from lightning_recipes.data.labels.tables import is_group_title
from lightning_recipes.data.listing import TABLE_SUFFIXES, ImageList, Joined, existing_folder
from lightning_recipes.data.scanning import HASH_VERSION, SAMPLED, conversion_losses, decode_all, name_hashes
from lightning_recipes.data.splits.groups import (
    group_hashes,
    likely_groups,
    near_copies,
    parted_groups,
    read_groups,
    report_overlap,
)
from lightning_recipes.data.splits.holdout import Fold, Masks, cut_images
from lightning_recipes.data.splits.saved import SavedSplit, TrainedOn
from lightning_recipes.data.table import ReadOptions, SampleTable, Sets
from lightning_recipes.data.walker import Walker
from lightning_recipes.schema.data import SPLIT_KEYS, DataConfig, is_column
from lightning_recipes.schema.spec import as_range


class Splits:
    """Reads the splits that a command asks for. A task supplies `walker_type`, and perhaps a `cut` of its own.

    Sets go by name: `train`, `val` or `test`, with `/SET` after it where a split has several. What is wrong but
    need not stop the reading goes to `findings`.
    """

    val_share: ClassVar[float]
    """What is held out for validation unless `data.val_fraction` says otherwise."""
    most_val_images: ClassVar[float] = np.inf
    """The size above which that share is lowered."""
    unit: ClassVar[str] = "images"
    """What is held out, for messages."""
    walker_type: ClassVar[type[Walker] | None] = None
    noun: ClassVar[str] = "set"
    """What data lacks when it has no usable split."""
    file_suffixes: ClassVar[tuple[str, ...]] = TABLE_SUFFIXES
    """The suffixes of the files, beside shards, that may stand for a set."""
    datasets: Any = None
    """The Dataset or DataFrame of each split, if a Python caller gave those in place of `data.root`."""

    def __init__(self, config: DataConfig, saved: SavedSplit | None = None, test_as_val: bool = False) -> None:
        """`saved` is from a run that is resumed or scored. `test_as_val` lets a test set stand in for a lacking one."""
        self.config, self.findings = config, Findings()
        self.saved = None if saved is None else SavedSplit.model_validate(saved)
        self.held: dict[str, SampleTable] = {}
        """What was cut from the training images."""
        self.trained_before: TrainedOn | None = None
        """The images that the starting weights were trained on, which a new cut avoids."""
        self.unlabelled: ImageList | None = None
        """Further images that are trained on."""
        self.fold = Fold(config.fold or 0, config.folds) if config.folds else None
        self.test_as_val = self.saved.test_as_val if self.saved else test_as_val
        self._fingerprints: dict[str, str] = {}
        self._scored_whole = False
        self.uncut: SampleTable | None = None
        """The training set before anything was held out."""
        self.labels_summary: str | None = None
        """The first classes or identities that were read, and where they came from."""

    def find(self, root: Path, key: str, findings: Findings) -> Sets:
        """Returns a reader for each split under the path that `key` names. Data with no splits is all `train`."""
        assert self.walker_type
        return self.walker_type(self.config, findings, key).find(root)

    def examine(self, found: SampleTable, root: str | None) -> None:
        """Looks for signs that the set is not what it was taken for."""
        options = ReadOptions.of(self.config, ignore, kind=self.walker_type and self.walker_type.kind)
        examine(found, Path(root) if root else None, options, self.findings)
        self.labels_summary = found.summary() if found.kind else None

    @cached_property
    def _readers(self) -> Sets:
        root = self.datasets or _existing(self.config.root, "data.root", self.file_suffixes)
        readers = self.find(root, "data.root", self.findings)
        self.test_as_val &= "test" in readers and not ("val" in readers or self._asks_for("val"))
        return readers | ({"val": readers["test"]} if self.test_as_val else {})

    def _asks_for(self, split: str) -> bool:
        return self._is_fold(split) or any(getattr(self.config, f"{split}_{key}") for key in ("fraction", "root"))

    def _is_fold(self, split: str) -> bool:
        """A fold takes the place of the data's own validation set."""
        return split == "val" and bool(self.fold)

    def _has(self, split: str) -> bool:
        is_named = bool(getattr(self.config, f"{split}_root", None))
        return is_named or (split in self._readers and not self._is_fold(split))

    def _given(self, split: str, findings: Findings | None = None) -> dict[str, SampleTable]:
        """The sets of a split that the data comes with."""
        key = f"data.{split}_root"
        if not (roots := getattr(self.config, f"{split}_root", None)):
            if split not in self._readers:
                raise self._lacks(split)
            return {split: self._readers[split]()}
        sets = {}
        named = {split: roots} if isinstance(roots, str) else {f"{split}/{name}": root for name, root in roots.items()}
        for name, root in named.items():
            readers = self.find(_existing(root, key, self.file_suffixes), key, findings or self.findings)
            if split not in readers and len(readers) != 1:
                raise RecipeError(f"{key}={root} has no {split} {self.noun}. Name that set's own folder.")
            sets[name] = readers.get(split, next(iter(readers.values())))()
        return sets

    def _lacks(self, split: str) -> RecipeError:
        fixes = {
            "train": f"It has only {' and '.join(self._readers)}.",
            "val": "Name one with data.val_root=DIR" + ", or use split=test" * ("test" in self._readers) + ".",
            "test": "Name one with data.test_root=DIR, or hold one out when training with data.test_fraction=0.1.",
        }
        return RecipeError(f"data.root={self.config.root or 'the Dataset'} has no {split} {self.noun}. {fixes[split]}")

    def read(self, splits: Collection[str]) -> dict[str, SampleTable]:
        with self.findings.explaining():
            sets = {"train": self.train_set("val" in splits)} if "train" in splits else {}
            for split in (split for split in splits if split != "train"):
                sets |= self._beside(sets["train"], split) if "train" in sets else self._for_scoring(split)
        sets = self._checked(sets)
        if self.saved and "train" not in sets:
            for name, found in sets.items():
                self.saved.trained.warn_of(name, found.images)
                self.saved.warn_of_groups(name, () if name in self.held else found.group_names())
        if sets and "train" not in sets and not self.held:
            self.examine(next(iter(sets.values())), None if self._asks_for(next(iter(splits))) else self.config.root)
        if sets and hasattr(self.config, "pixel_range"):
            images = Joined([found.images for found in sets.values()])
            self.findings.warnings += conversion_losses(images, as_range(self.config.pixel_range), SAMPLED)
        return sets

    def read_all(self, validates: bool) -> dict[str, SampleTable]:
        """Reads all that a run would, and the test set, for `check`. A set that fails does not hide the others."""
        sets: dict[str, SampleTable] = {}
        with self.findings.accounting():
            for split in ("train", "val", "test"):
                with self.findings.listing():
                    sets |= {split: self.train_set(validates)} if split == "train" else self._if_there(split, sets)
        return self._checked(sets)

    def read_given(self) -> dict[str, SampleTable]:
        """Reads every set that the data comes with, for `audit`, even if none is for training. Nothing is cut."""
        with self.findings.explaining():
            sets = self._given("train") if self._has("train") or not self._readers else {}
            for found in sets.values():
                self.examine(found, self.config.root)
            sets |= self._if_there("val", sets) | self._if_there("test", sets)
            first = next(iter(sets))
            sets[first] = self._with_groups(first, sets[first])
        return self._checked(sets)

    def held_out(self, sets: Mapping[str, SampleTable]) -> list[ImageList]:
        """Returns the images of every set that may be scored, also of those that are not among these `sets`."""
        found = {name: table for name, table in sets.items() if name != "train"} | self.held
        for split in {"val", "test"} - {name.partition("/")[0] for name in found}:
            with suppress(RecipeError):  # A set need not be there until it is scored.
                found |= self._given(split, Findings())
        return [table.images for table in found.values()]

    def _if_there(self, split: str, sets: Mapping[str, SampleTable]) -> dict[str, SampleTable]:
        """Returns a split's sets, unless the data lacks it or it is only another name for the validation set."""
        is_separate = split == "val" or self.config.val_root or self.config.test_root
        is_own = self._has(split) and (is_separate or self._readers[split] is not self._readers.get("val"))
        if is_own or (split in self.held and "train" in sets):
            return self._beside(sets["train"], split) if "train" in sets else self._given(split)
        return {}

    def _checked(self, sets: dict[str, SampleTable]) -> dict[str, SampleTable]:
        """Gives the scored sets their groups, and reports the groups that the data's own splits part."""
        for name in (name for name in sets if name != "train" and name not in self.held):
            self.findings.misreadings += predicted_labels(sets[name])
            try:
                sets[name] = self._with_groups(name, sets[name])
            except RecipeError as error:  # Data that is only scored need not have the run's column.
                unchecked = f"The {name} set cannot be checked for groups that are trained on. {error}"
                self.findings.warnings += [unchecked] * ("train" in sets)
        self.findings.warnings += parted_groups(sets, self.config.group_by)
        return sets

    def readable(self, name: str, found: SampleTable) -> SampleTable:
        """Returns a set without the samples that do not decode, if `data.skip_unreadable` is set."""
        if not getattr(self.config, "skip_unreadable", False):
            return found
        failures: dict[int, str] = {}
        for images in filter(None, (found.inputs, found.images)):
            failures |= decode_all(images, f"Reading {name}")[0]
        if len(failures) == len(found):
            raise RecipeError(f"No {name} image can be read.\n{first_few(failures.values())}")
        if failures:
            warn(f"Skipping {len(failures):,} of the {len(found):,} {name} images.\n{first_few(failures.values())}")
        found = found.subset(~np.isin(np.arange(len(found)), list(failures)))
        queries = found.queries and self.readable(f"{name} queries", found.queries)
        return replace(
            found, queries=queries, gallery=found.gallery and self.readable(f"{name} gallery", found.gallery)
        )

    def origin(self) -> str:
        """Says for a summary where the sets came from, if the data does not have them."""
        if self._scored_whole:
            return "; all of the data, since it has no splits"
        if self.held:
            fold = f" (fold {self.fold.index} of {self.fold.count})" if self.fold else ""
            held = " and ".join(split + fold * (split == "val") for split in self.held)
            names = sorted(set(self.uncut.groups) - {""}) if self.uncut and self.uncut.groups is not None else []
            groups = f" from {len(names):,} groups ({format_truncated(names, 3)})" if names else ""
            return f"; {held} held out{groups} with data.split_seed={self.config.split_seed}"
        return "; val is the test set" if self.test_as_val and not self.config.val_root else ""

    def record(self, train: SampleTable) -> SavedSplit:
        """What the run saves of this division."""
        then = self.saved.scored if self.saved else {}
        for name, now in self._fingerprints.items():
            if then.get(name, now) != now:
                warn(f"The {name} set has other images than the run started with, so earlier scores do not compare.")
        held = {split: (found.images, self.names(found)) for split, found in self.held.items()}
        images = Joined([train.images, self.unlabelled]) if self.unlabelled else train.images
        trained = TrainedOn.of(images, self.saved.trained.hash_version if self.saved else HASH_VERSION)
        more = {"root": self.config.root, "keys": self.config.model_dump(include={*SPLIT_KEYS})}
        groups = () if train.groups is None else train.groups
        return SavedSplit.of(trained, held, groups, test_as_val=self.test_as_val, scored=self._fingerprints, **more)

    # Training

    def train_set(self, validates: bool) -> SampleTable:
        if self.fold and self.config.val_root:
            raise RecipeError("data.folds and data.val_root each give the validation set. Set one of them to null.")
        if self.fold and "val" in self._readers:
            say("Note     The folds are cut from the training set. The data's own validation set is not used.")
        self.examine(whole := self._given("train")["train"], self.config.root)
        self.uncut = self._with_groups("train", whole)
        found = self._hold_out(self.uncut, validates)
        if self.config.test_root:
            with suppress(RecipeError):  # A test set need not be there until it is scored.
                report_overlap(found, self._given("test", Findings()), self.findings)
        return found

    def _beside(self, train: SampleTable, split: str) -> dict[str, SampleTable]:
        """The sets of `val` or `test` that go with what `train_set` gave."""
        if split in self.held and not self._has(split):
            return {split: self.held[split]}
        sets = self._given(split)
        report_overlap(train, sets, self.findings)
        self._fingerprints |= {name: found.images.fingerprint() for name, found in sets.items()}
        return sets

    # Scoring

    def _for_scoring(self, split: str) -> dict[str, SampleTable]:
        """The data's own set; else what the run held out of this very data; else all of data that has no splits."""
        if self._has(split):
            return self._given(split)
        may_cut = split in self.saved.held_names if self.saved else self._asks_for(split)
        if "train" not in self._readers or not (len(self._readers) == 1 or may_cut):
            return self._given(split)
        whole = self._readers["train"]()
        with suppress(RecipeError) if self.saved else nullcontext():  # A saved split is recalled without its groups.
            whole = self._with_groups("train", whole) if may_cut else whole
        masks = self._recall(whole) if self.saved else self._cut_anew(whole, validates=False) if may_cut else {}
        if split in masks:
            if not masks[split].any():
                raise RecipeError(
                    f"{self.config.root} has no held-out {split} image. To score all that is there, name it as "
                    f"data.{split}_root."
                )
            self.held[split] = whole.subset(masks[split])
            return {split: self.held[split]}
        if split in self._readers:  # A run on a fold is scored on other data.
            return self._given(split)
        # A run's own training data is no test set.
        if masks or len(self._readers) > 1 or (split == "test" and self.saved and self.saved.root == self.config.root):
            raise self._lacks(split)
        self._scored_whole = True
        return {split: whole}

    # Holding out

    def cut(self, found: SampleTable, shares: dict[str, float], groups: np.ndarray | None) -> Masks:
        """Choose the images to hold out. Those with the same hash in `groups` stay together."""
        return cut_images(found.images, shares, self.config.split_seed, found.strata(), groups, self.fold)

    def leaks(self, found: SampleTable, held: np.ndarray) -> Iterable[str]:
        """Returns signs that a new cut has parted images which belong together."""
        by, pixel_range = self.config.group_by, as_range(getattr(self.config, "pixel_range", None))
        named = list(likely_groups(found, held)) if by is None and found.groups is None else []
        return named if named or by is False else near_copies(found.images, held, pixel_range, found.groups is not None)

    def names(self, found: SampleTable) -> np.ndarray:
        """Returns the hash of the name under which a run remembers that each image was held out."""
        return name_hashes(found.images)

    def _with_groups(self, name: str, found: SampleTable) -> SampleTable:
        """Fills a set's group column by `data.group_by`, which wins over a pattern's."""
        if (by := self.config.group_by) is None or by is False:
            return found if by is None else replace(found, groups=None)
        split, _, part = name.partition("/")
        roots: Any = getattr(self.config, f"{split}_root", None) or self.config.root
        groups = read_groups(by, found, Path((roots[part] if part else roots) or found.images.folder), split)
        if len(loose := np.flatnonzero(groups == "")):
            self.findings.warnings.append(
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
            self.findings.warnings += self.leaks(found, held)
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
            shares.pop("val", None)
            shares = {"val": (1 - shares.get("test", 0)) / self.fold.count} | shares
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
            warn("The starting weights, or a teacher, were trained on images now held out, so the scores are too high.")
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


def read_for_pack(walker_type: type[Walker], root: Path, skip_missing: bool, keys: Any) -> dict[str, SampleTable]:
    """Returns every labelled set as the data has it, with the columns that may hold groups as `others`."""
    findings, sets = Findings(), {}
    walker = walker_type(keys, findings, "input")
    with findings.explaining():
        for name, read in walker.find(root).items():
            found, by = read(), walker.options.group_by
            columns = {title: found.column(title) for title in found.images.column_names() if is_group_title(title)}
            columns |= {} if found.groups is None else {"group": found.groups}
            columns |= {by: read_groups(by, found, root, name)} if by and by != "folder" and is_column(by) else {}
            sets[name] = replace(found, others={**found.others, **{t: c for t, c in columns.items() if c is not None}})
        if "train" in sets:
            examine(sets["train"], root, walker.options, findings)
    findings.raise_or_warn(skip_missing, key="skip_unreadable")
    return sets


def _existing(root: str | None, key: str, suffixes: Collection[str]) -> Path:
    """A folder, a label file, a list of pairs, a shard or a pattern of shards."""
    if root and ((Path(root).suffix.lower() in suffixes and Path(root).is_file()) or names_shards(Path(root))):
        return Path(root)
    return existing_folder(root, key)
