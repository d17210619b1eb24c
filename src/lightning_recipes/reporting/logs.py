"""Reading the scores and curves of a run's folder, or of the log folder of the user's own Trainer."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.text import read_text
from lightning_recipes.engine.run_folder.result import Result, Run, read_metrics
from lightning_recipes.networks.checkpoints import TRAINER_LOG_MARK, read_checkpoint
from lightning_recipes.schema.tasks import config_type_of, own_tasks

Curves = dict[str, tuple[list[float], list[float]]]
"""Each logged name's steps and values."""
_Point = tuple[str, float, float]


@dataclass(frozen=True)
class Logs:
    folder: Path
    result: Result
    curves: Curves
    settings: Path
    """A run's `config.yaml`, or a Trainer's `hparams.yaml`."""

    @property
    def is_run(self) -> bool:
        return self.settings.name != TRAINER_LOG_MARK


def has_logs(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("result.json", TRAINER_LOG_MARK))


def read_logs(folder: Path) -> Logs:
    if (folder / "result.json").is_file() or not has_logs(folder):
        return Logs(folder, Run(folder).result, _curves(_run_points(folder / "metrics.csv")), folder / "config.yaml")
    points = list(_trainer_points(folder))
    scores = {name: value for name, _, value in points if name.startswith(("val", "test"))}
    scores |= {name: int(value) for name, value in scores.items() if name.endswith("/count")}
    task = ""
    with suppress(RecipeError):
        task = str(read_checkpoint(folder, verify=False).description.config.get("task"))
    monitor = config_type_of(task).model_fields["monitor"].default if task in own_tasks() else next(iter(scores), "")
    step = int(max((step for _, step, _ in points), default=0))
    result = Result(task=task, recipe=folder.name, status="finished", monitor=monitor, step=step, metrics=dict(scores))
    return Logs(folder, result, _curves(points), folder / TRAINER_LOG_MARK)


def _curves(points: Iterable[_Point]) -> Curves:
    curves: Curves = defaultdict(lambda: ([], []))
    for name, step, value in points:
        if name not in ("step", "epoch", "hp_metric") and not name.endswith("/count"):
            curves[name][0].append(step)
            curves[name][1].append(value)
    return dict(curves)


def _run_points(path: Path) -> Iterator[_Point]:
    table = read_metrics(path)
    if table.damaged:
        warn(f"{path} is damaged, so the curves show only its {len(table.rows):,} sound rows.")
    for row in table.rows:
        yield from ((name, float(row[0]), float(cell)) for name, cell in zip(table.columns, row, strict=True) if cell)


def _trainer_points(folder: Path) -> Iterator[_Point]:
    """Reads what Lightning's CSVLogger or TensorBoardLogger wrote."""
    if (table := folder / "metrics.csv").is_file():
        try:
            for row in csv.DictReader(read_text(table).splitlines()):
                yield from ((name, float(row["step"]), float(cell)) for name, cell in row.items() if cell)
        except (KeyError, ValueError, TypeError, csv.Error):
            warn(f"{table} is damaged, so the curves end early.")
        return
    from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

    events = EventAccumulator(str(folder), {SCALARS: 0}, purge_orphaned_data=False).Reload()
    for name in events.Tags()[SCALARS]:
        yield from ((name, event.step, event.value) for event in events.Scalars(name))
