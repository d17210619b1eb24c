"""Runs or resumes training on one rank."""

from contextlib import ExitStack, suppress
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LearningRateFinder, ProgressBar
from torch import nn

from lightning_recipes.base import internals, ranks
from lightning_recipes.base.console import printable, say, warn
from lightning_recipes.base.errors import Interrupted, RecipeError, first_line
from lightning_recipes.base.paths import utf8_name
from lightning_recipes.base.system import shell_word
from lightning_recipes.base.text import write_text
from lightning_recipes.config.files import as_yaml
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.core.facts import Facts
from lightning_recipes.core.module import TaskModule
from lightning_recipes.core.scoring import Records
from lightning_recipes.core.task import Task, resolve_monitor
from lightning_recipes.data.sampling import limited, seed_generators
from lightning_recipes.engine.callbacks.checkpointing import Checkpointer, CheckpointSchedule
from lightning_recipes.engine.callbacks.nonfinite import NonFiniteGuard
from lightning_recipes.engine.callbacks.progress import RunProgressBar, ScoreLine, Throughput
from lightning_recipes.engine.distributed.hardware import Hardware
from lightning_recipes.engine.process import translate_errors
from lightning_recipes.engine.run_folder.folder import RunFolder, Summary
from lightning_recipes.engine.run_folder.logs import MetricsTable, outside_loggers, tensorboard_logger
from lightning_recipes.engine.run_folder.result import Result, Run, regression_warnings
from lightning_recipes.engine.trainer import build_trainer, fit_arguments, instantiate_section
from lightning_recipes.networks.checkpoints import Description, checksum, read_checkpoint
from lightning_recipes.networks.layers import freeze
from lightning_recipes.networks.weights import build_for
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.spec import InputSpec
from lightning_recipes.schema.tasks import find_task
from lightning_recipes.schema.trust import remember

