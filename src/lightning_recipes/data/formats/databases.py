"""Caffe2's LMDB databases, whose records each hold an image and a label, and packs, which add a `pack.json` to each."""

import json
import math
import os
import re
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from lightning_recipes.base.atomic import folder_contents
from lightning_recipes.base.cache import CacheFile, CacheNotWritable, file_checksum, file_stamp
from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import Damaged, RecipeError, first_line, format_truncated, refuse_newer
from lightning_recipes.base.text import read_json, write_text
from lightning_recipes.data.findings import Report
from lightning_recipes.data.formats.index import Columns, Format, IndexWriter, ShardIndex
from lightning_recipes.data.formats.shards import Shards, read_shards
from lightning_recipes.data.listing import SETS, FileList, ImageList, sets_named, subfolders
from lightning_recipes.data.table import ReadOptions, SampleTable
from lightning_recipes.schema.data import RawOrder

# The values of a tensor's `data_type`.
_INT32, _BYTE, _STRING = 2, 3, 4
# The parts of Caffe2's and Caffe's schemas that we read. Each field has a number, a type and whether it repeats.
_SCHEMA = {
    "TensorProto": {
        "dims": (1, "int64", True),
        "data_type": (2, "int32", False),
        "float_data": (3, "float", True),
        "int32_data": (4, "int32", True),
        "byte_data": (5, "bytes", False),
        "string_data": (6, "bytes", True),
        "double_data": (9, "double", True),
        "int64_data": (10, "int64", True),
    },
    "TensorProtos": {"protos": (1, "TensorProto", True)},
    "Datum": {"data": (4, "bytes", False), "float_data": (6, "float", True)},
}
DATA_FILE = "data.mdb"
_VERIFIED_ONCE_BYTES = 2**28
_MAKE_IMAGE_DB_KEY = re.compile(rb"\d{8}_")
FORMAT_VERSION = 1
MANIFEST = "pack.json"


def _message_classes() -> dict[str, Any]:
    """Built at import, so that there is no generated code to keep in step with protobuf's releases."""
    file, kinds = descriptor_pb2.FileDescriptorProto(name="caffe2.proto"), descriptor_pb2.FieldDescriptorProto
    for message, members in _SCHEMA.items():
        declared = file.message_type.add(name=message)
        for name, (number, kind, repeats) in members.items():
            typed: Any = {"type_name": kind} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            label = kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL
            member = declared.field.add(name=name, number=number, label=label, **typed)
            if name == "int32_data":
                member.options.packed = True
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_MESSAGES = _message_classes()


class BadRecord(ValueError):
    """The message completes "Cannot read RECORD: "."""


class Record(NamedTuple):
    image: memoryview | np.ndarray
    """An encoded file, or H×W×C pixels."""
    label: int


def parse_record(data: bytes | memoryview) -> Record:
    """Tensors after the second, such as a bounding box, are ignored."""
    try:
        tensors = _MESSAGES["TensorProtos"].FromString(data).protos
    except DecodeError:
        raise BadRecord("it is cut off or garbled") from None
    if len(tensors) < 2:
        raise BadRecord("it is not a Caffe2 record of an image and a label")
    return Record(_image(tensors[0]), _label(tensors[1]))


def is_caffe_datum(data: bytes | memoryview) -> bool:
    """Whether this is Caffe's record, whose pixels are in a field that Caffe2's does not have."""
    try:
        datum = _MESSAGES["Datum"].FromString(data)
    except DecodeError:
        return False
    return bool(datum.data or datum.float_data)


def write_record(image: bytes | np.ndarray, label: int) -> bytes:
    """`image` is an encoded file, or H×W×C uint8 pixels."""
    if isinstance(image, bytes):
        tensor = {"dims": [1], "data_type": _STRING, "string_data": [image]}
    else:
        tensor = {"dims": image.shape, "data_type": _BYTE, "byte_data": image.tobytes()}
    return _MESSAGES["TensorProtos"](protos=[tensor, {"data_type": _INT32, "int32_data": [label]}]).SerializeToString()


def _numbers(tensor: Any) -> Any:
    """A tensor's values, from whichever of the numeric fields has them."""
    return tensor.int32_data or tensor.int64_data or tensor.float_data or tensor.double_data


