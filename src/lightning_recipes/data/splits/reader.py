"""Reading the train, val and test sets that a command asks for, whether or not the data comes with them."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError, nearest, some
from lightning_recipes.data.companions import companion_images
from lightning_recipes.data.findings import Findings
from lightning_recipes.data.formats.finding import names_shards
from lightning_recipes.data.labels.doubts import predicted_labels
from lightning_recipes.data.labels.tables import TABLE_SUFFIXES
from lightning_recipes.data.labels.unused import unused_label_files
from lightning_recipes.data.listing import Joined, existing_folder
from lightning_recipes.data.splits.holder import HoldsOut, S
from lightning_recipes.data.splits.leaks import parted_groups
from lightning_recipes.data.splits.overlap import report_overlap
from lightning_recipes.data.splits.saved import SavedSplit
from lightning_recipes.data.survey import SAMPLED, conversion_losses
from lightning_recipes.schema.data import DataConfig
from lightning_recipes.schema.spec import as_range


class Splits(HoldsOut[S]):
    """Reads the splits that a command asks for. A task supplies `find`, and `strata` or a `cut` of its own.

    Sets go by name: `train`, `val` or `test`, with `/SET` after it where a split has several. What is wrong but
    need not stop the reading goes to `findings`.
    """

    noun: ClassVar[str] = "set"
    """What data lacks when it has no usable split."""
    file_suffixes: ClassVar[tuple[str, ...]] = TABLE_SUFFIXES
    """Of the files, beside shards, that may stand for a set."""
    datasets: Any = None
    """By split, the Datasets that a Python caller gave in place of `data.root`, for a task whose `find` takes them."""

    def __init__(self, config: DataConfig, saved: SavedSplit | None = None, test_as_val: bool = False) -> None:
        """`saved` is from a run that is resumed or scored. `test_as_val` lets a test set stand in for a lacking one."""
        super().__init__(config, saved)
        self.test_as_val = self.saved.test_as_val if self.saved else test_as_val
        self._fingerprints: dict[str, str] = {}
        self._scored_whole = False
        self.labels_summary: str | None = None
        """The first classes or identities that were read, and where they came from."""

    @abstractmethod
    def find(self, root: Path, key: str, findings: Findings) -> dict[str, Callable[[], S]]:
        """A reader for each split under the path that `key` names. Data with no splits is all `train`.

        Sets are read on demand, so that scoring never lists the training images.
        """

    def check_left_out(self, left_out: Collection[str], names: Collection[str]) -> None:
        for name in (name for name in left_out if name not in names):
            self.findings.doubts.append(f"data.leave_out names {name}, which no image has.{nearest(name, names)}")

    def _examine(self, found: S, root: str | None) -> None:
        """Look for signs that the set is not what it was taken for."""
        doubts = self.findings.doubts
        doubts += companion_images(found.images)
        if labelling := self.labelling(found):
            self.labels_summary = labelling.summary()
            doubts += labelling.doubts(bool(self.config.group_by))
            doubts += unused_label_files(labelling, Path(root), self.findings.label_files) if root else []

    def _examine_scored(self, sets: Mapping[str, S]) -> None:
        for name, found in sets.items():
            if name != "train" and (labelling := self.labelling(found)):
                self.findings.doubts += predicted_labels(labelling)

    @cached_property
    def _readers(self) -> dict[str, Callable[[], S]]:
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

    def _given(self, split: str, findings: Findings | None = None) -> dict[str, S]:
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

    def read(self, splits: Collection[str]) -> dict[str, S]:
        with self.findings.explaining(), self.findings.accounting():
            sets = {"train": self.train_set("val" in splits)} if "train" in splits else {}
            for split in (split for split in splits if split != "train"):
                sets |= self._beside(sets["train"], split) if "train" in sets else self._for_scoring(split)
        if self.saved and "train" not in sets:
            for name, found in sets.items():
                self.saved.trained.warn_of(name, found.images)
                if self.saved.trained_groups and name not in self.held:
                    with suppress(RecipeError):  # Other data need not have the run's column.
                        self._read_groups(name, found)
                        self.saved.warn_of_groups(name, self.groups.get(name, ()))
        self._check_groups(sets)
        self._examine_scored(sets)
        if sets and "train" not in sets and not self.held:
            self._examine(next(iter(sets.values())), None if self._asks_for(next(iter(splits))) else self.config.root)
        if sets and hasattr(self.config, "pixel_range"):
            images = Joined([found.images for found in sets.values()])
            self.findings.doubts += conversion_losses(images, as_range(self.config.pixel_range), SAMPLED)
        return sets

    def read_all(self, validates: bool) -> dict[str, S]:
        """For `check`: all that a run would read, and the test set. A set that fails does not hide the others."""
        sets: dict[str, S] = {}
        with self.findings.accounting():
            with self.findings.listing():
                sets["train"] = self.train_set(validates)
            for split in ("val", "test"):
                with self.findings.listing():
                    if split in self.held or (self._has(split) and not self._is_stand_in(split)):
                        sets |= self._beside(sets["train"], split) if "train" in sets else self._given(split)
        self._check_groups(sets)
        self._examine_scored(sets)
        return sets

    def read_given(self) -> dict[str, S]:
        """For `audit`: every set that the data comes with, even if none is for training. Nothing is cut."""
        sets: dict[str, S] = {}
        with self.findings.explaining(), self.findings.accounting():
            if self._has("train") or not self._readers:
                sets = self._given("train")
                self._examine(sets["train"], self.config.root)
            for split in ("val", "test"):
                if self._has(split) and not self._is_stand_in(split):
                    sets |= self._beside(sets["train"], split) if "train" in sets else self._given(split)
            self._read_groups(*next(iter(sets.items())))
        self._check_groups(sets)
        return sets

    def _check_groups(self, sets: Mapping[str, S]) -> None:
        """Report the groups that the data's own splits part."""
        if not (self.config.group_by and "train" in sets):
            return
        for name in (name for name in sets if name not in self.groups):
            try:
                self._read_groups(name, sets[name])
            except RecipeError as error:
                self.findings.doubts.append(f"The {name} set cannot be checked for groups that are trained on. {error}")
        self.findings.doubts += parted_groups(self.groups, self.config.group_by)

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
        names = sorted({group for split in ("train", *self.held) for group in self.groups.get(split, ())} - {""})
        return f" from {len(names):,} groups ({some(names, 3)})" if names else ""

    def record(self, train: S) -> SavedSplit:
        """What the run saves of this division."""
        then = self.saved.scored if self.saved else {}
        for name, now in self._fingerprints.items():
            if then.get(name, now) != now:
                warn(f"The {name} set has other images than the run started with, so earlier scores do not compare.")
        return self._saved_as(train, test_as_val=self.test_as_val, scored=self._fingerprints)

    # Training

    def train_set(self, validates: bool) -> S:
        if self.fold and self.config.val_root:
            raise RecipeError("data.folds and data.val_root each give the validation set. Set one of them to null.")
        if self.fold and "val" in self._readers:
            say("Note     The folds are cut from the training set. The data's own validation set is not used.")
        whole = self.uncut = self._given("train")["train"]
        self._examine(whole, self.config.root)
        found = self._hold_out(whole, validates)
        if self.config.test_root:
            with suppress(RecipeError):  # A test set need not be there until it is scored.
                report_overlap(found.images, self._given("test", Findings()), self.findings)
        return found

    def _beside(self, train: S, split: str) -> dict[str, S]:
        """The sets of `val` or `test` that go with what `train_set` gave."""
        if split in self.held and not self._has(split):
            return {split: self.held[split]}
        sets = self._given(split)
        report_overlap(train.images, sets, self.findings)
        self._fingerprints |= {name: found.images.fingerprint() for name, found in sets.items()}
        return sets

    # Scoring

    def _for_scoring(self, split: str) -> dict[str, S]:
        """The data's own set; else what the run held out of this very data; else all of data that has no splits."""
        if self._has(split):
            return self._given(split)
        may_cut = split in self.saved.held_names if self.saved else self._asks_for(split)
        if "train" not in self._readers or not (len(self._readers) == 1 or may_cut):
            return self._given(split)
        whole = self._readers["train"]()
        if may_cut and not self.saved:
            self._read_groups("train", whole)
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


def _existing(root: str | None, key: str, suffixes: Collection[str]) -> Path:
    """A folder, a label file, a list of pairs, a shard or a pattern of shards."""
    if root and ((Path(root).suffix.lower() in suffixes and Path(root).is_file()) or names_shards(Path(root))):
        return Path(root)
    return existing_folder(root, key)
