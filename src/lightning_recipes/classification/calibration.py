"""Fitting a run's confidence: a temperature, thresholds and cutoffs on validation images, and reference features.

Temperature scaling follows Guo et al., "On Calibration of Modern Neural Networks" (2017).
"""

import math
from abc import ABC, abstractmethod
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional
from torchmetrics.functional.classification import binary_calibration_error

from lightning_recipes.base.console import say
from lightning_recipes.base.workers import in_workers
from lightning_recipes.classification.confidence import Calibration, Cutoff, References
from lightning_recipes.classification.samples import ClassSamples
from lightning_recipes.core.scoring import Records
from lightning_recipes.data.sampling import BatchIndices
from lightning_recipes.networks.features import extract_features

if TYPE_CHECKING:
    from lightning_recipes.classification.data import ClassificationDataModule
    from lightning_recipes.classification.module import ClassificationModule

_KEPT_LOGITS = 48


@cache
def _run_lengths(outputs: int) -> list[int]:
    if outputs <= _KEPT_LOGITS:
        return [1] * outputs
    return np.diff(np.unique(np.geomspace(1, outputs, _KEPT_LOGITS).round()), prepend=0).astype(int).tolist()


def ranked_logits(logits: Tensor) -> Tensor:
    """Each image's logits, largest first. Of many, ever longer runs are averaged, so that a record stays small.

    The softmax at any temperature is nearly the same, since the logits of a run lie close together.
    """
    ranked = logits.sort(1, descending=True).values
    if ranked.shape[1] <= _KEPT_LOGITS:
        return ranked
    return torch.stack([run.mean(1) for run in ranked.split(_run_lengths(ranked.shape[1]), 1)], 1)


class Outcomes(ABC):
    count: int
    """The number of images."""

    @abstractmethod
    def loss(self, temperature: float, smoothing: float = 0.0) -> float:
        """The cross-entropy, summed over all images."""

    @abstractmethod
    def predictions(self, calibration: Calibration) -> Tensor:
        """Each image's class, or its row of tags."""

    @abstractmethod
    def answers(self, calibration: Calibration) -> tuple[Tensor, Tensor]:
        """Each image's score, and whether its prediction is right."""

    @abstractmethod
    def forecasts(self, temperature: float) -> tuple[Tensor, Tensor]:
        """The probabilities that should be calibrated, and whether each came true."""


class ClassOutcomes(Outcomes):
    def __init__(self, records: Records, outputs: int) -> None:
        self.ranked, self.own = records["ranked"].double(), records["own_logit"].double()
        self.guesses = records["guesses"][:, 0]
        self.right, self.count = self.guesses == records["label"], len(self.own)
        self.lengths = torch.tensor(_run_lengths(outputs), dtype=torch.float64)

    def _normalizer(self, temperature: float) -> Tensor:
        return (self.ranked / temperature + self.lengths.log()).logsumexp(1)

    def loss(self, temperature: float, smoothing: float = 0.0) -> float:
        target = self.own.lerp(self.ranked @ self.lengths / self.lengths.sum(), smoothing)
        return (self._normalizer(temperature) - target / temperature).sum().item()

    def predictions(self, calibration: Calibration) -> Tensor:
        return self.guesses

    def answers(self, calibration: Calibration) -> tuple[Tensor, Tensor]:
        return self.forecasts(calibration.temperature)

    def forecasts(self, temperature: float) -> tuple[Tensor, Tensor]:
        return (self.ranked[:, 0] / temperature - self._normalizer(temperature)).exp(), self.right


class TagOutcomes(Outcomes):
    def __init__(self, records: Records) -> None:
        self.logits, self.tags, self.count = records["logits"].double(), records["label"].bool(), len(records["label"])

    def loss(self, temperature: float, smoothing: float = 0.0) -> float:
        targets = self.tags.double() * (1 - smoothing) + smoothing / 2
        return functional.binary_cross_entropy_with_logits(self.logits / temperature, targets, reduction="sum").item()

    def predictions(self, calibration: Calibration) -> Tensor:
        return calibration.tags(self.logits)[0]

    def answers(self, calibration: Calibration) -> tuple[Tensor, Tensor]:
        given, scores = calibration.tags(self.logits)
        return scores, (given == self.tags).all(1)

    def forecasts(self, temperature: float) -> tuple[Tensor, Tensor]:
        return (self.logits / temperature).sigmoid().flatten(), self.tags.flatten()


def outcomes_of(records: Records, outputs: int) -> Outcomes | None:
    """None where the outputs are not finite, or a `measure` of the user's has not kept them."""
    if "ranked" in records and records["ranked"].isfinite().all():
        return ClassOutcomes(records, outputs)
    return TagOutcomes(records) if "logits" in records and records["logits"].isfinite().all() else None


_LOG_RANGE = math.log(64)
_SIGNIFICANT = 1.92
"""The gain in log-likelihood that one fitted number exceeds by chance once in twenty times."""
_FEWEST_POSITIVES = 10
_BINS = 15


def fit_calibration(outcomes: Outcomes) -> Calibration:
    fitted = Calibration(temperature=fit_temperature(outcomes), images=outcomes.count)
    if isinstance(outcomes, TagOutcomes):
        fitted.thresholds = (_thresholds(outcomes) / fitted.temperature).sigmoid().tolist()
    fitted.cutoffs = _cutoffs(*outcomes.answers(fitted))
    return fitted


