"""What a command's output may replace: its own kind of earlier output or an empty file, and with `overwrite` others."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from lightning_recipes.base.atomic import clear_drafts
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import cache_folder
from lightning_recipes.base.text import write_text

_RUN_FILES = (
    *("config.yaml", "result.json", "metrics.csv", "summary.json", "loggers.json", "pictures.json", "train.log"),
    *(".lock", "job.json", "checkpoints/*.ckpt", "checkpoints/shards-*/*", "tensorboard/events.*"),
)
_PACK_FILES = ("data.mdb", "lock.mdb", "pack.json")
_START_BYTES = 2**16


def prepare_outputs(targets: Iterable[Path], is_own: Callable[[Path], bool], kind: str, overwrite: bool) -> None:
    """Refuse before the work what must not be replaced, and clear the drafts of a killed job.

    `is_own` tells whether an existing file is of the `kind` that is about to be written.
    """
    names = defaultdict(set)
    for target in targets:
        _require_writable(target)
        taken = target.exists() and not (target.is_file() and (not target.stat().st_size or _holds(is_own, target)))
        found = f"{target} exists and is not {kind}"
        if owner := _owner(target) or _owner(target.resolve()):
            raise RecipeError(
                f"{found if taken else f'Cannot write {target}'}: it belongs to {owner}, whose own files are never "
                "replaced. Choose another name."
            )
        if taken and not target.is_file():
            raise RecipeError(f"{found}. Choose another name.")
        if taken and not overwrite:
            raise RecipeError(f"{found}. Choose another output, or add overwrite=true to replace it.")
        names[target.parent].add(target.name)
    for folder, own in names.items():
        clear_drafts(folder, own)


def _require_writable(target: Path) -> None:
    """Find out before the work, and without making a folder, that its result would have no place."""
    if target.is_dir():
        raise RecipeError(f"Cannot write {target}: it is a folder. Name a file.")
    folder = next(parent for parent in target.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise RecipeError(f"Cannot write {target}: {folder} is not a folder that you can write to.")


def _holds(is_own: Callable[[Path], bool], path: Path) -> bool:
    try:
        return is_own(path)
    except (RecipeError, OSError, ValueError):
        return False


def _owner(path: Path) -> str | None:
    """The run or pack that keeps a file under this name. Some file systems ignore case."""
    if path.name.lower() in _PACK_FILES and (path.parent / "data.mdb").is_file():
        return f"the pack in {path.parent}"
    for depth, folder in enumerate(path.parents[:3], 1):
        name = "/".join(path.parts[-depth:]).lower()
        if any(fnmatchcase(name, pattern) for pattern in _RUN_FILES) and is_run(folder):
            return f"the run in {folder}"
    return None


def is_run(folder: Path) -> bool:
    return (folder / "config.yaml").is_file() and any((folder / n).exists() for n in ("result.json", "checkpoints"))


def file_start(path: Path) -> bytes:
    """Enough of a file to tell its kind."""
    with path.open("rb") as file:
        return file.read(_START_BYTES)


def csv_header(path: Path) -> list[str]:
    """The first line's cells, as `write_csv` writes plain names."""
    with path.open("rb") as file:
        return file.readline(2**20).decode(errors="replace").rstrip("\r\n").split(",")


def _note(path: Path) -> Path:
    status = path.stat()
    stamp = repr((os.fsencode(path.resolve()), status.st_size, status.st_mtime_ns))
    return cache_folder() / "outputs" / hashlib.sha256(stamp.encode()).hexdigest()[:32]


def note_written(path: Path) -> None:
    """For a file whose content cannot show that it is ours."""
    with suppress(RecipeError):  # With no writable cache, replacing it needs overwrite=true.
        write_text(_note(path), "")


def was_written(path: Path) -> bool:
    """Whether `note_written` was called for this file, and it has not changed since."""
    return _note(path).is_file()
