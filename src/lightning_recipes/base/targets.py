"""Importing what a `_target_` names, and checking arguments against what it accepts."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lightning_recipes.base.errors import RecipeError, first_line, nearest

searched_folders: list[str] = []


def search_in(folder: Path) -> None:
    """Let targets be imported from a folder, after everything that is installed."""
    for folders in (searched_folders, sys.path):
        if str(folder) not in folders:
            folders.append(str(folder))


def import_target(target: str, key: str) -> Any:
    search_in(Path.cwd())
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise RecipeError(
            f"Cannot import {key}={target}: {first_line(error)}. Its module must be installed, on PYTHONPATH, "
            "in the current folder or beside the recipe file."
        ) from None


def accepts(function: Callable[..., Any], name: str) -> bool:
    """Whether the signature names the argument. `**kwargs` does not count."""
    return name in inspect.signature(function).parameters


def takes_any(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())


def argument_names(kind: type) -> set[str]:
    """Returns the arguments that a class takes, including what its `**kwargs` pass on to its bases."""
    names: set[str] = set()
    for base in (base for base in kind.__mro__ if "__init__" in vars(base)):
        spec = inspect.getfullargspec(vars(base)["__init__"])
        names |= {*spec.args[1:], *spec.kwonlyargs}
        if not spec.varkw:
            break
    return names


def check_arguments(
    function: Callable[..., Any], arguments: Iterable[str], prefix: str, also: Iterable[str] = ()
) -> None:
    """Refuse arguments that `function` does not take. `also` holds further keys worth suggesting."""
    if takes_any(function):
        return
    parameters = inspect.signature(function).parameters
    for name in arguments:
        if name not in parameters and name != "_recursive_":
            hint = nearest(name, {*parameters, *also})
            owner = getattr(function, "__name__", "it")
            raise RecipeError(f"Unknown key {prefix}.{name}: {owner} takes no such argument.{hint}")


def construct(
    function: Callable[..., Any], arguments: Mapping[str, Any], prefix: str, *first: Any, stored: Mapping[str, Any] = {}
) -> Any:
    """Calls a constructor, and words its refusal as ours.

    `arguments` come from a config that is the user's or is trusted, so each `_target_` in them is built. `stored`
    ones come from a model's own files. They lie beneath the others, and are passed as the plain data that they are.
    """
    arguments = dict(arguments)
    recursive = arguments.pop("_recursive_", True)
    check_arguments(function, arguments, prefix)
    try:
        return function(*first, **{**stored, **(with_objects(arguments, prefix) if recursive else arguments)})
    except (TypeError, ValueError, AssertionError, ImportError) as error:
        owner = getattr(function, "__name__", "the constructor")
        given = ", ".join(f"{name}={value!r}" for name, value in {**stored, **arguments}.items())
        raise RecipeError(f"{prefix}: {owner}({given}) failed: {first_line(error)}") from error


def instantiate(target: str, arguments: Mapping[str, Any], prefix: str) -> Any:
    """What a `_target_` and its arguments describe. With `_partial_: true` it is not called yet, as in Hydra."""
    function, arguments = import_target(target, f"{prefix}._target_"), dict(arguments)
    first = with_objects(arguments.pop("_args_", []), f"{prefix}._args_")
    if not arguments.pop("_partial_", False):
        return construct(function, arguments, prefix, *first)
    check_arguments(function, arguments, prefix)
    return partial(function, *first, **with_objects(arguments, prefix))


def with_objects(value: Any, key: str) -> Any:
    """An argument with each `_target_` inside it instantiated."""
    if isinstance(value, list):
        return [with_objects(item, f"{key}.{position}") for position, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "_target_" in value:
        return instantiate(value["_target_"], {k: v for k, v in value.items() if k != "_target_"}, key)
    return {name: with_objects(item, f"{key}.{name}") for name, item in value.items()}
