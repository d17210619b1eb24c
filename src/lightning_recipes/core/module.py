"""The base of every task's LightningModule: optimisation, seeding, logging and exact scoring."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_recipes.core import ranks
from lightning_recipes.core.data import Batch
from lightning_recipes.core.optimizers import build_optimizer, parameter_groups
from lightning_recipes.core.precision import full_precision
from lightning_recipes.core.probing import fastest_input
from lightning_recipes.core.sampling import PADDING, seed_generators, step_seed
from lightning_recipes.core.schedules import learning_rate
from lightning_recipes.core.schema import OptimizerConfig, ScheduleConfig
from lightning_recipes.core.section import checked
from lightning_recipes.core.spec import InputSpec

Records = dict[str, Tensor]
"""Tensors with one row per sample."""


class TaskModule(pl.LightningModule, ABC):
    """A task supplies `losses`, `measure` and `summarize`.

    Scores are exact on any number of ranks because no rank averages anything: each sample leaves a small
    record, and the records of a whole set are put in order before they are summarised.
    """

    has_unused_parameters = False
    """Whether a step may leave some parameters without a gradient, which DDP must be told."""
    has_shards = False
    """Whether each rank holds state of its own, which goes through `save_shards` and `load_shards`."""
    competes_for_best = True
    """While it is false, as in an opening phase, a validation needs no monitored score and never makes `best.ckpt`."""
    weights_prefix = "network."
    """Where in the state dict the weights lie that `load` should return."""
    weights_variant: str | None = None
    """Where a run keeps several sets of weights: the suffix, in the scores' names, of those at `weights_prefix`."""

    def __init__(
        self,
        network: nn.Module,
        spec: InputSpec,
        *,
        optimizer: OptimizerConfig | Mapping[str, Any] | None = None,
        schedule: ScheduleConfig | Mapping[str, Any] | None = None,
        seed: int = 0,
        score_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        self.network, self.spec, self.seed, self.score_in_fp32 = network, spec, seed, score_in_fp32
        self.optimizer_config = checked(OptimizerConfig, optimizer, "optimizer.")
        self.schedule_config = checked(ScheduleConfig, schedule, "schedule.")
        self.normalize = fastest_input(network, spec)
        self.scores: dict[str, float] = {}
        """Of the latest validation or test."""
        self.records: dict[str, Records] = {}
        """What those scores were made from, by set."""
        self.step_values: dict[str, Tensor] = {}
        """The latest step's loss and the like on this rank, still on the device."""
        self._measured: dict[str, list[Records]] = defaultdict(list)

    def normalized(self, images: Tensor) -> Tensor:
        """Integer images are normalised by the spec. Floats come from another loader, which has done so."""
        return images if images.is_floating_point() else self.normalize(images)

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """`loss`, and any other scalars to log as `train/NAME`. It must not wait for the device."""

    @abstractmethod
    def measure(self, batch: Batch) -> Records:
        """What scoring needs to know of each sample."""

    @abstractmethod
    def summarize(self, records: Records) -> dict[str, float]:
        """The scores of one whole set. `count` is the number of records unless it is given."""

    def summarize_sets(self, sets: dict[str, Records]) -> dict[str, float]:
        """The scores of every set, under their full names."""
        return {
            f"{name}/{metric}": score
            for name, records in sets.items()
            for metric, score in {"count": len(next(iter(records.values()))), **self.summarize(records)}.items()
        }

    def explain(self, records: Records) -> dict[str, Any]:
        """Details of one set for `evaluate`, as JSON data. A list of lines under `notes` is also printed."""
        return {}

    def save_shards(self, folder: Path) -> None:
        """Write this rank's own state. Every rank calls it with the same folder."""

    def load_shards(self, folder: Path) -> None:
        """Read this rank's state, once the optimizer exists. Any number of ranks may have written it."""

    # Training

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.trainer.num_training_batches / self.trainer.accumulate_grad_batches)

    @property
    def total_steps(self) -> int:
        return int(self.trainer.estimated_stepping_batches)

    @property
    def duration_unit(self) -> int:
        """The steps in a `Duration` of 1."""
        return 1 if self.trainer.max_steps > 0 else self.steps_per_epoch

    def ends_step(self, batch_idx: int) -> bool:
        """Whether the optimizer steps after this pass."""
        done = batch_idx + 1
        return done % self.trainer.accumulate_grad_batches == 0 or done == self.trainer.num_training_batches

    def logs_step(self) -> bool:
        """Whether the step that has just ended gets a row in the logs."""
        step, every = self.global_step, getattr(self.trainer, "log_every_n_steps", 0) or math.inf
        return step % every == 0 or step % self.steps_per_epoch == 0 or step == self.trainer.max_steps

    def can_fuse_optimizer(self) -> bool:
        """Lightning's mixed precision refuses to clip for a fused optimizer."""
        mixed = isinstance(self.trainer.precision_plugin, MixedPrecision)
        return not (mixed and self.trainer.gradient_clip_val)

    def configure_optimizers(self) -> Optimizer:
        groups = parameter_groups(self, self.optimizer_config)
        return build_optimizer(groups, self.optimizer_config, fuse=self.can_fuse_optimizer())

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        step, part = self.global_step, batch_idx % self.trainer.accumulate_grad_batches
        seed_generators(step_seed(self.seed, step, part, self.global_rank), self.device)
        if part == 0:
            self.step_values = {}
            peak = self.optimizer_config.lr
            self._rate = learning_rate(self.schedule_config, peak, step, self.total_steps, self.duration_unit)
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = self._rate * group.get("lr_scale", 1.0)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        values = self.losses(batch)
        for name, value in values.items():
            earlier = self.step_values.get(name)
            self.step_values[name] = value.detach() if earlier is None else earlier + value.detach()
        return values["loss"]

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if not (self.ends_step(batch_idx) and self.logs_step()):
            return
        passes = batch_idx % self.trainer.accumulate_grad_batches + 1
        values = torch.stack([value.float() for value in self.step_values.values()]) / passes
        means = self.trainer.strategy.reduce(values, reduce_op="mean").tolist()
        row = {f"train/{name}": mean for name, mean in zip(self.step_values, means, strict=True)}
        row["train/lr"] = self._rate
        if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
            row["train/loss_scale"] = scaler.get_scale()
        self.publish(row)

    def publish(self, values: Mapping[str, float]) -> None:
        """Show values that all ranks agree on to callbacks, and log them at the count of finished steps."""
        for name, value in values.items():
            self.trainer.callback_metrics[name] = torch.tensor(float(value), dtype=torch.float64)
        for logger in self.loggers:
            logger.log_metrics({**values, "epoch": self.current_epoch}, step=self.global_step)

    # Scoring

    def on_validation_epoch_start(self) -> None:
        self._measured.clear()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        labelled = isinstance(batch, Mapping) and "set" in batch
        if labelled and batch["index"][0] == PADDING:
            return
        with full_precision(self.device, self.score_in_fp32):
            records = self.measure(batch)
        if labelled:
            records, name = {**records, "index": batch["index"]}, batch["set"]
        else:
            name = ("test" if self.trainer.testing else "val") + (f"/{dataloader_idx}" if dataloader_idx else "")
        self._measured[name].append({key: value.detach().cpu() for key, value in records.items()})

    def gather_records(self) -> dict[str, Records]:
        """By set, what all ranks have measured since the last call."""
        everyone = ranks.gather(dict(self._measured))
        self._measured.clear()
        return {name: _in_order([b for sets in everyone for b in sets.get(name, [])]) for name in everyone[0]}

    def on_validation_epoch_end(self) -> None:
        records = self.gather_records()
        if self.trainer.sanity_checking:
            return
        self.records = records
        with full_precision(self.device):
            self.scores = self.summarize_sets(self.records)
        if self.trainer.state.fn == "fit":
            self.publish(self.scores)
        else:  # `Trainer.validate` and `Trainer.test` return what goes through `log`.
            self.log_dict({name: float(score) for name, score in self.scores.items()}, sync_dist=True)

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()


def _in_order(batches: list[Records]) -> Records:
    records = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    if "index" not in records:
        return records
    order = records["index"].argsort()
    return {key: value[order] for key, value in records.items()}
