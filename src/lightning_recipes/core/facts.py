"""What a task knows of its data, apart from the samples."""

from dataclasses import dataclass, field

from pydantic import BaseModel

from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.splits.saved import SavedSplit


class Facts(BaseModel):
    """What a network must know of its data. It is saved in checkpoints; each task adds its own fields."""

    fingerprint: str = ""
    """Changes when the training data does, but not when it moves."""
    source_fingerprint: str = ""
    """Covers the training and validation data before any cut, so the folds of one data set share it."""
    split: SavedSplit = SavedSplit()


@dataclass
class Inventory:
    """A data set as `check` sees it. The command itself decodes each image and looks for duplicates."""

    images: dict[str, ImageList] = field(default_factory=dict)
    """By the name of their set, which starts with their split."""
    problems: list[str] = field(default_factory=list)
    """All that the task finds wrong in the layout and the labels, a line each."""
    balance: dict[str, dict[str, int]] = field(default_factory=dict)
    """By set, the images in each class, where the task has classes."""
    labels_summary: str | None = None
    """The first classes or identities, and where they came from."""