def fit_temperature(outcomes: Outcomes) -> float:
    """The one with the least loss, or 1 where the gain could be chance."""
    # As in Platt's scaling, the targets allow for one more mistake. With none, the best temperature would be 0.
    smoothing = 1 / (outcomes.count + 1)
    found = minimize_scalar(lambda log: outcomes.loss(math.exp(log), smoothing), bounds=(-_LOG_RANGE, _LOG_RANGE))
    temperature = float(f"{math.exp(found.x):.4g}")
    return temperature if outcomes.loss(1) - outcomes.loss(temperature) > _SIGNIFICANT else 1.0


def from_the_top(scores: Tensor, hits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each way to cut the ranking: a threshold between two scores, the items above it, and the hits among those."""
    distinct, place, sizes = scores.unique(return_inverse=True, return_counts=True)
    thresholds = torch.cat([distinct[:1], (distinct[1:] + distinct[:-1]) / 2])
    found = torch.bincount(place, hits.double())
    return thresholds.flip(0), sizes.flip(0).cumsum(0).double(), found.flip(0).cumsum(0)


def _thresholds(outcomes: TagOutcomes) -> Tensor:
    """The logit with the best F1, for each tag. Rare tags share the one that is best for all tags together."""
    shared = _best_for_f1(outcomes.logits.flatten(), outcomes.tags.flatten(), 0.0)
    columns = zip(outcomes.logits.T, outcomes.tags.T, strict=True)
    return torch.tensor([_best_for_f1(logits, tags, shared) for logits, tags in columns], dtype=torch.float64)


def _best_for_f1(logits: Tensor, tags: Tensor, default: float) -> float:
    """The default stays unless enough images speak against it."""
    if (positives := int(tags.sum())) < _FEWEST_POSITIVES:
        return default
    thresholds, given, hits = from_the_top(logits, tags)
    best, place = (2 * hits / (given + positives)).max(0)
    by_default = 2 * int(tags[logits >= default].sum()) / (int((logits >= default).sum()) + positives)
    return thresholds[place].item() if best.item() > by_default else default


def _cutoffs(scores: Tensor, right: Tensor) -> list[Cutoff]:
    """The lowest score that reaches each precision, in steps of 0.001."""
    thresholds, answered, hits = (column.flip(0).numpy() for column in from_the_top(scores, right))
    thresholds[0], precision = 0.0, hits / answered
    places = np.unique(np.maximum.accumulate(precision).searchsorted(np.arange(1001) / 1000))
    return [
        Cutoff(float(thresholds[at]), float(precision[at]), float(answered[at] / len(scores)))
        for at in places[places < len(precision)]
    ]


def calibration_error(outcomes: Outcomes, temperature: float) -> float:
    """The expected calibration error: how far probability and frequency lie apart, over 15 bins of equal width."""
    chances, came_true = outcomes.forecasts(temperature)
    # torchmetrics gives a probability of exactly 1 a bin of its own.
    return binary_calibration_error(chances.clamp(max=1 - 1e-12), came_true.long(), n_bins=_BINS).item()


def calibration_details(outcomes: Outcomes, calibration: Calibration | None) -> tuple[dict[str, Any], str]:
    """What `evaluate` writes of the calibration, and the line that it prints."""
    temperature = calibration.temperature if calibration else 1.0
    before, after = calibration_error(outcomes, 1), calibration_error(outcomes, temperature)
    if calibration is None:
        note = f"The calibration error is {before:.4f}. No temperature was fitted for these weights."
    elif temperature == 1:
        note = f"The calibration error is {before:.4f} before and after: validation gave no reason for a temperature."
    else:
        note = f"The calibration error is {before:.4f} before, and {after:.4f} after a temperature of {temperature:g}."
    return {"temperature": temperature, "error_before": before, "error_after": after}, note


_MOST_HELD_OUT = 1000


def collect_references(
    module: "ClassificationModule", data: "ClassificationDataModule", count: int, may_select: bool
) -> References:
    """Keeps up to `count` training images' features. Usual distances are the validation set's, if it may select."""
    assert data.train_set is not None
    generator, plain = np.random.default_rng(data.seed), data.train_set.without_augment()
    training = _features(module, data, plain, _in_turns(plain.strata, generator)[:count])
    held_out = None
    for samples in data.scored_sets["val"][:may_select]:
        assert isinstance(samples, ClassSamples)
        held_out = _features(module, data, samples, generator.permutation(len(samples))[:_MOST_HELD_OUT])
    say(f"best.ckpt keeps the features of {len(training):,} training images, to know unfamiliar ones by.")
    return References.of(training, held_out)


def _in_turns(strata: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A random order in which the classes take turns, so that a rare one does not become unfamiliar."""
    order, sizes = np.lexsort((generator.random(len(strata)), strata)), np.bincount(strata)
    turns = np.arange(len(order)) - (sizes.cumsum() - sizes)[strata[order]]
    return order[turns.argsort(kind="stable")]


def _features(
    module: "ClassificationModule", data: "ClassificationDataModule", samples: ClassSamples, chosen: np.ndarray
) -> Tensor:
    parts = np.array_split(np.sort(chosen), math.ceil(len(chosen) / data.score_batch_size()))
    batches = in_workers(samples.__getitem__, [*map(BatchIndices, parts)], min(data.workers(), len(parts) - 1))
    found = extract_features(
        lambda images: module.features(images.to(module.device)), batches, len(parts), title="References"
    )
    return found["features"]
