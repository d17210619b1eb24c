"""CIFAR-10 and CIFAR-100 as torchvision keeps them. The files are pickles, but nothing that they name is run."""

import pickle
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.pickles import read_pickle
from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.table import SampleTable, Sets

_DAMAGE = (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError, OverflowError)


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
        names = [_text(name) for name in _load(meta)[f"{kind}label_names"]]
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
    return {_text(key): value for key, value in read_pickle(path).items()}


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
