"""A gallery's folder: `embeddings.npy`, `paths.csv` and `gallery.json`.

The three must change together. A save completes them in a hidden folder, which appears by one rename, and then moves
them up. A reader takes each file from that folder while it is still there, so it never finds old and new ones mixed.
"""

import csv
import json
import os
import shutil
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from lightning_recipes.base.atomic import atomic_dir, atomic_file
from lightning_recipes.base.errors import Damaged, RecipeError, first_line, refuse_newer
from lightning_recipes.base.outputs import csv_header, prepare_outputs
from lightning_recipes.base.text import to_json, unescaped, write_csv, write_text
from lightning_recipes.core.writing import journal_path
from lightning_recipes.data.listing import spread
from lightning_recipes.reid.gallery.entries import Entries, Vectors
from lightning_recipes.reid.verification.model_id import ModelId

FORMAT_VERSION = 1
VECTORS, TABLE, MANIFEST = _NAMES = "embeddings.npy", "paths.csv", "gallery.json"

_COLUMNS = ["path", "identity", "stamp"]
_NEXT = ".gallery.next"
_CHECKED_ROWS = 64


class _Manifest(BaseModel):
    kind: str = "gallery"
    format_version: int = FORMAT_VERSION
    model: ModelId
    crc32: int
    identities_crc32: int | None = None
    from_python: bool = False


def _checksum(entries: Entries) -> int:
    """Shows that the files belong together, without reading every vector. The identities may be edited."""
    some = entries.vectors[np.array(spread(len(entries), _CHECKED_ROWS), np.int64)]
    return zlib.crc32(os.fsencode("\0".join(entries.paths)), zlib.crc32(some.astype("<f4").tobytes()))


def _identities_checksum(entries: Entries) -> int:
    return zlib.crc32(os.fsencode("\0".join(entries.identities)))


def was_edited(folder: Path, entries: Entries) -> bool:
    """Whether someone has changed what `predict` wrote: from Python, or by hand in the column of identities."""
    if not (path := _files(folder)[2]).is_file():
        return False
    manifest = _Manifest.model_validate_json(path.read_bytes())
    return manifest.from_python or manifest.identities_crc32 not in (None, _identities_checksum(entries))


def _files(folder: Path) -> list[Path]:
    return [moving if (moving := folder / _NEXT / name).is_file() else folder / name for name in _NAMES]


def is_saved(folder: Path) -> bool:
    vectors, _, manifest = _files(folder)
    return vectors.is_file() or manifest.is_file()


def read_gallery(folder: Path) -> tuple[Entries, ModelId | None]:
    """The entries, with their vectors mapped, and the model that made them. Release 0.1 did not record that."""
    while True:
        before = _state(folder)
        try:
            return _read(folder, *_files(folder))
        except (OSError, ValueError, KeyError, TypeError, EOFError, csv.Error) as error:
            if _state(folder) == before:  # Otherwise another job has saved meanwhile.
                problem = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else first_line(error)
                raise Damaged(
                    f"The gallery in {folder} is incomplete or damaged ({problem.rstrip('.')}). Restore it, or make "
                    f"it again with `predict input=DIR output={folder}`."
                ) from None


def _state(folder: Path) -> object:
    with suppress(OSError):
        return [(path, path.is_file() and path.stat().st_ino) for path in _files(folder)]
    return object()


def _read(folder: Path, vectors: Path, table: Path, manifest: Path) -> tuple[Entries, ModelId | None]:
    described = None
    if manifest.is_file():
        content = json.loads(manifest.read_bytes())
        refuse_newer(folder, content["format_version"], FORMAT_VERSION)
        described = _Manifest.model_validate(content)
    mapped, columns = np.lib.format.open_memmap(vectors, "r"), _read_table(table)
    if mapped.ndim != 2 or mapped.dtype.kind != "f" or len(mapped) != len(columns[0]):
        raise ValueError(f"{TABLE} has {len(columns[0]):,} rows, and {VECTORS} is {mapped.dtype} {list(mapped.shape)}")
    entries = Entries(Vectors.of(mapped), *columns)
    if described and described.crc32 != _checksum(entries):
        raise ValueError(f"the paths in {TABLE}, their order or {VECTORS} have changed since it was saved")
    return entries, described.model if described else None


def _read_table(path: Path) -> list[list[str]]:
    """Row by row and exactly as written, which a label file's reader is not made for."""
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


def prepare_folder(folder: Path, overwrite: bool) -> None:
    """Finish a save that was killed, and refuse to replace files that are no gallery's."""
    _move_up(folder)
    vectors, table, manifest = files = _files(folder)

    def is_own(path: Path) -> bool:
        """The vectors or the table alone could be anyone's."""
        if path == manifest:
            return isinstance(content := json.loads(path.read_bytes()), dict) and content.get("kind") == "gallery"
        return csv_header(table) in (_COLUMNS[:1], _COLUMNS) and (vectors.is_file() or journal_path(vectors).is_file())

    prepare_outputs(files, is_own, "part of earlier embeddings", overwrite)


def write_gallery(folder: Path, entries: Entries, model: ModelId, *, from_python: bool = False) -> None:
    """Call `prepare_folder` first. The vectors may be mapped from the very file that this replaces."""
    try:
        with atomic_dir(folder / _NEXT) as draft:
            with atomic_file(draft / VECTORS) as path, path.open("wb") as file:
                shape = len(entries), entries.vectors.width
                np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
                file.writelines(block.astype("<f4").tobytes() for block in entries.vectors.blocks())
            write_csv(draft / TABLE, _COLUMNS, zip(*entries.columns, strict=True))
            whole, names = _checksum(entries), _identities_checksum(entries)
            manifest = _Manifest(model=model, from_python=from_python, crc32=whole, identities_crc32=names)
            write_text(draft / MANIFEST, to_json(manifest, indent=2) + "\n")
    except OSError as error:
        raise RecipeError(f"Cannot write to {folder}: {error.strerror or 'another job is saving there'}.") from None
    _move_up(folder)


def _move_up(folder: Path) -> None:
    try:
        for path in _files(folder):
            if path.parent != folder:
                path.replace(folder / path.name)
    except OSError as error:
        raise RecipeError(f"Cannot write to {folder}: {error.strerror}.") from None
    shutil.rmtree(folder / _NEXT, ignore_errors=True)
    (folder / f".{_NEXT}.lock").unlink(missing_ok=True)
