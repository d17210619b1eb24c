"""Images that belong together, such as one patient's, and signs that a split has parted them."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.workers import in_threads
from lightning_recipes.data.findings import BY_TABLE, OR_NO_GROUPS, Findings, as_keys, ignore
from lightning_recipes.data.formats.finding import format_of, within_shard
from lightning_recipes.data.labels.rows import RowMatcher
from lightning_recipes.data.labels.sheets import sidecar_sheet
from lightning_recipes.data.labels.tables import LabelFile, is_group_title, read_table
from lightning_recipes.data.listing import FileList, Folder, ImageList, split_named, spread
from lightning_recipes.data.scanning import digest
from lightning_recipes.data.splits.copies import NEAR_COPY, SIGNATURE_SIZE, find_copies, quick_signature
from lightning_recipes.data.table import SampleTable
from lightning_recipes.schema.data import is_column
from lightning_recipes.schema.spec import PixelRange

Groups = np.ndarray
"""The name of each image's group. It is empty for an image that is in none."""

_PARENT = re.compile("(.*)/")
_FEWEST_FOLDERS = 3
_MOST_NAMED = 200_000
"""The names of a larger set are not searched for groups, which would hold up the start."""
_MOST_DECODED, _MOST_BYTES, _STRETCH = 2000, 100_000_000, 50
_TELLING_SHARE = 0.02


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
    for index, name in enumerate(images.names()):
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
    images, groups, names = found.images, None, list(found.images.names())
    folders = filter(Path.is_dir, dict.fromkeys([images.folder, root.parent if root.is_file() else root]))
    paths = list(dict.fromkeys(path for folder in folders for path in Folder(folder).tables_around()))
    matcher = RowMatcher(images.folder, ignore, ignore, names, prefers_copies=True)
    for table in (*paths, None):
        file = None
        with suppress(RecipeError):
            sheet = table or sidecar_sheet(images.folder, names)
            # With an order, the second column of a file that has no header is not taken for it.
            keys: Any = {"order": ["path"], "may_be_empty": [column], "may_guess": False, "report": ignore}
            file = sheet and read_table(sheet, ["path", column], ["split"], **keys)
        if file and any(groups := _join(file, column, matcher, split)):
            break
    if groups is None:
        tried = list(dict.fromkeys([found.source, *paths] if isinstance(found.source, Path) else paths))
        where = f"there is no such column in {format_truncated(tried)}" if tried else f"{root} has no label file"
        where += ", and its shards have no such column" * any(map(format_of, images.shard_files()))
        fix = r"Give a column of a table that has the images' paths, `folder`, or a pattern such as 'patient(\d+)'."
        raise RecipeError(f"data.group_by={column}: {where}. {fix}")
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


def report_overlap(train: SampleTable, scored: Mapping[str, SampleTable], findings: Findings) -> None:
    """Lists the files that are both trained on and scored."""
    for name, found in scored.items():
        shared = _in_both(train.images, found.images)
        if {len(shared)} == {len(each.images.shard_files() or each.images) for each in (train, found)}:
            findings.notes.append(f"The {name} set is the training set, so its scores will be too high.")
        else:
            findings.errors += [f"{path} is in both train and {name}. Keep the sets apart." for path in shared]


def _in_both(first: ImageList, second: ImageList) -> list[str]:
    """Returns the files, or the shards, of two lists that have the same path."""
    if not (isinstance(first, FileList) and isinstance(second, FileList)):
        shards = set(map(os.path.realpath, second.shard_files()))
        shared = [str(path) for path in first.shard_files() if os.path.realpath(path) in shards]
        # A column may deal the samples of one shard to several splits.
        is_dealt = shared and first.folder == second.folder and set(first.names()).isdisjoint(second.names())
        return [] if is_dealt else shared
    here, there = first.folder.resolve(), second.folder.resolve()
    if first.reaches_out() or second.reaches_out():
        paths = set(map(os.path.abspath, second))
        return [path for path in map(os.path.abspath, first) if path in paths]
    if not (here.is_relative_to(there) or there.is_relative_to(here)):
        return []
    paths = {f"{there}/{name}" for name in second.names()}
    return [path for name in first.names() if (path := f"{here}/{name}") in paths]


