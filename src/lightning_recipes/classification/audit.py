"""Finding a data set's wrong labels, near-duplicates and outliers from a network's features."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_recipes.base.console import progress, say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.precision import full_precision
from lightning_recipes.base.text import write_csv
from lightning_recipes.base.workers import in_workers
from lightning_recipes.classification.config import ClassificationDataConfig
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.classification.feature_cache import FeatureCache
from lightning_recipes.classification.layouts.walker import ClassificationSplits
from lightning_recipes.classification.networks import logits_and_features
from lightning_recipes.classification.probe import choose_penalty, fit_linear
from lightning_recipes.classification.samples import class_positions
from lightning_recipes.data.findings import first_few
from lightning_recipes.data.images import for_scoring, read_input
from lightning_recipes.data.listing import ImageList, spread
from lightning_recipes.data.scanning import SAMPLED, conversion_losses
from lightning_recipes.data.splits.copies import NEAR_COPY, Pairs, find_copies, signature
from lightning_recipes.data.splits.holdout import components, deal_folds
from lightning_recipes.data.table import SampleTable, joined
from lightning_recipes.networks.probing import choose_memory_format, output_of
from lightning_recipes.schema.spec import InputSpec, as_range

_NO_CUT = {"val_fraction": None, "test_fraction": 0, "folds": None, "fold": None}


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


class Describer:
    """Reads images through the cache that `head.fit` uses, so neither computes what the other has."""

    def __init__(self, network: nn.Module, spec: InputSpec, arguments: object, device: torch.device) -> None:
        """`arguments` are the recipe's `model.args`."""
        self.network, self.spec, self.device = network.to(device).eval(), spec, device
        self.normalize = choose_memory_format(network, spec)
        self.cache = FeatureCache.of(network, _head_name(network, spec), spec, arguments)

    def describe(self, images: ImageList, batch_size: int, workers: int) -> tuple[np.ndarray, Tensor, np.ndarray]:
        """Which images can be read, and for those their features and signatures."""
        chunks = [range(len(images))[start : start + batch_size] for start in range(0, len(images), batch_size)]
        batches = in_workers(partial(_decoded, images, self.spec), chunks, min(workers, len(chunks) - 1))
        features, signatures, problems = [], [], []
        with progress(desc="Features", total=len(images), unit="image", leave=False, delay=2) as bar:
            for pixels, signed, failures in batches:
                features += [self.cache.features(pixels, self._computed)] if signed else []
                signatures += signed
                problems += failures
                bar.update(len(failures))
        if not features:
            raise RecipeError(f"No image can be read.\n{first_few(problems)}")
        if failures := list(filter(None, problems)):
            warn(f"Leaving out {len(failures):,} of the {len(images):,} images.\n{first_few(failures)}")
        say(f"Features {self.cache.computed:,} computed, {len(signatures) - self.cache.computed:,} from the cache")
        return np.array([not problem for problem in problems]), torch.cat(features), np.stack(signatures)

    @torch.no_grad()
    def _computed(self, pixels: Tensor) -> Tensor:
        with full_precision(self.device):
            features = logits_and_features(self.network, self.normalize(pixels.to(self.device)))[1].flatten(1)
        if not features.isfinite().all():
            raise RecipeError("The network's features are not finite numbers. Use recipe=finetune_frozen.")
        return features


def _head_name(network: nn.Module, spec: InputSpec) -> str | None:
    """Of the linear layer that runs last. An ONNX file shows none."""
    called: list[nn.Module] = []
    names = {layer: name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)}
    hooks = [layer.register_forward_pre_hook(lambda layer, _: called.append(layer)) for layer in names]
    output_of(network, spec)
    for hook in hooks:
        hook.remove()
    return next((name for layer, name in names.items() if called and layer is called[-1]), None)


def _decoded(images: ImageList, spec: InputSpec, indices: Sequence[int]) -> tuple[Tensor, list[np.ndarray], list[str]]:
    pixels, signatures, problems = [], [], []
    for index in indices:
        try:
            image = read_input(images.source(index), spec, images.where(index))
        except RecipeError as error:
            problems.append(str(error))
            continue
        pixels.append(for_scoring(image, spec).permute(1, 2, 0))
        signatures.append(signature(image))
        problems.append("")
    return torch.stack(pixels).permute(0, 3, 1, 2) if pixels else torch.empty(0), signatures, problems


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


FOLDS = 5
_MOST_FOR_PENALTY = 4000


def judge_labels(
    found: SampleTable, features: Tensor, groups: np.ndarray, distinct: np.ndarray, folds: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each image, the suggested label and a score from 0 to 1 of how likely its own is wrong.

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
    penalty = choose_penalty(features[sample], targets[sample], len(names), True, torch.ones(len(names)))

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


_NEIGHBOURS, _CLOSENESS, _LEAST_COSINE = 20, 0.15, 0.9
"""A near-duplicate lies at this share of the distance to the twentieth neighbour, or closer."""
_SMALL_CLUSTER = 10
_OUTLIER_NEIGHBOUR = 5
_CELLS = 2**24


def find_duplicates(features: Tensor, signatures: np.ndarray, strata: np.ndarray) -> Pairs:
    """Most similar first. Signatures find copies whatever the network; features add crops and further shots."""
    count = len(features)
    cosines, others = _nearest(functional.normalize(features - features.mean(0)), min(_NEIGHBOURS, count - 1))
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
    """A number from 0 for each image, which it shares with its near-duplicates and with theirs."""
    count = len(strata)
    clusters = components(count, duplicates.first, duplicates.second)
    # A long chain that takes in most of a class shows that its images are alike, and not that they are one picture.
    (numbers, classes), sizes = np.unique(np.stack([clusters, strata]), axis=1, return_counts=True)
    chains = numbers[(sizes > _SMALL_CLUSTER) & (2 * sizes > np.bincount(strata)[classes])]
    return np.unique(np.where(np.isin(clusters, chains), count + np.arange(count), clusters), return_inverse=True)[1]


def find_outliers(features: Tensor, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outliers' positions and distances, farthest first. Near-duplicates count as one, and keep no company.

    The distance is 1 − the cosine to the fifth neighbour, and an outlier's lies beyond Tukey's upper fence.
    """
    distinct = np.unique(clusters, return_index=True)[1]
    cosines, _ = _nearest(functional.normalize(features[distinct]), min(_OUTLIER_NEIGHBOUR, len(distinct) - 1))
    low, high = np.percentile(1 - cosines[:, -1], [25, 75])
    distances = 1 - cosines[clusters, -1]
    order = np.argsort(-distances, kind="stable")
    far = order[distances[order] > high + 1.5 * (high - low)]
    return far, distances[far]


def _nearest(directions: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and positions of each row's nearest others."""
    step, found = max(1, _CELLS // len(directions)), []
    for start in progress(range(0, len(directions), step), desc="Finding neighbours", leave=False, delay=2):
        cosines = directions[start : start + step] @ directions.T
        cosines.diagonal(start).fill_(-torch.inf)
        found.append(cosines.topk(count))
    values, positions = (torch.cat(parts).cpu().numpy() for parts in zip(*found, strict=True))
    return values, positions
