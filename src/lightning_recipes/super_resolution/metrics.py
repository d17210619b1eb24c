"""PSNR and SSIM as the papers compute them: in double precision, image by image."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_recipes.schema.section import checked
from lightning_recipes.super_resolution.config import ScoringConfig
from lightning_recipes.super_resolution.pixels.depth import rounded

WINDOW = 11
"""The side of SSIM's Gaussian window."""
MAX_PSNR = 100.0
"""The score of a perfect image, such as a blank one. Infinity would swallow a whole set's mean."""

_LUMA = (65.481, 128.553, 24.966)
_BELL = [math.exp(-((offset - WINDOW // 2) ** 2) / (2 * 1.5**2)) for offset in range(WINDOW)]
_BAND = 128


@dataclass(frozen=True)
class Protocol:
    """What of two images is compared. Scores are comparable only under the same one."""

    color: str
    """`y`, `rgb` or `grey`."""
    border: int
    bits: int

    def __str__(self) -> str:
        color = {"y": "Y (BT.601, not rounded)", "rgb": "RGB", "grey": "the grey plane"}[self.color]
        return f"{color}, {self.bits}-bit images, a border of {self.border} left out, mean over images"

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.bits == 8 else torch.uint16

    def planes(self, image: Tensor) -> Tensor:
        """Returns the planes of one C×H×W image that are compared, as doubles from 0 to 255."""
        _, height, width = image.shape
        inner = rounded(image, self.dtype)[:, self.border : height - self.border, self.border : width - self.border]
        inner = inner.cpu() if inner.is_mps else inner  # Apple's GPUs have no doubles.
        white = torch.iinfo(self.dtype).max
        if self.color != "y" or len(image) == 1:
            return inner.to(torch.float64, memory_format=torch.contiguous_format) * (255 / white)
        red, green, blue = (plane.double() * (weight / white) for plane, weight in zip(inner, _LUMA, strict=True))
        return red.add_(green).add_(blue).add_(16)[None]


class _PaperMetric(Metric):
    """A mean over images, each compared under the papers' protocol.

    Args:
        border: Pixels left out at each edge. The papers take the scale.
        color: `y` for BT.601's luma, or `rgb`. A grey image is compared as it is.
        bits: The depth, 8 or 16, that both images are rounded to.
        **kwargs: Those of every Metric.
    """

    higher_is_better, is_differentiable, full_state_update = True, False, False
    values: list[Tensor]

    def __init__(self, border: int = 0, color: str = "y", bits: int = 8, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        checked(ScoringConfig, {"border": border, "color": color, "bits": bits})
        self.protocol = Protocol(color, border, bits)
        self.add_state("values", [], dist_reduce_fx="cat")

    @staticmethod
    @abstractmethod
    def of_planes(planes: Tensor, truth: Tensor) -> Tensor:
        """The score of one image, from what `Protocol.planes` gives."""

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Takes N×C×H×W images: integers, or floats in [0, 1]."""
        planes = self.protocol.planes
        self.values.append(
            torch.stack([self.of_planes(planes(a), planes(b)) for a, b in zip(preds, target, strict=True)])
        )

    def compute(self) -> Tensor:
        return dim_zero_cat(self.values).mean()


def psnr(planes: Tensor, truth: Tensor) -> Tensor:
    return (10 * torch.log10(255**2 / (planes - truth).square_().mean())).clamp(max=MAX_PSNR)


def ssim(planes: Tensor, truth: Tensor) -> Tensor:
    """Wang et al.'s index, over the windows that lie wholly inside the planes."""
    channels, height, width = planes.shape
    total = planes.new_zeros(())
    # A band at a time, so that a large photo needs little memory.
    for top in range(0, height - WINDOW + 1, _BAND):
        x, y = (image[:, top : top + _BAND + WINDOW - 1] for image in (planes, truth))
        mean_x, mean_y, squares, product = _blurred(torch.stack([x, y, x * x + y * y, x * y]))
        cross, power = mean_x * mean_y, mean_x**2 + mean_y**2
        luminance = (2 * cross + (0.01 * 255) ** 2) / (power + (0.01 * 255) ** 2)
        structure = (2 * (product - cross) + (0.03 * 255) ** 2) / (squares - power + (0.03 * 255) ** 2)
        total += (luminance * structure).sum()
    return total / (channels * (height - WINDOW + 1) * (width - WINDOW + 1))


def _blurred(maps: Tensor) -> Tensor:
    for axis in (-2, -1):
        length = maps.shape[axis] - WINDOW + 1
        total = torch.zeros_like(maps.narrow(axis, 0, length))
        for start, weight in enumerate(_BELL):
            total.add_(maps.narrow(axis, start, length), alpha=weight / sum(_BELL))
        maps = total
    return maps


class PSNR(_PaperMetric):
    """PSNR in dB as the papers compute it. torchmetrics' own neither rounds, nor crops, nor takes the luma."""

    of_planes = staticmethod(psnr)


class SSIM(_PaperMetric):
    """SSIM as the papers compute it, with Wang et al.'s window and no padding."""

    of_planes = staticmethod(ssim)
