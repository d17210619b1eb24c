"""How a run remembers its split, and the images that it trained on."""

import base64
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import format_truncated
from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.scanning import content_hashes, digest

READ_LIMIT = 50_000
"""A training set up to this size is known image by image. Reading a larger one would hold up the start."""
_SAMPLE = 5_000
_REPAIRS = 0.01
"""The share of the training images that may be overwritten before a resume is refused."""


def _pack(hashes: np.ndarray) -> str:
    return base64.b64encode(np.unique(hashes).astype("<u8").tobytes()).decode()


def _unpack(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")


def _name_hashes(names: Iterable[str]) -> np.ndarray:
    return np.array([digest(os.fsencode(name)) for name in names], np.uint64)


class TrainedOn(BaseModel):
    """The images that a run trained on, known by their content so that moved and copied files are found too."""

    marks: str = ""
    """The hashes of the images' contents. Checkpoints store them under this name."""
    sampled: bool = False
    hash_version: int = 1

    @classmethod
    def of(cls, images: ImageList, hash_version: int) -> "TrainedOn":
        if sampled := len(images) > READ_LIMIT:
            images = images.subset(np.linspace(0, len(images) - 1, _SAMPLE, dtype=np.int64))
        return cls(marks=_pack(content_hashes(images, hash_version)), sampled=sampled, hash_version=hash_version)

    def among(self, images: ImageList) -> np.ndarray:
        """Which of these images the run trained on."""
        return np.isin(content_hashes(images, self.hash_version), _unpack(self.marks))

    def warn_of(self, name: str, images: ImageList, who: str = "run") -> None:
        """Say so if the run trained on some of a set that is about to be scored."""
        if self.marks and (count := self.among(images).sum()):
            warn(
                f"The {who} trained on {'at least ' * self.sampled}{count:,} of the {len(images):,} {name} images "
                f"in {images.folder}, so their scores are too high."
            )


class SavedSplit(BaseModel):
    """How a run's data was divided. It is part of the checkpoint's facts."""

    root: str | None = None
    keys: dict[str, bool | int | float | str | None] = {}
    trained: TrainedOn = TrainedOn()
    trained_groups: str = ""
    """The hashes of the names of the groups that were trained on, or of as many as `READ_LIMIT`."""
    held_names: dict[str, str] = {}
    """The hashes of the names that each split held out: of files, or in re-ID of identities."""
    held_contents: str = ""
    """The hashes of those images' contents, by which the same data is known in another place."""
    test_as_val: bool = False
    scored: dict[str, str] = {}
    """The fingerprint of the names in each validation set that the data came with."""

    @classmethod
    def of(
        cls, trained: TrainedOn, held: Mapping[str, tuple[ImageList, np.ndarray]], groups: Iterable[str], **more: Any
    ) -> "SavedSplit":
        """`held` has each split's images, and the hashes of their names. `groups` are those trained on."""
        contents = [content_hashes(images, trained.hash_version) for images, _ in held.values()]
        return cls(
            trained=trained,
            trained_groups=_pack(_name_hashes(sorted(set(groups) - {""})[:READ_LIMIT])),
            held_names={split: _pack(names) for split, (_, names) in held.items()},
            held_contents=_pack(np.concatenate(contents)) if contents else "",
            **more,
        )

    def warn_of_groups(self, name: str, groups: Iterable[str]) -> None:
        """Say so if the run trained on some groups of a set that is about to be scored."""
        names = np.array(sorted(set(groups) - {""}), object)
        if known := names[np.isin(_name_hashes(names), _unpack(self.trained_groups))].tolist():
            warn(
                f"The run trained on {len(known):,} of the {len(names):,} groups in the {name} set "
                f"({format_truncated(known)}), so their scores are too high."
            )

    def held_count(self, split: str) -> int:
        return len(_unpack(self.held_names[split]))

    def recall(self, images: ImageList, names: np.ndarray, root: str | None) -> dict[str, np.ndarray]:
        """Returns a mask of the images that each split held out, or nothing if they are other data."""
        masks = {split: np.isin(names, _unpack(hashes)) for split, hashes in self.held_names.items()}
        if not any(mask.any() for mask in masks.values()):
            return {}
        then = _unpack(self.held_contents)
        held = images.subset(np.flatnonzero(np.any(list(masks.values()), axis=0)))
        now = content_hashes(held, self.trained.hash_version)
        comparable, same = min(len(then), len(now)), len(np.intersect1d(then, now))
        # In the run's own folder they may be resized copies, which must not bring training images into the score.
        if root != self.root and same < comparable / 2:
            return {}
        if same < comparable:
            warn(f"{comparable - same:,} of the {len(then):,} images that the run held out have changed.")
        return masks

    def fingerprint(self, train: ImageList, labels: np.ndarray, then: "SavedSplit | None") -> str:
        """Digests the training images that this split was made of. `then` is the split of the run that is resumed."""
        return train.fingerprint(labels, self._overwritten(then))

    def _overwritten(self, then: "SavedSplit | None") -> np.ndarray:
        """The hashes of changed training images, unless they are few: a run must resume once a bad file is repaired."""
        hashes = _unpack(self.trained.marks)
        before = _unpack(then.trained.marks) if then and then.trained.marks else hashes
        # Many images may have become one placeholder, or the reverse.
        changed = max(np.setdiff1d(hashes, before), np.setdiff1d(before, hashes), key=len)
        if not 0 < len(changed) <= _REPAIRS * max(len(hashes), len(before)):
            return changed
        warn(f"{len(changed):,} training image(s) have changed since the run started.")
        return hashes[:0]
