"""How far a prediction can be trusted: its calibration, its distance from the training images, and when to abstain.

This is the plain data that checkpoints keep and `predict` uses. `calibration.py` fits it.
"""

import base64
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor
from torch.nn import functional

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.classification.config import ClassifierOptions
from lightning_recipes.networks.features import nearest_rows


class Cutoff(NamedTuple):
    """What answering only from some score upwards gave on the validation images."""

    score: float
    precision: float
    """The share of those answers that were right."""
    coverage: float
    """The share of the images that got an answer."""


MOST_CLASSES = 100
"""The most classes or tags for which validation keeps what `min_recall` needs."""


class FlagLimit(NamedTuple):
    """What flagging the images whose probability of one class is at most `limit` gave on the validation images."""

    limit: float
    recall: float
    """The share of the other classes' images that it is expected to flag."""
    low: float
    high: float
    """The ends of that share's 95% interval."""
    false_alarms: float
    """The share of the class's own images that it flagged."""

    @staticmethod
    def first(limits: "Sequence[FlagLimit]", recall: float) -> "FlagLimit":
        """Returns the lowest with this recall, or else the highest there is."""
        return next((limit for limit in limits if limit.recall >= recall), limits[-1])


class Calibration(BaseModel):
    """The defaults change nothing."""

    temperature: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    """The logits are divided by it."""
    thresholds: list[float] | None = None
    """The probability from which each tag is given. Without them it is 0.5."""
    cutoffs: list[Cutoff] = []
    """The cutoffs, by rising score and precision."""
    flag_limits: dict[int, list[FlagLimit]] = {}
    """The limits by rising recall, for the position of each class that can be the negative one."""
    images: int = 0
    """How many validation images all this was chosen on."""

    def probabilities(self, logits: Tensor, multi_label: bool) -> Tensor:
        scaled = logits / self.temperature
        return scaled.sigmoid() if multi_label else scaled.softmax(1)

    def tags(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Which tags each image gets, and the probability that this whole set is right if tags are independent."""
        chances = self.probabilities(logits.double(), multi_label=True)
        given = chances >= torch.tensor(self.thresholds or 0.5, dtype=torch.float64)
        return given, torch.where(given, chances, 1 - chances).prod(1)

    def cutoff_for(self, precision: float) -> Cutoff:
        """The one that answers the most images at this precision."""
        for cutoff in self.cutoffs:
            if cutoff.precision >= precision:
                return cutoff
        best = max((cutoff.precision for cutoff in self.cutoffs), default=0.0)
        raise RecipeError(
            f"min_precision={precision:g} is out of this model's reach: its most confident answers on the validation "
            f"images have a precision of {best:.4f}."
        )


_NEIGHBOUR = 5


class References(BaseModel):
    """Features of training images, for spotting unfamiliar ones."""

    features: str
    """Base64 of an int8 matrix with a row for each image. Only a row's direction counts."""
    width: PositiveInt
    neighbour: PositiveInt
    """An image's distance is 1 − the cosine to its nearest row of this rank."""
    usual: list[float] = Field(min_length=1)
    """The distances of images that are known to belong, in rising order."""

    @classmethod
    def of(cls, training: Tensor, held_out: Tensor | None) -> "References":
        """Without held-out features, each training image is measured against the others."""
        rows = (127 * functional.normalize(training, p=math.inf)).round().to(torch.int8)
        neighbour = max(1, min(_NEIGHBOUR, len(rows) - 1))
        if held_out is None:
            usual = _distances(training, functional.normalize(rows.float()), min(neighbour + 1, len(rows)))
        else:
            usual = _distances(held_out, functional.normalize(rows.float()), neighbour)
        text = base64.b64encode(rows.numpy().tobytes()).decode()
        rounded = sorted(round(distance, 6) for distance in usual.tolist())
        return cls(features=text, width=rows.shape[1], neighbour=neighbour, usual=rounded)

    def measure(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """A function from N×width features on that device to their distances."""
        rows = np.frombuffer(base64.b64decode(self.features), np.int8).reshape(-1, self.width)
        directions = functional.normalize(torch.tensor(rows, dtype=torch.float32, device=device))
        return lambda features: _distances(features, directions, self.neighbour)

    def limit(self, false_reject: float) -> float:
        """The distance beyond which this share of new images that belong is expected to lie."""
        rank = math.ceil((len(self.usual) + 1) * (1 - false_reject))
        return self.usual[min(rank, len(self.usual)) - 1]


def _distances(features: Tensor, directions: Tensor, neighbour: int) -> Tensor:
    cosines, _ = nearest_rows(functional.normalize(features.float()), directions, neighbour)
    return (1 - cosines[:, -1]).clamp(min=0)


@dataclass(frozen=True)
class Abstention:
    """The limits beyond which a model gives no answer. With neither, every image gets an answer."""

    cutoff: Cutoff | None = None
    farthest: float | None = None

    def __bool__(self) -> bool:
        return self.cutoff is not None or self.farthest is not None

    @classmethod
    def of(
        cls, options: ClassifierOptions, calibration: Calibration | None, references: References | None
    ) -> "Abstention":
        return cls(
            None if options.min_precision is None else _cutoff(options.min_precision, calibration),
            None if options.false_reject is None else _farthest(options.false_reject, references),
        )

    def reason(self, score: float, distance: float | None) -> str:
        """Empty for an answer that is accepted. The score of an unfamiliar image means little, so that comes first."""
        if self.farthest is not None and distance is not None and not distance <= self.farthest:
            return "unfamiliar"
        return "unsure" if self.cutoff and not score >= self.cutoff.score else ""

    def lines(self) -> list[str]:
        lines = []
        if cutoff := self.cutoff:
            lines += [
                f"An image is unsure below a score of {cutoff.score:.4f}. That answered {cutoff.coverage:.1%} of the "
                f"validation images, and {cutoff.precision:.1%} of those rightly."
            ]
        if self.farthest is not None:
            lines += [f"An image is unfamiliar beyond a distance of {self.farthest:.4f} from the training images."]
        return lines


def _cutoff(precision: float, calibration: Calibration | None) -> Cutoff:
    if calibration is None:
        raise RecipeError(
            "min_precision needs weights that were calibrated on a validation set, and these were not. Train with one, "
            "and with confidence.calibrate=true and checkpointing.best=monitor."
        )
    cutoff = calibration.cutoff_for(precision)
    if (answered := round(cutoff.coverage * calibration.images)) * (1 - precision) < 1:
        warn(f"min_precision={precision:g} rests on {answered:,} validation image(s), which are too few to show it.")
    return cutoff


def _farthest(false_reject: float, references: References | None) -> float:
    if references is None:
        raise RecipeError(
            "false_reject needs the features of training images, and these weights come with none. A run that is "
            "trained with confidence.references=2000 adds them to best.ckpt when it finishes."
        )
    if ((known := len(references.usual)) + 1) * false_reject < 1:
        warn(f"false_reject={false_reject:g} rests on {known:,} image(s), so expect about {1 / (known + 1):.2g}.")
    return references.limit(false_reject)


@dataclass(frozen=True)
class Flagging:
    """The rule of `min_recall`. It flags the images that may be of another class than the negative one."""

    negative: str
    position: int
    limit: FlagLimit

    @classmethod
    def of(
        cls, options: ClassifierOptions, calibration: Calibration | None, classes: Sequence[str]
    ) -> "Flagging | None":
        if (recall := options.min_recall) is None or (negative := options.negative) is None:
            return None
        if negative not in classes:
            raise RecipeError(f"negative={negative} is not among the model's classes: {format_truncated(classes, 10)}.")
        if len(classes) > MOST_CLASSES:
            raise RecipeError(f"min_recall is for models of up to {MOST_CLASSES} classes, not {len(classes):,}.")
        if not (calibration and (limits := calibration.flag_limits.get(position := classes.index(negative)))):
            raise RecipeError(
                f"min_recall needs limits from a validation set with images of {negative} and others. These weights "
                "have none. Train with such a set, and with confidence.calibrate=true and checkpointing.best=monitor."
            )
        if (limit := FlagLimit.first(limits, recall)).recall < recall:
            warn(f"The validation images are too few to show min_recall={recall:g}. Expect about {limit.recall:.1%}.")
        return cls(negative, position, limit)

    def flags(self, chances: Tensor) -> list[bool]:
        """An image whose probabilities are not numbers is flagged."""
        return (~(chances[:, self.position] > self.limit.limit)).tolist()

    def line(self) -> str:
        limit, recall, low, high, false_alarms = self.limit
        return (
            f"An image is flagged if its probability of {self.negative} is at most {limit:.4g}. By the validation set, "
            f"that catches {recall:.1%} of the others (95% interval: {low:.1%} to {high:.1%}), and flags "
            f"{false_alarms:.1%} of the images of {self.negative}."
        )
