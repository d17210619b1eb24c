"""Files that are made from others and kept between runs. A cache changes the time and never the result."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from lightning_recipes.base.atomic import atomic_file, clear_drafts
from lightning_recipes.base.console import format_size, progress, say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import cache_folder
from lightning_recipes.base.text import write_text

OTHER_CACHE = "Set LIGHTNING_RECIPES_CACHE to a writable folder that has room."

ANNOUNCED_BYTES = 10**9


class CacheNotWritable(RecipeError):
    """The cache folder is full or read-only, so no other entry would fare better."""


def file_stamp(path: Path) -> str:
    """Returns a text that changes whenever the file does. It is empty if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return ""
    # Copying tools restore the modification time, but cannot set the status-change time.
    return f"{status.st_size}@{status.st_mtime_ns}@{status.st_ctime_ns}"


def file_checksum(path: Path) -> int:
    """Returns the CRC-32 of a file's content."""
    value, size = 0, path.stat().st_size
    with (
        path.open("rb") as file,
        progress(total=size, desc=f"Checking {path.name}", unit="B", unit_scale=True, delay=2) as bar,
    ):
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
            bar.update(len(block))
    return value


def digest(*parts: object) -> str:
    """Returns a short file name that stands for these plain values."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


class CacheFile:
    """A file `KIND/SOURCE/STATE.FORM` in the cache.

    Args:
        kind: The cache's name.
        source: The resolved path of the file that it is made from.
        state: The source's stamp, and the version of the code that reads it. The cache holds one state of a source.
        form: Tells apart the files that are made from one source, and ends with a suffix.
    """

    def __init__(self, kind: str, source: str | Path, state: object, form: str) -> None:
        folder = cache_folder() / kind / hashlib.sha256(os.fsencode(source)).hexdigest()[:24]
        self.path = folder / f"{digest(state)}.{form}"
        self._seal = folder / f"{self.path.name}.seal"

    def is_sound(self) -> bool:
        """Tells whether the file is there, as it was written. It is read through only if its own stamp has changed."""
        with suppress(OSError, ValueError):
            checksum, stamp = self._seal.read_text().split()
            return stamp == file_stamp(self.path) or self.seal(checksum)
        return False

    def seal(self, expected: str | None = None) -> bool:
        """Record the file's checksum and stamp, unless the checksum is not the `expected` one."""
        stamp, checksum = file_stamp(self.path), str(file_checksum(self.path))
        if expected not in (None, checksum):
            return False
        with suppress(RecipeError):
            write_text(self._seal, f"{checksum} {stamp}")
        return True

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Yield an open draft, which takes the place of a missing or damaged file."""
        self.remove_outdated()
        try:
            with atomic_file(self.path) as draft, draft.open("wb") as file:
                yield file
        except RecipeError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            if not self.is_sound():  # Otherwise a job that stored the same file first has removed our draft.
                raise CacheNotWritable(f"{error} {OTHER_CACHE}") from None
        self.seal()
        clear_drafts(self.path.parent, [self.path.name])

    def remove_outdated(self) -> None:
        """Remove what was made from other states of the source."""
        with suppress(OSError):
            for other in self.path.parent.iterdir():
                if self.path.name.partition(".")[0] not in other.name:
                    other.unlink()


def reserve(kind: str, size: int, action: str, always_say: bool = False) -> Path:
    """Refuse a disk that lacks room for so many bytes, and announce more than a gigabyte. Returns the cache's folder.

    `action` completes "ACTION to FOLDER: about SIZE".
    """
    folder = cache_folder() / kind
    plan = f"{action} to {folder}: about {format_size(size)}."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise CacheNotWritable(f"Cannot write to {folder}: {error.strerror}. {OTHER_CACHE}") from None
    if size > free:
        raise CacheNotWritable(f"{plan} That disk has {format_size(free)} free. {OTHER_CACHE}")
    if always_say or size > ANNOUNCED_BYTES:
        say(f"Note     {plan}")
    return folder
