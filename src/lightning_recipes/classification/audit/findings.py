"""What an audit finds, and the tables that it writes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.text import write_csv
from lightning_recipes.classification.audit.labels import judge_labels
from lightning_recipes.classification.audit.neighbours import cluster, find_duplicates, find_outliers
from lightning_recipes.data.splits.copies import Pairs
from lightning_recipes.data.splits.holdout import components
from lightning_recipes.data.table import SampleTable

TABLES = ("labels.csv", "duplicates.csv", "outliers.csv", "groups.csv")


@dataclass(frozen=True)
class Audit:
    """Positions are those of the images in `data`."""

    data: SampleTable
    suggested: np.ndarray
    scores: np.ndarray
    duplicates: Pairs
    outliers: np.ndarray
    distances: np.ndarray
    groups: np.ndarray
    """The name of each image's group."""

    @classmethod
    def of(cls, data: SampleTable, features: Tensor, signatures: np.ndarray, folds: int, seed: int) -> "Audit":
        """Neighbours are found on the device that `features` are on."""
        if len(features) < 2 or not data.in_order():
            raise RecipeError("An audit needs at least two images, and a label for one of them.")
        strata = data.strata()
        duplicates = find_duplicates(features, signatures, strata)
        clusters = cluster(duplicates, strata)
        numbers, groups = _merged(data.group_names(), clusters)
        distinct = np.unique(clusters, return_index=True)[1]
        suggested, scores = judge_labels(data, features.cpu(), numbers, distinct, folds, seed)
        return cls(data, suggested, scores, duplicates, *find_outliers(features, clusters), groups)

    @property
    def ranking(self) -> np.ndarray:
        """Every image, with the likeliest wrong label first."""
        return np.argsort(-self.scores, kind="stable")

    @property
    def disputed(self) -> np.ndarray:
        """The part of the ranking for which another label is suggested."""
        ranking = self.ranking
        return ranking[(self.suggested != self.data.label_names())[ranking]]

    def differ(self, values: np.ndarray) -> np.ndarray:
        """For each pair of duplicates, whether its two images have different values."""
        return values[self.duplicates.first] != values[self.duplicates.second]

    def write(self, folder: Path) -> None:
        data, pairs = self.data, self.duplicates
        paths, labels, suggested = data.paths(), data.as_cells(data.label_names()), data.as_cells(self.suggested)
        columns = {"path": paths, "label": labels, "suggested": suggested, "score": _decimals(self.scores)}
        columns |= {"split": data.split_names()} if (data.split_names() != "train").any() else {}
        tables: list[dict[str, Sequence[str] | np.ndarray]] = [
            {name: np.asarray(column, object)[self.ranking] for name, column in columns.items()},
            {
                "path": paths[pairs.first],
                "other": paths[pairs.second],
                "similarity": _decimals(pairs.similarity),
            },
            {"path": paths[self.outliers], "distance": _decimals(self.distances)},
            {"path": paths, "group": self.groups},
        ]
        for name, table in zip(TABLES, tables, strict=True):
            write_csv(folder / name, list(table), zip(*table.values(), strict=True))


def _decimals(values: Iterable[float]) -> list[str]:
    return [f"{value:.6f}" for value in values]


def _merged(given: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The groups of `data.group_by`, joined by near-duplicates: a number and a name for each image."""
    named = np.flatnonzero(given != "")
    names, numbers = np.unique(given[named], return_inverse=True)
    groups = components(len(given) + len(names), clusters[named], len(given) + numbers)[clusters]
    titles = dict(zip(groups[named].tolist(), given[named], strict=True))
    return groups, np.array([titles.get(group, f"picture {group}") for group in groups.tolist()], object)
