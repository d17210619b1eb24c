"""A set of samples, and the batches that are made of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from lightning_recipes.data.sampling import PADDING, BatchIndices, seed_generators

Batch = dict[str, Any]
"""A task's own tensors, with `index` (each sample's position in its set) and `set` (the set's name)."""


class Samples(Dataset, ABC):
    """A named set of samples, fetched a batch at a time."""

    def __init__(self, name: str) -> None:
        """`name` is `train`, `val` or `test`, with `/SET` after it where a split has several."""
        self.name = name
        self.total_steps = 0
        """The length of the run that trains on these samples, or 0 where it is not known."""

    def progress(self, step: int) -> float:
        """The share of the run that is done before a step. Without a length, all of it."""
        return step / self.total_steps if self.total_steps else 1.0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample(self, index: int, step: int) -> dict[str, Any]:
        """One sample, with images as integer C×H×W tensors. The global generators are seeded for it."""

    def __getitem__(self, draw: BatchIndices) -> Batch:
        samples = []
        for position, index in enumerate(draw.indices.tolist()):
            if draw.seeds is not None:
                seed_generators(int(draw.seeds[position]))
            samples.append(self.sample(0 if index == PADDING else index, draw.step))
        batch = {key: _stack([sample[key] for sample in samples]) for key in samples[0]}
        return {**batch, "index": torch.tensor(draw.indices), "set": self.name}


def _stack(values: list[Any]) -> Any:
    if isinstance(values[0], Tensor) and values[0].ndim == 3:
        # Decoders write channels last and networks read it fastest, so the pixels are never transposed.
        return default_collate([image.permute(1, 2, 0) for image in values]).permute(0, 3, 1, 2)
    return default_collate(values)


def images_and_labels(batch: Any) -> tuple[Tensor, Tensor]:
    """From one of our batches, or from the pair that other loaders give."""
    images, labels = (batch["image"], batch["label"]) if isinstance(batch, Mapping) else batch
    return images, labels.to(torch.int64)


def is_padding(batch: Any) -> bool:
    """Whether this is the stand-in that a rank gets when a set has no samples left for it."""
    return isinstance(batch, Mapping) and "set" in batch and bool(batch["index"][0] == PADDING)
