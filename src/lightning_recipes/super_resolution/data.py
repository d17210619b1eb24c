"""The super-resolution DataModule."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.core.data import SplitDataModule
from lightning_recipes.core.facts import Inventory
from lightning_recipes.data.findings import Findings
from lightning_recipes.data.formats.datasets import take_datasets
from lightning_recipes.data.scanning import content_hashes
from lightning_recipes.data.splits.saved import SavedSplit
from lightning_recipes.data.table import SampleTable
from lightning_recipes.schema.section import checked
from lightning_recipes.super_resolution.config import AugmentConfig, DegradeConfig, SuperResolutionDataConfig
from lightning_recipes.super_resolution.facts import SuperResolutionFacts
from lightning_recipes.super_resolution.layouts.demo import write_shapes
from lightning_recipes.super_resolution.layouts.walker import SuperResolutionSplits, usable
from lightning_recipes.super_resolution.pixels.cache import fill_cache
from lightning_recipes.super_resolution.samples import Patches, WholeImages

STEPS_PER_EPOCH = 1000
"""Patches never run out, so an epoch is a convention: that of EDSR's and RCAN's authors."""

_MOST_LISTED = 200


class SuperResolutionDataModule(SplitDataModule):
    """Batches of `image` (low resolution) and `target` (high), N×C×H×W in uint8 or uint16.

    Training takes random patches, and scoring one whole image at a time.

    Args:
        root: The data set: a path, or a DataFrame of paths.
        augment: The `augment.*` keys of a recipe.
        degrade: The `degrade.*` keys of a recipe.
        splits: The splits to read.
        seed: Sets the images' order and their patches. By default that of `seed_everything`, or 0.
        border: What scoring will leave out at each edge, where that is not the scale.
        saved_split: A run's `facts.split`, to keep to the very images that it held out.
        **data: The other `data.*` keys of a recipe, such as `scale`, `patch_size` and `batch_size`.
    """

    config_type, demos = SuperResolutionDataConfig, {"shapes": write_shapes}
    config: SuperResolutionDataConfig
    facts: SuperResolutionFacts

    def __init__(
        self,
        root: str | os.PathLike[str] | Any | None,
        *,
        augment: AugmentConfig | Mapping[str, Any] | None = None,
        degrade: DegradeConfig | Mapping[str, Any] | None = None,
        splits: Collection[str] = ("train", "val"),
        seed: int | None = None,
        border: int | None = None,
        saved_split: SavedSplit | None = None,
        **data: Any,
    ) -> None:
        keys = {"root": root, **data}
        frames = take_datasets(keys, only_frames=True)
        config = self.checked_config(keys)
        super().__init__(config, seed)
        self._keys = {"root": root, "border": border, **data}
        source = SuperResolutionSplits(config, saved_split)
        source.datasets = frames
        sets = {name: source.readable(name, found) for name, found in source.read(splits).items()}
        sets = usable(sets, config, border, source.findings)
        source.findings.raise_or_warn(config.skip_unreadable, shown=_MOST_LISTED)
        self.facts, self.augment = SuperResolutionFacts(scale=config.scale), checked(AugmentConfig, augment, "augment.")
        self.degrade = checked(DegradeConfig, degrade, "degrade.")
        self.add_sets(source, sets)
        self._check_inputs()
        depths, problems = fill_cache([images for samples in self.sets for images in samples.images])
        Findings(problems).raise_or_warn(shown=_MOST_LISTED)
        if isinstance(self.train_set, Patches):
            self.train_set.bits = self.facts.bits = max(depths[: len(self.train_set)])
            for name in (name for name in sets if name != "train"):
                self.facts.split.trained.warn_of(name, sets[name].images)

    def _reopened(self, **keys: Any) -> "SuperResolutionDataModule":
        return SuperResolutionDataModule(degrade=self.degrade, **self._keys, **keys)

    def samples(self, name: str, found: SampleTable) -> WholeImages:
        if name == "train":
            return Patches(found, self.config, self.degrade, self.augment)
        return WholeImages(name, found, self.config, self.degrade)

    def _check_inputs(self) -> None:
        for samples in self.sets:
            if self.config.scale == 1 and not (samples.is_paired or samples.is_degraded):
                raise RecipeError(
                    f"The {samples.name} images have no inputs beside them, so at data.scale=1 each would be its own. "
                    "Say how they pair up with data.pair_names, or have inputs made, as with degrade.noise=25."
                )
            if isinstance(samples, Patches) and samples.is_paired and self.degrade.is_active(self.config.scale):
                warn(
                    "degrade.* has no effect on the training pairs, whose inputs are used as they are. To have "
                    "degraded inputs made, name the folder of sharp images as data.root."
                )

    def targets(self, train: SampleTable) -> np.ndarray:
        return content_hashes(train.inputs, self.facts.split.trained.hash_version) if train.inputs else np.zeros(0)

    @property
    def sets(self) -> list[Any]:
        """All that were read, the training set first."""
        return [*filter(None, [self.train_set]), *self.scored_sets["val"], *self.scored_sets["test"]]

    def summary(self) -> str:
        sets = ", ".join(
            f"{len(samples):,} {samples.name} {'pairs' if samples.is_paired else 'images'}" for samples in self.sets
        )
        maker = "degrade.*" if self.degrade.is_active(self.config.scale) else "bicubic"
        made = "" if all(samples.is_paired for samples in self.sets) else f"; {maker} makes the images' inputs"
        return f"{sets} at ×{self.config.scale}{self.origin}{made}"

    def epoch_size(self) -> int:
        return STEPS_PER_EPOCH * self.config.batch_size

    def epoch_order(self, generator: np.random.Generator) -> np.ndarray:
        count, size = len(self.train_set or ()), self.epoch_size()
        rounds = np.tile(np.arange(count), (-(-size // count), 1))
        return generator.permuted(rounds, axis=1).ravel()[:size]

    def score_batch_size(self) -> int:
        return 1


def take_inventory(config: SuperResolutionDataConfig, validates: bool, border: int | None) -> Inventory:
    source = SuperResolutionSplits(SuperResolutionDataModule.checked_config(config.model_dump()))
    sets = source.read_all(validates)
    large = usable(sets, config, border, source.findings)
    return Inventory.of(large if config.skip_small else sets, source.findings, None)
