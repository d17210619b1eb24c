"""Passes over a list of images: hashing them, finding those that do not decode, and noticing what 8 bits lose."""

import hashlib
import io
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.workers import in_threads
from lightning_recipes.data.decoding import default_range, is_deep, with_image
from lightning_recipes.data.images import header_size, read_image, stored_values
from lightning_recipes.data.listing import ImageList, spread
from lightning_recipes.schema.spec import PixelRange

HASH_VERSION = 2
_MIDDLE_BYTES = 16384
T = TypeVar("T")

SAMPLED = 1000
"""The headers that a run reads before it starts."""

_MOST_DECODED = 64
_FEW_LEVELS = 65  # 14 bits in 16 give 64.
_JPEG = (".jpg", ".jpeg", ".jfif")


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


class _Header(NamedTuple):
    is_deep: bool = False
    frames: int = 1
    bands: int = 0
    """Where there are more than are read."""


class _Values(NamedTuple):
    lowest: float
    highest: float
    white: float
    """The value that means white by default."""


def conversion_losses(images: ImageList, pixel_range: PixelRange | None, most: int | None = None) -> list[str]:
    """A line for each kind of loss, from the headers of all the images or of `most` that are evenly spread.

    Files that are named as JPEGs have 8 bits and one frame, and are not opened. Nor is an unreadable one reported.
    """
    chosen = [index for index in spread(len(images), most) if not images.name(index).lower().endswith(_JPEG)]

    def header(index: int) -> _Header:
        return _read(_header, images, index) or _Header()

    headers = dict(zip(chosen, in_threads(header, chosen, "Reading headers"), strict=True)) if chosen else {}
    lines = _flattening(images, [index for index, found in headers.items() if found.is_deep], pixel_range)
    if cut := [
        f"{images.where(index)} ({found.frames} frames)" for index, found in headers.items() if found.frames > 1
    ]:
        lines.append(
            f"Only the first frame is read of {format_truncated(cut, 3)}. To use the others, save each as a file."
        )
    if cut := [f"{images.where(index)} ({found.bands} bands)" for index, found in headers.items() if found.bands]:
        lines.append(
            f"Only the colour bands are read of {format_truncated(cut, 3)}. To use others, "
            "save them as the first three."
        )
    return lines


def warn_of_conversion(images: ImageList, pixel_range: PixelRange | None) -> None:
    for line in conversion_losses(images, pixel_range):
        warn(line)


def upright_sizes(images: ImageList, most: int) -> list[tuple[int, int]]:
    """Returns the width and height of some images from all over the list. Those that cannot be read are left out."""
    sizes = []
    for index in spread(len(images), most):
        with suppress(RecipeError):
            source = images.source(index)
            sizes.append(source.shape[1::-1] if isinstance(source, np.ndarray) else with_image(header_size, source))
    return sizes


def _read(work: Callable[[Image.Image], T], images: ImageList, index: int) -> T | None:
    try:
        source = images.source(index)
        return None if isinstance(source, np.ndarray) else with_image(work, source)
    except RecipeError:
        return None


def _header(image: Image.Image) -> _Header:
    bands = getattr(image, "tag_v2", {}).get(ExifTags.Base.SamplesPerPixel, 0)
    # The further pictures of a camera's JPEG are previews and depth maps.
    frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    return _Header(is_deep(image), frames, bands if bands > len(image.getbands()) else 0)


def _values(image: Image.Image) -> _Values | None:
    values = stored_values(image)
    colour = values if values.shape[2] % 2 else values[..., :-1]
    finite = colour[np.isfinite(colour)]
    return _Values(finite.min().item(), finite.max().item(), default_range(values)[1]) if finite.size else None


def _flattening(images: ImageList, deep: list[int], pixel_range: PixelRange | None) -> list[str]:
    sampled = [deep[position] for position in spread(len(deep), _MOST_DECODED)]
    if not (deep and (found := list(filter(None, in_threads(partial(_read, _values, images), sampled, "Reading"))))):
        return []
    lowest, highest = min(each.lowest for each in found), max(each.highest for each in found)
    whites = {each.white for each in found}
    black, white = pixel_range or (0, max(whites))
    levels = 1 + round(255 * max(0, min(highest, white) - max(lowest, black)) / (white - black))
    if lowest == highest:
        return []
    if not pixel_range and {1, 255} <= whites:
        loss = "Floats are scaled image by image, some with 1 as white and some with 255"
    elif levels <= (_FEW_LEVELS // 4 if pixel_range else _FEW_LEVELS):
        loss = f"With {black:g} as black and {white:g} as white, they fill {levels} of 256 grey levels"
    elif not pixel_range and (lowest < black or highest > white):
        loss = f"What lies outside {black:g} to {white:g} is cut off"
    else:
        return []
    low, high = (f"{value:.6g}" if isinstance(value, float) else value for value in (lowest, highest))
    return [
        f"{len(found):,} image(s) such as {images.where(deep[0])} hold values from {low} to {high}. {loss}. "
        f"Give the values that mean black and white, as in 'data.pixel_range=[{low},{high}]'."
    ]
