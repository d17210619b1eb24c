"""What a storage format supplies, and the index of each shard: made once, in parallel, and again when it changes."""

import json
import zipfile
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from lightning_recipes.base.atomic import locked
from lightning_recipes.base.cache import CacheFile, CacheNotWritable, digest, file_stamp, reserve
from lightning_recipes.base.console import progress, say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import cache_folder
from lightning_recipes.base.workers import in_workers, parallel_workers
from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.table import Kind, ReadOptions, camera_number

NO_CAMERA = -1
_BETWEEN_UPDATES = 1024

Label = int | str | tuple[int | str, ...] | None
"""A class's number, its name, several of those, or nothing."""
_VERSION = 1
_WORTH_WORKERS = 2**24
"""The bytes of shards from which indexing starts workers."""
_PEEKED = 1000


@dataclass(frozen=True)
class Columns:
    """The parts of a sample that are wanted. Those that are not named are recognised."""

    image: str | None = None
    label: str | None = None
    kind: Kind | None = "label"
    """What the label stands for. An identity comes with its camera, and None asks for the images alone."""

    @classmethod
    def of(cls, options: ReadOptions) -> "Columns":
        return cls(options.image_column, str(options.label_column or "") or None, options.kind)


class Damage(ValueError):
    """A shard cannot be read any further. The message completes "SHARD ", as "is cut off" does."""


@dataclass
class ShardIndex:
    shard: Path
    names: bytes
    """Each ends with a zero byte."""
    rows: np.ndarray
    """Each sample's first byte, its size, and its label as a position in `labels`."""
    cameras: np.ndarray
    """Empty where no sample has one."""
    labels: list[Label]
    classes: list[str] | None
    faults: list[tuple[str, str]]
    label_sources: dict[str, str]
    damage: str | None
    """What is wrong with the shard as a whole. It completes "SHARD "."""
    is_copied: bool
    """Whether the rows refer to a copy of the images in the cache."""
    column_names: Sequence[str] = ()
    """The columns of the first sample."""


class IndexWriter:
    """What `Format.scan` fills. It keeps arrays and no objects, since one shard may have 40 million samples."""

    def __init__(self, copy: IO[bytes] | None = None, advance: Callable[[int], object] | None = None) -> None:
        """`copy` takes the images of a format that needs one. `advance` is told how far into the shard the scan is."""
        self.classes: list[str] | None = None
        """The name of each class number, where the shard has them."""
        self.label_sources: dict[str, str] = {}
        """Where labels came from, such as "the .cls files", each with the first sample that had its label there."""
        self.faults: list[tuple[str, str]] = []
        """Each sample that is left out, with words that complete "Cannot read SAMPLE: "."""
        self.column_names: list[str] = []
        """The columns or fields of the first sample, of which one may name its group."""
        self.last = ""
        """The name of the last sample that was added."""
        self.labels: dict[Label, int] = {}
        self._copy, self._copied, self._advance = copy, 0, advance
        self._names, self._hashes, self._rows, self._cameras = bytearray(), array("q"), array("q"), array("q")

    def __len__(self) -> int:
        return len(self._hashes)

    def add(self, name: str, label: Label, start: int, size: int, camera: object = None) -> None:
        """A sample that is stored in `size` bytes of the shard, from `start` on."""
        if camera is not None:
            self._cameras.extend([NO_CAMERA] * (len(self) - len(self._cameras)) + [camera_number(camera)])
        self.last = name
        self._names += name.encode(errors="surrogateescape").replace(b"\0", b"?") + b"\0"
        self._hashes.append(hash(name))
        self._rows.extend((start, size, self.labels.setdefault(label, len(self.labels))))
        if self._advance and not len(self._hashes) % _BETWEEN_UPDATES:
            self._advance(start)

    def copy(self, name: str, label: Label, content: bytes, camera: object = None) -> None:
        """A sample that is to be read from the cache."""
        if self._copy:
            self._copy.write(content)
        self._copied += len(content)
        self.add(name, label, self._copied - len(content), len(content), camera)

    def finish(self, shard: Path, damage: str | None = None, is_copied: bool = False) -> ShardIndex:
        names, hashes = bytes(self._names), np.sort(self._hashes)
        if (hashes[1:] == hashes[:-1]).any():  # Saved splits and predictions tell samples apart by name.
            names = b"".join(b"%b#%d\0" % (name, at) for at, name in enumerate(names.split(b"\0")[:-1]))
        if self._cameras:
            self._cameras.extend([NO_CAMERA] * (len(self) - len(self._cameras)))
        rows, cameras = np.array(self._rows, np.int64).reshape(-1, 3), np.array(self._cameras, np.int64)
        found = list(self.labels), self.classes, self.faults, self.label_sources
        return ShardIndex(shard, names, rows, cameras, *found, damage, is_copied, self.column_names)


