"""The data on which `export`, `protect` and `faults` calibrate a model and score it, with no Trainer."""

import copy
import math
import tempfile
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from lightning_recipes.base.cache import reserve
from lightning_recipes.base.console import progress, say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.precision import full_precision
from lightning_recipes.base.workers import in_workers, loader_workers
from lightning_recipes.classification.config import ClassificationConfig
from lightning_recipes.classification.samples import ClassSamples
from lightning_recipes.classification.views import logits_over_views
from lightning_recipes.data.formats.finding import is_pattern
from lightning_recipes.data.sampling import BatchIndices, limited
from lightning_recipes.engine.models import Model
from lightning_recipes.engine.process import translate_errors
from lightning_recipes.networks.preprocessing import Normalize
from lightning_recipes.networks.probing import choose_memory_format
from lightning_recipes.schema.section import DEMO_PREFIX

if TYPE_CHECKING:
    from lightning_recipes.core.data import TaskDataModule

_CALIBRATION_BATCH = 16
_IN_MEMORY_BYTES = 2**31
_BAR: dict[str, Any] = {"unit": "batch", "leave": False, "delay": 2}


class ModelData:
    """Reads a model's training and validation images when they are first needed."""

    def __init__(self, model: Model, is_named: bool, device: torch.device) -> None:
        """`is_named` tells whether the command named the data, which a run otherwise brings with it."""
        self.model, self.is_named, self.device = model, is_named, device
        # With no Trainer, the DataModule cannot tell that it feeds a GPU.
        self.workers = loader_workers(model.config.data.workers, device.type)

    @cached_property
    def datamodule(self) -> "TaskDataModule | None":
        """It holds the training and the validation split, or the one of them that there is."""
        model, root, val_root = self.model, self.model.config.data.root, self.model.config.data.val_root
        if root and not (root.startswith(DEMO_PREFIX) or Path(root).exists() or is_pattern(Path(root))):
            if self.is_named or not model.checkpoint:
                raise RecipeError(f"data.root={root} does not exist.")
            say(f"The run's data is no longer in {root}. To use it, name its place with data.root=DIR.")
            root = None
        if not root:
            return model.task.data(model.spec, ["val"], model.facts) if val_root else None
        try:
            data = model.task.data(model.spec, ["train", "val"], model.facts)
        except RecipeError as error:
            refusal = error
        else:
            # Other data, or a run that held nothing out, is cut anew, and may hold images that the run trained on.
            scored: list[Any] = data.scored_sets["val"] if model.checkpoint else []
            for samples in scored:
                if files := getattr(samples, "files", None):
                    model.facts.split.trained.warn_of(samples.name, files)
            return data
        for split in ["val"] if val_root else ["train", "val"]:
            with suppress(RecipeError):
                data = model.task.data(model.spec, [split], model.facts)
                say(f"Only the {split} set is used: {refusal}")
                return data
        raise refusal

    @property
    def can_score(self) -> bool:
        return bool(self.model.config.trainer.validates and self.datamodule and self.datamodule.scored_sets["val"])

    def training_images(self, count: int) -> list[Tensor]:
        """Returns a seeded choice, in batches. A classifier's are seen as validation would see them."""
        if not (count and self.datamodule and self.datamodule.train_set):
            return []
        samples: Any = copy.copy(self.datamodule.train_set)
        if isinstance(samples, ClassSamples):
            samples.augment = None
        generator = np.random.default_rng(self.model.config.seed)
        chosen = generator.permutation(len(samples))[:count]
        parts = np.split(chosen, range(_CALIBRATION_BATCH, len(chosen), _CALIBRATION_BATCH))
        draws = [BatchIndices(part, generator.integers(2**32, size=len(part))) for part in parts]
        batches = in_workers(samples.__getitem__, draws, min(self.workers, len(draws) - 1))
        with translate_errors(), torch.random.fork_rng(devices=[]):
            return [batch["image"].to(self.device, copy=True) for batch in batches]

    @cached_property
    def normalize(self) -> Normalize:
        return choose_memory_format(self.model.network, self.model.spec)

    @torch.no_grad()
    def top1(self, network: nn.Module) -> float:
        """Scores a classifier on the first validation set, which is decoded only once for any number of calls."""
        pixels, labels = self._validation
        scoring = cast(ClassificationConfig, self.model.config).scoring
        batches, hits = zip(pixels.split(list(map(len, labels))), labels, strict=True), 0
        with full_precision(self.device):
            for images, truth in progress(batches, desc="Scoring", total=len(labels), **_BAR):
                logits = logits_over_views(network, self.normalize(images.to(self.device)), scoring)
                hits += int((logits.argmax(1).cpu() == truth).sum())
        return hits / len(pixels)

    @cached_property
    def _validation(self) -> tuple[Tensor, list[Tensor]]:
        """The first validation set's pixels, and each batch's labels."""
        data = self.datamodule
        assert data is not None
        data.config = data.config.model_copy(update={"workers": self.workers})
        loader: Any = data.val_dataloader()[0]
        count = limited(len(loader), self.model.config.trainer.limit_val_batches)
        _, channels, *sides = self.model.spec.example().shape
        most = min(count * data.score_batch_size(), len(data.scored_sets["val"][0]))
        pixels, labels, filled = _pixel_store((most, *sides, channels)).permute(0, 3, 1, 2), [], 0
        with translate_errors():
            for batch in progress(islice(loader, count), desc="Decoding", total=count, **_BAR):
                pixels[filled : filled + len(batch["label"])] = batch["image"]
                labels.append(batch["label"].to("cpu", copy=True))
                filled += len(labels[-1])
        return pixels[:filled], labels


def _pixel_store(shape: tuple[int, ...]) -> Tensor:
    """Makes room for pixels. A large store is a mapped file with no name, which stays in memory while it fits."""
    if (size := math.prod(shape)) <= _IN_MEMORY_BYTES:
        return torch.empty(shape, dtype=torch.uint8)
    folder = reserve("scoring", size, "For the length of this command, the validation images are decoded")
    with tempfile.TemporaryFile(dir=folder) as file:
        return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=shape))
