"""The re-identification DataModule."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.core.facts import Inventory
from lightning_recipes.core.split_data import SplitDataModule
from lightning_recipes.data.findings import Findings
from lightning_recipes.data.formats.datasets import Datasets, take_datasets
from lightning_recipes.data.samples import Samples
from lightning_recipes.data.splits.saved import SavedSplit
from lightning_recipes.data.table import SampleTable
from lightning_recipes.reid.config import AugmentConfig, ReidDataConfig
from lightning_recipes.reid.facts import ReidFacts, spec_for, whole_person
from lightning_recipes.reid.layouts.demo import write_people
from lightning_recipes.reid.layouts.pairs import ListedPairs
from lightning_recipes.reid.layouts.splits import ReidSplits
from lightning_recipes.reid.samples import PairSamples, RetrievalSamples, TrainSamples
from lightning_recipes.reid.sampling import IdentityBatches
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec


class ReidDataModule(SplitDataModule):
    """Batches of `image` (uint8, N×C×H×W) and `label`; for scoring also `camera`, `is_query` and `in_gallery`.

    A list of pairs gives `image`, `pair`, `same` and `fold`.

    Args:
        root: The data set: a path, a DataFrame, a map-style `Dataset` of (image, identity) or (image, identity,
            camera), or a mapping of `train`, `val`, `test`, `query` and `gallery` to such.
        spec: The network's input. By default 256×128 with ImageNet's statistics.
        augment: The `augment.*` keys of a recipe.
        splits: The splits to read.
        saved_split: A run's `facts.split`, to keep to the very images that it held out.
        seed: Sets the order of the samples and their augmentation. By default that of `seed_everything`, or 0.
        **data: The other `data.*` keys of a recipe, such as `batch_size` and `images_per_identity`.
    """

    config_type, demos = ReidDataConfig, {"people": write_people}
    config: ReidDataConfig
    facts: ReidFacts

    def __init__(
        self,
        root: str | os.PathLike[str] | Dataset | Datasets | None,
        *,
        spec: InputSpec | None = None,
        augment: AugmentConfig | Mapping[str, Any] | None = None,
        splits: Collection[str] = ("train", "val"),
        saved_split: SavedSplit | None = None,
        seed: int | None = None,
        **data: Any,
    ) -> None:
        keys = {"root": root, **data}
        self._keys = dict(keys)
        datasets = take_datasets(keys)
        config = self.checked_config(keys)
        super().__init__(config, seed)
        self.spec = spec_for(config, InputSpec.model_validate(spec or whole_person(InputSpec())))
        source = ReidSplits(config, saved_split)
        source.datasets = datasets
        sets = {name: source.readable(name, found) for name, found in source.read(splits).items()}
        self._scored = {samples.name: samples for samples in _scored(sets, self.spec, config, source.findings)}
        source.findings.settle(skip_missing=config.skip_unreadable)
        self.facts, self.augment = ReidFacts(), checked(AugmentConfig, augment, "augment.")
        self._sizes = [samples.size() for samples in self._scored.values()]
        self.validates_on_benchmark = {"train", "val"} <= set(splits) and source.validates_on_benchmark()
        self._batches: IdentityBatches | None = None
        if train := sets.get("train"):
            self.facts.num_classes, self._batches = _head_rows(train, config), _batches(train, config)
            self._sizes.insert(0, f"{len(train.images):,} train images of {len(train.classes):,} identities")
        self.add_sets(source, sets)

    def _reopened(self, **keys: Any) -> "ReidDataModule":
        return ReidDataModule(spec=self.spec, **self._keys, **keys)

    def samples(self, name: str, found: SampleTable) -> Samples:
        return TrainSamples(found, self.spec, self.augment) if name == "train" else self._scored[name]

    def targets(self, train: SampleTable) -> np.ndarray:
        return train.labels

    @property
    def num_classes(self) -> int:
        """The rows that a head needs for this data."""
        return self.facts.num_classes

    def summary(self) -> str:
        return "; ".join(self._sizes) + self.origin

    def epoch_size(self) -> int:
        return len(self._batches) if self._batches else super().epoch_size()

    def epoch_order(self, generator: np.random.Generator) -> np.ndarray:
        return self._batches.order(generator) if self._batches else super().epoch_order(generator)


def take_inventory(config: ReidDataConfig, validates: bool) -> Inventory:
    source = ReidSplits(ReidDataModule.checked_config(config.model_dump()))
    sets = source.read_all(validates)
    _scored(sets, InputSpec(), config, source.findings)
    if train := sets.get("train"):
        for trial in (_head_rows, _batches):
            with source.findings.listing():
                trial(train, config)
    return Inventory.of(sets, source.findings, source.labels_summary)


def _scored(
    sets: dict[str, SampleTable], spec: InputSpec, config: ReidDataConfig, findings: Findings
) -> list[RetrievalSamples | PairSamples]:
    scored: list[RetrievalSamples | PairSamples] = []
    for name, found in sets.items():
        if isinstance(found, ListedPairs):
            scored.append(PairSamples(name, found, spec))
        elif name != "train":
            scored.append(samples := RetrievalSamples(name, found, spec, config.cameras))
            samples.check(findings)
    return scored


def _head_rows(train: SampleTable, config: ReidDataConfig) -> int:
    identities = len(train.classes)
    if config.num_classes and config.num_classes < identities:
        raise RecipeError(f"data.num_classes={config.num_classes} is less than the data's {identities:,} identities.")
    return config.num_classes or identities


def _batches(train: SampleTable, config: ReidDataConfig) -> IdentityBatches | None:
    each = config.images_per_identity
    return IdentityBatches(train.labels, config.batch_size, each) if each else None
