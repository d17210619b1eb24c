"""The tables and the page that close a sweep."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_recipes.base.console import format_score, say, text_table, warn
from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.outputs import Outputs, file_start
from lightning_recipes.base.text import write_csv
from lightning_recipes.engine.run_folder.result import Run
from lightning_recipes.reporting.ranking import JOB_FILE, Ranking, Trial


def sweep_outputs(folder: Path) -> Outputs:
    """Refuse, before any job runs, a table or a file of Hydra's that is not ours to replace."""
    starts = {"sweep.csv": b"job,", "multirun.yaml": b"hydra:\n", "optimization_results.yaml": b"name: optuna\n"}
    targets = [folder / name for name in starts]
    return Outputs(targets, lambda path: file_start(path).startswith(starts[path.name]), "a sweep's file", None)


def close_sweep(folder: Path, outputs: Outputs, start: str, with_page: bool) -> list[Trial]:
    """Print the jobs that this `start` of the sweep ran, best first. `sweep.csv` has them in order of number."""
    if not (trials := _trials(folder, start)):
        return trials
    ranking = Ranking(trials)
    header = ["job", *ranking.varied, "status", "monitor", "score"]

    def cells(trial: Trial) -> list[str]:
        keys = (trial.keys.get(key, "") for key in ranking.varied)
        return [trial.folder.relative_to(folder).as_posix(), *keys, trial.status, trial.monitor]

    with outputs.writing(table := folder / "sweep.csv"):
        write_csv(table, header, ([*cells(trial), trial.score] for trial in trials))
    if with_page and len(runs := [trial.folder for trial in trials if trial.result]) > 1:
        _write_page(runs, folder / "report.html")
    # Among folds or seeds, the best run is only the luckiest.
    rows = [
        [*cells(trial), _shown(trial.score), "best" * (ranking.wins(setting) and not ranking.repeated)]
        for setting in ranking.settings
        for trial in setting.trials
    ]
    tables = [[[*header, ""], *rows], *([_means(ranking)] if ranking.repeated else [])]
    say("\n" + "\n\n".join(map(text_table, tables)) + f"\nSweep folder: {folder}")
    return trials


def read_job(file: Path) -> dict[str, Any]:
    """The content of a job's file. It is empty for any other file of that name."""
    with suppress(OSError, ValueError, TypeError):
        return job if "overrides" in (job := dict(json.loads(file.read_bytes()))) else {}
    return {}


def _trials(folder: Path, start: str) -> list[Trial]:
    trials = []
    for file in sorted(folder.rglob(JOB_FILE), key=lambda file: (len(file.parent.name), file.parent.name)):
        if (job := read_job(file)).get("start") == start:
            result = None
            with suppress(RecipeError):
                result = Run(file.parent).result
            trials.append(Trial(file.parent, job["overrides"], job["status"], result))
    return trials


def _means(ranking: Ranking) -> list[list[str]]:
    keys = [key for key in ranking.varied if key not in ranking.repeated]
    rows = [[*keys, "runs", "monitor", "mean", *(f"sd over {key}" for key in ranking.repeated), ""]]
    for setting in ranking.settings:
        values = [setting.trials[0].keys.get(key, "") for key in keys]
        scores = map(_shown, [setting.mean, *map(setting.spread, ranking.repeated)])
        rows.append([*values, ranking.count(setting), setting.monitor, *scores, "best" * ranking.wins(setting)])
    return rows


def _shown(score: float | None) -> str:
    return "" if score is None else format_score(score)


def _write_page(runs: Sequence[Path], target: Path) -> None:
    from lightning_recipes.commands.report import report  # matplotlib is slow to import.

    try:
        report(*runs, output=target)
    except Exception as error:  # A failure in drawing never costs a sweep its table.
        warn(f"The sweep's report could not be written: {first_line(error)}")
