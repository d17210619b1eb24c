"""Marks on the schema's fields that say when a key has an effect."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from lightning_recipes.schema.section import Section, fields, section_of

T = TypeVar("T")

SCORERS = ("evaluate", "export", "protect", "faults")
"""The commands that score a model."""
READERS = (*SCORERS, "audit", "check")
"""The commands that read a data set."""
PREDICTORS = ("load", "predict")


class UsedBy:
    """Marks a key with the commands that read it beside `train`.

    A key with no mark has its section's. If that has none, only training reads it.
    """

    def __init__(self, *commands: str) -> None:
        self.commands = commands


@dataclass(frozen=True)
class Needs:
    """Marks a key that counts only beside another of its section."""

    words: str
    """They end the sentence "KEY has no effect …"."""
    is_met: Callable[[Any], object]
    """Takes the section."""


UsedByAll = Annotated[T, UsedBy(*READERS, *PREDICTORS)]
TrainingOnly = Annotated[T, UsedBy()]


def mark_of(schema: type[Section] | None, name: str, kind: type[T]) -> T | None:
    """Returns a field's mark. A subclass that declares the field anew keeps its base's."""
    bases = (base for base in (schema.__mro__ if schema else ()) if issubclass(base, Section))
    marks = (mark for base in bases if (field := fields(base).get(name)) for mark in field.metadata)
    return next((mark for mark in marks if isinstance(mark, kind)), None)


def is_used(key: str, schema: type[Section] | None, command: str, by_section: bool = False) -> bool:
    """Returns whether a command reads a dotted key. A whole section counts as read if any key in it is."""
    name, _, rest = key.partition(".")
    mark, inner = mark_of(schema, name, UsedBy), section_of(fields(schema).get(name))
    used = command in mark.commands if mark else by_section
    if rest:
        return is_used(rest, inner, command, used)
    return used or any(is_used(each, inner, command) for each in fields(inner))


def unmet_needs(given: Iterable[str], config: Section) -> Iterator[str]:
    """Yields a sentence for each override that lacks what it needs."""
    for key in given:
        name, _, inner = key.partition(".")
        for section, field in ((config, name), (getattr(config, name, None), inner)):
            needs = mark_of(type(section), field, Needs) if isinstance(section, Section) else None
            if needs and not needs.is_met(section):
                yield f"{key} has no effect {needs.words}."
