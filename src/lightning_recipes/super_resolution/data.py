"""The super-resolution DataModule."""

import os
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_recipes.core.data import Facts, Inventory, Samples, TaskDataModule
from lightning_recipes.core.demos import data_config
from lightning_recipes.core.findings import Findings
from lightning_recipes.core.listing import ImageList
from lightning_recipes.core.provenance import SavedSplit
from lightning_recipes.core.scanning import content_marks
from lightning_recipes.core.section import checked
from lightning_recipes.core.spec import InputSpec
from lightning_recipes.super_resolution.cache import CachedImage, fill_cache
from lightning_recipes.super_resolution.config import AugmentConfig, SuperResolutionDataConfig
from lightning_recipes.super_resolution.demo import write_shapes
from lightning_recipes.super_resolution.layouts import PairedImages
from lightning_recipes.super_resolution.sizes import usable
from lightning_recipes.super_resolution.splits import SuperResolutionSplits

STEPS_PER_EPOCH = 1000
"""Patches never run out, so an epoch is a convention: that of EDSR's and RCAN's authors."""

_MOST_LISTED = 200

_data_config = partial(data_config, SuperResolutionDataConfig, demos={"shapes": write_shapes})


class SuperResolutionFacts(Facts):
    scale: int
    bits: int = 8
    """The greatest depth among the training images."""


def spec_for(channels: int) -> InputSpec:
    """Networks take images of any size, as floats in [0, 1]."""
    plain = {"mean": (0.0,) * channels, "std": (1.0,) * channels, "crop_ratio": 1.0, "interpolation": "bicubic"}
    return InputSpec.model_validate({"size": None, "channels": channels, **plain})


class WholeImages(Samples):
    def __init__(self, name: str, found: PairedImages, config: SuperResolutionDataConfig) -> None:
        super().__init__(name)
        self.scale, self.is_paired = config.scale, found.inputs is not None
        self.images = []
        for file, partner in found.pairs():
            high = CachedImage.of(file, config.channels)
            low = CachedImage.of(partner, config.channels) if partner else high._replace(shrink=config.scale)
            self.images.append((low, high))

    def __len__(self) -> int:
        return len(self.images)

    def aligned(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The input and the truth, without the rows and columns that the scale does not divide."""
        low, high = (image.pixels() for image in self.images[index])
        height, width = (side // self.scale for side in high.shape[:2])
        return low[:height, :width], high[: height * self.scale, : width * self.scale]

    def sample(self, index: int, step: int) -> dict[str, Any]:
        return _as_sample(*self.aligned(index))


class Patches(WholeImages):
    def __init__(self, found: PairedImages, config: SuperResolutionDataConfig, augment: AugmentConfig) -> None:
        super().__init__("train", found, config)
        self.size, self.augment = config.patch_size, augment
        self.bits = 8

    def sample(self, index: int, step: int) -> dict[str, Any]:
        low, high = self.aligned(index)
        down, across, flip, turn = torch.rand(4, dtype=torch.float64).tolist()
        top, left = int(down * (low.shape[0] - self.size + 1)), int(across * (low.shape[1] - self.size + 1))
        patches = []
        for pixels, zoom in ((low, 1), (high, self.scale)):
            patch = pixels[top * zoom : (top + self.size) * zoom, left * zoom : (left + self.size) * zoom]
            if flip < self.augment.flip:
                patch = patch[:, ::-1]
            if self.augment.quarter_turns:
                patch = np.rot90(patch, int(4 * turn))
            if self.bits == 16 and patch.dtype == np.uint8:  # A batch has one type.
                patch = patch.astype(np.uint16) * 257
            patches.append(patch)
        return _as_sample(*patches)


def _as_sample(low: np.ndarray, high: np.ndarray) -> dict[str, Any]:
    return {key: torch.from_numpy(pixels.copy()).permute(2, 0, 1) for key, pixels in (("image", low), ("target", high))}


class SuperResolutionDataModule(TaskDataModule):
    """Batches of `image` (low resolution) and `target` (high), N×C×H×W in uint8 or uint16.

    Training takes random patches, and scoring one whole image at a time.

    Args:
        root: The data set.
        augment: The `augment.*` keys of a recipe.
        splits: The splits to read.
        seed: Sets the order of the images, and where and how their patches are cut.
        border: What scoring will leave out at each edge, where that is not the scale.
        saved_split: A run's `facts.split`, to keep to the very images that it held out.
        **data: The other `data.*` keys of a recipe, such as `scale`, `patch_size` and `batch_size`.
    """

    config: SuperResolutionDataConfig
    facts: SuperResolutionFacts

    def __init__(
        self,
        root: str | os.PathLike[str] | None,
        *,
        augment: AugmentConfig | Mapping[str, Any] | None = None,
        splits: Collection[str] = ("train", "val"),
        seed: int = 0,
        border: int | None = None,
        saved_split: SavedSplit | None = None,
        **data: Any,
    ) -> None:
        config = _data_config({"root": root, **data})
        super().__init__(config, seed)
        source = SuperResolutionSplits(config, saved_split)
        sets = usable(source.read(splits), config, border, source.findings)
        source.findings.settle(shown=_MOST_LISTED)
        self.facts, self._origin = SuperResolutionFacts(scale=config.scale), source.origin()
        self.sets: list[WholeImages] = []
        for name, found in sets.items():
            if name == "train":
                self.train_set = Patches(found, config, checked(AugmentConfig, augment, "augment."))
                self.sets.append(self.train_set)
            else:
                self.sets.append(WholeImages(name, found, config))
                self.add_scored(self.sets[-1])
        depths, problems = fill_cache([images for samples in self.sets for images in samples.images])
        Findings(problems).settle(shown=_MOST_LISTED)
        if isinstance(self.train_set, Patches):
            train = sets.pop("train")
            self.train_set.bits = self.facts.bits = max(depths[: len(self.train_set)])
            split = self.facts.split = source.record(train)
            inputs = content_marks(train.inputs) if train.inputs else np.zeros(0)
            self.facts.fingerprint = split.fingerprint(train.images, inputs, saved_split)
            for name, found in sets.items():
                split.trained.warn_of(name, found.images)

    def summary(self) -> str:
        sets = ", ".join(
            f"{len(samples):,} {samples.name} {'pairs' if samples.is_paired else 'images'}" for samples in self.sets
        )
        made = "" if all(samples.is_paired for samples in self.sets) else "; bicubic makes the images' inputs"
        return f"{sets} at ×{self.config.scale}{self._origin}{made}"

    def epoch_size(self) -> int:
        return STEPS_PER_EPOCH * self.config.batch_size

    def epoch_order(self, generator: np.random.Generator) -> np.ndarray:
        count, size = len(self.train_set or ()), self.epoch_size()
        rounds = np.tile(np.arange(count), (-(-size // count), 1))
        return generator.permuted(rounds, axis=1).ravel()[:size]

    def score_batch_size(self) -> int:
        return 1


def take_inventory(config: SuperResolutionDataConfig, validates: bool, border: int | None) -> Inventory:
    source = SuperResolutionSplits(_data_config(config.model_dump()))
    sets, images = source.read_all(validates), dict[str, ImageList]()
    usable(sets, config, border, source.findings)
    for name, found in sets.items():
        images[name] = found.images
        images |= {f"{name}/inputs": found.inputs} if found.inputs else {}
    return Inventory(images, source.findings.lines())
