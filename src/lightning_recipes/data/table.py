"""The table that every layout fills, with a row for each sample, and the options that say how to read one."""

import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lightning_recipes.base.errors import format_truncated
from lightning_recipes.base.paths import slashed
from lightning_recipes.data.findings import Report, refuse
from lightning_recipes.data.listing import FileList, ImageList, Joined
from lightning_recipes.schema.data import RawOrder

Kind = Literal["label", "identity", "clean"]
"""What a sample's label is: a class or tags, an identity, or a clean image."""

_ARRAYS = ("labels", "cameras", "groups", "splits")
JOINER = "|"
"""Between several labels of one image."""

_LIST = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*,.*)\)")
_MARKS = "[|;]"


@dataclass(frozen=True)
class ReadOptions:
    """The `data` keys that say how to read a set, which `TableKeys` describes."""

    report: Report = refuse
    """Takes a line for each sample or shard that is left out because it is missing or damaged."""
    kind: Kind | None = "label"
    """None asks for the images alone."""
    image_column: str | None = None
    label_column: str | list[str] | None = None
    split_column: str | Literal[False] | None = None
    camera_column: str | None = None
    group_by: str | Literal[False] | None = None
    pattern: str | None = None
    leave_out: Sequence[str] = ()
    multi_label: bool = False
    minus_one: str | None = None
    raw_order: RawOrder = "auto"
    is_for_pack: bool = False
    """A pack keeps every column, and stores a list of labels as one."""

    @classmethod
    def of(cls, config: object, report: Report, **more: Any) -> "ReadOptions":
        """Takes the keys that a config has."""
        keys = {key.name: getattr(config, key.name) for key in fields(cls) if hasattr(config, key.name)}
        return cls(report, **keys | more)


