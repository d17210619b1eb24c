"""Which column of a table means what, and reading those that were asked for."""

import re
import unicodedata
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, format_truncated, nearest
from lightning_recipes.base.text import unescaped
from lightning_recipes.data.findings import Report, as_keys, refuse
from lightning_recipes.data.labels.sheets import NoColumn, Sheet, open_sheet
from lightning_recipes.data.listing import is_image_name
from lightning_recipes.data.table import ReadOptions, as_cell, plain, tidy

# For each role: the titles that surely mean it, then those that do when nothing better is there.
TITLES = {
    "path": (
        "path filepath imagepath imgpath relativepath file filename fname image imagename imagefile imagefilename "
        "img imgname imgfile photo picture",
        "imageid imgid fileid photoid",
        "id name",
    ),
    "label": (
        "label class classname labelname category categoryname target",
        "classid labelid categoryid classindex classidx classlabel",
        "breed species diagnosis tag type y choice",
        "cls",
    ),
    "identity": (
        "identity identityid pid person personid vehicleid individual individualid",
        "label class",
        "id name",
        "classid labelid cls",
    ),
    "clean": ("clean hr hq gt groundtruth sharp target label",),
    "camera": ("camera cameraid cam camid", "view"),
    "split": ("split subset partition", "set dataset usage phase"),
}
_KEYS = {"path": "image_column", "image": "image_column", "split": "split_column", "camera": "camera_column"}
_GROUP = re.compile(
    "(group|patient|subject|participant|lesion|specimen|study|video|clip|object)(id|name)?|(case|slide|sequence)id"
)
_NO_LABEL = re.compile(r"(original|image|img)?(width|height|size)|(bbox|roi)?[xy](min|max|\d)?|status|exif|license")
_FLAGS = {"1": 1, "1.0": 1, "true": 1, "0": 0, "0.0": 0, "false": 0, "": 0, "-1": -1, "-1.0": -1}


@dataclass(frozen=True)
class LabelFile:
    """The columns of a table that were asked for, as text."""

    sheet: Sheet
    columns: dict[str, list[str]]
    """The cells of each role. An optional column that the table lacks is absent, and its cells may be empty."""
    lines: Sequence[int]
    titles: Mapping[str, str]
    """What the table calls each role."""
    minus_ones: int = 0
    """How many rows have -1 in a tag's column."""

    @property
    def path(self) -> Path:
        return self.sheet.path

    @property
    def is_numbered(self) -> bool:
        """Whether this is a list of Caffe's, whose labels are positions."""
        return self.path.suffix.lower() == ".txt" and all(map(str.isdecimal, self.columns.get("label", "none")))

    def where(self, row: int) -> str:
        return self.sheet.where(self.lines[row])


def key_of(role: str) -> str:
    return _KEYS.get(role, "label_column")


def is_group_title(title: str) -> bool:
    return bool(_GROUP.fullmatch(plain(title)))


def match_titles(header: Sequence[str], roles: Sequence[str], tiers: int = 4) -> dict[str, list[int]]:
    """Finds the places of each role by its usual titles. A role has several if the header names it twice."""
    free = {place: plain(cell) for place, cell in enumerate(header)}
    places: dict[str, list[int]] = {}
    for tier in range(tiers):
        for role in (role for role in roles if role not in places):
            known = " ".join(TITLES.get(role, [plain(role)])[tier : tier + 1]).split()
            if found := [place for place, cell in free.items() if cell in known or cell.removesuffix("s") in known]:
                places[role] = found
                free = {place: cell for place, cell in free.items() if place not in found}
    return places


def titles_for(role: str, header: Iterable[str], tiers: int = 4) -> list[str]:
    """Returns the titles in a header that mean a role. The first tier has those that can mean nothing else."""
    header = list(header)
    return [header[place] for place in match_titles(header, [role], tiers).get(role, ())]


def open_table(path: Path | Sheet, roles: Sequence[str], options: ReadOptions) -> Sheet:
    given: Any = [getattr(options, key_of(role)) for role in roles if role in TITLES]
    titles = {plain(title) for each in given if each for title in ([each] if isinstance(each, str) else each)}

    def count_known(cells: list[str]) -> int:
        named = sum(plain(cell) in titles and not cell.isdecimal() for cell in cells)
        return named + len(match_titles(cells, roles))

    has_header = not (options.image_column or "").isdecimal()
    return open_sheet(path, count_known, has_header) if isinstance(path, Path) else path


