"""Degraded training patches a CPU-second beside clean ones, and the share of a CPU run that making them takes.

Each loader has no worker. The share is of one thread's time over steps of the recipe's own network and optimizer.
"""

import time
from pathlib import Path

import torch

from benchmarks.common import native_bf16, parser, print_table
from lightning_recipes import load_recipe
from lightning_recipes.core.optimization import build_optimizer
from lightning_recipes.super_resolution import SuperResolutionDataModule, SuperResolutionModule

CASES = [("sr_photo", {}), ("sr_photo", {"data.scale": 4, "data.patch_size": 64}), ("denoise", {})]


def loader(recipe: str, keys: dict, photos: Path):
    config = load_recipe(recipe, keys | {"data.root": photos, "data.workers": 0, "data.skip_small": True})
    arguments = {"augment": config.augment, "degrade": config.degrade, "border": config.scoring.border}
    return config, iter(SuperResolutionDataModule(**config.data.model_dump(), **arguments).train_dataloader())


def patches_a_second(batches, count: int) -> float:
    for _ in range(20):  # Maps the images.
        next(batches)
    start = time.process_time()
    return sum(len(next(batches)["image"]) for _ in range(count)) / (time.process_time() - start)


def waiting(config, batches, steps: int) -> float:
    module = SuperResolutionModule(config.model.model_dump(), config.data.scale)
    optimizer, spans = build_optimizer(module.parameter_groups(), config.optimizer), []
    for _ in range(steps + 2):
        start, batch, loaded = time.process_time(), next(batches), time.process_time()
        with torch.autocast("cpu", enabled=native_bf16()):
            loss = module.losses(batch)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        spans.append((loaded - start, time.process_time() - start))
    waited, total = map(sum, zip(*spans[2:], strict=True))
    return waited / total


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--batches", type=int, default=100, help="for each loader; a tenth as many steps")
    given, rows = arguments.parse_args(), []
    torch.set_num_threads(1)
    for recipe, keys in CASES:
        photos = given.data / "imagenet-photos"
        config, degraded = loader(recipe, keys, photos)
        # At ×1 a loader needs some degradation, so all but a millionth of the patches are clean.
        clean = loader(recipe, keys | {"degrade.clean": 1 - 1e-6}, photos)[1]
        rates = [patches_a_second(batches, given.batches) for batches in (clean, degraded)]
        shares = [waiting(config, batches, max(1, given.batches // 10)) for batches in (clean, degraded)]
        name = f"{recipe}, ×{config.data.scale}, patches of {config.data.patch_size}"
        rows.append([name, *(f"{rate:,.0f}" for rate in rates), *(f"{share:.1%}" for share in shares)])
    print_table(["", "Clean patches/s", "Degraded patches/s", "Waiting, clean", "Waiting, degraded"], rows)


if __name__ == "__main__":
    main()
