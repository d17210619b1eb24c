"""Images that are decoded once and then memory-mapped, so that workers, ranks and later runs share their pages.

Each source file has a folder in the user's cache, with an `.npy` file for each form in which it was asked for.
A file appears there only when it is whole, so a build that is killed carries on from where it was.
"""

import math
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lightning_recipes.base.cache import CacheFile, CacheNotWritable, file_stamp, reserve
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.workers import in_threads
from lightning_recipes.schema.spec import PixelRange
from lightning_recipes.super_resolution.pixels.bitmaps import flattened, read_bitmap, upright_size
from lightning_recipes.super_resolution.pixels.resize import downscale, resized

_KIND = "pixels-v1"
_ONE_HEADER_AT_A_TIME = threading.Lock()
"""NumPy reads a header with Python's parser, which in Python 3.11 can fail when two threads use it."""


class CachedImage(NamedTuple):
    source: str
    stamp: str
    """Changes when the file does."""
    channels: int
    shrink: int = 1
    """Above 1, this is the input that bicubic makes from the file."""
    pixel_range: PixelRange | None = None
    size: tuple[int, int] | None = None
    """The height and width of a smaller copy, which takes the file's place."""

    @classmethod
    def of(cls, path: Path, channels: int, pixel_range: PixelRange | None = None) -> "CachedImage":
        return cls(os.path.realpath(path), file_stamp(path), channels, pixel_range=pixel_range)

    @property
    def file(self) -> CacheFile:
        scaled = "-r{}_{}".format(*self.pixel_range) if self.pixel_range else ""
        sized = "-s{}_{}".format(*self.size) if self.size else ""
        return CacheFile(_KIND, self.source, self.stamp, f"c{self.channels}-x{self.shrink}{scaled}{sized}.npy")

    def pixels(self) -> np.ndarray:
        """H×W×C, read-only. Only the pages that are looked at are read."""
        return _mapped(self)


@lru_cache(maxsize=16_384)  # Linux allows a process 65,530 maps.
def _mapped(image: CachedImage) -> np.ndarray:
    # On a node with a cache of its own, or after the cache was emptied, this is what builds the entry.
    entry = _entry(image)
    # NumPy's map holds its file open, and a process may hold fewer files than DIV2K has.
    whole = torch.from_file(str(entry.filename), size=entry.offset + entry.nbytes, dtype=torch.uint8).numpy()
    pixels = whole[entry.offset :].view(entry.dtype).reshape(entry.shape)
    pixels.flags.writeable = False
    return pixels


def _entry(image: CachedImage) -> np.memmap:
    if not (file := image.file).is_sound():
        if image.shrink > 1:
            pixels = downscale(np.asarray(_entry(image._replace(shrink=1))), image.shrink)
        elif image.size:
            pixels = resized(np.asarray(_entry(image._replace(size=None))), image.size)
        else:
            pixels = flattened(read_bitmap(image.source, image.pixel_range).pixels, image.channels)
            # By its size alone, since each node may have its own copy of the data, with its own times.
            if file_stamp(Path(image.source)).partition("@")[0] != image.stamp.partition("@")[0]:
                raise RecipeError(f"{image.source} changed while it was in use. Start again.")
        with file.writing() as draft:
            np.save(draft, np.ascontiguousarray(pixels))
    with _ONE_HEADER_AT_A_TIME:
        return np.load(file.path, mmap_mode="r")


def _bytes_to_write(image: CachedImage) -> int:
    """Estimates them from the header, at 8 bits. A file that cannot be read is reported when it is decoded."""
    with suppress(RecipeError):
        if not image.file.path.exists():
            return math.prod(image.size or upright_size(Path(image.source))) * image.channels // image.shrink**2
    return 0


def fill_cache(groups: Sequence[Sequence[CachedImage]]) -> tuple[list[int], list[str]]:
    """Decode what the cache lacks. Returns each group's greatest depth in bits, and a line for each bad file."""
    if size := sum(map(_bytes_to_write, {image for group in groups for image in group})):
        reserve(_KIND, size, "The images are decoded once")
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
