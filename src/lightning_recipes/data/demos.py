"""Data sets that need no download. `data.root=demo:NAME` writes one to the cache as ordinary image files."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from lightning_recipes.base.atomic import atomic_dir
from lightning_recipes.base.cache import OTHER_CACHE
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import cache_folder
from lightning_recipes.schema.section import DEMO_PREFIX

Writers = Mapping[str, Callable[[Path], None]]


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
            # Another job may be writing the same set, and then there is nothing left to do.
            with suppress(FileExistsError), atomic_dir(folder, wait=True) as draft:
                writers[name](draft)
        except (OSError, RecipeError) as error:
            cause = f"Cannot write {folder}: {error.strerror}." if isinstance(error, OSError) else error
            raise RecipeError(f"{cause} {OTHER_CACHE}") from None
    return str(folder)
