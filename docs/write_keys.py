"""Writes keys.md from the schema. The page is kept in the repository, so that it can be read without the site."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from lightning_recipes.commands.faults import FaultOptions
from lightning_recipes.commands.pack import PackOptions
from lightning_recipes.commands.protect import ProtectOptions
from lightning_recipes.exporting.writing import ExportOptions
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.section import Section, all_keys, section_of
from lightning_recipes.schema.tasks import find_task

PAGE = Path(__file__).with_name("keys.md")
TASKS = {
    "classification": "Classification",
    "super_resolution": "Super-resolution",
    "reid": "Re-identification",
    "int8": "Int8",
}
COMMANDS = {
    "export": ExportOptions,
    "faults": FaultOptions,
    "pack": PackOptions,
    "protect": ProtectOptions,
}
OPENING = """\
<!-- `make docs` writes this page from the schema. To change it, change the fields' docstrings. -->

# Keys

These are the defaults of the schema. A recipe sets many of them otherwise, and `lightning-recipes keys recipe=NAME`
prints its values. A task's section lists the keys that it adds or changes.
Int8 has those of classification too.
"""


def choices(annotation: object) -> list[str]:
    """Lists the words of a `Literal`, also of one that is optional or in a list."""
    if get_origin(annotation) is Literal:
        return list(map(str, get_args(annotation)))
    parts = [part for part in get_args(annotation) if part not in (type(None), bool)]
    return choices(parts[0]) if len(parts) == 1 else []


def row(key: str, field: FieldInfo) -> str:
    default = field.get_default(call_default_factory=True)
    typed = "" if field.is_required() else json.dumps(default, separators=(",", ":")).replace('"', "")
    meaning = " ".join((field.description or "").split())
    if len(options := choices(field.annotation)) > 1 and not all(f"`{each}`" in meaning for each in options):
        meaning += f" Choices: {', '.join(f'`{each}`' for each in options)}."
    return f"| `{key}` | {typed and f'`{typed}`'} | {meaning} |"


def rows(schema: type[Section]) -> list[str]:
    return [row(key, field) for key, field in all_keys(schema).items() if not section_of(field)]


def table(heading: str, lines: list[str]) -> str:
    return "\n".join([heading, "", "| Key | Default | Meaning |", "| --- | --- | --- |", *lines, ""])


def page() -> str:
    parts = [OPENING, table("## Every recipe", rows(RecipeConfig))]
    for name, title in TASKS.items():
        task, base = find_task(name), find_task("classification").config_type if name == "int8" else RecipeConfig
        inherited = rows(base)
        parts.append(table(f"## {title}", [line for line in rows(task.config_type) if line not in inherited]))
        if name != "int8":
            parts.append(table(f"### `predict` for {title.lower()}", rows(task.predict_options_type)))
    parts += [table(f"## `{command}`", rows(options)) for command, options in COMMANDS.items()]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
