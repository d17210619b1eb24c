"""The class names that other people's model files give the outputs of their head."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.text import read_text

HUB_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""What transformers and timm call the weights that they save beside a `config.json`."""

_ARE_TAGS = {"multi_label_classification": True, "single_label_classification": False}


class ClassNames(NamedTuple):
    names: list[str]
    multi_label: bool | None = None
    """Whether the outputs are tags, where the file says."""


def read_model_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(file)))
    except (ValueError, TypeError) as error:
        raise RecipeError(f"{file} is not a model's config: {first_line(error)}") from None


def names_in_config(config: Mapping[str, Any]) -> ClassNames | None:
    """Reads transformers' `id2label` or timm's `label_names`."""
    names = config.get("id2label") or config.get("label_names") or config.get("labels")
    if isinstance(names, Mapping):
        names = [names.get(str(number)) for number in range(len(names))]
    if not (isinstance(names, list) and names and all(isinstance(name, str | int) for name in names)):
        return None
    return ClassNames(list(map(str, names)), _ARE_TAGS.get(str(config.get("problem_type"))))


def names_of_file(path: Path, metadata: Mapping[str, str]) -> ClassNames | None:
    """Reads the metadata that `export` writes into a safetensors file, or the config beside a hub model's weights."""
    with suppress(KeyError, ValueError):
        if "format_version" in metadata and (found := names_in_config({"labels": json.loads(metadata["classes"])})):
            return found._replace(multi_label=metadata.get("multi_label") == "true")
    config = path.with_name("config.json")
    return names_in_config(read_model_config(config)) if path.name in HUB_WEIGHT_FILES and config.is_file() else None
