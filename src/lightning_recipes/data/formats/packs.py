"""The pack format, and databases as labelled sets.

A pack is a folder with a Caffe2 database for each set. In each, `pack.json` holds what records have no place for.
"""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_recipes.base.atomic import folder_contents
from lightning_recipes.base.cache import file_checksum
from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, first_line, format_truncated, refuse_newer
from lightning_recipes.base.text import read_text, write_text
from lightning_recipes.data.findings import Report
from lightning_recipes.data.formats.caffe2 import DATA_FILE, BadRecord, Caffe2, Database, is_database, verify_file
from lightning_recipes.data.formats.shards import Shards, read_shards
from lightning_recipes.data.listing import SETS, FileList, sets_named, subfolders
from lightning_recipes.data.table import ReadOptions, SampleTable
from lightning_recipes.schema.data import RawOrder

FORMAT_VERSION = 1
MANIFEST = "pack.json"


def record_key(index: int) -> bytes:
    return b"%010d" % index


class _PackedImages(Database):
    """They keep the names that they had as files, so a run takes the pack for the same data."""

    def __init__(self, folder: Path, names: Sequence[str], checksums: Sequence[int] | None) -> None:
        super().__init__(folder)
        self._files = FileList(folder, names)
        self.checksums = None if checksums is None else np.array(checksums, np.uint32)

    def check(self, index: int, record: bytes) -> None:
        if self.checksums is not None and zlib.crc32(record) != self.checksums[index]:
            raise BadRecord("it fails its checksum. Restore the pack from a copy, or pack the data again")

    def __len__(self) -> int:
        return len(self._files)

    def key(self, index: int) -> bytes:
        return record_key(index)

    def name(self, index: int) -> str:
        return self._files.name(index)

    def where(self, index: int) -> str:
        return f"record {self.key(index).decode()} ({self.name(index)}) in {self.folder}"


def write_manifest(folder: Path, packed: SampleTable, options: dict[str, Any], checksums: Sequence[int]) -> None:
    """`options` says how the images were stored, for people. `checksums` has each record's CRC-32."""
    content = {
        "format_version": FORMAT_VERSION,
        "options": options,
        "classes": packed.classes,
        "numbered": packed.numbered,
        "names": [packed.images.name(index) for index in range(len(packed.images))],
        "labels": packed.labels.tolist(),
        "cameras": None if packed.cameras is None else packed.cameras.tolist(),
        "columns": {title: column.tolist() for title, column in packed.others.items()},
        "file_crc32": file_checksum(folder / DATA_FILE),
        "record_crc32": list(checksums),
    }
    content = {"crc32": _checksum(content), **content}
    lines = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in content.items())
    write_text(folder / MANIFEST, f"{{\n{lines}\n}}\n")


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: content[key] for key in sorted(content) if key != "crc32"}).encode())


def is_pack(folder: Path) -> bool:
    """Whether the folder holds what `pack` writes, and nothing else."""
    sets = folder_contents(folder)
    return bool(sets) and all(
        path.is_dir() and {file.name for file in path.iterdir()} - {"lock.mdb"} == {DATA_FILE, MANIFEST}
        for path in sets
    )


def find_databases(root: Path) -> dict[str, Path]:
    """By set, the databases in `root`, with names such as `val` or `ilsvrc12_val_lmdb`. One alone is `train`."""
    if is_database(root):
        return {"train": root}
    folders = subfolders(root)
    # A folder for each of a million identities is not searched.
    databases = [name for name in folders if (len(folders) < 100 or sets_named(name)) and is_database(root / name)]
    found: dict[str, Path] = {}
    for name in databases:
        sets = sets_named(name) or (["train"] if len(folders) == 1 else [])
        if len(sets) == 1 and found.setdefault(sets[0], root / name).name != name:
            raise RecipeError(
                f"{root} has two {sets[0]} databases, {found[sets[0]].name} and {name}. Name one as the root."
            )
    if databases and databases == folders and not found:
        raise RecipeError(
            f"{root} has no database named train or val, only {format_truncated(databases)}. Name one as the root."
        )
    unused = [name for name in folders if root / name not in found.values()]
    if found and (strays := [name for name in unused if name in SETS or set(sets_named(name)) - found.keys()]):
        warn(f"Only the databases in {root} are read, which leaves out {format_truncated(strays)}.")
    return found


def read_database(folder: Path, report: Report, raw_order: RawOrder = "auto") -> SampleTable:
    """`report` takes a line for each record that is found to be damaged."""
    if (folder / MANIFEST).exists():
        return _read_pack(folder)
    return read_shards(
        Shards(Caffe2(), [folder / DATA_FILE], [folder, folder.parent]), ReadOptions(report, raw_order=raw_order)
    )


def _read_pack(folder: Path) -> SampleTable:
    path = folder / MANIFEST
    try:
        content = json.loads(read_text(path))
        refuse_newer(folder, content["format_version"], FORMAT_VERSION)
        images = _PackedImages(folder, content["names"], content.get("record_crc32"))
        classes = [str(name) for name in content["classes"]]
        labels = np.array(content["labels"], np.int64)
        cameras = None if content["cameras"] is None else np.array(content["cameras"], np.int64)
        others = {str(title): np.array(cells, object) for title, cells in dict(content.get("columns", {})).items()}
        if any(column is not None and column.shape != (len(images),) for column in (labels, cameras, *others.values())):
            raise ValueError("its lists differ in length")
        if labels.min() < 0 or labels.max() >= len(classes):
            raise ValueError("it has labels that it does not name")
        numbered = bool(content["numbered"])
        found = SampleTable(
            images, classes, labels, cameras, numbered, str(folder), others=others, stated=() if numbered else classes
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise RecipeError(f"{path} is damaged: {cause}. Pack the data again.") from None
    if "file_crc32" in content:  # The first release wrote no checksums.
        verify_file(folder, content["file_crc32"])
    with images.reading() as transaction:
        if (count := transaction.stat()["entries"]) != len(images):
            raise RecipeError(
                f"{folder} has {count:,} records, and its {MANIFEST} lists {len(images):,}. Pack it again."
            )
    if "crc32" in content and content["crc32"] != _checksum(content):
        raise RecipeError(
            f"{path} is damaged: it fails its checksum. Pack the data again. If you edited it, remove its crc32 line."
        )
    return found
