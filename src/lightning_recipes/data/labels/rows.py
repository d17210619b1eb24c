"""Matching the rows of label files to the images that they name, and filling tables of samples."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from lightning_recipes.base.errors import format_truncated
from lightning_recipes.base.paths import slashed
from lightning_recipes.data.findings import Findings, Report
from lightning_recipes.data.labels.tables import LabelFile
from lightning_recipes.data.listing import FileList, image_files, leaves_out, set_named
from lightning_recipes.data.table import JOINER, ReadOptions, SampleTable, camera_number, listed

LabelFiles = Mapping[str | None, LabelFile]
"""Label files, by the split that each file's name gives, or None."""

# Label Studio puts a hash before the name of each file that is uploaded to it.
_UPLOAD = re.compile(r"/data/upload/(?:\d+/)?((?:[0-9a-f]{8}-)?(.+))")


class FileFinder:
    """Finds the file that a row means, among some relative names.

    A row may leave out the extension or leading folders, have more leading folders (as a path from another
    machine has), and differ in letter case or in how accents are stored.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.exact = {name: position for position, name in enumerate(names)}
        self._ends: dict[str, list[int]] = {}

    def find(self, written: str) -> list[int]:
        """Returns the positions in `names` that fit. There are several if the row is ambiguous."""
        if written in self.exact:
            return [self.exact[written]]
        if not self._ends:
            for position, name in enumerate(self.names):
                for end in _ends(name):
                    for key in (end, end.rpartition(".")[0]):
                        self._ends.setdefault(key, []).append(position)
        for path in (written, *_paths_in_address(written)):
            for cut, end in enumerate(_ends(path)):
                fitting = self._ends.get(end, [])
                whole = [position for position in fitting if self.names[position].count("/") == end.count("/")]
                if found := whole or (fitting if not cut else []):
                    return [position for position in found if _is_spelt(self.names[position], path)] or found
        return []


def _ends(path: str) -> list[str]:
    parts = [part for part in unicodedata.normalize("NFC", path).casefold().split("/") if part not in ("", ".")]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _is_spelt(name: str, written: str) -> bool:
    """Whether the last parts agree in letter case too."""
    return unicodedata.normalize("NFC", name).rpartition("/")[2].startswith(written.rpartition("/")[2])


def _paths_in_address(written: str) -> Iterator[str]:
    """Yields what a URL, or an address within Label Studio, may stand for on disk. The likeliest comes first."""
    if "?d=" in written:
        yield unquote(written.partition("?d=")[2])
    elif upload := _UPLOAD.search(written):
        yield from map(unquote, upload.groups())
    elif "://" in written:
        path = unquote(written.partition("://")[2].partition("?")[0])
        yield from (path, path.rpartition("/")[2])
    elif "%" in written:
        yield unquote(written)


@dataclass
class RowMatcher:
    """Finds each row's image, by one rule for every task.

    A path that leads to a file, from the label file's folder or as an absolute one, means that file. Any other is
    sought among the images under `folder`, which is listed only then.

    Args:
        folder: What the images are named from.
        missing: Takes a line for each row that names no image.
        ambiguous: Takes a line for each row that could name several.
        names: The images to choose among, where they are not those under the folder.
        prefers_copies: Read the folder's copy of a file that an absolute path names, as after a move to a faster disk.
    """

    folder: Path
    missing: Report
    ambiguous: Report
    names: Sequence[str] | None = None
    prefers_copies: bool = False

    def __post_init__(self) -> None:
        self.is_listed, self._copies = self.names is not None, dict[str, str | None]()
        self._prefix = f"{slashed(self.folder).rstrip('/')}/"  # A Path for each of millions of rows is slow.

    @cached_property
    def finder(self) -> FileFinder:
        self.is_listed = True
        return FileFinder(list(image_files(self.folder)) if self.names is None else self.names)

    def candidates(self, written: str, start: Path, subfolder: str | None = None) -> list[str]:
        """Returns the images that a path from `start` fits, as names from the folder. `subfolder` is tried first."""
        if self.is_listed and (name := written.removeprefix(self._prefix)) in self.finder.exact:
            return [name]
        if os.path.isfile(path := f"{start}/{written}"):  # noqa: PTH113
            path = slashed(os.path.normpath(path))
            name = path.removeprefix(self._prefix)
            return [name if name != path else slashed(os.path.relpath(path, self.folder))]
        if os.path.isabs(written) and os.path.isfile(written):  # noqa: PTH113, PTH117
            name = written.removeprefix(self._prefix)
            return [self._own_copy(name) if name == written and self.prefers_copies else name]
        found = (subfolder and self.finder.find(f"{subfolder}/{written}")) or self.finder.find(written)
        return [self.finder.names[position] for position in found]

    def _own_copy(self, path: str) -> str:
        """Finds an outside file's copy in the folder. One file is compared for each outside folder."""
        parent, _, base = path.rpartition("/")
        if parent not in self._copies:
            parts = parent.split("/")[1:]
            starts = ("".join(f"{part}/" for part in parts[cut:]) for cut in range(len(parts) + 1))
            copies = (start for start in starts if os.access(self._prefix + start + base, os.R_OK))
            same = (start for start in copies if filecmp.cmp(path, self._prefix + start + base, shallow=False))
            self._copies[parent] = next(same, None) if os.access(path, os.R_OK) else None
        start = self._copies[parent]
        return start + base if start is not None and os.access(self._prefix + start + base, os.R_OK) else path

    def only(self, file: LabelFile, row: int, candidates: list[str], role: str = "path") -> str | None:
        """Returns the row's image if there is exactly one candidate. Otherwise the row is reported."""
        if len(candidates) == 1:
            return candidates[0]
        where, written = file.where(row), file.columns[role][row]
        if candidates:
            self.ambiguous(f"{where}: {written} fits {format_truncated(candidates, 3)}. Write the path in full.")
        else:
            self.missing(f"{where}: there is no image {written} in {self.folder}. Correct or remove the row.")
        return None


