"""The files that CIFAR and ImageNet ship with. CIFAR's are pickles, but nothing that they name is run."""

import io
import os
import pickle
import tarfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, first_line, format_truncated
from lightning_recipes.base.pickles import read_pickle
from lightning_recipes.classification.imagenet import synsets
from lightning_recipes.data.findings import Report
from lightning_recipes.data.labels.sheets import Sheet
from lightning_recipes.data.labels.tables import LabelFile, read_table
from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.table import SampleTable, Sets

_DAMAGE = (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError, OverflowError)
_DEVKIT = "ILSVRC2012_devkit_t12"
_PARTS = ("meta.mat", "ILSVRC2012_validation_ground_truth.txt")
_LEVELS = 4
"""Kaggle's file lies this far above its ILSVRC/Data/CLS-LOC/val."""


class _Pixels(ImageList):
    def __init__(self, folder: Path, split: str, pixels: np.ndarray) -> None:
        self.folder, self._split, self._pixels = folder, split, pixels

    def __len__(self) -> int:
        return len(self._pixels)

    def name(self, index: int) -> str:
        return f"{self._split} image {index}"

    def source(self, index: int) -> np.ndarray:
        return self._pixels[index]


def find_cifar(root: Path) -> Sets:
    """The sets in `root`, or in the folder that torchvision makes there."""
    folders = [root / name for name in ("cifar-10-batches-py", "cifar-100-python") if (root / name).is_dir()]
    if len(folders) > 1:
        raise RecipeError(f"{root} holds both CIFAR-10 and CIFAR-100. Name one: {folders[0]} or {folders[1]}.")
    folder = folders[0] if folders else root
    if (folder / "batches.meta").is_file():
        meta, kind = folder / "batches.meta", ""
        files = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
    elif (folder / "meta").is_file() and (folder / "train").is_file():
        meta, kind, files = folder / "meta", "fine_", {"train": ["train"], "test": ["test"]}
    else:
        return {}
    return {split: partial(_read, split, names, meta, kind) for split, names in files.items()}


def _read(split: str, files: Sequence[str], meta: Path, kind: str) -> SampleTable:
    path, pixels, labels = meta, [], []
    try:
        names = list(map(os.fsdecode, _load(meta)[f"{kind}label_names"]))
        for path in (meta.with_name(name) for name in files):
            batch = _load(path)
            labels.append(np.array(batch[f"{kind}labels"], np.int64))
            pixels.append(np.asarray(batch["data"], np.uint8).reshape(len(labels[-1]), 3, 32, 32).transpose(0, 2, 3, 1))
            if labels[-1].min() < 0 or labels[-1].max() >= len(names):
                raise ValueError(f"it has labels that {meta.name} does not name")
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from None
    except _DAMAGE as error:
        raise RecipeError(f"{path} is damaged, or is not a CIFAR file: {first_line(error)}.") from None
    images = _Pixels(meta.parent, split, np.ascontiguousarray(np.concatenate(pixels)))
    return SampleTable(images, names, np.concatenate(labels), source=str(meta.parent), stated=names)


def _load(path: Path) -> dict[str, Any]:
    return {os.fsdecode(key): value for key, value in read_pickle(path).items()}


def find_solution(images: Path) -> Path | None:
    """The file or folder that labels a folder of validation images: in it, beside it or a little above."""
    for folder in (images, *images.parents[:_LEVELS]):
        for name in ("LOC_val_solution.csv", _DEVKIT, f"{_DEVKIT}.tar.gz"):
            if (folder / name).exists():
                return folder / name
    return None


def read_solution(path: Path, report: Report) -> LabelFile:
    if path.suffix == ".csv":
        table = read_table(path, ["path", "predictionstring"], report=report)
        # Each box is a synset and four numbers, and all of an image's boxes have the same synset.
        labels = [boxes.split()[0] for boxes in table.columns["predictionstring"]]
        return replace(table, columns={"path": table.columns["path"], "label": labels})

    from scipy.io import loadmat, matlab  # Slow to import, and seldom needed.

    try:
        meta, truth = _devkit_parts(path)
        # The devkit numbers its classes in an order of its own.
        rows = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        names = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in rows}
        labels = [names[int(number)] for number in truth.split()]
    except (OSError, EOFError, LookupError, TypeError, ValueError, tarfile.TarError, matlab.MatReadError) as error:
        raise RecipeError(
            f"Cannot read data/{_PARTS[0]} and data/{_PARTS[1]} in {path}: {first_line(error)}. Download it again."
        ) from None
    lines = list(range(1, len(labels) + 1))
    paths = [f"ILSVRC2012_val_{line:08d}" for line in lines]
    return LabelFile(Sheet(path / "data" / _PARTS[1], [], list), {"path": paths, "label": labels}, lines, {})


def _devkit_parts(path: Path) -> list[bytes]:
    if path.is_dir():
        return [(path / "data" / name).read_bytes() for name in _PARTS]
    with tarfile.open(path) as archive:
        return [(archive.extractfile(f"{_DEVKIT}/data/{name}") or io.BytesIO()).read() for name in _PARTS]


def with_class_names(table: LabelFile, train: LabelFile | None, class_folders: Sequence[str]) -> LabelFile:
    """Caffe's numbers as the names of the training set's folders, where it has such."""
    if not table.is_numbered:
        return table
    numbers = set(table.columns["label"])
    if train is not None:
        folders = (path.rpartition("/")[0].rpartition("/")[2] for path in train.columns["path"])
        pairs = set(zip(train.columns["label"], folders, strict=True))
        names = dict(pairs)
        if not (train.is_numbered and 1 < len(pairs) == len(names) == len(set(names.values()) - {""})):
            return table
    elif not class_folders or numbers <= set(class_folders):
        return table
    else:
        highest = max(numbers, key=int)
        if int(highest) >= len(class_folders) and synsets().keys() >= set(class_folders):
            class_folders = list(synsets())
        if int(highest) >= len(class_folders):
            raise RecipeError(
                f"{table.where(table.columns['label'].index(highest))}: there is no class {highest}. Numbers count "
                f"the {len(class_folders):,} training folders from 0, in order of name."
            )
        if all(map(str.isdecimal, class_folders)):
            class_folders = sorted(class_folders, key=int)
        say(
            f"Note     The labels of {table.path} are read as positions from 0 in {format_truncated(class_folders, 3)}."
        )
        names = {number: class_folders[int(number)] for number in numbers}
    return replace(table, columns=table.columns | {"label": [names.get(n, n) for n in table.columns["label"]]})
