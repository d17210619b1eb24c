"""Errors that are the user's to fix. The command line prints them with no traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class RecipeError(Exception):
    """Bad input. The message names the cause and, where there is one, the fix."""

    def __init__(self, message: str) -> None:
        # A DataLoader rebuilds a worker's error with the worker's traceback in front of the message.
        if message.startswith(f"Caught {type(self).__name__} in "):
            message = message.rpartition(f".{type(self).__name__}: ")[2].strip()
        super().__init__(message)


class Interrupted(RecipeError):
    """The run was asked to stop, and saved first. The message gives the command that resumes it."""


class Damaged(RecipeError):
    """A file is not as it was written."""


def refuse_newer(path: object, version: int, known: int) -> None:
    if version > known:
        raise RecipeError(
            f"{path} has format version {version}, and this release reads up to {known}. Upgrade lightning-recipes."
        )


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest names, or nothing when none is close."""
    close = get_close_matches(name, sorted(known), n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def format_truncated(items: Sequence[object], limit: int = 5) -> str:
    """The first few items of a list that may be too long for a message."""
    shown = ", ".join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for use inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
