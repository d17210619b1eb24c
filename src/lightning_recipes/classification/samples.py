"""Labelled images as a network's input and target."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy import sparse
from torch import Tensor

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.classification.augment import crop_and_flip, crop_size, distort
from lightning_recipes.classification.config import AugmentConfig
from lightning_recipes.data.images import ImageSource, for_scoring, read_input
from lightning_recipes.data.listing import ImageList, Joined
from lightning_recipes.data.sampling import Samples, hashed_draws
from lightning_recipes.data.scanning import upright_sizes
from lightning_recipes.data.table import SampleTable, parted
from lightning_recipes.data.transforms import Transforms
from lightning_recipes.schema.spec import InputSpec, visible_part

_MEASURED = 64
UNLABELLED = -100
"""The label that torch's cross-entropy ignores."""


class UnknownClasses(RecipeError):
    """A set has classes for which the network has no output."""


class ClassSamples(Samples):
    def __init__(
        self,
        name: str,
        found: SampleTable,
        classes: Sequence[str],
        spec: InputSpec,
        augment: AugmentConfig | None,
        in_memory: bool = False,
        transforms: Transforms | None = None,
    ) -> None:
        super().__init__(name)
        self.transforms = transforms or Transforms({})
        self.files, self.classes, self.spec, self.augment = found.images, classes, spec, augment
        self.targets = class_positions(found, classes)
        """Each image's class; or with tags, a sparse row of 0 and 1 for each image."""
        self.strata = found.strata() if found.multi_label else self.targets
        self.labelled = len(self.files)
        """The number of images, from the first, that have labels."""
        self._decoded: dict[int, Image.Image] | None = {} if in_memory else None
        # A kept image has been scaled to the range already.
        self._source_spec = spec.model_copy(update={"pixel_range": None}) if in_memory else spec

    def __len__(self) -> int:
        return len(self.files)

    def add_unlabelled(self, images: ImageList) -> None:
        """Appends images of the class `UNLABELLED`, or with no tags. They are a stratum of their own."""
        self.files = Joined([self.files, images])
        self.strata = np.append(self.strata, np.full(len(images), self.strata.max() + 1))
        if sparse.issparse(self.targets):
            self.targets.resize(len(self), len(self.classes))
        else:
            self.targets = np.append(self.targets, np.full(len(images), UNLABELLED))

    def seen_as(self, spec: InputSpec) -> "ClassSamples":
        """Returns the same images as another network scores them."""
        other = self.without_augment()
        vars(other).update(spec=spec, _source_spec=spec, _decoded=None)
        return other

    def without_augment(self) -> "ClassSamples":
        """Returns the same images as scoring sees them."""
        plain = copy(self)
        plain.augment = None
        return plain

    @property
    def labels(self) -> np.ndarray:
        """The targets as a dense array, which for tags is made on each use."""
        return self.targets.toarray() if sparse.issparse(self.targets) else self.targets

    def label(self, index: int) -> int | Tensor:
        if (targets := self.targets).ndim == 1:
            return int(targets[index])
        row = np.zeros(targets.shape[1], np.uint8)
        row[targets.indices[targets.indptr[index] : targets.indptr[index + 1]]] = 1
        return torch.from_numpy(row)

    def _source(self, index: int) -> ImageSource:
        if self._decoded is None:
            return self.files.source(index)
        if index not in self._decoded:
            image = read_input(self.files.source(index), self.spec, self.files.where(index))
            self._decoded[index] = image.copy()  # The pixels alone, without the decoder's tables.
        return self._decoded[index]

    def flip_chance(self, indices: np.ndarray, step: int) -> Any:
        """Returns the chance of mirroring. Under `flip=alternate` each image has 0 and 1 in turn, by epoch."""
        assert self.augment is not None
        if self.augment.flip != "alternate":
            return self.augment.flip
        return ((hashed_draws(indices, 1)[0] < 0.5) + step // self.steps_per_epoch) % 2

    def augment_at(self, index: int, step: int) -> AugmentConfig:
        """Returns the augmentation of one image at one step."""
        assert self.augment is not None
        if self.augment.flip != "alternate":
            return self.augment
        return self.augment.model_copy(update={"flip": self.flip_chance(np.array([index]), step).item()})

    def crop(self, index: int, step: int) -> Tensor:
        """Returns a training image after the user's own transforms, and before our distortions."""
        augment = self.augment_at(index, step)
        size = crop_size(self.spec, augment, self.progress(step))
        pixels = crop_and_flip(self._source(index), self._source_spec, augment, size, self.files.where(index))
        return self.transforms(pixels, self.spec)

    def whole_image(self, index: int) -> Image.Image:
        return read_input(self._source(index), self._source_spec, self.files.where(index))

    def scored_view(self, index: int) -> Tensor:
        return for_scoring(self.whole_image(index), self.spec)

    def discarded_share(self) -> float:
        """Returns how much of an image scoring cuts off, on average over a few."""
        kept = []
        for width, height in upright_sizes(self.files, _MEASURED):
            left, top, right, bottom = visible_part(width, height, self.spec)[0]
            kept.append((right - left) * (bottom - top) / (width * height))
        return 1 - sum(kept) / len(kept) if kept else 0.0

    def sample(self, index: int, step: int) -> dict[str, Any]:
        pixels = distort(self.crop(index, step), self.spec, self.augment) if self.augment else self.scored_view(index)
        return {"image": pixels, "label": self.label(index)}


def labelled_count(data: object) -> int | None:
    """Returns how many of a DataModule's training images have labels, or None if all do."""
    samples = getattr(data, "train_set", None)
    return samples.labelled if isinstance(samples, ClassSamples) and samples.labelled < len(samples) else None


def class_positions(found: SampleTable, classes: Sequence[str]) -> Any:
    """Returns each image's label as one of the network's outputs. Tags give a sparse N×C array of zeros and ones."""
    positions = {label: position for position, label in enumerate(classes)}
    if found.numbered and not any(map(str.isdecimal, classes)) and max(map(int, found.classes)) < len(classes):
        say(
            f"Note     The labels of {found.images.folder} are read as positions from 0 in "
            f"{format_truncated(classes, 3)}."
        )
        positions = {label: int(label) for label in found.classes}
    if unknown := [label for label in found.in_order() if label not in positions]:
        raise UnknownClasses(
            f"{found.images.folder} has classes that the network is not trained on: {format_truncated(unknown)}. "
            f"Classes match by name, and those are {format_truncated(classes)}."
        )
    if not found.multi_label:
        return found.positions_in(positions)
    tags = [[positions[tag] for tag in parted(name)] for name in found.classes]
    starts, columns = np.cumsum([0, *map(len, tags)]), np.array([tag for own in tags for tag in own], np.int64)
    return sparse.csr_array((np.ones(len(columns), np.uint8), columns, starts), (len(tags), len(classes)))[found.labels]
