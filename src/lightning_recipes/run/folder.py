"""A run's folder, and the result that it holds."""

import itertools
import json
import math
import platform
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from html import escape
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ValidationError

from lightning_recipes import __version__
from lightning_recipes.core.errors import RecipeError, refuse_newer
from lightning_recipes.core.files import absolute, read_text, write_text
from lightning_recipes.core.schema import RecipeConfig

FORMAT_VERSION = 1


class Result(BaseModel):
    """The content of `result.json`, and what `evaluate` returns."""

    format_version: int = FORMAT_VERSION
    task: str
    recipe: str
    status: Literal["running", "finished", "interrupted", "failed"]
    monitor: str
    step: int = 0
    """Optimizer steps done."""
    best_step: int | None = None
    """The step of the weights that `metrics` describes."""
    weights: str | None = None
    """Where a run keeps several sets of weights: the one that won, such as `raw` or `ema`."""
    metrics: dict[str, int | float | None] = {}
    """A score that is not a finite number is None."""
    details: dict[str, Any] = {}
    """From `evaluate`: what the task adds to the scores, by set."""
    error: str | None = None
    versions: dict[str, str] = {}

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")

    def table(self) -> str:
        width = max(map(len, self.metrics), default=0)
        return "\n".join(f"  {name:<{width}}  {format_score(score)}" for name, score in self.metrics.items())


def full_name(monitor: str, sets: list[str]) -> str:
    """With named validation sets, `val/METRIC` means the first set's."""
    name, _, metric = monitor.rpartition("/")
    if name in sets or not sets:
        return monitor
    if "/" in name:
        raise RecipeError(f"monitor={monitor} names no validation set. The sets are {', '.join(sets)}.")
    return f"{sets[0]}/{metric}"


@cache
def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "torchvision", "pytorch-lightning", "timm")}
    return {"lightning-recipes": __version__, "python": platform.python_version(), **libraries}


def format_score(score: float | None) -> str:
    return f"{score:,}" if isinstance(score, int) else f"{math.nan if score is None else score:.4f}"


@dataclass(frozen=True)
class Run:
    """A run folder. Its properties read the files, so they follow a run that is still going."""

    dir: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "dir", absolute(self.dir))

    def _repr_html_(self) -> str:
        """The summary that a notebook shows."""
        result = self.result
        rows = "".join(f"<tr><th>{escape(n)}</th><td>{format_score(s)}</td></tr>" for n, s in result.metrics.items())
        title = f"<b>{escape(result.recipe)}</b>, {result.status} at step {result.step:,}"
        return f"<p>{title}<br><code>{escape(str(self.dir))}</code></p><table>{rows}</table>"

    def __fspath__(self) -> str:
        return str(self.dir)

    @property
    def result(self) -> Result:
        path = self.dir / "result.json"
        try:
            content = json.loads(read_text(path))
            refuse_newer(path, content["format_version"], FORMAT_VERSION)
            return Result.model_validate(content)
        except (ValidationError, ValueError, KeyError, TypeError):
            raise RecipeError(f"{path} is damaged, or is not a run's result.") from None

    @property
    def metrics(self) -> dict[str, Any]:
        """The scores of `best.ckpt`."""
        return self.result.metrics


def refuse_used_folder(path: Path) -> None:
    if path.is_file():
        raise RecipeError(f"run_dir={path} is a file.")
    held = [name for name in ("config.yaml", "result.json", "metrics.csv", "checkpoints") if (path / name).exists()]
    if held:
        raise RecipeError(
            f"run_dir={path} already holds a run ({held[0]}). Continue it with resume={path}, or choose another folder."
        )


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


def write_config(folder: Path, config: RecipeConfig) -> None:
    write_text(folder / "config.yaml", yaml.dump(config.plain(), Dumper=_Dumper, sort_keys=False, allow_unicode=True))


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        # OmegaConf reads more spellings as numbers than PyYAML does, such as 1e3.
        numeric = text[:1].isdigit() or text.startswith(("+", "-", "."))
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="'" if numeric else None)


_Dumper.add_representer(str, _Dumper.represent_text)
