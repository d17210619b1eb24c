"""The re-identification DataModule, with its samples, augmentation and P×K batches."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset
from torchvision.transforms import v2

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.core.data import SplitDataModule
from lightning_recipes.core.facts import Inventory
from lightning_recipes.data.findings import Findings
from lightning_recipes.data.formats.datasets import Datasets, take_datasets
from lightning_recipes.data.images import for_scoring, read_input
from lightning_recipes.data.sampling import Samples
from lightning_recipes.data.splits.saved import SavedSplit
from lightning_recipes.data.table import SampleTable
from lightning_recipes.data.transforms import Transform, Transforms
from lightning_recipes.reid.config import AugmentConfig, ReidDataConfig
from lightning_recipes.reid.facts import ReidFacts, name_checksum, spec_for, whole_person
from lightning_recipes.reid.layouts.demo import write_people
from lightning_recipes.reid.layouts.pairs import ListedPairs
from lightning_recipes.reid.layouts.walker import DISTRACTOR, ReidSplits, image_numbers
from lightning_recipes.reid.retrieval import Labels, has_match
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec

_MOST_REMEMBERED = 5_000
"""The training identities that a checkpoint knows by name. Larger sets are not those that people enrol."""


class ReidDataModule(SplitDataModule):
    """Batches of `image` (uint8, N×C×H×W) and `label`; for scoring also `camera`, `is_query` and `in_gallery`.

    A list of pairs gives `image`, `pair`, `same` and `fold`.

    Args:
        root: The data set: a path, a DataFrame, a map-style `Dataset` of (image, identity) or (image, identity,
            camera), or a mapping of `train`, `val`, `test`, `query` and `gallery` to such.
        spec: The network's input. By default 256×128 with ImageNet's statistics.
        augment: The `augment.*` keys of a recipe.
        transform: Your own transform of each training crop: torchvision's, albumentations' or any callable.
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
        transform: Transform | None = None,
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
        source.findings.raise_or_warn(skip_missing=config.skip_unreadable)
        self.facts, self.augment = ReidFacts(), checked(AugmentConfig, augment, "augment.")
        self._sizes = [samples.size() for samples in self._scored.values()]
        self.validates_on_benchmark = {"train", "val"} <= set(splits) and source.validates_on_benchmark()
        self._batches: IdentityBatches | None = None
        if train := sets.get("train"):
            self._transforms = Transforms(self.augment.transforms, transform)
            self._transforms.try_out(self.spec)
            self.facts.num_classes, self._batches = _head_rows(train, config), _batches(train, config)
            self.facts.trained_identities = list(map(name_checksum, train.classes[:_MOST_REMEMBERED]))
            self._sizes.insert(0, f"{len(train.images):,} train images of {len(train.classes):,} identities")
        self.add_sets(source, sets)

    def _reopened(self, **keys: Any) -> ReidDataModule:
        return ReidDataModule(spec=self.spec, **self._keys, **keys)

    def samples(self, name: str, found: SampleTable) -> Samples:
        return TrainSamples(found, self.spec, self.augment, self._transforms) if name == "train" else self._scored[name]

    def unaugmented_train_set(self) -> RetrievalSamples:
        """Returns the training images as a set that is scored has them, with their cameras."""
        return RetrievalSamples("train", self._found["train"], self.spec, self.config.cameras)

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


class TrainSamples(Samples):
    def __init__(self, found: SampleTable, spec: InputSpec, augment: AugmentConfig, transforms: Transforms) -> None:
        super().__init__("train")
        self.files, self.labels, self.spec, self.augment = found.images, found.labels.astype(np.int64), spec, augment
        self.identities, self.transforms = found.classes, transforms

    def __len__(self) -> int:
        return len(self.labels)

    def sample(self, index: int, step: int) -> dict[str, Any]:
        image = read_input(self.files.source(index), self.spec, self.files.where(index))
        return {
            "image": for_training(image, self.spec, self.augment, self.transforms),
            "label": int(self.labels[index]),
        }

    def caption(self, index: int) -> str:
        return f"{self.identities[self.labels[index]]}\n{self.files.name(index)}"