def read_table(
    table: Path | Sheet,
    required: Sequence[str],
    optional: Sequence[str] = (),
    options: ReadOptions = ReadOptions(),  # noqa: B008 (It is frozen.)
    order: Sequence[str] | None = None,
    may_be_empty: Collection[str] = (),
    may_guess: bool = True,
    report: Report = refuse,
) -> LabelFile:
    """Reads the columns of some roles. A role that is not in `TITLES` is a column's own title.

    Nothing is taken for a number or a missing value. A file with no header has the roles of `order`, by default
    those asked for. With `may_guess`, one required column may go by any title if it is the only one left. A bad row
    goes to `report` and is left out. Columns that may hold groups are read too, under `other TITLE`.
    """
    sheet = open_table(table, [*required, *optional], options)
    places, flags = _choose_columns(sheet, required, optional, options, order, may_guess)
    header, taken = sheet.header, {*flags, *(place for each in places.values() for place in each)}
    for place, title in enumerate(header if sheet.has_header else ()):
        is_wanted = options.is_for_pack or is_group_title(title)
        if title and (plain(title) == plain(options.group_by or "") or (is_wanted and place not in taken)):
            places[f"other {title}"] = [place]
    columns: dict[str, list[str]] = {role: [] for role in [*places, *["label"] * bool(flags)]}
    needed, lines, minus_ones = [role for role in required if role not in may_be_empty], array("q"), 0
    clean = cache(lambda cell: tidy(unescaped(cell)))  # Rows then share each label's one string.
    readers = [(columns[r], each[0], _as_path if r in ("path", "clean") else clean) for r, each in places.items()]
    for line, cells in sheet.rows():
        cells = cells + [""] * (len(header) - len(cells)) if len(cells) < len(header) else cells
        if fault := _row_fault(cells, sheet, places, flags, needed):
            report(f"{sheet.where(line)}: {fault}")
            continue
        lines.append(line)
        for column, place, read in readers:
            column.append(read(cells[place]))
        if flags:
            values = {header[place]: value for place in flags if (value := _FLAGS[cells[place].lower()])}
            minus_ones += -1 in values.values()
            tags = [tag for tag, value in values.items() if value == 1 or options.minus_one in ("present", "leave_out")]
            tags += ["-1"] * (options.minus_one == "leave_out" and -1 in values.values())
            columns["label"].append(clean(as_cell(tags)))
    if not lines:
        raise RecipeError(f"{sheet.path} has no usable rows below its header.")
    return LabelFile(sheet, columns, lines, {role: header[each[0]] for role, each in places.items()}, minus_ones)


def _as_path(cell: str) -> str:
    return unicodedata.normalize("NFC", unescaped(cell)).replace("\\", "/")


def _choose_columns(
    sheet: Sheet,
    required: Sequence[str],
    optional: Sequence[str],
    options: ReadOptions,
    order: Sequence[str] | None,
    may_guess: bool,
) -> tuple[dict[str, list[int]], list[int]]:
    """Returns the places of each role, and those of the columns that each stand for a tag or class."""
    header, roles, places, flags = sheet.header, [*required, *optional], dict[str, list[int]](), list[int]()
    for role in (role for role in roles if role in TITLES):
        if isinstance(given := getattr(options, key_of(role)), list):
            flags = [_place_of(title, role, sheet) for title in given]
        elif given and (role in required or plain(given) in map(plain, header)):
            places[role] = [_place_of(given, role, sheet)]
    roles = [role for role in roles if role not in places and not (flags and role == "label")]

    def spare() -> list[int]:
        taken = {*flags, *(place for each in places.values() for place in each)}
        return [place for place, title in enumerate(header) if title and place not in taken]

    free, top = spare(), sheet.top()
    places |= match_titles([title * (place in free) for place, title in enumerate(header)], roles)
    is_unnamed = "path" not in places
    if is_unnamed and (images := [place for place in spare() if any(map(is_image_name, top[header[place]]))]):
        places["path"] = images[:1]
    unplaced = [role for role in order or roles if role not in places]
    if not sheet.has_header and "path" in places and len(spare()) <= len(unplaced):
        places |= {role: [place] for role, place in zip(unplaced, spare(), strict=False) if role in roles}
    if not (missing := [role for role in required if role in roles and role not in places]):
        return places, flags
    if len(missing) == len(left := spare()) == 1 and not match_titles([header[left[0]]], ["split", "camera"]):
        if may_guess and not (is_unnamed and "path" in places):
            say(f"Note     The column {header[left[0]]} of {sheet.path} is read as the {missing[0]}.")
        if may_guess or (is_unnamed and "path" in places):
            return places | {missing[0]: left}, flags
    if missing == ["label"] and sheet.separator.strip():
        left = [place for place in left if plain(header[place]) != "id"]
        flags = [place for place in left if all(_FLAGS.get(cell.lower(), -1) >= 0 for cell in top[header[place]])]
        rows = zip(*(top[header[place]] for place in flags), strict=True)
        ones = {sum(_FLAGS[cell.lower()] for cell in row) for row in rows}
        # Where in doubt, each row must have just one 1.
        if len(flags) > 1 and (ones == {1} or (may_guess and flags == left and any(ones))):
            return places, flags
    raise _unrecognised(sheet, missing[0], [header[p] for p in spare() if not titles_for("split", [header[p]])])


