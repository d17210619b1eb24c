"""Bounds on configs, which may come from strangers. They lie far above what a real recipe needs."""

import math
from collections.abc import Mapping
from typing import Any

import yaml

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.schema.spec import InputSpec

MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH, MAX_CONFIG_VALUES = 1_000_000, 32, 100_000

MAX_INPUT_SIDE = 4096
"""The longest side of the images that a checkpoint may ask for, before their centre is cut."""

SPARE_VALUES, SPARE_TENSORS = 30_000_000, 4_000
"""What building a file's network may allocate beyond twice the file's values and four times its tensors."""


def check_input_size(spec: InputSpec, data: Mapping[str, Any], source: object) -> None:
    """`data` holds the stored keys that override the spec. A value of the wrong type is left to the schema."""
    asked = data.get("image_size")
    sides = [*(spec.size or ()), *(asked if isinstance(asked, list) else [asked])]
    ratios = [ratio for ratio in (spec.crop_ratio, data.get("crop_ratio")) if isinstance(ratio, int | float)]
    side = max((side for side in sides if isinstance(side, int | float)), default=0)
    resized = side / min(ratios) if min(ratios) > 0 else math.inf
    if not max(side, resized) <= MAX_INPUT_SIDE or spec.channels > MAX_INPUT_SIDE:
        raise RecipeError(
            f"{source} asks for images of {spec.channels:,} channels and {max(side, resized):,.0f} pixels a side, and "
            f"the limit is {MAX_INPUT_SIDE:,}. If you trust the file, add trust=true (in Python, trust=True)."
        )


def check_extent(config: Any, source: object) -> None:
    """Walk plain data or YAML nodes with a budget, since a few shared parts can stand for billions of values."""
    pending, seen = [(config, 0)], 0
    while pending:
        value, depth = pending.pop()
        seen += 1
        if depth > MAX_CONFIG_DEPTH:
            raise RecipeError(f"{source} is nested more than {MAX_CONFIG_DEPTH} levels deep.")
        if seen > MAX_CONFIG_VALUES:
            raise RecipeError(f"{source} holds more than {MAX_CONFIG_VALUES:,} values.")
        if isinstance(value, yaml.MappingNode):
            value = [node for pair in value.value for node in pair]
        elif isinstance(value, yaml.SequenceNode):
            value = value.value
        if isinstance(value, Mapping | list | tuple):
            pending += [(item, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value)]
