"""Passing a run's images through its best weights, to make their `References`."""

import math
from copy import copy

import numpy as np
import torch
from torch import Tensor

from lightning_recipes.base.console import progress, say
from lightning_recipes.base.workers import in_workers
from lightning_recipes.classification.confidence.references import References
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.classification.module import ClassificationModule
from lightning_recipes.classification.samples import ClassSamples
from lightning_recipes.data.sampling import BatchIndices

_MOST_HELD_OUT = 1000


def collect_references(
    module: ClassificationModule, data: ClassificationDataModule, count: int, may_select: bool
) -> References:
    """Of up to `count` training images. The usual distances are the validation images', if those may select."""
    assert data.train_set is not None
    generator, plain = np.random.default_rng(data.seed), copy(data.train_set)
    plain.augment = None
    training = _features(module, data, plain, _in_turns(plain.strata, generator)[:count])
    held_out = None
    for samples in data.scored_sets["val"][:may_select]:
        assert isinstance(samples, ClassSamples)
        held_out = _features(module, data, samples, generator.permutation(len(samples))[:_MOST_HELD_OUT])
    say(f"best.ckpt keeps the features of {len(training):,} training images, to know unfamiliar ones by.")
    return References.of(training, held_out)


def _in_turns(strata: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A random order in which the classes take turns, so that a rare one does not become unfamiliar."""
    order, sizes = np.lexsort((generator.random(len(strata)), strata)), np.bincount(strata)
    turns = np.arange(len(order)) - (sizes.cumsum() - sizes)[strata[order]]
    return order[turns.argsort(kind="stable")]


def _features(
    module: ClassificationModule, data: ClassificationDataModule, samples: ClassSamples, chosen: np.ndarray
) -> Tensor:
    draws = [
        BatchIndices(part) for part in np.array_split(np.sort(chosen), math.ceil(len(chosen) / data.score_batch_size()))
    ]
    batches = in_workers(samples.__getitem__, draws, min(data.workers(), len(draws) - 1))
    shown = progress(batches, desc="References", total=len(draws), leave=False, delay=2)
    return torch.cat([module.features(batch["image"].to(module.device)).cpu() for batch in shown])
