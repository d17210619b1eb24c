"""Puts a sweep's overrides in the form that Hydra's sweepers take."""

import re
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.config.checks import advise_on_other_tools_keys
from lightning_recipes.config.compose import load_recipe
from lightning_recipes.config.hydra_loader import Loader, hydra_context, open_composer, override_dirname, search_path
from lightning_recipes.config.merge import escape
from lightning_recipes.config.overrides import (
    DELETED,
    RawOverride,
    as_mapping,
    is_hydra_setting,
    parsed_by_hydra,
    quoted,
)
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.tasks import find_task

WHERE_FILES_ARE = {"hydra.searchpath", "hydra.job.config_name"}
_SETTINGS_OF_A_RUN = ("hydra.run.", "hydra.searchpath", "hydra.job.name", "hydra.job.config")

# Text that Hydra would take for a number and write back otherwise, such as the folders 2024_10 and 007.
_NUMBER_LIKE = re.compile(r"0\d+|\d+(_\d+)+")


class Plan(NamedTuple):
    config: RecipeConfig
    """One job's config."""
    job: dict[str, Any]
    """The overrides that gave it."""
    choices: dict[str, str | None]
    """The overrides of the jobs, in Hydra's grammar. None deletes a key."""
    settings: dict[str, Any]
    """The overrides of Hydra's own settings."""


class SweepLoader(Loader):
    """A job's config holds Hydra's settings and its overrides as typed. `train` composes the rest from those."""

    groups: list[str]
    """One job's choices, since a file of theirs may hold Hydra's settings."""
    values: dict[str, Any]
    """One job's config, for the interpolations in those settings."""

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *_: Any, **__: Any
    ) -> DictConfig:
        settings = [text for text in overrides if is_hydra_setting(text.lstrip("+~"))]
        config = super().load_configuration(config_name, [*self.groups, *settings], run_mode)
        config.hydra.overrides.task = task = [text for text in overrides if text not in settings]
        config.hydra.job.override_dirname = override_dirname(config.hydra)
        with open_dict(config):
            config.merge_with(escape(self.values))
            for key, value in as_mapping(task).items():
                if isinstance(value, RawOverride) and not isinstance(self.values.get(key), dict) and "@" not in key:
                    OmegaConf.update(config, key, value.unquoted(), force_add=True)
        return config


def asks_for_sweep(values: dict[str, Any]) -> bool:
    """Whether `hydra.mode` says so, through `-m` or in one of the user's files."""
    if "hydra.mode" in values:
        return values["hydra.mode"] == "MULTIRUN"
    with advise_on_other_tools_keys(values), open_composer(values) as composer:
        modes = [(layer.keys.get("hydra") or {}).get("mode") for layer in composer.layers]
    if next(filter(None, reversed(modes)), None) == "MULTIRUN":
        return True
    for key in filter(is_hydra_setting, values):
        if key.startswith(("hydra.sweep", "hydra/sweeper", "hydra.launcher", "hydra/launcher")):
            raise RecipeError(f"{key} applies to sweeps: add -m. A single run's folder is set by run_dir.")
        if not key.startswith(_SETTINGS_OF_A_RUN):
            warn(f"{key} has no effect: a run keeps its own folder and logs.")
    return False


def plan(values: dict[str, Any], trust: bool = False) -> Plan:
    settings = {key: value for key, value in values.items() if is_hydra_setting(key)}
    choices = {
        key: None if text is DELETED else _for_hydra(text) for key, text in values.items() if key not in settings
    }
    job, config = _some_job(choices, settings, trust)
    return Plan(config, job, choices, settings)


def tuner_settings(config: RecipeConfig, node: DictConfig, set_by_user: set[str]) -> list[str]:
    """Optuna gets the monitor's direction, and a seed so that running the sweep again proposes the same trials."""
    if node.runtime.choices["hydra/sweeper"] != "optuna":
        return []
    defaults: dict[str, Any] = {
        "hydra.sweeper.direction": f"{find_task(config.task)(config).direction(config.monitor)}imize"
    }
    defaults |= {"hydra.sweeper.sampler.seed": 0} if "seed" in node.sweeper.sampler else {}
    return [f"{key}={value}" for key, value in defaults.items() if key not in set_by_user]


def is_swept(text: str) -> bool:
    return parsed_by_hydra(text).is_sweep_override()


def _for_hydra(text: str) -> str:
    """Quotes what Hydra would refuse or rewrite: a path with an accent, or `2024_10`."""
    items = text.split(",")
    if parsed_by_hydra(text) and not (any(map(_NUMBER_LIKE.fullmatch, items)) and not text.endswith((")", "]", "}"))):
        return text
    return ",".join(
        item if parsed_by_hydra(item) and not _NUMBER_LIKE.fullmatch(item) else quoted(item) for item in items
    )


def as_typed(text: Any) -> Any:
    """Takes off the quotes that `_for_hydra` put round a number."""
    return (
        RawOverride(text.unquoted())
        if isinstance(text, RawOverride) and _NUMBER_LIKE.fullmatch(text.unquoted())
        else text
    )


def _some_job(
    choices: dict[str, str | None], settings: dict[str, Any], trust: bool
) -> tuple[dict[str, Any], RecipeConfig]:
    """Returns one job's overrides and config. A mistake that all jobs share stops the sweep before it starts."""
    options: dict[str, list[Any]] = {}
    where = {key: settings[key] for key in settings.keys() & WHERE_FILES_ARE}
    for key, text in choices.items():
        if text is None or not is_swept(text):
            options[key] = [DELETED if text is None else RawOverride(text)]
        elif text.startswith("glob("):
            with hydra_context():
                found = OverridesParser.create(Loader(search_path(where))).parse_override(f"{key}={text}")
                options[key] = list(map(RawOverride, found.sweep_string_iterator()))
        elif (override := parsed_by_hydra(text)).is_discrete_sweep():
            options[key] = list(map(RawOverride, override.sweep_string_iterator()))
    if empty := [key for key, texts in options.items() if not texts]:
        raise RecipeError(f"{empty[0]}={choices[empty[0]]} gives no value to sweep over.")
    errors = []
    for position in range(max(map(len, options.values()), default=1)):
        job = {key: as_typed(texts[position % len(texts)]) for key, texts in options.items()}
        try:
            return job, load_recipe(None, job | where | {"run_dir": "job"}, trust=trust)
        except RecipeError as error:
            errors.append(error)
    raise errors[0]
