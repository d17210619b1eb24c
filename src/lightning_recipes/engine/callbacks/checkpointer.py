"""Writing a run's checkpoints, and putting a resumed loop back where one was taken."""

import math
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from lightning_recipes.base import internals, ranks
from lightning_recipes.base.atomic import PARTIAL, atomic_file
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.core.module import TaskModule
from lightning_recipes.networks.checkpoints import (
    DESCRIPTION_KEY,
    Description,
    read_checkpoint,
)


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
        """Ties go to the later, longer-trained weights."""
        best = self.best_score
        return best is None or math.isnan(best) or (score >= best if direction == "max" else score <= best)

    def save(self, trainer: pl.Trainer, also: list[str], metrics: dict[str, float], complete: bool) -> None:
        """Every rank must call it. `last.ckpt` is replaced last, so a kill before that repeats all of this."""
        module = trainer.lightning_module
        shards, files = None, []
        if isinstance(module, TaskModule) and module.has_shards:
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
            with atomic_file(self.folder / name) as draft:
                shutil.copyfile(newest, draft)
        newest.replace(self.folder / "last.ckpt")
        self._tidy()

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        ranks.run_on_rank_zero(self._tidy)

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        if trainer.is_global_zero:
            self._tidy()

    def _tidy(self) -> None:
        """Remove what no checkpoint uses. After a failed save, it may be what keeps the disk full."""
        for leftover in self.folder.glob(f".*{PARTIAL}"):
            leftover.unlink()
        if not (folders := list(self.folder.glob("shards-*"))):
            return
        used = {path.name: _shards_of(path) for path in self.folder.glob("*.ckpt")}
        if used.get("last.ckpt", "absent"):  # If it cannot be read just now, any of them may be its own.
            for unused in (folder for folder in folders if folder.name not in used.values()):
                shutil.rmtree(unused, ignore_errors=True)

    def on_save_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        description = self.description
        if description.step != trainer.global_step:  # Another callback's own checkpoint.
            changes = {"step": trainer.global_step, "metrics": {}, "shards": None, "shard_files": []}
            description = description.model_copy(update=changes | _weights_of(module))
        checkpoint[DESCRIPTION_KEY] = description.model_dump()

    def on_load_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        internals.set_loop_position(checkpoint, self.steps_per_epoch, trainer.accumulate_grad_batches)
        # A ModelCheckpoint deletes the files that its state names, if their paths start in its folder.
        states = checkpoint.get("callbacks", {})
        for key in [key for key, state in states.items() if "ModelCheckpoint" in str(key) and "/../" in str(state)]:
            del states[key]

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self.description.shards and isinstance(module, TaskModule):
            folder = self.folder / self.description.shards
            if not folder.is_dir():
                raise RecipeError(f"{folder} is missing. It belongs to last.ckpt, and a resume needs both.")
            module.load_shards(folder)


def _weights_of(module: pl.LightningModule) -> dict[str, Any]:
    """Where the weights that `load` returns lie in the module's state dict."""
    if not isinstance(module, TaskModule):
        return {"weights_prefix": ""}
    return {"weights_prefix": module.weights_prefix, "weights_variant": module.weights_variant}


def _shards_of(path: Path) -> str | None:
    try:
        return read_checkpoint(path, verify=False).description.shards
    except RecipeError:  # Someone else's file.
        return None
