"""Writing files and folders so that a reader never sees half of one."""

import os
import re
import secrets
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.lock import locked

PARTIAL = ".partial"

_DRAFT = re.compile(rf"\.(.+)\.[0-9a-f]{{8}}{re.escape(PARTIAL)}", re.DOTALL)


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """Yield a path beside `target`; once that is written and flushed, it takes the target's place."""
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        kept = " The earlier file is intact." if target.is_file() else ""
        raise RecipeError(f"Cannot write {target}: {error.strerror or error}.{kept}") from error
    finally:
        if draft.exists():
            draft.unlink()


def clear_drafts(folder: Path, names: Container[str] | None = None) -> None:
    """Remove what `atomic_file` left when its job was killed: of the files with these names, or of all."""
    for path in folder.glob(f".*{PARTIAL}"):
        if (draft := _DRAFT.fullmatch(path.name)) and (names is None or draft[1] in names):
            with suppress(OSError):
                path.unlink()


def require_writable(target: Path) -> None:
    """Find out before the work, and without making a folder, that its result would have no place."""
    if target.is_dir():
        raise RecipeError(f"Cannot write {target}: it is a folder. Name a file.")
    folder = next(parent for parent in target.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise RecipeError(f"Cannot write {target}: {folder} is not a folder that you can write to.")


@contextmanager
def atomic_dir(target: Path, replace: bool = False) -> Iterator[Path]:
    """Yield a hidden folder whose contents become those of `target`, which is new or empty, once they are whole.

    What a killed job left in it is cleared. Raises `FileExistsError` if `target` holds anything else,
    unless `replace`: then the folders in it are removed, once the new ones are whole.
    """
    # An existing folder may be a mount point, which nothing can be renamed onto.
    existed = target.is_dir()
    draft = (target if existed else target.parent) / f".{target.name}{PARTIAL}"
    earlier = [path for path in target.iterdir() if path != draft] if existed else []
    if target.exists() and (not existed or (earlier and not replace)):
        raise FileExistsError(target)
    with locked(draft):
        try:
            for stale in filter(Path.is_dir, draft.iterdir()):
                shutil.rmtree(stale)
            yield draft
            (draft / ".lock").unlink()
            for folder in earlier:  # Hidden, and so removed with the draft.
                folder.rename(draft / f".{folder.name}")
            if not existed:
                draft.rename(target)
            # Nothing trains on data without its training set, so that comes last.
            for entry in sorted(draft.glob("[!.]*"), key=lambda path: path.name == "train"):
                entry.rename(target / entry.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
