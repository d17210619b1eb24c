"""The DataModules that tasks build on: for any samples, for a data set with splits, and for a folder of images."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from typing_extensions import Self

from lightning_recipes.base import internals, ranks
from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.workers import loader_workers, unchanged, worker_options
from lightning_recipes.core.facts import Facts
from lightning_recipes.core.saving import constructor_arguments, peek, plain_arguments
from lightning_recipes.data.demos import Writers, resolve_demo
from lightning_recipes.data.findings import Findings
from lightning_recipes.data.listing import FileList, existing_folder, image_files, split_named, subfolders
from lightning_recipes.data.sampling import (
    Batch,
    Samples,
    ScoreBatchSampler,
    Seeded,
    TrainBatchSampler,
    is_padding,
    limited,
    per_device_batch,
)
from lightning_recipes.data.scanning import content_hashes, digest
from lightning_recipes.data.splits.groups import group_hashes
from lightning_recipes.data.splits.reader import Splits
from lightning_recipes.data.splits.saved import READ_LIMIT, SavedSplit, TrainedOn
from lightning_recipes.data.table import SampleTable, Sets
from lightning_recipes.networks.features import Forward, concatenate, extract_features
from lightning_recipes.schema.data import DataConfig
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.trust import remember, require_trust


class TaskDataModule(Seeded, pl.LightningDataModule):
    """Deals a task's samples to ranks. A subclass indexes its data in its constructor, so that it fails early.

    It sets `facts`, `train_set` and `scored_sets`. The object is sent to the other ranks by pickling.
    """

    def __init__(self, config: DataConfig, seed: int | None = None) -> None:
        """`seed` sets the order of the samples and their augmentation. By default that of `seed_everything`, or 0."""
        super().__init__()
        given = {name: value for name, value in constructor_arguments(self).items() if name != "saved_split"}
        # `save_hyperparameters` compares each argument with `==`, which a DataFrame refuses. A saved split is in the
        # checkpoint's facts already.
        self.hparams.update(plain_arguments(given))
        self.config, self._seed = config, seed
        self._given_batch_size = self.hparams.get("batch_size")
        self.facts = Facts()
        self.train_set: Samples | None = None
        self.scored_sets: dict[str, list[Samples]] = {"val": [], "test": []}
        self.groups: dict[str, np.ndarray] = {}
        """A hash of each image's group, by set, where `data.group_by` gives groups."""

    def add_scored(self, samples: Samples) -> None:
        self.scored_sets[samples.name.partition("/")[0]].append(samples)

    def summary(self) -> str:
        """Returns a line on the data, for the opening of a run."""
        sets = [self.train_set, *self.scored_sets["val"], *self.scored_sets["test"]]
        return ", ".join(f"{len(samples):,} {samples.name}" for samples in sets if samples) + " images"

    def state_dict(self) -> dict[str, Any]:
        """Holds the facts, unless the module is one of ours and saves them in its description."""
        remember(self.hparams)
        is_described = self.trainer and getattr(self.trainer.lightning_module, "task_name", None)
        return {} if is_described else {"facts": self.facts.model_dump(mode="json")}

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, trust: bool = False, **kwargs: Any) -> Self:
        """Loads as Lightning does. A checkpoint that names code which you have not trained with needs `trust=True`."""
        content, path = peek(checkpoint_path, kwargs.get("weights_only") is not False)
        saved = content.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
        require_trust({key: value for key, value in saved.items() if key not in kwargs}, path, trust)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.warn_if_changed(Facts.model_validate(state_dict.get("facts", {})))

    def warn_if_changed(self, saved: Facts) -> None:
        """Warns if this is not the data, or not the split, that a checkpoint with these facts was trained on."""

    def epoch_size(self) -> int:
        """Returns the length of `epoch_order`."""
        return len(self.train_set or ())

    def epoch_order(self, generator: np.random.Generator) -> np.ndarray:
        """Returns one epoch's sample indices. Each run of `batch_size` of them is a global batch."""
        return generator.permutation(self.epoch_size())

    def steps_per_epoch(self) -> int:
        """Counts whole batches only, so that shapes never change. Each epoch leaves out a different remainder."""
        return max(1, self.epoch_size() // self.config.batch_size)

    def score_batch_size(self) -> int:
        """Returns the batch size on one device.

        Scoring needs less memory than training, so that size fits; the cap is for a run that is evaluated on fewer
        devices than it trained on.
        """
        _, world_size = self._rank_and_world_size()
        return min(256, max(1, self.config.batch_size // (world_size * self._micro_batches())))

    def workers(self) -> int:
        place = (self.trainer.num_devices, self.trainer.num_nodes) if self.trainer else (1, 1)
        return loader_workers(self.config.workers, self._device().type, *place)

    def loader(self, samples: Samples, draws: TrainBatchSampler | ScoreBatchSampler) -> Iterable[Batch]:
        return DataLoader(samples, **self.loader_options(draws))

    def loader_options(self, draws: TrainBatchSampler | ScoreBatchSampler) -> dict[str, Any]:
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
        rank, world_size = self._rank_and_world_size()
        overfit = bool(getattr(self.trainer, "overfit_batches", 0))
        per_device_batch(self.config.batch_size, world_size, self._micro_batches())
        self.train_set.steps_per_epoch = self.steps_per_epoch()
        if trainer := self.trainer:
            self.train_set.steps_per_epoch = self._position(self._micro_batches())[1]
            in_epochs = max(0, trainer.max_epochs or 0) * self.train_set.steps_per_epoch
            self.train_set.total_steps = trainer.max_steps if trainer.max_steps > 0 else in_epochs
        draws = TrainBatchSampler(
            self.epoch_order,
            steps=self.steps_per_epoch(),
            batch_size=self.config.batch_size,
            seed=self.seed,
            micro_batches=self._micro_batches(),
            rank=rank,
            world_size=world_size,
            position=partial(self._position, self._micro_batches()) if self.trainer else None,
            overfit=overfit,
        )
        loader = self.loader(self.train_set, draws)
        return _HiddenSampler(loader) if overfit else loader

    def val_dataloader(self) -> list[Iterable[Batch]]:
        return self._scored_loaders("val")

    def test_dataloader(self) -> list[Iterable[Batch]]:
        if not self.scored_sets["test"]:
            raise RecipeError('This DataModule was built without a test set. Add "test" to its `splits`.')
        return self._scored_loaders("test")

    def predict_dataloader(self) -> list[Iterable[Batch]]:
        """Returns the test set where one was read, and otherwise the validation set."""
        return self._scored_loaders("test" if self.scored_sets["test"] else "val")

    def features_of(self, samples: Samples, compute: Forward, keep: Sequence[str] = ()) -> dict[str, torch.Tensor]:
        """Returns the `features` that `compute` gives for a whole set's images, and their `keep`, in the set's order.

        Every rank calls it and does a part of the work.
        """
        sampler, device = self._score_sampler(samples), self._device()
        batches = filterfalse(is_padding, self.loader(samples, sampler))
        own = extract_features(lambda images: compute(images.to(device)), batches, len(sampler), ["index", *keep])
        found = concatenate(ranks.gather(own))
        order = found.pop("index").argsort()
        return {key: values[order] for key, values in found.items()}

    def _score_sampler(self, samples: Samples) -> ScoreBatchSampler:
        rank, world_size = self._rank_and_world_size()
        return ScoreBatchSampler(len(samples), batch_size=self.score_batch_size(), rank=rank, world_size=world_size)

    def _scored_loaders(self, split: str) -> list[Iterable[Batch]]:
        loaders = [self.loader(samples, self._score_sampler(samples)) for samples in self.scored_sets[split]]
        rebuilds = any(getattr(self.trainer, name, False) for name in ("predicting", "overfit_batches"))
        return [_HiddenSampler(loader) if rebuilds else loader for loader in loaders]

    def _rank_and_world_size(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _micro_batches(self) -> int:
        return self.trainer.accumulate_grad_batches if self.trainer else 1

    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _position(self, micro_batches: int) -> tuple[int, int]:
        """Returns the next step, and the steps in an epoch under the Trainer's limit."""
        assert self.trainer is not None
        batches = limited(self.steps_per_epoch() * micro_batches, self.trainer.limit_train_batches)
        return internals.next_step(self.trainer), math.ceil(batches / micro_batches)


class _HiddenSampler:
    """A loader whose sampler Lightning cannot see. It would replace it under `overfit_batches` and in `predict`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)


class SplitDataModule(TaskDataModule):
    """The DataModule of a data set on disk, which reads its splits, checks them and saves how it was divided.

    A task supplies `config_type`, `demos` and `samples`. Its constructor reads the sets and calls `add_sets`.
    """

    config_type: ClassVar[type[DataConfig]] = DataConfig
    demos: ClassVar[Writers] = {}
    """The functions that write each `data.root=demo:NAME`."""
    labels_summary: str | None = None
    """The first classes or identities, and where they came from. A run prints it as it starts."""

    @classmethod
    def checked_config(cls, values: Mapping[str, Any]) -> Any:
        """Returns the task's `data` keys, with a demo set's folder in place of its name."""
        config = checked(cls.config_type, values, "data.")
        config.root = resolve_demo(config.root, cls.demos)
        return config

    @abstractmethod
    def samples(self, name: str, found: SampleTable) -> Samples:
        """Returns one set as the loader takes it. The set named `train` is augmented."""

    @abstractmethod
    def _reopened(self, **keys: Any) -> TaskDataModule:
        """Reads the same data again, with other `splits` and `saved_split`."""

    def test_dataloader(self) -> list[Iterable[Batch]]:
        """Reads the test set now, if it was not among the `splits`."""
        if not self.scored_sets["test"]:
            other = self._reopened(
                splits=["test"], saved_split=self.facts.split if self.train_set else self._saved_split
            )
            self.scored_sets["test"], self.groups = other.scored_sets["test"], self.groups | other.groups
        return super().test_dataloader()

    def targets(self, train: SampleTable) -> Any:
        """Returns a number for each training image's target, by which a resumed run notices changed labels."""
        return np.zeros(0)

    def add_sets(self, source: Splits, sets: Mapping[str, SampleTable]) -> None:
        """Makes the samples of each set, and notes in `facts` how the data was divided."""
        self.origin = source.origin()
        """The end of the summary, which says where the sets came from if the data does not have them."""
        self.labels_summary = source.labels_summary
        self._found, self._saved_split = dict(sets), source.saved
        for name, found in sets.items():
            if found.kind and found.groups is not None:
                self.groups[name] = group_hashes(found.groups, found.images)
            if name != "train":
                self.add_scored(self.samples(name, found))
                continue
            self.train_set = self.samples(name, found)
            self.facts.split = source.record(found)
            self.facts.fingerprint = self.facts.split.fingerprint(found.images, self.targets(found), source.saved)
            self.facts.source_fingerprint = _source_fingerprint(source, sets)

    def _fingerprint_against(self, then: SavedSplit) -> str:
        """Returns the fingerprint that this data would have in a run that was resumed with the split `then`."""
        train, version, resumed = self._found["train"], then.trained.hash_version, copy(self)
        if version != self.facts.split.trained.hash_version:
            resumed.facts = self.facts.model_copy(
                update={"split": SavedSplit(trained=TrainedOn.of(train.images, version))}
            )
        return resumed.facts.split.fingerprint(train.images, resumed.targets(train), then)

    def warn_if_changed(self, saved: Facts) -> None:
        then, is_fitting = saved.split, self.trainer and self.trainer.state.fn == "fit" and "train" in self._found
        is_compared = then == self._saved_split  # Reading the sets has warned of what it could.
        if is_fitting and saved.fingerprint:
            if saved.fingerprint != (self.facts.fingerprint if is_compared else self._fingerprint_against(then)):
                warn(
                    "The training data is not what the checkpoint was trained on. To hold out the same images as "
                    "then, give the DataModule the earlier one's facts.split as saved_split."
                )
            elif is_compared or saved.source_fingerprint in ("", self.facts.source_fingerprint):
                return
            else:
                warn("The validation data is not what the checkpoint was scored on, so earlier scores do not compare.")
        for name in (name for name in self._found if name != "train" and not is_compared):
            then.trained.warn_of(name, self._found[name].images)

    def summary(self) -> str:
        return super().summary() + self.origin


def _source_fingerprint(source: Splits, sets: Mapping[str, SampleTable]) -> str:
    """Digests the names and labels of the data's own training and validation sets, and all else that moves a cut."""
    uncut, parts = source.uncut, []
    assert uncut is not None
    for found in [uncut, *(sets[name] for name in sets if name.startswith("val") and name not in source.held)]:
        parts.append(found.images.fingerprint(*[found.labels] if found.kind else []))
    if source.held and len(uncut.images) <= READ_LIMIT:
        parts.append(uncut.images.fingerprint(content_hashes(uncut.images, version=1)))
        if uncut.groups is not None:
            parts.append(uncut.images.fingerprint(group_hashes(uncut.groups, uncut.images)))
    return f"{digest(' '.join(parts).encode()):016x}"


class _FolderSplits(Splits):
    val_share, most_val_images = 0.2, 10_000

    def find(self, root: Path, key: str, findings: Findings) -> Sets:
        folders = {
            split: root / name for name in subfolders(existing_folder(root, key)) if (split := split_named(name))
        }
        return {split: partial(_images_under, folder) for split, folder in (folders or {"train": root}).items()}


def _images_under(folder: Path) -> SampleTable:
    if not (files := FileList(folder, image_files(folder))):
        raise RecipeError(f"{folder} holds no images.")
    return SampleTable.unlabelled(files)


class ImageDataModule(SplitDataModule):
    """Reads the images under `data.root`, in `train`, `val` and `test` folders or with no splits, for a user's task.

    It honours `val_root`, `test_root` and the keys that cut splits, groups and folds, and a run saves its split.

    Args:
        config: The recipe's `data` section.
        samples: Makes a set's `Samples` from its name and its files.
        splits: The splits to read, as `Task.data` is given them.
        saved_split: What `Task.saved_split` returns.
        seed: Sets the order of the samples and their augmentation.
    """

    def __init__(
        self,
        config: DataConfig,
        samples: Callable[[str, FileList], Samples],
        splits: Collection[str] = ("train", "val"),
        saved_split: SavedSplit | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(config, seed)
        source = _FolderSplits(config, saved_split)
        sets = source.read(splits)
        source.findings.raise_or_warn()
        self._samples = {name: samples(name, cast(FileList, found.images)) for name, found in sets.items()}
        self._make_samples = samples
        self.add_sets(source, sets)

    def _reopened(self, **keys: Any) -> "ImageDataModule":
        return ImageDataModule(self.config, self._make_samples, **keys)

    def samples(self, name: str, found: SampleTable) -> Samples:
        return self._samples[name]
