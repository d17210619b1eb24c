"""Map-style `Dataset`s of (image, label), such as torchvision's and Hugging Face's, as labelled sets."""

import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from lightning_recipes.base.console import progress, say, warn
from lightning_recipes.base.errors import RecipeError, first_line, format_truncated
from lightning_recipes.data.formats.index import Columns, IndexWriter, as_label, as_texts, is_label
from lightning_recipes.data.formats.parquet import class_names_of, image_column, label_column
from lightning_recipes.data.formats.shards import labelled_set
from lightning_recipes.data.images import as_array, stored_values
from lightning_recipes.data.labels.sheets import is_frame
from lightning_recipes.data.labels.tables import find_column
from lightning_recipes.data.listing import SETS, ImageList, spread
from lightning_recipes.data.table import ReadOptions, SampleTable, Sets

Datasets = Mapping[str, Any]
"""The Dataset or DataFrame of each set."""

_COMPARED = 8
_ONE_AT_A_TIME = threading.Lock()
"""We read images in threads, and a Dataset need not allow that."""


def take_datasets(keys: dict[str, Any], only_frames: bool = False) -> Datasets:
    """Remove the Datasets or DataFrames from a DataModule's `root`, `val_root` and `test_root`, and return them."""
    root, given = keys.get("root"), {}
    if isinstance(root, Mapping):
        if unknown := [name for name in root if str(name).lower() not in SETS]:
            raise RecipeError(
                f"root has Datasets for {format_truncated(unknown)}. A set is train, val, test, query or gallery."
            )
        given = {SETS[name.lower()]: dataset for name, dataset in root.items()}
    elif _is_dataset(root):
        given = {"train": root}
    for split in (split for split in ("val", "test") if _is_dataset(keys.get(f"{split}_root"))):
        if not given:
            raise RecipeError(f"{split}_root is a Dataset, which it can be only where root is one too.")
        given[split] = keys.pop(f"{split}_root")
    for name, dataset in given.items():
        if not is_frame(dataset) and (only_frames or any(map(is_frame, given.values()))):
            raise RecipeError(f"The {name} set is a {type(dataset).__name__}, where a DataFrame is expected.")
        if not _is_dataset(dataset) or isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise RecipeError(
                f"The {name} set is a {type(dataset).__name__}. A global shuffle needs a map-style Dataset, which has "
                "a length and gives a sample by its index."
            )
    keys |= {"root": None} if given else {}
    return given


def _is_dataset(value: object) -> bool:
    return hasattr(value, "__getitem__") and not isinstance(value, str | bytes | Mapping)


def dataset_readers(datasets: Datasets, options: ReadOptions) -> Sets:
    readers = {name: _Reader(name, dataset, options) for name, dataset in datasets.items()}
    test = readers.get("test") if options.kind and len(readers) > 1 else None
    if test and not any(map(is_label, test.some_labels().values())):
        say("Note     The test Dataset has no labels and is left alone.")
        del readers["test"]
    return {name: reader.read for name, reader in readers.items()}


class _DatasetImages(ImageList):
    def __init__(self, name: str, dataset: Any, columns: Columns) -> None:
        self.folder, self.dataset = Path(f"the {name} Dataset"), dataset
        self.image: Any = 0
        self.label: Any = 1
        self.camera: Any = None
        if not len(dataset):
            raise RecipeError(f"The {name} Dataset is empty.")
        first = self.item(0)
        if isinstance(first, Mapping):
            named = ("image", "img", (columns.image or "").lower())
            fitting = [key for key, value in first.items() if key.lower() in named or isinstance(value, Image.Image)]
            self.image = image_column(fitting, list(first), columns.image, self.folder)
            others = [name for name in first if name != self.image]
            self.label = label_column(others, _features(self.dataset), columns, self.folder)
            self.camera = find_column("camera", others, self.folder, 1) if columns.kind == "identity" else None
        elif not isinstance(first, Sequence) or isinstance(first, str | bytes) or len(first) < 2:
            raise RecipeError(f"A sample is (image, label), and those of {self.folder} are a {type(first).__name__}.")
        elif columns.kind == "identity" and len(first) > 2:
            self.camera = 2
        if _is_plain_table(dataset) and hasattr(feature := dataset.features[self.image], "decode"):
            # The file's own bytes decode faster, and as they would in a folder.
            self.dataset = dataset.cast_column(self.image, type(feature)(decode=False))

    def __len__(self) -> int:
        return len(self.dataset)

    def name(self, index: int) -> str:
        return str(index)

    def where(self, index: int) -> str:
        return f"sample {index} of {self.folder}"

    def column_names(self) -> Sequence[str]:
        return list(first) if isinstance(first := self.item(0), Mapping) else ()

    def column(self, name: str) -> np.ndarray | None:
        if name not in self.column_names():
            return None
        values = _listed(self.dataset, name) or (self.item(index)[name] for index in range(len(self)))
        return as_texts(value.tolist() if isinstance(value, Tensor) else value for value in values)

    def item(self, index: int) -> Any:
        try:
            with _ONE_AT_A_TIME:
                return self.dataset[index]
        except OSError as error:
            raise RecipeError(f"Cannot read {self.where(index)}: {first_line(error)}") from error

    def source(self, index: int) -> Path | bytes | np.ndarray:
        image = _file_of(self.dataset, index) or self.item(index)[self.image]
        if isinstance(image, Mapping):
            image = image.get("bytes") or image.get("path")
        if isinstance(image, bytes):
            return image
        if isinstance(image, str | os.PathLike):
            return Path(image)
        if isinstance(image, Image.Image):
            try:
                return stored_values(image)
            except OSError as error:
                raise RecipeError(f"Cannot read {self.where(index)}: {first_line(error)}") from error
        if not isinstance(image, Tensor | np.ndarray):
            raise RecipeError(f"Cannot read {self.where(index)}: its image is a {type(image).__name__}.")
        return as_array(image)


