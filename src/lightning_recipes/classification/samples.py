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
from lightning_recipes.data.sampling import Samples
from lightning_recipes.data.table import SampleTable, parted
from lightning_recipes.schema.spec import InputSpec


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
    ) -> None:
        super().__init__(name)
        self.files, self.classes, self.spec, self.augment = found.images, classes, spec, augment
        self.targets = class_positions(found, classes)
        """Each image's class; or with tags, a sparse row of 0 and 1 for each image."""
        self.strata = found.strata() if found.multi_label else self.targets
        self._decoded: dict[int, Image.Image] | None = {} if in_memory else None
        # A kept image has been scaled to the range already.
        self._source_spec = spec.model_copy(update={"pixel_range": None}) if in_memory else spec

    def __len__(self) -> int:
        return len(self.files)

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

    def crop(self, index: int, step: int) -> Tensor:
        """A training image before its distortions."""
        assert self.augment is not None
        size = crop_size(self.spec, self.augment, self.progress(step))
        return crop_and_flip(self._source(index), self._source_spec, self.augment, size, self.files.where(index))

    def sample(self, index: int, step: int) -> dict[str, Any]:
        if self.augment:
            pixels = distort(self.crop(index, step), self.spec, self.augment)
        else:
            pixels = for_scoring(read_input(self._source(index), self._source_spec, self.files.where(index)), self.spec)
        return {"image": pixels, "label": self.label(index)}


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
