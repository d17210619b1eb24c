"""What a gallery holds, and its folder: `embeddings.npy`, `paths.csv` and `gallery.json`.

The three must change together. A save completes them in a hidden folder, which appears by one rename, and then moves
them up. A reader takes each file from that folder while it is still there, so it never finds old and new ones mixed.
"""

import base64
import csv
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from pydantic import BaseModel

from lightning_recipes.base.atomic import atomic_copy, atomic_dir, locked, remove_empty_dir, unlinked, unused_name
from lightning_recipes.base.cache import file_stamp
from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import Damaged, RecipeError, first_line, refuse_newer
from lightning_recipes.base.outputs import csv_header, file_start, prepare_outputs
from lightning_recipes.base.system import CAN_REPLACE_OPEN_FILES
from lightning_recipes.base.text import to_json, unescaped, write_text
from lightning_recipes.core.writing import TABLE, VECTORS, holds_embeddings, write_embeddings
from lightning_recipes.data.listing import spread
from lightning_recipes.reid.verification import ModelId, Threshold

FORMAT_VERSION = 1
MANIFEST = "gallery.json"
BLOCK = 2048
"""Rows that are read at a time."""

_NAMES = VECTORS, TABLE, MANIFEST
_COLUMNS = ["path", "identity", "stamp"]
_NEXT = ".gallery.next"
_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Vectors:
    """Chosen rows of several tables, read as one table. They stay where they are, such as in a mapped file."""

    tables: tuple[Any, ...]
    """Each has a `shape`, and gives rows for an array of positions."""
    rows: np.ndarray
    """The rows' positions in the tables, laid end to end."""

    @classmethod
    def of(cls, table: Any) -> "Vectors":
        return cls((table,), np.arange(table.shape[0]))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return self.tables[0].shape[1]

    def __getitem__(self, positions: Any) -> np.ndarray:
        """Return a float32 copy of these rows."""
        rows, starts = self.rows[positions], self._starts()
        owners = starts.searchsorted(rows, "right") - 1
        if len(used := np.unique(owners)) == 1:
            return np.asarray(self.tables[used[0]][rows - starts[used[0]]], np.float32)
        found = np.empty((len(rows), self.width), np.float32)
        for owner in used:
            found[owners == owner] = self.tables[owner][rows[owners == owner] - starts[owner]]
        return found

    def blocks(self) -> Iterator[np.ndarray]:
        return (self[start : start + BLOCK] for start in range(0, len(self), BLOCK))

    def subset(self, positions: np.ndarray) -> "Vectors":
        return Vectors(self.tables, self.rows[positions])

    def __add__(self, other: "Vectors") -> "Vectors":
        tables = self.tables + other.tables
        if all(type(table) is np.ndarray for table in tables[-2:]):  # Many small tables would slow the search.
            tables = (*tables[:-2], np.concatenate(tables[-2:]))
        return Vectors(tables, np.concatenate([self.rows, other.rows + self._starts()[-1]]))

    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(table.shape[0] for table in self.tables)])


@dataclass(frozen=True)
class Entries:
    """A value in each field for every image. Text that is not known is empty."""

    vectors: Vectors
    paths: list[str]
    identities: list[str]
    stamps: list[str]
    """The `file_stamp` of each image's file, by which a later run knows that it is the same."""
    thresholds: dict[float, Threshold] = field(default_factory=dict, init=False, compare=False)
    """Those that its own identities gave, by rate. Finding one is too slow to repeat for each frame of a video."""

    @classmethod
    def empty(cls, width: int) -> "Entries":
        return cls(Vectors.of(np.empty((0, width), np.float32)), [], [], [])

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def columns(self) -> tuple[list[str], list[str], list[str]]:
        return self.paths, self.identities, self.stamps

    def subset(self, positions: Sequence[int]) -> "Entries":
        vectors = self.vectors.subset(np.array(positions, np.int64))
        return Entries(vectors, *([column[at] for at in positions] for column in self.columns))

    def __add__(self, other: "Entries") -> "Entries":
        joined = (ours + theirs for ours, theirs in zip(self.columns, other.columns, strict=True))
        return Entries(self.vectors + other.vectors, *joined)


@dataclass(frozen=True)
class Saved:
    """A gallery as it was read from its folder."""

    entries: Entries
    model: ModelId | None = None
    """The model that made it. Release 0.1 did not record that."""
    edited: bool = False
    """Whether someone has changed what `predict` wrote: from Python, or by hand in the column of identities."""
    damaged_rows: list[int] = field(default_factory=list)
    revision: object = None
    """It differs between any two galleries that differ."""
    error: RecipeError | None = None
    """Why the folder's files cannot be read, in which case there are no entries."""


