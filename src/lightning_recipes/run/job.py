"""One process's part in one stretch of a run."""

import shlex
from contextlib import ExitStack, suppress
from pathlib import Path

import pytorch_lightning as pl

from lightning_recipes.config.trust import remember
from lightning_recipes.core import ranks
from lightning_recipes.core.checkpoints import Description, read_checkpoint
from lightning_recipes.core.console import say, warn
from lightning_recipes.core.data import TaskDataModule, per_device_batch
from lightning_recipes.core.errors import Interrupted, RecipeError, first_line
from lightning_recipes.core.module import Records, TaskModule
from lightning_recipes.core.pictures import Picture
from lightning_recipes.core.probing import count_flops
from lightning_recipes.core.sampling import limited, seed_generators
from lightning_recipes.core.schema import RecipeConfig
from lightning_recipes.core.spec import InputSpec
from lightning_recipes.core.task import Task, find_task
from lightning_recipes.reporting.pictures import draw_pictures
from lightning_recipes.run.checkpointer import Checkpointer
from lightning_recipes.run.failures import explained
from lightning_recipes.run.folder import Result, Run, full_name, new_folder, refuse_used_folder, versions, write_config
from lightning_recipes.run.guard import Guard
from lightning_recipes.run.hardware import Hardware
from lightning_recipes.run.keeper import Keeper
from lightning_recipes.run.lock import locked
from lightning_recipes.run.logs import MetricsTable, outside_loggers, tensorboard_logger
from lightning_recipes.run.progress import Progress
from lightning_recipes.run.trainer import build_parts, build_trainer, fit_arguments


