"""Finding each query in the gallery, so that without cameras it still does not match itself."""

import hashlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.table import SampleTable


def image_numbers(query: SampleTable, gallery: SampleTable) -> tuple[np.ndarray, np.ndarray]:
    """A number for each query and gallery image, which they share where the query is in the gallery too.

    It may be there as a copy, as in VeRi-776, so files of one identity and size are compared.
    """
    numbers = np.arange(len(gallery.images))
    if query is gallery:
        return numbers, numbers

    def key(found: SampleTable, index: int) -> tuple[str, int]:
        return found.classes[found.labels[index]], _size(found.images, index)

    alike = defaultdict(list)
    for index in range(len(numbers)):
        alike[key(gallery, index)].append(index)
    own = len(numbers) + np.arange(len(query.images))
    digests: dict[int, str] = {}
    for index in range(len(own)):
        if candidates := alike.get(key(query, index)):
            wanted = _digest(query.images, index)
            digests |= {other: _digest(gallery.images, other) for other in candidates if other not in digests}
            if copies := [other for other in candidates if digests[other] == wanted]:
                own[index] = numbers[copies] = copies[0]
    return own, numbers


def _digest(images: ImageList, index: int) -> str:
    """Of an image's bytes. An unreadable file is reported when it is decoded."""
    source = images.source(index)
    with suppress(OSError):
        return hashlib.sha256(source.read_bytes() if isinstance(source, Path) else bytes(source)).hexdigest()[:16]
    return images.where(index)


def _size(images: ImageList, index: int) -> int:
    source = images.source(index)
    with suppress(OSError):
        return source.stat().st_size if isinstance(source, Path) else len(source)
    return 0
