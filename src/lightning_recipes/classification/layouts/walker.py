"""Classification's layouts: a folder for each class, tags in any of them, and a share of each class held out."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.classification.imagenet import as_synsets
from lightning_recipes.classification.layouts.published import (
    find_cifar,
    find_solution,
    read_solution,
    with_class_names,
)
from lightning_recipes.data.findings import Findings, as_keys
from lightning_recipes.data.labels.rows import LabelFiles
from lightning_recipes.data.labels.sheets import Sheet
from lightning_recipes.data.labels.tables import LabelFile
from lightning_recipes.data.listing import FileList, Folder, image_files, split_of_table, subfolders
from lightning_recipes.data.scanning import content_hashes
from lightning_recipes.data.splits.reader import Splits
from lightning_recipes.data.table import JOINER, SampleTable, Sets, joined, split_cells, tidy
from lightning_recipes.data.walker import Walker, splits_among

_TABLE_NAMES = ("labels", "label", "annotations", "metadata", "_classes")
_NO_CLASS = re.compile(r"(?i)(test.?)?(images|imgs|data)?|unknown|unlabell?ed")


class ClassWalker(Walker):
    kind = "label"
    known_tags: Collection[str] = ()
    """Those of the network or of the training set. A cell that is one of them is not cut at its spaces."""

    def known_layout(self, top: Folder) -> Sets:
        kaggle = top.path / "ILSVRC" / "Data" / "CLS-LOC"
        return self.from_folder(kaggle) if kaggle.is_dir() else self.own_format(top.path)

    def own_format(self, folder: Path) -> Sets:
        return find_cifar(folder)

    def is_split(self, top: Folder, split: str, named: Collection[Folder], others: Sequence[str]) -> bool:
        """A train is a vehicle too, and `valid` is the opposite of `invalid`."""
        has_splits = any(folder.folders or folder.tables for folder in named)
        has_tables = any(self.leading_tables(top, None, each) for each in (None, "train", "val"))
        is_unlabelled_test = split == "test" and bool(self.options.kind)
        return is_unlabelled_test or has_splits or has_tables or not any(top.filled(others))

    def has_test_labels(self, test: Folder, train: Sequence[str]) -> bool:
        """Unlabelled test images often lie in one folder, such as `images` or `unknown`."""
        if len(test.folders) != 1:
            return bool(test.folders)
        return test.folders[0] in train if len(train) > 1 else not _NO_CLASS.fullmatch(test.folders[0])

    def read_folder(self, folder: Folder, subfolders: Sequence[str], split: str) -> SampleTable:
        path, counts = folder.path, np.zeros(len(subfolders), np.int64)
        if len(subfolders) > 1 and all(_has_splits(path / name) for name in subfolders):
            fix = f"If those folders are the classes, add {as_keys(pattern='{label}/{split}/**')}"
            raise RecipeError(f"Each folder in {path} has splits of its own, whose images would be mixed. {fix}")

        def names() -> Iterator[str]:
            for position, name in enumerate(subfolders):
                for file in image_files(path / name, f"{name}/"):
                    counts[position] += 1
                    yield file

        if not (files := FileList(path, names())):
            expected = f"Expected {path / 'CLASS' / 'IMAGE'}, or a labels.csv with the columns path and label."
            fix = f"If their names start with the label, as cat.1.jpg does, add {as_keys(pattern='{label}.*.*')}"
            lack = f"images but no labels. {expected} {fix}" if folder.images else f"no images. {expected}"
            raise RecipeError(f"{path} holds {lack}")
        empty = [name for name, count in zip(subfolders, counts, strict=True) if not (count or self.is_left_out(name))]
        for name in empty:
            line = f"The class folder {path / name} holds no images. If that is right, add {as_keys(leave_out=[name])}"
            (self.findings.errors if split == "train" else self.findings.notes).append(line)
        self.note_unlabelled(path, folder.images)
        return SampleTable(files, list(subfolders), np.repeat(np.arange(len(subfolders), dtype=np.int32), counts))

    def leading_tables(self, top: Folder, folder: Folder | None, split: str | None) -> list[Path]:
        def is_named(path: Path, split: str | None) -> bool:
            is_text = path.suffix.lower() not in (".json", ".parquet")
            return is_text and (split_of_table(path) == split if split else path.stem.lower() in _TABLE_NAMES)

        inside = [path for path in (folder.tables if folder else ()) if is_named(path, split) or is_named(path, None)]
        return [path for path in top.tables if is_named(path, split)] + inside

    def read_labels(self, table: Path | Sheet, is_keyed: bool = True, order: Sequence[str] | None = None) -> LabelFile:
        is_tiny_imagenet = isinstance(table, Path) and table.name.lower() == "val_annotations.txt"
        boxes = ["left", "top", "right", "bottom"] * is_tiny_imagenet
        file = super().read_labels(table, is_keyed, ["path", *["label"] * bool(self.options.kind), *boxes])
        self.findings.notes += _near_twins(file, self.options.multi_label) if self.options.kind else ()
        return file

    def with_own_label_files(self, files: LabelFiles, top: Folder, folders: Mapping[str, Folder]) -> LabelFiles:
        files, flat = dict(files), folders.get("val", None if files or folders else top)
        if "val" not in files and flat and flat.images and (solution := find_solution(flat.path)):
            files[None if flat is top else "val"] = read_solution(solution, self.findings.errors.append)
            self.findings.label_files.add(solution)
        classes = folders["train"].folders if "train" in folders else []
        return {split: with_class_names(file, files.get("train"), classes) for split, file in files.items()}

    def finish(self, table: SampleTable) -> SampleTable:
        names = list(map(tidy, as_synsets(table.classes) if table.stated else table.classes))
        is_single = not (self.options.multi_label or self.options.is_for_pack)
        names = [name.removesuffix(JOINER) for name in names] if is_single else names
        table = replace(table.renamed(names), stated=names if table.stated else ())
        if self.options.multi_label:
            table = _as_tags(table, self.known_tags)
            self.known_tags = {*self.known_tags, *table.in_order()}
        return table


def _has_splits(folder: Path) -> bool:
    return bool(set(splits_among(subfolders(folder)).values()) - {"train"})


def _near_twins(file: LabelFile, multi_label: bool) -> Iterator[str]:
    cells, spellings = list(dict.fromkeys(file.columns["label"])), defaultdict[str, dict[str, str]](dict)
    for cell, labels in zip(cells, split_cells(cells) if multi_label else ([cell] for cell in cells), strict=True):
        for label in (label for label in labels if not (len(label) == 1 and label.isalpha())):  # `a` and `A` do differ.
            spellings[label.casefold().removesuffix(".0")].setdefault(label, cell)
    for (first, _), *others in (each.items() for each in spellings.values()):
        for label, cell in others:
            where = file.where(file.columns["label"].index(cell))
            yield f"{where}: {label} and {first} count as two classes. Spell them alike."


def _as_tags(table: SampleTable, known: Collection[str]) -> SampleTable:
    """Cuts each label into its tags, and orders files by name, so that every way of writing tags gives one table."""
    images, rows = table.images, np.arange(len(table))
    of_class = split_cells(table.classes, known, at_spaces=table.source not in (None, "data.pattern"))
    names = np.array(list(map(joined, of_class)), object)[table.labels]
    if table.is_in_folders:  # A file that was copied, under its name, into the folder of each of its tags is one image.
        copies = defaultdict(list)
        for index, content in enumerate(content_hashes(images).tolist()):
            copies[images.name(index).rpartition("/")[2], content].append(index)
        rows = np.array([own[0] for own in copies.values()])
        names[rows] = [joined(tag for index in own for tag in of_class[table.labels[index]]) for own in copies.values()]
    rows = np.array(sorted(rows.tolist(), key=images.name)) if isinstance(images, FileList) else rows
    table = table.with_labels(names, numbered=False, multi_label=True).take(rows)
    return table.renamed(table.classes)


class ClassificationSplits(Splits):
    val_share, most_val_images = 0.2, 10_000
    noun, walker_type = "set with labels", ClassWalker
    known_tags: Collection[str] = ()
    """Those of the network."""

    def find(self, root: Path, key: str, findings: Findings) -> Sets:
        walker = ClassWalker(self.config, findings, key)
        walker.known_tags = self.known_tags or (self.uncut.in_order() if self.uncut else ())
        return walker.find(root)

    def train_set(self, validates: bool) -> SampleTable:
        found = super().train_set(validates)
        if found.multi_label and not found.in_order():
            raise RecipeError(f"No training image has a tag in {found.source}.")
        held = {name for each in self.held.values() for name in each.in_order()}
        if untrained := sorted(held - set(found.in_order())):
            self.findings.warnings.append(
                f"All the images of {format_truncated(untrained)} are held out, and none is trained on."
            )
        if len(found.classes) == 1:
            folder = found.images.folder / found.classes[0]
            if folder.is_dir() and len(subfolders(folder)) > 1:
                fix = f"If its folders are the classes, make it the root with {as_keys(root=folder)}"
                raise RecipeError(f"The only class is {folder}. {fix}")
            self.findings.notes.append(f"The training set has only one class, {found.classes[0]}.")
        return found
