"""The `train` command: from a checked config to a finished run folder."""

from contextlib import ExitStack
from pathlib import Path

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger

from lightning_recipes.config.compose import Recipe, load_recipe
from lightning_recipes.config.overrides import Overrides, as_mapping
from lightning_recipes.config.trust import require_trusted_network
from lightning_recipes.core.console import say, transcript
from lightning_recipes.core.data import per_device_batch
from lightning_recipes.core.errors import Interrupted, RecipeError
from lightning_recipes.core.optimizers import check_optimizer
from lightning_recipes.core.schema import RecipeConfig
from lightning_recipes.run.failures import explained
from lightning_recipes.run.folder import Run
from lightning_recipes.run.hardware import Hardware, choose_hardware
from lightning_recipes.run.job import Job
from lightning_recipes.run.launch import on_every_rank
from lightning_recipes.run.process import quiet_lightning
from lightning_recipes.run.trainer import check_trainer, part_classes


def train(
    recipe: Recipe | None = None,
    overrides: Overrides = None,
    *,
    resume: str | Path | Run | None = None,
    trust: bool = False,
) -> Run:
    """Train a recipe (what `load_recipe` returns, a name or a file), or continue the run that `resume` names.

    Raises `Interrupted`, after saving, if a signal or `trainer.max_time` stops it.
    """
    values = as_mapping(overrides) | ({"resume": resume} if resume else {})
    config = load_recipe(recipe, values, trust=trust)
    hardware = choose_hardware(config.trainer)
    _check(config, hardware)
    for path in config.borrowed_checkpoints():
        require_trusted_network(Path(path), trust)
    return on_every_rank(hardware, _run, config, hardware)


def _check(config: RecipeConfig, hardware: Hardware) -> None:
    """All that can be known to fail without reading the data."""
    if not (config.trainer.max_epochs or config.trainer.max_steps):
        raise RecipeError("The run has no length. Set trainer.max_epochs or trainer.max_steps.")
    check_trainer(config.trainer, hardware)
    per_device_batch(config.data.batch_size, hardware.world_size, config.trainer.accumulate_grad_batches)
    check_optimizer(config.optimizer)
    part_classes(config.logger, "logger", Logger)
    part_classes(config.callbacks, "callbacks", pl.Callback)


def _run(config: RecipeConfig, hardware: Hardware) -> Run:
    opening: list[str] = []
    with quiet_lightning(), explained(), ExitStack() as held:
        with transcript(opening):
            job = Job(config, hardware, held)
            if job.is_over():
                say(f"This run finished at step {job.description.step:,}: there is nothing to resume.")
                return job.close()
            job.build()
        folder = job.open_folder(opening)
        with transcript(folder / "train.log"):
            stopped_by = job.fit()
            run = job.close()
    if stopped_by:  # Or a sweep, or the caller's loop, would go on to its next run.
        raise Interrupted(f"Stopped by {stopped_by}. The run had reached its end, and is finished.")
    return run
