"""Finding a data set's wrong labels, near-duplicates and outliers from a network's features."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import default_collate

from lightning_recipes.base.console import progress, say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.precision import full_precision
from lightning_recipes.base.text import write_csv
from lightning_recipes.base.workers import in_workers
from lightning_recipes.classification.config import ClassificationDataConfig
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.classification.layouts.walker import ClassificationSplits
from lightning_recipes.classification.probe import choose_penalty, fit_linear
from lightning_recipes.classification.samples import class_positions
from lightning_recipes.data.findings import first_few
from lightning_recipes.data.images import for_scoring, read_input
from lightning_recipes.data.listing import ImageList, spread
from lightning_recipes.data.scanning import SAMPLED, conversion_losses
from lightning_recipes.data.splits.copies import NEAR_COPY, Pairs, find_copies, signature
from lightning_recipes.data.splits.holdout import components, deal_folds
from lightning_recipes.data.table import SampleTable, joined
from lightning_recipes.networks.features import (
    FeatureCache,
    extract_features,
    find_head,
    logits_and_features,
    nearest_rows,
)
from lightning_recipes.networks.probing import choose_memory_format
from lightning_recipes.schema.spec import InputSpec, as_range

TABLES = ("labels.csv", "duplicates.csv", "outliers.csv", "groups.csv")
FOLDS = 5

_NO_CUT = {"val_fraction": None, "test_fraction": 0, "folds": None, "fold": None}
_MOST_FOR_PENALTY = 4000
_NEIGHBOURS, _CLOSENESS, _LEAST_COSINE = 20, 0.15, 0.9
"""A near-duplicate lies at this share of the distance to the twentieth neighbour, or closer."""
_SMALL_CLUSTER = 10
_OUTLIER_NEIGHBOUR = 5
_QUERIES = 4096

# Reading the images


def read_pooled(config: ClassificationDataConfig) -> SampleTable:
    """Returns the images of every split as one table. Its `splits` are `train` if the data has none."""
    source = ClassificationSplits(ClassificationDataModule.checked_config(config.model_dump() | _NO_CUT))
    sets = source.read_given()
    pooled = SampleTable.concat(list(sets.values()))
    source.findings.warnings += conversion_losses(pooled.images, as_range(config.pixel_range), SAMPLED)
    source.findings.raise_or_warn(skip_missing=True)
    splits = np.repeat([name.partition("/")[0] for name in sets], list(map(len, sets.values())))
    pooled = replace(pooled.renamed(pooled.classes), splits=splits, stated=(), numbered=False)
    sizes = ", ".join(f"{len(part):,} {name}" for name, part in sets.items())
    say(f"Data     {sizes}; {len(pooled.in_order()):,} {pooled.nouns}")
    # The validation set may be the training set once more.
    return pooled.take(np.sort(np.unique(pooled.paths(), return_index=True)[1]))


def describe_images(
    images: ImageList,
    network: nn.Module,
    spec: InputSpec,
    arguments: object,
    device: torch.device,
    batch_size: int,
    workers: int,
) -> dict[str, Tensor]:
    """Returns the `index`, `features` and `signature` of each image that can be read.

    The cache is the one that `head.fit` uses. `arguments` are the recipe's `model.args`, which are part of its key.
    """
    normalize = choose_memory_format(network.to(device).eval(), spec)
    head = find_head(network, normalize(spec.example().to(device)))
    cache, problems = FeatureCache.of(network, head.name if head else None, spec, arguments), []
    chunks = [range(len(images))[start : start + batch_size] for start in range(0, len(images), batch_size)]

    def batches() -> Iterator[dict[str, Tensor]]:
        for batch, failures in in_workers(partial(_decode, images, spec), chunks, min(workers, len(chunks) - 1)):
            problems.extend(failures)
            if batch:
                yield batch

    def compute(pixels: Tensor) -> Tensor:
        with torch.no_grad(), full_precision(device):
            features = logits_and_features(network, normalize(pixels.to(device)))[1].flatten(1)
        if not features.isfinite().all():
            raise RecipeError("The network's features are not finite numbers. Use recipe=finetune_frozen.")
        return features

    keep = ["index", "signature"]
    if not (found := extract_features(partial(cache.features, compute=compute), batches(), len(chunks), keep)):
        raise RecipeError(f"No image can be read.\n{first_few(problems)}")
    if problems:
        warn(f"Leaving out {len(problems):,} of the {len(images):,} images.\n{first_few(problems)}")
    cache.say_use("Features", len(found["index"]))
    return found


def _decode(images: ImageList, spec: InputSpec, indices: Sequence[int]) -> tuple[dict[str, Tensor], list[str]]:
    """Returns a batch of the images that can be read, and the problems of the others."""
    samples, problems = [], []
    for index in indices:
        try:
            image = read_input(images.source(index), spec, images.where(index))
        except RecipeError as error:
            problems.append(str(error))
            continue
        pixels = for_scoring(image, spec).permute(1, 2, 0)
        samples.append({"image": pixels, "index": index, "signature": signature(image)})
    if not samples:
        return {}, problems
    batch = default_collate(samples)
    return batch | {"image": batch["image"].permute(0, 3, 1, 2)}, problems


# The findings


@dataclass(frozen=True)
class Audit:
    """What an audit finds. Positions are those of the images in `data`."""

    data: SampleTable
    suggested: np.ndarray
    scores: np.ndarray
    duplicates: Pairs
    outliers: np.ndarray
    distances: np.ndarray
    groups: np.ndarray
    """The name of each image's group."""

    @classmethod
    def of(
        cls, data: SampleTable, described: dict[str, Tensor], device: torch.device, folds: int, seed: int
    ) -> "Audit":
        """Audits the images that `describe_images` could read. Neighbours are found on `device`."""
        data = data.subset(np.isin(np.arange(len(data)), described["index"].numpy()))
        features = described["features"].to(device)
        if len(features) < 2 or not data.in_order():
            raise RecipeError("An audit needs at least two images, and a label for one of them.")
        strata = data.strata()
        duplicates = find_duplicates(features, described["signature"].numpy(), strata)
        clusters = cluster(duplicates, strata)
        numbers, groups = _join_groups(data.group_names(), clusters)
        distinct = np.unique(clusters, return_index=True)[1]
        suggested, scores = judge_labels(data, described["features"], numbers, distinct, folds, seed)
        return cls(data, suggested, scores, duplicates, *find_outliers(features, clusters), groups)

    @property
    def ranking(self) -> np.ndarray:
        """Lists every image, with the likeliest wrong label first."""
        return np.argsort(-self.scores, kind="stable")

    @property
    def disputed(self) -> np.ndarray:
        """Lists the part of the ranking for which another label is suggested."""
        ranking = self.ranking
        return ranking[(self.suggested != self.data.label_names())[ranking]]

    def differ(self, values: np.ndarray) -> np.ndarray:
        """Returns whether the two images of each pair of duplicates have different values."""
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