def parted_groups(sets: Mapping[str, SampleTable], by: object) -> Iterator[str]:
    """Yields a line for each two sets that have a group in common."""
    names = {name: set(found.groups) - {""} for name, found in sets.items() if found.groups is not None}
    for (one, these), (other, those) in combinations(names.items(), 2):
        if one.partition("/")[0] != other.partition("/")[0] and (shared := sorted(these & those)):
            yield (
                f"{len(shared):,} group(s) of {f'data.group_by={by}' if by else 'data.pattern'} are in both {one} and "
                f"{other}, so the {other} scores will be too high: {format_truncated(shared)}. "
                f"{BY_TABLE.format('split')}"
            )


def likely_groups(found: SampleTable, held: np.ndarray) -> Iterator[str]:
    """Yields a line for each column or level of folders that looks like groups, if holding out `held` parts them."""
    for key in [*filter(is_group_title, found.column_names()), "folder"] if len(found) <= _MOST_NAMED else ():
        try:
            groups = by_folder(found) if key == "folder" else found.column(key)
        except RecipeError:
            continue
        if groups is None or len(set(groups) - {""}) < _FEWEST_FOLDERS * (key == "folder"):
            continue
        # One group for each class is the class under another name.
        named = groups != ""
        divides_classes = len(set(zip(groups[named], found.labels[named], strict=True))) > len(set(found.labels[named]))
        if divides_classes and (parted := sorted(set(groups[held]) & set(groups[~held]) - {""})):
            what = "subfolders in" if key == "folder" else f"groups in the column {key} of"
            place = found.source if key in found.others else found.images.folder
            yield (
                f"The split parts {len(parted):,} of the {what} {place} ({format_truncated(parted, 3)}). If each holds "
                "images of one patient, object or video, the scores will be too high: set "
                f"{as_keys(group_by=key.lower().replace(' ', '_') if key in found.others else key)}. {OR_NO_GROUPS}"
            )


def near_copies(images: ImageList, held: np.ndarray, pixel_range: PixelRange | None, is_grouped: bool) -> Iterator[str]:
    """A line if a telling share of the held-out images in a sample have a near-copy on the other side."""
    chosen = _sample(images)

    def signature(index: int) -> np.ndarray:
        with suppress(RecipeError):  # Whatever trains on it will say what is wrong.
            return quick_signature(images, index, pixel_range)
        return np.zeros(SIGNATURE_SIZE, np.float16)

    pairs = find_copies(np.stack(in_threads(signature, chosen.tolist(), "Looking for copies")), NEAR_COPY)
    ends = chosen[np.stack([pairs.first, pairs.second], 1)[np.argsort(-pairs.similarity)]]
    ends = ends[held[ends].sum(1) == 1]
    leaked, seen = len(np.unique(ends[held[ends]])), held[chosen].sum()
    if leaked and leaked >= _TELLING_SHARE * seen:
        fix = (
            "They are in different groups of data.group_by, which may be too narrow."
            if is_grouped
            else f"Name what they share with data.group_by, or let `audit` find groups. {OR_NO_GROUPS}"
        )
        yield (
            f"{leaked:,} of {seen:,} held-out images have a near-copy among the training images, so the scores will "
            f"be too high. One pair is {' and '.join(map(images.where, ends[0].tolist()))}. {fix}"
        )


def _sample(images: ImageList) -> np.ndarray:
    """Picks as many as decode in a few seconds, in stretches, since shots of one thing have neighbouring names."""
    sizes = np.zeros(min(len(images), 20))
    for at, index in enumerate(spread(len(images), len(sizes))):
        with suppress(OSError, RecipeError):
            source: Any = images.source(index)
            sizes[at] = source.stat().st_size if isinstance(source, Path) else memoryview(source).nbytes
    if len(images) <= (most := int(np.clip(_MOST_BYTES / max(1, sizes.mean()), _STRETCH, _MOST_DECODED))):
        return np.arange(len(images))
    return np.unique(np.add.outer(spread(len(images) - _STRETCH + 1, most // _STRETCH), np.arange(_STRETCH)))
