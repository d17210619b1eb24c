"""The facts that a task knows of its data, apart from the samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from lightning_recipes.data.findings import Findings
from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.splits.saved import SavedSplit
from lightning_recipes.data.table import SampleTable


class Facts(BaseModel):
    """The facts of its data that a network depends on. Checkpoints hold them, and each task adds its own fields."""

    fingerprint: str = ""
    """Changes when the training data does, but not when it moves."""
    source_fingerprint: str = ""
    """Covers the training and validation data before any cut, so the folds of one data set share it."""
    split: SavedSplit = SavedSplit()


def without_training_images(facts: Facts, *others: str) -> dict[str, Any]:
    """Returns the facts as data for a small file, which the list of those images could outweigh, less `others`."""
    left_out: Any = {"split": {"trained": {"marks"}}} | dict.fromkeys(others, True)
    return facts.model_dump(mode="json", exclude=left_out)


@dataclass
class Inventory:
    """A data set as `check` sees it. The command itself decodes each image and looks for duplicates."""

    images: dict[str, ImageList] = field(default_factory=dict)
    """The images of each set, by its name, which starts with its split."""
    problems: list[str] = field(default_factory=list)
    """The faults that the task finds in the layout and the labels, a line each."""
    balance: dict[str, dict[str, int]] = field(default_factory=dict)
    """The count of images in each class, by set, where the task has classes."""
    labels_summary: str | None = None
    """The first classes or identities, and where they came from."""
    tables: dict[str, SampleTable] = field(default_factory=dict)
    """The samples of each set as they were understood. `check` can write these."""
    minor_count: int = 0
    """The number of problems, at the list's end, that are less grave than an unreadable image."""

    @classmethod
    def of(cls, sets: Mapping[str, SampleTable], findings: Findings, labels_summary: str | None) -> "Inventory":
        images: dict[str, ImageList] = {}
        for name, found in sets.items():
            images |= {f"{name}/query": found.queries.images} if found.queries else {}
            images |= {name: found.images} | ({f"{name}/inputs": found.inputs} if found.inputs else {})
        balance = {name: found.counts() for name, found in sets.items() if found.kind == "label"}
        return cls(
            images, findings.lines(), balance, labels_summary, dict(sets), len(findings.warnings + findings.notes)
        )
