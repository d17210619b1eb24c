"""Data sets that need no download. `data.root=demo:NAME` writes one to the cache as ordinary image files."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from lightning_recipes.core.errors import RecipeError
from lightning_recipes.core.files import cache_folder
from lightning_recipes.core.schema import DataConfig
from lightning_recipes.core.section import DEMO_PREFIX, checked

D = TypeVar("D", bound=DataConfig)
Writers = Mapping[str, Callable[[Path], None]]


def data_config(kind: type[D], values: Mapping[str, Any], demos: Writers) -> D:
    """A task's checked `data` keys, with a demo set's folder in place of its name."""
    config = checked(kind, values, "data.")
    config.root = resolve_demo(config.root, demos)
    return config


def resolve_demo(root: str | None, writers: Writers) -> str | None:
    """The folder of the demo set that `root` names. Any other root is returned as it is."""
    if root is None or not root.startswith(DEMO_PREFIX):
        return root
    name = root.removeprefix(DEMO_PREFIX)
    if name not in writers:
        known = ", ".join(DEMO_PREFIX + other for other in writers)
        raise RecipeError(f"Unknown demo data {root}. This task has {known}.")
    folder = cache_folder() / "demo" / name
    if not folder.is_dir():
        try:
            _write_whole(folder, writers[name])
        except OSError as error:
            raise RecipeError(
                f"Cannot write {folder}: {error.strerror}. Set LIGHTNING_RECIPES_CACHE to a writable folder."
            ) from None
    return str(folder)


def _write_whole(folder: Path, write: Callable[[Path], None]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix="."))
    try:
        write(draft)
        draft.rename(folder)
    except OSError:
        if not folder.is_dir():  # Else another job got there first.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
