"""Shards of any format as one table: their images by position, and their labels by name."""

import json
import os
import re
import resource
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, first_line, format_truncated
from lightning_recipes.base.text import read_text
from lightning_recipes.data.formats.index import (
    NO_CAMERA,
    CacheEntry,
    Columns,
    Damage,
    Format,
    Label,
    NoColumn,
    ShardIndex,
    as_texts,
    index_shards,
    is_label,
    peek,
)
from lightning_recipes.data.listing import FileList, ImageList, Joined
from lightning_recipes.data.table import JOINER, ReadOptions, SampleTable, joined

_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
_MOST_OPEN = min(_LIMIT // 4, 4096) if _LIMIT > 0 else 4096
_CAPTION_SPACES = 4
_INFO_FILES = ("_info.json", "info.json")
_NAME_KEYS = ("classes", "class_names", "label_names", "names", "labels", "class_to_idx")


class _File:
    """It closes with its last user. Reads name their position, so threads and forked workers can share it."""

    def __init__(self, path: str) -> None:
        self.descriptor = -1
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self, close: Any = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


@lru_cache(_MOST_OPEN)
def _opened(path: str, size: int) -> _File:
    """Opening is slow on a network, so the files that were read last stay open."""
    file = _File(path)
    if os.fstat(file.descriptor).st_size != size:
        raise Damage("has changed since it was indexed")
    return file


class _Shard(ImageList):
    def __init__(self, folder: Path, entry: CacheEntry, index: ShardIndex) -> None:
        self.folder, self.entry, self.is_copied = folder, entry, index.is_copied
        self._prefix = f"{entry.shard.relative_to(folder).as_posix()}/"
        self._samples, self._spans = FileList.of_text(folder, index.names), index.rows[:, :2].copy()
        self._size = int(self._spans[:, 1].sum()) if index.is_copied else entry.size

    def __len__(self) -> int:
        return len(self._spans)

    def name(self, index: int) -> str:
        return self._prefix + self._samples.name(index)

    def where(self, index: int) -> str:
        return f"{self.entry.shard}/{self._samples.name(index)}"

    def source(self, index: int) -> Path | bytes | np.ndarray:
        entry, (start, size) = self.entry, self._spans[index].tolist()
        path = entry.copy.path if self.is_copied else entry.shard
        try:
            file = _opened(os.fspath(path), self._size)
            if len(stored := os.pread(file.descriptor, size, start)) < size:
                raise Damage("has changed since it was indexed")
            return entry.kind.unpack(stored)
        except (OSError, Damage) as error:
            cause = f"{path} {error}" if isinstance(error, Damage) else f"{error.strerror}: {path}"
            raise RecipeError(f"Cannot read {self.where(index)}: {cause}.") from None

    def joined_names(self) -> bytes:
        prefix = os.fsencode(self._prefix)
        return (prefix + self._samples.joined_names().replace(b"\0", b"\0" + prefix)).removesuffix(prefix)


class ShardImages(Joined):
    """The images of some shards. Each is named after its shard and itself, as `train-0003.tar/0042.jpg` is."""

    def __init__(self, entries: Sequence[CacheEntry], indexes: Sequence[ShardIndex]) -> None:
        folder = Path(os.path.commonpath([entry.shard.parent for entry in entries]))
        self._shards = [_Shard(folder, entry, index) for entry, index in zip(entries, indexes, strict=True)]
        self._column_names = indexes[0].column_names
        super().__init__(self._shards)
        _opened.cache_clear()  # A shard or its copy may have been replaced since it was opened.

    def shard_files(self) -> Sequence[Path]:
        return [shard.entry.shard for shard in self._shards]

    def column_names(self) -> Sequence[str]:
        return self._column_names

    def column(self, name: str) -> np.ndarray | None:
        """The shards are indexed once more, with that column as their label."""
        first = self._shards[0].entry
        if not first.kind.has_columns:
            return None
        entries = [CacheEntry(first.kind, path, Columns(first.columns.image, name)) for path in self.shard_files()]
        try:
            if not any(peek(entry).label_sources for entry in (entries[0], entries[-1])):
                return None
        except NoColumn:
            return None
        return np.concatenate([as_texts(index.labels)[index.rows[:, 2]] for index in index_shards(entries)])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A rank on another node may have a cache of its own, which then needs the copies too."""
        self.__dict__ |= state
        lacking = [shard for shard in self._shards if shard.is_copied and not shard.entry.copy.is_sound()]
        for shard in lacking:
            shard.entry = CacheEntry(shard.entry.kind, shard.entry.shard, shard.entry.columns)
        index_shards([shard.entry for shard in lacking])


class ClassNames(NamedTuple):
    names: Sequence[str]
    """Of label 0, 1 and so on."""
    origin: object


class Shards(NamedTuple):
    """The shards of one set."""

    kind: Format
    paths: Sequence[Path]
    places: Sequence[Path]
    """The folders that may hold its class names, the nearest first."""
    missing: Sequence[str] = ()
    """A line for each shard that should be there."""

    def lack_labels(self, columns: Columns) -> bool:
        """Whether the first and the last both start with samples that have none. It indexes nothing."""
        starts = (peek(CacheEntry(self.kind, path, columns)) for path in dict.fromkeys([self.paths[0], self.paths[-1]]))
        return all(len(start.rows) and not start.faults and not any(map(is_label, start.labels)) for start in starts)


def _read_images(shards: Shards, options: ReadOptions) -> tuple[ImageList, list[ShardIndex]]:
    """Every sample that has an image. The rest is reported."""
    entries = [CacheEntry(shards.kind, path, Columns.of(options)) for path in shards.paths]
    if options.kind and entries and not entries[0].index.is_sound() and shards.lack_labels(Columns.of(options)):
        raise _no_labels(shards)
    indexes, problems = index_shards(entries), list(shards.missing)
    for index in indexes:
        problems += [f"{index.shard} {index.damage}."] if index.damage else []
        problems += [f"Cannot read {shards.kind.where(index.shard, name)}: {cause}." for name, cause in index.faults]
    if not any(len(index.rows) for index in indexes):
        raise RecipeError(
            f"{problems[0]}{' Nothing else of the set can be read either.' * (len(problems) > 1)}"
            if problems
            else f"{shards.paths[0]} holds no images. {shards.kind.labels_hint}".strip()
        )
    for problem in problems:
        options.report(problem)
    return shards.kind.images(indexes, options) or ShardImages(entries, indexes), indexes


def read_shards(shards: Shards, options: ReadOptions) -> SampleTable:
    images, indexes = _read_images(shards, options)
    if not options.kind:
        return SampleTable.unlabelled(images)
    if not any(is_label(label) for index in indexes for label in index.labels):
        raise _no_labels(shards)
    unnamed = set(chain.from_iterable(index.labels for index in indexes if not index.classes))
    has_numbers = any(is_label(label) and not isinstance(label, str) for label in unnamed)
    beside = names_beside(shards.places, with_info=bool(shards.kind.suffixes)) if has_numbers else None
    source = " in ".join(filter(None, [_label_source(shards, indexes), str(images.folder)]))
    return labelled_set(images, indexes, beside, options, f"{source} and {beside.origin}" if beside else source)


def labelled_set(
    images: ImageList, indexes: Sequence[ShardIndex], beside: ClassNames | None, options: ReadOptions, source: str
) -> SampleTable:
    """`beside` names the class numbers of the shards that do not name them."""
    # Thousands of shards repeat one list of classes, so each label is named once for each distinct list.
    distinct: dict[tuple[str, ...], tuple[ClassNames | None, dict[Label, str | None]]] = {}
    found = set(chain.from_iterable(index.labels for index in indexes))
    are_flags, names = _are_flags([label for label in found if isinstance(label, tuple)]), []
    for index in indexes:
        classes = ClassNames(index.classes, index.shard) if index.classes else beside
        known, named = distinct.setdefault(tuple(index.classes or ()), (classes, {}))
        for label in filterfalse(named.__contains__, index.labels):
            named[label] = _name(_flagged(label) if are_flags else label, known, index.shard, options)
        names.append(list(map(named.get, index.labels)))
    lists = [known for known, _ in distinct.values() if known]
    numbered = not lists and all(isinstance(label, int | None) for label in found)
    occurring = sorted(set(chain.from_iterable(names)) - {None}, key=int if numbered else str)  # type: ignore[arg-type]
    listed = chain.from_iterable(known.names for known in lists)
    positions: dict[Any, int] = {name: place for place, name in enumerate(dict.fromkeys(chain(listed, occurring)))}
    labels = _by_sample(indexes, ([positions.get(name, -1) for name in own] for own in names))
    cameras = _cameras(indexes)
    if labels.min() < 0 or (cameras is not None and cameras.min() == NO_CAMERA):
        keep = _complete(images, indexes, labels, cameras, options)
        images, labels, cameras = images.subset(keep), labels[keep], None if cameras is None else cameras[keep]
    first = str(occurring[0])
    if (
        not (lists or options.multi_label or options.is_for_pack)
        and len(occurring) > 0.8 * len(labels)
        and first.count(" ") >= _CAPTION_SPACES
    ):
        warn(f"The labels in {images.folder} look like captions: {first!r}. Name others with data.label_column.")
    return SampleTable(
        images, list(positions), labels, cameras, numbered, source, stated=() if numbered else list(positions)
    )


def _by_sample(indexes: Sequence[ShardIndex], values: Iterable[Sequence[int]]) -> np.ndarray:
    """`values` has, for each shard, a number for each of its distinct labels."""
    return np.concatenate([np.array(own, np.int64)[i.rows[:, 2]] for i, own in zip(indexes, values, strict=True)])


def _are_flags(lists: Sequence[tuple[int | str, ...]]) -> bool:
    """Whether lists have a 0 or 1 for each class. A list of classes would repeat none."""
    alike = len(set(map(len, lists))) == 1 and all(set(values) <= {0, 1} for values in lists)
    return alike and any(len(set(values)) < len(values) for values in lists)


def _flagged(label: Label) -> Label:
    return tuple(number for number, flag in enumerate(label) if flag) if isinstance(label, tuple) else label


def _name(label: Label, known: ClassNames | None, shard: Path, options: ReadOptions) -> str | None:
    if not isinstance(label, tuple):
        return class_name(label, known, shard) if is_label(label) else None
    tags = [class_name(each, known, shard) for each in label]
    if options.multi_label or (options.is_for_pack and options.kind == "label"):
        # A bar at the end keeps a single tag from being cut at its spaces.
        return joined(tags) + JOINER * bool(len(tags) == 1 and re.search("[ ,]", tags[0]))
    if len(tags) > 1:
        fix = (
            "Name another column with data.label_column."
            if options.kind == "identity"
            else "Add data.multi_label=true."
        )
        raise RecipeError(f"{shard} has samples with several labels, such as {format_truncated(tags)}. {fix}")
    return tags[0] if tags else None


def _no_labels(shards: Shards) -> RecipeError:
    return NoColumn(f"The samples of {shards.paths[0]} have no labels. {shards.kind.labels_hint}".strip())


def _label_source(shards: Shards, indexes: Sequence[ShardIndex]) -> str | None:
    """A sample that lacks its .cls must not bring its caption in as a class."""
    firsts: dict[str, str] = {}
    for index in indexes:
        for source, sample in index.label_sources.items():
            firsts.setdefault(source, shards.kind.where(index.shard, sample))
    if len(firsts) > 1 and shards.kind.has_columns:
        both = ", and ".join(f"{where} has it in {source}" for source, where in list(firsts.items())[:2])
        raise RecipeError(f"The label is not always in one place: {both}. Name one with data.label_column.")
    return next(iter(firsts), None)


def _cameras(indexes: Sequence[ShardIndex]) -> np.ndarray | None:
    if not any(len(index.cameras) for index in indexes):
        return None
    return np.concatenate([i.cameras if len(i.cameras) else np.full(len(i.rows), NO_CAMERA) for i in indexes])


def _complete(
    images: ImageList,
    indexes: Sequence[ShardIndex],
    labels: np.ndarray,
    cameras: np.ndarray | None,
    options: ReadOptions,
) -> np.ndarray:
    """The positions of the samples that lack nothing. The others are reported, but for re-ID's junk."""
    junk = _by_sample(indexes, ([label == -1 and options.kind == "identity" for label in i.labels] for i in indexes))
    lacking = (labels < 0) if cameras is None else (labels < 0) | (cameras == NO_CAMERA)
    for position in np.flatnonzero(lacking & (junk == 0)).tolist():
        what = "label" if labels[position] < 0 else "camera, and others do"
        options.report(f"Cannot use {images.where(position)}: it has no {what}.")
    return np.flatnonzero(~lacking)


def read_info(places: Iterable[Path]) -> tuple[Path | None, dict[str, Any]]:
    """The `_info.json` that timm's shards come with, from the first folder that has one."""
    for path in filter(Path.is_file, (place / name for place in places for name in _INFO_FILES)):
        try:
            content = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise RecipeError(f"{path} is damaged: {first_line(error)}.") from None
        return path, content if isinstance(content, dict) else {}
    return None, {}


def names_beside(places: Sequence[Path], with_info: bool = True) -> ClassNames | None:
    """From a `classes.txt` in one of these folders, or else from an `_info.json`."""
    if listed := next(filter(Path.is_file, (place / "classes.txt" for place in places)), None):
        return ClassNames(_distinct(read_text(listed).rstrip().splitlines(), listed, "line"), listed)
    path, info = read_info(places if with_info else [])
    for names in (info.get(key) for key in _NAME_KEYS):
        if isinstance(names, dict):  # Names by number, or numbers by name.
            pairs = names.items() if all(isinstance(v, str) for v in names.values()) else map(reversed, names.items())
            by_number = {str(number): name for number, name in pairs}
            names = [by_number.get(str(number), "") for number in range(len(by_number))]
        if names and isinstance(names, list) and all(isinstance(name, str) for name in names):
            return ClassNames(_distinct(names, path, "name"), path)
    return None


def _distinct(names: Iterable[str], path: object, unit: str) -> list[str]:
    """Classes match by name, so two labels with one name would become one class."""
    places: dict[str, int] = {}
    for number, written in enumerate(names, 1):
        if not (name := unicodedata.normalize("NFC", written.strip())):
            raise RecipeError(f"{path}, {unit} {number} is empty. Each {unit} names a class, from label 0 on.")
        if places.setdefault(name, number) != number:
            raise RecipeError(
                f"{path}, {unit}s {places[name]} and {number} both name {name}. Give each class its own name."
            )
    return list(places)


def class_name(label: Label, known: ClassNames | None, place: object) -> str:
    if known is None or not isinstance(label, int):
        return str(label)
    if not 0 <= label < len(known.names):
        raise RecipeError(f"{known.origin} names {len(known.names):,} classes, and {place} has label {label}.")
    return known.names[label]
