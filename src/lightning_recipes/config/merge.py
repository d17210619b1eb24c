"""Merges layers of keys, by two rules that Hydra's own merge lacks."""

import re
from collections.abc import Mapping
from typing import Any

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.config.overrides import DELETED
from lightning_recipes.schema.recipe import PartConfig
from lightning_recipes.schema.section import IS_PATH, STRETCHES, Section, fields, is_marked, section_of

_LENGTHS = ("max_epochs", "max_steps")


def merge(
    schema: type[Section], base: dict[str, Any], layer: Mapping[str, Any], stretch: bool = True
) -> dict[str, Any]:
    """Merges a layer into a whole config.

    Another `name` or `_target_` drops the old one's arguments. A new length clears the old one and, with `stretch`,
    scales the warm-up and milestones beneath it.
    """
    trainer = layer.get("trainer")
    given = trainer if isinstance(trainer, dict) else {}
    lengths = [key for key, value in given.items() if key in _LENGTHS and value and value is not DELETED]
    if not lengths or not isinstance(base.get("trainer"), dict):
        return _merge_section(schema, base, layer)
    key, new = lengths[-1], _length(lengths[-1], layer["trainer"][lengths[-1]])
    old = base["trainer"].get("max_epochs") or base["trainer"].get("max_steps")
    if stretch and _is_number(old) and _is_number(new) and new > 0 and new != old:
        base = _stretch(schema, base, new, old)
    merged = _merge_section(schema, base, layer)
    merged["trainer"] |= dict.fromkeys(_LENGTHS) | {key: new}
    return merged


def _length(key: str, value: Any) -> Any:
    """Resolves a new length ahead of the other interpolations, since spans stretch by it."""
    if not isinstance(value, str):
        return value
    from lightning_recipes.config.interpolation import resolve  # Opening a checkpoint needs no OmegaConf.

    try:
        return int(resolve({"length": value})["length"])
    except (RecipeError, ValueError, TypeError):
        raise RecipeError(
            f"Bad value trainer.{key}={value!r}: it should be a whole number, or an environment variable with one."
        ) from None


def _merge_section(schema: type[Section] | None, base: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    if schema is None and "_target_" in base:
        schema = PartConfig
    merged = dict(schema.yield_to(base, layer) if schema else base)
    for key, value in layer.items():
        field = fields(schema).get(key)
        if value is DELETED:
            merged.pop(key, None)
            continue
        # Named sets replace one another, so that the first named is the one that is monitored.
        if isinstance(value, Mapping) and isinstance(merged.get(key), dict) and not is_marked(field, IS_PATH):
            value = _merge_section(section_of(field), merged[key], value)
        merged[key] = value
    return merged


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _stretch(schema: type[Section], values: dict[str, Any], new: float, old: float) -> dict[str, Any]:
    def scaled(span: Any) -> Any:
        if isinstance(span, list):
            return [scaled(item) for item in span]
        return span * new / old if _is_number(span) else span

    stretched = dict(values)
    for key, field in fields(schema).items():
        inner = section_of(field)
        if inner and isinstance(values.get(key), dict):
            stretched[key] = _stretch(inner, values[key], new, old)
        elif key in values and is_marked(field, STRETCHES):
            stretched[key] = scaled(values[key])
    return stretched


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the layer that turns one config into another."""
    layer = dict.fromkeys(before.keys() - after.keys(), DELETED)
    for key, value in after.items():
        if isinstance(value, Mapping) and isinstance(before.get(key), Mapping):
            layer |= {key: inner} if (inner := changes(before[key], value)) else {}
        elif key not in before or before[key] != value:
            layer[key] = value
    return layer


def escape(value: Any) -> Any:
    """Makes what looks like an interpolation stay text, since a stored config is data."""
    if isinstance(value, Mapping):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
