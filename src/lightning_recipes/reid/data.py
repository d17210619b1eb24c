"""The re-identification DataModule."""

import os
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from lightning_recipes.core.console import say
from lightning_recipes.core.data import Facts, Inventory, Samples, TaskDataModule
from lightning_recipes.core.demos import data_config
from lightning_recipes.core.errors import RecipeError
from lightning_recipes.core.findings import Findings
from lightning_recipes.core.images import for_scoring, read_image
from lightning_recipes.core.listing import ImageList
from lightning_recipes.core.provenance import SavedSplit
from lightning_recipes.core.section import checked
from lightning_recipes.core.spec import InputSpec
from lightning_recipes.reid.augment import for_training
from lightning_recipes.reid.config import AugmentConfig, ReidDataConfig
from lightning_recipes.reid.copies import image_numbers
from lightning_recipes.reid.demo import write_people
from lightning_recipes.reid.layouts import DISTRACTOR, IdentityImages
from lightning_recipes.reid.metrics import Labels, has_match
from lightning_recipes.reid.sampling import IdentityBatches
from lightning_recipes.reid.splits import ReidSplits

_data_config = partial(data_config, ReidDataConfig, demos={"people": write_people})


class ReidFacts(Facts):
    num_classes: int = 0
    """The rows of the head."""


def whole_person(base: InputSpec) -> InputSpec:
    """A network's spec for crops of people, which are tall and must not be cut."""
    return base.overridden(size=(256, 128), resize="squash", crop_ratio=1.0)


def spec_for(config: ReidDataConfig, base: InputSpec) -> InputSpec:
    return base.overridden(size=config.image_size, interpolation=config.interpolation)


class TrainSamples(Samples):
    def __init__(self, found: IdentityImages, spec: InputSpec, augment: AugmentConfig) -> None:
        super().__init__("train")
        self.files, self.labels, self.spec, self.augment = found.images, found.labels, spec, augment

    def __len__(self) -> int:
        return len(self.labels)

    def sample(self, index: int, step: int) -> dict[str, Any]:
        image = read_image(self.files.source(index), self.spec.channels, self.files.where(index))
        return {"image": for_training(image, self.spec, self.augment), "label": int(self.labels[index])}


class RetrievalSamples(Samples):
    """The queries and the gallery. Where the two are one set, each image comes once and is both."""

    def __init__(self, name: str, found: IdentityImages, spec: InputSpec, use_cameras: bool) -> None:
        super().__init__(name)
        query, gallery = sides = found.queries or found, found
        self.spec, self.query_files, self.gallery_files = spec, query.images, gallery.images
        self.gallery_start = 0 if query is gallery else len(query.images)
        self.has_cameras = use_cameras and query.cameras is not None and gallery.cameras is not None
        cameras: Any = (query.cameras, gallery.cameras) if self.has_cameras else image_numbers(*sides)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(gallery.identities + query.identities))}
        identities = [np.array([numbers[name] for name in side.identities])[side.labels] for side in sides]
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
            "image": for_scoring(
                read_image(files.source(position), self.spec.channels, files.where(position)), self.spec
            ),
            "label": int(labels.identities[position]),
            "camera": int(labels.cameras[position]),
            "is_query": index < len(self.query_files),
            "in_gallery": in_gallery,
            "position": index,
        }

    def size(self) -> str:
        mode = "" if self.has_cameras else " (no cameras)"
        return f"{len(self.query_files):,} {self.name} queries in a gallery of {len(self.gallery_files):,}{mode}"

    def check(self, findings: Findings) -> None:
        """List what would make the scores meaningless."""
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


class ReidDataModule(TaskDataModule):
    """Batches of `image` (uint8, N×C×H×W) and `label`; for scoring also `camera`, `is_query` and `in_gallery`.

    Args:
        root: The data set: a folder or a CSV file.
        spec: The network's input. By default 256×128 with ImageNet's statistics.
        augment: The `augment.*` keys of a recipe.
        splits: The splits to read.
        saved_split: A run's `facts.split`, to keep to the very images that it held out.
        seed: Sets the order of the samples and their augmentation.
        **data: The other `data.*` keys of a recipe, such as `batch_size` and `images_per_identity`.
    """

    config: ReidDataConfig
    facts: ReidFacts

    def __init__(
        self,
        root: str | os.PathLike[str] | None,
        *,
        spec: InputSpec | None = None,
        augment: AugmentConfig | Mapping[str, Any] | None = None,
        splits: Collection[str] = ("train", "val"),
        saved_split: SavedSplit | None = None,
        seed: int = 0,
        **data: Any,
    ) -> None:
        config = _data_config({"root": root, **data})
        super().__init__(config, seed)
        self.spec = spec_for(config, spec or whole_person(InputSpec()))
        source = ReidSplits(config, saved_split)
        sets = source.read(splits)
        scored = _scored(sets, self.spec, config, source.findings)
        source.findings.settle()
        self.facts, self._origin = ReidFacts(), source.origin()
        self._sizes = [samples.size() for samples in scored]
        self._batches: IdentityBatches | None = None
        for samples in scored:
            self.add_scored(samples)
        if train := sets.get("train"):
            self.train_set = TrainSamples(train, self.spec, checked(AugmentConfig, augment, "augment."))
            self.facts.num_classes, self.facts.split = _head_rows(train, config), source.record(train)
            self.facts.fingerprint = self.facts.split.fingerprint(train.images, train.labels, saved_split)
            self._sizes.insert(0, f"{len(train.images):,} train images of {len(train.identities):,} identities")
            self._batches = _batches(train, config)

    @property
    def num_classes(self) -> int:
        """The rows that a head needs for this data."""
        return self.facts.num_classes

    def summary(self) -> str:
        return "; ".join(self._sizes) + self._origin

    def epoch_size(self) -> int:
        return len(self._batches) if self._batches else super().epoch_size()

    def epoch_order(self, generator: np.random.Generator) -> np.ndarray:
        return self._batches.order(generator) if self._batches else super().epoch_order(generator)


def take_inventory(config: ReidDataConfig, validates: bool) -> Inventory:
    source = ReidSplits(_data_config(config.model_dump()))
    sets, images = source.read_all(validates), dict[str, ImageList]()
    _scored(sets, InputSpec(), config, source.findings)
    for name, found in sets.items():
        images |= {f"{name}/query": found.queries.images} if found.queries else {}
        images[name] = found.images
    if train := sets.get("train"):
        for trial in (_head_rows, _batches):
            with source.findings.listing():
                trial(train, config)
    return Inventory(images, source.findings.lines())


def _scored(
    sets: dict[str, IdentityImages], spec: InputSpec, config: ReidDataConfig, findings: Findings
) -> list[RetrievalSamples]:
    scored = [RetrievalSamples(name, found, spec, config.cameras) for name, found in sets.items() if name != "train"]
    for samples in scored:
        samples.check(findings)
    return scored


def _head_rows(train: IdentityImages, config: ReidDataConfig) -> int:
    identities = len(train.identities)
    if config.num_classes and config.num_classes < identities:
        raise RecipeError(f"data.num_classes={config.num_classes} is less than the data's {identities:,} identities.")
    return config.num_classes or identities


def _batches(train: IdentityImages, config: ReidDataConfig) -> IdentityBatches | None:
    each = config.images_per_identity
    return IdentityBatches(train.labels, config.batch_size, each) if each else None
