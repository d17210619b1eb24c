"""Writing a run's checkpoints, and putting a resumed loop back where one was taken."""

import math
import secrets
import shutil
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.plugins import CheckpointIO

from lightning_recipes.core import ranks
from lightning_recipes.core.checkpoints import (
    DESCRIPTION_KEY,
    Description,
    read_checkpoint,
    read_torch_file,
    write_torch_file,
)
from lightning_recipes.core.errors import RecipeError
from lightning_recipes.core.files import PARTIAL, replacing


class SafeCheckpointIO(CheckpointIO):
    """Lightning's own writer copies over the old file when its temporary folder is on another disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_torch_file(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        return read_torch_file(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class Checkpointer(pl.Callback):
    """Saves `last.ckpt` when told to, and copies it to `best.ckpt` and to periodic checkpoints."""

    def __init__(self, folder: Path, description: Description, steps_per_epoch: int) -> None:
        """`description` is the resumed checkpoint's, or one for step 0."""
        self.folder, self.description, self.steps_per_epoch = folder, description, steps_per_epoch
        self.best_score: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score = state_dict["best_score"]

    def improves(self, score: float, direction: str) -> bool:
        """Whether a score is the best so far, which it then is. Ties go to the later, longer-trained weights."""
        best = self.best_score
        if best is None or math.isnan(best) or (score >= best if direction == "max" else score <= best):
            self.best_score = score
            return True
        return False

    def save(self, trainer: pl.Trainer, also: list[str], metrics: dict[str, float], complete: bool) -> None:
        """Every rank must call it. `last.ckpt` is replaced last, so a kill before that repeats all of this."""
        module: Any = trainer.lightning_module
        shards = None
        if module.has_shards:
            shards = ranks.once(lambda: self._new_shard_folder(trainer.global_step))
            module.save_shards(self.folder / shards)
            ranks.gather(None)
        changes = {"step": trainer.global_step, "metrics": metrics, "shards": shards, "complete": complete}
        changes |= {"weights_prefix": module.weights_prefix, "weights_variant": module.weights_variant}
        self.description = self.description.model_copy(update=changes)
        newest = self.folder / f".newest{PARTIAL}"
        trainer.save_checkpoint(newest, weights_only=False)
        ranks.once(lambda: self._publish(newest, also))

    def _new_shard_folder(self, step: int) -> str:
        name = f"shards-{step}-{secrets.token_hex(4)}"
        try:
            (self.folder / name).mkdir(parents=True)
        except OSError as error:
            raise RecipeError(f"Cannot write {self.folder / name}: {error.strerror}.") from error
        return name

    def _publish(self, newest: Path, also: list[str]) -> None:
        for name in also:
            with replacing(self.folder / name) as draft:
                shutil.copyfile(newest, draft)
        newest.replace(self.folder / "last.ckpt")
        self._tidy()

    def on_fit_start(self, trainer: pl.Trainer, module: Any) -> None:
        ranks.once(self._tidy)

    def on_exception(self, trainer: pl.Trainer, module: Any, exception: BaseException) -> None:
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

    def on_save_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        description = self.description
        if description.step != trainer.global_step:  # Another callback's own checkpoint.
            description = description.model_copy(update={"step": trainer.global_step, "metrics": {}, "shards": None})
        checkpoint[DESCRIPTION_KEY] = description.model_dump()

    def on_load_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Derive the loop's counters from the step.

        The saved ones depend on the hook that saved them and on the accumulation, and Lightning's guesses
        about them can skip or repeat part of an epoch.
        """
        step, passes = checkpoint["global_step"], trainer.accumulate_grad_batches
        epoch, into_epoch = divmod(step, self.steps_per_epoch)
        saved = checkpoint["loops"]["fit_loop"]
        checkpoint["loops"]["fit_loop"] = {key: value for key, value in saved.items() if "optim_progress" in key} | {
            "epoch_progress": _counters(epoch, epoch, under_way=into_epoch > 0),
            "epoch_loop.batch_progress": _counters(step * passes, into_epoch * passes) | {"is_last_batch": False},
            "epoch_loop.state_dict": {"_batches_that_stepped": step},
        }

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        if self.description.shards:
            folder = self.folder / self.description.shards
            if not folder.is_dir():
                raise RecipeError(f"{folder} is missing. It belongs to last.ckpt, and a resume needs both.")
            module.load_shards(folder)


def _counters(total: int, current: int, under_way: bool = False) -> dict[str, Any]:
    return {
        span: {"ready": done + under_way, "started": done + under_way, "processed": done, "completed": done}
        for span, done in (("total", total), ("current", current))
    }


def _shards_of(path: Path) -> str | None:
    try:
        return read_checkpoint(path).description.shards
    except RecipeError:  # Someone else's file.
        return None
