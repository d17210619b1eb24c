"""Indexing shards: once, in parallel, and again only when one changes."""

import hashlib
import json
import os
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from lightning_recipes.base.atomic import atomic_file, clear_drafts
from lightning_recipes.base.console import format_size, progress, say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.lock import locked
from lightning_recipes.base.paths import cache_folder
from lightning_recipes.base.workers import usable_cores
from lightning_recipes.data.formats.index_writer import IndexWriter, ShardIndex
from lightning_recipes.data.formats.source import Columns, Damage, Format, Label
from lightning_recipes.data.loading import in_workers

_VERSION = 1
_WORTH_WORKERS = 2**24
"""In bytes of shards."""
_PEEKED = 1000
_OTHER_CACHE = "Set LIGHTNING_RECIPES_CACHE to a folder that you can write to and that has room."


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


class CacheEntry:
    """A shard's files in the cache. Their names hold its size and time, so a changed shard finds none."""

    def __init__(self, kind: Format, shard: Path, columns: Columns) -> None:
        self.kind, self.shard, self.columns = kind, shard, columns if kind.has_columns else Columns()
        try:
            states = [path.stat() for path in (shard, *kind.side_files(shard))]
        except OSError as error:
            raise RecipeError(f"Cannot read {shard}: {error.strerror}.") from None
        self.size = states[0].st_size
        self.stamp = _digest(_VERSION, [(state.st_size, state.st_mtime_ns) for state in states])
        folder = shard.parent.resolve()
        self.folder = cache_folder() / "shards" / f"{folder.name[:40]}-{_digest(str(folder))}"
        self.key = _digest(shard.name)
        self.index = self.folder / f"{self.key}.{self.stamp}.{_digest(self.columns)}.npz"
        self.copy = self.folder / f"{self.key}.{self.stamp}.{_digest(self.columns.image)}.images"

    def load(self) -> ShardIndex | None:
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(self.index) as saved:
            rest = json.loads(saved["rest"].tobytes())
            rest["labels"] = [tuple(label) if isinstance(label, list) else label for label in rest["labels"]]
            index = ShardIndex(self.shard, saved["names"].tobytes(), saved["rows"], saved["cameras"], **rest)
            if not index.is_copied or self.copy.stat().st_size == index.rows[:, 1].sum():
                return index
            self.copy.unlink()
        return None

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

    def build(self, advance: Callable[[int], object] | None = None) -> ShardIndex:
        with ExitStack() as stack:
            wanted = self.needs_copy and not self.copy.is_file()
            copy = stack.enter_context(stack.enter_context(atomic_file(self.copy)).open("wb")) if wanted else None
            writer = IndexWriter(copy, advance)
            damage = self.scan(writer)
        index = writer.finish(self.shard, damage, self.needs_copy)
        if self.needs_copy and not wanted and self.copy.stat().st_size != index.rows[:, 1].sum():
            self.copy.unlink()  # It was left by an earlier index, and is damaged.
            return self.build(advance)
        rest = {key: value for key, value in vars(index).items() if key not in ("shard", "names", "rows", "cameras")}
        # Without a cache, shards that are read in place are only indexed again.
        with suppress(RecipeError), atomic_file(self.index) as draft, draft.open("wb") as file:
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
            task = f"copy {self.shard} to {self.folder}" if self.needs_copy else f"read {self.shard}"
            raise RecipeError(f"Cannot {task}: {error.strerror or error}.") from None
        return None


def index_shards(entries: Sequence[CacheEntry]) -> list[ShardIndex]:
    indexes = {entry: entry.load() for entry in entries}
    if lacking := [entry for entry, index in indexes.items() if not index]:
        with ExitStack() as stack:
            try:  # Other ranks and jobs wait, and then find the work done.
                stack.enter_context(locked(lacking[0].folder, wait=True))
            except RecipeError as error:
                if any(entry.needs_copy for entry in lacking):
                    raise RecipeError(f"{error} {_OTHER_CACHE}") from None
                say(f"Note     The index of {lacking[0].shard.parent} is not kept. {error}")
            indexes |= {entry: entry.load() for entry in lacking}
            if lacking := [entry for entry in lacking if not indexes[entry]]:
                _remove_outdated(lacking)
                _announce_copies([entry for entry in lacking if entry.needs_copy and not entry.copy.is_file()])
                indexes |= dict(zip(lacking, _build(lacking), strict=True))
    return [index for index in indexes.values() if index]


def _remove_outdated(entries: Sequence[CacheEntry]) -> None:
    stamps: dict[Path, dict[str, str]] = defaultdict(dict)
    for entry in entries:
        stamps[entry.folder][entry.key] = entry.stamp
    clear_drafts(entries[0].folder)
    for folder, current in stamps.items():
        with suppress(OSError):
            for name in os.listdir(folder):  # noqa: PTH208
                key, stamp, *_ = (*name.split("."), "")
                if current.get(key, stamp) != stamp:
                    (folder / name).unlink()


def _announce_copies(entries: Sequence[CacheEntry]) -> None:
    """Encoded images hardly compress, so they take about what their shards take."""
    if not entries:
        return
    size, first = sum(entry.size for entry in entries), entries[0]
    opening = f"The images of {len(entries):,} shard(s) in {first.shard.parent} cannot be read singly"
    if size > (free := shutil.disk_usage(first.folder).free):
        raise RecipeError(
            f"{opening}. A copy takes about {format_size(size)}, and {first.folder} has {format_size(free)} free. "
            f"{_OTHER_CACHE}"
        )
    say(f"Note     {opening}, so they are copied once to {first.folder}: about {format_size(size)}.")


def _built(entry: CacheEntry) -> ShardIndex | RecipeError:
    """An error that a worker raised would arrive wrapped in its traceback."""
    try:
        return entry.build()
    except RecipeError as error:
        return error


def _build(entries: Sequence[CacheEntry]) -> list[ShardIndex]:
    total, done, indexes = sum(entry.size for entry in entries), 0, []
    workers = min(usable_cores(), len(entries)) if total >= _WORTH_WORKERS else 1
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
