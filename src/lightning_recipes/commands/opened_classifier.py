"""The classifier that `protect` or `faults` is given, with its data."""

import errno
import math
import shutil
import tempfile
from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_recipes.base.console import progress, say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import cache_folder
from lightning_recipes.base.precision import full_precision
from lightning_recipes.classification.networks import all_logits
from lightning_recipes.classification.task import Classification
from lightning_recipes.data.sampling import limited
from lightning_recipes.engine.distributed.hardware import choose_hardware
from lightning_recipes.engine.opened_model import OpenedModel
from lightning_recipes.engine.opening import Source
from lightning_recipes.engine.process import translate_errors
from lightning_recipes.int8 import arithmetic, calibration, layers
from lightning_recipes.networks.probing import choose_memory_format
from lightning_recipes.schema.tasks import find_task

_IN_MEMORY_BYTES = 2**31


class OpenedClassifier(OpenedModel):
    """A float or a stored network."""

    def __init__(self, source: Source, names_data: bool) -> None:
        if not issubclass(find_task(source.config.task), Classification):
            raise RecipeError(
                f"Only classifiers can be protected, and this is a model of the task {source.config.task}."
            )
        if getattr(source.config.data, "multi_label", False):
            raise RecipeError("Only a model with one label an image can be protected. Use `export precision=int8`.")
        super().__init__(source, names_data, choose_hardware(source.config.trainer).first_device)
        layers.weighted_layers(self.network)
        if broken := [key for key, tensor in self.network.state_dict().items() if not tensor.isfinite().all()]:
            raise RecipeError(f"The network holds values that are not finite, first in {broken[0]}.")
        self.normalize = choose_memory_format(self.network, self.spec)

    def constrained(self, images: int, limits: arithmetic.Limits = arithmetic.block_limits) -> nn.Module:
        """The stored network that meets the constraint. What is not trained so is fitted, on so many images."""
        network, stored = self.network, layers.layers_of_type(self.network, layers.Stored)
        if not stored or any(arithmetic.count_large(layer.integers) for layer in stored):
            say("Fitting each channel's scale to the constraint")
            network = calibration.fitted(network, limits)
        elif layers.rounds_activations(network):
            return network
        else:
            network = layers.stored_copy(network)
        calibration.calibrate(network, self.network, self.normalize, self.training_images(images))
        return network

    @cached_property
    def _validation(self) -> tuple[Tensor, list[Tensor]]:
        """The first validation set's pixels, decoded once, and each batch's labels."""
        assert self.data is not None
        self.data.config = self.data.config.model_copy(update={"workers": self.workers})
        loader: Any = self.data.val_dataloader()[0]
        count = limited(len(loader), self.config.trainer.limit_val_batches)
        _, channels, *sides = self.spec.example().shape
        most = min(count * self.data.score_batch_size(), len(self.data.scored_sets["val"][0]))
        pixels, labels, filled = _pixel_store((most, *sides, channels)).permute(0, 3, 1, 2), [], 0
        with translate_errors():
            for batch in _shown(islice(loader, count), "Decoding", count):
                pixels[filled : filled + len(batch["label"])] = batch["image"]
                labels.append(batch["label"].to("cpu", copy=True))
                filled += len(labels[-1])
        return pixels[:filled], labels

    @torch.no_grad()
    def top1(self, network: nn.Module) -> float:
        pixels, labels = self._validation
        batches, hits = zip(pixels.split(list(map(len, labels))), labels, strict=True), 0
        with full_precision(self.device):
            for images, truth in _shown(batches, "Scoring", len(labels)):
                logits = all_logits(network(self.normalize(images.to(self.device))))[0]
                hits += int((logits.argmax(1).cpu() == truth).sum())
        return hits / len(pixels)


def _pixel_store(shape: tuple[int, ...]) -> Tensor:
    """A large one is a mapped file with no name, which the system keeps in memory for as long as there is room."""
    if (size := math.prod(shape)) <= _IN_MEMORY_BYTES:
        return torch.empty(shape, dtype=torch.uint8)
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(folder).free < size:
            raise OSError(errno.ENOSPC, f"They need {size / 1e9:.1f} GB")
        with tempfile.TemporaryFile(dir=folder) as file:
            return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=shape))
    except OSError as error:
        raise RecipeError(
            f"Cannot keep the decoded validation images in {folder}: {error.strerror}. Set LIGHTNING_RECIPES_CACHE "
            "to another folder, or score fewer with trainer.limit_val_batches."
        ) from None


def _shown(batches: Iterable[Any], action: str, count: int | None = None) -> Iterable[Any]:
    return progress(batches, desc=action, total=count, unit="batch", leave=False, delay=2)
