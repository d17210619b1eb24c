"""Telling the overrides that are Hydra's from those of single keys. It takes no import of Hydra."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_recipes.base.paths import absolute
from lightning_recipes.config.files import list_groups
from lightning_recipes.config.overrides import DELETED, RawOverride, by_grammar, literal, parsed_by_hydra

# Groups that are no section of a config too.
_NO_SECTION = ("machine", "debug")


def is_hydra_setting(key: str) -> bool:
    return key.startswith(("hydra.", "hydra/"))


def is_choice(key: str, value: Any) -> bool:
    """Whether the override picks options, if its key is a group. `logger=null` and `data={…}` set a section's keys."""
    if "." in key.partition("@")[0]:
        return False
    if (names := choice_names(value)) is None:
        return key in _NO_SECTION or key not in list_groups()
    return isinstance(names, str | Path) or (
        isinstance(names, list) and bool(names) and all(isinstance(name, str) for name in names)
    )


def choice_names(value: Any) -> Any:
    """A name, a path or a list of names. None takes the group away."""
    if isinstance(value, RawOverride) and value.startswith(("[", "{")):
        return by_grammar("the group", value)
    return None if value is DELETED else list(value) if isinstance(value, tuple) else literal(value)


def needs_hydra(values: Mapping[str, Any]) -> bool:
    groups = list_groups()
    return any(is_hydra_setting(k) or (k.partition("@")[0] in groups and is_choice(k, v)) for k, v in values.items())


def search_places(values: Mapping[str, Any]) -> list[Path | str]:
    """What `hydra.searchpath` adds: folders, and `pkg://` addresses."""
    given = values.get("hydra.searchpath") or []
    if isinstance(given, RawOverride) and given.startswith("["):
        given = [RawOverride(item.strip()).unquoted() for item in given[1:-1].split(",") if item.strip()]
    places = [
        os.fspath(place).removeprefix("file://") for place in (given if isinstance(given, list | tuple) else [given])
    ]
    return [place if "://" in place else absolute(place) for place in places]


def as_hydra_text(value: Any) -> str:
    """A value in Hydra's grammar. Typed text that the grammar refuses, such as a path with an accent, is quoted."""
    if isinstance(value, RawOverride) and parsed_by_hydra(value):
        return value
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_hydra_text, value))}]"
    return quoted(os.fspath(value)) if isinstance(value, str | os.PathLike) else json.dumps(value)


def quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"
