"""The callbacks that show a run's progress: its throughput, its bar, and the line after each validation."""

import math
import time
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar
from tqdm import tqdm

from lightning_recipes.base.console import format_score, progress, say
from lightning_recipes.core import steps


@dataclass
class Timing:
    images: int = 0
    busy: float = 0.0
    waiting: float = 0.0

    @property
    def images_per_second(self) -> float:
        return self.images / max(self.busy + self.waiting, 1e-9)

    @property
    def data_wait(self) -> float:
        return self.waiting / max(self.busy + self.waiting, 1e-9)

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(self.images + other.images, self.busy + other.busy, self.waiting + other.waiting)

    def __str__(self) -> str:
        return f"{self.images_per_second:,.1f} images/s, {self.data_wait:.0%} waiting for data"


class Throughput(pl.Callback):
    """Logs `train/images_per_second` and `train/data_wait`. Validation and saving are left out of both."""

    def __init__(self, batch_size: int) -> None:
        """`batch_size` is the images in a step, over all ranks."""
        self.batch_size, self.last_lap = batch_size, time.perf_counter()
        self.recent, self.earlier = Timing(), Timing()
        """The timings since the last row of the logs, and before it."""

    @property
    def overall(self) -> Timing:
        return self.earlier + self.recent

    def lap(self) -> float:
        """Restarts the stopwatch, and returns what it showed."""
        earlier, self.last_lap = self.last_lap, time.perf_counter()
        return self.last_lap - earlier

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.lap()

    on_train_start = on_validation_end = on_train_epoch_start

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        self.recent.waiting += self.lap()

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # At a logged step the guard has just waited for the GPU, so this lap includes all of its work.
        self.recent.busy += self.lap()
        if not steps.ends_step(trainer, batch_idx):
            return
        self.recent.images += self.batch_size
        if pl_module.logs_step():
            row = {"train/images_per_second": self.recent.images_per_second, "train/data_wait": self.recent.data_wait}
            steps.write_row(trainer, row)
            self.recent, self.earlier = Timing(), self.overall


_SECONDS_BETWEEN_READINGS = 0.2


class RunProgressBar(ProgressBar):
    """One bar for the whole run, so that the time left is the run's. Without a terminal it writes plain lines."""

    def __init__(self, throughput: Throughput | None = None) -> None:
        super().__init__()
        self.throughput, self.enabled, self.read_at = throughput, True, 0.0
        self.bar: tqdm | None = None
        self.scoring_bar: tqdm | None = None

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)), **kwargs)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        total = steps.total_steps(trainer)
        self.bar = progress(
            total=None if math.isinf(total) else total,
            initial=trainer.global_step,
            disable=not self.enabled or total == 1,
            smoothing=0.05,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}",
        )

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        assert self.bar is not None
        if time.monotonic() - self.read_at > _SECONDS_BETWEEN_READINGS:
            self.read_at = time.monotonic()
            # Scores get a line of their own.
            values = {n: v for n, v in trainer.progress_bar_metrics.items() if not n.startswith("val/")}
            parts = [f"{name.removeprefix('train/')} {value:.4g}" for name, value in values.items()]
            parts += [str(self.throughput.overall)] if self.throughput else []
            self.bar.set_postfix_str(", ".join(parts), refresh=False)
        self.bar.set_description_str(_position(trainer, "Step"), refresh=False)
        self.bar.update(trainer.global_step - self.bar.n)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        sanity = trainer.num_sanity_val_batches if trainer.sanity_checking else None
        batches = sanity or (trainer.num_test_batches if trainer.testing else trainer.num_val_batches)
        self.scoring_bar = progress(
            desc="Scoring", total=sum(batches), unit="batch", leave=False, delay=2, disable=not self.enabled
        )

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        assert self.scoring_bar is not None
        self.scoring_bar.update()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert self.scoring_bar is not None
        self.scoring_bar.close()

    on_test_start, on_test_batch_end, on_test_end = on_validation_start, on_validation_batch_end, on_validation_end

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for bar in (self.scoring_bar, self.bar):
            if bar is not None:
                bar.close()


class ScoreLine(pl.Callback):
    """Prints the scores of each validation, whichever bar is in use."""

    def on_validation_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking or pl_module.scores_start:
            scores = steps.latest_scores(pl_module, "val")
            shown = "  ".join(f"{name} {format_score(s)}" for name, s in scores.items() if not name.endswith("/count"))
            when = "Start" if trainer.sanity_checking else _position(trainer, f"Step {trainer.global_step:,}")
            say(f"{when}: {shown}")


def _position(trainer: pl.Trainer, otherwise: str) -> str:
    return otherwise if trainer.max_steps > 0 else f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