def _join_groups(given: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Joins the groups of `data.group_by` by near-duplicates, and returns a number and a name for each image."""
    named = np.flatnonzero(given != "")
    names, numbers = np.unique(given[named], return_inverse=True)
    groups = components(len(given) + len(names), clusters[named], len(given) + numbers)[clusters]
    titles = dict(zip(groups[named].tolist(), given[named], strict=True))
    return groups, np.array([titles.get(group, f"picture {group}") for group in groups.tolist()], object)


# Wrong labels


def judge_labels(
    found: SampleTable, features: Tensor, groups: np.ndarray, distinct: np.ndarray, folds: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each image's suggested label, and a score from 0 to 1 of how likely its own is wrong.

    The score is the self-confidence of Northcutt et al., "Confident Learning" (2021), by a head that has not seen it.
    Images with one number in `groups` share a fold, or a wrong label would vouch for itself through a copy.
    `distinct` lists images of which no two are near-duplicates.
    """
    names = np.array(found.in_order(), object)
    positions = class_positions(found, names.tolist())
    targets = torch.from_numpy(positions.toarray() if found.multi_label else positions).long()
    if (folds := min(folds, len(np.unique(groups)))) < 2:
        raise RecipeError("All the images are in one group, or are copies of one, so none can be judged by others.")
    fold = deal_folds(groups, found.strata(), folds, seed)
    _warn_of_lone_classes(names, targets, fold)
    sample = distinct[spread(len(distinct), _MOST_FOR_PENALTY)]
    penalty = choose_penalty(
        features[sample], targets[sample], len(names), True, torch.ones(len(names)), groups[sample]
    )

    suggested, scores = np.full(len(found), "", object), np.zeros(len(found))
    for number in progress(np.unique(fold), desc="Judging labels", unit="fold", leave=False, delay=2):
        held = fold == number
        head = fit_linear(features[~held], targets[~held], len(names), True, penalty)
        logits, given = functional.linear(features[held], *head).double(), targets[held]
        if found.multi_label:
            scores[held] = (logits.sigmoid() - given).abs().amax(1).numpy()
            suggested[held] = [joined(names[row]) for row in (logits > 0).numpy()]
        else:
            scores[held] = 1 - logits.softmax(1).gather(1, given[:, None])[:, 0].numpy()
            suggested[held] = names[logits.argmax(1).numpy()]
    return suggested, scores


def _warn_of_lone_classes(names: np.ndarray, targets: Tensor, fold: np.ndarray) -> None:
    images, classes = np.nonzero(targets.numpy()) if targets.ndim == 2 else (np.arange(len(fold)), targets.numpy())
    folds_with_class = np.bincount(np.unique(np.stack([classes, fold[images]]), axis=1)[0])
    if lone := names[folds_with_class == 1].tolist():
        warn(
            f"The images of {format_truncated(lone)} all fall in one fold, "
            "so nothing confirms them and they rank as wrong."
        )


# Near-duplicates and outliers


def find_duplicates(features: Tensor, signatures: np.ndarray, strata: np.ndarray) -> Pairs:
    """Returns the pairs of near-duplicates, most similar first.

    Signatures find copies whatever the network. Features add crops and further shots.
    """
    count = len(features)
    cosines, others = _nearest_others(functional.normalize(features - features.mean(0)), min(_NEIGHBOURS, count - 1))
    # Networks differ in how close they put images, so the yardstick is a neighbour that is likely of the same class.
    ranks = np.minimum(np.maximum(np.bincount(strata)[strata] // 2, 2), cosines.shape[1])
    usual = 1 - cosines[np.arange(count), ranks - 1]
    close = (cosines >= _LEAST_COSINE) & (1 - cosines < _CLOSENESS * np.minimum(usual[:, None], usual[others]))
    by_features = np.nonzero(close)[0], others[close], cosines[close].clip(max=1)

    one, other, similarity = map(np.concatenate, zip(find_copies(signatures, NEAR_COPY), by_features, strict=True))
    first, second = np.minimum(one, other), np.maximum(one, other)
    order = np.argsort(-similarity, kind="stable")
    kept = order[np.sort(np.unique((first * count + second)[order], return_index=True)[1])]
    return Pairs(first[kept], second[kept], similarity[kept])


def cluster(duplicates: Pairs, strata: np.ndarray) -> np.ndarray:
    """Returns a number from 0 for each image, which it shares with its near-duplicates and with theirs."""
    count = len(strata)
    clusters = components(count, duplicates.first, duplicates.second)
    # A long chain that takes in most of a class shows that its images are alike, and not that they are one picture.
    (numbers, classes), sizes = np.unique(np.stack([clusters, strata]), axis=1, return_counts=True)
    chains = numbers[(sizes > _SMALL_CLUSTER) & (2 * sizes > np.bincount(strata)[classes])]
    return np.unique(np.where(np.isin(clusters, chains), count + np.arange(count), clusters), return_inverse=True)[1]


def find_outliers(features: Tensor, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the outliers' positions and distances, farthest first. Near-duplicates count as one image.

    The distance is 1 − the cosine to the fifth neighbour, and an outlier's lies beyond Tukey's upper fence.
    """
    distinct = np.unique(clusters, return_index=True)[1]
    cosines, _ = _nearest_others(functional.normalize(features[distinct]), min(_OUTLIER_NEIGHBOUR, len(distinct) - 1))
    low, high = np.percentile(1 - cosines[:, -1], [25, 75])
    distances = 1 - cosines[clusters, -1]
    order = np.argsort(-distances, kind="stable")
    far = order[distances[order] > high + 1.5 * (high - low)]
    return far, distances[far]


def _nearest_others(directions: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cosines and positions of the rows that are nearest to each row, without that row itself."""
    parts = progress(directions.split(_QUERIES), desc="Finding neighbours", leave=False, delay=2)
    found = [nearest_rows(part, directions, count + 1) for part in parts]
    cosines, positions = (torch.cat(each).cpu().numpy() for each in zip(*found, strict=True))
    # Among many exact copies, a row may come in any place, or in none.
    others = (positions == np.arange(len(positions))[:, None]).argsort(axis=1, kind="stable")[:, :count]
    return np.take_along_axis(cosines, others, 1), np.take_along_axis(positions, others, 1)