class Job:
    """Its steps are called in order: `build`, `open_folder`, `fit`, `close`."""

    data: TaskDataModule
    module: TaskModule
    best_records: dict[str, Records] | None = None

    def __init__(self, config: RecipeConfig, hardware: Hardware, held: ExitStack) -> None:
        """`held` keeps the folder's lock until the job ends."""
        self.held = held
        self.task: Task = find_task(config.task)(config)
        self.config: RecipeConfig = self.task.config
        self.hardware, self.direction = hardware, self.task.direction(config.monitor)
        self.folder = Path(config.run_dir or "")
        self.monitor = config.monitor
        self.resuming = config.resume not in (None, "auto")
        if self.resuming:
            ranks.once(lambda: held.enter_context(locked(self.folder)))
        elif config.run_dir:
            ranks.once(lambda: refuse_used_folder(self.folder))
        self.resumed = self.resuming and self._file("last").is_file()
        if self.resumed:
            self.description = read_checkpoint(self._file("last")).description

    def _file(self, name: str) -> Path:
        return self.folder / "checkpoints" / f"{name}.ckpt"

    def is_over(self) -> bool:
        """Whether the run ended, and has not been given another length."""
        if not (self.resumed and self.description.complete):
            return False
        then, now = self.description.config, self.config
        if any(then["trainer"][key] != getattr(now.trainer, key) for key in ("max_epochs", "max_steps")):
            return False
        if then["data"]["root"] != now.data.root:  # Or its scores would pass for those of other data.
            self._index_data(self.description.spec)
        return True

    def _index_data(self, spec: InputSpec) -> None:
        config, task = self.config, self.task
        saved = task.facts_type.model_validate(self.description.facts) if self.resumed else None
        splits = ["train", "val"] if config.trainer.validates else ["train"]
        self.data = ranks.once(lambda: task.data(spec, splits, saved))
        if saved and saved.fingerprint != self.data.facts.fingerprint:
            raise RecipeError(
                f"The training data in {config.data.root} is not what this run started with. Restore it, or "
                f"start a new run from these weights with init_from={self.folder}."
            )

    def build(self) -> None:
        config, task = self.config, self.task
        seed_generators(config.seed)
        spec = self.description.spec if self.resumed else task.initial_spec()
        self._index_data(spec)
        facts = self.data.facts
        self.monitor = full_name(config.monitor, [samples.name for samples in self.data.scored_sets["val"]])
        self.steps_per_epoch = limited(self.data.steps_per_epoch(), config.trainer.limit_train_batches)
        self.total_steps = config.trainer.max_steps or self.steps_per_epoch * (config.trainer.max_epochs or 0)
        if self.resumed and self.total_steps <= self.description.step:
            raise RecipeError(
                f"The run is at step {self.description.step:,}, so a length of {self.total_steps:,} steps leaves "
                "nothing to train."
            )

        seed_generators(config.seed)
        network = task.network(spec, facts, pretrained=False) if self.resumed else task.initial_network(spec, facts)
        self.module = task.module(network, spec, facts, training=True)
        fresh = Description(config=config.plain(), spec=spec, facts=facts.model_dump(mode="json"))
        self.description = self.description.model_copy(update={"config": fresh.config}) if self.resumed else fresh
        self._introduce()
        if config.compile:
            self.module.network.compile(mode=config.compile if isinstance(config.compile, str) else None)

    def _introduce(self) -> None:
        config, module, hardware = self.config, self.module, self.hardware
        weights = config.init_from or config.model.pretrained or "random weights"
        parameters = sum(parameter.numel() for parameter in module.network.parameters())
        passes, size = config.trainer.accumulate_grad_batches, module.spec.example().shape[2:]
        each = per_device_batch(config.data.batch_size, hardware.world_size, passes)
        say(
            f"Recipe   {config.recipe}: {self.total_steps:,} steps, {self.steps_per_epoch:,} an epoch\n"
            f"Network  {config.model.target or config.model.name} from {weights}: {_short(parameters)} parameters, "
            f"{_short(count_flops(module.network, module.spec))} FLOPs at {size[0]}×{size[1]}\n"
            f"Data     {self.data.summary()}\n"
            f"Batch    {config.data.batch_size} a step, {each} per device"
            + (f" in each of {passes} passes" if passes > 1 else "")
            + f"\nDevices  {hardware}, precision {hardware.precision}"
        )
        if self.data.epoch_size() < config.data.batch_size:
            say("Note     The training set is smaller than a batch, so each step repeats images.")
        if self.resumed:
            say(f"Resumed  after step {self.description.step:,}")

    def open_folder(self, opening: list[str]) -> Path:
        """The config is written last, so that a job that fails its checks leaves no run and spoils none."""

        def claim() -> Path:
            folder = self.folder if self.config.run_dir else new_folder(Path("outputs", self.config.recipe))
            if not self.resuming:
                self.held.enter_context(locked(folder))
                refuse_used_folder(folder)
            return folder

        def begin() -> None:
            write_config(self.folder, self.config)
            remember(self.config.plain())
            self.table.rewrite(up_to=self.description.step)
            with (self.folder / "train.log").open("a", encoding="utf-8", errors="backslashreplace") as log:
                print(*opening, sep="\n", file=log)
            self._write_result("running")

        self.folder = ranks.once(claim)
        try:
            self._assemble_trainer()
        except RecipeError:
            if not self.resuming:
                with suppress(OSError):
                    (self.folder / ".lock").unlink()
                    self.folder.rmdir()
            raise
        ranks.once(begin)
        return self.folder

    def fit(self) -> str | None:
        """Returns the name of any signal that came too late to stop it."""
        try:
            with explained():
                last = self._file("last") if self.resumed else None
                self.trainer.fit(self.module, datamodule=self.data, ckpt_path=last)
        except (Interrupted, KeyboardInterrupt, SystemExit) as stop:
            self._write_result("interrupted")
            reason = str(stop) if isinstance(stop, Interrupted) else "Stopped without saving."
            command = f"lightning-recipes train resume={shlex.quote(str(self.folder))}"
            raise Interrupted(f"{reason} To continue:\n  {command}") from None
        except Exception as error:
            with suppress(RecipeError):
                self._write_result("failed", first_line(error))
            raise
        self.best_records = self.keeper.best_records
        say(f"Trained at {self.progress.summary()}.")
        return next(filter(None, ranks.gather(self.keeper.stop_reason)), None)

    def _assemble_trainer(self) -> None:
        config, folder, step = self.config, self.folder, self.description.step
        progress = self.progress = Progress(config.data.batch_size, config.trainer.enable_progress_bar)
        checkpointer = Checkpointer(folder / "checkpoints", self.description, self.steps_per_epoch)
        table = self.table = MetricsTable(folder)

        def after_save() -> None:
            self.description = checkpointer.description
            self._write_result("running")
            progress.lap()

        guard = Guard(config.optimizer.max_skipped_steps)
        keeper = self.keeper = Keeper(config, self.monitor, self.direction, checkpointer, table, guard, after_save)
        theirs = build_parts(config.callbacks, "callbacks", pl.Callback, folder).values()
        self.trainer = build_trainer(
            config,
            self.hardware,
            unused_parameters=self.module.has_unused_parameters,
            logger=[table, tensorboard_logger(folder, step), *outside_loggers(config, folder)],
            callbacks=[*theirs, guard, progress, checkpointer, keeper],
            **fit_arguments(config, self.steps_per_epoch, folder),
        )

    def close(self) -> Run:
        result = ranks.once(lambda: self._write_result("finished"))
        if result and result.metrics:
            winner = f", whose {result.weights} weights won" if result.weights else ""
            say(f"Scores of best.ckpt, from step {result.best_step:,}{winner}:\n{result.table()}")
        self._write_report()
        say(f"Run folder: {self.folder}")
        return Run(self.folder)

    def _write_report(self) -> None:
        """A failure in drawing never costs a run."""
        if not (self.config.report and ranks.rank() == 0):
            return

        def pictures() -> list[Picture]:
            if self.hardware.world_size > 1 and self.best_records is None and Run(self.folder).metrics:
                raise RecipeError("its best weights are from before a resume. The report command will add them.")
            return draw_pictures(self.folder, getattr(self, "data", None), self.best_records, trust=True)

        try:
            from lightning_recipes.reporting.page import write_page  # matplotlib is slow to import.

            write_page([self.folder], self.folder / "report.html", pictures)
        except Exception as error:
            warn(f"The run is complete, but its report could not be written: {first_line(error)}")

    def _write_result(self, status: str, error: str | None = None) -> Result | None:
        if ranks.rank() != 0:
            return None
        best = read_checkpoint(self._file("best")).description if self._file("best").is_file() else None
        names = [name.rpartition("/")[0] for name in (best.metrics if best else ())]
        result = Result.model_validate(
            {
                "task": self.config.task,
                "recipe": self.config.recipe,
                "status": status,
                "monitor": full_name(self.monitor, names),
                "step": self.description.step,
                "best_step": best and best.step,
                "weights": best and best.weights_variant,
                "metrics": best.metrics if best else {},
                "error": error,
                "versions": versions(),
            }
        )
        result.write(self.folder / "result.json")
        return result


def _short(count: float) -> str:
    return next((f"{count / size:.3g}{unit}" for unit, size in _UNITS if count >= size), str(count))


_UNITS = (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))
