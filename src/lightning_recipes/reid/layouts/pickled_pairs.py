"""The `.bin` files of face sets: a pickle of encoded images, two for each pair, and a flag for each pair."""

import pickle
from pathlib import Path

import numpy as np

from lightning_recipes.base.errors import Damaged, RecipeError, first_line
from lightning_recipes.base.outputs import file_start
from lightning_recipes.base.pickles import read_pickle
from lightning_recipes.data.listing import ImageList

_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"\xc3\xbf\xc3\x98\xc3\xbf")  # The last is a JPEG under protocol 2.


class _EncodedImages(ImageList):
    """Keeps the images in one block of bytes, which forked workers share."""

    def __init__(self, path: Path, images: list[bytes]) -> None:
        self.folder, self._content = path, b"".join(images)
        self._starts = np.cumsum([0, *map(len, images)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def name(self, index: int) -> str:
        return f"image {index % 2 + 1} of pair {index // 2 + 1}"

    def source(self, index: int) -> bytes:
        return self._content[self._starts[index] : self._starts[index + 1]]


def holds_pickled_images(path: Path) -> bool:
    """Tells a face set's lists from the other `.bin` files that may lie in a data set's folder."""
    start = file_start(path)[:512] if path.suffix.lower() == ".bin" and path.is_file() else b""
    return start.startswith(b"\x80") and any(mark in start for mark in _IMAGE_STARTS)


def read_pickled_pairs(path: Path) -> tuple[ImageList, list[bool]]:
    try:
        stored, flags = read_pickle(path)
        images = [image if isinstance(image, bytes) else np.asarray(image).tobytes() for image in stored]
        same = np.asarray(flags).astype(int).astype(bool).ravel().tolist()
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from None
    except (pickle.UnpicklingError, ValueError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is cut off or damaged, or is not a list of pairs: {first_line(error)}.") from None
    if len(images) != 2 * len(same):
        raise Damaged(f"{path} has {len(images):,} images for {len(same):,} pairs.")
    return _EncodedImages(path, images), same
