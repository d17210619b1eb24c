"""Composes a config from a recipe and overrides: find the files, merge them, check the result.

Hydra and OmegaConf are imported where they are used: they are slow to import, and opening a checkpoint needs neither.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import absolute
from lightning_recipes.config.checks import advise_on_other_tools_keys, refuse_changes, refuse_misspelt_arguments
from lightning_recipes.config.files import ROOT, list_recipes, read_yaml
from lightning_recipes.config.merge import changes, escape, merge
from lightning_recipes.config.overrides import Overrides, as_mapping, flatten, literal, needs_hydra, nest, parse
from lightning_recipes.schema.recipe import ModelConfig, RecipeConfig
from lightning_recipes.schema.section import Section, checked, fields
from lightning_recipes.schema.tasks import config_type_of, find_task, own_tasks
from lightning_recipes.schema.trust import require_trust

if TYPE_CHECKING:
    from lightning_recipes.config.hydra_loader import Composer

Recipe = RecipeConfig | str | Path | Mapping[Any, Any]


def load_recipe(recipe: Recipe | None = None, overrides: Overrides = None, *, trust: bool = False) -> RecipeConfig:
    """Returns the checked config of a recipe, with overrides such as `{"optimizer": "adamw", "optimizer.lr": 0.01}`.

    `recipe` is a name, a file, a checked config, or the `DictConfig` of your own Hydra app. With a `resume`
    override it is that run's config, and `trust` lets it name code of other people's.
    """
    values = as_mapping(overrides)
    named, resume = literal(values.pop("recipe", None)), literal(values.get("resume"))
    recipe = named if recipe is None else recipe
    with advise_on_other_tools_keys(values):
        if isinstance(recipe, RecipeConfig):
            config = with_overrides(recipe.model_dump(mode="json"), values)
        elif isinstance(recipe, Mapping):
            config = with_overrides(_from_own_app(recipe), values)
        elif resume in (None, "auto") and (composed := _from_files(recipe, values, trust)):
            config = composed
        else:
            return _from_run(recipe, values, trust)
        refuse_misspelt_arguments(config)
        run = _run_to_resume(config.resume, config.run_dir)
        return _resumed(run, config, trust) if run else config


def _from_files(recipe: str | Path | None, values: dict[str, Any], trust: bool) -> RecipeConfig | None:
    """Merges the schema's defaults, the files and the single keys, in that order. None means that no task is named."""
    from lightning_recipes.config.hydra_loader import open_composer

    with open_composer(values if recipe is None else values | {"recipe": recipe}) as composer:
        has_recipe = any(layer.path.startswith("recipe/") for layer in composer.layers)
        task = literal(values.get("task")) or composer.value_in_files("task")
        if task is None and not has_recipe:
            return None
        schema = config_type_of(task)
        defaults = schema().model_dump(mode="json")
        if composer.config_name != ROOT:
            defaults["recipe"] = Path(composer.config_name).stem

        def build(beneath_files: dict[str, Any], above_files: dict[str, Any]) -> RecipeConfig:
            merged = _merge_files(schema, merge(schema, defaults, beneath_files), composer)
            if "model" in above_files:  # Its arguments are whole.
                merged["model"] = merged["model"] | {"args": {}}
            merged = merge(schema, merge(schema, merged, above_files), nest(parse(composer.keys, schema)))
            return checked(schema, composer.resolve(merged | {"task": task}))

        config = build({}, {})
        # A task may inherit keys. Our own do so from other runs alone, and importing one takes torch.
        may_inherit = config.init_from or config.borrowed_checkpoints() or task not in own_tasks()
        if not (may_inherit and (inherited := find_task(task).inherited(config))):
            return config
        require_trust(inherited, Path(str(config.init_from)), trust)
        return build({}, escape(inherited)) if schema.inherits_over_recipe else build(escape(inherited), {})


def _merge_files(schema: type[Section], base: dict[str, Any], composer: "Composer") -> dict[str, Any]:
    for layer in composer.layers:
        if layer.path != ROOT:  # Our root only declares keys, so that plain Hydra takes them without a +.
            base = merge(schema, base, {key: value for key, value in layer.keys.items() if key != "hydra"})
    return base


def with_overrides(base: Mapping[str, Any], overrides: Overrides) -> RecipeConfig:
    """Merges groups and then single keys into a whole config, and checks the result. Nothing in `base` is resolved."""
    schema, values = config_type_of(base.get("task")), as_mapping(overrides)
    if needs_hydra(values):
        from lightning_recipes.config.hydra_loader import open_composer

        with open_composer(values) as composer:
            base, values = composer.resolve(_merge_files(schema, escape(base), composer)), composer.keys
    return checked(schema, merge(schema, dict(base), nest(parse(values, schema))))


