"""Reading the images of indexed shards by position."""

import os
import resource
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.data.formats.index import CacheEntry, index_shards, peek
from lightning_recipes.data.formats.source import Columns, Damage, NoColumn, ShardIndex, as_texts
from lightning_recipes.data.listing import FileList, ImageList, Joined

_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
_MOST_OPEN = min(_LIMIT // 4, 4096) if _LIMIT > 0 else 4096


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
