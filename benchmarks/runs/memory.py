"""Memory follows the job: four cases that once took gigabytes, at their size and at a tenth of it. Linux only.

Each runs in a fresh process, with the command line's allocator settings and, as the baseline, with glibc's own.
The figure is the peak above the imported libraries. It makes its own data.
"""

import argparse
import io
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.common import in_new_process, print_table, resident
from lightning_recipes import RecipeError, evaluate, load, predict, train
from lightning_recipes.base.system import keep_freed_memory
from lightning_recipes.reid.metrics import RetrievalScores

CLASSES, VALIDATION_IMAGES = 20_000, 20_000


def prepare(folder: Path) -> None:
    """A classifier of 20,000 classes, and two sets to score it on."""
    generator = np.random.default_rng(0)
    for name in "ab":
        (folder / "data" / name).mkdir(parents=True)
        for count in range(4):
            Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
                folder / f"data/{name}/{count}.png"
            )
    for count in (VALIDATION_IMAGES, VALIDATION_IMAGES // 10):
        (folder / f"val{count}/a").mkdir(parents=True)
        for position in range(count):
            os.link(folder / f"data/a/{position % 4}.png", folder / f"val{count}/a/{position}.png")
    keys = {"data.root": folder / "data", "data.num_classes": CLASSES, "data.batch_size": 256, "data.image_size": 8}
    keys |= {"trainer.max_steps": 1, "trainer.limit_val_batches": 0, "trainer.accelerator": "cpu", "report": False}
    train("demo_classify", keys | {"model.args.widths": [16], "run_dir": folder / "run"})


def rerank(folder: Path, share: float) -> str:
    queries, gallery = int(2_000 * share), int(50_000 * share)
    generator = torch.Generator().manual_seed(0)
    identities = torch.randint(queries, (queries + gallery,), generator=generator)
    features = torch.randn(queries, 128, generator=generator)[identities]
    features += torch.randn(features.shape, generator=generator)
    metric, is_query = RetrievalScores({"rerank": True}), torch.arange(len(features)) < queries
    metric.update(features, identities, None, is_query, ~is_query)
    metric.compute()
    return f"Re-ranking {queries:,} queries against {gallery:,} images"


def validate(folder: Path, share: float) -> str:
    count = int(VALIDATION_IMAGES * share)
    evaluate(folder / "run", {"data.val_root": folder / f"val{count}", "trainer.accelerator": "cpu"})
    return f"Validating {count:,} images of {CLASSES:,} classes"


def strip(folder: Path, share: float) -> str:
    Image.new("RGB", (width := int(20_000 * share), 1)).save(folder / "strip.png")
    keys = {"data.image_size": 224, "trainer.accelerator": "cpu"}
    predict(folder / "run", keys, input=folder / "strip.png", output=folder / "strip.csv")
    return f"Predicting a {width}×1 PNG at 224"


def giant(folder: Path, share: float) -> str:
    content, width = torch.load(folder / "run/checkpoints/last.ckpt"), int(10_000 * share**0.5)
    content["lightning_recipes"]["config"]["model"]["args"]["widths"] = [width]
    torch.save(content, folder / "giant.ckpt")
    with suppress(RecipeError):
        load(folder / "giant.ckpt")
        raise AssertionError("The checkpoint was not refused.")
    return f"Refusing a checkpoint that asks for {(9 * width + CLASSES) * width / 1e6:,.0f}M parameters"


def measured(work: Callable[..., Any], tuned: bool, *arguments: Any) -> tuple[str, float, float]:
    if tuned:
        keep_freed_memory()
    before, start = resident("VmRSS", reset_peak=True), time.process_time()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        title = work(*arguments)
    return title, (resident("VmHWM") - before) / 1e6, time.process_time() - start


def main() -> None:
    cases = {case.__name__: case for case in (rerank, validate, strip, giant)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases)}; by default all")
    rows: list[list[object]] = []
    with tempfile.TemporaryDirectory() as name:
        in_new_process(measured, prepare, False, folder := Path(name))
        for case in parser.parse_args().cases or cases:
            for share in (1, 0.1):
                (title, ours, seconds), plain = (
                    in_new_process(measured, cases[case], on, folder, share) for on in (True, False)
                )
                rows.append([title, f"{ours:,.0f}", f"{plain[1]:,.0f}", f"{ours / plain[1]:.2f}×", f"{seconds:.1f}"])
    print_table(["Case", "Peak MB", "With glibc's defaults", "Ratio", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
