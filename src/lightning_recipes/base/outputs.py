"""What a command may replace: an empty file or its own unedited output, and with `overwrite` others."""

import filecmp
import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from lightning_recipes.base.atomic import atomic_copy, clear_drafts, unused_name
from lightning_recipes.base.cache import digest, file_checksum, file_stamp
from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import cache_folder
from lightning_recipes.base.text import write_text

_RUN_FILES = (
    *("config.yaml", "result.json", "metrics.csv", "summary.json", "loggers.json", "pictures.json", "train.log"),
    *(".lock", "job.json", "checkpoints/*.ckpt", "checkpoints/shards-*/*", "tensorboard/events.*"),
)
_PACK_FILES = ("data.mdb", "lock.mdb", "pack.json")
_START_BYTES = 2**16


class Outputs:
    """The files that a command is about to write. Make it before the work, since it refuses what is not ours.

    The cache keeps a checksum of each output, which shows whether someone has edited it. An output that it does not
    know, such as one from another machine, may have been edited. It is replaced, and a copy of it is kept.

    Args:
        targets: The files.
        is_kind: Tells whether an unknown file looks like such an output, as by its header. None if nothing can tell.
        kind: Completes "FILE exists and is not ".
        overwrite: Whether any file may be replaced. None if the command has no such key.
    """

    def __init__(
        self, targets: Iterable[Path], is_kind: Callable[[Path], bool] | None, kind: str, overwrite: bool | None
    ) -> None:
        self.targets, self.overwrite = list(targets), overwrite

        def is_own(path: Path) -> bool:
            return bool(is_kind and is_kind(path)) if (unedited := is_unedited(path)) is None else unedited

        prepare_outputs(self.targets, is_own, f"{kind}, as it was written", overwrite)

    @contextmanager
    def writing(self, *targets: Path) -> Iterator[None]:
        """Wrap the writing of these targets, or of all."""
        stamps, copies = {target: file_stamp(target) for target in targets or self.targets}, {}
        for target in stamps:
            if not self.overwrite and _has_content(target) and not is_unedited(target):
                copies[target] = unused_name(target.with_name(f"{target.name}.backup"))
                atomic_copy(target, copies[target])
            with suppress(OSError):  # After a kill, the new file would pass for an edit of the old one.
                _record(target).unlink()
        try:
            yield
        finally:
            for target in (target for target, stamp in stamps.items() if file_stamp(target) != stamp):
                with suppress(RecipeError, OSError):  # It costs only a copy next time.
                    write_text(_record(target), f"{file_checksum(target):08x}")
            for target, copy in copies.items():
                if target.is_file() and filecmp.cmp(target, copy, shallow=False):
                    copy.unlink()
                else:
                    say(f"Note     The earlier {target.name} may have been edited, so it is kept as {copy}")


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _record(path: Path) -> Path:
    return cache_folder() / "outputs" / digest(str(path.parent.resolve() / path.name))


def is_unedited(path: Path) -> bool | None:
    """Tells whether a file is as a command left it. Returns None if the cache has no record of it."""
    with suppress(OSError, ValueError):
        return int(_record(path).read_text(), 16) == file_checksum(path)
    # Release 0.2 left an empty note, which is named after the file's path, size and time.
    status = path.stat()
    stamp = repr((os.fsencode(path.resolve()), status.st_size, status.st_mtime_ns))
    return _record(path).with_name(hashlib.sha256(stamp.encode()).hexdigest()[:32]).is_file() or None


def prepare_outputs(targets: Iterable[Path], is_own: Callable[[Path], bool], kind: str, overwrite: bool | None) -> None:
    """Refuse what must not be replaced, and clear the drafts of a killed job.

    `Outputs` builds on this. Call it directly for a format that notices edits by itself.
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
            fix = "move that file away" if overwrite is None else "add overwrite=true to replace it"
            raise RecipeError(f"{found}. Choose another output, or {fix}.")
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
    """Returns the run or pack that keeps a file under this name. Some file systems ignore case."""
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
    """Returns enough of a file to tell its kind."""
    with path.open("rb") as file:
        return file.read(_START_BYTES)


def csv_header(path: Path) -> list[str]:
    """Returns the first line's cells, as `write_csv` writes plain names."""
    with path.open("rb") as file:
        return file.readline(2**20).decode(errors="replace").rstrip("\r\n").split(",")
