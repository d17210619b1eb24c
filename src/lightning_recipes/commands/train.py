"""The `train` command: from a checked config to a finished run folder."""

from contextlib import ExitStack
from pathlib import Path

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger

from lightning_recipes.base import ranks
from lightning_recipes.base.console import say, transcript, warn
from lightning_recipes.base.errors import Interrupted, RecipeError, first_line
from lightning_recipes.base.outputs import Outputs
from lightning_recipes.config.checks import warn_of_idle
from lightning_recipes.config.compose import Recipe, load_recipe
from lightning_recipes.config.overrides import Overrides, as_mapping
from lightning_recipes.core.optimization import check_optimizer, scheduler_call
from lightning_recipes.core.pictures import Picture
from lightning_recipes.data.sampling import per_device_batch
from lightning_recipes.engine.distributed.hardware import Hardware, choose_hardware
from lightning_recipes.engine.distributed.launch import on_every_rank
from lightning_recipes.engine.job import Job
from lightning_recipes.engine.models import require_trusted_network
from lightning_recipes.engine.process import quiet_lightning, translate_errors
from lightning_recipes.engine.run_folder.folder import add_final_facts
from lightning_recipes.engine.run_folder.result import Run
from lightning_recipes.engine.trainer import check_trainer, import_section
from lightning_recipes.reporting.pictures import draw_pictures
from lightning_recipes.schema.recipe import RecipeConfig


def train(
    recipe: Recipe | None = None,
    overrides: Overrides = None,
    *,
    resume: str | Path | Run | None = None,
    trust: bool = False,
) -> Run:
    """Trains a recipe (what `load_recipe` returns, a name or a file), or continues the run that `resume` names.

    Raises `Interrupted`, after saving, if a signal or `trainer.max_time` stops it.
    """
    values = as_mapping(overrides) | ({"resume": resume} if resume else {})
    config = load_recipe(recipe, values, trust=trust)
    warn_of_idle(values, config)
    hardware = choose_hardware(config.trainer)
    _check(config, hardware)
    for path in config.borrowed_checkpoints():
        require_trusted_network(Path(path), trust)
    return on_every_rank(hardware, _run, config, hardware)


def _check(config: RecipeConfig, hardware: Hardware) -> None:
    """Raises for all that can be known to fail without reading the data."""
    if not (config.trainer.max_epochs or config.trainer.max_steps or config.trainer.fast_dev_run):
        raise RecipeError("The run has no length. Set trainer.max_epochs or trainer.max_steps.")
    check_trainer(config.trainer, hardware)
    per_device_batch(config.data.batch_size, hardware.world_size, config.trainer.accumulate_grad_batches)
    check_optimizer(config.optimizer)
    if config.schedule.target:
        scheduler_call(config.schedule)
    import_section(config.logger, "logger", Logger)
    import_section(config.callbacks, "callbacks", pl.Callback)


def _run(config: RecipeConfig, hardware: Hardware) -> Run:
    """Does one rank's work, from the data to the report."""
    printed: list[str] = []  # It goes into train.log, once there is a folder.
    with quiet_lightning(), translate_errors(), ExitStack() as held:
        with transcript(printed):
            job = Job(config, hardware, held)
            if job.is_over():
                job.check_moved_data()
                say(f"This run finished at step {job.description.step:,}: there is nothing to resume.")
                return _close(job)
            job.load_data()
            job.build_module()
        job.build_trainer()
        job.write_first_files(printed)
        with transcript(job.folder.path / "train.log"):
            stopped_by = job.fit()
            run = _close(job)
    if stopped_by:  # Or a sweep, or the caller's loop, would go on to its next run.
        raise Interrupted(f"Stopped by {stopped_by}. The run had reached its end, and is finished.")
    return run


def _close(job: Job) -> Run:
    """Marks the run finished, and adds the final facts and the report."""
    run = job.close()
    if ranks.rank() == 0 and (best := job.folder.checkpoints / "best.ckpt").is_file():
        try:
            add_final_facts(job.task, best, getattr(job, "data", None), job.hardware.first_device)
        except Exception as error:  # It never costs a run.
            warn(f"The run is complete, but nothing could be added to best.ckpt: {first_line(error)}")
    if job.config.report and ranks.rank() == 0:
        _write_report(job)
    say(f"Run folder: {run.dir}")
    return run


def _write_report(job: Job) -> None:
    """Writes report.html. A failure in drawing never costs a run."""
    folder = job.folder.path

    def pictures() -> list[Picture]:
        if job.hardware.world_size > 1 and job.best_records is None and Run(folder).metrics:
            raise RecipeError("its best weights are from before a resume. The report command will add them.")
        return draw_pictures(folder, getattr(job, "data", None), job.best_records, trust=True)

    try:
        from lightning_recipes.reporting.page import write_page  # matplotlib is slow to import.
        from lightning_recipes.reporting.rendering import is_page

        with Outputs([page := folder / "report.html"], is_page, "a report", overwrite=None).writing():
            write_page([folder], page, pictures)
    except Exception as error:
        warn(f"The run is complete, but its report could not be written: {first_line(error)}")