@dataclass(frozen=True)
class SampleTable:
    """Samples as columns of equal length. A column that the data lacks is None."""

    images: ImageList
    """The images, which in restoration are the clean ones."""
    classes: list[str]
    """The distinct labels: classes, identities, or combinations of tags such as `sea|sunset`. "" is no label."""
    labels: np.ndarray
    """Positions in `classes`."""
    cameras: np.ndarray | None = None
    numbered: bool = False
    """Whether the names may be positions in a list of classes that the data lacks, as in Caffe's files."""
    source: Path | str | None = None
    """The label file, or words for another source. None where the labels are the images' folders."""
    groups: np.ndarray | None = None
    """The name of each sample's group, or "" for none."""
    splits: np.ndarray | None = None
    """The name of each sample's split, in a table that holds several."""
    inputs: FileList | None = None
    """The degraded partner of each clean image."""
    others: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Further columns of the label file or pack, as text."""
    kind: Kind | None = "label"
    """None where the samples have no labels."""
    multi_label: bool = False
    stated: Sequence[str] = ()
    """The names of label 0, 1 and so on, where the data lists them. Some may not occur."""
    queries: "SampleTable | None" = None
    """The queries of a set that is a gallery. Without them or `gallery`, each image queries the others."""
    gallery: "SampleTable | None" = None
    """The images of other sets that this set's images query."""

    @classmethod
    def unlabelled(cls, images: ImageList, **columns: Any) -> "SampleTable":
        return cls(images, [""], np.zeros(len(images), np.int32), kind=None, **columns)

    @classmethod
    def concat(cls, parts: Sequence["SampleTable"]) -> "SampleTable":
        """Stacks several sets."""
        positions = {name: at for at, name in enumerate(dict.fromkeys(n for part in parts for n in part.classes))}
        cameras = [part.cameras for part in parts if part.cameras is not None]
        if len(parts) == 1:
            return parts[0]
        return replace(
            parts[0],
            images=_joined([part.images for part in parts]),
            classes=list(positions),
            labels=np.concatenate([part.positions_in(positions) for part in parts]),
            cameras=np.concatenate(cameras) if len(cameras) == len(parts) else None,
            groups=None if parts[0].groups is None else np.concatenate([part.group_names() for part in parts]),
            inputs=_joined([part.inputs for part in parts]) if all(part.inputs for part in parts) else None,
            others={},
        )

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "SampleTable":
        """Returns these rows, without the classes that none of them has."""
        is_whole = np.array_equal(rows, np.arange(len(self)))
        taken = {name: column[rows] for name in _ARRAYS if (column := getattr(self, name)) is not None}
        occurs = np.bincount(taken["labels"], minlength=len(self.classes)) > 0
        return replace(
            self,
            **taken | {"labels": (occurs.cumsum(dtype=np.int32) - 1)[taken["labels"]]},
            images=self.images if is_whole else self.images.subset(rows),
            classes=[self.classes[position] for position in np.flatnonzero(occurs)],
            inputs=self.inputs and self.inputs.subset(rows),
            others={name: column[rows] for name, column in self.others.items()},
        )

    def subset(self, keep: np.ndarray) -> "SampleTable":
        """Returns the rows where `keep` is true."""
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def with_labels(self, names: Iterable[str], **columns: Any) -> "SampleTable":
        """Gives each row a label by name. The classes are listed as they first occur."""
        positions: dict[str, int] = {}
        labels = np.fromiter((positions.setdefault(name, len(positions)) for name in names), np.int32)
        return replace(self, classes=list(positions), labels=labels, **columns)

    def renamed(self, names: Sequence[str]) -> "SampleTable":
        """Gives the classes new names, of which some may be alike, and lists those that occur by name."""
        classes = sorted({names[label] for label in np.unique(self.labels)})
        positions = {name: position for position, name in enumerate(classes)}
        labels = np.array([positions.get(name, -1) for name in names], np.int32)[self.labels]
        return replace(self, classes=classes, labels=labels)

    def positions_in(self, positions: Mapping[str, int]) -> np.ndarray:
        """Returns each row's label as a position in another list of classes."""
        return np.array([positions[name] for name in self.classes])[self.labels]

    def column_names(self) -> list[str]:
        return [*self.others, *self.images.column_names()]

    def column(self, name: str) -> np.ndarray | None:
        """Returns a further column of the label file or the shards as text, or None if there is none such."""
        own = [column for title, column in self.others.items() if plain(title) == plain(name)]
        return own[0] if own else self.images.column(name)

    def paths(self) -> np.ndarray:
        return np.array([self.images.path(index) for index in range(len(self))], object)

    def group_names(self) -> np.ndarray:
        return np.full(len(self), "", object) if self.groups is None else self.groups

    def split_names(self) -> np.ndarray:
        return np.full(len(self), "train", object) if self.splits is None else self.splits

    def label_names(self) -> np.ndarray:
        return np.array(self.classes, object)[self.labels]

    def as_cells(self, labels: Iterable[str]) -> list[str]:
        """Returns labels as a file must hold them."""
        return [as_cell(parted(name)) if self.multi_label else name for name in labels]

    def in_order(self) -> list[str]:
        """Returns the classes or tags that occur, in the order of a new network's outputs."""
        tags = {tag for name in self.classes for tag in parted(name)} if self.multi_label else self.classes
        return self.ordered(tags)

    def ordered(self, names: Collection[str]) -> list[str]:
        """Sorts names in the order that the data states, or else by value if they are numbers, or else by name."""
        places = {name: place for place, name in enumerate(self.stated)}
        if places.keys() >= set(names):
            return sorted(names, key=places.__getitem__)
        return sorted(names, key=int if self.numbered else str)

    def counts(self) -> dict[str, int]:
        """Counts the images of each class, or with each tag."""
        sizes = dict(zip(self.classes, np.bincount(self.labels, minlength=len(self.classes)).tolist(), strict=True))
        if not self.multi_label:
            return sizes
        counts = dict.fromkeys(self.in_order(), 0)
        for name, size in sizes.items():
            for tag in parted(name):
                counts[tag] += size
        return counts

    def strata(self) -> np.ndarray:
        """Returns what splits and draws keep even: each image's label, or its rarest tag, as numbers from 0."""
        if not self.multi_label:
            return self.labels
        counts = self.counts()
        rarest = [min(parted(name), key=counts.__getitem__, default="") for name in self.classes]
        return np.unique(rarest, return_inverse=True)[1][self.labels]

    @property
    def is_in_folders(self) -> bool:
        """Whether the labels are the images' folders."""
        return bool(self.kind) and not self.source

    @property
    def noun(self) -> str:
        return "identity" if self.kind == "identity" else "class"

    @property
    def nouns(self) -> str:
        return "identities" if self.kind == "identity" else "tags" if self.multi_label else "classes"

    def summary(self) -> str:
        """Names the first labels, and where they came from."""
        names = self.in_order() if self.kind == "label" else list(filter(None, self.classes))
        return (
            f"{format_truncated(names)}: the {self.nouns}, from {self.source or f'the folders in {self.images.folder}'}"
        )


