"""A run as its user sees it: the folder, and the result that it holds."""

import csv
import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from html import escape
from importlib import metadata
from pathlib import Path
from textwrap import indent
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from lightning_recipes import __version__
from lightning_recipes.base.console import format_score, text_table
from lightning_recipes.base.errors import RecipeError, refuse_newer
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.text import read_json, to_json, write_text

FORMAT_VERSION = 1


class Result(BaseModel):
    """The content of `result.json`, and what `evaluate` returns."""

    format_version: int = FORMAT_VERSION
    task: str
    recipe: str
    status: Literal["running", "finished", "interrupted", "failed"]
    monitor: str
    direction: Literal["min", "max"] | None = None
    """Which way the monitored score is better. `evaluate` and release 0.1 give none."""
    step: int = 0
    """Optimizer steps done."""
    best_step: int | None = None
    """The step of the weights that `metrics` describes."""
    weights: str | None = None
    """The weights that won, such as `raw` or `ema`, where a run keeps several sets."""
    metrics: dict[str, int | float | None] = {}
    """A score that is not a finite number is None."""
    start: dict[str, int | float | None] = {}
    """The scores before the first step, where the run began with trained weights."""
    details: dict[str, Any] = {}
    """What the task adds to the scores of `evaluate`, by set."""
    error: str | None = None
    versions: dict[str, str] = {}

    def write(self, path: Path) -> None:
        write_text(path, to_json(self.model_dump(), indent=2) + "\n")

    def table(self) -> str:
        rows = [[name, format_score(score)] for name, score in self.metrics.items()]
        for row in rows if self.start else ():
            known = row[0] in self.start and not row[0].endswith("/count")
            row.append(f"from {format_score(self.start[row[0]])}" if known else "")
        return indent(text_table(rows), "  ")


def regression_warnings(result: Result, last: Mapping[str, float], direction: str, lr: float) -> Iterator[str]:
    """Yields a warning for a run that ended below its start. `last` holds the scores of the final weights."""
    start, end = result.start.get(result.monitor), last.get(result.monitor)
    if start is not None and end is not None and (end < start if direction == "max" else end > start):
        kept = " best.ckpt holds the starting weights." if result.best_step == 0 else ""
        fix = "Try a lower optimizer.lr, optimizer.layer_decay=0.7 or model.freeze."
        yield (
            f"Training ended below its start: {result.monitor} went from {format_score(start)} to "
            f"{format_score(end)}.{kept} {fix if lr else 'To use the start, give recipe= in place of checkpoint=.'}"
        )


class MetricsFile(NamedTuple):
    columns: list[str]
    rows: list[list[str]]
    """The rows that are sound."""
    damaged: bool


def read_metrics(path: Path) -> MetricsFile:
    """Reads a run's metrics.csv. A last line that is cut off is no damage: the run is writing it, or was killed."""
    text = path.read_bytes().decode(errors="replace") if path.is_file() else ""
    columns, *rows = [_cells(line) for line in text.rpartition("\n")[0].split("\n")]
    if columns[:1] != ["step"]:
        return MetricsFile(["step", "epoch"], [], bool(text))
    sound = [row for row in rows if len(row) == len(columns) and row[0].isdecimal() and _are_numbers(row)]
    return MetricsFile(columns, sound, len(sound) < len(rows) or "\ufffd" in text)


def _cells(line: str) -> list[str]:
    line = line.removesuffix("\r")
    return next(csv.reader([line]), []) if line.isprintable() and len(line) < csv.field_size_limit() else []


def _are_numbers(cells: list[str]) -> bool:
    try:
        list(map(float, filter(None, cells)))
    except ValueError:
        return False
    return True


@cache
def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "torchvision", "pytorch-lightning", "timm")}
    return {"lightning-recipes": __version__, "python": platform.python_version(), **libraries}


@dataclass(frozen=True)
class Run:
    """A run folder. Its properties read the files, so they follow a run that is still going."""

    dir: Path
    """The folder, as an absolute path."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dir", absolute(self.dir))

    def _repr_html_(self) -> str:
        """Returns the summary that a notebook shows."""
        result = self.result
        rows = "".join(f"<tr><th>{escape(n)}</th><td>{format_score(s)}</td></tr>" for n, s in result.metrics.items())
        title = f"<b>{escape(result.recipe)}</b>, {result.status} at step {result.step:,}"
        return f"<p>{title}<br><code>{escape(str(self.dir))}</code></p><table>{rows}</table>"

    def __fspath__(self) -> str:
        return str(self.dir)

    @property
    def result(self) -> Result:
        """The contents of `result.json`."""
        path = self.dir / "result.json"
        try:
            content = read_json(path)
            refuse_newer(path, content["format_version"], FORMAT_VERSION)
            return Result.model_validate(content)
        except (ValidationError, ValueError, KeyError, TypeError):
            raise RecipeError(f"{path} is damaged, or is not a run's result.") from None

    @property
    def metrics(self) -> dict[str, Any]:
        """The scores of `best.ckpt`."""
        return self.result.metrics
