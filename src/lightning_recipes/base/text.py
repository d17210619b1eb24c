"""Text, JSON and CSV files."""

import csv
import json
import os
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.errors import RecipeError

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_NUMBER = re.compile(r"-\d+(\.\d*)?(e[+-]?\d+)?|-inf")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from None


def read_json(path: Path) -> Any:
    """Reads a JSON file that we wrote. Raises ValueError if it is damaged."""
    return json.loads(read_bytes(path))


def read_text(path: Path) -> str:
    """Reads a file that a person or another tool saved."""
    return as_text(read_bytes(path), path)


def as_text(raw: bytes, name: object) -> str:
    """Text as editors and spreadsheets save it: UTF-8 or UTF-16 with or without a mark, or Windows-1252."""
    import chardet

    found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)
    try:
        return raw.decode(str(found["encoding"]))
    except (LookupError, UnicodeDecodeError):
        raise RecipeError(f"{name} is not a text file in a known encoding. Save it as UTF-8.") from None


def write_text(target: Path, text: str) -> None:
    with atomic_file(target) as draft:
        draft.write_text(text, encoding="utf-8")


def to_json(content: object, indent: int | None = None) -> str:
    """Returns JSON with null for a number that is not finite. Unlike pydantic, it takes names that are not UTF-8."""
    from pydantic_core import to_jsonable_python

    finite = json.loads(json.dumps(content, default=to_jsonable_python), parse_constant=lambda _: None)
    text = json.dumps(finite, ensure_ascii=False, indent=indent, separators=(",", ": " if indent else ":"))
    return text.encode(errors="backslashreplace").decode()


def write_csv(target: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Replaces a file with a table in UTF-8, in which no cell runs as a spreadsheet's formula."""
    with (
        atomic_file(target) as draft,
        draft.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        writer = csv.writer(file)
        for row in chain([header], rows):
            writer.writerow(map(escaped, row))


def format_cell(value: object) -> str:
    """Spells a value as every table of predictions does."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.6f}" if isinstance(value, float) else "" if value is None else str(value)


def escaped(cell: object) -> object:
    """The cell, with an apostrophe before what a spreadsheet would run."""
    return f"'{cell}" if _looks_like_formula(cell) else cell


def _looks_like_formula(cell: object) -> bool:
    """Apostrophes before a formula count too, so that removing one always gives the text back."""
    if not isinstance(cell, str | os.PathLike):
        return False
    text = str(cell).lstrip("'")
    return text.startswith(("=", "+", "-", "@", "\t", "\r")) and not _NUMBER.fullmatch(text)


def unescaped(cell: str) -> str:
    """A cell's text without the apostrophe that `write_csv` puts before what a spreadsheet would run."""
    return cell[1:] if cell.startswith("'") and _looks_like_formula(cell) else cell
