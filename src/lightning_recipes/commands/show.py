"""Prints what a recipe is made of: the `keys` command, and Hydra's `--cfg`, `--info` and tab completion."""

import json
import logging
import math
import sys
import textwrap
from collections.abc import Mapping
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from omegaconf import OmegaConf

from lightning_recipes.base.errors import RecipeError, first_line, nearest
from lightning_recipes.config.compose import load_recipe
from lightning_recipes.config.files import as_yaml
from lightning_recipes.config.hydra_loader import open_composer, readable
from lightning_recipes.config.overrides import flatten, literal
from lightning_recipes.schema.section import all_keys, section_of

_SOURCES = ["searchpath", "defaults-tree", "defaults"]
INFO = ("all", "config", "plugins", *_SOURCES)


def show_keys(overrides: dict[str, Any]) -> None:
    """Prints each key with its value in the recipe, and its meaning below."""
    config = load_recipe(None, overrides)
    values, known = flatten(config.model_dump(mode="json")), all_keys(type(config))
    meanings = {key: field.description for key, field in known.items() if not section_of(field)}
    lines = []
    for key in sorted(
        {*meanings, *values}, key=lambda key: ("." in key, key.partition(".")[0], _rank(key, known), key)
    ):
        if key in values or not any(other.startswith(f"{key}.") for other in values):
            lines.append(f"{key}={json.dumps(values.get(key), ensure_ascii=False, separators=(',', ':'))}")
        else:
            lines.append(f"{key}.*")
        meaning = " ".join((meanings.get(key) or "").split())
        lines += textwrap.wrap(meaning, 100, initial_indent="    ", subsequent_indent="    ")
    print("\n".join(lines))


def _rank(key: str, known: Mapping[str, object]) -> float:
    """Sorts by the schema's order. A key that it does not list follows its parent, or ends its section."""
    order, parent = list(known), key.rpartition(".")[0]
    if key in known:
        return order.index(key)
    return math.floor(_rank(parent, known)) + 0.5 if "." in parent else len(order)


def show_config(values: dict[str, Any], part: str, package: str | None) -> None:
    """Prints the config that would run, as YAML and nothing else."""
    if part not in ("job", "hydra", "all"):
        raise RecipeError(f"--cfg takes job, hydra or all, not {part}.")
    shown: Any = {}
    if part != "job":
        with open_composer(values) as composer:
            shown |= OmegaConf.to_container(composer.hydra_node(), enum_to_str=True)
    if part != "hydra":
        with redirect_stdout(sys.stderr):
            trust = str(literal(values.pop("trust", ""))).lower() == "true"
            config = load_recipe(None, values, trust=trust)
        shown |= config.plain() | config.model_dump(include={"run_dir", "resume"}, exclude_none=True)
    for name in package.split(".") if package and package != "_global_" else ():
        if not (isinstance(shown, dict) and name in shown):
            raise RecipeError(
                f"--package {package} is not in the config.{nearest(name, shown if isinstance(shown, dict) else ())}"
            )
        shown = shown[name]
    header = f"# @package {package}\n" if package and isinstance(shown, dict) else ""
    print(header + as_yaml(shown).removesuffix("...\n"), end="")


def show_info(values: dict[str, Any], topic: str) -> None:
    if topic not in INFO:
        raise RecipeError(f"--info takes one of {', '.join(INFO)}, not {topic}.")
    sections = {"all": ["plugins", *_SOURCES], "config": _SOURCES}.get(topic, [topic])
    root = logging.getLogger()
    earlier = root.level, root.handlers[:]
    with open_composer(values) as composer:
        has_task = any("task" in layer.keys for layer in composer.layers)
        for section in sections:
            try:
                with redirect_stdout(StringIO()) as text:
                    composer.app().show_info(section, composer.config_name, [*composer.choices, *composer.settings])
            finally:  # Hydra prints through the root logger, and adds a handler each time.
                root.setLevel(earlier[0])
                root.handlers[:] = earlier[1]
            print(readable(text.getvalue()), end="")
    if topic in ("all", "config") and has_task:
        print("\nConfig\n******")
        show_config(values, "job", None)


def complete(arguments: list[str]) -> None:
    """Runs Hydra's own tab completion, of groups and their options."""
    with open_composer({}) as composer:
        try:
            composer.app().shell_completion(composer.config_name, arguments)
        except ValueError as error:
            raise RecipeError(f"--shell-completion: {first_line(error)}. Try install=bash.") from None
