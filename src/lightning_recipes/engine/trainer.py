"""Lightning's Trainer as a config sets it up, with the config's loggers and callbacks and with our plugins."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import timm
import torch
import torch.distributed as dist
from pytorch_lightning import profilers
from pytorch_lightning.callbacks import EarlyStopping, ProgressBar
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger
from pytorch_lightning.plugins import CheckpointIO, MixedPrecision, Precision, TorchSyncBatchNorm
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_recipes.base import internals
from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.targets import accepts, check_arguments, construct, import_target, takes_any
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.core.module import TaskModule
from lightning_recipes.core.steps import latest_scores
from lightning_recipes.engine.callbacks.nonfinite import SkippablePrecision
from lightning_recipes.engine.callbacks.progress import RunProgressBar
from lightning_recipes.engine.distributed.hardware import Hardware
from lightning_recipes.networks.checkpoints import (
    read_torch_file,
    write_torch_file,
)
from lightning_recipes.schema.recipe import PartConfig, RecipeConfig
from lightning_recipes.schema.section import fields
from lightning_recipes.schema.trainer import TrainerConfig

# Trainer arguments that the runner sets, with what to use in their place.
_TAKEN = {
    "logger": "add loggers under `logger`",
    "callbacks": "add callbacks under `callbacks`",
    "default_root_dir": "use run_dir",
    "enable_checkpointing": "a run always saves; see the `checkpointing` keys",
    "plugins": "use the task's module under your own Trainer",
    "barebones": "use the task's module under your own Trainer",
    "use_distributed_sampler": "the loaders split each batch among the ranks themselves",
    "min_epochs": "set the patience of your stopping callback",
    "min_steps": "set the patience of your stopping callback",
}
_STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_false", "ddp_find_unused_parameters_true")
_PROFILERS = {
    "simple": profilers.SimpleProfiler,
    "advanced": profilers.AdvancedProfiler,
    "pytorch": profilers.PyTorchProfiler,
}


def check_trainer(config: TrainerConfig, hardware: Hardware) -> None:
    extra = config.model_extra or {}
    check_arguments(pl.Trainer.__init__, extra, "trainer", also=fields(TrainerConfig))
    for key in extra.keys() & _TAKEN.keys():
        raise RecipeError(f"trainer.{key} cannot be set: {_TAKEN[key]}.")
    if extra.get("strategy", "auto") not in _STRATEGIES:
        raise RecipeError(f"trainer.strategy={extra['strategy']} is not supported. Use {', '.join(_STRATEGIES)}.")
    if config.sync_batchnorm and hardware.world_size > 1 and hardware.accelerator != "cuda":
        raise RecipeError("trainer.sync_batchnorm needs CUDA GPUs: PyTorch has none for CPU processes.")


def fit_arguments(config: RecipeConfig, steps_per_epoch: int, folder: Path) -> dict[str, Any]:
    """Returns the Trainer's arguments for fitting.

    Our intervals count optimizer steps, and Lightning's count passes.
    """
    trainer, passes = config.trainer.in_effect(), config.trainer.accumulate_grad_batches
    interval, every_n_epochs = trainer.val_check_interval or 1.0, trainer.check_val_every_n_epoch
    if isinstance(interval, float):
        interval = max(1, int(steps_per_epoch * interval))
    profiler = _PROFILERS[trainer.profiler](folder, "profile") if trainer.profiler else None
    return {
        "max_epochs": trainer.max_epochs or -1,
        "max_steps": trainer.max_steps or -1,
        "limit_train_batches": steps_per_epoch * passes,
        "val_check_interval": interval * passes,
        "check_val_every_n_epoch": every_n_epochs if interval <= steps_per_epoch else None,
        "overfit_batches": steps_per_epoch * passes if trainer.overfit_batches else 0,
        # A metric that cannot work should say so before the first epoch.
        "num_sanity_val_steps": trainer.num_sanity_val_steps or int(any(config.metrics.values())),
        "profiler": profiler,
        "default_root_dir": folder,
        **trainer.model_dump(include={"gradient_clip_val", "gradient_clip_algorithm", "log_every_n_steps"}),
    }


def build_trainer(
    config: RecipeConfig,
    hardware: Hardware,
    callbacks: list[pl.Callback],
    *,
    unused_parameters: bool = False,
    **more: Any,
) -> pl.Trainer:
    trainer = config.trainer.in_effect()
    extra = {
        "benchmark": not trainer.deterministic,
        "enable_model_summary": False,
        "enable_autolog_hparams": False,  # The loggers get the whole config.
        **(trainer.model_extra or {}),
    }
    unused_parameters |= str(extra.pop("strategy", "")).endswith("true")
    several = hardware.world_size > 1
    repeatable = hardware.world_size > 2 and (hardware.accelerator == "cpu" or trainer.deterministic)
    kind = RepeatableDDP if repeatable else DDPStrategy
    ddp = kind(find_unused_parameters=unused_parameters, gradient_as_bucket_view=True) if several else None
    plugins: list[Any] = [
        precision_plugin(hardware.precision, hardware.accelerator, config.optimizer.loss_scale),
        SafeCheckpointIO(),
        # The ranks exist already. Naming the environment also keeps Lightning's SLURM handlers out.
        TorchElasticEnvironment() if several else LightningEnvironment(),
        *([SyncBatchNorm()] if trainer.sync_batchnorm and several else []),
    ]
    try:
        built = pl.Trainer(
            accelerator=hardware.accelerator,
            devices=len(hardware.devices) if hardware.accelerator == "cpu" else list(hardware.devices),
            num_nodes=hardware.nodes,
            strategy=ddp or "auto",
            plugins=plugins,
            deterministic=trainer.deterministic or None,
            accumulate_grad_batches=trainer.accumulate_grad_batches,
            limit_val_batches=trainer.limit_val_batches,
            use_distributed_sampler=False,
            callbacks=callbacks,
            enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
            **extra,
            **more,
        )
    except (pl.utilities.exceptions.MisconfigurationException, TypeError, ValueError) as error:
        raise RecipeError(f"trainer: {first_line(error)}") from error
    if not trainer.validates:
        built.limit_val_batches = 0  # `overfit_batches` has overridden it.
    return built


def score(
    module: TaskModule, data: TaskDataModule, config: RecipeConfig, hardware: Hardware, split: str
) -> dict[str, float]:
    """Returns the scores, and leaves their records in the module."""
    bar: list[pl.Callback] = [RunProgressBar()] if config.trainer.enable_progress_bar else []
    limit = config.trainer.in_effect().limit_val_batches
    trainer = build_trainer(config, hardware, bar, logger=False, enable_checkpointing=False, limit_test_batches=limit)
    (trainer.validate if split == "val" else trainer.test)(module, datamodule=data, verbose=False)
    # A `validation_step` of the user's names its values `val/…` on a test set too.
    return latest_scores(module, split) or latest_scores(module, "val")


# What W&B, MLflow, Comet and the others call the run to log to.
_RUN_ARGUMENTS = ("id", "run_id", "experiment_key", "version")


def import_section(parts: dict[str, PartConfig | None], key: str, base: type) -> dict[str, type]:
    """Returns the loggers or callbacks that a config names, imported and checked against their arguments."""
    classes = {}
    for name, part in parts.items():
        if part is not None:
            kind = classes[name] = import_target(part.target, f"{key}.{name}._target_")
            if not (isinstance(kind, type) and issubclass(kind, base)):
                raise RecipeError(f"{key}.{name}._target_={part.target} is not a pytorch_lightning {base.__name__}.")
            check_arguments(kind, part.model_extra or {}, f"{key}.{name}")
    return classes


def instantiate_section(
    parts: dict[str, PartConfig | None],
    key: str,
    base: type,
    folder: Path,
    versions: Mapping[str, Any] = {},
    *,
    monitor: tuple[str, str] | None = None,
) -> dict[str, Any]:
    """Builds a config's loggers or callbacks. They write their files in the run folder, unless told otherwise.

    `versions` names the runs that outside loggers should continue. `monitor` is the run's score and its direction,
    for an `EarlyStopping` that names none.
    """
    built = {}
    for name, kind in import_section(parts, key, base).items():
        defaults = {"save_dir": str(folder)} if accepts(kind, "save_dir") else {}
        # Lightning's CSVLogger would delete its earlier file.
        if name in versions and not issubclass(kind, CSVLogger):
            defaults |= {word: versions[name] for word in _RUN_ARGUMENTS if accepts(kind, word)}
        given = getattr(parts[name], "model_extra", None) or {}
        if monitor and issubclass(kind, EarlyStopping) and "monitor" not in given:
            defaults |= _taken_by(kind, {"monitor": monitor[0], "mode": monitor[1]})
        arguments = defaults | given
        if issubclass(kind, MLFlowLogger) and not arguments.get("tracking_uri"):
            store = _taken_by(kind, _mlflow_store(folder))
            arguments |= {word: value for word, value in store.items() if not arguments.get(word)}
        built[name] = construct(kind, arguments, f"{key}.{name}")
    return built


def _taken_by(kind: type, arguments: dict[str, str]) -> dict[str, str]:
    return {word: value for word, value in arguments.items() if accepts(kind, word) or takes_any(kind)}


def _mlflow_store(folder: Path) -> dict[str, str]:
    """Returns the arguments for a store that MLflow takes.

    Lightning's default is a plain folder, which MLflow refuses.
    """
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return {"tracking_uri": uri}
    return {"tracking_uri": f"sqlite:///{folder / 'mlflow.db'}", "artifact_location": str(folder / "mlartifacts")}


class SafeCheckpointIO(CheckpointIO):
    """Writes a checkpoint atomically.

    Lightning copies over the old file when its temporary folder is on another disk.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_torch_file(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        return read_torch_file(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class _MixedPrecision(MixedPrecision, SkippablePrecision):
    """Mixed precision that also clips for a fused optimizer.

    Lightning's refuses, since it leaves those gradients scaled.
    """

    clips_for_fused_optimizers = True

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        def with_unscaling() -> Any:
            loss = closure()
            if loss is not None and self.scaler and model.trainer.gradient_clip_val and internals.unscales(optimizer):
                self.scaler.unscale_(optimizer)
            return loss

        return super().optimizer_step(optimizer, model, with_unscaling, **kwargs)

    clip_gradients = Precision.clip_gradients


class _FixedScaler(torch.amp.GradScaler):
    """A loss scaler that still skips a step that overflows, but never moves its scale."""

    def __init__(self, device: str, scale: float) -> None:
        super().__init__(device, init_scale=scale)
        self.fixed_scale = scale

    def update(self, new_scale: Any = None) -> None:
        super().update(self.fixed_scale)


def precision_plugin(precision: str, accelerator: str, loss_scale: float | str) -> Precision:
    """Returns the precision as a plugin, since the Trainer's own flag turns fp16 into bf16 on a CPU."""
    if precision == "32-true":
        return SkippablePrecision()
    if precision == "bf16-mixed":
        return _MixedPrecision("bf16-mixed", accelerator)
    if isinstance(loss_scale, str):
        return _MixedPrecision("16-mixed", accelerator, torch.amp.GradScaler(accelerator))
    return _MixedPrecision("16-mixed", accelerator, _FixedScaler(accelerator, float(loss_scale)))


class SyncBatchNorm(TorchSyncBatchNorm):
    """Converts batch norms with timm.

    torch's own conversion drops the activation that timm builds into many of them.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        return timm.layers.convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model


class RepeatableDDP(DDPStrategy):
    """Sums gradients in rank order.

    An all-reduce adds in an order that depends on a value's place in its bucket, and DDP rearranges its buckets
    after a process's first step. From three ranks on, a resumed run would round differently from an unbroken one.
    """

    def configure_ddp(self) -> None:
        super().configure_ddp()
        assert isinstance(self.model, DistributedDataParallel)
        self.model.register_comm_hook(None, _mean_in_rank_order)


def _mean_in_rank_order(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    gradients, ranks = bucket.buffer(), dist.get_world_size()
    padded = nn.functional.pad(gradients, (0, -len(gradients) % ranks))
    received = torch.empty_like(padded)
    dist.all_to_all_single(received, padded)
    mine, *others = received.view(ranks, -1)
    dist.all_gather(list(padded.view(ranks, -1)), sum(others, mine) / ranks)
    future: torch.futures.Future[Tensor] = torch.futures.Future(devices=[padded.device] if padded.is_cuda else None)
    future.set_result(gradients.copy_(padded[: len(gradients)]))
    return future
