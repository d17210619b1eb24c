"""Passes over a whole list of images: telling them apart by content, and finding those that do not decode."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from lightning_recipes.core.console import progress
from lightning_recipes.core.errors import RecipeError
from lightning_recipes.core.images import read_image
from lightning_recipes.core.listing import ImageList
from lightning_recipes.core.workers import usable_cores

T = TypeVar("T")

_CHUNK = 64
_MARK_BYTES = 16384


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def name_marks(images: ImageList) -> np.ndarray:
    """A number for each image's name."""
    return np.fromiter((digest(os.fsencode(images.name(index))) for index in range(len(images))), np.uint64)


def content_marks(images: ImageList) -> np.ndarray:
    """A number for each image that its copies share, from its size and the middle of its bytes."""

    def mark(index: int) -> int:
        try:
            source = images.source(index)
            if isinstance(source, Path):
                with source.open("rb", buffering=0) as file:
                    size = file.seek(0, os.SEEK_END)
                    file.seek(max(0, size - _MARK_BYTES) // 2)
                    middle = file.read(_MARK_BYTES)
            else:
                content = source if isinstance(source, bytes) else source.tobytes()
                size = len(content)
                middle = content[max(0, size - _MARK_BYTES) // 2 :][:_MARK_BYTES]
        except (OSError, RecipeError):  # Whatever decodes it will say what is wrong.
            size, middle = -1, os.fsencode(images.name(index))
        return digest(b"%d:%b" % (size, middle))

    return np.fromiter(_each(mark, len(images), "Indexing", delay=2), np.uint64)


def decode_all(images: ImageList, title: str) -> tuple[dict[int, str], np.ndarray]:
    """What is wrong with each image that does not decode, and a number for the pixels of each that does."""

    def decode(index: int) -> int | str:
        try:
            image = read_image(images.source(index), 3, images.where(index))
        except RecipeError as error:
            return str(error)
        return digest(b"%d:%b" % (image.width, image.tobytes()))

    failures, marks = {}, np.zeros(len(images), np.uint64)
    # Reading an image sets the warning filters and puts them back, which threads would do out of turn.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for index, outcome in enumerate(_each(decode, len(images), title, delay=0)):
            if isinstance(outcome, str):
                failures[index] = outcome
            else:
                marks[index] = outcome
    return failures, marks


def _each(work: Callable[[int], T], count: int, title: str, delay: float) -> Iterator[T]:
    """In order, from threads: reading and decoding both release the interpreter."""

    def chunk(start: int) -> list[T]:
        return [work(index) for index in range(start, min(start + _CHUNK, count))]

    pool = ThreadPoolExecutor(min(16, usable_cores()))
    try:
        with progress(total=count, desc=title, unit="image", delay=delay) as bar:
            for results in pool.map(chunk, range(0, count, _CHUNK)):
                bar.update(len(results))
                yield from results
    finally:
        pool.shutdown(cancel_futures=True)
