"""The user's own loss: an object, or what `loss._target_` names."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.targets import import_target, instantiate
from lightning_recipes.schema.section import Replaceable, checked

Loss = Callable[[Tensor, Tensor], Tensor]
C = TypeVar("C", bound=Replaceable)


def parse_loss(schema: type[C], loss: C | Mapping[str, Any] | Loss | None, *offered: str) -> tuple[C, Loss | None]:
    """Turns a module's `loss` argument into its keys and any loss of the user's, which gets the `offered` keys."""
    if isinstance(loss, type):
        raise RecipeError(f"loss={loss.__name__} is a class. Give an instance, as in {loss.__name__}().")
    if callable(loss):
        return schema(), loss
    config = checked(schema, loss, "loss.")
    return config, _build_loss(config, config.model_dump(include=set(offered)))


def _build_loss(config: Replaceable, offered: Mapping[str, Any]) -> Loss | None:
    """A class is instantiated, and a function gets its arguments bound. `offered` ones go to a loss that takes them."""
    if not config.target:
        return None
    kind = import_target(config.target, "loss._target_")
    parameters = inspect.signature(kind).parameters
    arguments = {name: value for name, value in offered.items() if name in parameters} | config.arguments
    for name, value in arguments.items():
        # YAML has no tensors, and class weights must be one.
        if isinstance(value, list) and name in parameters and "Tensor" in str(parameters[name].annotation):
            arguments[name] = torch.tensor(value, dtype=torch.float32)
    return instantiate(config.target, arguments | {"_partial_": not isinstance(kind, type)}, "loss")
