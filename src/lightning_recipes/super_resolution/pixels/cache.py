"""Images that are decoded once and then memory-mapped, so that workers, ranks and later runs share their pages.

Each source file has a folder in the user's cache, with an `.npy` file for each form in which it was asked for.
A file appears there only when it is whole, so a build that is killed carries on from where it was.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import cache_folder
from lightning_recipes.base.workers import in_threads
from lightning_recipes.schema.spec import PixelRange
from lightning_recipes.super_resolution.pixels.bitmaps import flattened, read_bitmap
from lightning_recipes.super_resolution.pixels.resize import downscale

FORMAT_VERSION = 1


class CacheNotWritable(RecipeError):
    """No other image would fare better."""


class CachedImage(NamedTuple):
    source: str
    stamp: str
    """Changes when the file does."""
    channels: int
    shrink: int = 1
    """Above 1, this is the input that bicubic makes from the file."""
    pixel_range: PixelRange | None = None

    @classmethod
    def of(cls, path: Path, channels: int, pixel_range: PixelRange | None = None) -> "CachedImage":
        source = os.path.realpath(path)
        return cls(source, _stamp(source), channels, pixel_range=pixel_range)

    @property
    def file(self) -> Path:
        folder = (
            cache_folder() / f"pixels-v{FORMAT_VERSION}" / hashlib.sha256(os.fsencode(self.source)).hexdigest()[:24]
        )
        scaled = "-r{}_{}".format(*self.pixel_range) if self.pixel_range else ""
        return folder / f"{self.stamp}-c{self.channels}-x{self.shrink}{scaled}.npy"

    def pixels(self) -> np.ndarray:
        """H×W×C, read-only. Only the pages that are looked at are read."""
        return _mapped(self)


def _stamp(source: str) -> str:
    try:
        status = Path(source).stat()
    except OSError as error:
        raise RecipeError(f"Cannot read {source}: {error.strerror}.") from None
    # Copying tools restore the modification time, but cannot set the status-change time.
    return f"{status.st_size:x}.{status.st_mtime_ns:x}.{status.st_ctime_ns:x}"


@lru_cache(maxsize=16_384)  # Linux allows a process 65,530 maps.
def _mapped(image: CachedImage) -> np.ndarray:
    # On a node with a cache of its own, or after the cache was emptied, this is what builds the entry.
    entry = _entry(image)
    # NumPy's map holds its file open, and a process may hold fewer files than DIV2K has.
    whole = torch.from_file(str(image.file), size=entry.offset + entry.nbytes, dtype=torch.uint8).numpy()
    pixels = whole[entry.offset :].view(entry.dtype).reshape(entry.shape)
    pixels.flags.writeable = False
    return pixels


def _entry(image: CachedImage) -> np.memmap:
    with suppress(OSError, ValueError, EOFError):  # Missing or damaged.
        return np.load(image.file, mmap_mode="r")
    if image.shrink > 1:
        pixels = downscale(np.asarray(_entry(image._replace(shrink=1))), image.shrink)
    elif _stamp(image.source).partition(".")[0] != image.stamp.partition(".")[0]:
        # By its size alone, since each node may have its own copy of the data, with its own times.
        raise RecipeError(f"{image.source} changed while it was in use. Start again.")
    else:
        pixels = flattened(read_bitmap(image.source, image.pixel_range).pixels, image.channels)
    _store(image, pixels)
    return np.load(image.file, mmap_mode="r")


def _store(image: CachedImage, pixels: np.ndarray) -> None:
    target = image.file
    try:
        with atomic_file(target) as draft, draft.open("wb") as file:
            np.save(file, np.ascontiguousarray(pixels))
    except RecipeError as error:
        # A job that stored the same entry first has removed our draft.
        if not (isinstance(error.__cause__, FileNotFoundError) and target.is_file()):
            raise CacheNotWritable(f"{error} Set LIGHTNING_RECIPES_CACHE to a writable folder with room.") from None
    for other in target.parent.iterdir():
        if image.stamp not in other.name or other.name.startswith(f".{target.name}"):
            other.unlink(missing_ok=True)


def fill_cache(groups: Sequence[Sequence[CachedImage]]) -> tuple[list[int], list[str]]:
    """Decode what the cache lacks. Returns each group's greatest depth in bits, and a line for each bad file."""
    problems: list[str] = []

    def depth(group: Sequence[CachedImage]) -> int:
        try:
            return max(8 * _entry(image).itemsize for image in group)
        except CacheNotWritable:
            raise
        except RecipeError as error:
            problems.append(str(error))
            return 0

    return in_threads(depth, groups, "Decoding"), sorted(problems)
