"""Reading the train, val and test sets that a command asks for, whether or not the data comes with them."""

from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.data.doubts import examine, predicted_labels
from lightning_recipes.data.findings import Findings, first_few, ignore
from lightning_recipes.data.formats.finding import names_shards
from lightning_recipes.data.labels.sheets import TABLE_SUFFIXES
from lightning_recipes.data.labels.tables import is_group_title
from lightning_recipes.data.listing import Joined, existing_folder
from lightning_recipes.data.scanning import decode_all
from lightning_recipes.data.splits.groups import read_groups
from lightning_recipes.data.splits.holder import HoldsOut
from lightning_recipes.data.splits.leaks import parted_groups, report_overlap
from lightning_recipes.data.splits.saved import SavedSplit
from lightning_recipes.data.survey import SAMPLED, conversion_losses
from lightning_recipes.data.table import ReadOptions, SampleTable, Sets
from lightning_recipes.data.walker import Walker
from lightning_recipes.schema.data import DataConfig, is_column
from lightning_recipes.schema.spec import as_range


class Splits(HoldsOut):
    """Reads the splits that a command asks for. A task supplies `walker_type`, and perhaps a `cut` of its own.

    Sets go by name: `train`, `val` or `test`, with `/SET` after it where a split has several. What is wrong but
    need not stop the reading goes to `findings`.
    """

    walker_type: ClassVar[type[Walker] | None] = None
    noun: ClassVar[str] = "set"
    """What data lacks when it has no usable split."""
    file_suffixes: ClassVar[tuple[str, ...]] = TABLE_SUFFIXES
    """Of the files, beside shards, that may stand for a set."""
    datasets: Any = None
    """By split, the Datasets or DataFrames that a Python caller gave in place of `data.root`."""

    def __init__(self, config: DataConfig, saved: SavedSplit | None = None, test_as_val: bool = False) -> None:
        """`saved` is from a run that is resumed or scored. `test_as_val` lets a test set stand in for a lacking one."""
        super().__init__(config, saved)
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
        self.labels_summary = found.summary() if found.kind else None
        options = ReadOptions.of(self.config, ignore, kind=self.walker_type and self.walker_type.kind)
        examine(found, Path(root) if root else None, options, self.findings)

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
        with self.findings.explaining(), self.findings.accounting():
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
            self.findings.doubts += conversion_losses(images, as_range(self.config.pixel_range), SAMPLED)
        return sets

    def read_all(self, validates: bool) -> dict[str, SampleTable]:
        """For `check`: all that a run would read, and the test set. A set that fails does not hide the others."""
        sets: dict[str, SampleTable] = {}
        with self.findings.accounting():
            with self.findings.listing():
                sets["train"] = self.train_set(validates)
            for split in ("val", "test"):
                with self.findings.listing():
                    if split in self.held or (self._has(split) and not self._is_stand_in(split)):
                        sets |= self._beside(sets["train"], split) if "train" in sets else self._given(split)
        return self._checked(sets)

    def read_given(self) -> dict[str, SampleTable]:
        """For `audit`: every set that the data comes with, even if none is for training. Nothing is cut."""
        sets: dict[str, SampleTable] = {}
        with self.findings.explaining(), self.findings.accounting():
            if self._has("train") or not self._readers:
                sets = self._given("train")
                self.examine(sets["train"], self.config.root)
            for split in ("val", "test"):
                if self._has(split) and not self._is_stand_in(split):
                    sets |= self._beside(sets["train"], split) if "train" in sets else self._given(split)
            first = next(iter(sets))
            sets[first] = self._with_groups(first, sets[first])
        return self._checked(sets)

    def _checked(self, sets: dict[str, SampleTable]) -> dict[str, SampleTable]:
        """Gives the scored sets their groups, and reports the groups that the data's own splits part."""
        for name in (name for name in sets if name != "train" and name not in self.held):
            self.findings.misread += predicted_labels(sets[name])
            try:
                sets[name] = self._with_groups(name, sets[name])
            except RecipeError as error:  # Data that is only scored need not have the run's column.
                unchecked = f"The {name} set cannot be checked for groups that are trained on. {error}"
                self.findings.doubts += [unchecked] * ("train" in sets)
        self.findings.doubts += parted_groups(sets, self.config.group_by)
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
        return replace(found, queries=self.readable(f"{name} query", found.queries)) if found.queries else found

    def _is_stand_in(self, split: str) -> bool:
        """Whether the split is only another name for one of the others."""
        separate = self.config.val_root or self.config.test_root
        return split == "test" and not separate and self._readers["test"] is self._readers.get("val")

    def origin(self) -> str:
        """For a summary: where the sets came from, if the data does not have them."""
        if self._scored_whole:
            return "; all of the data, since it has no splits"
        if self.held:
            fold = f" (fold {self.fold.index} of {self.fold.count})" if self.fold else ""
            held = " and ".join(split + fold * (split == "val") for split in self.held)
            return f"; {held} held out{self._by_groups()} with data.split_seed={self.config.split_seed}"
        return "; val is the test set" if self.test_as_val and not self.config.val_root else ""

    def _by_groups(self) -> str:
        names = sorted(set(self.uncut.groups) - {""}) if self.uncut and self.uncut.groups is not None else []
        return f" from {len(names):,} groups ({format_truncated(names, 3)})" if names else ""

    def record(self, train: SampleTable) -> SavedSplit:
        """What the run saves of this division."""
        then = self.saved.scored if self.saved else {}
        for name, now in self._fingerprints.items():
            if then.get(name, now) != now:
                warn(f"The {name} set has other images than the run started with, so earlier scores do not compare.")
        return self._saved_as(train, test_as_val=self.test_as_val, scored=self._fingerprints)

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


def read_for_pack(walker_type: type[Walker], root: Path, skip_missing: bool, keys: Any) -> dict[str, SampleTable]:
    """Returns every labelled set as the data has it, with the columns that may hold groups as `others`."""
    findings, sets = Findings(), {}
    walker = walker_type(keys, findings, "input")
    with findings.explaining(), findings.accounting():
        for name, read in walker.find(root).items():
            found, by = read(), walker.options.group_by
            columns = {title: found.column(title) for title in found.images.column_names() if is_group_title(title)}
            columns |= {} if found.groups is None else {"group": found.groups}
            columns |= {by: read_groups(by, found, root, name)} if by and by != "folder" and is_column(by) else {}
            sets[name] = replace(found, others={**found.others, **{t: c for t, c in columns.items() if c is not None}})
        if "train" in sets:
            examine(sets["train"], root, walker.options, findings)
    findings.settle(skip_missing, key="skip_unreadable")
    return sets


def _existing(root: str | None, key: str, suffixes: Collection[str]) -> Path:
    """A folder, a label file, a list of pairs, a shard or a pattern of shards."""
    if root and ((Path(root).suffix.lower() in suffixes and Path(root).is_file()) or names_shards(Path(root))):
        return Path(root)
    return existing_folder(root, key)