_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class Job:
    """One rank's part in a run. `commands/train.py` calls its public methods in the order in which they stand here."""

    data: TaskDataModule
    module: TaskModule
    best_records: dict[str, Records] | None = None
    """The records behind the scores of `best.ckpt`, if this job saved it."""

    def __init__(self, config: RecipeConfig, hardware: Hardware, held: ExitStack) -> None:
        """`held` keeps the folder's lock until the job ends."""
        self.task: Task = find_task(config.task)(config)
        self.config: RecipeConfig = self.task.config
        self.hardware, self.monitor, self.direction = hardware, config.monitor, self.task.direction(config.monitor)
        self.held, self.folder = held, RunFolder(self.config, held)
        self.resumed = self.folder.checkpoint_to_resume(self.direction)
        if self.resumed:
            self.description = read_checkpoint(self.resumed, verify=False).description

    def is_over(self) -> bool:
        """Returns whether the run has ended, and has not been given another length."""
        if not (self.resumed and self.description.complete):
            return False
        then = self.description.config["trainer"]
        return all(then[key] == getattr(self.config.trainer, key) for key in ("max_epochs", "max_steps"))

    def check_moved_data(self) -> None:
        """Raises if a finished run's new data root holds other data."""
        if self.description.config["data"]["root"] != self.config.data.root:
            self._index_data(self.description.spec)

    def load_data(self) -> None:
        """Indexes the data, which settles the monitored score and the run's length."""
        config, limits = self.config, self.config.trainer.in_effect()
        seed_generators(config.seed)
        self.spec = self.description.spec if self.resumed else self.task.initial_spec()
        self._index_data(self.spec)
        config.monitor = self.task.monitor_for(self.data)
        self.monitor = resolve_monitor(config.monitor, [samples.name for samples in self.data.scored_sets["val"]])
        self.steps_per_epoch = limited(self.data.steps_per_epoch(), limits.limit_train_batches)
        self.total_steps = limits.max_steps or self.steps_per_epoch * (limits.max_epochs or 0)
        if self.resumed and self.total_steps <= self.description.step:
            raise RecipeError(
                f"The run is at step {self.description.step:,}, so a length of {self.total_steps:,} steps leaves "
                "nothing to train."
            )

    def _index_data(self, spec: InputSpec) -> None:
        config, task = self.config, self.task
        saved = task.facts_type.model_validate(self.description.facts) if self.resumed else None
        splits = ["train", "val"] if config.trainer.validates else ["train"]
        self.data = ranks.run_on_rank_zero(lambda: task.data(spec, splits, saved))
        if saved and saved.fingerprint != self.data.facts.fingerprint:
            raise RecipeError(
                f"The training data in {config.data.root} is not what this run started with. Restore it, or "
                f"start a new run from these weights with init_from={self.folder.path}."
            )

    def build_module(self) -> None:
        """Builds the network and the LightningModule, and prints what the run will do."""
        config, task, spec, facts = self.config, self.task, self.spec, self.data.facts
        seed_generators(config.seed)
        network = self._network(spec, facts)
        freeze(network, config.model.freeze)
        self.module = task.module(network, spec, facts, training=True)
        if config.module.target and not isinstance(self.module, task.module_class(TaskModule)):
            raise RecipeError(f"The task {config.task} ignores module._target_: it does not call `module_class`.")
        trial = config.trainer.fast_dev_run or not config.trainer.validates
        self.module.scores_start = task.starts_trained and not (self.resumed or trial)
        fresh = Description(config=config.plain(), spec=spec, facts=facts.model_dump(mode="json"))
        if not self.resumed and task.initial_weights:
            fresh.start_crc32 = checksum(task.initial_weights.tensors)
        self.description = self.description.model_copy(update={"config": fresh.config}) if self.resumed else fresh
        self.summary = Summary.of(config, self.module, self.data, self.hardware)
        self._print_summary()
        compile_network(self.module, config)

    def _network(self, spec: InputSpec, facts: Facts) -> nn.Module:
        """Builds the network. One that a file's config describes may not be far larger than the file's weights."""
        task = self.task
        if self.resumed:
            weights = read_checkpoint(self.resumed, verify=False).weights
            return build_for(weights, self.resumed, lambda: task.network(spec, facts, pretrained=False))
        if (start := task.initial_weights) and not self.config.init_exclude and task.inherited(self.config):
            return build_for(start.tensors, start.path, lambda: task.initial_network(spec, facts))
        return task.initial_network(spec, facts)

    def _print_summary(self) -> None:
        config, total = self.config, self.total_steps
        length = f"{total:,} steps, {self.steps_per_epoch:,} an epoch" if total != 1 else "one step"
        say(f"Recipe   {config.recipe}: {length}")
        say("\n".join(self.summary.lines()))
        for note in self.task.notes(self.data):
            say(f"Note     {note}")
        if self.data.epoch_size() < config.data.batch_size:
            say("Note     The training set is smaller than a batch, so each step repeats images.")
        if (rate := self.module.optimizer_config.lr) != config.optimizer.lr:
            say(
                f"Note     A transformer trains at optimizer.transformer_lr={rate:g}. Setting optimizer.lr replaces it."
            )
        if self.resumed:
            say(f"Resumed  after step {self.description.step:,}")

    def build_trainer(self) -> None:
        """Claims the run's folder and builds the Trainer. A refusal here leaves no run and spoils none."""
        config = self.config
        with self.folder.claiming():
            folder = self.folder.path
            self.table = MetricsTable(folder)
            callbacks = self._callbacks()
            outside = [] if config.trainer.fast_dev_run else outside_loggers(config, folder, self.held)
            tensorboard = tensorboard_logger(self.held.enter_context(utf8_name(folder)), self.description.step)
            arguments = fit_arguments(config, self.steps_per_epoch, folder)
            if self.module.scores_start:
                arguments["num_sanity_val_steps"] = -1
            self.trainer = build_trainer(
                config,
                self.hardware,
                callbacks,
                unused_parameters=self.module.has_unused_parameters,
                logger=[self.table, tensorboard, *outside],
                **arguments,
            )

    def _callbacks(self) -> list[pl.Callback]:
        """Returns the config's callbacks, and then ours."""
        config, folder, monitor = self.config, self.folder, (self.monitor, self.direction)
        self.throughput = Throughput(config.data.batch_size)
        checkpointer = Checkpointer(folder.checkpoints, self.description, self.steps_per_epoch, folder.corrected)

        def after_save() -> None:
            self.description = checkpointer.description
            self._write_result("running")
            self.throughput.lap()

        guard = NonFiniteGuard(config.optimizer.max_skipped_steps, config.optimizer.loss_scale == "dynamic")
        self.schedule = CheckpointSchedule(config, *monitor, checkpointer, self.table, guard, after_save)
        named = instantiate_section(config.callbacks, "callbacks", pl.Callback, folder.path, monitor=monitor)
        # A resumed checkpoint holds the rate that was found.
        theirs = [each for each in named.values() if not (self.resumed and isinstance(each, LearningRateFinder))]
        wants_bar = config.trainer.enable_progress_bar and not any(isinstance(each, ProgressBar) for each in theirs)
        bar = [RunProgressBar(self.throughput)] if wants_bar else []
        return [*theirs, guard, self.throughput, *bar, ScoreLine(), checkpointer, self.schedule]

    def write_first_files(self, printed: list[str]) -> None:
        """Writes the config, the summary and the logs' beginning, once every check has passed."""
        path = self.folder.path

        def write() -> None:
            write_text(path / "config.yaml", as_yaml(self.config.plain()))
            remember(self.config.plain())
            self.summary.write(path)
            self.table.rewrite(up_to=self.description.step)
            with (path / "train.log").open("a", encoding="utf-8", errors="backslashreplace") as log:
                print(*map(printable, printed), sep="\n", file=log)
            self._write_result("running")

        ranks.run_on_rank_zero(write)

    def fit(self) -> str | None:
        """Trains, and returns the name of any signal that came too late to stop the run."""
        try:
            with translate_errors():
                self.trainer.fit(self.module, datamodule=self.data, ckpt_path=self.resumed)
        except (Interrupted, KeyboardInterrupt, SystemExit) as stop:
            self._write_result("interrupted")
            reason = str(stop) if isinstance(stop, Interrupted) else "Stopped without saving."
            command = f"lightning-recipes train resume={shell_word(str(self.folder.path))}"
            raise Interrupted(f"{reason} To continue:\n  {command}") from None
        except Exception as error:
            with suppress(RecipeError):
                self._write_result("failed", first_line(error))
            raise
        self.best_records = self.schedule.best_records
        if self.module.lr != self.module.optimizer_config.lr:
            say(f"Note     The peak rate was tuned to {self.module.lr:.3g}, in place of optimizer.lr.")
        if self.trainer.global_step > 1:  # The first step is all start-up.
            self.summary.speed = str(self.throughput.overall)
            say(f"Trained at {self.summary.speed}.")
        ranks.run_on_rank_zero(lambda: self.summary.write(self.folder.path))
        return next(filter(None, ranks.gather(self.schedule.stop_reason)), None)

    def close(self) -> Run:
        """Marks the run finished, and prints its scores."""
        result = ranks.run_on_rank_zero(lambda: self._write_result("finished"))
        if result and result.metrics:
            winner = f", whose {result.weights} weights won" if result.weights else ""
            say(f"Scores of best.ckpt, from step {result.best_step:,}{winner}:\n{result.table()}")
            facts = self.task.facts_type.model_validate(self.description.facts)
            for doubt in (
                *self.task.doubts(result.metrics, facts),
                *regression_warnings(result, self.description.metrics, self.direction, self.config.optimizer.lr),
            ):
                warn(doubt)
        return Run(self.folder.path)

    def _write_result(self, status: str, error: str | None = None) -> Result | None:
        return self.folder.write_result(status, self.monitor, self.direction, self.description.step, error)


def compile_network(module: TaskModule, config: RecipeConfig) -> None:
    """Runs the network's training calls through `torch.compile`, if the config asks for it.

    Scoring has shapes of its own, and calls the network twice for a flip or for tiles. Under CUDA graphs the second
    call would overwrite the output of the first.
    """
    if not config.compile:
        return
    options: dict[str, Any] = {
        "mode": config.compile if isinstance(config.compile, str) else None,
        **module.compile_options,
    }
    if config.trainer.accumulate_grad_batches > 1 and (mode := _WITHOUT_CUDA_GRAPHS.get(options["mode"])):
        warn(
            f"compile={config.compile} uses CUDA graphs, which cannot accumulate gradients. It runs as compile={mode}."
        )
        options["mode"] = mode
    torch.compiler.reset()  # Or the graphs of a sweep's earlier jobs would use up the limit on recompiling.
    internals.compile_training_calls(module.network, **options)
