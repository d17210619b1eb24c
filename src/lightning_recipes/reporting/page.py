"""The page of one run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import first_line
from lightning_recipes.base.text import read_text
from lightning_recipes.core.pictures import Picture, ScoreNotes
from lightning_recipes.engine.run_folder.folder import Summary
from lightning_recipes.reporting.charts import curve_charts
from lightning_recipes.reporting.comparison import write_comparison
from lightning_recipes.reporting.logs import read_logs
from lightning_recipes.reporting.pictures import kept_pictures
from lightning_recipes.reporting.rendering import render

T = TypeVar("T")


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
    notes = next((each for each in pictures or () if isinstance(each, ScoreNotes)), ScoreNotes(beside={}, hidden=[]))

    def shown(values: Mapping[str, T]) -> dict[str, T]:
        hidden = {name for name in values if name.rpartition("/")[2].partition("_")[0] in notes.hidden}
        return {name: value for name, value in values.items() if name not in hidden or name == logs.result.monitor}

    render(
        "page.html",
        target,
        run=logs,
        scores=shown(logs.result.metrics),
        beside=notes.beside,
        charts=curve_charts({folder.name: shown(logs.curves)}, logs.result.monitor),
        pictures=[each for each in pictures or () if each is not notes],
        missing=missing,
        opening=summary.lines() if summary else [],
        config=read_text(logs.settings),
    )