class Format(ABC):
    """A way to store many images in one file, a shard. A format only walks through a shard and says what it finds.

    Finding the shards, indexing them in parallel, the cache, class names and reading by position are common to all.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    has_columns: ClassVar[bool] = False
    """Whether `Columns` changes what `scan` finds."""
    labels_hint: ClassVar[str] = ""
    """What to do about shards that have no labels."""

    @abstractmethod
    def scan(self, shard: Path, columns: Columns, into: IndexWriter) -> None:
        """Add each sample to `into`, in order. Raise `Damage` where the rest is lost."""

    def holds_images(self, path: Path) -> bool:
        """Whether a file with one of the suffixes is a shard, and not a table about images that lie elsewhere."""
        return True

    def needs_copy(self, shard: Path) -> bool:
        """Whether single images are slow to reach, so that `scan` hands them to `into.copy`."""
        return False

    def side_files(self, shard: Path) -> list[Path]:
        """Other files that `scan` reads. A change in one renews the index."""
        return []

    def unpack(self, stored: bytes) -> Path | bytes:
        """The image in the bytes that `scan` gave for a sample."""
        return stored

    def where(self, shard: Path, sample: str) -> str:
        return f"sample {sample} in {shard}"

    def images(self, indexes: list[ShardIndex], options: ReadOptions) -> ImageList | None:
        """Returns the format's own reader, where its samples are not ranges of bytes."""
        return None


def as_label(value: Any) -> Label:
    """Converts a value of JSON, Arrow or NumPy. Raises `ValueError` for what cannot name a class."""
    if value is None or type(value) is int:
        return value
    if isinstance(value, str):
        return value.strip() or None
    if hasattr(value, "tolist"):
        return as_label(value.tolist())
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list | tuple):
        labels = tuple(label for label in map(as_label, value) if isinstance(label, int | str))
        if len(labels) == len(value):
            return labels
    raise ValueError(f"its label, {str(value)[:60]}, is neither a class's number nor its name")


def as_texts(values: Iterable[object]) -> np.ndarray:
    return np.array(["" if value is None else str(value) for value in values], object)


class CacheEntry:
    """A shard's files in the cache: its index, and any copy of its images."""

    def __init__(self, kind: Format, shard: Path, columns: Columns) -> None:
        self.kind, self.shard, self.columns = kind, shard, columns if kind.has_columns else Columns()
        self._sources = [shard, *kind.side_files(shard)]
        try:
            self.size = shard.stat().st_size
        except OSError as error:
            raise RecipeError(f"Cannot read {shard}: {error.strerror}.") from None
        self.source, state = shard.parent.resolve() / shard.name, (_VERSION, list(map(file_stamp, self._sources)))
        self.index = CacheFile("shards", self.source, state, f"{digest(self.columns)}.npz")
        self.copy = CacheFile("shards", self.source, state, f"{digest(self.columns.image)}.images")

    def load(self) -> ShardIndex | None:
        if not self.index.is_sound():
            return None
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(self.index.path) as saved:
            rest = json.loads(saved["rest"].tobytes())
            rest["labels"] = [tuple(label) if isinstance(label, list) else label for label in rest["labels"]]
            index = ShardIndex(self.shard, saved["names"].tobytes(), saved["rows"], saved["cameras"], **rest)
            if not index.is_copied or self.copy.is_sound():
                return index
        return None

    def migrate(self) -> None:
        """Take over the files of release 0.2, which are named by size and time, if nothing has changed since."""
        with suppress(OSError):
            states, parent = [path.stat() for path in self._sources], self.source.parent
            stem = f"{digest(self.shard.name)}.{digest(1, [(state.st_size, state.st_mtime_ns) for state in states])}"
            folder = cache_folder() / "shards" / f"{parent.name[:40]}-{digest(str(parent))}"
            earlier = {new: folder / (stem + "".join(new.path.suffixes)) for new in (self.copy, self.index)}
            earlier = {new: old for new, old in earlier.items() if old.is_file()}
            written = earlier[self.index].stat().st_mtime_ns if self.index in earlier else 0
            changed = max(path.stat().st_ctime_ns for path in (*self._sources, earlier.get(self.copy, self.shard)))
            for new, old in earlier.items():
                if changed <= written:
                    new.path.parent.mkdir(exist_ok=True)
                    old.replace(new.path)
                    new.seal()
                old.unlink(missing_ok=True)

    @cached_property
    def flaw(self) -> str | None:
        """What a failed download leaves in a shard's place."""
        try:
            with self.shard.open("rb") as file:
                head = file.read(64)
        except OSError as error:
            raise RecipeError(f"Cannot read {self.shard}: {error.strerror}.") from None
        if head.startswith(b"version https://git-lfs"):
            return "is a Git LFS pointer. Fetch the data with `git lfs pull`"
        if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
            return "is a web page, as a failed download leaves. Download it again"
        return "is empty. Copy it again" if self.kind.suffixes and not head else None

    @cached_property
    def needs_copy(self) -> bool:
        return not self.flaw and self.kind.needs_copy(self.shard)

    @property
    def lacks_copy(self) -> bool:
        return self.needs_copy and not self.copy.is_sound()

    def build(self, advance: Callable[[int], object] | None = None) -> ShardIndex:
        with self.copy.writing() if self.lacks_copy else nullcontext() as copy:
            writer = IndexWriter(copy, advance)
            damage = self.scan(writer)
        index = writer.finish(self.shard, damage, self.needs_copy)
        rest = {key: value for key, value in vars(index).items() if key not in ("shard", "names", "rows", "cameras")}
        # Without a cache, shards that are read in place are only indexed again.
        with suppress(CacheNotWritable), self.index.writing() as file:
            text, packed = (np.frombuffer(part, np.uint8) for part in (index.names, json.dumps(rest).encode()))
            np.savez(file, names=text, rows=index.rows, cameras=index.cameras, rest=packed)
        return index

    def scan(self, writer: IndexWriter) -> str | None:
        """Returns the shard's damage."""
        if self.flaw:
            return self.flaw
        try:
            self.kind.scan(self.shard, self.columns, writer)
        except Damage as error:
            kept = f"The last whole sample is {writer.last}" if len(writer) else "No sample of it can be read"
            return f"{error}. {kept}. Copy it again"
        except OSError as error:
            task = f"copy {self.shard} to {self.copy.path.parent}" if self.needs_copy else f"read {self.shard}"
            raise RecipeError(f"Cannot {task}: {error.strerror or error}.") from None
        return None


