"""Whether two images show the same identity: error rates, LFW's protocol, and thresholds for false accepts."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor, nn

from lightning_recipes.base import ranks
from lightning_recipes.base.errors import RecipeError, refuse_newer
from lightning_recipes.base.text import read_json
from lightning_recipes.core.intervals import exact_interval
from lightning_recipes.networks.checkpoints import checksum
from lightning_recipes.reid.retrieval import JUNK, Labels, Similarity, own_chunks
from lightning_recipes.schema.spec import InputSpec

BINS = 2**16
"""The bins of a histogram over the cosines from -1 to 1."""

FEWEST_ERRORS = 5
"""A false-accept rate is estimated only where the data would show at least this many false accepts."""

FOLDS = 10
FORMAT_VERSION = 1
CALIBRATING = (
    "To measure a set of labelled images, run `evaluate` with data.root=DIR output=scores.json, and then add "
    "calibration=scores.json here."
)

_EDGES = np.linspace(-1, 1, BINS + 1)
_MOST_POINTS = 128
_KEYS = {"size": "data.image_size", "interpolation": "data.interpolation", "pixel_range": "data.pixel_range"}
_KEYS |= {"flip": "scoring.flip"}


@dataclass(frozen=True)
class AllPairs:
    """Each query with each gallery image, but for junk and for the query's own identity from its own camera."""

    similarity: Similarity
    queries: Labels
    gallery: Labels
    shared: bool = False
    """Every rank does a part of the work, and must call alike."""

    def rows(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield this rank's queries, a few at a time: their positions, and their cosines to the whole gallery."""
        for span in own_chunks(len(self.queries.identities), len(self.gallery.identities), self.shared):
            yield np.arange(span.start, span.stop), self.similarity(span).numpy(force=True)

    def cosines(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the cosines of pairs of two identities, and those of pairs of one."""
        usable = self.gallery.identities != JUNK
        for positions, table in self.rows():
            for query, row in zip(positions, table, strict=True):
                if (identity := self.queries.identities[query]) != JUNK:
                    same = self.gallery.identities == identity
                    elsewhere = self.gallery.cameras[same] != self.queries.cameras[query]
                    yield row[usable & ~same], row[same][elsewhere]

    def total(self, counts: np.ndarray) -> np.ndarray:
        return np.sum(ranks.gather(counts), 0) if self.shared else counts

    def histograms(self) -> np.ndarray:
        """Return 2 × BINS counts: the pairs of two identities, and the pairs of one."""
        counts = np.zeros((2, BINS), np.int64)
        for kinds in self.cosines():
            for histogram, cosines in zip(counts, kinds, strict=True):
                np.add.at(histogram, bin_of(cosines), 1)
        return self.total(counts)


def bin_of(cosines: np.ndarray) -> np.ndarray:
    return ((cosines + 1) * (BINS // 2)).astype(np.intp).clip(0, BINS - 1)


def error_rates(pairs: AllPairs) -> dict[str, float]:
    """Return `eer`, `tar_1e-1` and so on, exactly, without holding all pairs.

    A histogram finds the few bins that hold their thresholds, and a second pass counts each cosine in those by itself.
    """
    counts = pairs.histograms()
    if not counts.any(1).all():
        return {"eer": np.nan}
    false, true = _accepted(counts)
    points = [_balance(false, true), *(_last_within(false, power) + 1 for power in _powers(false[-1]))]
    decisive = np.zeros(BINS, bool)
    decisive[BINS - np.array(points)] = True
    found = [Tally.of(np.empty(0, np.float32), np.empty(0, np.float32))]
    for kinds in pairs.cosines():
        found.append(Tally.of(*(cosines[decisive[bin_of(cosines)]] for cosines in kinds)))
        if len(found) > 1024:
            found = [Tally.merged(found)]
    tally = Tally.merged(found)
    tally = Tally.merged(ranks.gather(tally)) if pairs.shared else tally
    order = np.concatenate([np.flatnonzero(~decisive), bin_of(tally.cosines)]).argsort(kind="stable")
    return rates_of(np.concatenate([counts[:, ~decisive], tally.counts], 1)[:, order])


@dataclass(frozen=True)
class Tally:
    """Counts of pairs by their exact cosine."""

    cosines: np.ndarray
    """They are distinct and ascending."""
    counts: np.ndarray
    """Two rows: how many pairs of two identities have each cosine, and how many of one."""

    @classmethod
    def of(cls, different: np.ndarray, same: np.ndarray) -> "Tally":
        kinds = np.repeat(np.eye(2, dtype=np.int64), [len(different), len(same)], axis=1)
        return cls._summed(np.concatenate([different, same]), kinds)

    @classmethod
    def merged(cls, parts: list["Tally"]) -> "Tally":
        return cls._summed(np.concatenate([p.cosines for p in parts]), np.concatenate([p.counts for p in parts], 1))

    @classmethod
    def _summed(cls, cosines: np.ndarray, counts: np.ndarray) -> "Tally":
        distinct, places = np.unique(cosines, return_inverse=True)
        return cls(distinct, np.stack([np.bincount(places, row, len(distinct)) for row in counts]).astype(np.int64))


def rates_of(counts: np.ndarray) -> dict[str, float]:
    """Return the rates for a `Tally`'s counts. The equal error rate is read off the lines between the ROC's points."""
    false, true = _accepted(counts)
    if not (false[-1] and true[-1]):
        return {"eer": np.nan}
    around = slice((point := _balance(false, true)) - 1, point + 1)
    false_rate, true_rate = false[around] / false[-1], true[around] / true[-1]
    rates = {"eer": float(np.interp(1, false_rate + true_rate, false_rate))}
    return rates | {f"tar_1e-{p}": float(true[_last_within(false, p)] / true[-1]) for p in _powers(false[-1])}


def _accepted(counts: np.ndarray) -> np.ndarray:
    """Return the false and the true accepts as the threshold falls, from none to all."""
    return np.pad(counts[:, ::-1].cumsum(1), ((0, 0), (1, 0)))


def _balance(false: np.ndarray, true: np.ndarray) -> int:
    """Return the first point with at least as large a share of false accepts as of false rejects."""
    return int(np.argmax(false / false[-1] + true / true[-1] >= 1))


def _last_within(false: np.ndarray, power: int) -> int:
    """Return the last point whose false-accept rate is at most 10 to the minus `power`."""
    return int(np.searchsorted(false, false[-1] // 10**power, "right")) - 1


def _powers(different_pairs: int) -> list[int]:
    return list(takewhile(lambda power: different_pairs >= FEWEST_ERRORS * 10**power, count(1)))


def fold_of_each(pairs: int, folds: int = FOLDS) -> np.ndarray:
    """Folds are runs of the list. Where it does not divide evenly, the first ones have a pair more."""
    return np.repeat(np.arange(folds), pairs // folds + (np.arange(folds) < pairs % folds))


def pair_scores(cosines: np.ndarray, same: np.ndarray, folds: np.ndarray) -> dict[str, float]:
    """Each fold's accuracy is at the threshold that is best on the other folds. The error rates are over all pairs."""
    if len(np.unique(folds)) < 2 or not np.isfinite(cosines).all():
        return {"count": len(cosines)} | dict.fromkeys(("accuracy", "accuracy_std", "eer"), np.nan)
    accuracies = []
    for own in (folds == fold for fold in np.unique(folds)):
        threshold = _best_threshold(Tally.of(cosines[~own & ~same], cosines[~own & same]))
        accuracies.append(np.mean((cosines[own] > threshold) == same[own]))
    scores = {"count": len(cosines), "accuracy": float(np.mean(accuracies)), "accuracy_std": float(np.std(accuracies))}
    return scores | rates_of(Tally.of(cosines[~same], cosines[same]).counts)


def _best_threshold(tally: Tally) -> np.float64:
    """Return a threshold halfway between two neighbouring cosines. Of several that are equally good, the highest."""
    values = tally.cosines.astype(np.float64)
    thresholds = np.concatenate([[-np.inf], (values[:-1] + values[1:]) / 2, [np.inf]])
    gains = np.concatenate([[0], (tally.counts[0] - tally.counts[1]).cumsum()])
    return thresholds[np.flatnonzero(gains == gains.max())[-1]]


class ModelId(BaseModel, frozen=True):
    """Names the model that an embedding came from. Galleries and thresholds hold for that model alone."""

    weights: str
    """A checksum of the weights, the strides and the normalisation. An export keeps its checkpoint's."""
    size: tuple[int, int] | None = None
    interpolation: str = "bilinear"
    pixel_range: tuple[float, float] | None = None
    flip: bool = False

    @classmethod
    def of(
        cls, network: nn.Module, spec: InputSpec, flip: bool, state: Mapping[str, Tensor] | None = None
    ) -> "ModelId":
        """`state` stands in for the network's own weights."""
        # One weight file gives other embeddings under another model.last_stride.
        strides = [step for layer in network.modules() if isinstance(layer, nn.Conv2d) for step in layer.stride]
        settings = {" strides": torch.tensor(strides), " input": torch.tensor([*spec.mean, *spec.std])}
        held = network.state_dict() if state is None else state
        # Batch counters change no embedding, and weights that were trained in half precision are loaded as float32.
        tensors = {key: value.float() for key, value in held.items() if _is_weight(value)}
        return cls(weights=f"{checksum(tensors | settings):08x}").used_with(spec, flip)

    def used_with(self, spec: InputSpec, flip: bool) -> "ModelId":
        pixels = spec.model_dump(include={"size", "interpolation", "pixel_range"})
        return ModelId(weights=self.weights, flip=flip, **pixels)

    def contrast(self, other: "ModelId") -> str:
        """Describe how this model differs from another, which is the one in use."""
        if self == other:
            return "these weights under other code or another config"
        if self.weights != other.weights:
            return f"another model (weights {self.weights}, where this one has {other.weights})"
        ours, theirs = self.model_dump(mode="json"), other.model_dump(mode="json")
        texts = {name: str(ours[name]).replace(" ", "").replace("None", "null").lower() for name in _KEYS}
        return "this model under " + " ".join(f"{_KEYS[n]}={texts[n]}" for n in _KEYS if ours[n] != theirs[n])


def _is_weight(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


@dataclass(frozen=True)
class Threshold:
    """The cosine for a false-accept rate, and how well its evidence fixes that rate."""

    cosine: float
    false_accept: float
    evidence: str
    trials: float | None = None
    """The number of independent strangers that the evidence is worth, if that is known."""

    def __str__(self) -> str:
        text = (
            f"Accepting a cosine of {self.cosine:.3f} or more, which a share of {self.false_accept:g} of strangers are "
            f"expected to reach, going by {self.evidence}."
        )
        if not self.trials:
            return text
        low, high = exact_interval(self.false_accept, self.trials)
        return f"{text} The true share may be from {low:.2g} to {high:.2g} (95%), for strangers who are like those."


class Curve(BaseModel):
    """Trials of a query against `images` images of another identity: `reached[i]` of them had `cosines[i]` or more."""

    images: PositiveInt
    cosines: list[float] = Field(min_length=1)
    reached: list[int] = Field(min_length=1)
    independent: int | None = None
    """The pairs of identities behind the trials. Trials of one pair tend to stand or fall together."""

    @classmethod
    def of(cls, images: int, histogram: np.ndarray, independent: int) -> "Curve":
        """The points lie closest among the highest cosines, where thresholds fall."""
        reached = np.concatenate([[0], histogram[::-1].cumsum()])
        points = np.unique(reached.searchsorted(np.geomspace(1, reached[-1], _MOST_POINTS).round()))
        points = np.concatenate([points[:1] - 1, points])[::-1]
        cosines = _EDGES[BINS - points].tolist()
        return cls(images=images, cosines=cosines, reached=reached[points].tolist(), independent=independent)

    def share(self, thresholds: np.ndarray) -> np.ndarray:
        return np.interp(thresholds, self.cosines, self.reached) / self.reached[0]


class Calibration(BaseModel):
    """What a model keeps of its validation scores, to turn a false-accept rate into a threshold for any gallery.

    A stranger is accepted when any identity in the gallery has an image that is close enough. Images of one identity
    resemble each other, so 16 of them are far fewer than 16 chances. A calibration therefore holds how close strangers
    came to the best of 1, 2, 4 and more images of one identity, and only the identities are taken to be independent.
    """

    format_version: int = FORMAT_VERSION
    model: ModelId
    curves: list[Curve] = Field(min_length=1)

    def threshold(self, false_accept: float, sizes: np.ndarray) -> float:
        """Return the lowest cosine that at most this share of strangers reach. `sizes` counts each one's images."""
        weights = self._weights(sizes)
        lowest = -math.expm1(-FEWEST_ERRORS * float(weights @ [1 / curve.reached[0] for curve in self.curves]))
        if false_accept < lowest:
            least = rounded_up(lowest)
            raise RecipeError(
                f"The validation set was too small to estimate false_accept={false_accept:g} for a gallery of "
                f"{sizes.sum():,} images: it had {self.curves[0].reached[0]:,} pairs of different identities. "
                + f"Use false_accept={least} or more, or a larger set. " * (least < 1)
                + CALIBRATING
            )
        missed = [np.log1p(-curve.share(_EDGES).clip(max=1 - 1e-12)) for curve in self.curves]
        return float(_EDGES[np.argmax(-np.expm1(weights @ missed) <= false_accept)])

    def _weights(self, sizes: np.ndarray) -> np.ndarray:
        """Count the gallery in trials of each curve. An identity beyond the last curve counts as several."""
        known = [curve.images for curve in self.curves]
        return np.array([np.interp(sizes, known, own) @ np.maximum(1, sizes / known[-1]) for own in np.eye(len(known))])


def rounded_up(rate: float) -> float:
    """Rounds to two digits, so that the rate which a message suggests is accepted."""
    step = 10.0 ** (math.floor(math.log10(rate)) - 1)
    return float(f"{math.ceil(rate / step) * step:.2g}")


def read_calibration(path: Path) -> Calibration:
    """Read the first set's calibration from a file that `evaluate` wrote."""
    try:
        saved = next(iter(read_json(path)["details"].values()))["calibration"]
        refuse_newer(path, saved["format_version"], FORMAT_VERSION)
        return Calibration.model_validate(saved)
    except (ValueError, KeyError, TypeError, AttributeError, StopIteration):
        raise RecipeError(f"{path} holds no calibration. {CALIBRATING}") from None


def curves_of_list(different: np.ndarray) -> list[Curve]:
    """Make the curve from the cosines of a list's pairs of different identities."""
    return [Curve.of(1, np.bincount(bin_of(different), minlength=BINS), len(different))] if len(different) else []


def curves_of_set(pairs: AllPairs) -> list[Curve]:
    levels = list(_groups(pairs.gallery.identities))
    counts = np.zeros((len(levels), BINS), np.int64)
    for positions, table in pairs.rows():
        for identity, best in zip(pairs.queries.identities[positions], table, strict=True):
            for histogram, (first, second, owners) in zip(counts, levels if identity != JUNK else (), strict=False):
                best = np.maximum(best[first], best[second])
                np.add.at(histogram, bin_of(best[owners != identity]), 1)
    asking, known = (set(side.identities.tolist()) - {JUNK} for side in (pairs.queries, pairs.gallery))
    both = len(asking & known)  # Pairs of these are tried from each side, and none against itself.
    independent = len(asking) * len(known) - both * (both + 1) // 2
    return [Curve.of(2**level, each, independent) for level, each in enumerate(pairs.total(counts)) if each.any()]


def _groups(identities: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield groups of 1, 2, 4 and more images of one identity, as their halves in the level before and the identity.

    They end where only a few large identities would speak for all.
    """
    usable = np.flatnonzero(identities != JUNK)
    # Files that follow each other are often frames of one track, so a group is drawn from all of an identity's.
    shuffled = np.random.default_rng(0).permutation(usable)
    first = second = shuffled[identities[shuffled].argsort(kind="stable")]
    owners = identities[first]
    several = np.count_nonzero(np.unique(owners, return_counts=True)[1] > 1)
    while True:
        yield first, second, owners
        turns = np.arange(len(owners)) - owners.searchsorted(owners)
        second = np.flatnonzero(turns % 2)
        first, owners = second - 1, owners[second]
        if len(np.unique(owners)) < max(2, several / 2):
            return
