"""A run's loggers: metrics.csv, TensorBoard and whatever the config adds."""

import csv
import json
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from pytorch_lightning.utilities import rank_zero_only

from lightning_recipes.base import ranks
from lightning_recipes.base.atomic import atomic_copy, unused_name
from lightning_recipes.base.errors import Interrupted, RecipeError, first_line
from lightning_recipes.base.text import read_json, write_csv, write_text
from lightning_recipes.config.overrides import flatten
from lightning_recipes.engine.run_folder.result import read_metrics
from lightning_recipes.engine.trainer import instantiate_section
from lightning_recipes.schema.recipe import RecipeConfig


class MetricsTable(Logger):
    """One row per logged step. Lightning's CSVLogger splits a step over rows, and starts afresh on a resume."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / "metrics.csv"
        self.columns = ["step", "epoch"]
        self.row: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since they are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # `self.log` in a user's callback counts steps from 0, so its values may come with the step before.
        if self.row and step is not None and step > self.row["step"]:
            self.flush()
        self.row = {"step": step or 0} | self.row | dict(metrics)

    def finalize(self, status: str) -> None:
        self.flush()

    @rank_zero_only
    def flush(self) -> None:
        """Write the row under way. Call it between steps, when the row is complete."""
        row, self.row = self.row, {}
        if not row:
            return
        if new := [name for name in row if name not in self.columns]:
            self.columns += new
            self.rewrite(up_to=row["step"])
        try:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns).writerow(row)
        except OSError as error:
            raise RecipeError(f"Cannot write {self.path}: {error.strerror}.") from error

    @rank_zero_only
    def rewrite(self, up_to: int) -> None:
        """Keep the rows up to a step, under the current columns. Later ones are about to be trained again."""
        table = read_metrics(self.path)
        rows = [dict(zip(table.columns, row, strict=True)) for row in table.rows if up_to and int(row[0]) <= up_to]
        self.columns = list(dict.fromkeys([*table.columns, *self.columns]))
        write_csv(self.path, self.columns, ([row.get(name) for name in self.columns] for row in rows))


def outside_loggers(config: RecipeConfig, folder: Path, held: ExitStack) -> list[Logger]:
    """Builds the config's loggers. The folder keeps the name of each one's run, so that a resume continues it.

    `held` ends with the job, and then closes the runs that would outlive it.
    """
    record = folder / "loggers.json"
    known = ranks.run_on_rank_zero(lambda: _known_runs(record))
    loggers: dict[str, Logger] = {}

    def build() -> None:
        loggers.update(instantiate_section(config.logger, "logger", Logger, folder, known))

    def open_runs() -> None:
        name = ""
        if config.logger and record.is_file() and not known.keys() & config.logger.keys():
            atomic_copy(record, unused_name(record.with_name(f"{record.name}.backup")))  # It may be anyone's.
        try:
            build()
            for name, logger in loggers.items():
                _open_run(logger, config.plain(), held)
                known[name] = logger.version
                write_text(record, json.dumps(known))
        except RecipeError:
            raise
        except Exception as error:  # Each service has errors of its own, such as for a missing login.
            afresh = f" To log to a new run, remove {record}." if name in known else ""
            raise RecipeError(
                f"{f'logger.{name}' if name else 'A logger'} could not open its run: {first_line(error)}{afresh}"
            ) from error

    ranks.run_on_rank_zero(open_runs)
    if ranks.rank():  # After rank 0, which may have had to create a store.
        build()
    return list(loggers.values())


def _known_runs(record: Path) -> dict[str, Any]:
    """The file may be someone else's, and some loggers make a path of a run's name."""
    try:
        names = read_json(record).items()
    except (RecipeError, OSError, ValueError, AttributeError):
        return {}
    return {logger: name for logger, name in names if re.fullmatch(r"\w[\w.-]*", str(name))}


def _open_run(logger: Logger, config: dict[str, Any], held: ExitStack) -> None:
    """Log the config, which also opens the run: it has no name until then."""
    if isinstance(logger, MLFlowLogger):
        _log_to_mlflow(logger, config)
        return
    # A W&B run stays open, and the process's next job would log into it. One that the caller has opened is theirs.
    if isinstance(logger, WandbLogger) and getattr(sys.modules.get("wandb"), "run", None) is None:
        run = logger.experiment
        held.push(lambda _, error, __: run.finish(int(error is not None and not isinstance(error, Interrupted))))
    logger.log_hyperparams(config)


def _log_to_mlflow(logger: MLFlowLogger, config: dict[str, Any]) -> None:
    """MLflow's parameters cannot change, so what a resume changes is kept in tags."""
    client, run_id = logger.experiment, logger.run_id
    logged = client.get_run(run_id).data
    keys = {key.replace(".", "/"): value for key, value in flatten(config).items()}
    logger.log_hyperparams({key: value for key, value in keys.items() if key not in logged.params})
    for key, first in logged.params.items():
        now = str(keys.get(key))[:250]  # Where Lightning cuts a parameter off.
        if now != logged.tags.get(f"resumed/{key}", first):
            client.set_tag(run_id, f"resumed/{key}", now)
    client.update_run(run_id, status="RUNNING")


def tensorboard_logger(folder: Path, resumed_step: int) -> Logger:
    purge = {"purge_step": resumed_step + 1} if resumed_step else {}
    return TensorBoardLogger(folder, name="", version="tensorboard", default_hp_metric=False, **purge)  # type: ignore[arg-type]
