"""Replacing files and folders so that a reader never sees half of one, and keeping other jobs out meanwhile.

A draft has a random name and is made anew, so nothing that lies in a folder already can lead a write elsewhere.
"""

import errno
import itertools
import os
import re
import secrets
import shutil
import socket
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.system import CAN_REPLACE_OPEN_FILES

PARTIAL = ".partial"

_DRAFT = re.compile(r"\.(.+?)(\.[0-9a-f]{8})?\.partial", re.DOTALL)
_MARK = ".lock"
"""Every draft of a folder holds this file. No folder without it is ever removed."""
_HOLDER = re.compile(rb"( \(process \d+ on [^)]*\))?")


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """Yield an empty file beside `target`. Once that is written and flushed, it takes the target's place."""
    draft = _draft_name(target.parent, target.name)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(exist_ok=False)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        kept = " The earlier file is intact." if target.is_file() else ""
        raise RecipeError(f"Cannot write {target}: {error.strerror or error}.{kept}") from error
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def atomic_dir(target: Path, replace: bool = False, wait: bool = False) -> Iterator[Path]:
    """Yield an empty folder whose contents become those of `target`, which is new or empty, once they are whole.

    Raises `FileExistsError` if `target` holds anything, unless `replace`. `wait` is as in `locked`.
    """
    # An existing folder may be a mount point, which nothing can be renamed onto.
    home = target if target.is_dir() else target.parent
    with locked(home, target.name, wait):
        earlier = folder_contents(target)
        if (earlier and not replace) or (home != target and os.path.lexists(target)):
            raise FileExistsError(errno.EEXIST, "it exists already", target)
        clear_drafts(home, [target.name])
        draft = _draft_name(home, target.name)
        draft.mkdir()
        try:
            (draft / _MARK).touch()
            yield draft
            for entry in earlier:  # Hidden, and so removed with the draft.
                entry.rename(draft / f".{entry.name}")
            if home != target:
                draft.rename(target)
                (target / _MARK).unlink()
            # Nothing trains on data without its training set, so that comes last.
            for entry in sorted(draft.glob("[!.]*"), key=lambda path: path.name == "train"):
                entry.rename(target / entry.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def atomic_copy(source: Path, target: Path) -> None:
    with atomic_file(target) as draft:
        shutil.copyfile(source, draft)


def _draft_name(folder: Path, name: str) -> Path:
    return folder / f".{name}.{secrets.token_hex(4)}{PARTIAL}"


def _drafted(path: Path) -> str | None:
    """The name of what `path` is a draft of. Up to release 0.2, a folder's draft had no random part."""
    if not (match := _DRAFT.fullmatch(path.name)):
        return None
    is_draft = (path / _MARK).is_file() if path.is_dir() else match[2]
    return match[1] if is_draft else None


def clear_drafts(folder: Path, names: Container[str] | None = None) -> None:
    """Remove the drafts that killed jobs left: of the entries with these names, or of all. No link is followed."""
    for path in folder.glob(f".*{PARTIAL}"):
        if (name := _drafted(path)) and (names is None or name in names):
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                path.unlink()


def folder_contents(folder: Path) -> list[Path]:
    """What a folder holds, apart from the draft and the lock of `atomic_dir`."""
    entries, locks = folder.iterdir() if folder.is_dir() else (), (_MARK, f".{folder.name}.lock")
    return [path for path in entries if path.name not in locks and _drafted(path) != folder.name]


def remove_empty_dir(folder: Path) -> None:
    """Remove a folder that holds at most our lock file. Raises `OSError` for any other."""
    if not folder_contents(folder) and _holder(folder / _MARK) is not None:
        (folder / _MARK).unlink()
    folder.rmdir()


def unused_name(path: Path) -> Path:
    """The path, or else the first of `PATH-2`, `PATH-3` and so on that is free."""
    names = (path.with_name(f"{path.name}-{number}") if number > 1 else path for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def unlinked(path: Path) -> Path:
    """Remove a link from the place of a file that is changed in place, since it could lead to any other."""
    if path.is_symlink():
        path.unlink()
    return path


@contextmanager
def locked(folder: Path, name: str | None = None, wait: bool = False) -> Iterator[None]:
    """Keep other jobs from a folder, or from its entry `name`. A second job is refused, unless it is to `wait`.

    The lock ends with its process, and forked loader workers do not inherit it.
    """
    from filelock import FileLock, Timeout  # It is slow to import, and checking a config needs none.

    guarded, path = (folder / name, folder / f".{name}.lock") if name else (folder, folder / ".lock")
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # A lock that is only a file's existence would outlive a killed job.
            held.enter_context(FileLock(unlinked(path), -1 if wait else 0, thread_local=False, fallback_to_soft=False))
        except Timeout:
            raise RecipeError(
                f"Another job is writing to {guarded}{_holder(path) or ''}. Stop it, or wait for it."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise RecipeError(f"Cannot write to {folder}: {error.strerror}.") from None
            warn(f"The file system of {guarded} has no locks, so nothing keeps a second job out of it.")
        if _holder(path) is not None:
            with suppress(OSError):
                path.write_text(f" (process {os.getpid()} on {socket.gethostname()})")
            if name and CAN_REPLACE_OPEN_FILES:  # On Windows, filelock removes it.
                held.callback(path.unlink, missing_ok=True)
        yield


def _holder(lock: Path) -> str | None:
    """The job that a lock file names, for a message. None if the file holds anything else, and so is not ours."""
    with suppress(OSError), lock.open("rb") as file:
        if found := _HOLDER.fullmatch(file.read(400)):
            return found[0].decode(errors="replace")
    return None
