"""What the GPU checks share: their settings, their photos, and callbacks that disturb or watch a run."""

import signal
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image

from lightning_recipes import Run
from lightning_recipes.base.workers import loader_workers


class Skipped(Exception):
    """This machine lacks what the check needs."""


@dataclass(frozen=True)
class Plan:
    device: str
    short: bool
    folder: Path

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def window(self) -> int:
        """Steps in a timed window, and in the warm-up: more than the two batches that each worker has ready."""
        return 1 if self.short else 2 * loader_workers("auto", self.device) + 8

    @cached_property
    def photos(self) -> Path:
        """An epoch outlasts a timing, since the workers prefetch anew at its start."""
        write_photos(self.folder / "photos", 16 if self.short else 128 * 4 * self.window + 16)
        return self.folder / "photos"

    @cached_property
    def few_photos(self) -> Path:
        write_photos(self.folder / "few", 16)
        return self.folder / "few" / "train"

    @cached_property
    def small_photos(self) -> Path:
        write_photos(self.folder / "classes", 160, (96, 72))
        return self.folder / "classes" / "train"

    @cached_property
    def tags(self) -> Path:
        """A table of tags for the photos beside it."""
        write_photos(root := self.folder / "tagged", 160, (96, 72))
        rows = (f"train/{label}/{copy}.jpg,a{label % 2}|b{label % 3}" for label in range(16) for copy in range(10))
        (root / "tags.csv").write_text("\n".join(["path,tags", *rows]))
        return root / "tags.csv"

    def scoring_keys(self, device: str) -> dict[str, Any]:
        keys = {"trainer.accelerator": device, "trainer.devices": 1}
        return keys | ({"trainer.limit_val_batches": 1} if self.short else {})

    def keys(self, steps: int | None = None) -> dict[str, Any]:
        """Overrides for a demo: at its own length, or for so many steps."""
        keys = {"trainer.accelerator": self.device, "trainer.devices": 1, "trainer.enable_progress_bar": False}
        keys |= {"report": False, "data.workers": 2 if self.on_gpu else 0}
        if self.short:
            return keys | {"trainer.max_steps": steps or 2, "trainer.limit_val_batches": 1, "data.batch_size": 8}
        return keys | ({"trainer.max_steps": steps} if steps else {})


def write_photos(root: Path, count: int, size: tuple[int, int] = (500, 375), split: str = "train") -> None:
    """Smooth shapes under some grain, which cost as much to decode as photos of ImageNet's usual size."""
    generator = np.random.default_rng(0)
    for label in range(16):
        coarse = Image.fromarray(generator.integers(256, size=(12, 16, 3), dtype=np.uint8))
        pixels = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC)) + generator.normal(0, 10, (*size[::-1], 1))
        first = root / split / str(label) / "0.jpg"
        first.parent.mkdir(parents=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(first, quality=92)
        for copy in range(1, count // 16):
            first.with_stem(str(copy)).hardlink_to(first)


class SignalAtStep(pl.Callback):
    def __init__(self, step: int) -> None:
        self.step = step

    def on_train_batch_end(self, trainer: pl.Trainer, *rest: object) -> None:
        if trainer.global_step == self.step:
            signal.raise_signal(signal.SIGTERM)


class NanAtStep3(pl.Callback):
    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        first = next(layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d))
        if trainer.global_rank == trainer.world_size - 1:
            first.register_forward_hook(lambda _, __, out: out * torch.nan if trainer.global_step == 2 else out)


class NoWaiting(pl.Callback):
    """From the third step to the sixth, CUDA raises at any call that makes the host wait."""

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *rest: object) -> None:
        if module.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.global_step < 6 else "default")

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, error: BaseException) -> None:
        if module.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def calling(kind: type, **arguments: Any) -> dict[str, Any]:
    return {"callbacks.check": {"_target_": f"{__name__}.{kind.__name__}", **arguments}}


def weights(run: Run, name: str = "last") -> dict[str, torch.Tensor]:
    state = torch.load(run.dir / f"checkpoints/{name}.ckpt", map_location="cpu", weights_only=True)["state_dict"]
    return {key: tensor for key, tensor in state.items() if tensor.is_floating_point()}
