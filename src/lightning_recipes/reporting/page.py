"""The page of one run."""

from collections.abc import Callable
from pathlib import Path

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import first_line
from lightning_recipes.base.text import read_text
from lightning_recipes.core.pictures import Picture
from lightning_recipes.engine.run_folder.folder import Summary
from lightning_recipes.reporting.charts import curve_charts
from lightning_recipes.reporting.comparison import write_comparison
from lightning_recipes.reporting.logs import read_logs
from lightning_recipes.reporting.pictures import kept_pictures
from lightning_recipes.reporting.rendering import render


def write_page(folders: list[Path], target: Path, make_pictures: Callable[[], list[Picture]]) -> None:
    """Several folders get a page that compares them."""
    if len(folders) > 1:
        write_comparison(folders, target)
        return
    [folder] = folders
    logs, summary = read_logs(folder), Summary.read(folder)
    pictures, missing = kept_pictures(folder, logs.result.best_step), None
    if pictures is None:
        try:
            pictures = make_pictures()
        except Exception as error:  # The scores and curves are worth a page of their own.
            missing = first_line(error)
            warn(f"The report has no pictures: {missing}")
    render(
        "page.html",
        target,
        run=logs,
        charts=curve_charts({folder.name: logs.curves}, logs.result.monitor),
        pictures=pictures or [],
        missing=missing,
        opening=summary.lines() if summary else [],
        config=read_text(logs.settings),
    )
