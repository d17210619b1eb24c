"""Lists of pairs of images, each marked as one identity or two: LFW's `pairs.txt`, lists of paths, and `.bin` files."""

import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lightning_recipes.base.errors import Damaged, RecipeError, first_line, format_truncated
from lightning_recipes.base.outputs import file_start
from lightning_recipes.base.pickles import read_pickle
from lightning_recipes.base.text import read_text
from lightning_recipes.data.labels.rows import FileFinder
from lightning_recipes.data.listing import IMAGE_SUFFIXES, FileList, ImageList, image_files
from lightning_recipes.data.table import SampleTable
from lightning_recipes.reid.verification import FOLDS, fold_of_each

_SAME = {"1": True, "true": True, "0": False, "-1": False, "false": False}
_SNIFFED_ROWS = 10_000
_LFW_ROW = re.compile(r"(\S+) (\d+)(?: (\S+))? (\d+)")
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"\xc3\xbf\xc3\x98\xc3\xbf")  # The last is a JPEG under protocol 2.


@dataclass(frozen=True)
class ListedPairs(SampleTable):
    """`images` has each pair's two in turn. Who is in them is not known."""

    same: np.ndarray = field(kw_only=True)
    folds: np.ndarray = field(kw_only=True)


def is_pair_list(path: Path) -> bool:
    if path.suffix.lower() not in (".bin", ".txt", ".csv", ".tsv") or not path.is_file():
        return False
    if path.suffix.lower() == ".bin":
        return True
    first, *rows = [*map(_cells, read_text(path).strip().splitlines()[:_SNIFFED_ROWS])] or [[]]
    if any(map(_has_two_paths, [first, *rows[:1]])):
        return True
    # LFW's own list starts with counts. Under any other header, its rows of two lengths tell it from a label file.
    rows, has_counts = list(filter(None, rows)), 0 < len(first) <= 2 and all(map(str.isdecimal, first))
    fitting = [bool(_LFW_ROW.fullmatch(" ".join(cells))) for cells in rows]
    return any(fitting[:1]) and (has_counts or (all(fitting) and set(map(len, rows)) == {3, 4}))


def read_pairs(path: Path) -> ListedPairs:
    images, same, folds = (*read_pickled_pairs(path), FOLDS) if path.suffix.lower() == ".bin" else _read_text(path)
    if len(same) < folds or len(set(same)) < 2:
        raise RecipeError(
            f"{path} has {sum(same):,} pair(s) of one identity and {len(same) - sum(same):,} of two. Scoring it in "
            f"{folds} folds takes at least {folds} pairs, of both kinds."
        )
    labels, each = np.zeros(len(images), np.int64), fold_of_each(len(same), folds)
    return ListedPairs(images, [""], labels, source=path, kind=None, same=np.array(same), folds=each)


def _cells(line: str) -> list[str]:
    separator = next((each for each in "\t,;" if each in line), None)
    return [cell for cell in (cell.strip().strip('"') for cell in line.split(separator)) if cell]


def _has_two_paths(cells: list[str]) -> bool:
    return len(cells) == 3 and cells[2].lower() in _SAME and all(c.lower().endswith(IMAGE_SUFFIXES) for c in cells[:2])


def _read_text(path: Path) -> tuple[ImageList, list[bool], int]:
    rows = [(number, cells) for number, line in enumerate(read_text(path).splitlines(), 1) if (cells := _cells(line))]
    header = [] if _has_two_paths(rows[0][1]) else rows.pop(0)[1]
    finder, names, same = FileFinder(list(image_files(path.parent))), [], []
    for number, cells in rows:
        if _has_two_paths(cells):
            written, is_same = [cell.replace("\\", "/") for cell in cells[:2]], _SAME[cells[2].lower()]
        elif row := _LFW_ROW.fullmatch(" ".join(cells)):
            people = (row[1], row[2]), (row[3] or row[1], row[4])
            written, is_same = [f"{name}/{name}_{int(shot):04d}" for name, shot in people], not row[3]
        else:
            raise RecipeError(
                f"{path}, line {number}: expected NAME N N, NAME N NAME N, or two images and then 1 or 0."
            )
        names += [_found(finder, each, path, number) for each in written]
        same.append(is_same)
    # LFW's first line gives the folds, and the pairs of each kind in a fold.
    counts = [int(cell) for cell in header] if all(map(str.isdecimal, header)) else []
    if len(counts) == 2 and 2 * counts[0] * counts[1] != len(same):
        raise RecipeError(f"{path} announces {2 * counts[0] * counts[1]:,} pairs and has {len(same):,}. Is it cut off?")
    return FileList(path.parent, names), same, counts[0] if len(counts) == 2 and counts[0] > 1 else FOLDS


def _found(finder: FileFinder, written: str, path: Path, line: int) -> str:
    if written.lower().endswith(IMAGE_SUFFIXES) and (path.parent / written).is_file():
        return written
    found = [finder.names[position] for position in finder.find(written)]
    if len(found) > 1:
        raise RecipeError(f"{path}, line {line}: {written} fits {format_truncated(found, 3)}. Write the paths in full.")
    if not found:
        raise RecipeError(f"{path}, line {line}: there is no image {written} under {path.parent}.")
    return found[0]


class _EncodedImages(ImageList):
    """Keeps the images in one block of bytes, which forked workers share."""

    def __init__(self, path: Path, images: list[bytes]) -> None:
        self.folder, self._content = path, b"".join(images)
        self._starts = np.cumsum([0, *map(len, images)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def name(self, index: int) -> str:
        return f"image {index % 2 + 1} of pair {index // 2 + 1}"

    def source(self, index: int) -> bytes:
        return self._content[self._starts[index] : self._starts[index + 1]]


def holds_pickled_images(path: Path) -> bool:
    """Tells a face set's lists from the other `.bin` files that may lie in a data set's folder."""
    start = file_start(path)[:512] if path.suffix.lower() == ".bin" and path.is_file() else b""
    return start.startswith(b"\x80") and any(mark in start for mark in _IMAGE_STARTS)


def read_pickled_pairs(path: Path) -> tuple[ImageList, list[bool]]:
    try:
        stored, flags = read_pickle(path)
        images = [image if isinstance(image, bytes) else np.asarray(image).tobytes() for image in stored]
        same = np.asarray(flags).astype(int).astype(bool).ravel().tolist()
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from None
    except (pickle.UnpicklingError, ValueError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is cut off or damaged, or is not a list of pairs: {first_line(error)}.") from None
    if len(images) != 2 * len(same):
        raise Damaged(f"{path} has {len(images):,} images for {len(same):,} pairs.")
    return _EncodedImages(path, images), same
