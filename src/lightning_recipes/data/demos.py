"""Data sets that need no download. `data.root=demo:NAME` writes one to the cache as ordinary image files."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from lightning_recipes.base.atomic import atomic_dir, locked
from lightning_recipes.base.cache import OTHER_CACHE, CacheFile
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
    try:
        if not _seal(folder).is_sound():
            # Another job may be writing the same set, and then there is nothing left to do.
            with locked(folder.parent, f"{name}.seal", wait=True):
                if not _seal(folder).is_sound():
                    with atomic_dir(folder, replace=True, wait=True) as draft:
                        writers[name](draft)
                    with _seal(folder).writing() as file:
                        file.write(name.encode())
    except (OSError, RecipeError) as error:
        cause = f"Cannot write {folder}: {error.strerror}." if isinstance(error, OSError) else error
        raise RecipeError(f"{cause} {OTHER_CACHE}") from None
    return str(folder)


def _seal(folder: Path) -> CacheFile:
    """Returns the note that is there if the set is as it was written. It goes by content, so a copy of it holds too."""
    state = None
    with suppress(OSError):  # Another job is replacing it.
        files = sorted(filter(Path.is_file, folder.rglob("[!.]*")))
        state = [(str(path.relative_to(folder)), zlib.crc32(path.read_bytes())) for path in files]
    return CacheFile("demo", folder.name, state, "whole")