def index_shards(entries: Sequence[CacheEntry]) -> list[ShardIndex]:
    indexes = {entry: entry.load() for entry in entries}
    if lacking := [entry for entry, index in indexes.items() if not index]:
        with ExitStack() as stack:
            try:  # Other ranks and jobs wait, and then find the work done.
                stack.enter_context(locked(cache_folder() / "shards", digest(lacking[0].source.parent), wait=True))
            except RecipeError as error:
                if not any(entry.needs_copy for entry in lacking):
                    say(f"Note     The index of {lacking[0].shard.parent} is not kept. {error}")
            for entry in lacking:
                entry.index.remove_outdated()
                entry.migrate()
                indexes[entry] = entry.load()
            if copied := [entry for entry in lacking if entry.lacks_copy]:
                # Encoded images hardly compress, so they take about what their shards take.
                opening = f"The images of {len(copied):,} shard(s) in {copied[0].shard.parent} cannot be read singly"
                size = sum(entry.size for entry in copied)
                reserve("shards", size, f"{opening}, so they are copied once", always_say=True)
            if lacking := [entry for entry in lacking if not indexes[entry]]:
                indexes |= dict(zip(lacking, _build(lacking), strict=True))
    return [index for index in indexes.values() if index]


def _built(entry: CacheEntry) -> ShardIndex | RecipeError:
    """An error that a worker raised would arrive wrapped in its traceback."""
    try:
        return entry.build()
    except RecipeError as error:
        return error


def _build(entries: Sequence[CacheEntry]) -> list[ShardIndex]:
    total, done, indexes = sum(entry.size for entry in entries), 0, []
    workers = min(parallel_workers(), len(entries)) if total >= _WORTH_WORKERS else 1
    with progress(
        total=total, desc=f"Indexing {entries[0].shard.parent.name}", unit="B", unit_scale=True, delay=2
    ) as bar:

        def advance(position: int) -> None:
            bar.update(max(0, min(total, done + position) - bar.n))

        built = in_workers(_built, entries, workers) if workers > 1 else (entry.build(advance) for entry in entries)
        for index, entry in zip(built, entries, strict=True):
            if isinstance(index, RecipeError):
                raise index
            indexes.append(index)
            done += entry.size
            advance(0)
    return indexes


class _Enough(Exception):
    pass


class _Peek(IndexWriter):
    def add(self, name: str, label: Label, start: int, size: int, camera: object = None) -> None:
        super().add(name, label, start, size, camera)
        if is_label(label) or len(self) >= _PEEKED:
            raise _Enough


def is_label(label: Label) -> bool:
    """Negative numbers stand for no label, as in the hub's test sets."""
    return label is not None and not (isinstance(label, int) and label < 0)


def peek(entry: CacheEntry) -> ShardIndex:
    """The index if there is one, or else that of the shard's start, up to the first sample with a label."""
    if index := entry.load():
        return index
    writer, damage = _Peek(), None
    with suppress(_Enough):
        damage = entry.scan(writer)
    return writer.finish(entry.shard, damage)
