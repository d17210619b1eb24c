"""The callbacks that write a run's checkpoints, decide when to save and stop, and put a resumed loop back in place."""

import math
import secrets
import shutil
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, Timer

from lightning_recipes.base import internals, ranks
from lightning_recipes.base.atomic import PARTIAL, atomic_copy
from lightning_recipes.base.errors import Interrupted, RecipeError, nearest
from lightning_recipes.base.system import CHILD_SIGNALS, STOP_SIGNALS
from lightning_recipes.core import steps
from lightning_recipes.core.scoring import Records
from lightning_recipes.engine.callbacks.nonfinite import NonFiniteGuard
from lightning_recipes.engine.process import signal_handler
from lightning_recipes.engine.run_folder.logs import MetricsTable
from lightning_recipes.networks.checkpoints import (
    DESCRIPTION_KEY,
    Description,
    read_checkpoint,
)
from lightning_recipes.schema.recipe import RecipeConfig


class Checkpointer(pl.Callback):
    """Saves `last.ckpt` when told to, and copies it to `best.ckpt` and to periodic checkpoints."""

    def __init__(
        self, folder: Path, description: Description, steps_per_epoch: int, corrected: Mapping[str, Any] = {}
    ) -> None:
        """`description` is the resumed checkpoint's, or one for step 0. `corrected` overrides the saved state."""
        self.folder, self.description, self.steps_per_epoch = folder, description, steps_per_epoch
        self.corrected = corrected
        self.best_score: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score = {**state_dict, **self.corrected}["best_score"]

    def is_best(self, score: float, direction: str) -> bool:
        """Returns whether a score is the best so far. Ties go to the later, longer-trained weights."""
        best = self.best_score
        return best is None or math.isnan(best) or (score >= best if direction == "max" else score <= best)

    def save(self, trainer: pl.Trainer, also: list[str], metrics: dict[str, float], complete: bool) -> None:
        """Saves a checkpoint, called on every rank.

        `last.ckpt` is replaced last, so a kill before that repeats it all.
        """
        module: Any = trainer.lightning_module
        shards, files = None, []
        if module.has_shards:
            shards = ranks.run_on_rank_zero(lambda: self._new_shard_folder(trainer.global_step))
            module.save_shards(self.folder / shards)
            ranks.gather(None)
            files = sorted(path.name for path in (self.folder / shards).iterdir())
        changes = {"step": trainer.global_step, "metrics": metrics, "complete": complete}
        changes |= {"shards": shards, "shard_files": files}
        self.description = self.description.model_copy(update=changes | _weights_of(module))
        newest = self.folder / f".newest{PARTIAL}"
        trainer.save_checkpoint(newest, weights_only=False)
        ranks.run_on_rank_zero(lambda: self._install(newest, also))

    def _new_shard_folder(self, step: int) -> str:
        name = f"shards-{step}-{secrets.token_hex(4)}"
        try:
            (self.folder / name).mkdir(parents=True)
        except OSError as error:
            raise RecipeError(f"Cannot write {self.folder / name}: {error.strerror}.") from error
        return name

    def _install(self, newest: Path, also: list[str]) -> None:
        for name in also:
            atomic_copy(newest, self.folder / name)
        newest.replace(self.folder / "last.ckpt")
        self._tidy()

    def on_fit_start(self, trainer: pl.Trainer, module: Any) -> None:
        ranks.run_on_rank_zero(self._tidy)

    def on_exception(self, trainer: pl.Trainer, module: Any, exception: BaseException) -> None:
        if trainer.is_global_zero:
            self._tidy()

    def _tidy(self) -> None:
        """Removes what no checkpoint uses. After a failed save, it may be what keeps the disk full."""
        for leftover in self.folder.glob(f".*{PARTIAL}"):
            leftover.unlink()
        if not (folders := list(self.folder.glob("shards-*"))):
            return
        used = {path.name: _shards_of(path) for path in self.folder.glob("*.ckpt")}
        if used.get("last.ckpt", "absent"):  # If it cannot be read just now, any of them may be its own.
            for unused in (folder for folder in folders if folder.name not in used.values()):
                shutil.rmtree(unused, ignore_errors=True)

    def on_save_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        description = self.description
        if description.step != trainer.global_step:  # Another callback's own checkpoint.
            changes = {"step": trainer.global_step, "metrics": {}, "shards": None, "shard_files": []}
            description = description.model_copy(update=changes | _weights_of(module))
        checkpoint[DESCRIPTION_KEY] = description.model_dump()

    def on_load_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        internals.set_loop_position(checkpoint, self.steps_per_epoch, trainer.accumulate_grad_batches)
        # A ModelCheckpoint deletes the files that its state names, if their paths start in its folder.
        states = checkpoint.get("callbacks", {})
        for key in [key for key, state in states.items() if "ModelCheckpoint" in str(key) and "/../" in str(state)]:
            del states[key]

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        if self.description.shards:
            folder = self.folder / self.description.shards
            if not folder.is_dir():
                raise RecipeError(f"{folder} is missing. It belongs to last.ckpt, and a resume needs both.")
            module.load_shards(folder)


