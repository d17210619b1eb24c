"""Finding copies of a picture that were resized, encoded again or exposed otherwise, in time that grows as n log n."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from lightning_recipes.data.decoding import with_image
from lightning_recipes.data.images import as_shown, read_image
from lightning_recipes.data.listing import ImageList, spread
from lightning_recipes.schema.spec import PixelRange

SAME_PICTURE = 0.96
"""The least correlation between the signatures of two copies."""
NEAR_COPY = 0.9
"""Lower, so that a second shot from the same place counts."""

_SIDE, _FREQUENCIES = 32, 12
_PATTERN = _FREQUENCIES**2 - 1
_COLOURS = 2 * 2 * 3
SIGNATURE_SIZE = _PATTERN + _COLOURS
_LEAST_CONTRAST = 1.0
"""The least contrast, in grey levels. A flatter picture has no pattern to know it by."""
_MOST_TINT, _MOST_GAIN = 24, 3
"""The grey levels by which a quarter's mean colour may differ between copies, once contrast is evened by up to 3×."""
_TINT_COST = 0.001
"""The correlation that each such level costs, so that a pair cannot use up the allowances of shape and colour both."""
_TONE_LOSS = 0.12
"""The correlation that another tone curve may cost before it is undone."""
_SORTS, _NEIGHBOURS, _SKETCH_WORDS = 24, 8, 4
_SAMPLE, _LOOKALIKES, _USUAL_GAP = 1000, 10, 0.75
"""A photo's correlation with the tenth most similar of a thousand others is about this far below 1."""
_CHUNK = 2**14

_COSINES = np.cos(np.pi * np.outer(np.arange(_FREQUENCIES), np.arange(_SIDE) + 0.5) / _SIDE)
# A photo's spectrum falls with frequency. Unless that is undone, all pictures of a dark thing on white look alike.
_WHITENING = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES)))
_TO_PATTERN = (np.kron(_COSINES, _COSINES).T * _WHITENING.ravel())[:, 1:].astype(np.float32)
_TO_PIXELS = (_TO_PATTERN / (_TO_PATTERN**2).sum(0)).T


class Pairs(NamedTuple):
    """Positions in a list of images, with `first` below `second`."""

    first: np.ndarray
    second: np.ndarray
    similarity: np.ndarray


