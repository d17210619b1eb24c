"""What reading any layout gives."""

import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lightning_recipes.data.labels.doubts import Labelling
from lightning_recipes.data.labels.tags import parted
from lightning_recipes.data.listing import FileList, ImageList


@dataclass(frozen=True)
class LabelledImages:
    images: ImageList
    classes: list[str]
    """The names that occur in this set."""
    labels: np.ndarray
    """Positions in this set's own `classes`."""
    numbered: bool = False
    """Whether the names may be positions in a list of classes that the data lacks, as in Caffe's files."""
    source: Path | str | None = None
    """The label file, or words for another source. None where the labels are the images' folders."""
    multi_label: bool = False
    """Whether each of `classes` is a combination of tags, such as `sea|sunset`. It is empty for no tag."""
    stated: Sequence[str] = ()
    """The names of label 0, 1 and so on, where the data lists them. Some may not occur."""

    @classmethod
    def of(cls, images: ImageList, names: Sequence[str], labels: np.ndarray, stated: bool = False) -> "LabelledImages":
        """From positions in a list that may hold unused or repeated names. With `stated`, its order counts."""
        # As label files are read. macOS stores an accent apart from its letter.
        names = [" ".join(unicodedata.normalize("NFC", name).split()) for name in names]
        classes = sorted({names[label] for label in np.unique(labels)})
        positions = {name: position for position, name in enumerate(classes)}
        labels = np.array([positions.get(name, -1) for name in names], np.int32)[labels]
        return cls(images, classes, labels, stated=names if stated else ())

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, keep: np.ndarray) -> "LabelledImages":
        """The images where `keep` is true."""
        if keep.all():
            return self
        kept = self.of(self.images.subset(np.flatnonzero(keep)), self.classes, self.labels[keep])
        return replace(self, images=kept.images, classes=kept.classes, labels=kept.labels)

    def without(self, classes: Collection[str]) -> "LabelledImages":
        return self.subset(self.labelling().kept_without(classes)) if classes else self

    def labelling(self) -> Labelling:
        is_stored = not (self.source or isinstance(self.images, FileList))
        source = str(self.images.folder) if is_stored else self.source
        return Labelling(self.images, self.classes, self.labels, source, are_tags=self.multi_label)

    def in_order(self) -> list[str]:
        """The classes or tags that occur, in the order of a new network's outputs."""
        return self.ordered(
            {tag for name in self.classes for tag in parted(name)} if self.multi_label else self.classes
        )

    def ordered(self, names: Collection[str]) -> list[str]:
        """Names in the order that the data states, or else by value if they are numbers, or else by name."""
        places = {name: place for place, name in enumerate(self.stated)}
        if places.keys() >= set(names):
            return sorted(names, key=places.__getitem__)
        return sorted(names, key=int if self.numbered else str)

    def counts(self) -> dict[str, int]:
        """The images of each class, or with each tag."""
        sizes = dict(zip(self.classes, np.bincount(self.labels, minlength=len(self.classes)).tolist(), strict=True))
        if not self.multi_label:
            return sizes
        counts = dict.fromkeys(self.in_order(), 0)
        for name, size in sizes.items():
            for tag in parted(name):
                counts[tag] += size
        return counts

    def strata(self) -> np.ndarray:
        """What splits and draws keep even: each image's class, or its rarest tag, as numbers from 0."""
        if not self.multi_label:
            return self.labels
        counts = self.counts()
        rarest = [min(parted(name), key=counts.__getitem__, default="") for name in self.classes]
        return np.unique(rarest, return_inverse=True)[1][self.labels]


Reader = Callable[[], LabelledImages]
