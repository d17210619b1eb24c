"""Several labels in one cell, in the ways in which people write them."""

import re
from collections.abc import Collection, Iterable, Sequence

JOINER = "|"
"""Between several labels of one image."""

_LIST = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*,.*)\)")
_MARKS = "[|;]"


def joined(tags: Iterable[str]) -> str:
    """An image's tags as one name, which is empty if it has none."""
    return JOINER.join(sorted(set(tags)))


def parted(name: str) -> list[str]:
    """The reverse of `joined`."""
    return name.split(JOINER) if name else []


def listed(cell: str) -> str:
    """A list as Python or JSON writes it, with bars between its items. Any other cell stays as it is."""
    if not (match := _LIST.fullmatch(cell)):
        return cell
    items = re.findall(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,'"]+))""", match[match.lastindex or 0])
    # The bar at the end marks a single item as whole, whatever spaces or commas it holds.
    return JOINER.join("".join(item) for item in items) + JOINER


def split_cells(cells: Sequence[str], known: Collection[str] = (), at_spaces: bool = True) -> list[list[str]]:
    """The tags in each of a set's cells.

    One separator holds for all of them: bars and semicolons if any cell has one, else commas, else spaces. So a tag
    may hold spaces where another mark parts the tags. A cell that is one of the `known` tags is never cut.
    """
    cells = [cell if cell in known else listed(cell) for cell in cells]
    others = [cell for cell in cells if cell not in known]
    marks = (_MARKS, ",", " ") if at_spaces else (_MARKS, ",")
    mark = next((mark for mark in marks if any(re.search(mark, cell) for cell in others)), _MARKS)
    parts = ([cell] if cell in known else re.split(mark, cell) for cell in cells)
    return [[tag for part in each if (tag := part.strip())] for each in parts]
