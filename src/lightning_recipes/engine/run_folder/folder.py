"""A run's folder while a job writes to it: claiming it, its summary and result, and repairing it before a resume."""

import itertools
import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import BaseModel

from lightning_recipes.base import ranks
from lightning_recipes.base.atomic import atomic_copy, clear_drafts, locked, remove_empty_dir, unused_name
from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import Damaged, RecipeError
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.text import read_json, write_csv, write_text
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.core.module import TaskModule
from lightning_recipes.core.task import Task, resolve_monitor
from lightning_recipes.data.sampling import per_device_batch
from lightning_recipes.engine.distributed.hardware import Hardware
from lightning_recipes.engine.models import Model
from lightning_recipes.engine.run_folder.result import Result, read_metrics, versions
from lightning_recipes.networks.checkpoints import (
    DESCRIPTION_KEY,
    Description,
    as_checkpoint,
    read_checkpoint,
    read_torch_file,
    verify_safetensors,
    write_torch_file,
)
from lightning_recipes.networks.probing import count_flops
from lightning_recipes.schema.recipe import RecipeConfig

_UNITS = (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))
_WRITTEN_IN_PLACE = ("train.log", "tensorboard", "lightning_logs", "mlflow.db", "mlartifacts")
_SPARE_CHECKPOINTS = ("best.ckpt", "epoch_*.ckpt", "step_*.ckpt")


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
    """Someone else's run may have links where logs are written in place. Checkpoints that were moved are followed."""
    for top in map(run.joinpath, _WRITTEN_IN_PLACE):
        for link in [top] if top.is_symlink() else list(filter(Path.is_symlink, top.rglob("*"))):
            say(f"Note     Removed the link from {link} to {link.readlink()}, so as not to write there.")
            link.unlink()
    for top in filter(Path.is_file, map(run.joinpath, ("tensorboard", "lightning_logs"))):
        raise RecipeError(f"{top} is a file, where the run keeps a folder of logs. Choose another run_dir.")
    if (folder := run / "checkpoints").is_symlink() and not (folder / "last.ckpt").is_file():
        raise RecipeError(f"{folder} is a link to {folder.readlink()}, which holds no last.ckpt. Remove the link.")


def new_folder(parent: Path) -> Path:
    """Makes a folder that is named by the time, which no other job gets."""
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
        """Returns `last.ckpt`, once it is the newest sound checkpoint. `direction` is the monitored score's."""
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
        """Writes result.json, with the scores of `best.ckpt`."""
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
    """Adds to `best.ckpt` what the task learns from the final weights. One rank calls it.

    A run that is killed before this gets them when it is resumed, without `data`.
    """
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


class Summary(BaseModel):
    """What a run says of itself when it starts. summary.json keeps it for the report."""

    format_version: int = 1
    network: str
    data: str
    labels: str | None = None
    batch: str
    devices: str
    speed: str | None = None
    """It is known once training has ended."""

    @classmethod
    def of(cls, config: RecipeConfig, module: TaskModule, data: TaskDataModule, hardware: Hardware) -> "Summary":
        weights = config.init_from or config.model.pretrained or "random weights"
        weights = "its published weights" if weights == "main" else weights  # The hub's default revision.
        parameters = sum(parameter.numel() for parameter in module.network.parameters())
        passes, size = config.trainer.accumulate_grad_batches, module.spec.example().shape[2:]
        each = per_device_batch(config.data.batch_size, hardware.world_size, passes)
        return cls(
            network=f"{config.model.target or config.model.name} from {weights}: {_rounded(parameters)} parameters, "
            f"{_rounded(count_flops(module.network, module.spec))} FLOPs at {size[0]}×{size[1]}",
            data=data.summary(),
            labels=getattr(data, "labels_summary", None),
            batch=f"{config.data.batch_size} a step, {each} per device" + f" in each of {passes} passes" * (passes > 1),
            devices=f"{hardware}, precision {hardware.precision}",
        )

    @classmethod
    def read(cls, run: Path) -> "Summary | None":
        """Returns None for a run that has none, or a damaged one: a report can do without it."""
        try:
            return cls.model_validate(read_json(run / "summary.json"))
        except (RecipeError, ValueError):
            return None

    def write(self, run: Path) -> None:
        write_text(run / "summary.json", json.dumps(self.model_dump(), indent=2) + "\n")

    def lines(self) -> list[str]:
        facts = self.model_dump(exclude={"format_version"}, exclude_none=True)
        return [f"{name.title():<8} {text}" for name, text in facts.items()]


def _rounded(count: float) -> str:
    return next((f"{count / size:.3g}{unit}" for unit, size in _UNITS if count >= size), str(count))


