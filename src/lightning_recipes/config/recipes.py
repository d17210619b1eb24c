"""A run's config from the files that Hydra chooses."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import absolute
from lightning_recipes.config.choices import is_hydra_setting
from lightning_recipes.config.composer import ROOT, Composer, Layer, borrowing_hydra
from lightning_recipes.config.files import list_recipes
from lightning_recipes.config.interpolation import escaped, resolved
from lightning_recipes.config.layers import changes, lay_over
from lightning_recipes.config.overrides import DELETED, flatten, literal, nest, parse
from lightning_recipes.config.source import readable
from lightning_recipes.config.spelling import explaining_habits
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.section import Section, checked
from lightning_recipes.schema.tasks import config_type_of, find_task, own_tasks
from lightning_recipes.schema.trust import require_trust

_SETTINGS_OF_A_RUN = ("hydra.run.", "hydra.searchpath", "hydra.job.name", "hydra.job.config")


def composed(values: Mapping[str, Any], trust: bool) -> RecipeConfig | None:
    """Defaults, Hydra's files and the single keys, each over the one before. None if nothing names a task."""
    with borrowing_hydra():
        composer = Composer(values)
        layers = composer.layers()
        task = literal(values.get("task")) or next(
            (each.keys["task"] for each in reversed(layers) if "task" in each.keys), None
        )
        if task is None and not any(layer.path.startswith("recipe/") for layer in layers):
            return None
        schema = config_type_of(task)

        def over(beneath: dict[str, Any], above: dict[str, Any]) -> RecipeConfig:
            named = {} if composer.config_name == ROOT else {"recipe": Path(composer.config_name).stem}
            merged = lay_over(schema, schema().model_dump(mode="json") | named, beneath)
            merged = _stacked(schema, merged, layers)
            if "model" in above:  # Its arguments are whole.
                merged["model"] = merged["model"] | {"args": {}}
            merged = lay_over(schema, lay_over(schema, merged, above), nest(parse(composer.keys, schema)))
            return checked(schema, _resolved(merged | {"task": task}, composer, layers))

        config = over({}, {})
        # Our own tasks inherit from `init_from` alone, and importing one takes torch.
        if not ((config.init_from or task not in own_tasks()) and (inherited := find_task(task).inherited(config))):
            return config
        require_trust(inherited, Path(str(config.init_from)), trust)
        return over({}, escaped(inherited)) if schema.inherits_over_recipe else over(escaped(inherited), {})


def asks_for_sweep(values: Mapping[str, Any]) -> bool:
    """Whether `hydra.mode` says so, through `-m` or in one of the user's files."""
    if "hydra.mode" in values:
        return values["hydra.mode"] == "MULTIRUN"
    with explaining_habits(values), borrowing_hydra():
        modes = [(layer.keys.get("hydra") or {}).get("mode") for layer in Composer(values).layers()]
    if next(filter(None, reversed(modes)), None) == "MULTIRUN":
        return True
    for key in filter(is_hydra_setting, values):
        if key.startswith(("hydra.sweep", "hydra/sweeper", "hydra.launcher", "hydra/launcher")):
            raise RecipeError(f"{key} applies to sweeps: add -m. A single run's folder is set by run_dir.")
        if not key.startswith(_SETTINGS_OF_A_RUN):
            warn(f"{key} has no effect: a run keeps its own folder and logs.")
    return False


def recipe_name(values: Mapping[str, Any]) -> str:
    with borrowing_hydra():
        return [layer.keys["recipe"] for layer in Composer(values).layers() if "recipe" in layer.keys][-1]


