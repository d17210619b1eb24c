"""`train -m`: Hydra's sweepers and launchers run the jobs, each in a folder of its own."""

import itertools
import json
import math
import secrets
import traceback
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from lightning_recipes.base.atomic import unlinked
from lightning_recipes.base.console import say
from lightning_recipes.base.errors import Interrupted, RecipeError, first_line
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.text import write_text
from lightning_recipes.commands.sweep_table import close_sweep, read_job, sweep_outputs
from lightning_recipes.commands.train import train
from lightning_recipes.config.choices import quoted
from lightning_recipes.config.composer import Composer, borrowing_hydra
from lightning_recipes.config.interpolation import escaped, resolved
from lightning_recipes.config.overrides import DELETED, RawOverride, as_mapping, literal
from lightning_recipes.config.recipes import given_settings
from lightning_recipes.config.resuming import is_resumable
from lightning_recipes.config.sweeping import WHERE_FILES_ARE, SweepLoader, as_typed, is_swept, plan, tuner_settings
from lightning_recipes.engine.run_folder.folder import new_folder
from lightning_recipes.engine.run_folder.result import Run
from lightning_recipes.reporting.ranking import JOB_FILE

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
    with borrowing_hydra():
        composer = Composer(job | settings | _HYDRA_SETTINGS, SweepLoader)
        set_by_user, node = given_settings(composer, composer.layers()), composer.hydra_node().hydra
        if not given and "hydra.sweep.dir" in set_by_user:
            HydraConfig.instance().set_config(OmegaConf.create({"hydra": node}))
            given = resolved({"dir": "${hydra.sweep.dir}"}, escaped(config.plain()) | {"hydra": node})["dir"]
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
        finally:
            jobs = close_sweep(folder, outputs, start, config.report)
    return all(job.status == "finished" for job in jobs)


class _Stop(BaseException):
    """Hydra carries on after an Exception, and an interruption must end the sweep."""


def _job_folder(numbered: Path, identity: dict[str, str]) -> Path:
    """The folder in which this job ran before, wherever it stood in that grid; or else a free one."""
    for file in numbered.parent.glob(f"*/{JOB_FILE}"):
        keys = read_job(file).get("identity")
        # Release 0.2 took `trust` for one of a job's keys.
        if keys is not None and {key: text for key, text in keys.items() if key != "trust"} == identity:
            return file.parent
    names = (numbered.name if n == 1 else f"{numbered.name}_{n}" for n in itertools.count(1))
    return next(filter(_is_free, map(numbered.with_name, names)))


def _is_free(folder: Path) -> bool:
    """Whether a job's folder holds neither a run nor a file that the job would replace."""
    holds_other_file = (folder / JOB_FILE).exists() and not read_job(folder / JOB_FILE)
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