def _place_of(title: str, role: str, sheet: Sheet) -> int:
    header = sheet.header
    if not (alike := [own for own in header if own and plain(own) == plain(title)]):
        raise no_column(role, title, header, sheet.path)
    return header.index(title if title in header else alike[0])


def _unrecognised(sheet: Sheet, role: str, spare: list[str]) -> NoColumn:
    """Says why a table lacks a role, and which keys supply it."""
    top = {title: cells for title, cells in sheet.top(1000).items() if title in spare}
    has = format_truncated(sheet.header, 12) if sheet.has_header else f"{len(sheet.header)} columns and no header"
    lack = f"{sheet.path} has no {role} column. It has {has}."
    if role == "path":
        likeliest = max(top, key=lambda title: len(set(top[title])), default="NAME")
        return NoColumn(f"{lack} Name the column that names the images, as in {as_keys(image_column=likeliest)}")
    if not spare:
        return NoColumn(f"{lack} If the images' folders are the labels, add {as_keys(pattern='**/{label}/*')}")
    keys = label_keys(top, role) or {"label_column": spare[0]}
    return NoColumn(f"{lack} Name the column of labels, as in {as_keys(**keys)}")


def no_column(role: str, given: str | None, names: Collection[str], place: object) -> NoColumn:
    has = f"It has {format_truncated(list(names), 12)}."
    if given:
        return NoColumn(f"data.{key_of(role)}={given} is not in {place}. {has}{nearest(given, names)}")
    return NoColumn(f"{place} has no {role} column. {has} Name one with data.{key_of(role)}.")


def several_columns(role: str, names: Sequence[str], place: object) -> RecipeError:
    fix = f"Name one of those, as in {as_keys(**{key_of(role): names[0]})}"
    return RecipeError(f"In {place}, {format_truncated(names)} could each be the {role}. {fix}")


def find_column(role: str, names: Iterable[str], place: object, tiers: int = 2) -> str | None:
    """Returns the one column of a shard or a Dataset that means the label, the identity or the camera."""
    if len(found := titles_for(role, names, tiers)) > 1 and role not in found:
        raise several_columns(role, found, place)
    return role if role in found else next(iter(found), None)


def label_keys(columns: Mapping[str, Sequence[str]], role: str) -> dict[str, Any]:
    """Returns the keys that read the likeliest labels among some columns, or none if no column looks like labels."""
    groups = list(filter(is_group_title, columns))
    others = [t for t in columns if not (t in groups or _NO_LABEL.fullmatch(plain(t)) or titles_for("split", [t]))]
    if not (repeating := [t for t in others if 1 < len(set(columns[t])) <= len(columns[t]) / 2]):
        return {}
    flags = [title for title in others if all(cell.lower() in _FLAGS for cell in columns[title])]
    column: Any = max(repeating, key=lambda title: len(set(columns[title]))) if role == "identity" else repeating[0]
    if role == "label" and len(flags) > 1 and set(flags) & set(repeating):
        column = flags
    return {"label_column": column} | ({"group_by": groups[0]} if groups else {})


def _row_fault(
    cells: list[str], sheet: Sheet, places: Mapping[str, list[int]], flags: Sequence[int], needed: Sequence[str]
) -> str | None:
    header = sheet.header
    if len(cells) > len(header):
        return (
            f"the row has {len(cells)} values ({format_truncated(cells)}) for {len(header)} columns. "
            f"Put quotes round a value that holds {sheet.separator!r}."
        )
    for place in flags:
        if cells[place].lower() not in _FLAGS:
            return f"the column {header[place]} holds {cells[place]}, where other rows have 0 or 1."
    for role, (first, *others) in places.items():
        if not cells[first] and role in needed:
            return (
                f"the row ({format_truncated([cell for cell in cells if cell])}) has no {role}. "
                "Fill it in or remove the row."
            )
        if "\n" in cells[first] and not role.startswith("other "):
            return f"the {role} runs over several lines. Look for a stray quote."
        for other in others:
            if cells[other] != cells[first]:
                return (
                    f"the columns {header[first]} and {header[other]} could both be the {role}, and they differ "
                    f"({cells[first]}, {cells[other]}). Pick one, as in {as_keys(**{key_of(role): header[first]})}"
                )
    return None
