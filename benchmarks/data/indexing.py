"""Time and memory to index 130,000 and 1.3M files, and what workers and ranks then pay for the index.

The files are hard links in 1,000 class folders. They are made under FOLDER on the first run and left there. Linux only.
"""

import argparse
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image
from torchvision.datasets import ImageFolder

from benchmarks.common import in_new_process, print_table, resident
from lightning_recipes import train
from lightning_recipes.base import ranks
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.engine.distributed.hardware import Hardware
from lightning_recipes.engine.distributed.launch import on_every_rank

CLASSES = 1000


def make(root: Path, count: int) -> None:
    """`train` and a small `val` in class folders, and `files.csv`, which labels the same training files."""
    if (root / "files.csv").exists():
        return
    rows = ["path,label"]
    for number in range(CLASSES):
        name = f"n{number:08d}"
        sources = [f"val/{name}/{blue}.png" for blue in range(2)]
        paths = [f"train/{name}/{name}_{position:05d}.png" for position in range(count // CLASSES)]
        rows += [f"{path},{name}" for path in paths + sources]
        if (root / paths[-1]).exists():  # From a run that was stopped.
            continue
        for split in ("train", "val"):
            shutil.rmtree(root / split / name, ignore_errors=True)
            (root / split / name).mkdir(parents=True)
        for blue, source in enumerate(sources):
            Image.new("RGB", (32, 32), (number % 32 * 8, number // 32 * 8, blue)).save(root / source)
        for position, path in enumerate(paths):
            os.link(f"{root}/{sources[position % 2]}", f"{root}/{path}")
    (root / "files.csv").write_text("\n".join(rows))


def unshared() -> int:
    """The bytes that this process alone holds."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty"))


INDEXES: dict[str, Callable[[Path], Any]] = {
    "Class folders": lambda root: ClassificationDataModule(root),
    "Class folders, validation set cut from them": lambda root: ClassificationDataModule(root / "train"),
    "A label file": lambda root: ClassificationDataModule(root / "files.csv"),
    "torchvision's `ImageFolder`": lambda root: ImageFolder(root / "train"),
}
_index: Any = None


def measure(kind: str, root: Path) -> tuple[float, float, float, float]:
    """Seconds, peak memory, size, and the memory that a worker stops sharing when it visits every sample."""
    global _index
    before, start = resident("VmRSS", reset_peak=True), time.perf_counter()
    _index = INDEXES[kind](root)
    seconds, peak = time.perf_counter() - start, (resident("VmHWM") - before) / 1e6
    return seconds, peak, len(pickle.dumps(_index)) / 1e6, in_new_process(visit)


def visit() -> float:
    before = unshared()
    if isinstance(_index, ImageFolder):
        for _path, _label in _index.samples:
            pass
    else:
        samples = _index.train_set
        for position in range(len(samples)):
            samples.files.name(position), samples.labels[position]
    return (unshared() - before) / 1e6


def listings(root: Path, run: str) -> list[int]:
    """Train for a step, and count how often each rank lists one class folder."""
    seen, folder = [], str(root / "train" / f"n{CLASSES - 1:08d}")
    sys.addaudithook(lambda event, given: seen.append(1) if event == "os.scandir" and str(given[0]) == folder else None)
    keys = {"trainer.max_steps": 1, "trainer.devices": 2, "trainer.accelerator": "cpu", "trainer.limit_val_batches": 1}
    train("demo_classify", {"data.root": root, "data.workers": 1, "run_dir": run, **keys})
    return ranks.gather(len(seen))


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument(
        "--folder", type=Path, default=Path(tempfile.gettempdir(), "indexing"), help="a scratch folder"
    )
    arguments.add_argument("--files", type=int, default=130_000, help="the smaller set; the larger has ten times that")
    arguments.add_argument("--make-only", action="store_true")
    options = arguments.parse_args()
    roots = {count: options.folder.absolute() / str(count) for count in (options.files, 10 * options.files)}
    for count, root in roots.items():
        make(root, count)
    if options.make_only:
        return
    rows: list[list[object]] = []
    for kind in INDEXES:
        small, large = (in_new_process(measure, kind, root) for root in roots.values())
        growth = [f"{a:.{d}f} → {b:.{d}f} ({b / a:.1f}×)" for a, b, d in zip(small, large, (2, 0, 1), strict=False)]
        rows.append([kind, *growth, f"{large[3]:.0f}"])
        print(rows[-1], flush=True)
    print_table(["", "Seconds", "Peak MB", "Index MB", "MB a worker copies"], rows)
    from benchmarks.data import indexing  # The ranks import the function by name, and cannot from `__main__`.

    with tempfile.TemporaryDirectory() as run:
        two = Hardware("cpu", (0, 1), 1, "32-true")
        counts = on_every_rank(two, indexing.listings, roots[10 * options.files], run)
    print(f"Times that each of two ranks listed a class folder: {counts}")


if __name__ == "__main__":
    main()
