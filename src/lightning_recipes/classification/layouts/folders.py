"""Recognising how a data set is kept, and so which labelled sets it has."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, some
from lightning_recipes.classification.imagenet import as_synsets
from lightning_recipes.classification.layouts.cifar import find_cifar
from lightning_recipes.classification.layouts.ilsvrc import find_solution, read_solution
from lightning_recipes.classification.layouts.label_files import match_rows, read_labels, with_class_names
from lightning_recipes.classification.layouts.labelled import LabelledImages, Reader
from lightning_recipes.data.findings import Findings
from lightning_recipes.data.formats.datasets import Datasets
from lightning_recipes.data.formats.source import PackSet, Reading
from lightning_recipes.data.formats.stored import find_stored
from lightning_recipes.data.labels.shapes import NotATable
from lightning_recipes.data.labels.tables import TABLE_SUFFIXES, Table
from lightning_recipes.data.labels.unused import NO_LABELS
from lightning_recipes.data.listing import (
    IMAGE_SUFFIXES,
    FileList,
    image_files,
    split_named,
    subfolders,
    visible_entries,
)

_TABLE_NAMES = ("labels", "label", "annotations", "metadata", "_classes")
_FOLDER_EXTRAS = re.compile(r"^ilsvrc2012_img_|[ _-]?(images|imgs|set|data)$")
_NO_CLASS = re.compile(r"(?i)(test.?)?(images|imgs|data)?|unknown|unlabell?ed")
_TABLE_EXTRAS = re.compile(r"^labels[ _-]?|[ _-]?(labels|annotations|list|set|data)$")


class _Folder:
    """What lies directly in a folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folders: list[str] = []
        self.images: list[str] = []
        self.tables: list[Path] = []
        for entry in visible_entries(path):
            if entry.is_dir():
                self.folders.append(entry.name)
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                self.images.append(entry.name)
            elif entry.name.lower().endswith(TABLE_SUFFIXES) and not entry.name.startswith("~$"):
                self.tables.append(Path(entry.path))

    def filled(self, folders: Sequence[str]) -> Iterator[str]:
        """Those of its folders that hold an image at some depth. Each costs a listing, so take no more than needed."""
        return (name for name in folders if any(image_files(self.path / name)))

    def tables_for(self, split: str | None) -> list[Path]:
        """The label files that are named after a split, or with None those that have a general name."""
        if split is None:
            return [path for path in self.tables if path.stem.lower() in _TABLE_NAMES]
        return [path for path in self.tables if split_named(_TABLE_EXTRAS.sub("", path.stem.lower())) == split]


def find_sets(
    root: Path | Datasets, findings: Findings, reading: Reading, multi_label: bool = False
) -> dict[str, Reader]:
    """A reader for each split that has labels. Data with no splits is all `train`."""
    if stored := find_stored(root, reading):
        return {name: partial(_read_stored, read) for name, read in stored.items() if split_named(name)}
    assert isinstance(root, Path)
    if root.is_file():
        return _Layout(_Folder(root.parent), findings, multi_label).from_tables({None: read_labels(root, findings)})
    if cifar := find_cifar(root):
        return cifar
    if (kaggle := root / "ILSVRC" / "Data" / "CLS-LOC").is_dir():
        root = kaggle
    top = _Folder(root)
    if len(top.folders) == 1 and not (top.images or _splits_among(top.folders)):
        # An archive unpacks into a folder of its own, which is not a class.
        inner = _Folder(root / top.folders[0])
        labelled = any(top.tables_for(split) for split in (None, "train", "val"))
        if not labelled and (_splits_among(inner.folders) or inner.tables_for(None)):
            top = inner
    return _Layout(top, findings, multi_label).sets()


def _read_stored(read: Callable[[], PackSet]) -> LabelledImages:
    found = read()
    labelled = LabelledImages.of(found.images, as_synsets(found.classes), found.labels, stated=not found.numbered)
    return replace(labelled, numbered=found.numbered, source=found.source)


