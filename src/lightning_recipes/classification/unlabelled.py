"""`data.unlabelled_root`: images that only a teacher labels, without those that the run is scored on."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.workers import in_threads
from lightning_recipes.classification.config import ClassificationDataConfig
from lightning_recipes.data.findings import first_few
from lightning_recipes.data.formats.finding import is_pattern, stored_files
from lightning_recipes.data.listing import ImageList, Joined, list_images
from lightning_recipes.data.scanning import content_hashes
from lightning_recipes.data.splits.copies import NEAR_COPY, SIGNATURE_SIZE, find_copies, quick_signature
from lightning_recipes.data.table import ReadOptions
from lightning_recipes.schema.spec import as_range


def read_unlabelled(config: ClassificationDataConfig, labelled: ImageList, held_out: Iterable[ImageList]) -> ImageList:
    """Returns the images that are neither labelled already, nor held out, nor a copy of one that is."""
    problems: list[str] = []
    pile = _images_in(Path(str(config.unlabelled_root)), ReadOptions.of(config, problems.append))
    everything = Joined([pile, *held_out])
    signatures, failures = _signatures(everything, config)
    is_sound = ~np.isin(np.arange(len(pile)), list(failures))
    if problems := problems + [problem for index, problem in failures.items() if index < len(pile)]:
        text = f"{len(problems):,} image(s) of data.unlabelled_root cannot be read.\n{first_few(problems)}"
        if not config.skip_unreadable:
            raise RecipeError(f"{text}\nTo go on without them, add data.skip_unreadable=true.")
        warn(text)
    hashes, pairs = content_hashes(everything), find_copies(signatures, NEAR_COPY)
    links = sparse.coo_array((np.ones(len(pairs.first)), (pairs.first, pairs.second)), (len(everything),) * 2)
    # A flat picture has no signature, and is known by its bytes alone.
    pictures = connected_components(links, directed=False)[1]
    is_held = np.any([np.isin(keys[: len(pile)], keys[len(pile) :]) for keys in (hashes, pictures)], axis=0)
    is_known = np.isin(hashes[: len(pile)], content_hashes(labelled)) & ~is_held
    if is_held.any() or is_known.any():
        say(
            f"Note     Of the {len(pile):,} unlabelled images, {is_held.sum():,} are left out as held-out images or "
            f"their copies, and {is_known.sum():,} as labelled ones."
        )
    return pile.subset(np.flatnonzero(is_sound & ~is_held & ~is_known))


def _images_in(root: Path, options: ReadOptions) -> ImageList:
    if not (root.exists() or is_pattern(root)):
        raise RecipeError(f"data.unlabelled_root={root} does not exist.")
    if not (images := stored_files(root, options) or (root.is_dir() and list_images(root))):
        raise RecipeError(f"data.unlabelled_root={root} holds no images. Name a folder of them, or shards.")
    return images


def _signatures(images: ImageList, config: ClassificationDataConfig) -> tuple[np.ndarray, dict[int, str]]:
    """Returns each image's signature, and what is wrong with those that have none."""
    signatures, failures = np.zeros((len(images), SIGNATURE_SIZE), np.float16), {}

    def read(index: int) -> None:
        try:
            signatures[index] = quick_signature(images, index, as_range(config.pixel_range))
        except RecipeError as error:
            failures[index] = str(error)

    in_threads(read, range(len(images)), "Unlabelled images")
    return signatures, dict(sorted(failures.items()))