def _weights_of(module: Any) -> dict[str, Any]:
    """Returns where the weights that `load` returns lie in the module's state dict."""
    return {"weights_prefix": module.weights_prefix, "weights_variant": module.weights_variant}


def _shards_of(path: Path) -> str | None:
    try:
        return read_checkpoint(path, verify=False).description.shards
    except RecipeError:  # Someone else's file.
        return None


class CheckpointSchedule(Checkpoint):
    """Saves and stops between steps, after any validation that is due, so that a resume never repeats or loses one.

    As a `Checkpoint`, it runs after the other callbacks and keeps Lightning from adding its own.
    """

    def __init__(
        self,
        config: RecipeConfig,
        monitor: str,
        direction: str,
        checkpointer: Checkpointer,
        table: MetricsTable,
        guard: NonFiniteGuard,
        after_save: Callable[[], None],
    ) -> None:
        self.rules, self.monitor, self.direction = config.checkpointing, monitor, direction
        self.checkpointer, self.table, self.guard, self.after_save = checkpointer, table, guard, after_save
        self.saved_at, self.epochs = time.monotonic(), config.trainer.max_epochs
        allowed = Timer(config.trainer.max_time).time_remaining()  # type: ignore[arg-type]
        self.deadline = time.monotonic() + (allowed or float("inf"))
        self.stop_reason: str | None = None
        self.handlers = ExitStack()
        self._start: dict[str, float] = {}
        self.best_records: dict[str, Records] | None = None
        """The records behind the scores of `best.ckpt`, for the report."""

    def _on_signal(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self.stop_reason == "SIGINT":
            raise KeyboardInterrupt
        self.stop_reason = signal.Signals(number).name

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.last_step = steps.total_steps(trainer)
        # Lightning has installed its handlers by now, and they exit without saving.
        self.handlers.enter_context(signal_handler(STOP_SIGNALS, self._on_signal))
        if start := self._start:
            self._start = {}
            self.checkpointer.description = self.checkpointer.description.model_copy(update={"start": start})
            if self.rules.best == "monitor" and self.monitor in start and module.competes_for_best:
                self._save_scored(trainer, module, start)

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        if not steps.starts_step(trainer, batch_idx):
            return
        self.table.flush()
        now = time.monotonic()
        if now > self.deadline and trainer.global_step > 0:
            self.stop_reason = self.stop_reason or "trainer.max_time"
        by_clock = now - self.saved_at > 60 * (self.rules.every_minutes or float("inf"))
        stop, by_clock = ranks.any_rank(self.stop_reason is not None, by_clock)
        counted = (self.rules.every_steps, self.rules.keep_every_steps)
        if stop or by_clock or any(every and trainer.global_step % every == 0 for every in counted):
            self._save(trainer)
        if stop:
            raise Interrupted(f"Stopped by {self.stop_reason or 'a signal'} after step {trainer.global_step:,}.")

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step >= self.last_step:
            # Lightning validates before an early stop, and so the last step is scored wherever it falls.
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            # It is saved once the loop has begun, so that the checkpoint can be resumed.
            self._start = steps.latest_scores(module, "val") if module.scores_start else {}
        elif not self.guard.is_broken():
            self._save_scored(trainer, module, steps.latest_scores(module, "val"))

    def _save_scored(self, trainer: pl.Trainer, module: Any, scores: dict[str, float]) -> None:
        if not module.competes_for_best:
            self._save(trainer, scores)
            return
        if self.monitor not in scores:
            raise RecipeError(f"monitor={self.monitor} is not among the scores.{nearest(self.monitor, scores)}")
        if best := self.checkpointer.is_best(scores[self.monitor], self.direction):
            self.checkpointer.best_score = scores[self.monitor]
        if best := best or self.rules.best == "last":
            self.best_records = module.records
        self._save(trainer, scores, best)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        self._save(trainer, best=module.competes_for_best and not trainer.enable_validation)

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        self.handlers.close()

    def on_exception(self, trainer: pl.Trainer, module: Any, exception: BaseException) -> None:
        self.handlers.close()

    def _save(self, trainer: pl.Trainer, scores: dict[str, float] | None = None, best: bool = False) -> None:
        step = trainer.global_step
        if (step == self.checkpointer.description.step and not scores) or self.guard.is_broken():
            return
        names = ["best.ckpt"] if best else []
        epoch, into_epoch = divmod(step, self.checkpointer.steps_per_epoch)
        if (every := self.rules.keep_every_epochs) and step and not into_epoch and epoch % every == 0:
            names.append(f"epoch_{epoch:04d}.ckpt")
        if (every := self.rules.keep_every_steps) and step and step % every == 0:
            names.append(f"step_{step:08d}.ckpt")
        self.table.flush()
        # StochasticWeightAveraging adds an epoch of one step, and so ends before the step that Lightning expects.
        overran = bool(self.epochs and step > self.epochs * self.checkpointer.steps_per_epoch)
        # torch reports a dead loader worker from a signal handler, which would break into the save and pass for a
        # damaged file. The loader notices by itself too.
        with signal_handler(CHILD_SIGNALS, lambda *_: None):
            self.checkpointer.save(trainer, names, scores or {}, complete=trainer.should_stop or overran)
            self.saved_at = time.monotonic()
            self.after_save()
