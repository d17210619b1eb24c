"""Images of identities: for training, and as queries and a gallery."""

from typing import Any

import numpy as np

from lightning_recipes.base.console import say
from lightning_recipes.data.findings import Findings
from lightning_recipes.data.images import for_scoring, read_input
from lightning_recipes.data.samples import Samples
from lightning_recipes.data.table import SampleTable
from lightning_recipes.reid.augment import for_training
from lightning_recipes.reid.config import AugmentConfig
from lightning_recipes.reid.layouts.copies import image_numbers
from lightning_recipes.reid.layouts.folders import DISTRACTOR
from lightning_recipes.reid.layouts.pairs import ListedPairs
from lightning_recipes.reid.retrieval import Labels, has_match
from lightning_recipes.schema.spec import InputSpec


class TrainSamples(Samples):
    def __init__(self, found: SampleTable, spec: InputSpec, augment: AugmentConfig) -> None:
        super().__init__("train")
        self.files, self.labels, self.spec, self.augment = found.images, found.labels.astype(np.int64), spec, augment
        self.identities = found.classes

    def __len__(self) -> int:
        return len(self.labels)

    def sample(self, index: int, step: int) -> dict[str, Any]:
        image = read_input(self.files.source(index), self.spec, self.files.where(index))
        return {"image": for_training(image, self.spec, self.augment), "label": int(self.labels[index])}

    def caption(self, index: int) -> str:
        return f"{self.identities[self.labels[index]]}\n{self.files.name(index)}"


class PairSamples(Samples):
    """A list of pairs, as one image after the other."""

    def __init__(self, name: str, found: ListedPairs, spec: InputSpec) -> None:
        super().__init__(name)
        self.files, self.same, self.folds, self.spec = found.images, found.same, found.folds, spec

    def __len__(self) -> int:
        return len(self.files)

    def sample(self, index: int, step: int) -> dict[str, Any]:
        image, pair = read_input(self.files.source(index), self.spec, self.files.where(index)), index // 2
        marks = {"pair": pair, "same": bool(self.same[pair]), "fold": int(self.folds[pair])}
        return {"image": for_scoring(image, self.spec), **marks}

    def path(self, index: int) -> str:
        return self.files.name(index)

    def size(self) -> str:
        return f"{len(self.same):,} {self.name} pairs"


class RetrievalSamples(Samples):
    """The queries and the gallery. Where the two are one set, each image comes once and is both."""

    def __init__(self, name: str, found: SampleTable, spec: InputSpec, use_cameras: bool) -> None:
        super().__init__(name)
        query, gallery = sides = found.queries or found, found
        self.spec, self.query_files, self.gallery_files = spec, query.images, gallery.images
        self.gallery_start = 0 if query is gallery else len(query.images)
        self.has_cameras = use_cameras and query.cameras is not None and gallery.cameras is not None
        cameras: Any = (query.cameras, gallery.cameras) if self.has_cameras else image_numbers(*sides)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(gallery.classes + query.classes))}
        identities = [side.positions_in(numbers) for side in sides]
        # A distractor is an identity of its own.
        for side, start in enumerate((0, self.gallery_start)):
            distractors = np.flatnonzero(identities[side] == numbers.get(DISTRACTOR))
            identities[side][distractors] = len(numbers) + start + distractors
        self.queries, self.gallery = map(Labels, identities, cameras)
        # An identity's images come together, so that `limit_val_batches` leaves something to score.
        self.order = np.concatenate([identities[0][: self.gallery_start], identities[1]]).argsort(kind="stable")

    def __len__(self) -> int:
        return len(self.order)

    def sample(self, index: int, step: int) -> dict[str, Any]:
        index = int(self.order[index])
        in_gallery = index >= self.gallery_start
        files, labels = (self.gallery_files, self.gallery) if in_gallery else (self.query_files, self.queries)
        position = index - self.gallery_start * in_gallery
        return {
            "image": for_scoring(read_input(files.source(position), self.spec, files.where(position)), self.spec),
            "label": int(labels.identities[position]),
            "camera": int(labels.cameras[position]),
            "is_query": index < len(self.query_files),
            "in_gallery": in_gallery,
            "position": index,
        }

    def path(self, index: int) -> str:
        """Within the folder of the queries or of the gallery."""
        position = int(self.order[index]) - self.gallery_start
        return self.gallery_files.name(position) if position >= 0 else self.query_files.name(int(self.order[index]))

    def size(self) -> str:
        mode = "" if self.has_cameras else " (no cameras)"
        return f"{len(self.query_files):,} {self.name} queries in a gallery of {len(self.gallery_files):,}{mode}"

    def check(self, findings: Findings) -> None:
        """List what would make the scores meaningless."""
        unmatched = int((~has_match(self.queries, self.gallery)).sum())
        if len(np.unique(self.gallery.identities)) < 2:
            findings.errors.append(
                f"The gallery of {self.name} ({self.gallery_files.folder}) has one identity, so any network would "
                "score 1. Name the folder that holds one folder per identity."
            )
        elif unmatched == len(self.query_files):
            other = "from another camera" if self.has_cameras else "besides the query itself"
            fix = ", or ignore cameras with data.cameras=false" if self.has_cameras else ""
            findings.errors.append(
                f"No query of {self.name} ({self.query_files.folder}) has a possible match: the gallery has no image "
                f"of its identity {other}. Check that the two name identities alike{fix}."
            )
        elif unmatched:
            say(f"Note     {unmatched:,} of the {self.name} queries have no possible match and are not scored.")
