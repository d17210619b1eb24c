"""All that is wrong with a data set, collected while it is read."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.data.listing import LeftOut, keeping_account

Report = Callable[[str], object]
"""Takes a problem with the data. Training raises the first; `check` lists them all."""

_SHOWN = 3


def refuse(problem: str) -> NoReturn:
    raise RecipeError(problem)


def ignore(problem: str) -> None:
    """A `Report` for a second reading, whose problems the first has reported."""


def as_keys(**values: object) -> str:
    """Returns `data` keys as they are typed in a shell, for a message to suggest."""

    def text(value: object, is_item: bool = False) -> str:
        if isinstance(value, list):
            return f"[{','.join(text(item, True) for item in value)}]"
        is_plain = re.fullmatch(
            r"(?!0\d|\d+[._e]\d|(?i:true|false|null)$)[\w*?./-]+( [\w*?./-]+)*", str(value), re.ASCII
        )
        return str(value) if is_plain or not (is_item or "," in str(value)) else f'"{value}"'

    return " ".join(shlex.quote(f"data.{key}={text(value)}") for key, value in values.items())


@dataclass
class Findings:
    """A line for each problem. `check` lists them all; a run stops or warns."""

    errors: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """Labels without a file, which `data.skip_unreadable` lets pass."""
    notes: list[str] = field(default_factory=list)
    """What a run can do without, such as a file that has no label."""
    warnings: list[str] = field(default_factory=list)
    """Signs that the data is not what it was taken for. A run shows every one."""
    misreadings: list[str] = field(default_factory=list)
    """The warnings that put all the labels in question."""
    label_files: set[Path] = field(default_factory=set)
    """Those that were read for their labels."""

    def lines(self) -> list[str]:
        """Returns every problem, the gravest first."""
        return [*self.misreadings, *self.errors, *self.missing, *self.warnings, *self.notes]

    @contextmanager
    def listing(self) -> Iterator[None]:
        """List an error that ends the block, and go on."""
        try:
            yield
        except RecipeError as error:
            self.errors.append(str(error))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """An error that ends the block comes after those listed so far, which are often its cause."""
        try:
            yield
        except RecipeError as error:
            earlier = [*self.misreadings, *self.missing, *self.errors, *self.warnings]
            if not earlier or earlier[0] in str(error):
                raise
            raise RecipeError(f"{first_few(earlier)}\n{error}") from None

    @contextmanager
    def accounting(self) -> Iterator[LeftOut]:
        """Report the files that listing passes over inside the block, also where it fails for want of them."""
        with keeping_account() as account:
            try:
                yield account
            finally:
                self.warnings += account.report(expects_annotations=True)

    def raise_or_warn(self, skip_missing: bool = False, key: str = "data.skip_unreadable", shown: int = _SHOWN) -> None:
        for line in dict.fromkeys(self.misreadings):
            warn(line)
        if self.missing and not skip_missing:
            skip = f"To go on without those images, set {key}=true."
            raise RecipeError("\n".join([first_few(self.missing, shown), skip, first_few(self.errors, shown)]).strip())
        if self.errors:
            raise RecipeError(first_few(self.errors, shown))
        if self.missing:
            warn(f"Skipping {len(self.missing):,} missing or damaged item(s).\n{first_few(self.missing)}")
        if self.notes:
            warn(first_few(self.notes))
        for line in dict.fromkeys(self.warnings):
            warn(line)


def first_few(problems: Iterable[str], shown: int = _SHOWN) -> str:
    lines = list(dict.fromkeys(problems))
    more = [f"There are {len(lines) - shown:,} more; `lightning-recipes check` lists them."]
    return "\n".join(lines[:shown] + more * (len(lines) > shown))
