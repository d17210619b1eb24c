"""The classification DataModule."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from lightning_recipes.classification.augment import for_training, repeated
from lightning_recipes.classification.config import AugmentConfig, ClassificationDataConfig
from lightning_recipes.classification.dali import DaliLoader, graph_class
from lightning_recipes.classification.demo import write_digits
from lightning_recipes.classification.imagenet import synsets
from lightning_recipes.classification.labelled import LabelledImages
from lightning_recipes.classification.splits import ClassificationSplits
from lightning_recipes.core.console import say, warn
from lightning_recipes.core.data import Batch, Facts, Inventory, Samples, TaskDataModule, per_device_batch
from lightning_recipes.core.demos import data_config
from lightning_recipes.core.errors import RecipeError, some
from lightning_recipes.core.findings import first_few
from lightning_recipes.core.images import ImageSource, for_scoring, read_image
from lightning_recipes.core.provenance import SavedSplit
from lightning_recipes.core.sampling import ScoreDraws, TrainDraws
from lightning_recipes.core.scanning import decode_all
from lightning_recipes.core.section import checked
from lightning_recipes.core.spec import InputSpec

_data_config = partial(data_config, ClassificationDataConfig, demos={"digits": write_digits})


class UnknownClasses(RecipeError):
    """A set has classes for which the network has no output."""


class ClassificationFacts(Facts):
    classes: list[str]
    """The name of each of the network's outputs."""

    @property
    def is_imagenet(self) -> bool:
        return self.classes == list(synsets())


def spec_for(config: ClassificationDataConfig, base: InputSpec) -> InputSpec:
    keys = config.model_dump(include={"crop_ratio", "interpolation", "mean", "std"})
    return base.overridden(size=config.image_size, **keys)


class ClassSamples(Samples):
    def __init__(
        self,
        name: str,
        found: LabelledImages,
        classes: Sequence[str],
        spec: InputSpec,
        augment: AugmentConfig | None,
        in_memory: bool = False,
    ) -> None:
        super().__init__(name)
        self.files, self.spec, self.augment = found.images, spec, augment
        self.labels = _positions(found, classes)
        self._decoded: dict[int, Image.Image] | None = {} if in_memory else None

    def __len__(self) -> int:
        return len(self.labels)

    def _source(self, index: int) -> ImageSource:
        if self._decoded is None:
            return self.files.source(index)
        if index not in self._decoded:
            image = read_image(self.files.source(index), self.spec.channels, self.files.where(index))
            self._decoded[index] = image.copy()  # The pixels alone, without the decoder's tables.
        return self._decoded[index]

    def sample(self, index: int, step: int) -> dict[str, Any]:
        source, name = self._source(index), self.files.where(index)
        if self.augment:
            pixels = for_training(source, self.spec, self.augment, self.progress(step), name)
        else:
            pixels = for_scoring(read_image(source, self.spec.channels, name), self.spec)
        return {"image": pixels, "label": int(self.labels[index])}


