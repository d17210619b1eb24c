"""From a recipe and overrides to a checked config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.config.choices import needs_hydra
from lightning_recipes.config.files import read_yaml
from lightning_recipes.config.layers import lay_over
from lightning_recipes.config.overrides import Overrides, as_mapping, literal, nest, parse
from lightning_recipes.config.resuming import pinned_tags, refuse_changes, run_to_resume
from lightning_recipes.config.spelling import explaining_habits, refuse_misspelt_arguments
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.tasks import config_type_of
from lightning_recipes.schema.trust import require_trust

Recipe = RecipeConfig | str | Path | Mapping[Any, Any]


def load_recipe(recipe: Recipe | None = None, overrides: Overrides = None, *, trust: bool = False) -> RecipeConfig:
    """The checked config of a recipe, with overrides such as `{"optimizer": "adamw", "optimizer.lr": 0.01}`.

    `recipe` is a name, a file, a checked config, or the `DictConfig` of your own Hydra app. With a `resume`
    override it is that run's config, and `trust` lets it name code of other people's.
    """
    values = as_mapping(overrides)
    with explaining_habits(values):
        return _load_recipe(recipe, values, trust)


def _load_recipe(recipe: Recipe | None, values: dict[str, Any], trust: bool) -> RecipeConfig:
    from lightning_recipes.config import recipes  # Hydra is slow to import, and opening a checkpoint needs none.

    named = values.pop("recipe", None)
    recipe = recipe if recipe is not None else literal(named)
    resume = literal(values.get("resume"))
    # A config, or a command with resume=auto, describes the whole run. With resume=RUN the keys are changes to it.
    config = None
    if isinstance(recipe, RecipeConfig):
        config = with_overrides(recipe.model_dump(mode="json"), values)
    elif isinstance(recipe, Mapping):
        config = with_overrides(recipes.from_mapping(recipe), values)
    elif resume in (None, "auto"):
        config = recipes.composed(values | ({} if recipe is None else {"recipe": recipe}), trust)
    if config is not None:
        refuse_misspelt_arguments(config)
        run = run_to_resume(config.resume, config.run_dir)
        return _resumed(run, config, trust) if run else config
    run = run_to_resume(resume, literal(values.get("run_dir")))
    if run is None:
        raise RecipeError("No recipe was given. Add recipe=NAME; `lightning-recipes list` shows the names.")
    config = _resumed(run, values, trust)
    if recipe is not None and config.recipe != (name := recipes.recipe_name(values | {"recipe": recipe})):
        raise RecipeError(f"{run} is a run of recipe={config.recipe}, not of {name}.")
    return config


def with_overrides(base: Mapping[str, Any], overrides: Overrides) -> RecipeConfig:
    """Lay groups and then single keys over a whole config, and check the result. Nothing in `base` is resolved."""
    schema, values = config_type_of(base.get("task")), as_mapping(overrides)
    if needs_hydra(values):
        from lightning_recipes.config.recipes import with_groups

        base, values = with_groups(base, values)
    return checked(schema, lay_over(schema, dict(base), nest(parse(values, schema))))


def _resumed(run: Path, request: RecipeConfig | dict[str, Any], trust: bool) -> RecipeConfig:
    stored = read_yaml(run / "config.yaml")
    # Beside a whole config of the user's, the stored one is only compared, by the schema of its task.
    only_compared = isinstance(request, RecipeConfig) and request.task == stored.get("task")
    require_trust({} if only_compared else stored, run / "config.yaml", trust)
    saved = with_overrides(stored, None)
    asked = request if isinstance(request, RecipeConfig) else with_overrides(stored, request)
    asked = with_overrides(asked.plain(), pinned_tags(asked, saved) | {"resume": run, "run_dir": run})
    length = {"trainer": asked.trainer.model_dump(include={"max_epochs", "max_steps"})}
    refuse_changes(run, asked, saved, with_overrides(stored, length))
    return asked
