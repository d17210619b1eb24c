"""Degrades sharp images by blur, resizing, noise and JPEG, in the order of Real-ESRGAN (Wang et al., 2021)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import imagecodecs
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightning_recipes.super_resolution.config import DegradeConfig
from lightning_recipes.super_resolution.pixels.resize import shrinking_taps

Span = tuple[int, int]

_JPEG_BLOCK = 16  # 8×8 chroma samples, at half the resolution.
_CHROMA_REACH = 2  # The decoder interpolates them across blocks.


class Round(NamedTuple):
    """One pass through the steps, with everything drawn but the noise itself."""

    shrink: int = 1
    filter: str = "bicubic"
    blur: float = 0.0
    """σ in pixels of this round's input."""
    noise: float = 0.0
    """σ in 8-bit grey levels."""
    grey_noise: bool = False
    quality: int | None = None


def draw_rounds(config: DegradeConfig, scale: int, generator: np.random.Generator) -> list[Round]:
    """One round or two, which together shrink by `scale`."""

    def value(bounds: Sequence[float] | None) -> float:
        return generator.uniform(bounds[0], bounds[1]) if bounds and generator.random() >= config.skip else 0.0

    def one(shrink: int, shrunk: int) -> Round:
        name = config.filters[generator.integers(len(config.filters))]
        quality = int(value(config.jpeg and (config.jpeg[0], config.jpeg[1] + 1))) or None
        is_grey = generator.random() < config.grey_noise
        return Round(shrink, name, value(config.blur) / shrunk, value(config.noise), is_grey, quality)

    if generator.random() >= config.second_round:
        return [one(scale, 1)]
    first = int(generator.choice([factor for factor in range(1, scale + 1) if scale % factor == 0]))
    return [one(first, 1), one(scale // first, first)]


def degraded(
    sharp: np.ndarray, rounds: Sequence[Round], generator: np.random.Generator, part: Sequence[Span] | None = None
) -> np.ndarray:
    """An H×W×C image of integers after the rounds, or only the rows and columns of the result that `part` names.

    A part is computed from all the surroundings that bear on it, on the whole image's JPEG grid. So it is what a cut
    from the whole result would be, and its edges are like any other place.
    """
    scale = math.prod(each.shrink for each in rounds)
    size = [side // scale for side in sharp.shape[:2]]
    part = part or [(0, side) for side in size]
    if not rounds:
        return sharp[slice(*part[0]), slice(*part[1])]
    *earlier, last = rounds
    made = [_whole_blocks(span, side) for span, side in zip(part, size, strict=True)] if last.quality else part
    taps = np.convolve(_gaussian(last.blur), shrinking_taps(last.filter, last.shrink)).astype(np.float32)
    margin = (len(taps) - last.shrink) // 2
    wanted = [(start * last.shrink - margin, end * last.shrink + margin) for start, end in made]
    read = [(max(0, start), min(end, side * last.shrink)) for (start, end), side in zip(wanted, size, strict=True)]
    pixels = degraded(sharp, earlier, generator, read)
    if read != wanted:
        lacking = [(has[0] - wants[0], wants[1] - has[1]) for has, wants in zip(read, wanted, strict=True)]
        pixels = np.pad(pixels, (*lacking, (0, 0)), mode="symmetric")
    values = _filtered(_filtered(pixels, taps, last.shrink), taps, last.shrink)
    white = np.iinfo(sharp.dtype).max
    if last.noise:
        shape = (*values.shape[:2], 1 if last.grey_noise else values.shape[2])
        values += generator.standard_normal(shape, np.float32) * np.float32(last.noise * white / 255)
    values = values.clip(0, white, out=values)
    if last.quality:
        values = _as_jpeg((values / (white // 255)).round().astype(np.uint8), last.quality)
        values = values.astype(sharp.dtype) * (white // 255)
    rows, columns = (slice(start - first, end - first) for (start, end), (first, _) in zip(part, made, strict=True))
    return values[rows, columns].round().astype(sharp.dtype)


def _whole_blocks(span: Span, side: int) -> Span:
    start, end = max(0, span[0] - _CHROMA_REACH), span[1] + _CHROMA_REACH
    return start - start % _JPEG_BLOCK, min(side, end + -end % _JPEG_BLOCK)


def _gaussian(sigma: float) -> np.ndarray:
    radius = int(3 * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2) if radius else np.ones(1)
    return weights / weights.sum()


def _filtered(pixels: np.ndarray, taps: np.ndarray, step: int) -> np.ndarray:
    """Filters down the columns and keeps every `step`th row. The result is transposed, for the other direction."""
    rows = np.ascontiguousarray(pixels, np.float32).reshape(len(pixels), -1)
    filtered = sliding_window_view(rows, len(taps), axis=0)[::step] @ taps
    return filtered.reshape(-1, *pixels.shape[1:]).swapaxes(0, 1)


def _as_jpeg(pixels: np.ndarray, quality: int) -> np.ndarray:
    encoded = imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=quality, subsampling="420")
    return imagecodecs.jpeg8_decode(encoded).reshape(pixels.shape)
