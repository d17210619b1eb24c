"""The pictures that a task shows in a report. They are plain data: the report does the drawing and the escaping."""

from __future__ import annotations

import base64
import io
from typing import TYPE_CHECKING, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel
from torch import Tensor

from lightning_recipes.data.images import read_image
from lightning_recipes.data.sampling import BatchIndices, Samples

if TYPE_CHECKING:  # `predict` starts without Lightning.
    from lightning_recipes.core.data import TaskDataModule
    from lightning_recipes.core.module import TaskModule


class Tile(BaseModel):
    png_or_jpeg: str
    """The encoded image, in base64."""
    caption: str = ""
    verdict: Literal["right", "wrong"] | None = None


class Gallery(BaseModel):
    """Rows of small pictures with captions."""

    title: str
    note: str = ""
    rows: list[list[Tile]]
    height: int = 112
    """The height of a tile on the page, in pixels."""


class Grid(BaseModel):
    """A table. `shades` colours each cell by a value from 0 to 1."""

    title: str
    note: str = ""
    header: list[str]
    rows: list[list[str]]
    shades: list[list[float]] | None = None


class Chart(BaseModel):
    """Lines by name, each as its x and its y values."""

    title: str
    note: str = ""
    x_label: str = "step"
    lines: dict[str, tuple[list[float], list[float]]]
    log_y: bool = False


class ScoreNotes(BaseModel):
    """Changes how the page shows the run's own scores."""

    beside: dict[str, str]
    """Remarks on scores, by their full names."""
    hidden: list[str]
    """The metrics that say nothing on this data."""


Picture = Gallery | Grid | Chart | ScoreNotes


def tile(
    pixels: Tensor | Image.Image,
    caption: str = "",
    right: bool | None = None,
    *,
    exact: bool = False,
    side: int = 192,
    quality: int = 85,
) -> Tile:
    """Returns a small copy of an image. `exact` keeps every pixel, where compression would hide the point."""
    image, file = read_image(pixels).copy(), io.BytesIO()
    if exact or max(image.size) <= 64:
        image.save(file, "PNG")
    else:
        image.thumbnail((side, side))
        image.save(file, "JPEG", quality=quality)
    encoded = base64.b64encode(file.getvalue()).decode()
    return Tile(png_or_jpeg=encoded, caption=caption, verdict=None if right is None else "right" if right else "wrong")


def training_samples(data: TaskDataModule, count: int = 16) -> dict[str, Tensor]:
    """Returns a batch as the loader makes it, of samples from all over the training set."""
    assert data.train_set is not None
    generator = np.random.default_rng(data.seed)
    indices = data.epoch_order(generator)[:count]
    return data.train_set[BatchIndices(indices, generator.integers(2**32, size=len(indices)))]


def scored_samples(module: TaskModule, data: TaskDataModule) -> list[Samples]:
    """Returns the first validation set, if the module has its records. A user's `validation_step` leaves none."""
    return [samples for samples in data.scored_sets["val"][:1] if samples.name in module.records]
