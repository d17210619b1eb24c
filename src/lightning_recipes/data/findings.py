"""All that is wrong with a data set, collected while it is read."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NoReturn

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.system import shell_word
from lightning_recipes.data.decoding import is_image

Report = Callable[[str], object]
"""Takes a problem with the data. Training raises the first; `check` lists them all."""

BY_TABLE = "Write the table with `check … output=table.csv`, edit its {} column, and train on that file."
"""The fix for what no key can say."""
OR_NO_GROUPS = "If the images are independent, set data.group_by=false."

_SHOWN = 3
_PLAIN = re.compile(r"(?!0\d|\d+[._e]\d|(?i:true|false|null)$)[\w*?./-]+( [\w*?./-]+)*", re.ASCII)
_UNREAD_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jxl jp2 j2k dcm dicom nii nii.gz exr hdr psd svg tga ico fits npy pdf dng cr2 cr3 nef arw orf raf "  # noqa: SIM905
    "rw2 svs mp4 mov avi mkv webm".split()
)
_LITTER = ("thumbs.db", "desktop.ini")
_ANNOTATIONS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".yaml", ".mat", ".md", "license", "readme")
_MOST_SNIFFED = 10_000
_passed_over: ContextVar[dict[str, str] | None] = ContextVar("passed_over", default=None)


def refuse(problem: str) -> NoReturn:
    raise RecipeError(problem)


def ignore(problem: str) -> None:
    """A `Report` for a second reading, whose problems the first has reported."""


def as_keys(**values: object) -> str:
    """Returns `data` keys as they are typed in a shell, for a message to suggest."""

    def text(value: object, is_item: bool = False) -> str:
        if isinstance(value, list):
            return f"[{','.join(text(item, True) for item in value)}]"
        return f'"{value}"' if (is_item or "," in str(value)) and not _PLAIN.fullmatch(str(value)) else str(value)

    return " ".join(shell_word(f"data.{key}={text(value)}") for key, value in values.items())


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
        """Keeps the account of files, and puts the problems so far, often its cause, before an error in the block."""
        try:
            with self.accounting():
                yield
        except RecipeError as error:
            earlier = [*self.misreadings, *self.missing, *self.errors, *self.warnings]
            if not earlier or earlier[0] in str(error):
                raise
            raise RecipeError(f"{first_few(earlier)}\n{error}") from None

    @contextmanager
    def accounting(self, expects_annotations: bool = True) -> Iterator[None]:
        """Reports the files that listing passes over inside the block, also where it fails for want of them."""
        passed: dict[str, str] = {}
        token = _passed_over.set(passed)
        try:
            yield
        finally:
            _passed_over.reset(token)
            self.warnings += _lost_images(passed, expects_annotations)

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


@contextmanager
def off_the_account() -> Iterator[None]:
    """For a look around the data, where what listing passes over is not the data's own."""
    token = _passed_over.set(None)
    try:
        yield
    finally:
        _passed_over.reset(token)


def pass_over(entry: os.DirEntry[str], why: str = "") -> None:
    """Notes a file that is not named as an image, or with `why` a link that is not followed."""
    if (passed := _passed_over.get()) is not None and entry.name.lower() not in _LITTER:
        passed[entry.path] = why


def _lost_images(passed: dict[str, str], expects_annotations: bool) -> Iterator[str]:
    """Says in notes what is harmless, and yields a line for each kind of file that may be a lost image."""
    files = [path for path, why in passed.items() if not why]
    unread = [path for path in files if path.lower().endswith(_UNREAD_SUFFIXES)]
    unknown = (path for path in files if not path.lower().endswith(_UNREAD_SUFFIXES + _ANNOTATIONS))
    misnamed = list(filter(is_image, islice(unknown, _MOST_SNIFFED)))
    told = {
        *unread,
        *misnamed,
        *(path for path in files if expects_annotations and path.lower().endswith(_ANNOTATIONS)),
    }
    if others := [path for path in files if path not in told]:
        say(f"Note     Left out {len(others):,} file(s) that are not images: {format_truncated(others, 3)}.")
    if links := [f"{path} ({why})" for path, why in passed.items() if why]:
        say(f"Note     Left out {format_truncated(links, 3)}.")
    for paths, what, fix in (
        (unread, "in a format that is not read", "Convert them to JPEG or PNG."),
        (misnamed, "that are images without an image's extension", "Add .jpg or .png to their names."),
    ):
        if paths:
            yield f"{len(paths):,} file(s) {what} are left out: {format_truncated(paths, 3)}. {fix}"
