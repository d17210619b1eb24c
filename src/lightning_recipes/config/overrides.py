"""Reads overrides, from the command line or from Python, into one mapping of dotted keys to values.

Some are Hydra's to apply: a choice from a group, or a `hydra.*` setting. The rest set single keys.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import absolute
from lightning_recipes.config.files import list_groups
from lightning_recipes.schema.section import IS_LITERAL, IS_PATH, S, Section, all_keys, checked, fields, is_marked

Overrides = Mapping[str, Any] | Iterable[str] | None
"""`{"optimizer.lr": 0.1}`, or `["optimizer.lr=0.1"]` as on the command line."""

DELETED = object()
"""The value of `~key`, which goes back to its default."""

_GROUPS_WITHOUT_A_SECTION = ("machine", "debug")


class RawOverride(str):
    """A value as it was typed. Whether it is parsed depends on its key, since a path never is."""

    def unquoted(self) -> str:
        quoted = len(self) > 1 and self[0] == self[-1] and self[0] in "'\""
        return self[1:-1].replace(f"\\{self[0]}", self[0]) if quoted else str(self)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, last = key.split(".")
        node = nested
        for parent in parents:
            node[parent] = dict(node[parent]) if isinstance(node.get(parent), Mapping) else {}
            node = node[parent]
        both = isinstance(value, Mapping) and isinstance(node.get(last), Mapping)
        node[last] = {**node[last], **value} if both else value
    return nested


def as_mapping(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return {key.lstrip("+"): value for key, value in flatten(overrides).items()}
    values: dict[str, Any] = {}
    for text in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, value = text.partition("=")
        if key.startswith("~"):
            values[key[1:]] = DELETED
            continue
        if not equals or not key:
            raise RecipeError(f"Arguments have the form key=value, and {text!r} does not.")
        # Hydra's + is accepted and not needed: the schema decides which keys exist.
        key = key.lstrip("+")
        values.pop(key, None)
        values[key] = RawOverride(value)
    return values


def literal(value: Any) -> Any:
    """Reads a value as a name or a path, which is never parsed."""
    if isinstance(value, RawOverride):
        return None if value == "null" else value.unquoted()
    return value


def parse(values: Mapping[str, Any], schema: type[Section]) -> dict[str, Any]:
    """Turns typed text into values by Hydra's grammar, except where the schema wants a path or a name."""
    known = all_keys(schema)
    parsed = {}
    for key, value in values.items():
        field = known.get(key) or known.get(key.rpartition(".")[0])
        as_typed = is_marked(field, IS_PATH) or is_marked(field, IS_LITERAL)
        if isinstance(value, RawOverride):
            value = literal(value) if as_typed and not value.startswith("{") else parse_value(key, value)
        parsed[key] = _plain(value)
    return parsed


def parsed_by_hydra(text: str) -> Any:
    """Returns Hydra's `Override` of a value, or None if its grammar refuses it."""
    from hydra.core.override_parser.overrides_parser import OverridesParser  # Not every command has a value to parse.
    from hydra.errors import HydraException

    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def parse_value(key: str, text: RawOverride) -> Any:
    """Parses one value by Hydra's grammar. Text that the grammar refuses stays text."""
    if (override := parsed_by_hydra(text)) is None:
        if text.startswith("{") and text.endswith("}") and "{" not in text[1:]:
            # A mapping to paths, which hold characters that the grammar refuses.
            pairs = (item.partition(":") for item in text[1:-1].split(","))
            return {name.strip(): RawOverride(path.strip()).unquoted() for name, _, path in pairs}
        return text.unquoted()
    if override.is_sweep_override():
        raise RecipeError(
            f"{key}={text} gives several values. To sweep over them add -m; for a list write {key}=[{text}]."
        )
    return override.value()


def _plain(value: Any) -> Any:
    """Python callers pass paths, tuples and NumPy numbers; a config holds what YAML can."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def take_options(values: dict[str, Any], kind: type[S]) -> S:
    """Removes a command's own options from among its overrides, and checks them."""
    own = {key: values.pop(key) for key in fields(kind) if key in values}
    return checked(kind, nest(parse(own, kind)))


def is_hydra_setting(key: str) -> bool:
    return key.startswith(("hydra.", "hydra/"))


def is_choice(key: str, value: Any) -> bool:
    """Whether the override picks options, if its key is a group. `logger=null` and `data={…}` set a section's keys."""
    if "." in key.partition("@")[0]:
        return False
    if (names := choice_names(value)) is None:
        return key in _GROUPS_WITHOUT_A_SECTION or key not in list_groups()
    return isinstance(names, str | Path) or (
        isinstance(names, list) and bool(names) and all(isinstance(name, str) for name in names)
    )


def choice_names(value: Any) -> Any:
    """Returns the name, path or list of names that is chosen. None takes the group away."""
    if isinstance(value, RawOverride) and value.startswith(("[", "{")):
        return parse_value("the group", value)
    return None if value is DELETED else list(value) if isinstance(value, tuple) else literal(value)


def needs_hydra(values: Mapping[str, Any]) -> bool:
    groups = list_groups()
    return any(is_hydra_setting(k) or (k.partition("@")[0] in groups and is_choice(k, v)) for k, v in values.items())


def search_places(values: Mapping[str, Any]) -> list[Path | str]:
    """Returns what `hydra.searchpath` adds: folders, and `pkg://` addresses."""
    given = values.get("hydra.searchpath") or []
    if isinstance(given, RawOverride) and given.startswith("["):
        given = [RawOverride(item.strip()).unquoted() for item in given[1:-1].split(",") if item.strip()]
    places = [
        os.fspath(place).removeprefix("file://") for place in (given if isinstance(given, list | tuple) else [given])
    ]
    return [place if "://" in place else absolute(place) for place in places]


def as_hydra_text(value: Any) -> str:
    """Formats a value in Hydra's grammar, quoting text that the grammar refuses, such as a path with an accent."""
    if isinstance(value, RawOverride) and parsed_by_hydra(value):
        return value
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_hydra_text, value))}]"
    return quoted(os.fspath(value)) if isinstance(value, str | os.PathLike) else json.dumps(value)


def quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"
