"""Shards of any format as one table: their images by position, and their labels by name."""

import json
import os
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, first_line, format_truncated
from lightning_recipes.base.system import open_descriptor, open_file_limit, read_at
from lightning_recipes.base.text import read_text
from lightning_recipes.data.formats.index import (
    NO_CAMERA,
    CacheEntry,
    Columns,
    Damage,
    Format,
    Label,
    ShardIndex,
    as_texts,
    index_shards,
    is_label,
    peek,
)
from lightning_recipes.data.labels.sheets import NoColumn
from lightning_recipes.data.listing import FileList, ImageList, Joined
from lightning_recipes.data.table import ReadOptions, SampleTable, as_cell

_MOST_OPEN = min((open_file_limit() or 2**14) // 4, 4096)
_CAPTION_SPACES = 4
_INFO_FILES = ("_info.json", "info.json")
_NAME_KEYS = ("classes", "class_names", "label_names", "names", "labels", "class_to_idx")


class _File:
    """A descriptor that closes with its last user."""

    def __init__(self, path: str) -> None:
        self.descriptor = -1
        self.descriptor = open_descriptor(path)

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
        self._samples, self._spans = FileList(folder, index.names), index.rows[:, :2].copy()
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
            if len(stored := read_at(file.descriptor, size, start)) < size:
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
    """The names of label 0, 1 and so on."""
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


def read_shards(shards: Shards, options: ReadOptions) -> SampleTable:
    """Reads every sample that has an image, and reports the rest."""
    kind, columns = shards.kind, Columns.of(options)
    entries = [CacheEntry(kind, path, columns) for path in shards.paths]
    no_labels = f"The samples of {next(iter(shards.paths), '')} have no labels. {kind.labels_hint}".strip()
    if options.kind and entries and not entries[0].index.is_sound() and shards.lack_labels(columns):
        raise NoColumn(no_labels)
    indexes, problems = index_shards(entries), list(shards.missing)
    for index in indexes:
        problems += [f"{index.shard} {index.damage}."] if index.damage else []
        problems += [f"Cannot read {kind.where(index.shard, name)}: {cause}." for name, cause in index.faults]
    if not any(len(index.rows) for index in indexes):
        cause = problems[0] if problems else f"{shards.paths[0]} holds no images. {kind.labels_hint}".strip()
        raise RecipeError(cause + " Nothing else of the set can be read either." * (len(problems) > 1))
    for problem in problems:
        options.report(problem)
    images = kind.images(indexes, options) or ShardImages(entries, indexes)
    if not options.kind:
        return SampleTable.unlabelled(images)
    if not any(is_label(label) for index in indexes for label in index.labels):
        raise NoColumn(no_labels)
    unnamed = set(chain.from_iterable(index.labels for index in indexes if not index.classes))
    has_numbers = any(is_label(label) and not isinstance(label, str) for label in unnamed)
    beside = names_beside(shards.places, with_info=bool(kind.suffixes)) if has_numbers else None
    source = " in ".join(filter(None, [_label_source(shards, indexes), str(images.folder)]))
    return labelled_set(images, indexes, beside, options, f"{source} and {beside.origin}" if beside else source)


def labelled_set(
    images: ImageList, indexes: Sequence[ShardIndex], beside: ClassNames | None, options: ReadOptions, source: str
) -> SampleTable:
    """Names the indexed labels. `beside` names the class numbers of the shards that do not name them."""
    # Thousands of shards repeat one list of classes, so each label is named once for each distinct list.
    distinct: dict[tuple[str, ...], tuple[ClassNames | None, dict[Label, str | None]]] = {}
    found, names = set(chain.from_iterable(index.labels for index in indexes)), []
    lists = [label for label in found if isinstance(label, tuple)]
    # Such lists have a 0 or 1 for each class, since a list of classes would repeat none.
    are_flags = len(set(map(len, lists))) == 1 and all(set(values) <= {0, 1} for values in lists)
    are_flags = are_flags and any(len(set(values)) < len(values) for values in lists)
    for index in indexes:
        classes = ClassNames(index.classes, index.shard) if index.classes else beside
        known, named = distinct.setdefault(tuple(index.classes or ()), (classes, {}))
        for label in filterfalse(named.__contains__, index.labels):
            meant = tuple(np.flatnonzero(label).tolist()) if are_flags and isinstance(label, tuple) else label
            named[label] = _name(meant, known, index.shard, options)
        names.append(list(map(named.get, index.labels)))
    stated = [name for known, _ in distinct.values() if known for name in known.names]
    numbered = not stated and all(isinstance(label, int | None) for label in found)
    occurring = sorted(set(chain.from_iterable(names)) - {None}, key=int if numbered else str)  # type: ignore[arg-type]
    positions: dict[Any, int] = {name: place for place, name in enumerate(dict.fromkeys(chain(stated, occurring)))}
    own = (np.array([positions.get(name, -1) for name in each], np.int64) for each in names)
    labels, cameras = np.concatenate([each[i.rows[:, 2]] for i, each in zip(indexes, own, strict=True)]), None
    if any(len(index.cameras) for index in indexes):
        cameras = np.concatenate([i.cameras if len(i.cameras) else np.full(len(i.rows), NO_CAMERA) for i in indexes])
    if (lacking := (labels < 0) | (cameras == NO_CAMERA)).any():
        junk = np.concatenate([np.array([label == -1 for label in i.labels], bool)[i.rows[:, 2]] for i in indexes])
        for position in np.flatnonzero(lacking & ~(junk & (options.kind == "identity"))).tolist():
            what = "label" if labels[position] < 0 else "camera, and others do"
            options.report(f"Cannot use {images.where(position)}: it has no {what}.")
        keep = np.flatnonzero(~lacking)
        images, labels, cameras = images.subset(keep), labels[keep], None if cameras is None else cameras[keep]
    is_prose = len(occurring) > 0.8 * len(labels) and (first := str(occurring[0])).count(" ") >= _CAPTION_SPACES
    if is_prose and not (stated or options.multi_label or options.is_for_pack):
        warn(f"The labels in {images.folder} look like captions: {first!r}. Name others with data.label_column.")
    every = list(positions)
    return SampleTable(images, every, labels, cameras, numbered, source, stated=() if numbered else every)


def _name(label: Label, known: ClassNames | None, shard: Path, options: ReadOptions) -> str | None:
    if not is_label(label):
        return None
    tags = []
    for each in label if isinstance(label, tuple) else [label]:
        if known and isinstance(each, int) and not 0 <= each < len(known.names):
            raise RecipeError(f"{known.origin} names {len(known.names):,} classes, and {shard} has label {each}.")
        tags.append(known.names[each] if known and isinstance(each, int) else str(each))
    if isinstance(label, tuple) and (options.multi_label or (options.is_for_pack and options.kind == "label")):
        return as_cell(sorted(set(tags)))
    if len(tags) > 1:
        is_identity = options.kind == "identity"
        fix = "Name another column with data.label_column." if is_identity else "For tags, add data.multi_label=true."
        raise RecipeError(f"{shard} has samples with several labels, such as {format_truncated(tags)}. {fix}")
    return tags[0] if tags else None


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
    """Reads class names from a `classes.txt` in one of these folders, or else from an `_info.json`."""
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
