"""The model that `export`, `protect` or `faults` is given, with its data."""

import copy
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.workers import in_workers, loader_workers
from lightning_recipes.classification.samples import ClassSamples
from lightning_recipes.data.formats.finding import is_pattern
from lightning_recipes.data.sampling import BatchIndices
from lightning_recipes.engine.opening import Model, Source
from lightning_recipes.engine.process import translate_errors
from lightning_recipes.schema.section import DEMO_PREFIX

if TYPE_CHECKING:
    from lightning_recipes.core.data import TaskDataModule

_CALIBRATION_BATCH = 16


class OpenedModel:
    """A network in eval mode, on one device. Its data is read when it is first needed."""

    def __init__(self, source: Source, names_data: bool, device: torch.device) -> None:
        """`names_data` tells whether the command named the data, which a run otherwise brings with it."""
        self.source, self.names_data, self.device, self.model = source, names_data, device, Model(source)
        if self.model.checkpoint and self.model.checkpoint.network:
            raise RecipeError(f"{source.file} is an export already. Give the run or the checkpoint that it came from.")
        self.task, self.config, self.spec = self.model.task, self.model.task.config, self.model.spec
        self.facts: Any = self.model.facts or self.task.facts_without_data()
        # With no Trainer, the DataModule cannot tell that it feeds a GPU.
        self.workers = loader_workers(self.config.data.workers, device.type)
        # Building a network draws random weights, which must not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            self.network = self.model.network(self.facts).to(device).eval()

    @cached_property
    def data(self) -> "TaskDataModule | None":
        """The training and the validation split, or the one of them that there is."""
        root, val_root = self.config.data.root, self.config.data.val_root
        if root and not (root.startswith(DEMO_PREFIX) or Path(root).exists() or is_pattern(Path(root))):
            if self.names_data or not self.source.file:
                raise RecipeError(f"data.root={root} does not exist.")
            say(f"The run's data is no longer in {root}. To use it, name its place with data.root=DIR.")
            root = None
        if not root:
            return self.task.data(self.spec, ["val"], self.facts) if val_root else None
        try:
            data = self.task.data(self.spec, ["train", "val"], self.facts)
        except RecipeError as error:
            refusal = error
        else:
            # Other data, or a run that held nothing out, is cut anew, and may hold images that the run trained on.
            scored: list[Any] = data.scored_sets["val"] if self.source.file else []
            for samples in scored:
                if files := getattr(samples, "files", None):
                    self.facts.split.trained.warn_of(samples.name, files)
            return data
        for split in ["val"] if val_root else ["train", "val"]:
            with suppress(RecipeError):
                data = self.task.data(self.spec, [split], self.facts)
                say(f"Only the {split} set is used: {refusal}")
                return data
        raise refusal

    @property
    def can_score(self) -> bool:
        return bool(self.config.trainer.validates and self.data and self.data.scored_sets["val"])

    def training_images(self, count: int) -> list[Tensor]:
        """A seeded choice, in batches. A classifier's are seen as validation would see them."""
        if not (count and self.data and self.data.train_set):
            return []
        samples: Any = copy.copy(self.data.train_set)
        if isinstance(samples, ClassSamples):
            samples.augment = None
        generator = np.random.default_rng(self.config.seed)
        chosen = generator.permutation(len(samples))[:count]
        parts = np.split(chosen, range(_CALIBRATION_BATCH, len(chosen), _CALIBRATION_BATCH))
        draws = [BatchIndices(part, generator.integers(2**32, size=len(part))) for part in parts]
        batches = in_workers(samples.__getitem__, draws, min(self.workers, len(draws) - 1))
        with translate_errors(), torch.random.fork_rng(devices=[]):
            return [batch["image"].to(self.device, copy=True) for batch in batches]