class PairSamples(Samples):
    """A list of pairs, as one image after the other."""

    def __init__(self, name: str, found: ListedPairs, spec: InputSpec) -> None:
        super().__init__(name)
        self.files, self.same, self.folds, self.spec = found.images, found.same, found.folds, spec

    def __len__(self) -> int:
        return len(self.files)

    def sample(self, index: int, step: int) -> dict[str, Any]:
        image, pair = read_input(self.files.source(index), self.spec, self.files.where(index)), index // 2
        marks = {"pair": pair, "same": bool(self.same[pair]), "fold": int(self.folds[pair])}
        return {"image": for_scoring(image, self.spec), **marks}

    def path(self, index: int) -> str:
        return self.files.name(index)

    def size(self) -> str:
        return f"{len(self.same):,} {self.name} pairs"


class RetrievalSamples(Samples):
    """The queries and the gallery. Where the two are one set, each image comes once and is both."""

    def __init__(self, name: str, found: SampleTable, spec: InputSpec, use_cameras: bool) -> None:
        super().__init__(name)
        query, gallery = sides = found.queries or found, found.gallery or found
        self.spec, self.query_files, self.gallery_files = spec, query.images, gallery.images
        self.gallery_start = 0 if query is gallery else len(query.images)
        self.has_cameras = use_cameras and query.cameras is not None and gallery.cameras is not None
        cameras: Any = (query.cameras, gallery.cameras) if self.has_cameras else image_numbers(*sides)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(gallery.classes + query.classes))}
        self._names, identities = list(numbers), [side.positions_in(numbers) for side in sides]
        # A distractor is an identity of its own.
        for side, start in enumerate((0, self.gallery_start)):
            distractors = np.flatnonzero(identities[side] == numbers.get(DISTRACTOR))
            identities[side][distractors] = len(numbers) + start + distractors
        self.queries, self.gallery = map(Labels, identities, cameras)
        # An identity's images come together, so that `limit_val_batches` leaves something to score.
        self.order = np.concatenate([identities[0][: self.gallery_start], identities[1]]).argsort(kind="stable")

    def __len__(self) -> int:
        return len(self.order)

    def sample(self, index: int, step: int) -> dict[str, Any]:
        index = int(self.order[index])
        in_gallery = index >= self.gallery_start
        files, labels = (self.gallery_files, self.gallery) if in_gallery else (self.query_files, self.queries)
        position = index - self.gallery_start * in_gallery
        return {
            "image": for_scoring(read_input(files.source(position), self.spec, files.where(position)), self.spec),
            "label": int(labels.identities[position]),
            "camera": int(labels.cameras[position]),
            "is_query": index < len(self.query_files),
            "in_gallery": in_gallery,
            "position": index,
        }

    def identity(self, number: int) -> str:
        """Returns the name that the data gives an identity."""
        return self._names[number] if number < len(self._names) else DISTRACTOR

    def mostly_shows(self, checksums: Collection[int]) -> bool:
        """Whether most of its identities have one of these `name_checksum`s."""
        return 2 * sum(name_checksum(name) in checksums for name in self._names) > len(self._names)

    def path(self, index: int) -> str:
        """Returns an image's path within the folder of the queries or of the gallery."""
        position = int(self.order[index]) - self.gallery_start
        return self.gallery_files.name(position) if position >= 0 else self.query_files.name(int(self.order[index]))

    def size(self) -> str:
        mode = "" if self.has_cameras else " (no cameras)"
        return f"{len(self.query_files):,} {self.name} queries in a gallery of {len(self.gallery_files):,}{mode}"

    def check(self, findings: Findings) -> None:
        """Lists what would make the scores meaningless."""
        unmatched = int((~has_match(self.queries, self.gallery)).sum())
        if len(np.unique(self.gallery.identities)) < 2:
            findings.errors.append(
                f"The gallery of {self.name} ({self.gallery_files.folder}) has one identity, so any network would "
                "score 1. Name the folder that holds one folder per identity."
            )
        elif unmatched == len(self.query_files):
            other = "from another camera" if self.has_cameras else "besides the query itself"
            fix = ", or ignore cameras with data.cameras=false" if self.has_cameras else ""
            findings.errors.append(
                f"No query of {self.name} ({self.query_files.folder}) has a possible match: the gallery has no image "
                f"of its identity {other}. Check that the two name identities alike{fix}."
            )
        elif unmatched:
            say(f"Note     {unmatched:,} of the {self.name} queries have no possible match and are not scored.")