class _Saved(NamedTuple):
    path: Path
    description: Description
    had_best: bool
    """Whether weights competed for `best.ckpt` by then. Those of int8's float phase do not."""


def recover(run: Path, monitor: str, direction: str | None) -> dict[str, float | None]:
    """Make `last.ckpt` the newest sound checkpoint, and `best.ckpt` the best one. Damaged files are set aside.

    `direction` is None where the newest weights are the best. Returns the `best_score` if `best.ckpt` was lost.
    """
    clear_drafts(run)
    last = _restore_last(run / "checkpoints")
    _restore_metrics(run / "metrics.csv")
    return _restore_best(last, monitor, direction) if last else {}


def _read_saved(path: Path, verify: bool = True) -> _Saved:
    content = read_torch_file(path, verify)
    description = as_checkpoint(path, content).description
    state = content.get("callbacks", {}).get("Checkpointer", {})
    return _Saved(path, description, state.get("best_score") is not None)


def _verify_with_shards(path: Path) -> _Saved:
    saved = _read_saved(path)
    if not saved.description.shards:
        return saved
    folder = path.with_name(Path(saved.description.shards).name)
    for needed in (folder, *(folder / name for name in saved.description.shard_files)):
        if not needed.exists():
            raise Damaged(f"{needed} is missing. It belongs to {path.name}, and a resume needs both.")
    for file in folder.glob("*.safetensors"):
        verify_safetensors(file)
    return saved


def _list_saved(folder: Path, patterns: tuple[str, ...]) -> list[_Saved]:
    """Returns the checkpoints whose description can be read, newest first."""
    found = []
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        try:
            found.append(_read_saved(path, verify=False))
        except Damaged as error:
            warn(str(error))
    return sorted(found, key=lambda saved: -saved.description.step)


def _restore_last(folder: Path) -> _Saved | None:
    last, problem = folder / "last.ckpt", f"{folder / 'last.ckpt'} is missing."
    if last.exists():
        try:
            return _verify_with_shards(last)
        except Damaged as error:
            problem = str(error)
    for other in _list_saved(folder, _SPARE_CHECKPOINTS):
        try:
            _verify_with_shards(other.path)
        except Damaged as error:
            warn(str(error))
            continue
        warn(
            f"{problem}\nContinuing from {other.path.name}, the newest sound checkpoint, at step "
            f"{other.description.step:,}.{_set_aside(last)}"
        )
        atomic_copy(other.path, last)
        return other._replace(path=last)
    if any(any(folder.glob(pattern)) for pattern in (last.name, *_SPARE_CHECKPOINTS)):
        raise RecipeError(
            f"{problem}\nThe run has no sound checkpoint to continue from. To train it from the start, remove {folder}."
        )
    say("Note     The run has no checkpoint, so it starts from step 0.")
    return None


def _restore_best(last: _Saved, monitor: str, direction: str | None) -> dict[str, float | None]:
    best = last.path.with_name("best.ckpt")
    if best.exists():
        try:
            _read_saved(best)
            return {}
        except Damaged as error:
            problem = f"{error}{_set_aside(best)}"
    elif last.had_best:
        problem = f"{best} is missing."
    else:
        return {}
    scored = [
        (score, saved)
        for saved in _list_saved(best.parent, (last.path.name, *_SPARE_CHECKPOINTS))
        if saved.had_best and math.isfinite(score := _score(saved.description.metrics, monitor))
    ]
    if direction:
        scored.sort(key=lambda entry: entry[0], reverse=direction == "max")
    for score, saved in scored:
        try:
            _read_saved(saved.path)
        except Damaged:
            continue
        atomic_copy(saved.path, best)
        warn(
            f"{problem}\nIt is now a copy of {saved.path.name}, the best that is left, from step "
            f"{saved.description.step:,}."
        )
        return {"best_score": score}
    warn(f"{problem}\nThe next validation writes a new one.")
    return {"best_score": None}


def _score(metrics: dict[str, int | float], monitor: str) -> float:
    return metrics.get(resolve_monitor(monitor, [name.rpartition("/")[0] for name in metrics]), math.nan)


def _restore_metrics(path: Path) -> None:
    table = read_metrics(path)
    if table.damaged:
        warn(f"{path} is damaged, and continues with the {len(table.rows):,} rows that are sound.{_set_aside(path)}")
        write_csv(path, table.columns, table.rows)


def _set_aside(path: Path) -> str:
    """Rename a damaged file, and return a sentence that says so."""
    if not path.exists():
        return ""
    try:
        return f" It is kept as {path.replace(unused_name(path.with_name(f'{path.name}.damaged'))).name}."
    except OSError as error:
        raise RecipeError(f"Cannot rename {path}: {error.strerror}.") from None