def signature(image: Image.Image) -> np.ndarray:
    """The low frequencies of a picture's brightness at unit length, and then the colours of its quarters."""
    small = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=4).convert("RGB")
    grey = np.asarray(small.convert("L"), np.float64)
    pattern = (_COSINES @ grey @ _COSINES.T * _WHITENING).ravel()[1:]
    pattern *= 1 / np.linalg.norm(pattern) if grey.std() >= _LEAST_CONTRAST and pattern.any() else 0
    return np.concatenate([pattern, np.asarray(small.reduce(_SIDE // 2)).ravel()]).astype(np.float16)


def quick_signature(images: ImageList, index: int, pixel_range: PixelRange | None) -> np.ndarray:
    """Returns a signature alone, for which a large JPEG is decoded at a fraction of its size."""

    def reduced(image: Image.Image) -> np.ndarray:
        image.draft(None, (8 * _SIDE, 8 * _SIDE))
        return signature(as_shown(image, 3, pixel_range))

    source = images.source(index)
    if isinstance(source, np.ndarray):
        return signature(read_image(source, pixel_range=pixel_range))
    return with_image(reduced, source, images.where(index))


def find_copies(signatures: np.ndarray, least: float = SAME_PICTURE) -> Pairs:
    """The pairs of rows that show one picture. Many copies of one are joined by a chain, and not each to each.

    After Charikar, "Similarity Estimation Techniques from Rounding Algorithms" (2002): the images are sorted several
    times by the signs of random projections, and each is compared only with those that follow it closely.
    """
    usable = np.flatnonzero(signatures[:, :_PATTERN].any(1))
    keys, loose = _sign_bits(signatures, usable), least - _TONE_LOSS
    # A sign differs with a chance of the angle over π. Pairs that are well beyond that are passed over.
    expected = 64 * _SKETCH_WORDS * np.arccos(loose) / np.pi
    found = [np.zeros(0, np.int64)]
    for key in keys:
        order = key.argsort(kind="stable")
        sketches = keys[:_SKETCH_WORDS, order]
        for gap in range(1, _NEIGHBOURS + 1):
            differing = np.bitwise_count(sketches[:, gap:] ^ sketches[:, :-gap]).sum(0, dtype=np.uint16)
            near = np.flatnonzero(differing <= expected + 2.5 * expected**0.5)
            one, other = usable[order[near]], usable[order[near + gap]]
            found.append(np.minimum(one, other) * len(signatures) + np.maximum(one, other))
    first, second = np.divmod(np.unique(np.concatenate(found)), max(1, len(signatures)))
    first, second, plain = _pairs_above(_correlation, signatures, first, second, loose)
    rows, ends = np.unique(np.r_[first, second], return_inverse=True)
    slack = (_gaps(signatures, rows, usable, least)[ends].reshape(2, -1).min(0) / _USUAL_GAP).clip(max=1)
    close = 1 - plain <= (1 - loose) * slack
    return _pairs_above(_toned_correlation, signatures, first[close], second[close], 1 - (1 - least) * slack[close])


def _pairs_above(measure: Callable, signatures: np.ndarray, first: np.ndarray, second: np.ndarray, least: Any) -> Pairs:
    similarity = np.zeros(len(first), np.float32)
    for part in _chunks(len(first)):
        one, other = (signatures[ends[part]].astype(np.float32) for ends in (first, second))
        similarity[part] = measure(one, other).clip(max=1)
    return Pairs(*(values[similarity >= least] for values in (first, second, similarity)))


def _gaps(signatures: np.ndarray, rows: np.ndarray, usable: np.ndarray, least: float) -> np.ndarray:
    """How far each of `rows` lies from the other pictures that are most like it.

    Among digits or X-rays, different pictures are much alike, and copies must be that much closer to count.
    """
    sample = signatures[usable[spread(len(usable), _SAMPLE)], :_PATTERN].astype(np.float32)
    gaps, rank = np.zeros(len(rows), np.float32), min(_LOOKALIKES, len(sample))
    for part in _chunks(len(rows)):
        alike = signatures[rows[part], :_PATTERN].astype(np.float32) @ sample.T
        alike[alike >= least] = -1
        gaps[part] = 1 - np.partition(alike, -rank)[:, -rank]
    return gaps


def _chunks(count: int) -> list[slice]:
    return [slice(start, start + _CHUNK) for start in range(0, count, _CHUNK)]


def _sign_bits(signatures: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Sorts × rows, with 64 bits in each."""
    directions = np.random.default_rng(0).standard_normal((_PATTERN, 64 * _SORTS), np.float32)
    keys = np.zeros((_SORTS, len(rows)), np.uint64)
    for part in _chunks(len(rows)):
        signs = signatures[rows[part], :_PATTERN].astype(np.float32) @ directions > 0
        keys[:, part] = np.packbits(signs, axis=1).view(np.uint64).T
    return keys


def _correlation(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (one * other)[:, :_PATTERN].sum(1)


def _toned_correlation(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Gives each the other's histogram in turn, since clipping has no inverse. Other colours give 0."""
    best = np.zeros(len(one), np.float32)
    for source, target in ((one, other), (other, one)):
        pixels = source[:, :_PATTERN] @ _TO_PIXELS
        np.put_along_axis(pixels, pixels.argsort(1), np.sort(target[:, :_PATTERN] @ _TO_PIXELS), 1)
        pattern = pixels @ _TO_PATTERN
        pattern /= np.linalg.norm(pattern, axis=1, keepdims=True)
        ours, theirs = (each[:, _PATTERN:] - each[:, _PATTERN:].mean(1, keepdims=True) for each in (source, target))
        gain = ((ours * theirs).sum(1) / ((ours**2).sum(1) + 1e-6)).clip(1 / _MOST_GAIN, _MOST_GAIN)
        tint = np.abs(gain[:, None] * ours - theirs).max(1)
        similarity = _correlation(pattern, target[:, :_PATTERN]) - _TINT_COST * tint
        best = np.maximum(best, similarity * (tint <= _MOST_TINT))
    return best