Sets = dict[str, Callable[[], SampleTable]]
"""A reader for each split that the data has. Sets are read on demand, so scoring never lists the training images."""


def plain(title: str) -> str:
    """Returns a column's title without case, spaces and marks."""
    return "".join(filter(str.isalnum, title.casefold()))


def tidy(name: str) -> str:
    """Evens a label's spaces and composes its accents, which macOS stores apart from their letters."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def camera_number(name: object) -> int:
    """Returns a camera's number, which is the same in every file of a data set."""
    text = str(int(name) if isinstance(name, float) and name.is_integer() else name)
    return int(text) if text.isdecimal() and len(text) < 10 else 2**32 + zlib.crc32(text.encode())


def _joined(parts: Sequence[Any]) -> Any:
    if any(type(part) is not FileList for part in parts):
        return Joined(parts)
    folder = Path(os.path.commonpath([part.folder for part in parts]))
    paths = (part.path(index) for part in parts for index in range(len(part)))
    prefix = f"{slashed(folder)}/"
    return FileList(folder, (path.removeprefix(prefix) for path in paths))


def joined(tags: Iterable[str]) -> str:
    """An image's tags as one name, which is empty if it has none."""
    return JOINER.join(sorted(set(tags)))


def as_cell(tags: Sequence[str]) -> str:
    """Returns tags as one cell. A bar at the end keeps a single tag from being cut at its spaces or commas."""
    return JOINER.join(tags) + JOINER * bool(len(tags) == 1 and re.search("[ ,]", tags[0]))


def parted(name: str) -> list[str]:
    """The reverse of `joined`."""
    return name.split(JOINER) if name else []


def listed(cell: str) -> str:
    """A list as Python or JSON writes it, with bars between its items. Any other cell stays as it is."""
    if not (match := _LIST.fullmatch(cell)):
        return cell
    items = re.findall(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,'"]+))""", match[match.lastindex or 0])
    # The bar at the end marks a single item as whole, whatever spaces or commas it holds.
    return JOINER.join("".join(item) for item in items) + JOINER


def split_cells(cells: Sequence[str], known: Collection[str] = (), at_spaces: bool = True) -> list[list[str]]:
    """The tags in each of a set's cells.

    One separator holds for all of them: bars and semicolons if any cell has one, else commas, else spaces. So a tag
    may hold spaces where another mark parts the tags. A cell that is one of the `known` tags is never cut.
    """
    cells = [cell if cell in known else listed(cell) for cell in cells]
    others = [cell for cell in cells if cell not in known]
    marks = (_MARKS, ",", " ") if at_spaces else (_MARKS, ",")
    mark = next((mark for mark in marks if any(re.search(mark, cell) for cell in others)), _MARKS)
    parts = ([cell] if cell in known else re.split(mark, cell) for cell in cells)
    return [[tag for part in each if (tag := part.strip())] for each in parts]
