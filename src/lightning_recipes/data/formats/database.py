"""Reading LMDB databases of Caffe2 records, whoever wrote them."""

import os
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from lightning_recipes.base.cache import CacheFile, CacheNotWritable, file_checksum, file_stamp
from lightning_recipes.base.console import say
from lightning_recipes.base.errors import Damaged, RecipeError
from lightning_recipes.data.formats.base import Columns, Format, IndexWriter, ShardIndex
from lightning_recipes.data.formats.caffe2 import BadRecord, is_caffe_datum, parse_record
from lightning_recipes.data.listing import FileList, ImageList
from lightning_recipes.data.table import ReadOptions
from lightning_recipes.schema.data import RawOrder

DATA_FILE = "data.mdb"
_VERIFIED_ONCE_BYTES = 2**28
_MAKE_IMAGE_DB_KEY = re.compile(rb"\d{8}_")


def is_database(folder: Path) -> bool:
    return os.path.isfile(folder / DATA_FILE)  # noqa: PTH113 (Path's raises where the folder is not ours to read.)


def verify_file(folder: Path, expected: int) -> None:
    """LMDB trusts its pages, and a damaged one can crash the process. A large file is read only once for this."""
    path = (folder / DATA_FILE).resolve()
    note = CacheFile("databases", path, file_stamp(path), f"{expected}.verified")
    try:
        large = path.stat().st_size > _VERIFIED_ONCE_BYTES
        if large and note.is_sound():
            return
        found = file_checksum(path)
    except OSError as error:
        raise RecipeError(f"Cannot read the database {folder}: {error.strerror}.") from None
    if found != expected:
        raise Damaged(
            f"{folder / DATA_FILE} is cut off or damaged: it fails its checksum. Copy it again, or pack the data again."
        )
    if large:
        with suppress(CacheNotWritable), note.writing() as file:
            file.write(os.fsencode(path))


class _Handle:
    """An open database. LMDB allows one per process, so lists share it, and it closes with the last of them."""

    _open: "WeakValueDictionary[tuple[int, int], _Handle]" = WeakValueDictionary()

    def __init__(self, folder: Path, size: int) -> None:
        import lmdb

        # Without a lock nothing is written, so the file system may be read-only, and forked workers can read on.
        self.environment: Any = lmdb.open(os.fsencode(folder), readonly=True, lock=False, create=False)
        pages, page_size = self.environment.info()["last_pgno"] + 1, self.environment.stat()["psize"]
        if size < pages * page_size:  # Reading past the end of a mapped file would kill the process.
            self.environment.close()
            raise RecipeError(
                f"{folder / DATA_FILE} is cut off at {size:,} of {pages * page_size:,} bytes. Copy it again."
            )

    @classmethod
    def of(cls, folder: Path) -> "_Handle":
        status = (folder / DATA_FILE).stat()
        identity = status.st_dev, status.st_ino
        handle = cls._open[identity] = cls._open.get(identity) or cls(folder, status.st_size)
        return handle


@contextmanager
def _explaining(what: str, folder: Path) -> Iterator[None]:
    import lmdb

    try:
        yield
    except (lmdb.Error, OSError, BadRecord) as error:
        cause = getattr(error, "strerror", None) or str(error).removeprefix(f"{folder}: ")
        raise RecipeError(f"Cannot read {what}: {cause.rstrip('.')}.") from None


class Database(ImageList):
    """The images of a database, by position. A subclass knows their keys."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.is_bgr = folder, False
        self._handle: _Handle | None = None

    @abstractmethod
    def key(self, index: int) -> bytes: ...

    def shard_files(self) -> Sequence[Path]:
        return [self.folder]

    def check(self, index: int, record: bytes) -> None:
        """Raise `BadRecord` if the record is not as it was written. Only packs can tell."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handle": None}

    @contextmanager
    def reading(self, what: str | None = None) -> Iterator[Any]:
        """A transaction. A failure inside it names `what`, or else the database."""
        with _explaining(what or f"the database {self.folder}", self.folder):
            self._handle = self._handle or _Handle.of(self.folder)
            with self._handle.environment.begin() as transaction:
                yield transaction

    def source(self, index: int) -> bytes | np.ndarray:
        with self.reading(self.where(index)) as transaction:
            if (value := transaction.get(self.key(index))) is None:
                raise BadRecord("there is no such record")
            self.check(index, value)
            image = parse_record(value).image
        if not isinstance(image, np.ndarray):
            return bytes(image)
        return image[..., [2, 1, 0, 3][: image.shape[2]]] if self.is_bgr and image.shape[2] > 1 else image


class _IndexedRecords(Database):
    """A database that `pack` did not write. A record's name is its key, with Python's escapes."""

    def __init__(self, index: ShardIndex, raw_order: RawOrder) -> None:
        super().__init__(index.shard.parent)
        self._keys = FileList.of_text(self.folder, index.names)
        first = self.source(0)
        # Records do not say their channel order. Caffe2's own make_image_db, known by its keys, stores OpenCV's.
        from_caffe2 = bool(_MAKE_IMAGE_DB_KEY.match(self.key(0)))
        self.is_bgr = raw_order == "bgr" or (raw_order == "auto" and from_caffe2)
        if raw_order == "auto" and isinstance(first, np.ndarray) and first.shape[2] > 1:
            taken, other = ("BGR, as Caffe2's make_image_db writes them", "rgb") if from_caffe2 else ("RGB", "bgr")
            say(
                f"Note     The raw pixels in {self.folder} are read as {taken}. If they are not, set "
                f"data.raw_order={other}."
            )

    def __len__(self) -> int:
        return len(self._keys)

    def key(self, index: int) -> bytes:
        return self.name(index).encode().decode("unicode_escape").encode("latin-1")

    def name(self, index: int) -> str:
        return self._keys.name(index)

    def where(self, index: int) -> str:
        return f"record {self.name(index)} in {self.folder}"

    def joined_names(self) -> bytes:
        return self._keys.joined_names()


class Caffe2(Format):
    """Its one shard is a database's `data.mdb`."""

    def where(self, shard: Path, sample: str) -> str:
        return f"record {sample} in {shard.parent}"

    def images(self, indexes: list[ShardIndex], options: ReadOptions) -> ImageList:
        return _IndexedRecords(indexes[0], options.raw_order)

    def scan(self, shard: Path, columns: Columns, into: IndexWriter) -> None:
        folder, passed = shard.parent, 0
        with _explaining(f"the database {folder}", folder):
            handle = _Handle.of(folder)
            with handle.environment.begin(buffers=True) as transaction:
                if not (cursor := transaction.cursor()).first():
                    raise RecipeError(f"The database {folder} holds no records.")
                if is_caffe_datum(cursor.value()):
                    raise RecipeError(
                        f"{folder} is a Caffe database, of Datum records, and not a Caffe2 one. Point at the images "
                        "that it was made from, or make a Caffe2 database of them with `lightning-recipes pack`."
                    )
                for key, value in cursor:
                    name = repr(bytes(key))[2:-1]
                    try:
                        if (label := parse_record(value).label) < 0:
                            raise BadRecord(f"its label, {label}, is not a class number")
                    except BadRecord as error:
                        into.faults.append((name, str(error)))
                    else:
                        into.add(name, label, passed, 0)  # Records are read by key. The bytes only show the progress.
                    passed += len(value)
