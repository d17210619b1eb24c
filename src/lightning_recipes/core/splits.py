"""Which images are trained on and which are scored, whether or not the data comes with splits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from lightning_recipes.core.console import say, warn
from lightning_recipes.core.errors import RecipeError
from lightning_recipes.core.findings import Findings
from lightning_recipes.core.holdout import Masks
from lightning_recipes.core.listing import FileList, ImageList, existing_folder
from lightning_recipes.core.provenance import SavedSplit
from lightning_recipes.core.scanning import name_marks
from lightning_recipes.core.schema import DataConfig

_KEYS = {"val_fraction", "test_fraction", "split_seed"}


class ImageSet(Protocol):
    """Images with whatever a task knows of each."""

    @property
    def images(self) -> ImageList: ...

    def subset(self, keep: np.ndarray) -> Any:
        """A set of the same kind, of the images where `keep` is true."""


S = TypeVar("S", bound=ImageSet)


class Splits(ABC, Generic[S]):
    """Reads the splits that a command asks for. A task supplies `find` and `cut`.

    Sets go by name: `train`, `val` or `test`, with `/SET` after it where a split has several. What is wrong but
    need not stop the reading goes to `findings`.
    """

    val_share: ClassVar[float]
    """What is held out for validation unless `data.val_fraction` says otherwise."""
    most_val_images: ClassVar[float] = np.inf
    """The size above which that share is lowered."""
    unit: ClassVar[str] = "images"
    """What is held out, for messages."""
    noun: ClassVar[str] = "set"
    """What data lacks when it has no usable split."""

    def __init__(self, config: DataConfig, saved: SavedSplit | None = None, test_as_val: bool = False) -> None:
        """`saved` is from a run that is resumed or scored. `test_as_val` lets a test set stand in for a lacking one."""
        self.config, self.saved, self.findings = config, saved, Findings()
        self.test_as_val = saved.test_as_val if saved else test_as_val
        self.held: dict[str, S] = {}
        """What was cut from the training images."""
        self._fingerprints: dict[str, str] = {}
        self._scored_whole = False

    @abstractmethod
    def find(self, root: Path, key: str, findings: Findings) -> dict[str, Callable[[], S]]:
        """A reader for each split under the path that `key` names. Data with no splits is all `train`.

        Sets are read on demand, so that scoring never lists the training images.
        """

    @abstractmethod
    def cut(self, found: S, shares: dict[str, float]) -> Masks:
        """Choose the images to hold out."""

    def names(self, found: S) -> np.ndarray:
        """For each image, the mark of the name under which a run remembers that it was held out."""
        return name_marks(found.images)

    @cached_property
    def _readers(self) -> dict[str, Callable[[], S]]:
        readers = self.find(_existing(self.config.root, "data.root"), "data.root", self.findings)
        self.test_as_val &= "test" in readers and not ("val" in readers or self._asks_for("val"))
        return readers | ({"val": readers["test"]} if self.test_as_val else {})

    def _asks_for(self, split: str) -> bool:
        return bool(getattr(self.config, f"{split}_fraction") or getattr(self.config, f"{split}_root"))

    def _has(self, split: str) -> bool:
        """Whether the data comes with this split."""
        return bool(getattr(self.config, f"{split}_root", None)) or split in self._readers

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
            readers = self.find(_existing(root, key), key, findings or self.findings)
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
        return RecipeError(f"data.root={self.config.root} has no {split} {self.noun}. {fixes[split]}")

    def read(self, splits: Collection[str]) -> dict[str, S]:
        with self.findings.explaining():
            sets = {"train": self.train_set("val" in splits)} if "train" in splits else {}
            for split in (split for split in splits if split != "train"):
                sets |= self._beside(sets["train"], split) if "train" in sets else self._for_scoring(split)
        if self.saved and "train" not in sets:
            for name, found in sets.items():
                self.saved.trained.warn_of(name, found.images)
        return sets

    def read_all(self, validates: bool) -> dict[str, S]:
        """For `check`: all that a run would read, and the test set. A set that fails does not hide the others."""
        sets: dict[str, S] = {}
        with self.findings.listing():
            sets["train"] = self.train_set(validates)
        for split in ("val", "test"):
            with self.findings.listing():
                if split in self.held or (self._has(split) and not self._is_stand_in(split)):
                    sets |= self._beside(sets["train"], split) if "train" in sets else self._given(split)
        return sets

    def _is_stand_in(self, split: str) -> bool:
        """Whether the split is only another name for one of the others."""
        separate = self.config.val_root or self.config.test_root
        return split == "test" and not separate and self._readers["test"] is self._readers.get("val")

    def origin(self) -> str:
        """For a summary: where the sets came from, if the data does not have them."""
        if self._scored_whole:
            return "; all of the data, since it has no splits"
        if self.held:
            return f"; {' and '.join(self.held)} held out with data.split_seed={self.config.split_seed}"
        return "; val is the test set" if self.test_as_val and not self.config.val_root else ""

    def record(self, train: S) -> SavedSplit:
        held = {split: (found.images, self.names(found)) for split, found in self.held.items()}
        then = self.saved.scored if self.saved else {}
        for name, now in self._fingerprints.items():
            if then.get(name, now) != now:
                warn(f"The {name} set has other images than the run started with, so earlier scores do not compare.")
        settings = {"root": self.config.root, "keys": self.config.model_dump(include=_KEYS)}
        return SavedSplit.of(train.images, held, test_as_val=self.test_as_val, scored=self._fingerprints, **settings)

    # Training

    def train_set(self, validates: bool) -> S:
        found = self._hold_out(self._given("train")["train"], validates)
        if self.config.test_root:
            with suppress(RecipeError):  # A test set need not be there until it is scored.
                self._keep_apart(found.images, self._given("test", Findings()))
        return found

    def _beside(self, train: S, split: str) -> dict[str, S]:
        """The sets of `val` or `test` that go with what `train_set` gave."""
        if split in self.held and not self._has(split):
            return {split: self.held[split]}
        sets = self._given(split)
        self._keep_apart(train.images, sets)
        self._fingerprints |= {name: found.images.fingerprint() for name, found in sets.items()}
        return sets

    def _hold_out(self, found: S, validates: bool) -> S:
        """Put the sets that the data lacks into `held`, and return the rest."""
        masks = self._recall(found) or self._cut_anew(found, validates)
        self.held = {split: found.subset(mask) for split, mask in masks.items() if mask.any()}
        if not masks:
            return found
        if (held := np.any(list(masks.values()), axis=0)).all():
            raise RecipeError(f"{found.images.folder} has no images left but those that the run held out.")
        return found.subset(~held)

    def _cut_anew(self, found: S, validates: bool) -> Masks:
        default = min(self.val_share, self.most_val_images / len(found.images)) * validates
        asked = {"val": self.config.val_fraction or default, "test": self.config.test_fraction}
        shares = {split: share for split, share in asked.items() if share and not self._has(split)}
        for split in asked:
            if getattr(self.config, f"{split}_fraction") and split not in shares:
                say(f"Note     data.{split}_fraction is not used, since the data has a {split} set.")
        if sum(shares.values()) >= 1:
            both = " and ".join(f"data.{split}_fraction={share:g}" for split, share in shares.items())
            raise RecipeError(f"{both} leave nothing to train on.")
        masks = self.cut(found, shares) if shares else {}
        for split in (split for split, mask in masks.items() if not mask.any()):
            without = "trainer.limit_val_batches=0" if split == "val" else "data.test_fraction=0"
            self.findings.errors.append(
                f"{found.images.folder} has too few different images to hold out a {split} set. Name one with "
                f"data.{split}_root=DIR, or train without one with {without}."
            )
        return masks

    def _keep_apart(self, train: ImageList, scored: dict[str, S]) -> None:
        for name, found in scored.items():
            shared = _in_both(train, found.images)
            if len(shared) == len(train) == len(found.images):
                self.findings.oddities.append(f"The {name} set is the training set, so its scores will be too high.")
            else:
                self.findings.errors += [f"{path} is in both train and {name}. Keep the sets apart." for path in shared]

    # Scoring

    def _for_scoring(self, split: str) -> dict[str, S]:
        """The data's own set; else what the run held out of this very data; else all of data that has no splits."""
        if self._has(split):
            return self._given(split)
        may_cut = split in self.saved.held_names if self.saved else self._asks_for(split)
        if "train" not in self._readers or not (len(self._readers) == 1 or may_cut):
            raise self._lacks(split)
        whole = self._readers["train"]()
        masks = self._recall(whole) if self.saved else self._cut_anew(whole, validates=False) if may_cut else {}
        if split in masks:
            if not masks[split].any():
                raise RecipeError(
                    f"{self.config.root} has no held-out {split} image. To score all that is there, name it as "
                    f"data.{split}_root."
                )
            self.held[split] = whole.subset(masks[split])
            return {split: self.held[split]}
        # A run's own training data is no test set.
        if masks or len(self._readers) > 1 or (split == "test" and self.saved and self.saved.root == self.config.root):
            raise self._lacks(split)
        self._scored_whole = True
        return {split: whole}

    def _recall(self, whole: S) -> Masks:
        """What the saved run held out, if this is the data that it was cut from."""
        if not (self.saved and self.saved.held_names):
            return {}
        names = self.names(whole)
        masks = self.saved.recall(whole.images, names, self.config.root)
        for key, value in self.config.model_dump(include=_KEYS, exclude_defaults=True).items() if masks else ():
            if value != self.saved.keys[key]:
                raise RecipeError(f"data.{key} cannot change: the run's split is saved, with {self.saved.keys[key]}.")
        for split, mask in masks.items():
            if (count := len(np.unique(names[mask]))) < (then := self.saved.held_count(split)):
                warn(f"{then - count:,} of the {then:,} {split} {self.unit} that the run held out are gone or renamed.")
        return masks


def _in_both(first: ImageList, second: ImageList) -> list[str]:
    """The files of two lists that have the same path. Only lists in nested folders can have any."""
    here, there = first.folder.resolve(), second.folder.resolve()
    nested = here.is_relative_to(there) or there.is_relative_to(here)
    if not (nested and isinstance(first, FileList) and isinstance(second, FileList)):
        return []
    paths = {f"{there}/{second.name(index)}" for index in range(len(second))}
    return [path for index in range(len(first)) if (path := f"{here}/{first.name(index)}") in paths]


def _existing(root: str | None, key: str) -> Path:
    """A folder, or a label file."""
    if root and Path(root).suffix.lower() in (".csv", ".tsv", ".txt") and Path(root).is_file():
        return Path(root)
    return existing_folder(root, key)