@dataclass
class TableFiller:
    """Makes a table for each split of the rows of label files."""

    matcher: RowMatcher
    homes: Mapping[str, str]
    """The split of each folder in the matcher's that is named after one."""
    splits: Sequence[str]
    options: ReadOptions
    findings: Findings

    def __post_init__(self) -> None:
        self._rows: dict[str, dict[str, tuple[LabelFile, int]]] = defaultdict(dict)
        """The row that first names each image, by split."""
        self._further: dict[str, list[str]] = defaultdict(list)
        """The labels that an image's later rows add."""
        self._clean: set[str] = set()

    def fill(self, files: LabelFiles) -> dict[str, SampleTable]:
        for named, file in files.items():
            self._add_rows(file, named)
        test = self._rows.get("test", {}).values()
        if self.options.kind in ("label", "identity") and not any(self._label(*row) for row in test):
            self._rows.pop("test", None)  # Its images are not yet labelled.
        tables = {split: self._table(rows) for split, rows in self._rows.items() if rows}
        if "train" not in tables and None not in files:  # Then all of the train folder is trained on.
            for split, rows in self._rows.items():
                self.findings.errors += [
                    f"{file.where(row)}: {name} is in train and {split}. List the others in a train{file.path.suffix}."
                    for name, (file, row) in rows.items()
                    if self._home(name) == "train"
                ]
        return tables

    def unnamed(self) -> list[str]:
        """Returns the images that no row names, but for those in the folders of other splits."""
        names = self.matcher.finder.names
        for rows in self._rows.values():
            names = [name for name in names if name not in rows]
        clean = set(self._clean)
        return [name for name in names if name not in clean and self._home(name) in (None, *self._rows)]

    def _home(self, name: str) -> str | None:
        return self.homes.get(name.partition("/")[0])

    def _label(self, file: LabelFile, row: int) -> str:
        return labels[row] if (labels := file.columns.get(self.options.kind or "")) else ""

    def _add_rows(self, file: LabelFile, named: str | None) -> None:
        matcher, errors, start, kind = self.matcher, self.findings.errors, file.path.parent, self.options.kind
        splits, cameras = file.columns.get("split"), file.columns.get("camera")
        is_left_out = leaves_out(self.options.leave_out)
        needs_label = kind in ("label", "identity") and not self.options.multi_label
        for row, written in enumerate(file.columns["path"]):
            split = set_named(splits[row], self.splits) if splits else named
            found = matcher.candidates(written, start)
            if len(found) > 1:
                found = list(filterfalse(is_left_out, found)) or found
                own = [name for name in found if split and self._home(name) == split]
                own = own or [name for name in found if name.startswith(f"{file.path.stem}/")]
                found = own or [name for name in found if self._home(name) != "test"] or found
            if splits and split not in self.splits:
                fix = f"Use {format_truncated(self.splits)}. To ignore the column, add data.split_column=false."
                errors.append(f"{file.where(row)}: the split is {splits[row] or 'empty'}. {fix}")
                continue
            split = split or (self._home(found[0]) if found else None) or "train"
            # A gallery's image without an identity is a distractor.
            is_needed = (needs_label and split != "gallery") or (split == "test" and not found)
            if is_needed and not self._label(file, row):
                if split != "test":
                    errors.append(f"{file.where(row)}: {written} has no {kind}. Fill it in or remove the row.")
            elif cameras and not cameras[row]:
                errors.append(f"{file.where(row)}: the row has no camera, and others do. Fill it in or remove it.")
            elif (name := matcher.only(file, row, found)) and self._finds_clean_image(file, row):
                self._claim(name, split, file, row)

    def _finds_clean_image(self, file: LabelFile, row: int) -> bool:
        """Replaces the clean image as written by its name, where the label is one."""
        if not (self.options.kind == "clean" and (written := self._label(file, row))):
            return True
        name = self.matcher.only(file, row, self.matcher.candidates(written, file.path.parent), "clean")
        file.columns["clean"][row] = name or ""
        self._clean.add(name or "")
        return bool(name)

    def _claim(self, name: str, split: str, file: LabelFile, row: int) -> None:
        """Gives an image to a split, unless an earlier row has it. In re-ID a query may be in the gallery too."""
        for other_split in [split] if self.options.kind == "identity" else self._rows:
            if name in self._rows[other_split]:
                break
        else:
            self._rows[split][name] = file, row
            return
        other_file, other_row = self._rows[other_split][name]
        differences = [] if split == other_split else [("split", split, other_split)]
        for role in (r for r in file.columns if r in other_file.columns and r not in ("path", "split")):
            here, there = file.columns[role][row], other_file.columns[role][other_row]
            if here != there and role == "label" and self.options.multi_label:
                self._further[name].append(here)
            elif here != there and (not role.startswith("other ") or role == f"other {self.options.group_by}"):
                differences.append((role, here, there))
        for role, here, there in differences[:1]:
            clash = f"{file.where(row)}: {name} is in {here} here, and in {there} at {other_file.where(other_row)}."
            as_tags = " If an image may have several labels, add data.multi_label=true." * (role == "label")
            self.findings.errors.append(f"{clash} Remove one of the two rows.{as_tags}")

    def _table(self, rows: dict[str, tuple[LabelFile, int]]) -> SampleTable:
        def label(name: str) -> str:
            own = self._label(*rows[name])
            return JOINER.join(map(listed, [own, *self._further[name]])) if name in self._further else own

        def column(role: str) -> list[str]:
            return [file.columns[role][row] for file, row in map(rows.__getitem__, names)]

        # Classes are ordered as their folders would be, so that the order of the rows changes nothing.
        names = sorted(sorted(rows), key=label) if self.options.kind == "label" else list(rows)
        files = {id(file): file for file, _ in rows.values()}.values()
        roles = [role for role in next(iter(files)).columns if all(role in file.columns for file in files)]
        return SampleTable.unlabelled(FileList(self.matcher.folder, names)).with_labels(
            map(label, names),
            kind=self.options.kind,
            source=list(files)[-1].path,
            numbered=all(file.is_numbered for file in files),
            cameras=np.array(list(map(camera_number, column("camera")))) if "camera" in roles else None,
            others={r.removeprefix("other "): np.array(column(r), object) for r in roles if r.startswith("other ")},
        )
