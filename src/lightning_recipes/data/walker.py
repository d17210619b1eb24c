"""The one walk through a data set, for every task: to its inner folder, its splits and the source of its labels.

To add a layout, write a function that returns `Sets`, and call it from `known_layout` in the task's walker.
A kind of table file goes in `labels/sheets.py`, and a kind of shard in `formats/`.
"""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, format_truncated, nearest
from lightning_recipes.data.checks import report_unused_tables
from lightning_recipes.data.findings import Findings, as_keys
from lightning_recipes.data.formats.datasets import Datasets
from lightning_recipes.data.formats.finding import find_stored, stored_behind, within_shard
from lightning_recipes.data.labels.rows import LabelFiles, RowMatcher, TableFiller
from lightning_recipes.data.labels.sheets import NoColumn, Sheet, column_sheet, frame_sheet, is_frame, sidecar_sheet
from lightning_recipes.data.labels.tables import LabelFile, key_of, read_table, titles_for
from lightning_recipes.data.listing import (
    SETS,
    SIDE_FOLDER,
    TABLE_SUFFIXES,
    FileList,
    Folder,
    ImageList,
    compile_pattern,
    image_files,
    leaves_out,
    set_named,
    sets_named,
    split_of_table,
    spread,
    subfolders,
)
from lightning_recipes.data.table import Kind, ReadOptions, SampleTable, Sets, camera_number, parted, plain

_MOST_WRAPPERS = 4
_FOLDER_EXTRAS = re.compile(r"^ilsvrc2012_img_|[ _-]?(images|imgs|set|data)$")


