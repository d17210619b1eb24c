"""The `report` command."""

import os
from pathlib import Path

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import Outputs
from lightning_recipes.base.paths import absolute
from lightning_recipes.data.listing import subfolders
from lightning_recipes.engine.process import quiet_lightning
from lightning_recipes.reporting.logs import has_logs
from lightning_recipes.reporting.page import write_page
from lightning_recipes.reporting.pictures import draw_pictures
from lightning_recipes.reporting.rendering import is_page

RunPath = str | os.PathLike[str]


def report(*runs: RunPath, output: RunPath | None = None, trust: bool = False, overwrite: bool = False) -> Path:
    """Write the page of one run, finished or not, or one that compares several runs or a sweep's.

    It goes to `output`: by default `report.html` in the one folder given, or else in the current folder.
    Only an earlier, unedited report is replaced, unless `overwrite`. The `log_dir` of your own Trainer serves as a run.
    """
    if not runs:
        raise RecipeError("Name one or more run folders, or a sweep's: lightning-recipes report RUN ...")
    given = [absolute(run) for run in runs]
    target = absolute(output or (given[0] if len(given) == 1 else Path()) / "report.html")
    if target.suffix.lower() not in (".html", ".htm"):
        raise RecipeError(f"output={target} should name an .html file.")
    folders = list(dict.fromkeys(run for folder in given for run in _runs_in(folder)))
    with Outputs([target], is_page, "a report", overwrite).writing(), quiet_lightning():
        write_page(folders, target, lambda: draw_pictures(folders[0], trust=trust))
    say(f"Wrote {target}")
    return target


def _runs_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise RecipeError(f"{folder} is not a folder.")
    inner = sorted(subfolders(folder), key=lambda name: (len(name), name))
    for candidates in ([folder], [folder / name for name in inner]):
        if runs := [run for run in candidates if has_logs(run)]:
            return runs
    raise RecipeError(f"{folder} is neither a run nor a folder of runs: no result.json or hparams.yaml was found.")
