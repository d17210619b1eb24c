"""Passes over a whole list of images: telling them apart by content, and finding those that do not decode."""

import hashlib
import io
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.workers import in_threads
from lightning_recipes.data.images import read_image
from lightning_recipes.data.listing import ImageList
from lightning_recipes.schema.spec import PixelRange

HASH_VERSION = 2
_MIDDLE_BYTES = 16384


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def name_hashes(images: ImageList) -> np.ndarray:
    """A hash of each image's name."""
    return np.fromiter((digest(os.fsencode(images.name(index))) for index in range(len(images))), np.uint64)


def content_hashes(images: ImageList, version: int = HASH_VERSION) -> np.ndarray:
    """A hash of each image's bytes, which its copies share. Version 1 reads only their number and their middle."""

    def hash_of(index: int) -> int:
        try:
            source = images.source(index)
            with source.open("rb") if isinstance(source, Path) else io.BytesIO(bytes(source)) as file:
                size = file.seek(0, os.SEEK_END)
                length = min(size, _MIDDLE_BYTES) if version == 1 else size
                file.seek((size - length) // 2)
                content = file.read(length)
        except (OSError, RecipeError):  # Whatever decodes it will say what is wrong.
            size, content = -1, os.fsencode(images.name(index))
        return digest(b"%d:%b" % (size, content))

    return np.array(in_threads(hash_of, range(len(images)), "Indexing"), np.uint64)


def split_keys(images: ImageList) -> np.ndarray:
    """A hash that only copies share. It is version 1's where that suffices, so every release cuts the same split."""
    keys = content_hashes(images, version=1)
    _, first, group, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    whole, alike = keys.copy(), np.flatnonzero(sizes[group] > 1)
    whole[alike] = content_hashes(images.subset(alike))
    return np.where(np.isin(keys, keys[whole != whole[first[group]]]), whole, keys)


def decode_all(
    images: ImageList,
    title: str,
    pixel_range: PixelRange | None = None,
    visit: Callable[[int, Image.Image], None] | None = None,
) -> tuple[dict[int, str], np.ndarray]:
    """What is wrong with each image that does not decode, and a hash of the pixels of each that does.

    `visit` is given the position and the picture of each that does, from several threads.
    """

    def decode(index: int) -> int | str:
        try:
            image = read_image(images.source(index), 3, images.where(index), pixel_range)
        except RecipeError as error:
            return str(error)
        if visit:
            visit(index, image)
        return digest(b"%d:%b" % (image.width, image.tobytes()))

    failures, hashes = {}, np.zeros(len(images), np.uint64)
    for index, outcome in enumerate(in_threads(decode, range(len(images)), title, delay=0)):
        if isinstance(outcome, str):
            failures[index] = outcome
        else:
            hashes[index] = outcome
    return failures, hashes
