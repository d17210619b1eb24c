"""Parquet and Arrow files of images, as Hugging Face `datasets` writes them."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import IO, Any, ClassVar

from lightning_recipes.base.errors import first_line
from lightning_recipes.data.formats.index import Columns, Damage, Format, IndexWriter, as_label
from lightning_recipes.data.labels.tables import find_column, no_column, several_columns

_ROWS_AT_ONCE = 256
_LINK = b"\0path\0"
"""In the copy, it precedes the path of an image that the row only names."""


class Parquet(Format):
    suffixes: ClassVar[tuple[str, ...]] = (".parquet",)
    has_columns = True
    labels_hint = "If a column holds them, name it with data.label_column."

    def needs_copy(self, shard: Path) -> bool:
        """The least that can be read of a Parquet file is a page of many rows."""
        return True

    def unpack(self, stored: bytes) -> Path | bytes:
        return Path(os.fsdecode(stored.removeprefix(_LINK))) if stored.startswith(_LINK) else stored

    def holds_images(self, path: Path) -> bool:
        with suppress(Damage, OSError), path.open("rb") as opened:  # Reading a damaged shard says what is wrong.
            return any(_holds_files(field.type) for field in self._open(opened)[0])
        return True

    def _open(self, opened: IO[bytes]) -> tuple[Any, Callable[[list[str]], Iterator[Any]]]:
        """Returns a file's schema, and a reader of some of its columns in batches."""
        import pyarrow as pa
        from pyarrow.parquet import ParquetFile

        try:
            if self.suffixes == (".arrow",):
                return (stream := pa.ipc.open_stream(opened)).schema, lambda _: iter(stream)
            file = ParquetFile(opened, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
            return file.schema_arrow, lambda names: file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise Damage(f"is cut off or no {type(self).__name__} file ({first_line(error).rstrip('.')})") from None

    def scan(self, shard: Path, columns: Columns, into: IndexWriter) -> None:
        import pyarrow as pa

        with shard.open("rb") as opened:
            schema, read = self._open(opened)
            features = _features(schema)
            encoded = [field.name for field in schema if _holds_files(field.type)]
            image = image_column(encoded, schema.names, columns.image, shard)
            others = into.column_names = [name for name in schema.names if name != image]
            label = label_column(others, features, columns, shard)
            camera = find_column("camera", others, shard, 1) if columns.kind == "identity" else None
            if label:
                into.classes = class_names_of(features.get(label))
                into.label_sources[f"the column {label}"] = "0"
            wanted = [name for name in dict.fromkeys([image, label, camera]) if name]
            batches, row = read(wanted), 0
            while True:
                try:
                    if (batch := next(batches, None)) is None:
                        return
                    cells = [batch[name].to_pylist() if name else repeat(None) for name in (image, label, camera)]
                except (pa.ArrowException, OSError, ValueError) as error:
                    raise Damage(f"is damaged from row {row:,} on ({first_line(error).rstrip('.')})") from None
                for values in zip(*cells, strict=False):
                    _add(into, shard, row, *values)
                    row += 1


class Arrow(Parquet):
    """The files of `save_to_disk`, which have Parquet's columns and metadata."""

    suffixes = (".arrow",)


def _add(into: IndexWriter, shard: Path, row: int, image: Any, value: Any, camera: Any) -> None:
    content, path = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (image, None)
    name = f"{row}/{path.rpartition('/')[2]}" if path else str(row)
    if not (content or path):
        into.faults.append((name, "it has no image"))
        return
    try:
        label = as_label(value)
    except ValueError as error:
        label = None
        into.faults.append((name, str(error)))
    into.copy(name, label, content or _LINK + os.fsencode(shard.parent / str(path)), camera)


def _features(schema: Any) -> dict[str, Any]:
    """How `datasets` describes each column."""
    with suppress(ValueError, LookupError, TypeError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def class_names_of(feature: Any) -> list[str] | None:
    """Returns the names of a `ClassLabel`, or of a list of them."""
    if isinstance(feature, list) and feature:
        return class_names_of(feature[0])
    if not isinstance(feature, dict):
        return None
    names = feature.get("names")
    return [str(name) for name in names] if isinstance(names, list) else class_names_of(feature.get("feature"))


def _holds_files(kind: Any) -> bool:
    from pyarrow import types

    if types.is_struct(kind):
        return any(field.name == "bytes" and _holds_files(field.type) for field in kind)
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)


def image_column(fitting: list[str], names: list[str], given: str | None, place: Path) -> str:
    """Returns the column that holds the images, of those that are fit to."""
    if given and given in fitting:
        return given
    if given or not fitting:
        raise no_column("image", given, fitting or names, f"the encoded images of {place}" if given else place)
    if len(found := [name for name in fitting if name.lower() in ("image", "img")] or fitting) > 1:
        raise several_columns("image", found, place)
    return found[0]


def label_column(names: list[str], features: dict[str, Any], columns: Columns, shard: Path) -> str | None:
    """A column that is named as labels are, or else the only `ClassLabel`."""
    if columns.kind is None or columns.label in names:
        return columns.kind and columns.label
    if columns.label:
        raise no_column("label", columns.label, names, shard)
    if named := find_column(columns.kind, names, shard):
        return named
    if len(classes := [name for name in names if class_names_of(features.get(name))]) > 1:
        raise several_columns("label", classes, shard)
    return classes[0] if classes else None
