"""Pairs of a small and a large image: whole for scoring, and in patches for training."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.data.sampling import Samples
from lightning_recipes.data.table import SampleTable
from lightning_recipes.schema.spec import as_range
from lightning_recipes.super_resolution.config import AugmentConfig, DegradeConfig, SuperResolutionDataConfig
from lightning_recipes.super_resolution.layouts.walker import pairs_of
from lightning_recipes.super_resolution.pixels.bitmaps import flattened, upright_size
from lightning_recipes.super_resolution.pixels.cache import CachedImage
from lightning_recipes.super_resolution.pixels.degrade import degraded, draw_rounds


class WholeImages(Samples):
    def __init__(
        self, name: str, found: SampleTable, config: SuperResolutionDataConfig, degrade: DegradeConfig
    ) -> None:
        super().__init__(name)
        self.scale, self.is_paired, self.degrade = config.scale, found.inputs is not None, degrade
        self.is_degraded = not self.is_paired and degrade.is_active(config.scale)
        self.files, self.images = found.images, []
        pixel_range = as_range(config.pixel_range)
        for file, partner in pairs_of(found):
            high = CachedImage.of(file, config.channels, pixel_range)
            low = (
                CachedImage.of(partner, config.channels, pixel_range) if partner else high._replace(shrink=config.scale)
            )
            self.images.append((low, high))

    def __len__(self) -> int:
        return len(self.files)

    def aligned(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The input and the truth, without the rows and columns that the scale does not divide."""
        low, high = (image.pixels() for image in self.images[index])
        height, width = (side // self.scale for side in high.shape[:2])
        return low[:height, :width], high[: height * self.scale, : width * self.scale]

    def sample(self, index: int, step: int) -> dict[str, Any]:
        low, high = self.aligned(index)
        if self.is_degraded:
            # The same in every run, and with every step: an input that equals its truth would score 100 dB.
            generator = np.random.default_rng(index)
            low = degraded(
                high, draw_rounds(self.degrade.model_copy(update={"skip": 0}), self.scale, generator), generator
            )
        return _as_sample(low, high)


class Patches(WholeImages):
    def __init__(
        self, found: SampleTable, config: SuperResolutionDataConfig, degrade: DegradeConfig, augment: AugmentConfig
    ) -> None:
        super().__init__("train", found, config, degrade)
        self.size, self.augment = config.patch_size, augment
        self.bits = 8
        if augment.shrunk_copies and self.is_paired:
            raise RecipeError("augment.shrunk_copies is for sharp images alone, and this data has inputs. Give it [].")
        self._copies = [list(self._add_copies(index)) for index in range(len(self)) if augment.shrunk_copies]

    def _add_copies(self, index: int) -> Iterator[int]:
        """Appends an image's copies that still hold a patch to `images`, and yields their places."""
        high = self.images[index][1]
        height, width = upright_size(Path(high.source))
        for share in self.augment.shrunk_copies:
            if min(size := (round(height * share), round(width * share))) >= self.size * self.scale:
                self.images.append((high._replace(size=size, shrink=self.scale), high._replace(size=size)))
                yield len(self.images) - 1

    def sample(self, index: int, step: int) -> dict[str, Any]:
        down, across, flip, turn, grey, clean, seed, copy = torch.rand(8, dtype=torch.float64).tolist()
        versions = [index, *(self._copies[index] if self._copies else ())]
        low, high = self.aligned(versions[int(copy * len(versions))])
        top, left = int(down * (low.shape[0] - self.size + 1)), int(across * (low.shape[1] - self.size + 1))
        pair = [
            pixels[top * zoom : (top + self.size) * zoom, left * zoom : (left + self.size) * zoom]
            for pixels, zoom in ((low, 1), (high, self.scale))
        ]
        if self.is_degraded and clean >= self.degrade.clean:
            generator = np.random.default_rng(int(seed * 2**53))
            part = (top, top + self.size), (left, left + self.size)
            pair[0] = degraded(high, draw_rounds(self.degrade, self.scale, generator), generator, part)
        patches = []
        for patch in pair:
            if grey < self.augment.grey:
                patch = np.broadcast_to(flattened(patch, 1), patch.shape)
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
