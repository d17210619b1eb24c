"""`train -m`: Hydra's sweepers and launchers run the jobs, each in its own folder, and a table closes the sweep."""

import itertools
import json
import math
import secrets
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from lightning_recipes.base.atomic import unlinked
from lightning_recipes.base.console import format_score, say, text_table, warn
from lightning_recipes.base.errors import Interrupted, RecipeError, first_line
from lightning_recipes.base.outputs import Outputs, file_start
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.text import write_csv, write_text
from lightning_recipes.commands.train import train
from lightning_recipes.config.checks import is_resumable
from lightning_recipes.config.hydra_loader import open_composer
from lightning_recipes.config.interpolation import resolve
from lightning_recipes.config.merge import escape
from lightning_recipes.config.overrides import DELETED, RawOverride, as_mapping, literal, quoted
from lightning_recipes.config.sweeping import WHERE_FILES_ARE, SweepLoader, as_typed, is_swept, plan, tuner_settings
from lightning_recipes.engine.run_folder.folder import new_folder
from lightning_recipes.engine.run_folder.result import Run
from lightning_recipes.reporting.ranking import JOB_FILE, Ranking, Trial

# Hydra enumerates and launches the jobs. Their folders and logs are ours.
_HYDRA_SETTINGS = {
    "hydra/job_logging": RawOverride("none"),
    "hydra/hydra_logging": RawOverride("none"),
    "hydra.output_subdir": None,
    "hydra.job.chdir": False,
    "hydra.mode": RawOverride("MULTIRUN"),
}


def sweep(values: dict[str, Any]) -> bool:
    """Run every combination, print the table, and return whether all jobs finished."""
    given = literal(values.pop("run_dir", None))
    if "resume" in values and values.pop("resume") != "auto":
        raise RecipeError("To continue a sweep, run it again with run_dir set to its folder.")
    trust = str(literal(values.pop("trust", ""))).lower() == "true"
    config, job, choices, settings = plan(values, trust)
    with open_composer(job | settings | _HYDRA_SETTINGS, SweepLoader) as composer:
        set_by_user, node = composer.given_settings(), composer.hydra_node().hydra
        if not given and "hydra.sweep.dir" in set_by_user:
            HydraConfig.instance().set_config(OmegaConf.create({"hydra": node}))
            given = resolve({"dir": "${hydra.sweep.dir}"}, escape(config.plain()) | {"hydra": node})["dir"]
        folder = absolute(given) if given else new_folder(Path("outputs", "sweeps"))
        outputs = sweep_outputs(folder)
        more = [f"hydra.sweep.dir={quoted(str(folder))}", *tuner_settings(config, node, set_by_user)]
        assert isinstance(composer.loader, SweepLoader)
        composer.loader.groups, composer.loader.values = composer.choices, config.plain()

        swept = [key for key, text in choices.items() if text is not None and is_swept(text)]
        swept += [key.lstrip("+") for key in node.sweeper.get("params") or ()]
        free = [key for key in choices if key not in swept and is_resumable(key, config)]
        start = secrets.token_hex(4)
        work = partial(_job, {key: settings[key] for key in settings.keys() & WHERE_FILES_ARE}, free, start, trust)
        arguments = [f"~{key}" if text is None else f"{key}={text}" for key, text in choices.items()]
        try:
            with outputs.writing(*map(unlinked, outputs.targets[1:])):  # Hydra writes its files in place.
                composer.app().multirun(composer.config_name, work, [*composer.settings, *more, *arguments])
        except _Stop as stop:
            raise Interrupted(f"{stop}\nTo continue the whole sweep, run it again with run_dir={folder}") from None
        except FileExistsError as error:
            raise RecipeError(f"{error.filename} lies where a job's folder goes. Choose another run_dir.") from None
        finally:
            jobs = close_sweep(folder, outputs, start, config.report)
    return all(job.status == "finished" for job in jobs)


class _Stop(BaseException):
    """Hydra carries on after an Exception, and an interruption must end the sweep."""


def _job_folder(numbered: Path, identity: dict[str, str]) -> Path:
    """Return the folder in which this job ran before, wherever it stood in that grid; or else a free one."""
    for file in numbered.parent.glob(f"*/{JOB_FILE}"):
        keys = _read_job(file).get("identity")
        # Release 0.2 took `trust` for one of a job's keys.
        if keys is not None and {key: text for key, text in keys.items() if key != "trust"} == identity:
            return file.parent
    names = (numbered.name if n == 1 else f"{numbered.name}_{n}" for n in itertools.count(1))
    return next(filter(_is_free, map(numbered.with_name, names)))


def _is_free(folder: Path) -> bool:
    """Tell whether a job's folder holds neither a run nor a file that the job would replace."""
    holds_other_file = (folder / JOB_FILE).exists() and not _read_job(folder / JOB_FILE)
    return not (folder.is_symlink() or folder.is_file() or holds_other_file or (folder / "config.yaml").exists())


def _job(where: dict[str, Any], free: list[str], start: str, trust: bool, _: DictConfig) -> float:
    """Train one job, and give a tuner its score: the worst possible where there is none.

    `where` tells where the config files are, and `free` lists the keys that may change when a sweep is run again.
    """
    job = HydraConfig.get()
    typed: Any = OmegaConf.to_container(job.overrides.task)
    values = {key: as_typed(text) for key, text in as_mapping(typed).items()}
    shown = {
        f"~{key}" if text is DELETED else key: "" if text is DELETED else text.unquoted()
        for key, text in values.items()
    }
    outcome: dict[str, Any] = {"overrides": shown, "status": "failed", "monitor": "", "score": None}
    identity = {key: text for key, text in shown.items() if key.lstrip("~") not in free}
    outcome |= {"identity": identity, "start": start}
    folder = _job_folder(Path(job.runtime.output_dir), identity)
    write_text(folder / JOB_FILE, json.dumps(outcome | {"status": "running"}, indent=2))
    say(f"\nJob {folder.name}: {' '.join(f'{key}={text}' for key, text in shown.items())}")
    try:
        outcome |= _outcome_of(train(None, values | where | {"run_dir": folder}, resume="auto", trust=trust))
    except Interrupted as error:
        outcome |= _outcome_of(Run(folder))
        raise _Stop(str(error)) from None
    except Exception as error:
        outcome["error"] = first_line(error)
        say(f"Job {folder.name} failed: {error if isinstance(error, RecipeError) else traceback.format_exc()}")
    finally:
        write_text(folder / JOB_FILE, json.dumps(outcome, indent=2))
    worst = math.inf if "minimize" in str(job.sweeper.get("direction")) else -math.inf
    return worst if outcome["score"] is None else outcome["score"]


def _outcome_of(run: Run) -> dict[str, Any]:
    result = run.result
    score = result.metrics.get(result.monitor) if result.status == "finished" else None
    return {"status": result.status, "monitor": result.monitor, "score": score}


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
    for warning in ranking.warnings:
        warn(warning)
    return trials


def _read_job(file: Path) -> dict[str, Any]:
    """Return the content of a job's file. It is empty for any other file of that name."""
    with suppress(OSError, ValueError, TypeError):
        return job if "overrides" in (job := dict(json.loads(file.read_bytes()))) else {}
    return {}


def _trials(folder: Path, start: str) -> list[Trial]:
    trials = []
    for file in sorted(folder.rglob(JOB_FILE), key=lambda file: (len(file.parent.name), file.parent.name)):
        if (job := _read_job(file)).get("start") == start:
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
