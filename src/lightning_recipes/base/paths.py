"""Paths as people type them, and the place of the cache."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def absolute(path: str | os.PathLike[str]) -> Path:
    """The path as people mean it. Links are kept, since a link's name can carry meaning."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def slashed(path: str | os.PathLike[str]) -> str:
    """Returns a path as text with forward slashes, which images' names and paths have on Windows too."""
    return os.fspath(path).replace(os.sep, "/")


@contextmanager
def utf8_name(path: Path) -> Iterator[Path]:
    """The path, or a link to it if its name is not UTF-8, which torch, safetensors and TensorBoard refuse."""
    if str(path).encode(errors="ignore").decode() == str(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="lightning-recipes-") as folder:
        link = Path(folder, "link")
        link.symlink_to(path.absolute())
        yield link


def cache_folder() -> Path:
    """Where data that can be made again is kept between runs."""
    if chosen := os.environ.get("LIGHTNING_RECIPES_CACHE"):
        return absolute(chosen)
    return absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lightning_recipes"