class Walker(ABC):
    """Finds the sets under one root. A task's subclass supplies its layouts: `read_folder`, and perhaps `known_layout`.

    Args:
        config: The `data` keys, or `pack`'s.
        findings: Takes what is wrong but need not stop the reading.
        key: The key that names the root.
    """

    kind: ClassVar[Kind]
    splits: ClassVar[tuple[str, ...]] = ("train", "val", "test")

    def __init__(self, config: Any, findings: Findings, key: str = "data.root") -> None:
        self.config, self.findings, self.key = config, findings, key
        self.options = ReadOptions.of(config, findings.missing.append, kind=self.kind, is_for_pack=key == "input")
        self._fields = set(compile_pattern(self.options.pattern or "").groupindex)
        if "label" in self._fields:
            self.options = replace(self.options, kind=None)
        self.is_left_out = leaves_out(self.options.leave_out)
        self._failures: list[tuple[str | None, RecipeError]] = []
        """The split of each table that was tried, and why it gave no labels."""
        self._roles_read: set[str] = set()
        """The roles whose column a key named, and a table had."""

    # What a task supplies

    @abstractmethod
    def read_folder(self, folder: Folder, subfolders: Sequence[str], split: str) -> SampleTable:
        """Reads a set that no table describes: the images in a folder and in these of its subfolders."""

    def known_layout(self, top: Folder) -> Sets:
        """Returns the sets of a published data set's own layout. It is not asked if `data.pattern` gives labels."""
        return {}

    def own_format(self, folder: Path) -> Sets:
        """Returns the sets of a folder that stores its images in a format which only this task reads."""
        return {}

    def labels_itself(self, folder: Folder, subfolders: Sequence[str]) -> bool:
        """Whether `read_folder` would find labels there."""
        return len(list(islice(folder.filled(subfolders), 2))) == 2

    def has_test_labels(self, test: Folder, train: Sequence[str]) -> bool:
        """Whether to read a test folder. `train` names the subfolders of the training set."""
        return self.labels_itself(test, test.folders)

    def leading_tables(self, top: Folder, folder: Folder | None, split: str | None) -> list[Path]:
        """Returns the files that label a split, or with None all the data, even where the folders could."""
        return []

    def is_split(self, top: Folder, split: str, named: Collection[Folder], others: Sequence[str]) -> bool:
        """Whether the folder that is named after this split is one. `named` are all that are named so."""
        return True

    def with_own_label_files(self, files: LabelFiles, top: Folder, folders: Mapping[str, Folder]) -> LabelFiles:
        """Adds the label files, or mends the labels, that only the task knows of."""
        return files

    def finish(self, table: SampleTable) -> SampleTable:
        """Puts a table, from whichever layout, in the form that the task takes."""
        return table

    # The walk

    def find(self, root: Path | Datasets) -> Sets:
        """Returns a reader for each split that has labels. Data with no splits is all `train`."""
        options = self.options
        if not isinstance(root, Path) and all(map(is_frame, root.values())):
            files = {None if len(root) == 1 else split: frame_sheet(frame) for split, frame in root.items()}
            sets = self._from_files(Path.cwd(), {split: self.read_labels(sheet) for split, sheet in files.items()}, {})
        elif not (sets := self.from_stored(root)):
            assert isinstance(root, Path)
            sets = self._from_file(root) if root.is_file() else self.from_folder(root)
        roles = {role for role in ("split", "camera") if getattr(options, key_of(role))} - self._roles_read
        if options.pattern or roles:
            sets = self._by_paths_and_columns(sets, root, roles)
        for role in ("path", self.kind, "split", "camera") if self.key in ("data.root", "input") else ():
            if getattr(options, key_of(role)) and role not in self._roles_read:
                cause = next((str(error) for _, error in self._failures), "No table there has such a column.")
                self.findings.warnings.append(f"data.{key_of(role)} has no effect on {root}. {cause}")
        return {split: cache(partial(self._finished, root, split, read)) for split, read in sets.items()}

    def from_folder(self, root: Path) -> Sets:
        # An archive unpacks into a folder of its own, which is no class and no identity.
        chain = [Folder(root)]
        while len(chain[-1].folders) == 1 and not chain[-1].images and len(chain) <= _MOST_WRAPPERS:
            chain.append(Folder(chain[-1].path / chain[-1].folders[0]))
        for top in chain:
            if self.options.kind and (sets := self.known_layout(top)):
                return sets
            folders = self.split_folders(top)
            if (files := self.label_files(top, folders)) or folders:
                break
        else:
            top = chain[-1] if self.kind == "identity" else chain[0]
        is_labelled = partial(self._is_labelled, top, folders)
        if self.options.kind not in (None, "clean") and not (files or is_labelled("train") or is_labelled("val")):
            for outer in dict.fromkeys([top, chain[0]]):
                if file := self._last_resort(outer):
                    top, files[None] = outer, file
                    break
        complete = self.with_own_label_files(files, top, folders) if self.options.kind else {}
        for split, error in self._failures:
            # A list beside a labelled training set is reported as unused, and an unlabelled test set is left alone.
            is_needed = split in (None, "train") or (split != "test" and (split in folders or not is_labelled("train")))
            if is_needed and not (complete.keys() & {split, None} or (not split and complete) or is_labelled(split)):
                raise error
        return self._assemble(top, folders, complete)

    def _is_labelled(self, top: Folder, folders: Mapping[str, Folder], split: str | None) -> bool:
        """Whether a split's folder, or else what lies outside those of the splits, has labels without a table."""
        folder = folders.get(split or "train")
        return self.labels_itself(folder or top, folder.folders if folder else _outside(top, folders))

    def split_folders(self, top: Folder) -> dict[str, Folder]:
        """Returns the folders that are named after splits."""
        if "split" in self._fields and self.options.kind in (None, "clean"):
            return {}
        splits, named, folders = splits_among(top.folders, self.splits), dict[str, Folder](), dict[str, Folder]()
        for name in splits:
            folder = named[name] = Folder(top.path / name)
            if folder.folders == [name] and not (folder.images or folder.tables) and self.kind != "clean":
                named[name] = Folder(folder.path / name)  # An archive of one split unpacks as `train/train`.
        others = [name for name in top.folders if name not in named]
        for name in (name for name in splits if self.is_split(top, splits[name], named.values(), others)):
            if (first := folders.setdefault(splits[name], named[name])) is not named[name]:
                pattern = "{split}/**" if self.kind == "clean" else "{split}/{label}/**"
                both = f"{top.path} has two {splits[name]} folders, {first.path.name} and {name}."
                both += " If one holds the other's inputs, pair them with data.pair_names." * (self.kind == "clean")
                raise RecipeError(f"{both} To read them as one set, add {as_keys(pattern=pattern)}")
        return folders

    def _assemble(self, top: Folder, folders: Mapping[str, Folder], files: LabelFiles) -> Sets:
        """Joins the sets that label files give with those of the remaining folders."""
        read, others = self.read_folder if self.options.kind else unlabelled, _outside(top, folders)
        sets = self._from_files(top.path, files, folders) if files else {}
        train = folders["train"].folders if "train" in folders else others
        for split, folder in folders.items():
            if split not in sets and (split != "test" or not self.options.kind or self.has_test_labels(folder, train)):
                sets[split] = partial(read, folder, folder.folders, split)
        if not files.keys() <= folders.keys():
            return sets
        filled = list(top.filled(others)) if folders else []
        if "train" in sets:
            left = (name for name in filled if not self.is_left_out(name))
            self.findings.notes += [f"{top.path / name} is in no split, and is left out." for name in left]
        elif filled or not folders:
            sets["train"] = partial(read, top, others, "train")
            if filled and "test" in folders and "test" not in sets:
                fix = f"If it is a class like the folders beside it, add {as_keys(pattern='{label}/**')}"
                self.findings.notes.append(f"{folders['test'].path} is left out. {fix * (self.kind == 'label')}")
        return sets

    # Label sources

    def label_files(self, top: Folder, folders: Mapping[str, Folder]) -> dict[str | None, LabelFile]:
        """Returns the tables that have the columns which the keys name, or else those that lead by their names."""

        def by_keys(split: str | None, folder: Folder | None) -> LabelFile | None:
            named = [path for path in top.tables_around() if split_of_table(path, loosely=True) == split]
            sidecars = None if split else sidecar_sheet(top.path, image_files(top.path))
            return self._choose([sidecars], split) or self._choose(named + (folder.tables if folder else []), split)

        def by_names(split: str | None, folder: Folder | None) -> LabelFile | None:
            return self._choose(self.leading_tables(top, folder, split), split, is_keyed=False)

        files: dict[str | None, LabelFile] = {}
        is_keyed = self.options.label_column or self.options.image_column
        for choose in ((by_keys, by_names) if is_keyed else (by_names,)) if self.options.kind else ():
            files = {split: file for split in self.splits if (file := choose(split, folders.get(split)))}
            is_complete = files and ("train" in files or self._is_labelled(top, folders, "train"))
            if files := files | ({} if is_complete or not (file := choose(None, None)) else {None: file}):
                break
        return files

    def _last_resort(self, top: Folder) -> LabelFile | None:
        """Finds labels for images whose folders give none: any table with them, or one named after their folder."""
        name, tables = top.path.name, [path for path in top.tables if path.stem.lower() != "test"]
        sheets = [path for path in tables if path.suffix.lower() in (".csv", ".tsv", ".jsonl")]
        named = [path for path in tables if path.stem.lower() == f"{name.lower()}_annotations"]
        beside = [path for suffix in TABLE_SUFFIXES[:4] if (path := top.path.parent / f"{name}{suffix}").is_file()]
        choose = partial(self._choose, split=None, is_keyed=False)
        file, count = choose(named or sheets or beside), len(self._failures)
        rest = [path for path in tables if path.suffix.lower() in (".json", ".parquet")]
        file = file or choose([sidecar_sheet(top.path, image_files(top.path))]) or choose(rest)
        del self._failures[count:]  # Such files are mostly about something else.
        return file

    def _choose(
        self, tables: Iterable[Path | Sheet | None], split: str | None, is_keyed: bool = True
    ) -> LabelFile | None:
        """Returns the one of these that holds labels."""
        files = []
        for table in filter(None, tables):
            try:
                files.append(self.read_labels(table, is_keyed))
            except RecipeError as error:
                is_named = isinstance(table, Path) and (split or table.stem.lower() == "labels")
                if is_named and not is_keyed and not isinstance(error, NoColumn):
                    raise
                self._failures.append((split, error))
        files = [file for file in files if split != "test" or any(file.columns.get(self.kind, "unlabelled"))]
        if len(files) > 1:
            fix = f"Name one file, as in {as_keys(**{self.key.removeprefix('data.'): files[0].path})}"
            raise RecipeError(f"{format_truncated([file.path for file in files])} could each be the label file. {fix}")
        return files[0] if files else None

    def read_labels(self, table: Path | Sheet, is_keyed: bool = True, order: Sequence[str] | None = None) -> LabelFile:
        options = self.options if is_keyed else replace(self.options, image_column=None, label_column=None)
        path, kind, problems = table if isinstance(table, Path) else table.path, options.kind, list[str]()
        required = ["path", kind] if kind and (kind != "clean" or options.label_column) else ["path"]
        optional = ["clean"] * (kind == "clean") + ["camera"] * (self.kind == "identity")
        optional += ["split"] * (options.split_column is not False)
        # Such tables often hold captions or sizes beside the paths, and no labels.
        is_vague = "json" in path.suffix or (kind != "identity" and path.stem.lower() in ("metadata", "test"))
        roles = required, [role for role in optional if role not in required]
        file = read_table(table, *roles, options, order, required[1:], not (kind and is_vague), problems.append)
        self.findings.errors += problems
        self.findings.label_files.add(path)
        self._roles_read |= {"path", self.kind} if is_keyed else set()
        for role in ("split", "camera"):
            if plain(file.titles.get(role, "")) == plain(getattr(options, key_of(role)) or "?"):
                self._roles_read.add(role)
        cells, is_sure = file.columns.get("split", ()), titles_for("split", file.titles.values(), 1)
        if cells and not (is_sure or "split" in self._roles_read or any(cell.lower() in SETS for cell in cells)):
            del file.columns["split"]  # A column such as `dataset` may mean anything.
        if not any(file.columns.get("camera", "none")):
            del file.columns["camera"]
        if file.minus_ones and not options.minus_one:
            self.findings.warnings.append(
                f"{file.minus_ones:,} row(s) of {path} have -1 for a tag, which is read as absent. Say what it means "
                "with data.minus_one=absent, data.minus_one=present or data.minus_one=leave_out."
            )
        return file

    def _from_file(self, root: Path) -> Sets:
        if not (file := self._choose([root], None) or self._choose([root], None, is_keyed=False)):
            raise self._failures[0][1]
        first, own_images = file.columns["path"][0], filterfalse(self.is_left_out, image_files(root.parent))
        is_aside = SIDE_FOLDER.fullmatch(root.parent.name) and not (any(own_images) or (root.parent / first).is_file())
        top = Folder(root.parents[bool(is_aside)])
        # Other files may name the rest of the folder's images.
        is_whole = not any(getattr(self.config, f"{split}_root", None) for split in ("val", "test"))
        homes = {} if Path(first).is_absolute() and "split" in file.columns else self.split_folders(top)
        return self._from_files(top.path, {None: file}, homes, is_whole)

    def _from_files(self, top: Path, files: LabelFiles, folders: Mapping[str, Folder], is_whole: bool = True) -> Sets:
        def read_alone(split: str) -> SampleTable:
            return self._fill(folders[split].path, {split: files[split]}, {})[split]

        # Re-identification names its images from the label file's folder, and classification from the split's.
        own = [split for split, file in files.items() if split in folders and "split" not in file.columns]
        if len(own) == len(files) and all(self.kind == "label" or file.path.parent != top for file in files.values()):
            return {split: partial(read_alone, split) for split in own if split}
        homes = {folder.path.relative_to(top).parts[0]: split for split, folder in folders.items()}
        return _ready(self._fill(top, files, homes, is_whole))

    def _fill(
        self, folder: Path, files: LabelFiles, homes: Mapping[str, str], is_whole: bool = True
    ) -> dict[str, SampleTable]:
        findings, first = self.findings, next(iter(files.values()))
        written, names = first.columns["path"][0], None
        if stored := None if self.kind == "clean" else stored_behind(files.values(), self.options, self.own_format):
            folder, names = stored.folder, list(stored.names())
        matcher = RowMatcher(folder, findings.missing.append, findings.errors.append, names, self.kind == "label")
        # Absolute paths, and those of a DataFrame, are all that is wanted of a folder that may hold anything.
        is_listed = not (Path(written).is_absolute() or first.path.name == "DataFrame") and bool(matcher.finder.names)
        filler = TableFiller(matcher, homes, self.splits, self.options, findings)
        if not (tables := filler.fill(files)):
            cause = findings.errors[0] if findings.errors else f"The first is {written}."
            raise RecipeError(f"No row of {first.path} labels an image in {folder}. {cause}")
        if is_listed and is_whole:
            self.note_unlabelled(folder, filler.unnamed())
        for split, table in tables.items() if stored else ():
            rows = map(matcher.finder.exact.__getitem__, table.images.names())
            tables[split] = replace(table, images=stored.subset(rows))  # type: ignore[union-attr]
        return tables

    def note_unlabelled(self, folder: Path, names: Iterable[str]) -> None:
        wanted = filterfalse(self.is_left_out, names)
        self.findings.notes += [f"{folder / name} has no label, and is left out." for name in wanted]

    def from_stored(self, root: Path | Datasets) -> Sets:
        tags = self.options.label_column if isinstance(self.options.label_column, list) else None
        options = replace(self.options, kind=None, label_column=None) if tags else self.options
        # Shards of a split that is none of ours are no problem once the user has said what to score.
        report = say if getattr(self.config, "test_root", None) else self.findings.warnings.append
        sets = {} if self.kind == "clean" else find_stored(root, options, report)
        self._roles_read |= {"path", self.kind} if sets else set()

        def with_tags(read: Any) -> SampleTable:
            table: SampleTable = read()
            columns = {title: cells for title in tags or () if (cells := table.column(title)) is not None}
            path = self.options.image_column or "path"
            file = self.read_labels(column_sheet(table.images.folder, {path: range(len(table))} | columns))
            table = table.take(np.array(file.lines) - 1)
            return table.with_labels(file.columns["label"], kind="label", source=f"the columns of {file.path}")

        return {name: partial(with_tags, read) if tags else read for name, read in sets.items() if name in self.splits}

    # The keys that read paths and further columns

    def _by_paths_and_columns(self, sets: Sets, root: Path | Datasets, roles: Iterable[str]) -> Sets:
        """Fills in what `data.pattern` reads from the paths, and the splits and cameras of shards."""
        parts, example = defaultdict(list), "any"
        for split, table in ((split, read()) for split, read in sets.items()):
            keep, values = self._matched(table.images, root)
            for role in roles:
                if (column := table.column(getattr(self.options, key_of(role)))) is not None:
                    values[role] = column
                    self._roles_read.add(role)
            if not keep.all():
                count, example = f"{(~keep).sum():,} of the {len(keep):,} images", table.images.name(int(keep.argmin()))
                say(f"Note     data.pattern leaves out {count} in {table.images.folder}, such as {example}.")
            if "label" in values:
                table = table.with_labels(values["label"], kind=self.kind, source="data.pattern", numbered=False)
            if "camera" in values:
                table = replace(table, cameras=np.array(list(map(camera_number, values["camera"]))))
            table, words = replace(table, groups=values.get("group")), values.get("split", np.full(len(keep), split))
            for word in dict.fromkeys(words[keep]):
                if len(named := sets_named(word) or [word.lower()]) == 1 and named[0] in self.splits:
                    parts[named[0]].append(table.subset(keep & (words == word)))
                else:
                    self.findings.notes.append(f"The split {word} is none of {', '.join(self.splits)}, so is left out.")
        if not parts:
            raise RecipeError(f"data.pattern={self.options.pattern} fits no image of {root}, such as {example}.")
        return _ready({split: SampleTable.concat(each) for split, each in parts.items()})

    def _matched(self, images: ImageList, root: Path | Datasets) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Returns which images fit the pattern, from the set's folder or one above it, and each field's values."""
        pattern = compile_pattern(self.options.pattern or "**")
        names = list(images.names() if type(images) is FileList else map(within_shard, images.names()))
        is_inside = isinstance(root, Path) and root in images.folder.parents
        above = images.folder.relative_to(str(root)).parts if is_inside else ()
        starts = ["".join(f"{part}/" for part in above[cut:]) for cut in range(len(above), -1, -1)]
        start = max(starts, key=lambda s: sum(bool(pattern.fullmatch(s + names[at])) for at in spread(len(names), 200)))
        matches = [pattern.fullmatch(start + name) for name in names]
        longest = re.compile(pattern.pattern.replace("+?)", "+)"), pattern.flags)
        for match in filter(None, (matches[at] for at in spread(len(matches), 200))):
            if (other := longest.fullmatch(match.string)) and other.groups() != match.groups():
                say(f"Note     data.pattern fits {match.string} in several ways. Fields take the least: {match[1]}.")
                break
        values = {name: np.array([match[name] if match else "" for match in matches], object) for name in self._fields}
        return np.array(list(map(bool, matches))), values

    def _finished(self, root: Path | Datasets, split: str, read: Callable[[], SampleTable]) -> SampleTable:
        try:
            return self.leave_out(self.finish(read()), split)
        except RecipeError:
            # The labels that were not found may be in a table that was never tried.
            if split == "train" and isinstance(root, Path) and root.is_dir() and not self.findings.label_files:
                images = SampleTable.unlabelled(FileList(root, image_files(root)))
                report_unused_tables(images, root, self.options, self.findings)
            raise

    def leave_out(self, table: SampleTable, split: str) -> SampleTable:
        """Applies `data.leave_out`. An entry is a label, or else a glob for files and folders."""
        if not (entries := [*self.options.leave_out, *["-1"] * (self.options.minus_one == "leave_out")]):
            return table
        own = [parted(name) if table.multi_label else [name] for name in table.classes]
        labels, folder = {label for each in own for label in each}, table.images.folder
        keep = np.array([set(each).isdisjoint(entries) for each in own])[table.labels]
        for entry in (entry for entry in self.options.leave_out if entry not in labels):
            # A path may start in the set's folder, in any above it, or at the top of the disk.
            paths = table.paths() if "/" in entry.rstrip("/") else table.images.names()
            keep &= ~(matches := np.fromiter(map(leaves_out([entry]), paths), bool))
            if split == "train" and not (matches.any() or _lies_near(folder, entry) or Path(entry).is_file()):
                unknown = f"data.leave_out names {entry}, which no image has."
                self.findings.warnings.append(unknown + nearest(entry, labels))
        if not keep.any():
            raise RecipeError(f"data.leave_out leaves no image in {folder}.")
        return table.subset(keep)


def splits_among(folders: Sequence[str], splits: Sequence[str] = ("train", "val", "test")) -> dict[str, str]:
    """Returns the split of each folder that names one. `seg_train` does only beside `seg_test` or the like."""
    found = {name: set_named(_FOLDER_EXTRAS.sub("", name.lower()), splits) or "" for name in folders}
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name in folders:
        for word in filter(SETS.__contains__, re.findall("[a-z]+", name.lower())):
            families[name.lower().replace(word, "*")][name] = SETS[word]
    for family in families.values():
        if "train" in family.values() and len(set(family.values())) > 1:
            found |= family
    return {name: split for name, split in found.items() if split in splits}


def unlabelled(folder: Folder, subfolders: Sequence[str], split: str = "") -> SampleTable:
    if not (files := FileList(folder.path, folder.files(subfolders))):
        raise RecipeError(f"{folder.path} holds no images.")
    return SampleTable.unlabelled(files)


def _outside(top: Folder, folders: Mapping[str, Folder]) -> list[str]:
    """Returns the subfolders that belong to no split."""
    return sorted(set(top.folders) - {folder.path.relative_to(top.path).parts[0] for folder in folders.values()})


def _ready(tables: Mapping[str, SampleTable]) -> Sets:
    return {split: partial(tables.__getitem__, split) for split in tables}


def _lies_near(folder: Path, glob: str) -> bool:
    """Whether a glob matches something that lies with a set, and so was never read."""
    top = folder.parent if sets_named(folder.name) else folder
    return folder.is_dir() and any(map(leaves_out([glob]), [*subfolders(folder), *image_files(top)]))