class Manifest(BaseModel):
    kind: str = "gallery"
    format_version: int = FORMAT_VERSION
    model: ModelId
    crc32: int
    identities_crc32: int | None = None
    from_python: bool = False
    paths_crc32: int | None = None
    row_sums: str | None = None


def _text_checksum(column: list[str], start: int = 0) -> int:
    return zlib.crc32(os.fsencode("\0".join(column)), start)


def _sampled_checksum(entries: Entries) -> int:
    """Return the checksum of release 0.2, which covers the paths and a few rows."""
    rows = entries.vectors[np.array(spread(len(entries), _SAMPLED_ROWS), np.int64)]
    return _text_checksum(entries.paths, zlib.crc32(rows.astype("<f4").tobytes()))


def _row_sums(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Sum each row's bits as integers. Any flipped bit changes that, and it is faster than a CRC."""
    sums = (np.asarray(block, "<f4").view("<u4").sum(1, dtype=np.uint32) for block in blocks)
    return np.concatenate([np.empty(0, np.uint32), *sums]).astype("<u4")


def damaged_rows(vectors: np.ndarray, row_sums: str | None) -> list[int]:
    """Check every row against its sum. Releases 0.1 and 0.2 saved none, so their rows must have length 1."""
    if row_sums is not None:
        return np.flatnonzero(_row_sums([vectors]) != np.frombuffer(base64.b64decode(row_sums), "<u4")).tolist()
    with np.errstate(all="ignore"):
        return np.flatnonzero(~(abs(np.einsum("ij,ij->i", vectors, vectors) - 1) < 0.021)).tolist()


def _is_manifest(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file() and b'"kind":"gallery"' in file_start(path).replace(b" ", b"")
    return False


def _files(folder: Path) -> list[Path]:
    """The manifest is moved up last, so without it the hidden folder holds no save."""
    is_moving = not (folder / _NEXT).is_symlink() and _is_manifest(folder / _NEXT / MANIFEST)
    return [new if is_moving and (new := folder / _NEXT / name).is_file() else folder / name for name in _NAMES]


def is_saved(folder: Path) -> bool:
    vectors, _, manifest = _files(folder)
    return vectors.is_file() or manifest.is_file()


def read_gallery(folder: Path) -> Saved:
    """Map the vectors and check every row. If another job saves meanwhile, the new gallery is read."""

    def state() -> dict[Path, str]:
        return {path: file_stamp(path) for path in _files(folder)}

    while True:
        before = state()
        try:
            saved = _read(folder, *before)
            if state() == before:
                return saved
        except (OSError, ValueError, KeyError, TypeError, EOFError, csv.Error, SyntaxError, TokenError) as error:
            if state() == before:
                problem = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else first_line(error)
                raise Damaged(
                    f"The gallery in {folder} is incomplete or damaged ({problem.rstrip('.')}). Restore it, or make "
                    f"it again with `predict input=DIR output={folder}`."
                ) from None


def _read(folder: Path, vectors: Path, table: Path, manifest: Path) -> Saved:
    described = None
    if manifest.is_file():
        content = json.loads(manifest.read_bytes())
        refuse_newer(folder, content["format_version"], FORMAT_VERSION)
        described = Manifest.model_validate(content)
    mapped: np.ndarray = np.lib.format.open_memmap(vectors, "r")
    mapped, columns = mapped if CAN_REPLACE_OPEN_FILES else np.array(mapped), _read_table(table)
    if mapped.ndim != 2 or mapped.dtype.kind != "f" or len(mapped) != len(columns[0]):
        raise ValueError(f"{TABLE} has {len(columns[0]):,} rows, and {VECTORS} is {mapped.dtype} {list(mapped.shape)}")
    entries = Entries(Vectors.of(mapped), *columns)
    damaged, names = damaged_rows(mapped, described.row_sums if described else None), _text_checksum(entries.identities)
    if described is None:
        return Saved(entries, damaged_rows=damaged, revision=file_stamp(vectors))
    if described.paths_crc32 is None:
        is_whole = described.crc32 == _sampled_checksum(entries)
    else:
        is_whole = described.paths_crc32 == _text_checksum(entries.paths)
    if not is_whole:
        raise ValueError(f"the paths in {TABLE}, their order or {VECTORS} have changed since it was saved")
    edited = described.from_python or described.identities_crc32 not in (None, names)
    return Saved(entries, described.model, edited, damaged, (names, described.crc32, described.row_sums))


def _read_table(path: Path) -> list[list[str]]:
    """Read row by row and exactly as written, which a label file's reader is not made for."""
    with path.open(newline="", encoding="utf-8-sig", errors="surrogateescape") as file:
        rows = filter(None, csv.reader(file))
        if (header := next(rows, []))[:1] != ["path"]:
            raise ValueError(f"{TABLE} does not start with the column path")
        identity, stamp = (header.index(name) if name in header else len(header) for name in _COLUMNS[1:])
        paths, identities, stamps = [], [], []
        for row in rows:
            paths.append(unescaped(row[0]))
            identities.append(sys.intern(unescaped(row[identity])) if identity < len(row) else "")
            stamps.append(row[stamp] if stamp < len(row) else "")
    return [paths, identities, stamps]


@contextmanager
def editing(folder: Path, width: int, overwrite: bool) -> Iterator[Saved]:
    """Lock the folder, finish a save that was killed, and yield what it holds. Files of no gallery are refused."""

    def is_own(path: Path) -> bool:
        # A damaged gallery counts, since it is kept as a backup.
        return (
            _is_manifest(folder / MANIFEST)
            or csv_header(folder / TABLE) == _COLUMNS
            or (path.name != MANIFEST and holds_embeddings(folder))
        )

    with locked(folder, "gallery"):
        _move_up(folder)
        prepare_outputs(files := _files(folder), is_own, "part of earlier embeddings", overwrite)
        saved = Saved(Entries.empty(width))
        try:
            saved = read_gallery(folder) if any(path.is_file() and path.stat().st_size for path in files) else saved
        except RecipeError as error:
            if not (isinstance(error, Damaged) or overwrite):
                raise
            saved = Saved(saved.entries, error=error)
        yield saved


def write_gallery(
    folder: Path, entries: Entries, model: ModelId, earlier: Saved, may_change: Callable[[str], bool], edited: bool
) -> None:
    """Replace `earlier`, inside `editing`. The vectors may be mapped from the very file that this replaces.

    The earlier gallery is kept as a backup if it is damaged, or if it loses all its entries, a column that someone
    added, or an entry whose path fails `may_change`.
    """
    sums = _row_sums(entries.vectors.blocks())
    manifest = Manifest(
        model=model,
        crc32=_sampled_checksum(entries),
        identities_crc32=_text_checksum(entries.identities),
        from_python=edited,
        paths_crc32=_text_checksum(entries.paths),
        row_sums=base64.b64encode(sums.tobytes()).decode(),
    )
    before, keeps_some = earlier.entries, not set(earlier.entries.paths).isdisjoint(entries.paths)
    guarded = before.subset([at for at, path in enumerate(before.paths) if not (keeps_some and may_change(path))])
    lost = set(zip(guarded.paths, guarded.identities, _row_sums(guarded.vectors.blocks()).tolist(), strict=True))
    for identities in (entries.identities, [""] * len(entries)) if lost else ():  # Gaining an identity is no loss.
        lost.difference_update(zip(entries.paths, identities, sums.tolist(), strict=True))
    try:
        with atomic_dir(folder / _NEXT) as draft:
            columns = dict(zip(_COLUMNS, entries.columns, strict=True))
            write_embeddings(draft, (len(entries), entries.vectors.width), entries.vectors.blocks(), columns)
            write_text(draft / MANIFEST, to_json(manifest, indent=2) + "\n")
            if earlier.error or earlier.damaged_rows:
                warn(f"The earlier gallery was damaged. It is kept in {_back_up(folder)}")
            elif lost:
                warn(
                    f"{len(lost):,} earlier image(s) are replaced or dropped. To keep a gallery's images, use "
                    f"append=true or `IdentityGallery.open`. The earlier gallery is kept in {_back_up(folder)}"
                )
            elif len(before) and len(csv_header(folder / TABLE)) > len(_COLUMNS):
                warn(f"The columns that were added to {TABLE} are dropped. It is kept in {_back_up(folder)}")
    except OSError as error:
        raise RecipeError(f"Cannot write to {folder}: {error.strerror}.") from None
    _move_up(folder)


def _back_up(folder: Path) -> Path:
    with atomic_dir(backup := unused_name(folder / "backup")) as draft:
        for path in filter(Path.is_file, _files(folder)):
            atomic_copy(path, draft / path.name)
    return backup


def _move_up(folder: Path) -> None:
    try:
        for path in _files(folder):
            if path.parent != folder:
                path.replace(folder / path.name)
        if (hidden := unlinked(folder / _NEXT)).exists():
            remove_empty_dir(hidden)
    except OSError as error:
        raise RecipeError(f"Cannot write to {folder}: {error.strerror} ({error.filename}).") from None
