"""Table files as people and tools save them, opened as a header and rows of text."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.text import read_text
from lightning_recipes.data.listing import IMAGE_SUFFIXES, is_image_name
from lightning_recipes.data.table import as_cell, plain

MAX_TABLE_BYTES = 1_000_000_000
"""Room for the 14 million rows of the whole of ImageNet."""

_SEPARATORS, _TITLE_ROWS, _END = ",;\t| ", 50, "\x1a"
_PROBED = 20  # If so many images have no sidecar, the rest are not tried.
_INVISIBLE = re.compile(f"[\\0\\u200b\\ufeff{_END}]")
_SPACED_NAME = re.compile(rf'\s*"?(.*?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))"?\s+(.*)', re.IGNORECASE)
_WORD = re.compile(r'"([^"]*)"|(\S+)')

Row = tuple[int, list[str]]
"""A row's number in its file, and its cells."""


class NoColumn(RecipeError):
    """A file lacks a column that was asked for, and so may be about something else."""


class Sheet(NamedTuple):
    path: Path
    header: list[str]
    """Without a header in the file, the columns are called 1, 2 and so on."""
    rows: Callable[[], Iterable[Row]]
    has_header: bool = True
    separator: str = ""
    places: Callable[[int], str] | None = None
    """Names a row's place, where that is not a line of the file."""

    def where(self, line: int) -> str:
        return self.places(line) if self.places else f"{self.path}, line {line}"

    def top(self, count: int = _TITLE_ROWS) -> dict[str, list[str]]:
        """Returns the first cells of each column."""
        rows = [cells for _, cells in islice(self.rows(), count)]
        return {name: [cells[at] if at < len(cells) else "" for cells in rows] for at, name in enumerate(self.header)}


def open_sheet(path: Path, count_known: Callable[[list[str]], int], has_header: bool = True) -> Sheet:
    """Opens a table file. `count_known` counts the column names in a row, which tells a header from a title."""
    if (suffix := path.suffix.lower()) == ".parquet":
        return _parquet_sheet(path)
    if path.is_file() and path.stat().st_size > MAX_TABLE_BYTES:
        raise RecipeError(f"{path} is over {MAX_TABLE_BYTES:,} bytes, the limit for a label file.")
    if not (text := _INVISIBLE.sub("", read_text(path))) or text.isspace():
        raise NoColumn(f"{path} is empty.")
    if suffix == ".jsonl":
        lines = enumerate(io.StringIO(text, newline=None), 1)
        return _of_records(path, {at: _record(line, f"{path}, line {at}") for at, line in lines if line.strip()})
    return _json_sheet(path, text) if suffix == ".json" else _text_sheet(path, text, count_known, has_header)


def is_frame(value: object) -> bool:
    """Whether this is a DataFrame, of pandas or Polars."""
    return type(value).__name__ == "DataFrame"


def frame_sheet(frame: Any) -> Sheet:
    """Reads a DataFrame, whose paths start in the current folder."""
    if hasattr(frame, "notna"):  # pandas has several kinds of missing value.
        frame = frame.astype(object).where(frame.notna(), None)
    return column_sheet(Path("DataFrame").absolute(), {str(name): list(frame[name]) for name in frame.columns})


def sidecar_sheet(folder: Path, names: Iterable[str]) -> Sheet | None:
    """Reads the files beside each image: the fields of NAME.json, and NAME.cls and NAME.txt as `cls` and `txt`."""
    records, stems = dict[int, dict[str, Any]](), list[str]()
    for count, name in enumerate(names):
        if count == _PROBED and not records:
            break
        record, stem = dict[str, Any](), f"{folder}/{name.rpartition('.')[0]}"
        for path in filter(os.path.isfile, (f"{stem}.json", f"{folder}/{name}.json", f"{stem}.cls", f"{stem}.txt")):
            text, extension = read_text(Path(path)), path.rpartition(".")[2]
            record |= _record(text, path) if extension == "json" else {extension: text}
        if record:
            records[len(stems)] = {"path": name} | {key: record[key] for key in record if key != "path"}
            stems.append(stem)
    return _of_records(folder / "*.json", records, lambda row: f"{stems[row]}.*") if records else None


def _record(text: str, where: str) -> dict[str, Any]:
    try:
        if isinstance(record := json.loads(text), dict):
            return record
    except (ValueError, RecursionError):
        pass
    raise RecipeError(f'{where} is not a JSON object, as {{"file_name": "a.jpg", "label": "cat"}} is.')


def _json_sheet(path: Path, text: str) -> Sheet:
    """A JSON file is a table if it lists an object for each image."""
    records = _record(f'{{"all": {text}}}', str(path))["all"]
    if not (isinstance(records, list) and all(isinstance(record, dict) for record in records)):
        raise NoColumn(f"{path} is not a list with an object for each image.")
    return _of_records(path, dict(enumerate(records, 1)), partial("{}, item {}".format, path))


