"""A set of samples, and which of them each rank takes at each step. Randomness is a function of position."""

import math
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler, default_collate

from lightning_recipes.base.errors import RecipeError

PADDING = -1
"""The index of a stand-in sample, which keeps a rank in step with the others and is never scored."""

_ORDER, _STEP = 0, 1
Batch = dict[str, Any]
"""A task's own tensors, with `index` (each sample's position in its set) and `set` (the set's name)."""


class BatchIndices(NamedTuple):
    """One rank's part of a batch."""

    indices: np.ndarray
    seeds: np.ndarray | None = None
    """One per sample, for its augmentation. Scoring has none."""
    step: int = 0
    """The optimizer step that the batch is for."""


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators. `torch.manual_seed` visits every GPU, which is too slow for each step."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type in ("cuda", "mps"):
        torch.get_device_module(device).manual_seed(seed)


def step_seed(seed: int, step: int, part: int, rank: int) -> int:
    """The seed of the draws inside one pass of a step: dropout, mixing and the like."""
    return int(np.random.SeedSequence([seed, _STEP, step, part, rank]).generate_state(1)[0])


def hashed_draws(seeds: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` rows of uniform numbers in [0, 1), with a column that depends on each seed alone: SplitMix64."""
    state = seeds.astype(np.uint64) + np.arange(1, count + 1, dtype=np.uint64)[:, None] * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> shift) * np.uint64(factor)
    return ((state ^ state >> 31) >> 11) / 2**53


class _BatchSampler(DistributedSampler):
    """Yields whole batches. It is a DistributedSampler only so that Lightning does not wrap it in another."""

    def __init__(self, rank: int, world_size: int) -> None:
        super().__init__([], num_replicas=world_size, rank=rank)  # type: ignore[arg-type]


class TrainBatchSampler(_BatchSampler):
    """Cuts each epoch's order into global batches, and each of those by accumulation pass and by rank."""

    def __init__(
        self,
        order: Callable[[np.random.Generator], np.ndarray],
        *,
        steps: int,
        batch_size: int,
        seed: int,
        micro_batches: int = 1,
        rank: int = 0,
        world_size: int = 1,
        position: Callable[[], tuple[int, int]] | None = None,
        overfit: bool = False,
    ) -> None:
        """`position` gives the next step and the steps in an epoch, which a Trainer may have limited.

        With `overfit`, every epoch repeats the first one's batches.
        """
        super().__init__(rank, world_size)
        self.order, self.steps, self.batch_size, self.seed = order, steps, batch_size, seed
        self.micro_batches, self.position, self.overfit = micro_batches, position, overfit

    def __len__(self) -> int:
        return self.steps * self.micro_batches

    def __iter__(self) -> Iterator[BatchIndices]:
        # Not `set_epoch`: on a resume, Lightning starts the workers before it calls that.
        step, per_epoch = self.position() if self.position else (self.epoch * self.steps, self.steps)
        epoch, first = divmod(step, per_epoch)
        generator = np.random.default_rng([self.seed, _ORDER, 0 if self.overfit else epoch])
        shape = (self.steps, self.micro_batches, self.num_replicas, -1)
        # A data set smaller than one batch is repeated to fill it.
        indices = np.resize(self.order(generator), self.steps * self.batch_size).reshape(shape)
        seeds = generator.integers(2**32, size=indices.size).reshape(shape)
        for batch in range(first, per_epoch):
            for part in range(self.micro_batches):
                mine = (batch, part, self.rank)
                yield BatchIndices(indices[mine], seeds[mine], epoch * per_epoch + batch)


class ScoreBatchSampler(_BatchSampler):
    """Each sample once. All ranks get as many batches as each other, of padding where need be."""

    def __init__(self, count: int, *, batch_size: int, rank: int = 0, world_size: int = 1) -> None:
        """`batch_size` is per rank."""
        super().__init__(rank, world_size)
        self.count, self.stride = count, batch_size * world_size

    def __len__(self) -> int:
        return math.ceil(self.count / self.stride)

    def __iter__(self) -> Iterator[BatchIndices]:
        for start in range(0, self.count, self.stride):
            mine = np.arange(start + self.rank, min(start + self.stride, self.count), self.num_replicas)
            yield BatchIndices(mine if len(mine) else np.array([PADDING]))


def limited(batches: int, limit: float | None) -> int:
    """How many are left under a `trainer.limit_*_batches`, which is a count or a share."""
    return min(batches, max(1, int(batches * limit)) if isinstance(limit, float) else limit or batches)


class Seeded:
    """Gives a module or a DataModule its `seed`."""

    _seed: int | None

    @property
    def seed(self) -> int:
        """The one that was given, or else that of Lightning's `seed_everything`, or else 0."""
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self._seed is None else self._seed

    @seed.setter
    def seed(self, value: int) -> None:
        self._seed = value


def per_device_batch(batch_size: int, devices: int, micro_batches: int) -> int:
    parts = devices * micro_batches
    if batch_size % parts:
        near = sorted({max(1, batch_size // parts) * parts, math.ceil(batch_size / parts) * parts})
        raise RecipeError(
            f"data.batch_size={batch_size} cannot be divided among {devices} device(s) × {micro_batches} accumulation "
            f"pass(es). Use a multiple of {parts}, such as {' or '.join(map(str, near))}."
        )
    return batch_size // parts


class Samples(Dataset, ABC):
    """A named set of samples, fetched a batch at a time."""

    def __init__(self, name: str) -> None:
        """`name` is `train`, `val` or `test`, with `/SET` after it where a split has several."""
        self.name = name
        self.total_steps = 0
        """The length of the run that trains on these samples, or 0 where it is not known."""
        self.steps_per_epoch = 1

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
    """Unpacks one of our batches, or the pair that other loaders give."""
    images, labels = (batch["image"], batch["label"]) if isinstance(batch, Mapping) else batch
    return images, labels.to(torch.int64)


def is_padding(batch: Any) -> bool:
    """Whether this is the stand-in that a rank gets when a set has no samples left for it."""
    return isinstance(batch, Mapping) and "set" in batch and bool(batch["index"][0] == PADDING)
