"""A module's arguments as plain data in a checkpoint, and the way back from them in `load_from_checkpoint`."""

import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import numpy as np
import torch
from pydantic import BaseModel

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.targets import argument_names
from lightning_recipes.networks.checkpoints import as_checkpoint, has_description, read_torch_file
from lightning_recipes.networks.weights import build_for
from lightning_recipes.schema.limits import check_input_size
from lightning_recipes.schema.recipe import ModelConfig
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.tasks import find_task
from lightning_recipes.schema.trust import require_trust


def constructor_arguments(instance: object) -> dict[str, Any]:
    """Returns the arguments that an instance's class was called with. Call it from a base class's `__init__`."""
    frame, arguments = inspect.currentframe(), dict[str, Any]()
    while (frame := frame and frame.f_back) and frame.f_code.co_name == "__init__":
        if frame.f_locals.get("self") is not instance:
            break
        given = inspect.getargvalues(frame)
        named = {name: given.locals[name] for name in given.args[1:]} | given.locals.get(given.keywords or "", {})
        # What a subclass takes as *args goes by the names that its base gives it.
        passed_on = list(arguments.items())[: len(given.locals.get(given.varargs or "", ()))]
        arguments = dict(passed_on) | named
    return arguments


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments that can be saved as data. Objects, such as a network or a `Teacher`, are left out."""
    # The checkpoint then loads with `weights_only=True`.
    kept = {}
    for name, value in arguments.items():
        with suppress(TypeError):
            kept[name] = _plain(value)
    return kept


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", fallback=_numbers)
    if isinstance(value, Mapping):
        items = {key: item.tolist() if hasattr(item, "tolist") else item for key, item in value.items()}
        return {_plain(key): _plain(item) for key, item in items.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"{type(value)} is not plain data")


def _numbers(value: Any) -> Any:
    """Turns a tensor or array inside a section, such as a loss's class weights, into lists."""
    return value.tolist() if hasattr(value, "tolist") else None


# Of a recipe's sections, those that only a run needs, or that name something else than the argument does.
_NOT_ARGUMENTS = ("teacher", "data", "model")


def saved_arguments(
    kind: type, file: str | Path | IO, given: dict[str, Any], trust: bool, weights_only: bool
) -> tuple[dict[str, Any], ModelConfig | None]:
    """Returns what Lightning must be given beside the hyperparameters, and the keys that the network was built from."""
    content, path = peek(file, weights_only)
    saved = content.get("hyper_parameters")
    require_trust({key: value for key, value in (saved or {}).items() if key not in given}, path, trust)
    if not has_description(content):
        return given, None
    checkpoint, names = as_checkpoint(path, content), argument_names(kind)
    description = checkpoint.description
    if not trust:
        check_input_size(description.spec, {}, path)
    config, arguments = description.config, {}
    if saved is None:  # The first release saved none.
        known = {key: value for key, value in config.items() if key not in _NOT_ARGUMENTS} | description.facts
        # A module that takes the channels makes its own spec.
        known |= {"channels": description.spec.channels} if "channels" in names else {"spec": description.spec}
        known |= {"network": None}
        saved = arguments = {key: value for key, value in known.items() if key in names}
        require_trust(arguments, path, trust)
    if "network" in given or "network" not in saved:
        return arguments | given, None
    if not config["model"]:
        if saved["network"] is not None:
            return arguments | given, None
        raise RecipeError(
            f"{path} was trained with a network that was passed as an object, which a checkpoint cannot describe. "
            f"Pass it again: {kind.__name__}.load_from_checkpoint(path, network=...)."
        )
    building = {key: config[key] for key in ("task", "model", "data")}
    require_trust(building, path, trust)
    task_type = find_task(config["task"])
    task = task_type(checked(task_type.config_type, building))
    facts = task.facts_type.model_validate(description.facts)
    with torch.random.fork_rng(devices=[]):
        network = build_for(checkpoint.weights, path, lambda: task.network(description.spec, facts, pretrained=False))
    spec = {"spec": description.spec} if "spec" in saved and saved["spec"] is None else {}
    return arguments | spec | {"network": network} | given, task.config.model


def peek(file: str | Path | IO, weights_only: bool) -> tuple[dict[str, Any], Path]:
    """Returns a checkpoint's content and path. A local file is mapped; Lightning also takes open files and URLs."""
    if weights_only and isinstance(file, str | os.PathLike) and "://" not in str(file):
        return read_torch_file(Path(file)), Path(file)
    with fsspec.open(file) if isinstance(file, str | os.PathLike) else nullcontext(file) as opened:
        start = opened.tell()
        content = torch.load(opened, map_location="cpu", weights_only=weights_only)
        opened.seek(start)
    return content, Path(str(file))
