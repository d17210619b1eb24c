"""MXNet's RecordIO, as im2rec and insightface write it.

A record is a magic number, a word with a flag and a length, and that many bytes, padded to four. A writer cuts a
record into parts wherever it holds the magic number. The content is a header, any further labels, and the image.
"""

import os
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.system import read_at
from lightning_recipes.data.formats.index import Columns, Damage, Format, IndexWriter

_MAGIC = struct.pack("<I", 0xCED7230A)
_FRAME = struct.Struct("<4sI")
_HEADER = struct.Struct("<IfQQ")
"""The number of labels that follow, the label if none does, and two ids."""
_FLOAT = struct.Struct("<f")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_LENGTH_BITS = 29
_HEAD_BYTES = _FRAME.size + _HEADER.size + _FLOAT.size
_SMALLEST_IMAGE = 8


class RecordIO(Format):
    suffixes = (".rec",)

    def side_files(self, shard: Path) -> list[Path]:
        return [path for path in [shard.with_suffix(".idx")] if path.is_file()]

    def where(self, shard: Path, sample: str) -> str:
        return f"record {sample} in {shard}"

    def unpack(self, stored: bytes) -> bytes:
        content = _content(stored)
        return content[_HEADER.size + _FLOAT.size * _HEADER.unpack_from(content)[0] :]

    def scan(self, shard: Path, columns: Columns, into: IndexWriter) -> None:
        listed = next(map(_offsets, self.side_files(shard)), None)
        promised, ranges, has_lists = None, [], False
        with shard.open("rb", buffering=0) as file:
            for start, size, length, head in _records(file.fileno(), listed):
                if length < _HEADER.size or length < _HEADER.size + _FLOAT.size * _HEADER.unpack_from(head)[0]:
                    into.faults.append((f"at byte {start:,}", "it is not an image record"))
                    continue
                count, label, number, _ = _HEADER.unpack_from(head)
                if count:
                    [label] = _FLOAT.unpack_from(head, _HEADER.size)
                if length - _HEADER.size - _FLOAT.size * count >= _SMALLEST_IMAGE:
                    has_lists |= count > 1
                    if label.is_integer():
                        into.add(str(number), int(label), start, size)
                    else:
                        into.faults.append((str(number), f"its label, {label:g}, is not a class number"))
                elif count < 2:
                    into.faults.append((str(number), "it has no image"))
                elif number == 0 and promised is None:
                    promised = label - 1
                else:
                    ranges.append(number)
        into.label_sources["each record's first label" if has_lists else "the records"] = ""
        # insightface's record 0 says where the images end, and a record for each identity gives the range of its own.
        # The images carry their identity too, so only the count is used. As a float32 it is exact up to 2^24.
        if promised is None:
            into.faults += [(str(number), "it has no image") for number in ranges]
        elif len(into) + len(into.faults) < promised * (1 - 2**-23 * (promised >= 2**24)):
            raise Damage(f"has {len(into):,} of the {promised:,.0f} images that its header record counts")


def _offsets(path: Path) -> np.ndarray:
    """An .idx file has a line for each record, with its key and its first byte."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # An empty file only gets a warning.
            offsets = np.unique(np.loadtxt(path, np.int64, usecols=1, ndmin=1, encoding="utf-8-sig"))
        if offsets[0] < 0:
            raise ValueError("it has a negative offset")
    except (ValueError, UserWarning) as error:
        raise RecipeError(f"{path} is damaged: {first_line(error).rstrip('.')}. Remove it: it is not needed.") from None
    return offsets


def _records(descriptor: int, listed: np.ndarray | None) -> Iterator[tuple[int, int, int, bytes]]:
    """Each record's first byte, its size in the file, its content's length and the start of that content."""
    end, start, file_size = 0, 0, os.fstat(descriptor).st_size
    offsets = None if listed is None else iter(listed.data)
    while (start := end if offsets is None else next(offsets, -1)) >= 0 and (offsets or start < file_size):
        head = read_at(descriptor, _HEAD_BYTES, start)
        flag, length, end = _frame(head, start, file_size, (_WHOLE, _FIRST))
        if flag == _WHOLE:
            yield start, end - start, length, head[_FRAME.size :]
            continue
        while flag != _LAST:
            flag, _, end = _frame(read_at(descriptor, _FRAME.size, end), end, file_size, (_MIDDLE, _LAST))
        content = _content(read_at(descriptor, end - start, start))
        yield start, end - start, len(content), content


def _frame(head: bytes, start: int, file_size: int, flags: tuple[int, ...]) -> tuple[int, int, int]:
    """A part's flag, its length, and where the next one starts."""
    if len(head) >= _FRAME.size:
        magic, word = _FRAME.unpack_from(head)
        flag, length = divmod(word, 1 << _LENGTH_BITS)
        if magic != _MAGIC or flag not in flags:
            raise Damage(f"has no record at byte {start:,}: it is damaged, or any .idx beside it is another file's")
        if (end := start + _FRAME.size + length + -length % 4) <= file_size:
            return flag, length, end
    raise Damage(f"is cut off in the record at byte {start:,}")


def _content(stored: bytes) -> bytes:
    _, length, start = _frame(stored, 0, len(stored), (_WHOLE, _FIRST))
    parts = [stored[_FRAME.size : _FRAME.size + length]]
    while start < len(stored):
        _, length, end = _frame(stored[start : start + _FRAME.size], start, len(stored), (_MIDDLE, _LAST))
        parts.append(stored[start + _FRAME.size : start + _FRAME.size + length])
        start = end
    return _MAGIC.join(parts)
