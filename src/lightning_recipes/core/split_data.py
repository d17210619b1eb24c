"""The DataModule of a data set on disk: reading its splits, checking them, and saving how it was divided."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any, ClassVar

import numpy as np

from lightning_recipes.base.console import warn
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.core.facts import Facts
from lightning_recipes.data.demos import Writers, resolve_demo
from lightning_recipes.data.samples import Batch, Samples
from lightning_recipes.data.scanning import content_hashes, digest
from lightning_recipes.data.splits.groups import group_hashes
from lightning_recipes.data.splits.reader import Splits
from lightning_recipes.data.splits.saved import READ_LIMIT, SavedSplit, TrainedOn
from lightning_recipes.data.table import SampleTable
from lightning_recipes.schema.data import DataConfig
from lightning_recipes.schema.section import checked


class SplitDataModule(TaskDataModule):
    """A task supplies `config_type`, `demos` and `samples`. Its constructor reads the sets and calls `add_sets`."""

    config_type: ClassVar[type[DataConfig]] = DataConfig
    demos: ClassVar[Writers] = {}
    """What `data.root=demo:NAME` writes."""
    labels_summary: str | None = None
    """For the opening of a run: the first classes or identities, and where they came from."""

    @classmethod
    def checked_config(cls, values: Mapping[str, Any]) -> Any:
        """The task's `data` keys, with a demo set's folder in place of its name."""
        config = checked(cls.config_type, values, "data.")
        config.root = resolve_demo(config.root, cls.demos)
        return config

    @abstractmethod
    def samples(self, name: str, found: SampleTable) -> Samples:
        """One set as the loader takes it. The set named `train` is augmented."""

    @abstractmethod
    def _reopened(self, **keys: Any) -> TaskDataModule:
        """Reads the same data again, with other `splits` and `saved_split`."""

    def test_dataloader(self) -> list[Iterable[Batch]]:
        """Reads the test set now, if it was not among the `splits`."""
        if not self.scored_sets["test"]:
            other = self._reopened(
                splits=["test"], saved_split=self.facts.split if self.train_set else self._saved_split
            )
            self.scored_sets["test"], self.groups = other.scored_sets["test"], self.groups | other.groups
        return super().test_dataloader()

    def targets(self, train: SampleTable) -> Any:
        """A number for each training image's target, by which a resumed run notices changed labels."""
        return np.zeros(0)

    def add_sets(self, source: Splits, sets: Mapping[str, SampleTable]) -> None:
        """Make the samples of each set, and note in `facts` how the data was divided."""
        self.origin = source.origin()
        """For a summary: where the sets came from, if the data does not have them."""
        self.labels_summary = source.labels_summary
        self._found, self._saved_split = dict(sets), source.saved
        for name, found in sets.items():
            if found.kind and found.groups is not None:
                self.groups[name] = group_hashes(found.groups, found.images)
            if name != "train":
                self.add_scored(self.samples(name, found))
                continue
            self.train_set = self.samples(name, found)
            self.facts.split = source.record(found)
            self.facts.fingerprint = self.facts.split.fingerprint(found.images, self.targets(found), source.saved)
            self.facts.source_fingerprint = _source_fingerprint(source, sets)

    def _fingerprint_against(self, then: SavedSplit) -> str:
        """Returns the fingerprint that this data would have in a run that was resumed with the split `then`."""
        train, version, resumed = self._found["train"], then.trained.hash_version, copy(self)
        if version != self.facts.split.trained.hash_version:
            resumed.facts = self.facts.model_copy(
                update={"split": SavedSplit(trained=TrainedOn.of(train.images, version))}
            )
        return resumed.facts.split.fingerprint(train.images, resumed.targets(train), then)

    def warn_if_changed(self, saved: Facts) -> None:
        then, is_fitting = saved.split, self.trainer and self.trainer.state.fn == "fit" and "train" in self._found
        is_compared = then == self._saved_split  # Reading the sets has warned of what it could.
        if is_fitting and saved.fingerprint:
            if saved.fingerprint != (self.facts.fingerprint if is_compared else self._fingerprint_against(then)):
                warn(
                    "The training data is not what the checkpoint was trained on. To hold out the same images as "
                    "then, give the DataModule the earlier one's facts.split as saved_split."
                )
            elif is_compared or saved.source_fingerprint in ("", self.facts.source_fingerprint):
                return
            else:
                warn("The validation data is not what the checkpoint was scored on, so earlier scores do not compare.")
        for name in (name for name in self._found if name != "train" and not is_compared):
            then.trained.warn_of(name, self._found[name].images)

    def summary(self) -> str:
        return super().summary() + self.origin


def _source_fingerprint(source: Splits, sets: Mapping[str, SampleTable]) -> str:
    """Digests the names and labels of the data's own training and validation sets, and all else that moves a cut."""
    uncut, parts = source.uncut, []
    assert uncut is not None
    for found in [uncut, *(sets[name] for name in sets if name.startswith("val") and name not in source.held)]:
        parts.append(found.images.fingerprint(*[found.labels] if found.kind else []))
    if source.held and len(uncut.images) <= READ_LIMIT:
        parts.append(uncut.images.fingerprint(content_hashes(uncut.images, version=1)))
        if uncut.groups is not None:
            parts.append(uncut.images.fingerprint(group_hashes(uncut.groups, uncut.images)))
    return f"{digest(' '.join(parts).encode()):016x}"
