"""The base of every task's LightningModule."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, ClassVar

import torch
from pytorch_lightning.plugins import MixedPrecision
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from typing_extensions import Self

from lightning_recipes.base import internals
from lightning_recipes.base.console import warn
from lightning_recipes.core import steps
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.core.facts import Facts
from lightning_recipes.core.means import RunningMeans
from lightning_recipes.core.optimization.optimizers import OptimizerAndSchedule, build_optimizer, parameter_groups
from lightning_recipes.core.optimization.schedules import build_scheduler, current_lr, set_rates
from lightning_recipes.core.overriding import doubtful_overrides
from lightning_recipes.core.saving.describing import description_of
from lightning_recipes.core.saving.hyperparameters import constructor_arguments, plain_arguments
from lightning_recipes.core.scoring.metrics import MetricSpecs
from lightning_recipes.core.scoring.scored_module import ScoredModule
from lightning_recipes.data.samples import Batch
from lightning_recipes.data.sampling import chosen_seed, seed_generators, step_seed
from lightning_recipes.networks.checkpoints import DESCRIPTION_KEY
from lightning_recipes.networks.layers import hold_statistics, is_transformer
from lightning_recipes.networks.probing import choose_memory_format
from lightning_recipes.schema.optimizer import OptimizerConfig, ScheduleConfig
from lightning_recipes.schema.recipe import ModelConfig
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec
from lightning_recipes.schema.trust import remember

_STATE_KEY, _LOSS_OBJECT_KEY = "task_module", "loss_was_object"


class TaskModule(ScoredModule):
    """An ordinary LightningModule with a recipe's optimizer and schedule, seeded steps and exact scores.

    A task supplies `losses`, `measure` and `summarize`, or Lightning's own hooks in their place. `ScoredModule`
    holds the scoring.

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
    forward_misses: ClassVar[tuple[str, ...]] = ()
    """The methods that need more of the network than `forward` gives, and so do not call it."""
    has_unused_parameters = False
    """Whether a step may leave some parameters without a gradient, which DDP must be told."""
    has_shards = False
    """Whether each rank holds state of its own, which goes through `save_shards` and `load_shards`."""
    weights_prefix = "network."
    """Where in the state dict the weights lie that `load` should return."""
    weights_variant: str | None = None
    """Where a run keeps several sets of weights: the suffix, in the scores' names, of those at `weights_prefix`."""
    _tuned_lr: float | None = None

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
        super().__init__(score_in_fp32, metrics)
        for doubt in doubtful_overrides(type(self)):
            warn(doubt)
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
        self._means = RunningMeans()
        self._step_lr: dict[str, float] = {}
        self._saved_group_sizes: list[int] = []
        self._has_seen_batch, self._has_loss_object = False, callable(given.get("loss"))

    @property
    def seed(self) -> int:
        return chosen_seed(self._seed)

    @seed.setter
    def seed(self, value: int) -> None:
        self._seed = value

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

    def normalized(self, images: Tensor) -> Tensor:
        """Integer images are normalised by the spec. Floats come from another loader, which has done so."""
        return images if images.is_floating_point() else self.normalize(images)

    def _check_first_batch(self, batch: Any) -> None:
        """Warns if the user's loader prepares images otherwise than `load` and the commands will, by the spec."""
        if self._has_seen_batch or (isinstance(batch, Mapping) and "set" in batch):
            return
        self._has_seen_batch = True
        images = (
            batch.get("image") if isinstance(batch, Mapping) else batch[0] if isinstance(batch, Sequence) else batch
        )
        if not (isinstance(images, Tensor) and images.ndim == 4 and not images.is_meta):
            return
        if images.is_floating_point() and min(self.spec.mean) > 0 and images.min() >= 0:
            warn(
                "The loader's images are floats with no negative value, so they do not look normalised. The module "
                "takes floats as they are, while `load`, `predict` and `export` normalise. Use PILToTensor() in place "
                f"of ToTensor(), or add Normalize({list(self.spec.mean)}, {list(self.spec.std)})."
            )
        if self.spec.size and (size := tuple(images.shape[2:])) != self.spec.size:
            warn(
                f"The loader's images are {size[0]}×{size[1]}, while `load`, `predict` and `export` will make them "
                f"{self.spec.size[0]}×{self.spec.size[1]}. To have the same, give the module spec={{'size': {size}}}."
            )

    def forward(self, images: Tensor) -> Any:
        return self.network(self.normalized(images))

    # Training

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        values = self.losses(batch)
        self.log_training(values)
        return values["loss"]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """`loss`, and any other scalars to log as `train/NAME`. It must not wait for the device."""
        raise NotImplementedError(f"{type(self).__name__} needs `losses`, or a `training_step` of its own.")

    def log_training(self, values: Mapping[str, Tensor]) -> None:
        """Log scalars as `train/NAME`, each as its mean since the last row of the logs."""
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
        """Log numbers that all ranks agree on, in the row of the step that has just ended."""
        self.log_dict({name: float(value) for name, value in values.items()}, logger=False, batch_size=1)
        steps.write_row(self.trainer, values)

    def configure_optimizers(self) -> Any:
        config = self.optimizer_config.model_copy(update={"lr": self.lr})
        optimizer = build_optimizer(self._groups_that_fit_checkpoint(), config, fuse=self.can_fuse_optimizer())
        scheduler = build_scheduler(optimizer, self.schedule_config, self.trainer, peak=lambda: self.lr)
        return OptimizerAndSchedule(optimizer=optimizer, lr_scheduler=scheduler)

    def parameter_groups(self, ask_network: bool = True) -> list[dict[str, Any]]:
        """The optimizer's groups. One may have an `lr_scale`, which multiplies the schedule's rate."""
        return parameter_groups(self, self.optimizer_config, ask_network)

    def _groups_that_fit_checkpoint(self) -> list[dict[str, Any]]:
        """A run from before `no_weight_decay()` was honoured continues with the groups that it has."""
        groups = self.parameter_groups()
        fits = self._saved_group_sizes in ([], [len(group["params"]) for group in groups])
        return groups if fits else self.parameter_groups(ask_network=False)

    def can_fuse_optimizer(self) -> bool:
        """Lightning's mixed precision refuses to clip for a fused optimizer. A run's own does not."""
        plugin = self.trainer.precision_plugin
        refuses = isinstance(plugin, MixedPrecision) and not getattr(plugin, "clips_for_fused_optimizers", False)
        return not (refuses and self.trainer.gradient_clip_val)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """A recipe's `ReduceLROnPlateau` gets no metric here. It advances when a validation ends."""
        if metric is not None or not isinstance(scheduler, ReduceLROnPlateau):
            super().lr_scheduler_step(scheduler, metric)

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
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if loss is not None and "loss" not in self.step_values and "train/loss" not in self.trainer.callback_metrics:
            # The user's own `training_step` has not logged it. Lightning has divided it by the passes.
            self._means.add({"loss": loss * self.trainer.accumulate_grad_batches})
        if not (self.ends_step(batch_idx) and self.logs_step()):
            return
        means = {f"train/{name}": mean for name, mean in self._means.take().items()}
        steps.write_row(self.trainer, means)
        if "train/loss" in means:
            self.trainer.progress_bar_metrics["train/loss"] = means["train/loss"]
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self.log_row(self._step_lr | ({"train/loss_scale": scaler.get_scale()} if scaler else {}))

    def score_batch(self, batch: Any, dataloader_idx: int = 0) -> None:
        self._check_first_batch(batch)
        super().score_batch(batch, dataloader_idx)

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
        """Whether the optimizer steps after this pass."""
        return steps.ends_step(self.trainer, batch_idx)

    def logs_step(self) -> bool:
        """Whether the step that has just ended gets a row in the logs."""
        return steps.logs_step(self.trainer)

    def publish(self, values: Mapping[str, float]) -> None:
        """As `log_row`, for the hooks in which Lightning refuses `self.log`."""
        for name, value in values.items():
            self.trainer.callback_metrics[name] = torch.tensor(float(value), dtype=torch.float64)
        steps.write_row(self.trainer, values)

    # Checkpoints

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The recipe keys, beside `model`, and the facts of the data that opening this module's checkpoint needs."""
        return {}, {}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for key in checkpoint.keys() & {self.CHECKPOINT_HYPER_PARAMS_KEY}:
            # A subclass's own `save_hyperparameters()` may have added objects.
            checkpoint[key] = dict.fromkeys({"network"} & checkpoint[key].keys()) | plain_arguments(checkpoint[key])
        if self._has_loss_object:
            checkpoint[_LOSS_OBJECT_KEY] = True
        if "optimizer_states" in checkpoint:
            checkpoint[_STATE_KEY] = {"means": self._means.state_dict(), "tuned_lr": self._tuned_lr}
        if self.task_name and DESCRIPTION_KEY not in checkpoint:  # A run's callback has written its own.
            checkpoint[DESCRIPTION_KEY] = description_of(self).model_dump()
            remember(checkpoint[DESCRIPTION_KEY]["config"])
            remember(checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state, trainer = checkpoint.get(_STATE_KEY, {}), internals.trainer_of(self)
        self._tuned_lr = self._tuned_lr or state.get("tuned_lr")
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
        """Lightning's, with the network built as the checkpoint describes it. Nothing is downloaded.

        A checkpoint that names code which you have not trained with needs `trust=True`.
        """
        from lightning_recipes.core.saving.rebuilding import (
            saved_arguments,  # It imports the tasks, and they import this.
        )

        arguments, model = saved_arguments(cls, checkpoint_path, kwargs, trust, weights_only is not False)
        module = super().load_from_checkpoint(
            checkpoint_path, map_location, hparams_file, strict, weights_only, **arguments
        )
        module.network_config = module.network_config or model
        return module

    def save_shards(self, folder: Path) -> None:
        """Write this rank's own state. Every rank calls it with the same folder."""

    def load_shards(self, folder: Path) -> None:
        """Read this rank's state, once the optimizer exists. Any number of ranks may have written it."""
