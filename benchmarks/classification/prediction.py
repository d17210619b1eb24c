"""`predict` on JPEG files beside `evaluate` on the same files, and what verifying a checkpoint adds to a start."""

import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

from benchmarks.common import parser, print_table
from lightning_recipes import evaluate, predict, train
from lightning_recipes.base.system import keep_freed_memory
from lightning_recipes.networks.checkpoints import verify_archive


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        work()
    return time.perf_counter() - start


def linked(photos: list[Path], folder: Path, count: int) -> Path:
    for position in range(count):
        target = folder / "ab"[position % 2] / f"{position}.jpg"
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(photos[position % len(photos)])
    return folder


def trained(root: Path, run: Path, keys: dict[str, object]) -> Path:
    keys = keys | {"data.root": root, "data.batch_size": 2, "data.image_size": 224, "trainer.max_steps": 1}
    keys |= {"trainer.limit_val_batches": 0, "report": False, "run_dir": run}
    seconds(lambda: train("demo_classify", keys))
    return run / "checkpoints/last.ckpt"


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--images", type=int, default=1000)
    arguments.add_argument("--repeats", type=int, default=3)
    given = arguments.parse_args()
    photos = sorted(given.data.absolute().glob("imagenet-photos/train/*/*"))
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        few, many = linked(photos, folder / "few", 2), linked(photos, folder / "many", given.images)
        # With a network this small, decoding sets the pace, as it does on a GPU.
        small, rows = trained(few, folder / "small", {"model.args.widths": [2]}), list[list[object]]()
        for workers in (0, os.cpu_count()):
            keys = {"data.workers": workers, "data.batch_size": 32}
            both = (
                partial(predict, small, keys, input=many, output=folder / "labels.csv"),
                partial(evaluate, small, keys | {"data.val_root": many}),
            )
            times = [[seconds(work) for work in both] for _ in range(given.repeats)]
            ours, theirs = (given.images / statistics.median(column) for column in zip(*times, strict=True))
            rows.append([workers, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}×"])
        print_table(["Workers", "`predict`, images a second", "`evaluate`", "Ratio"], rows)

        large = trained(few, folder / "large", {"model.name": "resnet50"})
        line = [sys.executable, "-m", "lightning_recipes", "evaluate", f"checkpoint={large}", f"data.val_root={few}"]
        start = min(seconds(partial(subprocess.run, line, check=True, capture_output=True)) for _ in range(2))
        # `evaluate` checks the description on its first look, and everything when it takes the weights.
        check = statistics.median(seconds(lambda: [verify_archive(large, t) for t in (False, True)]) for _ in range(5))
        row = [f"{large.stat().st_size / 1e6:.0f} MB", f"{start:.2f}", f"{check:.3f}", f"{check / (start - check):.1%}"]
        print_table(["ResNet-50 checkpoint", "`evaluate` on two images, s", "Of which verifying", "Added"], [[*row]])


if __name__ == "__main__":
    main()