class ClassificationDataModule(TaskDataModule):
    """Batches of `image` (uint8, N×C×H×W) and `label` from a data set in any layout of docs/data.md.

    Args:
        root: The data set.
        spec: The network's input. By default 224×224 with ImageNet's statistics.
        augment: The `augment.*` keys of a recipe.
        classes: The names of the network's outputs. By default those of the training set.
        imagenet_head: Use ImageNet's 1,000 classes if every class in the data is one of its synsets.
        splits: The splits to read. Those that the data lacks are cut from the training images.
        saved_split: A run's `facts.split`, to keep to the very images that it held out.
        test_as_val: Validate on the test set where there is no other. Only for a run that selects nothing by it.
        seed: Sets the order of the samples and their augmentation.
        **data: The other `data.*` keys of a recipe, such as `batch_size`, `image_size` and `workers`.
    """

    config: ClassificationDataConfig
    facts: ClassificationFacts
    train_set: ClassSamples | None

    def __init__(
        self,
        root: str | os.PathLike[str] | None,
        *,
        spec: InputSpec | None = None,
        augment: AugmentConfig | Mapping[str, Any] | None = None,
        classes: Sequence[str] | None = None,
        imagenet_head: bool = False,
        splits: Collection[str] = ("train", "val"),
        saved_split: SavedSplit | None = None,
        test_as_val: bool = False,
        seed: int = 0,
        **data: Any,
    ) -> None:
        config = _data_config({"root": root, **data})
        if config.backend == "dali":
            graph_class()
        super().__init__(config, seed)
        self.spec = spec_for(config, spec or InputSpec())
        chosen = checked(AugmentConfig, augment, "augment.")
        source = ClassificationSplits(config, saved_split, test_as_val)
        sets = source.read(splits)
        source.findings.settle(skip_missing=config.skip_unreadable)
        if classes is None:
            classes = _class_list(sets, config.num_classes, imagenet_head)
        self.facts, self._origin = ClassificationFacts(classes=list(classes)), source.origin()
        for name, found in sets.items():
            found = _readable(name, found) if config.skip_unreadable else found
            if name == "train":
                self.train_set = ClassSamples(name, found, classes, self.spec, chosen, config.in_memory)
                self.facts.split = source.record(found)
                self.facts.fingerprint = self.facts.split.fingerprint(found.images, self.train_set.labels, saved_split)
            else:
                self.add_scored(ClassSamples(name, found, classes, self.spec, None, config.in_memory))

    @property
    def classes(self) -> list[str]:
        return self.facts.classes

    def loader(self, samples: Samples, draws: TrainDraws | ScoreDraws) -> Iterable[Batch]:
        if self.config.backend == "torch":
            return super().loader(samples, draws)
        assert isinstance(samples, ClassSamples)
        if isinstance(draws, TrainDraws):
            per_device = per_device_batch(draws.batch_size, draws.num_replicas, draws.passes)
        else:
            per_device = self.score_batch_size()
        threads = max(1, self.workers())
        return DaliLoader(samples, per_device, threads, self._device(), **self.loader_options(draws))

    def epoch_order(self, generator: np.random.Generator) -> np.ndarray:
        order = self._balanced(super().epoch_order(generator), generator)
        repeats = self.train_set.augment.repeats if self.train_set and self.train_set.augment else 1
        return repeated(order, self.config.batch_size, repeats) if repeats > 1 else order

    def _balanced(self, order: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        if not (self.config.balance and self.train_set):
            return order
        labels = self.train_set.labels
        order = order[labels[order].argsort(kind="stable")]
        # Evenly spaced picks, so that each class gets its share exactly and no image is repeated before it must be.
        ends = np.cumsum(np.bincount(labels)[labels[order]] ** -self.config.balance)
        picks = (np.arange(len(order)) + generator.random()) * ends[-1] / len(order)
        return generator.permutation(order[np.searchsorted(ends[:-1], picks)])

    def summary(self) -> str:
        return f"{super().summary()}, {len(self.classes):,} classes{self._origin}"


def take_inventory(config: ClassificationDataConfig, validates: bool, test_as_val: bool) -> Inventory:
    source = ClassificationSplits(_data_config(config.model_dump()), test_as_val=test_as_val)
    sets, findings = source.read_all(validates), source.findings
    if "train" in sets:
        with findings.listing():
            classes = _class_list(sets, config.num_classes, imagenet_head=False)
            for found in sets.values():
                with findings.listing():
                    _positions(found, classes)
    return Inventory(
        images={name: found.images for name, found in sets.items()},
        problems=findings.lines(),
        balance={name: found.counts() for name, found in sets.items()},
    )


def _readable(name: str, found: LabelledImages) -> LabelledImages:
    failures, _ = decode_all(found.images, f"Reading {name}")
    if len(failures) == len(found):
        raise RecipeError(f"No {name} image can be read.\n{first_few(failures.values())}")
    if failures:
        warn(f"Skipping {len(failures):,} of the {len(found):,} {name} images.\n{first_few(failures.values())}")
    return found.subset(~np.isin(np.arange(len(found)), list(failures)))


def _positions(found: LabelledImages, classes: Sequence[str]) -> np.ndarray:
    """Each image's label as one of the network's outputs."""
    positions = {label: position for position, label in enumerate(classes)}
    if found.numbered and not any(map(str.isdecimal, classes)) and max(map(int, found.classes)) < len(classes):
        say(f"Note     The labels of {found.images.folder} are read as positions from 0 in {some(classes, 3)}.")
        positions = {label: int(label) for label in found.classes}
    if unknown := [label for label in found.classes if label not in positions]:
        raise UnknownClasses(
            f"{found.images.folder} has classes that the network is not trained on: {some(unknown)}. "
            f"Classes match by name, and those are {some(classes)}."
        )
    return np.array([positions[label] for label in found.classes])[found.labels]


def _class_list(sets: dict[str, LabelledImages], count: int | None, imagenet_head: bool) -> list[str]:
    train = sets.get("train")
    everywhere = {name for found in sets.values() if train or not found.numbered for name in found.classes}
    if (count == 1000 or (imagenet_head and count is None)) and everywhere <= synsets().keys():
        return list(synsets())
    if imagenet_head and train and train.numbered and train.in_order() == [str(n) for n in range(len(synsets()))]:
        return list(synsets())
    names = train.in_order() if train else sorted({name for found in sets.values() for name in found.classes})
    if count is not None and count < len(names):
        raise RecipeError(f"data.num_classes={count} is less than the {len(names):,} classes in the data.")
    return [*names, *(f"unused_{position}" for position in range(len(names), count or 0))]
