"""A run's folder while a job writes to it."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

import torch

from lightning_recipes.base import ranks
from lightning_recipes.base.atomic import locked, remove_empty_dir
from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import absolute
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.core.task import Task, resolve_monitor
from lightning_recipes.engine.models import Model
from lightning_recipes.engine.run_folder.recovery import recover
from lightning_recipes.engine.run_folder.result import Result, versions
from lightning_recipes.networks.checkpoints import DESCRIPTION_KEY, read_checkpoint, read_torch_file, write_torch_file
from lightning_recipes.schema.recipe import RecipeConfig


def refuse_used_folder(path: Path) -> None:
    if path.is_file():
        raise RecipeError(f"run_dir={path} is a file.")
    for name in ("config.yaml", "result.json", "metrics.csv", "checkpoints"):
        if os.path.lexists(path / name):
            raise RecipeError(
                f"run_dir={path} already holds a run ({name}). Continue it with resume={path}, or choose another "
                "folder."
            )
    for name in ("report.html", "summary.json", "pictures.json"):
        if (path / name).exists():
            raise RecipeError(f"run_dir={path} holds a {name}, which the run would replace. Choose another folder.")


def _remove_links(run: Path) -> None:
    """Someone else's run may have links where ours are written in place. Checkpoints that were moved are followed."""
    for name in ("train.log", "tensorboard"):
        if (run / name).is_symlink():
            say(f"Note     Removed the link from {run / name} to {(run / name).readlink()}, so as not to write there.")
            (run / name).unlink()
    if (folder := run / "checkpoints").is_symlink() and not (folder / "last.ckpt").is_file():
        raise RecipeError(f"{folder} is a link to {folder.readlink()}, which holds no last.ckpt. Remove the link.")


def new_folder(parent: Path) -> Path:
    """A folder named by the time, which no other job gets."""
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        folder = absolute(parent / (stamp if attempt == 1 else f"{stamp}_{attempt}"))
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            if not folder.is_dir():
                raise RecipeError(f"Cannot create {folder}: {error.strerror}. Set run_dir=DIR.") from None
        else:
            break
    return folder


class RunFolder:
    """Every rank holds one and calls it alike. Rank 0 alone touches the disk."""

    def __init__(self, config: RecipeConfig, held: ExitStack) -> None:
        """`held` keeps the folder's lock until the job ends."""
        self.config, self.held, self.path = config, held, Path(config.run_dir or "")
        self.resuming = config.resume not in (None, "auto")
        self.corrected: dict[str, float | None] = {}
        """What no longer holds of the Checkpointer's saved state."""
        if self.resuming:
            ranks.run_on_rank_zero(lambda: held.enter_context(locked(self.path)))
        elif config.run_dir:
            ranks.run_on_rank_zero(lambda: refuse_used_folder(self.path))

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint_to_resume(self, direction: str) -> Path | None:
        """`last.ckpt`, once it is the newest sound checkpoint. `direction` is the monitored score's."""
        if not self.resuming:
            return None
        by_score = direction if self.config.checkpointing.best == "monitor" else None
        self.corrected = ranks.run_on_rank_zero(lambda: recover(self.path, self.config.monitor, by_score))
        last = self.checkpoints / "last.ckpt"
        return last if last.is_file() else None

    @contextmanager
    def claiming(self) -> Iterator[None]:
        """Make and lock the folder of a new run. If the block refuses the run, it is removed again."""

        def claim() -> Path:
            path = self.path if self.config.run_dir else new_folder(Path("outputs", self.config.recipe))
            if not self.resuming:
                self.held.enter_context(locked(path))
                refuse_used_folder(path)
            _remove_links(path)
            return path

        self.path = ranks.run_on_rank_zero(claim)
        try:
            yield
        except RecipeError:
            if not self.resuming:
                with suppress(OSError):
                    remove_empty_dir(self.path)
            raise

    def write_result(
        self, status: str, monitor: str, direction: str, step: int, error: str | None = None
    ) -> Result | None:
        """result.json, with the scores of `best.ckpt`."""
        if ranks.rank() != 0:
            return None
        file = self.checkpoints / "best.ckpt"
        best = read_checkpoint(file, verify=False).description if file.is_file() else None
        names = [name.rpartition("/")[0] for name in (best.metrics if best else ())]
        result = Result.model_validate(
            {
                "task": self.config.task,
                "recipe": self.config.recipe,
                "status": status,
                "monitor": resolve_monitor(monitor, names),
                "direction": direction,
                "step": step,
                "best_step": best and best.step,
                "weights": best and best.weights_variant,
                "metrics": best.metrics if best else {},
                "start": best.start if best else {},
                "error": error,
                "versions": versions(),
            }
        )
        result.write(self.path / "result.json")
        return result


def add_final_facts(task: Task, best: Path, data: TaskDataModule | None, device: torch.device) -> None:
    """For one rank to call. A run that is killed before this gets them when it is resumed, without `data`."""
    facts = task.facts_type.model_validate(read_checkpoint(best, verify=False).description.facts)
    if not task.lacks_final_facts(facts):
        return
    with torch.random.fork_rng(devices=[]):
        model = Model(task.config, read_checkpoint(best))
        data = data or task.data(model.spec, ["train", "val"] if task.config.trainer.validates else ["train"], facts)
        module = task.module(model.build_network(facts), model.spec, facts, training=False)
        facts = task.final_facts(module.to(device).eval(), data, facts)
    content = read_torch_file(best, verify=False)
    content[DESCRIPTION_KEY]["facts"] = facts.model_dump(mode="json")
    write_torch_file(best, content)
