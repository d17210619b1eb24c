"""A ready DataModule for a task of the user's whose data is a folder of images."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, cast

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.core.split_data import SplitDataModule
from lightning_recipes.data.findings import Findings
from lightning_recipes.data.listing import FileList, existing_folder, image_files, split_named, subfolders
from lightning_recipes.data.samples import Samples
from lightning_recipes.data.splits.reader import Splits
from lightning_recipes.data.splits.saved import SavedSplit
from lightning_recipes.data.table import SampleTable, Sets
from lightning_recipes.schema.data import DataConfig


class _FolderSplits(Splits):
    val_share, most_val_images = 0.2, 10_000

    def find(self, root: Path, key: str, findings: Findings) -> Sets:
        folders = {
            split: root / name for name in subfolders(existing_folder(root, key)) if (split := split_named(name))
        }
        return {split: partial(_images_under, folder) for split, folder in (folders or {"train": root}).items()}


def _images_under(folder: Path) -> SampleTable:
    if not (files := FileList(folder, image_files(folder))):
        raise RecipeError(f"{folder} holds no images.")
    return SampleTable.unlabelled(files)


class ImageDataModule(SplitDataModule):
    """The images under `data.root`, in `train`, `val` and `test` folders or with no splits.

    It honours `val_root`, `test_root` and the keys that cut splits, groups and folds, and a run saves its split.

    Args:
        config: The recipe's `data` section.
        samples: Makes a set's `Samples` from its name and its files.
        splits: The splits to read, as `Task.data` is given them.
        saved_split: What `Task.saved_split` returns.
        seed: Sets the order of the samples and their augmentation.
    """

    def __init__(
        self,
        config: DataConfig,
        samples: Callable[[str, FileList], Samples],
        splits: Collection[str] = ("train", "val"),
        saved_split: SavedSplit | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(config, seed)
        source = _FolderSplits(config, saved_split)
        sets = source.read(splits)
        source.findings.settle()
        self._samples = {name: samples(name, cast(FileList, found.images)) for name, found in sets.items()}
        self._make_samples = samples
        self.add_sets(source, sets)

    def _reopened(self, **keys: Any) -> "ImageDataModule":
        return ImageDataModule(self.config, self._make_samples, **keys)

    def samples(self, name: str, found: SampleTable) -> Samples:
        return self._samples[name]
