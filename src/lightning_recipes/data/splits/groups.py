"""Which images belong together, by `data.group_by`: those of one patient, object or video."""

import os
import re
from pathlib import Path

import numpy as np

from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.data.findings import ignore
from lightning_recipes.data.formats.finding import format_of, within_shard
from lightning_recipes.data.labels.rows import RowMatcher
from lightning_recipes.data.labels.sheets import sidecar_sheet
from lightning_recipes.data.labels.sources import Folder
from lightning_recipes.data.labels.tables import LabelFile, read_table
from lightning_recipes.data.listing import FileList, ImageList, split_named
from lightning_recipes.data.scanning import digest
from lightning_recipes.data.table import SampleTable
from lightning_recipes.schema.data import is_column

Groups = np.ndarray
"""The name of each image's group. It is empty for an image that is in none."""

_PARENT = re.compile("(.*)/")


def read_groups(by: str, found: SampleTable, root: Path, split: str) -> Groups:
    """Returns the groups of one set, which was found under `root`."""
    images = found.images
    if by == "folder":
        groups = by_folder(found)
        lack = f"no image in {images.folder} lies in a folder other than that of its split or class"
    elif is_column(by):
        groups = _from_other_tables(by, found, root, split) if (own := found.column(by)) is None else own
        lack = f"that column names a group for none of the images in {images.folder}"
    else:
        groups = _by_pattern(re.compile(by), found)
        lack = f"that pattern matches no path in {images.folder}, such as {images.name(0)}"
    if not (groups != "").any():
        raise RecipeError(f"data.group_by={by}: {lack}.")
    return groups


def group_hashes(groups: Groups, images: ImageList) -> np.ndarray:
    """An image that is in no group gets a hash of its own."""
    names = (f"group {group}" if group else f"image {images.name(index)}" for index, group in enumerate(groups))
    return np.fromiter((digest(os.fsencode(name)) for name in names), np.uint64)


def by_folder(found: SampleTable) -> Groups:
    return _by_pattern(_PARENT, found)


def _by_pattern(pattern: re.Pattern[str], found: SampleTable) -> Groups:
    images, groups = found.images, np.full(len(found), "", object)
    for index in range(len(images)):
        name = images.name(index)
        # A patient's images may lie in several shards, so a shard is no folder.
        own = name if type(images) is FileList else within_shard(name)
        match = pattern.search(own) or pattern.search(own.rpartition("/")[2])
        if match := match or (None if pattern is _PARENT else pattern.search(name)):
            parts = "/".join(filter(None, match.groups() or [match[0]])).split("/")
            if len(parts) > 1 or pattern is _PARENT:
                # A patient is the same one under `train/benign` and `val/malignant`.
                parts = [part for part in parts if not split_named(part)]
                if (label := found.classes[found.labels[index]]) and label in parts:
                    parts.remove(label)
            groups[index] = "/".join(parts)
    return groups


def _from_other_tables(column: str, found: SampleTable, root: Path, split: str) -> Groups:
    """Seeks the column in the tables that lie with the images, and then in their sidecars."""
    images, groups = found.images, None
    names = [images.name(index) for index in range(len(images))]
    folders = filter(Path.is_dir, dict.fromkeys([images.folder, root]))
    paths = list(dict.fromkeys(path for folder in folders for path in Folder(folder).tables_around()))
    for table in (*paths, None):
        try:
            if not (sheet := table or sidecar_sheet(images.folder, names)):
                continue
            # With `order`, the second column of a file that has no header is not taken for it.
            file = read_table(
                sheet,
                ["path", column],
                ["split"],
                order=["path"],
                may_be_empty=[column],
                may_guess=False,
                report=ignore,
            )
        except RecipeError:
            continue
        if (
            (
                groups := _join(
                    file, column, RowMatcher(images.folder, ignore, ignore, names, prefers_copies=True), split
                )
            )
            != ""
        ).any():
            break
    if groups is None:
        tried = list(dict.fromkeys([found.source, *paths] if isinstance(found.source, Path) else paths))
        where = (
            f"there is no such column in {format_truncated(tried)}" if tried else f"{images.folder} has no label file"
        )
        where += ", and its shards have no such column" * any(map(format_of, images.shard_files()))
        raise RecipeError(
            f"data.group_by={column}: {where}. Give a column of a CSV file that has the images' paths, `folder`, or a "
            r"pattern on the path such as 'patient(\d+)'."
        )
    return groups


def _join(file: LabelFile, column: str, matcher: RowMatcher, split: str) -> Groups:
    """Gives each image the group of the row that names it, by the rule of every label file."""
    positions, splits = matcher.finder.exact, file.columns.get("split")
    groups = np.full(len(matcher.finder.names), "", object)
    for row, (written, group) in enumerate(zip(file.columns["path"], file.columns[column], strict=True)):
        if not group or (splits and split_named(splits[row]) not in (split, None)):
            continue
        if len(own := [positions[n] for n in matcher.candidates(written, file.path.parent) if n in positions]) == 1:
            if (before := groups[own[0]]) not in ("", group):
                raise RecipeError(f"{file.where(row)}: {written} is in two groups, {before} and {group}. Keep one.")
            groups[own[0]] = group
    return groups