def _parquet_sheet(path: Path) -> Sheet:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as file:
            return column_sheet(path, ParquetFile(file).read(use_threads=False).to_pydict())
    except (pa.ArrowException, OSError, ValueError) as error:
        raise RecipeError(f"{path} is cut off or no Parquet file ({first_line(error).rstrip('.')}).") from None


def column_sheet(path: Path, columns: Mapping[str, Any]) -> Sheet:
    def rows() -> Iterator[Row]:
        return enumerate((list(map(_cell, row)) for row in zip(*columns.values(), strict=True)), 1)

    return Sheet(path, list(columns), rows, places=partial("{}, row {}".format, path))


def _of_records(path: Path, records: Mapping[int, dict[str, Any]], places: Callable[[int], str] | None = None) -> Sheet:
    flat = {at: dict(_flattened(record)) for at, record in records.items()}
    keys = list(dict.fromkeys(chain.from_iterable(flat.values())))
    rows = [(at, [_cell(record.get(key)) for key in keys]) for at, record in flat.items()]
    return Sheet(path, keys, rows.__iter__, places=places)


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _cell(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set):
        return as_cell(list(map(_cell, value)))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value).strip()


def _text_sheet(path: Path, text: str, count_known: Callable[[list[str]], int], has_header: bool) -> Sheet:
    """Takes the separator that gives the most known column names, or else image names, or else the most cells."""
    shapes, failure = [], None
    for separator in _SEPARATORS:
        top: list[Row] = []
        try:
            top.extend(islice(_split_rows(path, text[:200_000], separator), _TITLE_ROWS))
        except RecipeError as error:  # It may come of trying the wrong separator.
            failure = failure or error
        above = list(takewhile(lambda row: len(row[1]) == 1 or not any(map(is_image_name, row[1])), top))
        has_images, wide = len(above) < len(top), [row for row in above if len(row[1]) > 1 and has_header]
        header = max(wide, key=lambda row: count_known(row[1]), default=None)
        if not (known := count_known(header[1]) if header else 0):
            titled = (row for row in wide if not (row[1][0].isdecimal() or all(map(str.isdecimal, row[1][1:]))))
            header = max(titled, key=lambda row: len(row[1]), default=None)
            if has_images:
                header = above[-1] if wide and len(above[-1][1]) == len(top[len(above)][1]) else None
        if top:
            first = header or (top[len(above)] if has_images else max(top, key=lambda row: len(row[1])))
            width, is_sure = len(first[1]), bool(known or has_images)
            if separator == " " and not (header or has_images):  # A longer row's last value has several words.
                first = next((row for row in top if len(row[1]) > 1), first)
                width = min((len(cells) for _, cells in top if len(cells) > 1), default=1)
            # A title such as "Image labels" reads as a header with spaces, so there every row must agree with it.
            widths = {len(_WORD.findall(line)) for line in islice(io.StringIO(text[:20_000]), 10)}
            is_even = known and all(map(plain, first[1])) and widths == {width}
            rank = is_sure, bool(separator != " " or is_even) and width > 1, known, has_images, width
            start = next(line for line, cells in top if line == first[0] or is_image_name(cells[0]))
            shapes.append((rank, separator, header, header[0] + 1 if header else start))
    if not shapes or (failure and not any(rank[0] for rank, *_ in shapes)):
        raise failure or NoColumn(f"{path} is empty.")
    (*_, width), separator, header, start = max(shapes, key=lambda shape: shape[0])
    titles = header[1] if header else [str(number + 1) for number in range(width)]

    def rows() -> Iterator[Row]:
        for line, cells in _split_rows(path, text, separator, width):
            if line >= start and (cells != titles or not header) and (len(cells) > 1 or not cells[0].startswith("#")):
                yield line, cells

    return Sheet(path, titles, rows, bool(header), separator)


def _split_rows(path: Path, text: str, separator: str, width: int = 0) -> Iterator[Row]:
    """Yields each row that is not empty, without the empty cells at its end."""
    lines = io.StringIO(text, newline=None)
    if separator == " ":
        for line, content in enumerate(lines, 1):
            cells = [quoted or word for quoted, word in _WORD.findall(content)]
            # A file's name may hold spaces, and need not be in quotes.
            if len(cells) != width and (match := _SPACED_NAME.match(content)) and '"' not in match[1]:
                cells = [match[1], *(quoted or word for quoted, word in _WORD.findall(match[2]))]
            elif 1 < width < len(cells):
                cells[width - 1 :] = [" ".join(cells[width - 1 :])]
            if cells:
                yield line, [content.strip()] if content.startswith("#") else cells
        return
    # A quote that is never closed swallows the rest of the file, and so this last line too.
    reader, line = csv.reader(chain(lines, [_END]), delimiter=separator, skipinitialspace=True), 1
    try:
        for raw in reader:
            if raw == [_END]:
                return
            if raw and raw[-1].endswith(_END):
                break
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        pass
    raise RecipeError(f"{path}, line {line}: a quote is opened and never closed.")