def _splits_among(folders: Sequence[str]) -> dict[str, str]:
    """`seg_train` is a split beside `seg_test`, but `bullet_train` beside `test_tube` is not."""
    splits = {name: split for name in folders if (split := split_named(_FOLDER_EXTRAS.sub("", name.lower())))}
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name in folders:
        for word in re.findall("[a-z]+", name.lower()):
            if split := split_named(word):
                families[name.lower().replace(word, "*")][name] = split
    for family in families.values():
        if "train" in family.values() and len(set(family.values())) > 1:
            splits |= family
    return splits


def _split_folder(path: Path) -> _Folder:
    """An archive of one split unpacks as `train/train`."""
    folder = _Folder(path)
    doubled = folder.folders == [path.name] and not (folder.images or folder.tables)
    return _Folder(path / path.name) if doubled else folder


class _Layout:
    def __init__(self, top: _Folder, findings: Findings, multi_label: bool) -> None:
        self.top, self.findings, self.multi_label = top, findings, multi_label
        self.folders: dict[str, _Folder] = {}
        """By split."""
        splits = _splits_among(top.folders)
        named = {name: _split_folder(top.path / name) for name in splits}
        self.others = [name for name in top.folders if name not in named]
        # A train is a vehicle too, and `valid` is the opposite of `invalid`.
        among_classes = (
            not any(folder.folders or folder.tables for folder in named.values())
            and not any(top.tables_for(split) for split in (None, "train", "val"))
            and any(top.filled(self.others if named else []))
        )
        for name, folder in named.items():
            split = splits[name]
            if among_classes and split != "test":
                self.others.append(name)
            elif self.folders.setdefault(split, folder) is not folder:
                first = self.folders[split].path.name
                raise RecipeError(f"{top.path} has two {split} folders, {first} and {name}. Merge or rename them.")

    def sets(self) -> dict[str, Reader]:
        tables = self._tables()
        sets = self.from_tables(tables)
        for split, folder in self.folders.items():
            if split not in sets and (split != "test" or self._has_classes(folder)):
                sets[split] = partial(self._read_folder, folder, folder.folders)
        if tables and not all(split in self.folders for split in tables):
            return sets
        others = list(self.top.filled(self.others)) if self.folders else []
        if "train" in sets:
            self.findings.oddities += [f"{self.top.path / name} is in no split, and is left out." for name in others]
        elif others or not self.folders:
            sets["train"] = partial(self._read_folder, self.top, sorted(self.others))
            if others and "test" in self.folders and "test" not in sets:
                self.findings.oddities.append(f"{self.folders['test'].path} is left out. If it is a class, rename it.")
        return sets

    def _has_classes(self, test: _Folder) -> bool:
        """Unlabelled test images often lie in one folder, such as `images` or `unknown`."""
        if len(test.folders) != 1:
            return bool(test.folders)
        [name] = test.folders
        classes = self.folders["train"].folders if "train" in self.folders else self.others
        return name in classes if len(classes) > 1 else not _NO_CLASS.fullmatch(name)

    def _read_folder(self, folder: _Folder, classes: Sequence[str]) -> LabelledImages:
        """A set that no label file describes."""
        inner = (set(_splits_among(subfolders(folder.path / name)).values()) for name in classes)
        if len(classes) > 1 and all(splits - {"train"} for splits in inner):
            raise RecipeError(
                f"Each folder in {folder.path} has splits of its own, whose images would be mixed. If those folders "
                "are classes, put the splits above them, as in train/CLASS and test/CLASS."
            )
        counts = np.zeros(len(classes), np.int64)

        def names() -> Iterator[str]:
            for position, name in enumerate(classes):
                for file in image_files(folder.path / name, f"{name}/"):
                    counts[position] += 1
                    yield file

        files = FileList(folder.path, names())
        if not files:
            raise RecipeError(
                f"{folder.path} holds {'images but no labels' if folder.images else 'no images'}. Expected "
                f"{folder.path / 'CLASS' / 'IMAGE'}, or a labels.csv with the columns path and label."
            )
        trained = folder is self.folders.get("train", self.top)
        (self.findings.errors if trained else self.findings.oddities).extend(
            f"The class folder {folder.path / classes[position]} holds no images. Fill or remove it."
            for position in np.flatnonzero(counts == 0).tolist()
        )
        self.findings.oddities += [f"{folder.path / name} has no label, and is left out." for name in folder.images]
        return LabelledImages.of(files, classes, np.repeat(np.arange(len(classes)), counts))

    def _tables(self) -> dict[str | None, Table]:
        top = self.top
        tables: dict[str | None, Table] = {}
        for split in ("train", "val", "test", None):
            folder = self.folders.get(split or "")
            inside = folder.tables_for(split) + folder.tables_for(None) if folder else []
            paths = top.tables_for(split) + inside
            if split is None:
                if "train" in tables or (tables and self._in_classes("train")):
                    break
                if not (paths or tables):
                    paths = self._last_resort()
            if table := self._choose(paths, split):
                tables[split] = table
        flat = self.folders.get("val", None if tables or self.folders else top)
        if "val" not in tables and flat and flat.images and (solution := find_solution(flat.path)):
            tables[None if flat is top else "val"] = read_solution(solution, self.findings.errors.append)
        train = self.folders.get("train")
        classes = train.folders if train else []
        return {split: with_class_names(table, tables.get("train"), classes) for split, table in tables.items()}

    def _in_classes(self, split: str) -> bool:
        """Whether a split's images could be labelled by their folders."""
        folder = self.folders.get(split)
        filled = folder.filled(folder.folders) if folder else self.top.filled(self.others)
        return len(list(islice(filled, 2))) == 2

    def _last_resort(self) -> list[Path]:
        """For images that are not in class folders: any spreadsheet with them, or a file named after their folder."""
        path, inside = self.top.path, self.top.tables
        sheets = [file for file in inside if file.suffix.lower() != ".txt" and not NO_LABELS.search(file.stem)]
        if self._in_classes("train") or self._in_classes("val"):
            if sheets and not self.folders:
                say(f"Note     The folders are the classes. For the labels in {sheets[0]}, make that the root.")
            return []
        named = [file for file in inside if file.stem.lower() == f"{path.name.lower()}_annotations"]
        beside = [path.parent / f"{path.name}{suffix}" for suffix in TABLE_SUFFIXES]
        return named or sheets or [file for file in beside if file.is_file()]

    def _choose(self, paths: list[Path], split: str | None) -> Table | None:
        """The one of these that holds labels. Beside class folders, a mere list of names is no error."""
        tables, failures = [], []
        for path in paths:
            try:
                table = read_labels(path, self.findings)
            except NotATable as error:
                failures.append(error)
            else:
                tables += [table] if split != "test" or any(table.columns["label"]) else []
        if len(tables) > 1:
            raise RecipeError(f"{some([t.path for t in tables])} could each be the label file. Keep one of them there.")
        if (
            failures
            and not tables
            and split in ("val", "test")
            and split not in self.folders
            and self._in_classes("train")
        ):
            self.findings.oddities.append(f"{paths[0]} has no labels and is not used: what it lists may be trained on.")
        elif failures and not tables and split != "test":
            if not self._in_classes(split or "train"):
                raise failures[0]
            if any(path.suffix.lower() != ".txt" for path in paths):
                say(f"Note     The folders are the classes. {failures[0]}")
        return tables[0] if tables else None

    def from_tables(self, tables: dict[str | None, Table]) -> dict[str, Reader]:
        if all(split in self.folders and "split" not in table.columns for split, table in tables.items()):
            return {split: partial(self._read_table, split, table) for split, table in tables.items() if split}
        names = {split: folder.path.name for split, folder in self.folders.items()}
        found = match_rows(self.top.path, tables, names, self.findings, self.multi_label)
        if not found:
            self._refuse(self.top.path, next(iter(tables.values())))
        return {split: partial(found.__getitem__, split) for split in found}

    def _read_table(self, split: str, table: Table) -> LabelledImages:
        folder = self.folders[split].path
        found = match_rows(folder, {split: table}, {}, self.findings, self.multi_label)
        return found.get(split) or self._refuse(folder, table)

    def _refuse(self, folder: Path, table: Table) -> NoReturn:
        cause = self.findings.errors[0] if self.findings.errors else f"The first is {table.columns['path'][0]}."
        raise RecipeError(f"No row of {table.path} labels an image in {folder}. {cause}")
