"""Resolves `${…}` through OmegaConf, within limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import Container, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lightning_recipes.base.errors import RecipeError, first_line

MAX_INTERPOLATIONS, MAX_INTERPOLATED_CHARACTERS = 2_000, 1_000_000


def resolve(values: Any, beside: Mapping[str, Any] | None = None) -> Any:
    """Returns a mapping as plain data with no interpolations. `beside` holds more keys that those may name.

    A `DictConfig` belongs to the user's own app, and resolves as it does there. Anything else is held to the limits.
    """
    try:
        config = values if OmegaConf.is_config(values) else _limited({**values, **(beside or {})}, _Budget())
        found = {key: config[key] for key in values if key != "hydra"}
        plain: Any = {"resolve": True, "throw_on_missing": True}
        return {k: OmegaConf.to_container(v, **plain) if OmegaConf.is_config(v) else v for k, v in found.items()}
    except MissingMandatoryValue as error:
        raise RecipeError(f"{error.full_key} is required: the config leaves it as ???.") from None
    except OmegaConfBaseException as error:
        raise RecipeError(f"Bad value for {error.full_key}: {first_line(error)}") from None
    except (_OverBudget, RecursionError):
        raise RecipeError(
            f"The config's interpolations expand too far: the limits are {MAX_INTERPOLATIONS:,} of them, nested ones "
            f"included, and {MAX_INTERPOLATED_CHARACTERS:,} characters."
        ) from None


class _OverBudget(BaseException):
    """It is no Exception, which OmegaConf would wrap once for each level that it passes."""


@dataclass
class _Budget:
    interpolations: int = MAX_INTERPOLATIONS
    characters: int = MAX_INTERPOLATED_CHARACTERS


class _Limited(Container):
    """A config node that pays for each interpolation from a budget.

    OmegaConf resolves a value anew at each use, so a few lines that name one another can stand for billions.
    """

    budget: _Budget

    def resolve_parse_tree(self, *arguments: Any, **keywords: Any) -> Any:
        self.budget.interpolations -= 1
        if self.budget.interpolations < 0 or self.budget.characters < 0:
            raise _OverBudget
        value = super().resolve_parse_tree(*arguments, **keywords)
        self.budget.characters -= len(str(value))
        # `oc.create` adds a node of OmegaConf's own, with interpolations of its own.
        is_new = type(value) in (DictConfig, ListConfig) and vars(value)["_parent"] is self
        return _limited(value, self.budget, self) if is_new else value


class _LimitedDict(_Limited, DictConfig):
    pass


class _LimitedList(_Limited, ListConfig):
    pass


def _limited(value: Any, budget: _Budget, parent: Container | None = None) -> Any:
    """Builds config nodes that share one budget."""
    value = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
    if not isinstance(value, dict | list | tuple):
        return value
    flags = {"no_deepcopy_set_nodes": True}  # A copy would be of OmegaConf's own class.
    kind, empty = (_LimitedDict, {}) if isinstance(value, dict) else (_LimitedList, [None] * len(value))
    node = kind(empty, parent=parent, flags=flags)
    vars(node)["budget"] = budget
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        node[name] = _limited(item, budget)  # One that had this parent already would be copied all the same.
    return node