def with_groups(base: Mapping[str, Any], values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A whole config with the chosen groups over it, and the overrides that are left. `base` is not resolved."""
    with borrowing_hydra():
        composer = Composer(values)
        layers = composer.layers()
        merged = _stacked(config_type_of(base.get("task")), escaped(base), layers)
        return _resolved(merged, composer, layers), composer.keys


def from_mapping(given: Mapping[str, Any]) -> dict[str, Any]:
    """A config that the user's own Hydra app has merged. Its values stand as they are.

    Hydra's merge keeps the arguments of a recipe's optimizer beside another one, so what was changed in one of our
    recipes is laid over that recipe anew.
    """
    with borrowing_hydra():
        values = resolved(given)
        if values.get("recipe") not in list_recipes():
            return values
        files = [layer.keys for layer in Composer({"recipe": values["recipe"]}).layers()]
    plain: Any = OmegaConf.to_container(OmegaConf.merge(*files))
    # With both lengths set, the recipe's spans in epochs would be read as steps, or the other way round.
    trainer = values.get("trainer")
    other_unit = isinstance(trainer, dict) and bool(trainer.get("max_epochs") and trainer.get("max_steps"))
    return lay_over(config_type_of(values.get("task")), plain, changes(plain, values), stretch=other_unit)


def _stacked(schema: type[Section], base: dict[str, Any], layers: list[Layer]) -> dict[str, Any]:
    # Our root only declares keys, so that plain Hydra takes them without a +.
    for layer in (layer for layer in layers if layer.path != ROOT):
        base = lay_over(schema, base, {key: value for key, value in layer.keys.items() if key != "hydra"})
    return base


def given_settings(composer: Composer, layers: list[Layer]) -> set[str]:
    """The keys under `hydra` that the overrides or the files set."""
    in_files = (key for layer in layers for key in flatten({"hydra": layer.keys.get("hydra") or {}}))
    return {*in_files, *(setting.lstrip("+~").partition("=")[0] for setting in composer.settings)} - {"hydra"}


def _resolved(merged: dict[str, Any], composer: Composer, layers: list[Layer]) -> dict[str, Any]:
    given, text = given_settings(composer, layers), repr(merged)
    if not (given or "${hydra" in text):  # Composing Hydra's own settings takes longer than all the rest.
        return resolved(merged) if "${" in text or "???" in text else merged
    config = composer.hydra_node()
    _describe_job(config.hydra, composer.keys)
    HydraConfig.instance().set_config(config)
    folder = merged.get("run_dir") or ("${hydra.run.dir}" if "hydra.run.dir" in given else None)
    if folder is None and "runtime.output_dir" in text:  # It is otherwise named once the run has passed its checks.
        folder = "outputs/${recipe}/${now:%Y-%m-%d_%H-%M-%S}"
    if isinstance(folder, str):
        folder = resolved({"run_dir": folder}, merged | {"run_dir": folder, "hydra": config.hydra})["run_dir"]
        merged["run_dir"] = escaped(str(absolute(folder)))
        with read_write(config.hydra):
            config.hydra.runtime.output_dir = config.hydra.run.dir = merged["run_dir"]
        HydraConfig.instance().set_config(config)
    return resolved(merged, {"hydra": config.hydra})


def _describe_job(node: DictConfig, keys: Mapping[str, Any]) -> None:
    """Add the single keys, which Hydra has not seen, and a sweep's number for the job."""
    node.overrides.task += [
        f"~{key}" if value is DELETED else f"{key}={escaped(str(value))}" for key, value in keys.items()
    ]
    node.job.override_dirname = override_dirname(node)
    if HydraConfig.initialized():
        node.job.merge_with(OmegaConf.masked_copy(HydraConfig.get().job, ["id", "num"]))  # type: ignore[arg-type]


def override_dirname(node: DictConfig) -> str:
    """As Hydra makes it, from `overrides.task`."""
    rules = node.job.config.override_dirname
    pairs = (readable(text).replace("'", "").partition("=") for text in OmegaConf.to_container(node.overrides.task))  # type: ignore[union-attr, arg-type]
    kept = (f"{key}{rules.kv_sep}{value}" for key, _, value in pairs if key.lstrip("+~") not in rules.exclude_keys)
    return rules.item_sep.join(sorted(kept))
