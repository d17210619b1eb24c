"""The base of every task's data: samples, batches and the DataModule that deals them to ranks."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_recipes.base import internals
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.workers import loader_workers, unchanged, worker_options
from lightning_recipes.core.facts import Facts
from lightning_recipes.core.saving.hyperparameters import constructor_arguments, plain_arguments
from lightning_recipes.data.samples import Batch, Samples
from lightning_recipes.data.sampling import ScoreDraws, TrainDraws, chosen_seed, limited, per_device_batch
from lightning_recipes.schema.data import DataConfig


class TaskDataModule(pl.LightningDataModule):
    """Deals a task's samples to ranks. A subclass indexes its data in its constructor, so that it fails early.

    It sets `facts`, `train_set` and `scored_sets`. The object is sent to the other ranks by pickling.
    """

    def __init__(self, config: DataConfig, seed: int | None = None) -> None:
        """`seed` sets the order of the samples and their augmentation. By default that of `seed_everything`, or 0."""
        super().__init__()
        given = {name: value for name, value in constructor_arguments(self).items() if name != "saved_split"}
        # Loggers would refuse a name that the module has too. A saved split is in the checkpoint's facts already.
        self.save_hyperparameters(plain_arguments(given), logger=False)
        self.config, self._seed = config, seed
        self._given_batch_size = self.hparams.get("batch_size")
        self.facts = Facts()
        self.train_set: Samples | None = None
        self.scored_sets: dict[str, list[Samples]] = {"val": [], "test": []}
        self.groups: dict[str, np.ndarray] = {}
        """By set, a hash of each image's group, where `data.group_by` gives them."""

    @property
    def seed(self) -> int:
        return chosen_seed(self._seed)

    @seed.setter
    def seed(self, value: int) -> None:
        self._seed = value

    def add_scored(self, samples: Samples) -> None:
        self.scored_sets[samples.name.partition("/")[0]].append(samples)

    def summary(self) -> str:
        """A line on the data, for the opening of a run."""
        sets = [self.train_set, *self.scored_sets["val"], *self.scored_sets["test"]]
        return ", ".join(f"{len(samples):,} {samples.name}" for samples in sets if samples) + " images"

    def state_dict(self) -> dict[str, Any]:
        """Holds the facts, unless the module is one of ours and saves them in its description."""
        is_described = self.trainer and getattr(self.trainer.lightning_module, "task_name", None)
        return {} if is_described else {"facts": self.facts.model_dump(mode="json")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.warn_if_changed(Facts.model_validate(state_dict.get("facts", {})))

    def warn_if_changed(self, saved: Facts) -> None:
        """Warns if this is not the data, or not the split, that a checkpoint with these facts was trained on."""

    def epoch_size(self) -> int:
        """The length of `epoch_order`."""
        return len(self.train_set or ())

    def epoch_order(self, generator: np.random.Generator) -> np.ndarray:
        """One epoch's sample indices. Each run of `batch_size` of them is a global batch."""
        return generator.permutation(self.epoch_size())

    def steps_per_epoch(self) -> int:
        """Whole batches only, so that shapes never change. Each epoch leaves out a different remainder."""
        return max(1, self.epoch_size() // self.config.batch_size)

    def score_batch_size(self) -> int:
        """Per device. Scoring needs less memory than training, so that size fits; the cap is for a run
        that is evaluated on fewer devices than it trained on.
        """
        _, world_size = self._place()
        return min(256, max(1, self.config.batch_size // (world_size * self._passes())))

    def workers(self) -> int:
        place = (self.trainer.num_devices, self.trainer.num_nodes) if self.trainer else (1, 1)
        return loader_workers(self.config.workers, self._device().type, *place)

    def loader(self, samples: Samples, draws: TrainDraws | ScoreDraws) -> Iterable[Batch]:
        return DataLoader(samples, **self.loader_options(draws))

    def loader_options(self, draws: TrainDraws | ScoreDraws) -> dict[str, Any]:
        workers = min(self.workers(), len(draws))
        return {
            "batch_size": None,
            "sampler": draws,
            "collate_fn": unchanged,
            **worker_options(workers),
            "persistent_workers": workers > 0,
            "pin_memory": self._device().type == "cuda",
            "generator": torch.Generator(),
        }

    def train_dataloader(self) -> Iterable[Batch]:
        if self.train_set is None:
            raise RecipeError("This DataModule was built without its training split.")
        if (tuned := self.hparams.get("batch_size")) and tuned != self._given_batch_size:  # By a Tuner.
            self.config.batch_size = self._given_batch_size = tuned
        rank, world_size = self._place()
        overfit = bool(getattr(self.trainer, "overfit_batches", 0))
        per_device_batch(self.config.batch_size, world_size, self._passes())
        if trainer := self.trainer:
            in_epochs = max(0, trainer.max_epochs or 0) * self._position(self._passes())[1]
            self.train_set.total_steps = trainer.max_steps if trainer.max_steps > 0 else in_epochs
        draws = TrainDraws(
            self.epoch_order,
            steps=self.steps_per_epoch(),
            batch_size=self.config.batch_size,
            seed=self.seed,
            passes=self._passes(),
            rank=rank,
            world_size=world_size,
            position=partial(self._position, self._passes()) if self.trainer else None,
            overfit=overfit,
        )
        loader = self.loader(self.train_set, draws)
        return _Opaque(loader) if overfit else loader

    def val_dataloader(self) -> list[Iterable[Batch]]:
        return self._scored_loaders("val")

    def test_dataloader(self) -> list[Iterable[Batch]]:
        if not self.scored_sets["test"]:
            raise RecipeError('This DataModule was built without a test set. Add "test" to its `splits`.')
        return self._scored_loaders("test")

    def predict_dataloader(self) -> list[Iterable[Batch]]:
        """The test set where one was read, and otherwise the validation set."""
        return self._scored_loaders("test" if self.scored_sets["test"] else "val")

    def _scored_loaders(self, split: str) -> list[Iterable[Batch]]:
        rank, world_size = self._place()
        size = self.score_batch_size()
        loaders = [
            self.loader(samples, ScoreDraws(len(samples), batch_size=size, rank=rank, world_size=world_size))
            for samples in self.scored_sets[split]
        ]
        rebuilds = any(getattr(self.trainer, name, False) for name in ("predicting", "overfit_batches"))
        return [_Opaque(loader) if rebuilds else loader for loader in loaders]

    def _place(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _passes(self) -> int:
        return self.trainer.accumulate_grad_batches if self.trainer else 1

    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _position(self, passes: int) -> tuple[int, int]:
        """The next step, and the steps in an epoch under the Trainer's limit."""
        assert self.trainer is not None
        batches = limited(self.steps_per_epoch() * passes, self.trainer.limit_train_batches)
        return internals.next_step(self.trainer), math.ceil(batches / passes)


class _Opaque:
    """A loader whose sampler Lightning cannot see. It would replace it under `overfit_batches` and in `predict`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)
