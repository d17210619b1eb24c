"""The base of every task's LightningModule: its training step, its scores and its checkpoints."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, ClassVar

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from typing_extensions import Self

from lightning_recipes.base import internals
from lightning_recipes.base.console import warn
from lightning_recipes.base.precision import full_precision
from lightning_recipes.base.targets import accepts
from lightning_recipes.core import steps
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.core.facts import Facts
from lightning_recipes.core.mistakes import warn_of_foreign_batch, warn_of_overrides
from lightning_recipes.core.optimization import (
    OptimizerAndSchedule,
    advance_on_plateau,
    build_optimizer,
    build_scheduler,
    current_lr,
    parameter_groups,
    set_rates,
)
from lightning_recipes.core.saving import constructor_arguments, plain_arguments, saved_arguments
from lightning_recipes.core.scoring import (
    AddedMetrics,
    Columns,
    MetricSpecs,
    Recorder,
    Records,
    better_variant,
    records_of_average,
)
from lightning_recipes.core.steps import RunningMeans
from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.sampling import Batch, Seeded, is_padding, seed_generators, step_seed
from lightning_recipes.networks.checkpoints import DESCRIPTION_KEY, Description
from lightning_recipes.networks.layers import hold_statistics, is_transformer
from lightning_recipes.networks.probing import choose_memory_format
from lightning_recipes.schema.optimizer import EmaConfig, OptimizerConfig, ScheduleConfig
from lightning_recipes.schema.recipe import ModelConfig
from lightning_recipes.schema.section import checked, fields
from lightning_recipes.schema.spec import InputSpec
from lightning_recipes.schema.tasks import config_type_of
from lightning_recipes.schema.trust import remember

_STATE_KEY, _LOSS_OBJECT_KEY = "task_module", "loss_was_object"
_VARIANT_PREFIXES = {"raw": "network.", "ema": "ema.module."}


class TaskModule(Seeded, pl.LightningModule):
    """An ordinary LightningModule with a recipe's optimizer and schedule, seeded steps and exact scores.

    A task supplies `losses`, `measure` and `summarize`, or Lightning's own hooks in their place. `measure` leaves a
    small record of each sample, and `summarize` gets a whole set's records in order. So a score is the same on any
    number of ranks.

    Args:
        network: What is trained.
        spec: Its input.
        optimizer: The `optimizer.*` keys of a recipe.
        schedule: The `schedule.*` keys of a recipe.
        seed: Sets the random draws inside each step. By default that of `seed_everything`, or 0.
        score_in_fp32: Score without the Trainer's mixed precision.
        metrics: More scores by name: torchmetrics `Metric`s, or a `_target_` and arguments for each.
    """

    task_name: ClassVar[str | None] = None
    """The task that opens a checkpoint from the user's own Trainer."""
    main_score: ClassVar[str | None] = None
    """The metric that progress bars show. By default they show all."""
    directions: ClassVar[Mapping[str, Any]] = {}
    """The way in which each score improves, `min` or `max`. It decides between raw and averaged weights."""
    shared_scores: ClassVar[tuple[str, ...]] = ("count",)
    """The scores that do not depend on the weights, and so get no `_raw` and `_ema` forms."""
    forward_misses: ClassVar[tuple[str, ...]] = ()
    """The methods that need more of the network than `forward` gives, and so do not call it."""
    competes_for_best = True
    """While it is false, as in an opening phase, a validation needs no monitored score and never makes `best.ckpt`."""
    scores_start = False
    """If it is true, the sanity check is a whole validation, which scores the starting weights."""
    has_unused_parameters = False
    """It is true if a step may leave some parameters without a gradient, which DDP must be told."""
    has_shards = False
    """It is true if each rank holds state of its own, which goes through `save_shards` and `load_shards`."""
    weights_prefix = "network."
    """The prefix, in the state dict, of the weights that `load` returns."""
    weights_variant: str | None = None
    """The suffix that those weights have in the scores' names, where a run keeps several sets of weights."""
    compile_options: Mapping[str, Any] = {}
    """The further arguments of `torch.compile`, for a run that compiles the network."""
    _tuned_lr: float | None = None
    _keeps_average = False

    def __init__(
        self,
        network: nn.Module,
        spec: InputSpec,
        *,
        optimizer: OptimizerConfig | Mapping[str, Any] | None = None,
        schedule: ScheduleConfig | Mapping[str, Any] | None = None,
        seed: int | None = None,
        score_in_fp32: bool = True,
        metrics: MetricSpecs | None = None,
    ) -> None:
        super().__init__()
        warn_of_overrides(self)
        given = constructor_arguments(self)
        # An object cannot be saved as data. The placeholder has `load_from_checkpoint` build the network anew.
        self.save_hyperparameters(dict.fromkeys({"network"} & given.keys()) | plain_arguments(given))
        self.network, self.spec, self._seed = network, InputSpec.model_validate(spec), seed
        self.normalize = choose_memory_format(network, self.spec)
        self.optimizer_config = checked(OptimizerConfig, optimizer, "optimizer.")
        if self.optimizer_config.transformer_lr and is_transformer(network):
            self.optimizer_config = self.optimizer_config.model_copy(
                update={"lr": self.optimizer_config.transformer_lr}
            )
        self.schedule_config = checked(ScheduleConfig, schedule, "schedule.")
        self.network_config: ModelConfig | None = None
        """The `model.*` keys that build the network, where they are known."""
        self.step_values: dict[str, Tensor] = {}
        """The latest step's loss and the like on this rank, summed over its passes and still on the device."""
        self.score_in_fp32, self.added_metrics = score_in_fp32, AddedMetrics(metrics)
        self.scores: dict[str, float] = {}
        """The scores of the latest validation or test."""
        self.records: dict[str, Records] = {}
        """The records that those scores were made from, by set."""
        self._recorder = Recorder()
        self._scored_set: str | None = None
        self._means = RunningMeans()
        self._step_lr: dict[str, float] = {}
        self._saved_group_sizes: list[int] = []
        self._has_seen_batch, self._has_loss_object = False, callable(given.get("loss"))

    def keep_average(self, ema: EmaConfig | Mapping[str, Any] | None, monitor: str | None) -> None:
        """Keeps a moving average of the weights as `self.ema`, which is None unless `ema.decay` is set.

        `measure` must add the average's records, as `NAME_ema`. Raw and averaged weights are then compared by the
        score `monitor`. If that is None, the averaged ones win.
        """
        self.ema_config, self.monitor = checked(EmaConfig, ema, "ema."), monitor
        self.ema: ModelEmaV3 | None = None
        self._keeps_average = True
        if self.ema_config.decay:
            self.ema = ModelEmaV3(self.network, self.ema_config.decay, use_warmup=self.ema_config.warmup)
            self.ema.requires_grad_(False).train()  # It only runs in validation, and Lightning warns of eval mode.
            self._prefer("ema")

    def _kept_average(self) -> ModelEmaV3 | None:
        """Returns the average that `keep_average` made. Another subclass's `ema` is its own affair."""
        return self.ema if self._keeps_average else None

    def _prefer(self, variant: str) -> None:
        self.weights_variant, self.weights_prefix = variant, _VARIANT_PREFIXES[variant]

    @property
    def lr(self) -> float:
        """The peak learning rate. `Tuner.lr_find` sets it."""
        return self.optimizer_config.lr if self._tuned_lr is None else self._tuned_lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._tuned_lr = value
        if "learning_rate" in vars(self):  # A Tuner looks for `lr` first, and would miss a subclass's own name.
            self.learning_rate = value
        self.hparams.update(dict.fromkeys(self.hparams.keys() & {"lr", "learning_rate"}, value))

    def forward(self, images: Tensor) -> Any:
        return self.network(self.normalized(images))

    def normalized(self, images: Tensor) -> Tensor:
        """Normalises integer images by the spec. Floats come from another loader, which has done so."""
        return images if images.is_floating_point() else self.normalize(images)

    def _check_first_batch(self, batch: Any) -> None:
        is_from_our_loader = isinstance(batch, Mapping) and "set" in batch
        if not (self._has_seen_batch or is_from_our_loader):
            self._has_seen_batch = True
            warn_of_foreign_batch(batch, self.spec)

    # Training

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        values = self.losses(batch)
        self.log_training(values)
        return values["loss"]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Returns `loss`, and any other scalars to log as `train/NAME`. It must not wait for the device."""
        raise NotImplementedError(f"{type(self).__name__} needs `losses`, or a `training_step` of its own.")

    def on_train_start(self) -> None:
        set_rates(self.trainer)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._check_first_batch(batch)
        step, part = self.global_step, batch_idx % self.trainer.accumulate_grad_batches
        seed_generators(step_seed(self.seed, step, part, self.global_rank), self.device)
        if part == 0:
            self.step_values = {}
            hold_statistics(self.network)
            set_rates(self.trainer)  # A checkpoint may hold no schedule, and a Tuner sets the rate itself.
            self._step_lr = current_lr(self.trainer.optimizers)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        ends_step = self.ends_step(batch_idx)
        if ends_step and (average := self._kept_average()) is not None:
            updates, since = divmod(self.global_step, self.ema_config.every)
            # Until its first update the average is a copy, so that it is never scored with the initial weights.
            if not (updates and since):
                average.update(self.network, updates)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if loss is not None and "loss" not in self.step_values and "train/loss" not in self.trainer.callback_metrics:
            # The user's own `training_step` has not logged it. Lightning has divided it by the passes.
            self._means.add({"loss": loss * self.trainer.accumulate_grad_batches})
        if not (ends_step and self.logs_step()):
            return
        means = {f"train/{name}": mean for name, mean in self._means.take().items()}
        steps.write_row(self.trainer, means)
        if "train/loss" in means:
            self.trainer.progress_bar_metrics["train/loss"] = means["train/loss"]
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self.log_row(self._step_lr | ({"train/loss_scale": scaler.get_scale()} if scaler else {}))

    @property
    def steps_per_epoch(self) -> Any:
        """An integer, or infinity for a loader with no length."""
        return steps.steps_per_epoch(self.trainer)

    @property
    def total_steps(self) -> Any:
        """An integer, or infinity for a run with no length."""
        return steps.total_steps(self.trainer)

    @property
    def duration_unit(self) -> Any:
        """The steps in a span of 1, such as a warm-up's: one step under `max_steps`, and otherwise an epoch."""
        return 1 if self.trainer.max_steps > 0 else self.steps_per_epoch

    def ends_step(self, batch_idx: int) -> bool:
        """Returns whether the optimizer steps after this pass."""
        return steps.ends_step(self.trainer, batch_idx)

    def logs_step(self) -> bool:
        """Returns whether the step that has just ended gets a row in the logs."""
        return steps.logs_step(self.trainer)

    # Logging

    def log_training(self, values: Mapping[str, Tensor]) -> None:
        """Logs scalars as `train/NAME`, each as its mean since the last row of the logs."""
        for name, value in values.items():
            earlier = self.step_values.get(name)
            self.step_values[name] = value.detach() if earlier is None else earlier + value.detach()
        means = self._means.add(values)
        if trainer := internals.trainer_of(self):
            # Where `self.log` would put them, which takes up to a millisecond for each value.
            trainer.callback_metrics.update({f"train/{name}": mean for name, mean in means.items()})
            if "loss" in means and means["loss"].is_cpu:  # Reading it from a GPU would make the host wait.
                trainer.progress_bar_metrics["train/loss"] = means["loss"].item()

    def log_row(self, values: Mapping[str, float]) -> None:
        """Logs numbers that all ranks agree on, in the row of the step that has just ended."""
        self.log_dict({name: float(value) for name, value in values.items()}, logger=False, batch_size=1)
        steps.write_row(self.trainer, values)

    def publish(self, values: Mapping[str, float]) -> None:
        """Does what `log_row` does, in the hooks in which Lightning refuses `self.log`."""
        for name, value in values.items():
            self.trainer.callback_metrics[name] = torch.tensor(float(value), dtype=torch.float64)
        steps.write_row(self.trainer, values)

    # The optimizer

    def configure_optimizers(self) -> Any:
        config = self.optimizer_config.model_copy(update={"lr": self.lr})
        optimizer = build_optimizer(self._groups_that_fit_checkpoint(), config, fuse=self.can_fuse_optimizer())
        scheduler = build_scheduler(optimizer, self.schedule_config, self.trainer, peak=lambda: self.lr)
        return OptimizerAndSchedule(optimizer=optimizer, lr_scheduler=scheduler)

    def parameter_groups(self, ask_network: bool = True) -> list[dict[str, Any]]:
        """Returns the optimizer's groups. One may have an `lr_scale`, which multiplies the schedule's rate."""
        return parameter_groups(self, self.optimizer_config, ask_network)

    def _groups_that_fit_checkpoint(self) -> list[dict[str, Any]]:
        """Returns the groups. A run from before `no_weight_decay()` was honoured continues with those that it has."""
        groups = self.parameter_groups()
        fits = self._saved_group_sizes in ([], [len(group["params"]) for group in groups])
        return groups if fits else self.parameter_groups(ask_network=False)

    def can_fuse_optimizer(self) -> bool:
        """Returns False where Lightning's mixed precision would refuse to clip for a fused optimizer."""
        plugin = self.trainer.precision_plugin
        refuses = isinstance(plugin, MixedPrecision) and not getattr(plugin, "clips_for_fused_optimizers", False)
        return not (refuses and self.trainer.gradient_clip_val)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """Steps the scheduler, unless it is a recipe's `ReduceLROnPlateau`, which advances when a validation ends."""
        if metric is not None or not isinstance(scheduler, ReduceLROnPlateau):
            super().lr_scheduler_step(scheduler, metric)

    # Scoring: `measure` for each batch, then `summarize` for each set

    def on_validation_epoch_start(self) -> None:
        self._recorder = Recorder()
        self.added_metrics.reset()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.score_batch(batch, dataloader_idx)

    def score_batch(self, batch: Any, dataloader_idx: int = 0) -> None:
        """Keeps `measure`'s records of each sample that is not padding."""
        self._check_first_batch(batch)
        batch, name, index = self._recorder.unpadded(batch, self.trainer, dataloader_idx)
        if batch is not None:
            self._scored_set = name
            with full_precision(self.device, self.score_in_fp32):
                self._recorder.add(name, self.measure(batch), index)
            self._scored_set = None

    def measure(self, batch: Batch) -> Records:
        """Returns the records that scoring needs: small tensors with a row for each sample."""
        raise NotImplementedError(f"{type(self).__name__} needs `measure`, or a `validation_step` of its own.")

    def update_metrics(
        self, outputs: Tensor, targets: Tensor, num_classes: int | None = None, variant: str = ""
    ) -> None:
        """Feeds the user's `metrics`, when called in `measure`. `variant` names other weights than the main ones."""
        if self._scored_set:
            self.added_metrics.update(self._scored_set, variant, outputs, targets, num_classes)

    def on_validation_epoch_end(self) -> None:
        records = self.gather_records()
        if self.trainer.sanity_checking and not self.scores_start:
            with warnings.catch_warnings():  # A metric that cannot work should say so now, but not that data is short.
                warnings.simplefilter("ignore")
                self.added_metrics.compute()
            return
        self.records = records
        with full_precision(self.device):
            self.scores = self.summarize_sets(records)
            added = self.added_metrics.compute()
            self.scores |= {name: score for name, score in added.items() if name not in self.scores}
        self.added_metrics.reset()
        fitting = self.trainer.state.fn == "fit"
        for name, score in self.scores.items():
            shown = name.endswith(f"/{self.main_score}") if self.main_score else not name.endswith("/count")
            # The ranks agree already, and their maximum is not rounded as their mean would be.
            self.log(
                name, float(score), prog_bar=shown, logger=False if fitting else None, sync_dist=True, reduce_fx="max"
            )
        if fitting and self.scores and not self.trainer.sanity_checking:
            steps.write_row(self.trainer, self.scores)
            if self.competes_for_best:
                advance_on_plateau(self.trainer, self.scores, self.main_score)

    def gather_records(self) -> dict[str, Records]:
        """Returns what all ranks have measured since the last call, by set."""
        recorder, self._recorder = self._recorder, Recorder()
        return recorder.gather()

    def summarize_sets(self, sets: dict[str, Records]) -> dict[str, float]:
        """Returns the scores of every set, under their full names.

        With an average, each score comes as `_raw`, as `_ema`, and with no suffix for the better weights.
        """
        if self._kept_average() is None or not sets:
            return self.summarize_variant(sets, "raw")
        averaged = {name: records_of_average(records) for name, records in sets.items()}
        scores = {
            "raw": self.summarize_variant(sets, "raw") | self.added_metrics.compute(),
            "ema": self.summarize_variant(averaged, "ema") | self.added_metrics.compute("ema"),
        }
        if self.monitor and self.trainer.state.fn == "fit":
            self._prefer(better_variant(scores, self.monitor, {**self.directions, **self.added_metrics.directions()}))
        both = {
            f"{name}_{variant}": score
            for variant in scores
            for name, score in scores[variant].items()
            if name.rpartition("/")[2] not in self.shared_scores
        }
        return scores[str(self.weights_variant)] | both

    def summarize_variant(self, sets: dict[str, Records], variant: str) -> dict[str, float]:
        """Returns every set's scores for the `raw` or the `ema` weights, given their records."""
        return {
            f"{name}/{metric}": score
            for name, records in sets.items()
            for metric, score in {"count": len(next(iter(records.values()))), **self.summarize(records)}.items()
        }

    def summarize(self, records: Records) -> dict[str, float]:
        """Returns the scores of one whole set. `count` is the number of records unless it is given."""
        return {}

    def preferred(self, records: Records) -> Records:
        """Returns the records of the weights that `load` returns."""
        return records_of_average(records) if self.weights_variant == "ema" else records

    def explain(self, records: Records) -> dict[str, Any]:
        """Returns details of one set for `evaluate`, as JSON data. A list of lines under `notes` is also printed."""
        return {}

    def prediction_columns(self, records: Records, samples: Any) -> Columns:
        """Returns one set's table for `evaluate predictions=FILE`: by default each record that is a single number."""
        records, files = self.preferred(records), getattr(samples, "files", None)
        indices = records["index"].tolist()
        first = {"path": list(map(files.path, indices))} if isinstance(files, ImageList) else {"index": indices}
        numbers = (name for name in records if records[name].ndim == 1 and not name.endswith(("index", "_ema")))
        return first | {name: records[name].tolist() for name in numbers}

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        takes_index = accepts(self.validation_step, "dataloader_idx")
        return self.validation_step(batch, batch_idx, *[dataloader_idx] * takes_index)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Returns the output that is scored for a batch's images, in the precision of scoring."""
        images = batch["image"] if isinstance(batch, Mapping) else batch if isinstance(batch, Tensor) else batch[0]
        with full_precision(self.device, self.score_in_fp32):
            outputs = self.scored_output(images)
        return outputs[:0] if is_padding(batch) else outputs

    def scored_output(self, images: Tensor) -> Any:
        """Returns `forward`, or its mean over several views of each image."""
        return self(images)

    # Checkpoints

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the recipe keys, beside `model`, and the data's facts that opening a checkpoint needs."""
        return {}, {}

    def _checkpoint_description(self) -> Description:
        """Describes a checkpoint of the user's own Trainer, so that the commands open it as they do a run's."""
        keys, facts = self.describe()
        config: dict[str, Any] = {"task": self.task_name, "model": self.network_config or {}, "data": {}}
        spec, data = self.spec, getattr(self.trainer, "datamodule", None)
        data_type = fields(config_type_of(self.task_name))["data"].annotation
        if isinstance(data, TaskDataModule) and type(data.config) is data_type:
            normalization = {"mean", "std"}  # The module normalises, whatever the DataModule was told.
            config["data"] = data.config.model_dump(exclude=normalization)
            facts = data.facts.model_dump(mode="json") | facts
            spec = getattr(data, "spec", spec).model_copy(update=spec.model_dump(include=normalization))
        config["data"] |= keys.pop("data", {})
        config |= keys | {"score_in_fp32": self.score_in_fp32, "metrics": plain_arguments(self.added_metrics.specs)}
        return Description(
            config=plain_arguments(config),
            spec=spec,
            facts=facts,
            step=self.global_step,
            weights_prefix=self.weights_prefix,
            weights_variant=self.weights_variant,
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for key in checkpoint.keys() & {self.CHECKPOINT_HYPER_PARAMS_KEY}:
            # A subclass's own `save_hyperparameters()` may have added objects.
            checkpoint[key] = dict.fromkeys({"network"} & checkpoint[key].keys()) | plain_arguments(checkpoint[key])
        if self._has_loss_object:
            checkpoint[_LOSS_OBJECT_KEY] = True
        if self._kept_average() is not None:
            checkpoint["weights_variant"] = self.weights_variant
        if "optimizer_states" in checkpoint:
            checkpoint[_STATE_KEY] = {"means": self._means.state_dict(), "tuned_lr": self._tuned_lr}
        if self.task_name and DESCRIPTION_KEY not in checkpoint:  # A run's callback has written its own.
            checkpoint[DESCRIPTION_KEY] = self._checkpoint_description().model_dump()
            remember(checkpoint[DESCRIPTION_KEY]["config"])
            remember(checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state, trainer = checkpoint.get(_STATE_KEY, {}), internals.trainer_of(self)
        self._tuned_lr = self._tuned_lr or state.get("tuned_lr")
        if self._kept_average() is not None:
            self._prefer(checkpoint.get("weights_variant", "ema"))
        if checkpoint.get(_LOSS_OBJECT_KEY) and not self._has_loss_object:
            warn("The checkpoint's loss was an object, which it cannot hold. To train on with it, pass loss= again.")
            for key in [key for key in checkpoint["state_dict"] if key.startswith("own_loss.")]:
                del checkpoint["state_dict"][key]
        if isinstance(data := getattr(trainer, "datamodule", None), TaskDataModule):
            data.warn_if_changed(Facts.model_validate(checkpoint.get(DESCRIPTION_KEY, {}).get("facts", {})))
        if trainer and trainer.state.fn == "fit":
            self._tuned_lr = state.get("tuned_lr") or self._tuned_lr
            self._means.load_state_dict(state.get("means", [{}]))
            if not state and checkpoint.get("lr_schedulers") == []:
                # Release 0.1 saved no schedule, so its groups' rates would be taken for rates of their own.
                checkpoint["lr_schedulers"] = [{"last_epoch": checkpoint["global_step"]}]
            for saved in checkpoint.get("optimizer_states", [])[:1]:
                self._saved_group_sizes = [len(group["params"]) for group in saved["param_groups"]]

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | Path | IO,
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        *,
        trust: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Loads as Lightning does, and builds the network as the checkpoint describes it. Nothing is downloaded.

        A checkpoint that names code which you have not trained with needs `trust=True`.
        """
        arguments, model = saved_arguments(cls, checkpoint_path, kwargs, trust, weights_only is not False)
        module = super().load_from_checkpoint(
            checkpoint_path, map_location, hparams_file, strict, weights_only, **arguments
        )
        module.network_config = module.network_config or model
        return module

    def save_shards(self, folder: Path) -> None:
        """Writes this rank's own state. Every rank calls it with the same folder."""

    def load_shards(self, folder: Path) -> None:
        """Reads this rank's state, once the optimizer exists. Any number of ranks may have written it."""