class _Reader:
    def __init__(self, name: str, dataset: Any, options: ReadOptions) -> None:
        self.images, self.options = _DatasetImages(name, dataset, Columns.of(options)), options

    def some_labels(self) -> dict[int, Any]:
        labels = {}
        for index in spread(len(self.images), _COMPARED):
            with suppress(RecipeError, ValueError):
                labels[index] = self._labels(index)[0]
        return labels

    def _labels(self, index: int) -> tuple[Any, Any]:
        images, item = self.images, self.images.item(index)
        label, camera = (None if column is None else item[column] for column in (images.label, images.camera))
        return as_label(label), camera.item() if isinstance(camera, Tensor | np.generic) else camera

    def read(self) -> SampleTable:
        images, writer = self.images, IndexWriter()
        self._check_transforms()
        if not self.options.kind:
            return SampleTable.unlabelled(images)
        labels = _listed(images.dataset, images.label)
        cameras = [None] * len(images) if images.camera is None else _listed(images.dataset, images.camera)
        labels_of: Callable[[int], tuple[Any, Any]] = self._labels
        # A target_transform makes a sample's label differ from the list's, and its name too.
        is_true = labels is None or all(as_label(labels[at]) == label for at, label in self.some_labels().items())
        if is_true and labels is not None and cameras is not None:
            labels_of = partial(lambda own, others, index: (as_label(own[index]), others[index]), labels, cameras)
        writer.classes = _class_names(images.dataset, images.label) if is_true else None
        for index in progress(range(len(images)), desc="Reading labels", unit="image", delay=2):
            try:
                label, camera = labels_of(index)
            except ValueError as error:
                raise RecipeError(f"Cannot use {images.where(index)}: {error}.") from None
            except RecipeError as error:
                label, camera = None, None
                self.options.report(str(error))
            writer.add(str(index), label, 0, 0, camera)
        if not any(map(is_label, writer.labels)):
            raise RecipeError(f"The samples of {images.folder} have no labels. Name any column with label_column.")
        return labelled_set(images, [writer.finish(images.folder)], None, self.options, str(images.folder))

    def _check_transforms(self) -> None:
        first, again = self.images.source(0), self.images.source(0)
        if not (isinstance(first, np.ndarray) and isinstance(again, np.ndarray)):
            return
        advice = "Remove the Dataset's transform: the DataModule crops, augments and normalises."
        if first.dtype.kind == "f" and first.min() < 0 and first.max() < 10:
            raise RecipeError(f"The images of {self.images.folder} seem to be normalised. {advice}")
        if not np.array_equal(first, again):
            warn(f"The images of {self.images.folder} vary at random, so splits and resumes are not exact. {advice}")


def _is_plain_table(dataset: Any) -> bool:
    """Whether it is Hugging Face's, and gives its rows as they are stored."""
    return hasattr(dataset, "cast_column") and dataset.format["type"] is None


def _features(dataset: Any) -> dict[str, Any]:
    return dataset.features.to_dict() if hasattr(dataset, "cast_column") else {}


def _file_of(dataset: Any, index: int) -> str | None:
    """Returns a sample's file in torchvision's `ImageFolder`, where that would only open it."""
    if type(dataset) is Subset:
        return _file_of(dataset.dataset, int(dataset.indices[index]))
    folders = sys.modules.get("torchvision.datasets.folder")
    if folders and type(dataset) is folders.ImageFolder and dataset.loader is folders.default_loader:
        return None if dataset.transform else dataset.samples[index][0]
    return None


def _listed(dataset: Any, column: Any) -> Any:
    """A column's values, where the Dataset has them without reading its images."""
    if type(dataset) is Subset:
        whole = _listed(dataset.dataset, column)
        return None if whole is None else [whole[int(index)] for index in dataset.indices]
    if type(dataset) is ConcatDataset:
        parts = [_listed(part, column) for part in dataset.datasets]
        return None if any(part is None for part in parts) else [value for part in parts for value in part]
    if isinstance(column, str):
        return dataset.select_columns(column)[:][column] if _is_plain_table(dataset) else None
    lists = (getattr(dataset, name, None) for name in ("targets", "labels") if column == 1)
    listed = next((each for each in lists if isinstance(each, list | np.ndarray | Tensor)), None)
    return listed if listed is not None and len(listed) == len(dataset) else None


def _class_names(dataset: Any, column: Any) -> list[str] | None:
    if type(dataset) is Subset:
        return _class_names(dataset.dataset, column)
    if type(dataset) is ConcatDataset:
        first, *others = (_class_names(part, column) for part in dataset.datasets)
        if any(names and first and names != first for names in others):
            raise RecipeError("The parts of a ConcatDataset number their classes differently. Give them one list.")
        return first
    if isinstance(column, str):
        return class_names_of(_features(dataset).get(column))
    # torchvision's ImageNet has a tuple of words for each class, and the synsets in `wnids`.
    names = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
    is_usable = isinstance(names, list | tuple) and not getattr(dataset, "target_transform", None)
    return [str(name) for name in names] if is_usable and names and len(set(names)) == len(names) else None
