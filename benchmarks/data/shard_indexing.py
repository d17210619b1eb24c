"""Time and memory to start on 130,000 and 1.3M samples in shards, the first time and later (median of three).

A start is the whole `ClassificationDataModule`, in a fresh process. The images are tiny JPEGs in the page cache, so no
disk is measured. Tar and Parquet shards are hard links to one of 10,000 samples; RecordIO is one file, as face sets
are. It needs about 3 GB of scratch space. Linux only.
"""

import argparse
import io
import os
import pickle
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from PIL import Image

from benchmarks.common import in_new_process, print_table, resident
from benchmarks.data.indexing import CLASSES
from benchmarks.data.shard_writers import WRITERS, Sample
from lightning_recipes.classification.data import ClassificationDataModule

PER_SHARD = 10_000


def samples(count: int) -> Iterator[Sample]:
    file = io.BytesIO()
    Image.linear_gradient("L").resize((16, 16)).save(file, "JPEG")
    # Decoders ignore what follows a JPEG's end, and it makes each sample's bytes its own.
    return ((f"n{at % CLASSES:08d}_{at}", file.getvalue() + b"%d" % at, at % CLASSES) for at in range(count))


def make(root: Path, kind: str, count: int) -> None:
    root.mkdir(parents=True, exist_ok=True)
    WRITERS[kind](first := root / f"train-0000.{kind}", samples(count if kind == "rec" else PER_SHARD))
    for number in range(1, 1 if kind == "rec" else count // PER_SHARD):
        if not (link := root / f"train-{number:04d}.{kind}").exists():
            os.link(first, link)
    WRITERS[kind](root / f"val.{kind}", samples(CLASSES))


def start(root: Path) -> tuple[float, float, float]:
    """Seconds, peak MB, and the bytes that stay in memory for each sample."""
    before, began = resident("VmRSS", reset_peak=True), time.perf_counter()
    with redirect_stdout(io.StringIO()):
        data = ClassificationDataModule(root)
    seconds, peak = time.perf_counter() - began, (resident("VmHWM") - before) / 1e6
    return seconds, peak, len(pickle.dumps(data)) / len(data.train_set)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--samples", type=int, default=130_000, help="the smaller set; the larger is ten times that")
    arguments.add_argument("--formats", nargs="+", choices=list(WRITERS), default=["tar", "parquet", "rec"])
    arguments.add_argument("--keep", type=Path, help="a folder that keeps the shards between runs")
    arguments.add_argument("--make-only", action="store_true")
    given, rows = arguments.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LIGHTNING_RECIPES_CACHE"] = cache = f"{scratch}/cache"
        for kind in given.formats:
            for count in (given.samples, 10 * given.samples):
                root = (given.keep or Path(scratch)).absolute() / f"{kind}-{count}"
                if not (root / f"val.{kind}").exists():
                    in_new_process(make, root, kind, count)
                if given.make_only:
                    continue
                first, peak, size = in_new_process(start, root)
                second = statistics.median(in_new_process(start, root)[0] for _ in range(3))
                shutil.rmtree(cache)
                times = [f"{first:.2f}", f"{first / count * 1e6:.1f}", f"{second:.2f}", f"{second / first:.3f}"]
                rows.append([f".{kind}", f"{count:,}", *times, f"{peak:.0f}", f"{size:.0f}"])
                print(rows[-1], flush=True)
    header = ["First start, s", "µs a sample", "Second start, s", "Second ÷ first", "Peak MB", "Bytes a sample"]
    print_table(["Format", "Samples", *header], rows)


if __name__ == "__main__":
    main()
