"""Putting a run's folder in order before a resume, when some of its files are missing or damaged."""

import math
from pathlib import Path
from typing import NamedTuple

from lightning_recipes.base.atomic import atomic_copy, clear_drafts, unused_name
from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import Damaged, RecipeError
from lightning_recipes.base.text import write_csv
from lightning_recipes.core.task import resolve_monitor
from lightning_recipes.engine.run_folder.result import read_metrics
from lightning_recipes.networks.checkpoints import Description, as_checkpoint, read_torch_file, verify_safetensors

_OURS = ("best.ckpt", "epoch_*.ckpt", "step_*.ckpt")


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


def _opened(path: Path, verify: bool = True) -> _Saved:
    content = read_torch_file(path, verify)
    description = as_checkpoint(path, content).description
    state = content.get("callbacks", {}).get("Checkpointer", {})
    return _Saved(path, description, state.get("best_score") is not None)


def _with_shards(path: Path) -> _Saved:
    saved = _opened(path)
    if not saved.description.shards:
        return saved
    folder = path.with_name(Path(saved.description.shards).name)
    for needed in (folder, *(folder / name for name in saved.description.shard_files)):
        if not needed.exists():
            raise Damaged(f"{needed} is missing. It belongs to {path.name}, and a resume needs both.")
    for file in folder.glob("*.safetensors"):
        verify_safetensors(file)
    return saved


def _others(folder: Path, patterns: tuple[str, ...]) -> list[_Saved]:
    """The checkpoints whose description can be read, newest first."""
    found = []
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        try:
            found.append(_opened(path, verify=False))
        except Damaged as error:
            warn(str(error))
    return sorted(found, key=lambda saved: -saved.description.step)


def _restore_last(folder: Path) -> _Saved | None:
    last, problem = folder / "last.ckpt", f"{folder / 'last.ckpt'} is missing."
    if last.exists():
        try:
            return _with_shards(last)
        except Damaged as error:
            problem = str(error)
    for other in _others(folder, _OURS):
        try:
            _with_shards(other.path)
        except Damaged as error:
            warn(str(error))
            continue
        warn(
            f"{problem}\nContinuing from {other.path.name}, the newest sound checkpoint, at step "
            f"{other.description.step:,}.{_set_aside(last)}"
        )
        atomic_copy(other.path, last)
        return other._replace(path=last)
    if any(any(folder.glob(pattern)) for pattern in (last.name, *_OURS)):
        raise RecipeError(
            f"{problem}\nThe run has no sound checkpoint to continue from. To train it from the start, remove {folder}."
        )
    say("Note     The run has no checkpoint, so it starts from step 0.")
    return None


def _restore_best(last: _Saved, monitor: str, direction: str | None) -> dict[str, float | None]:
    best = last.path.with_name("best.ckpt")
    if best.exists():
        try:
            _opened(best)
            return {}
        except Damaged as error:
            problem = f"{error}{_set_aside(best)}"
    elif last.had_best:
        problem = f"{best} is missing."
    else:
        return {}
    scored = [
        (score, saved)
        for saved in _others(best.parent, (last.path.name, *_OURS))
        if saved.had_best and math.isfinite(score := _score(saved.description.metrics, monitor))
    ]
    if direction:
        scored.sort(key=lambda entry: entry[0], reverse=direction == "max")
    for score, saved in scored:
        try:
            _opened(saved.path)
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
