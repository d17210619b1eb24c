"""A scored set's outputs beside its labels, from which a calibration is fitted and judged."""

from abc import ABC, abstractmethod
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_recipes.classification.confidence.calibration import Calibration
from lightning_recipes.core.scoring import Records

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
    """Of the images."""

    @abstractmethod
    def loss(self, temperature: float, smoothing: float = 0.0) -> float:
        """The cross-entropy, summed over all images."""

    @abstractmethod
    def answers(self, calibration: Calibration) -> tuple[Tensor, Tensor]:
        """Each image's score, and whether its prediction is right."""

    @abstractmethod
    def forecasts(self, temperature: float) -> tuple[Tensor, Tensor]:
        """The probabilities that should be calibrated, and whether each came true."""


class ClassOutcomes(Outcomes):
    def __init__(self, records: Records, outputs: int) -> None:
        self.ranked, self.own = records["ranked"].double(), records["own_logit"].double()
        self.right, self.count = records["guesses"][:, 0] == records["label"], len(self.own)
        self.lengths = torch.tensor(_run_lengths(outputs), dtype=torch.float64)

    def _normalizer(self, temperature: float) -> Tensor:
        return (self.ranked / temperature + self.lengths.log()).logsumexp(1)

    def loss(self, temperature: float, smoothing: float = 0.0) -> float:
        target = self.own.lerp(self.ranked @ self.lengths / self.lengths.sum(), smoothing)
        return (self._normalizer(temperature) - target / temperature).sum().item()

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
