"""What it costs a run to survive: the guards' share of a ResNet-50 step, and memory over a long run."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import wraps

import psutil
import pytorch_lightning as pl

from benchmarks.common import parser, print_table
from lightning_recipes import load_recipe, train
from lightning_recipes.engine.callbacks.checkpointing import CheckpointSchedule
from lightning_recipes.engine.callbacks.nonfinite import NonFiniteGuard

QUIET = {"trainer.enable_progress_bar": False, "trainer.devices": 1}
guard_seconds: dict[int, float] = defaultdict(float)
step_starts: list[float] = []
resident: list[int] = []


class Watch(pl.Callback):
    def on_train_batch_start(self, *arguments: object) -> None:
        step_starts.append(time.perf_counter())

    def on_validation_end(self, *arguments: object) -> None:
        resident.append(psutil.Process().memory_info().rss)


def timed(hook: Callable[..., None]) -> Callable[..., None]:
    """The hooks are timed themselves: the difference between two runs would be lost in their noise."""

    @wraps(hook)
    def wrapper(*arguments: object) -> None:
        start = time.perf_counter()
        hook(*arguments)
        guard_seconds[len(step_starts) - 1] += time.perf_counter() - start

    return wrapper


def main() -> None:
    photos = parser(__doc__).parse_args().data / "imagenet-photos"
    for kind in (NonFiniteGuard, CheckpointSchedule):
        for name in ("on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"):
            setattr(kind, name, timed(getattr(kind, name)))
    watched = QUIET | {"callbacks.watch._target_": f"{__name__}.Watch", "trainer.accelerator": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        epochs = 10 * (load_recipe("demo_classify").trainer.max_epochs or 0)
        train("demo_classify", watched | {"trainer.max_epochs": epochs, "run_dir": f"{folder}/long"})
        early, late = resident[epochs // 10 - 1] / 2**20, max(resident) / 2**20

        guard_seconds.clear()
        step_starts.clear()
        short = {"data.root": photos, "data.batch_size": 16, "trainer.max_steps": 6, "trainer.limit_val_batches": 0}
        train("imagenet_resnet", watched | short | {"run_dir": f"{folder}/short"})
    step = statistics.median(step_starts[n + 1] - step_starts[n] for n in range(1, 5))
    guards = statistics.median(guard_seconds[n] for n in range(1, 5))
    rows: list[list[object]] = [
        [
            "Guards in a ResNet-50 step",
            f"{guards * 1e3:.1f} ms of {step * 1e3:,.0f} ms: {guards / step:.2%}",
        ],
        [
            f"Resident memory, epoch {epochs // 10} and peak of {epochs}",
            f"{early:.0f}, {late:.0f} MiB",
        ],
    ]
    print_table(["", "Measured"], rows)


if __name__ == "__main__":
    main()