def _from_own_app(given: Mapping[str, Any]) -> dict[str, Any]:
    """Reads a config that the user's own Hydra app has merged. Its values stand as they are.

    Hydra's merge keeps the arguments of a recipe's optimizer beside another one, so what was changed in one of our
    recipes is merged into that recipe anew.
    """
    from omegaconf import OmegaConf

    from lightning_recipes.config.hydra_loader import hydra_context, open_composer
    from lightning_recipes.config.interpolation import resolve

    with hydra_context():
        values = resolve(given)
    if values.get("recipe") not in list_recipes():
        return values
    with open_composer({"recipe": values["recipe"]}) as composer:
        plain: Any = OmegaConf.to_container(OmegaConf.merge(*(layer.keys for layer in composer.layers)))
    # With both lengths set, the recipe's spans in epochs would be read as steps, or the other way round.
    trainer = values.get("trainer")
    other_unit = isinstance(trainer, dict) and bool(trainer.get("max_epochs") and trainer.get("max_steps"))
    return merge(config_type_of(values.get("task")), plain, changes(plain, values), stretch=other_unit)


def _from_run(recipe: str | Path | None, values: dict[str, Any], trust: bool) -> RecipeConfig:
    """Reads the config of the run that `resume` names. The other overrides are changes to it."""
    from lightning_recipes.config.hydra_loader import open_composer

    run = _run_to_resume(literal(values.get("resume")), literal(values.get("run_dir")))
    if run is None:
        raise RecipeError("No recipe was given. Add recipe=NAME; `lightning-recipes list` shows the names.")
    config = _resumed(run, values, trust)
    if recipe is not None:
        with open_composer(values | {"recipe": recipe}) as composer:
            if (name := composer.value_in_files("recipe")) != config.recipe:
                raise RecipeError(f"{run} is a run of recipe={config.recipe}, not of {name}.")
    return config


def _run_to_resume(resume: Any, run_dir: Any) -> Path | None:
    if resume is None:
        return None
    if resume == "auto":
        if run_dir is None:
            raise RecipeError("resume=auto needs run_dir=DIR.")
        return absolute(run_dir) if (absolute(run_dir) / "config.yaml").is_file() else None
    run = absolute(resume)
    if run.name == "last.ckpt":
        run = run.parents[1]
    elif run.is_file():
        raise RecipeError(f"resume takes a run folder. To start a new run from {run}, use init_from.")
    if not (run / "config.yaml").is_file():
        raise RecipeError(f"resume={run} {'holds no run' if run.exists() else 'does not exist'}.")
    if run_dir is not None and absolute(run_dir) != run:
        raise RecipeError(f"A run continues in its own folder. Drop run_dir={run_dir}, or copy {run} there first.")
    return run


def _resumed(run: Path, request: RecipeConfig | dict[str, Any], trust: bool) -> RecipeConfig:
    """Returns the config that a run continues with. `request` is a whole config, or overrides of the run's own."""
    stored = read_yaml(run / "config.yaml")
    # Beside a whole config of the user's, the stored one is only compared, by the schema of its task.
    only_compared = isinstance(request, RecipeConfig) and request.task == stored.get("task")
    require_trust({} if only_compared else stored, run / "config.yaml", trust)
    older = config_type_of(stored.get("task")).older_values
    saved = with_overrides(stored, {key: older[key] for key in older.keys() - flatten(stored)})
    asked = request if isinstance(request, RecipeConfig) else with_overrides(stored, request)
    asked = with_overrides(asked.plain(), _pinned_keys(asked, saved) | {"resume": run, "run_dir": run})
    length = {"trainer": asked.trainer.model_dump(include={"max_epochs", "max_steps"})}
    refuse_changes(run, asked, saved, with_overrides(stored, length))
    return asked


def _pinned_keys(asked: RecipeConfig, saved: RecipeConfig) -> dict[str, Any]:
    """Returns what the run resolved for itself, such as the tag of `pretrained=true`, and what its release lacked."""
    before, wanted = flatten(saved.plain()), flatten(asked.plain())
    tags = [key for key, value in wanted.items() if key.endswith(".pretrained") and value is True]
    definitions = [key for key in ("model.definition", "teacher.definition") if key in wanted]
    pinned = {key: before[key] for key in (*tags, *definitions) if before.get(key) or (key in tags and saved.init_from)}
    pinned |= {key: before[key] for key in saved.older_values if wanted.get(key) is None}
    if saved.init_from:  # Its file may have set a task's own keys of the network, where the recipe leaves them off.
        own = {
            f"model.{key}": field for key, field in fields(type(saved.model)).items() if key not in fields(ModelConfig)
        }
        pinned |= {key: before[key] for key, field in own.items() if not (field.default or wanted.get(key))}
    return pinned | ({} if saved.optimizer.transformer_lr else {"optimizer.transformer_lr": None})