# The box of Zhong et al.'s random erasing: its share of the area, and its aspect.
_ERASED_AREA, _ERASED_ASPECT = (0.02, 0.4), (0.3, 1 / 0.3)


def for_training(
    image: Image.Image, spec: InputSpec, config: AugmentConfig, transforms: Transforms | None = None
) -> Tensor:
    """Augments a training image, and returns it as a uint8 tensor."""
    pixels = for_scoring(image, spec)
    flip, erase = torch.rand(2).tolist()
    if flip < config.flip:
        pixels = pixels.flip(2)
    if config.affine:
        pixels = _warped(pixels, config.affine)
    if config.shift:
        pixels = v2.RandomCrop(pixels.shape[1:], padding=config.shift)(pixels)
    if transforms:
        pixels = transforms(pixels, spec)
    if erase < config.erasing:
        pixels = v2.RandomErasing(1.0, _ERASED_AREA, _ERASED_ASPECT, spec.mean_color)(pixels)
    return pixels


def _warped(pixels: Tensor, strength: float) -> Tensor:
    """Warps at random.

    torchvision's RandomAffine fills with one colour, which draws an edge on any other background.
    """
    matrix = torch.eye(2, 3) + strength * (2 * torch.rand(2, 3) - 1)
    grid = functional.affine_grid(matrix[None], [1, *pixels.shape], align_corners=False)
    warped = functional.grid_sample(pixels[None].float(), grid, padding_mode="border", align_corners=False)
    return warped[0].round_().to(torch.uint8)


class IdentityBatches:
    """Orders the samples as P×K batches: P different identities with K images each.

    An epoch cuts each identity's images into groups of K, and repeats those of one that has fewer.
    """

    def __init__(self, labels: np.ndarray, batch_size: int, per_identity: int) -> None:
        """`labels` use every number from 0 up."""
        self.labels, self.per_identity, self.counts = labels, per_identity, np.bincount(labels)
        self.identities, remainder = divmod(batch_size, per_identity)
        if remainder or self.identities < 2:
            raise RecipeError(
                f"data.batch_size={batch_size} should be a multiple of data.images_per_identity={per_identity}, "
                "and at least twice as large."
            )
        if len(self.counts) < self.identities:
            raise RecipeError(
                f"A batch of {batch_size} takes {self.identities} identities, and {len(self.counts)} are there to "
                f"train on. Lower data.batch_size to {len(self.counts) * per_identity}, or raise "
                "data.images_per_identity."
            )
        # An identity gives at most one group to a batch, which shortens an epoch that few identities dominate.
        self.groups = np.maximum(1, self.counts // per_identity)
        while self.groups.max() > (steps := int(self.groups.sum()) // self.identities):
            self.groups = np.minimum(self.groups, steps)
        self.steps = steps

    def __len__(self) -> int:
        return self.steps * self.identities * self.per_identity

    def order(self, generator: np.random.Generator) -> np.ndarray:
        shuffled = generator.permutation(len(self.labels))
        by_identity = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        identities = generator.permutation(len(self.counts))
        groups = self.groups[identities]
        owners = np.repeat(identities, groups)
        turns = np.arange(len(owners)) - np.repeat(groups.cumsum() - groups, groups)
        dealt = self._deal(owners, generator)[..., None]
        positions = (turns[dealt] * self.per_identity + np.arange(self.per_identity)) % self.counts[owners[dealt]]
        return by_identity[(self.counts.cumsum() - self.counts)[owners[dealt]] + positions].ravel()

    def _deal(self, owners: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Returns steps × P groups. Each round gives every batch one group; an identity's groups are consecutive."""
        dealt = np.empty((self.steps, self.identities), np.int64)
        for turn in range(self.identities):
            groups = np.arange(turn * self.steps, (turn + 1) * self.steps)
            batches = generator.permutation(self.steps)
            if turn:
                # Only the first identity can have had a part in the last round. It avoids those batches.
                first = owners[groups[0]]
                free = batches[owners[dealt[batches, turn - 1]] != first][: np.sum(owners[groups] == first)]
                batches = np.concatenate([free, generator.permutation(np.setdiff1d(batches, free))])
            dealt[batches, turn] = groups
        return dealt