def _label(tensor: Any) -> int:
    values = _numbers(tensor)[:]
    if len(values) != 1:
        raise BadRecord(f"it has {len(values)} labels, where one is expected")
    if not (abs(values[0]) < 2**31 and values[0] == int(values[0])):
        raise BadRecord(f"its label, {values[0]}, is not a class number")
    return int(values[0])


def _image(tensor: Any) -> memoryview | np.ndarray:
    blob, dims = next(iter(tensor.string_data), None) or tensor.byte_data, list(tensor.dims)
    if blob and (len(dims) < 2 or tensor.data_type == _STRING):
        return memoryview(blob)
    pixels = np.frombuffer(blob, np.uint8) if blob else _as_bytes(np.array(_numbers(tensor)))
    if len(dims) not in (2, 3) or min(dims) < 1 or math.prod(dims) != pixels.size:
        raise BadRecord(f"its {pixels.size:,} values do not make an image of shape {dims}")
    pixels = np.atleast_3d(pixels.reshape(dims))
    if pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2] not in (1, 3, 4):
        raise BadRecord(f"its shape, {dims}, has no side of 1, 3 or 4 channels")
    return pixels


def _as_bytes(values: np.ndarray) -> np.ndarray:
    white = 1 if values.dtype.kind == "f" else 255
    if values.size and not (values.min() >= 0 and values.max() <= white):
        raise BadRecord(f"its pixels are not between 0 and {white}")
    return (values * (255 // white)).round().astype(np.uint8)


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

    def __init__(self, names: FileList) -> None:
        self.folder, self._names, self.is_bgr = names.folder, names, False
        self._handle: _Handle | None = None

    @abstractmethod
    def key(self, index: int) -> bytes: ...

    def __len__(self) -> int:
        return len(self._names)

    def name(self, index: int) -> str:
        return self._names.name(index)

    def joined_names(self) -> bytes:
        return self._names.joined_names()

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
        super().__init__(FileList(index.shard.parent, index.names))
        first = self.source(0)
        # Records do not say their channel order. Caffe2's own make_image_db, known by its keys, stores OpenCV's.
        from_caffe2 = bool(_MAKE_IMAGE_DB_KEY.match(self.key(0)))
        self.is_bgr = raw_order == "bgr" or (raw_order == "auto" and from_caffe2)
        if raw_order == "auto" and isinstance(first, np.ndarray) and first.shape[2] > 1:
            taken, other = ("BGR, as Caffe2's make_image_db writes them", "rgb") if from_caffe2 else ("RGB", "bgr")
            fix = f"If they are not, set data.raw_order={other}."
            say(f"Note     The raw pixels in {self.folder} are read as {taken}. {fix}")

    def key(self, index: int) -> bytes:
        return self.name(index).encode().decode("unicode_escape").encode("latin-1")

    def where(self, index: int) -> str:
        return f"record {self.name(index)} in {self.folder}"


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


def record_key(index: int) -> bytes:
    return b"%010d" % index


class _PackedImages(Database):
    """They keep the names that they had as files, so a run takes the pack for the same data."""

    def __init__(self, folder: Path, names: Sequence[str], checksums: Sequence[int] | None) -> None:
        super().__init__(FileList(folder, names))
        self.checksums = None if checksums is None else np.array(checksums, np.uint32)

    def check(self, index: int, record: bytes) -> None:
        if self.checksums is not None and zlib.crc32(record) != self.checksums[index]:
            raise BadRecord("it fails its checksum. Restore the pack from a copy, or pack the data again")

    def key(self, index: int) -> bytes:
        return record_key(index)

    def where(self, index: int) -> str:
        return f"record {self.key(index).decode()} ({self.name(index)}) in {self.folder}"


def write_manifest(folder: Path, packed: SampleTable, options: dict[str, Any], checksums: Sequence[int]) -> None:
    """`options` says how the images were stored, for people. `checksums` has each record's CRC-32."""
    content = {
        "format_version": FORMAT_VERSION,
        "options": options,
        "classes": packed.classes,
        "numbered": packed.numbered,
        "names": list(packed.images.names()),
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
    """Finds each set's database by a name such as `val` or `ilsvrc12_val_lmdb`. One alone is `train`."""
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
        content = read_json(path)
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
