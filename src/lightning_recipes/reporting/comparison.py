"""The page that compares several runs, such as a sweep's."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.text import read_json
from lightning_recipes.config.files import read_yaml
from lightning_recipes.config.overrides import flatten
from lightning_recipes.reporting.charts import curve_charts
from lightning_recipes.reporting.logs import read_logs
from lightning_recipes.reporting.ranking import JOB_FILE, Ranking, Trial
from lightning_recipes.reporting.rendering import render

_MOST_CURVES = 10


def write_comparison(folders: Sequence[Path], target: Path) -> None:
    logs = {folder: read_logs(folder) for folder in folders}
    results = [each.result for each in logs.values()]
    keys = _typed_keys(folders) or [_config_keys(each.settings) for each in logs.values()]
    ranking = Ranking([Trial(f, k, result.status, result) for f, k, result in zip(folders, keys, results, strict=True)])
    above = Path(os.path.commonpath([folder.parent for folder in folders]))
    places = {folder: str(folder.relative_to(above)) for folder in folders}
    names = {trial.folder: ranking.name(trial) for trial in ranking.trials}
    if len(set(names.values()) - {""}) < len(names):
        names = {folder: f"{name} ({places[folder]})" if name else places[folder] for folder, name in names.items()}

    drawn = ranking.trials
    if len(drawn) > _MOST_CURVES and len(ranking.settings) > 1:
        drawn = [setting.trials[0] for setting in ranking.settings]
    labels = {folder: _rounded(name) for folder, name in names.items()}
    labels = labels if len(set(labels.values())) == len(labels) else names
    curves = {labels[trial.folder]: logs[trial.folder].curves for trial in drawn[:_MOST_CURVES]}
    monitors = list(dict.fromkeys(trial.monitor for trial in ranking.trials))
    scores = dict.fromkeys([*monitors, *(name for result in results for name in result.metrics)])
    render(
        "comparison.html",
        target,
        ranking=ranking,
        names=names,
        places=places,
        above=above,
        monitors=monitors,
        scores=[name for name in scores if not name.endswith("/count")],
        other_keys=[key for key in ranking.varied if key not in ranking.naming + ranking.repeated],
        charts=curve_charts(curves, monitors[0]),
        drawn=len(curves),
    )


def _rounded(name: str) -> str:
    """Shortens the long numbers that a sweeper draws. The table of runs keeps them whole."""
    return re.sub(r"(?<==)-?\d+\.\d{7,}(e-?\d+)?(?!\S)", lambda number: f"{float(number[0]):.3g}", name)


def _typed_keys(folders: Sequence[Path]) -> list[dict[str, str]] | None:
    """The overrides of a sweep's jobs, which are shorter than what they change. None for other runs."""
    if len({folder.parent for folder in folders}) == 1:
        with suppress(RecipeError, ValueError, KeyError, TypeError):
            return [dict(read_json(folder / JOB_FILE)["overrides"]) for folder in folders]
    return None


def _config_keys(file: Path) -> dict[str, str]:
    values = flatten(read_yaml(file))
    return {
        key: value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        for key, value in values.items()
        if key not in ("run_dir", "resume")
    }
