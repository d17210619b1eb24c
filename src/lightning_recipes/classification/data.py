"""The classification DataModule."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.classification import on_device
from lightning_recipes.classification.augment import distorts, repeated
from lightning_recipes.classification.batch_augment import BatchAugmentLoader
from lightning_recipes.classification.config import AugmentConfig, ClassificationDataConfig
from lightning_recipes.classification.dali import DaliLoader, import_dali
from lightning_recipes.classification.facts import ClassificationFacts, spec_for
from lightning_recipes.classification.imagenet import synsets
from lightning_recipes.classification.layouts.demo import write_digits
from lightning_recipes.classification.layouts.walker import ClassificationSplits
from lightning_recipes.classification.samples import ClassSamples, class_positions
from lightning_recipes.classification.unlabelled import read_unlabelled
from lightning_recipes.core.data import SplitDataModule, TaskDataModule
from lightning_recipes.core.facts import Inventory
from lightning_recipes.data.formats.datasets import Datasets, take_datasets
from lightning_recipes.data.sampling import Batch, Samples, ScoreBatchSampler, TrainBatchSampler, per_device_batch
from lightning_recipes.data.splits.saved import SavedSplit
from lightning_recipes.data.table import SampleTable
from lightning_recipes.data.transforms import Transform, Transforms
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec


class ClassificationDataModule(SplitDataModule):
    """Batches of `image` (uint8, N×C×H×W) and `label` from a data set in any layout of docs/data.md.

    With `multi_label=True`, `label` is N×classes, with a 1 for each of an image's tags.

    Args:
        root: The data set: a path, a DataFrame, a map-style `Dataset` of (image, label), or a mapping of splits
            to the last two.
        spec: The network's input. By default 224×224 with ImageNet's statistics.
        augment: The `augment.*` keys of a recipe.
        transform: Your own transform of each training crop: torchvision's, albumentations' or any callable.
        classes: The names of the network's outputs. By default those of the training set.
        imagenet_head: Use ImageNet's 1,000 classes if every class in the data is one of its synsets.
        splits: The splits to read. Those that the data lacks are cut from the training images.
        saved_split: A run's `facts.split`, to keep to the very images that it held out.
        test_as_val: Validate on the test set where there is no other. Only for a run that selects nothing by it.
        origin: The facts of a run whose weights are trained further. Its training images stay out of the sets that
            are cut here, and classes that it lacks follow `classes`.
        seed: Sets the order of the samples and their augmentation. By default that of `seed_everything`, or 0.
        **data: The other `data.*` keys of a recipe, such as `batch_size`, `image_size` and `workers`.
    """

    config_type, demos = ClassificationDataConfig, {"digits": write_digits}
    config: ClassificationDataConfig
    facts: ClassificationFacts
    train_set: ClassSamples | None

    def __init__(
        self,
        root: str | os.PathLike[str] | Dataset | Datasets | None,
        *,
        spec: InputSpec | None = None,
        augment: AugmentConfig | Mapping[str, Any] | None = None,
        transform: Transform | None = None,
        classes: Sequence[str] | None = None,
        imagenet_head: bool = False,
        splits: Collection[str] = ("train", "val"),
        saved_split: SavedSplit | None = None,
        test_as_val: bool = False,
        origin: ClassificationFacts | None = None,
        seed: int | None = None,
        **data: Any,
    ) -> None:
        keys = {"root": root, **data}
        self._keys = dict(keys)
        datasets = take_datasets(keys)
        config = self.checked_config(keys)
        if config.backend == "dali":
            import_dali()
        super().__init__(config, seed)
        self.spec = spec_for(config, InputSpec.model_validate(spec or {}))
        self.augment = checked(AugmentConfig, augment, "augment.")
        self._transforms = Transforms(self.augment.transforms, transform) if "train" in splits else Transforms({})
        if "train" in splits:
            _check_augment(config, self.augment, self._transforms)
            self._transforms.try_out(self.spec)
        self._pixels: dict[tuple[str, torch.device], Tensor] = {}
        source = ClassificationSplits(config, saved_split, test_as_val)
        source.trained_before = origin.split.trained if origin and origin.split else None
        source.known_tags = classes or ()
        source.datasets = datasets
        sets = source.read(splits)
        source.findings.raise_or_warn(skip_missing=config.skip_unreadable)
        if classes is None:
            classes = _class_list(sets, config.num_classes, imagenet_head, source.held)
        elif origin and not sets["train"].numbered:
            classes = _extended(classes, _class_list(sets, None, False, source.held))
        self.stated_classes = list(dict.fromkeys(name for found in sets.values() for name in found.stated))
        """The data's own list of classes, in its order and with those that no image has. Folders give none."""
        self.facts = ClassificationFacts(classes=list(classes), multi_label=config.multi_label)
        sets = {name: source.readable(name, found) for name, found in sets.items()}
        self._unlabelled = None
        if config.unlabelled_root and "train" in sets:
            self._unlabelled = source.unlabelled = read_unlabelled(config, sets["train"].images, source.held_out(sets))
        self.add_sets(source, sets)

    def _reopened(self, **keys: Any) -> "ClassificationDataModule":
        return ClassificationDataModule(spec=self.spec, classes=self.classes, **self._keys, **keys)

    def setup(self, stage: str) -> None:
        if self.trainer and (match_classes := getattr(self.trainer.lightning_module, "match_classes", None)):
            match_classes(self)

    def use_classes(self, classes: Sequence[str]) -> None:
        """Numbers the labels by a network's own list of classes, which must have all those of the data."""
        if list(classes) == self.classes:
            return
        for found in self._found.values():
            class_positions(found, classes)  # It refuses before anything has changed.
        self.facts.classes, self.scored_sets = list(classes), {"val": [], "test": []}
        for name, found in self._found.items():
            if name == "train":
                self.train_set = self.samples(name, found)
                self.facts.fingerprint = self.facts.split.fingerprint(
                    found.images, self.targets(found), self._saved_split
                )
            else:
                self.add_scored(self.samples(name, found))

    def samples(self, name: str, found: SampleTable) -> ClassSamples:
        augment = self.augment if name == "train" else None
        in_memory = self.config.in_memory and not self.config.on_device
        samples = ClassSamples(name, found, self.classes, self.spec, augment, in_memory, self._transforms)
        if name == "train" and self._unlabelled:
            samples.add_unlabelled(self._unlabelled)
        return samples

    def targets(self, train: SampleTable) -> Any:
        assert self.train_set is not None
        return self.train_set.targets

    @property
    def classes(self) -> list[str]:
        return self.facts.classes

    def loader(self, samples: Samples, draws: TrainBatchSampler | ScoreBatchSampler) -> Iterable[Batch]:
        if not isinstance(samples, ClassSamples):
            return super().loader(samples, draws)
        # An Apple GPU lacks some of the kernels that work on a batch, and gets others wrong.
        device = self._device() if self._device().type == "cuda" else torch.device("cpu")
        if self.config.on_device:
            sharers = self.trainer.num_devices if self.trainer else 1
            # A validation set that does not fit is refused before training, and not after it.
            for each in (samples, *(self.scored_sets["val"] if samples is self.train_set else ())):
                if (key := (each.name, device)) not in self._pixels and isinstance(each, ClassSamples):
                    self._pixels[key] = on_device.load_pixels(each, device, sharers)
            return on_device.DeviceLoader(samples, self._pixels[samples.name, device], draws)
        if self.config.backend == "dali":
            if isinstance(draws, TrainBatchSampler):
                per_device = per_device_batch(draws.batch_size, draws.num_replicas, draws.micro_batches)
            else:
                per_device = self.score_batch_size()
            return DaliLoader(samples, per_device, max(1, self.workers()), device, **self.loader_options(draws))
        if self._distorts_batches(samples.augment):
            return BatchAugmentLoader(samples, device, **self.loader_options(draws))
        return super().loader(samples, draws)

    def _distorts_batches(self, augment: AugmentConfig | None) -> bool:
        if not augment or not distorts(self.spec, augment) or augment.needs_workers:
            return False
        # On a CPU, Pillow is faster on each image than torch is on the batch.
        return self._device().type == "cuda" if augment.batched == "auto" else augment.batched

    def epoch_order(self, generator: np.random.Generator) -> np.ndarray:
        order = self._balanced(super().epoch_order(generator), generator)
        repeats = self.train_set.augment.repeats if self.train_set and self.train_set.augment else 1
        return repeated(order, self.config.batch_size, repeats) if repeats > 1 else order

    def _balanced(self, order: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        if not (self.config.balance and self.train_set):
            return order
        labels, is_labelled = self.train_set.strata, order < self.train_set.labelled
        order, unlabelled = order[is_labelled], order[~is_labelled]
        order = order[labels[order].argsort(kind="stable")]
        # Evenly spaced picks, so that each class gets its share exactly and no image is repeated before it must be.
        ends = np.cumsum(np.bincount(labels)[labels[order]] ** -self.config.balance)
        picks = (np.arange(len(order)) + generator.random()) * ends[-1] / len(order)
        return generator.permutation(np.append(order[np.searchsorted(ends[:-1], picks)], unlabelled))

    def summary(self) -> str:
        noun = "tags" if self.config.multi_label else "classes"
        pile = f" ({len(self._unlabelled):,} of those for training have no label)" if self._unlabelled else ""
        return f"{TaskDataModule.summary(self)}{pile}, {len(self.classes):,} {noun}{self.origin}"


def _check_augment(config: ClassificationDataConfig, augment: AugmentConfig, transforms: Transforms) -> None:
    """Refuses augmentation that the chosen loader cannot do."""
    policy = [f"augment.policy={augment.policy}"] if augment.needs_workers else []
    for key, is_set, steps in (
        ("data.backend=dali", config.backend == "dali", [*policy, *transforms.steps]),
        ("data.on_device=true", config.on_device, [*policy, *transforms.steps]),
        ("augment.batched=true", augment.batched is True, policy),
    ):
        if is_set and steps:
            raise RecipeError(f"{steps[0]} runs on one image at a time, so it cannot go with {key}.")
    if config.on_device and (augment.shift is None or augment.train_scale != 1 or augment.start_scale):
        raise RecipeError(
            "data.on_device keeps each image as it is scored, so it cannot take crops of other sizes. Set "
            "augment.shift=N (0 for none), augment.train_scale=1 and augment.start_scale=null, or data.on_device=false."
        )


def take_inventory(config: ClassificationDataConfig, validates: bool, test_as_val: bool) -> Inventory:
    source = ClassificationSplits(ClassificationDataModule.checked_config(config.model_dump()), test_as_val=test_as_val)
    sets, findings = source.read_all(validates), source.findings
    if "train" in sets:
        with findings.listing():
            classes = _class_list(sets, config.num_classes, False, source.held)
            for found in sets.values():
                with findings.listing():
                    class_positions(found, classes)
    if "train" in sets and config.unlabelled_root:
        with findings.listing():
            read_unlabelled(config, sets["train"].images, source.held_out(sets))
    return Inventory.of(sets, findings, source.labels_summary)


def _extended(old: Sequence[str], found: Sequence[str]) -> list[str]:
    """Data that shares no class with the run is another problem, which needs a head of its own."""
    known = set(old)
    if not (new := [name for name in found if name not in known]) or len(new) == len(found):
        return list(old)
    say(f"Note     The head keeps its {len(old):,} classes, and gains {format_truncated(new)}.")
    return [*old, *new]


def _class_list(
    sets: dict[str, SampleTable], count: int | None, imagenet_head: bool, held: Mapping[str, SampleTable]
) -> list[str]:
    train = sets.get("train")
    everywhere = {name for found in sets.values() if train or not found.numbered for name in found.in_order()}
    if (count == 1000 or (imagenet_head and count is None)) and everywhere <= synsets().keys():
        return list(synsets())
    if imagenet_head and train and train.numbered and train.in_order() == [str(n) for n in range(len(synsets()))]:
        return list(synsets())
    # A fold or a group may hold all the images of a rare class.
    first, *others = [train, *held.values()] if train else sets.values()
    names = first.ordered({name for found in (first, *others) for name in found.in_order()})
    if count is not None and count < len(names):
        raise RecipeError(f"data.num_classes={count} is less than the {len(names):,} classes in the data.")
    return [*names, *(f"unused_{position}" for position in range(len(names), count or 0))]
